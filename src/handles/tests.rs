//! Properties of sanitizing.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::call::{Item, Part};
use crate::config::Scope;
use crate::dlp::{Scanner, Spelling, Swap};
use crate::json::Rules;
use crate::keys::DataFolder;

static MINT: LazyLock<Mint> = LazyLock::new(|| {
    Mint::new(
        DataFolder::open(tempfile::tempdir().unwrap().path(), None, None).unwrap().keys,
        Scope::Gateway,
    )
});
/// One makes handles of everything, and one uses each of the other replacements.
static SCANNERS: LazyLock<[Scanner; 2]> = LazyLock::new(|| {
    ["{ secret = 'handle' }", "{ email = 'hash', card = 'mask', phone = 'redact' }"].map(
        |replace| {
            Scanner::new(
                &crate::config::tests::parse(&format!("dlp.replace = {replace}")).unwrap().dlp,
            )
            .unwrap()
        },
    )
});

const SOUP: &str = r#"(ana@example\.com|4242 ?|password|phone |card |\+44|[0-9]{1,7}|://|%40|%2|é|🎉|\u{200B}|YW5hQGV4YW1wbGUuY29t|[ :=@.,"\\(){}\n-]){0,24}"#;
const VALUES: [&str; 6] = [
    "o'neil@example.com",
    "4242 4242 4242 4242",
    "+44 20 7946 0958",
    "NL91ABNA0417164300",
    "219-09-9999",
    "2001:db8::7",
];

fn sanitize(scanner: &Scanner, body: &str) -> (String, Values) {
    let caller = Caller { agent: "a".into(), ..Caller::default() };
    let item = Item::of(Part::json(body.to_owned().into(), Rules::strict(64)).unwrap());
    let done = MINT
        .sanitize(
            &item,
            &scanner.kinds().collect(),
            &scanner.lens(None),
            &caller,
            Spelling::Bracketed,
        )
        .unwrap();
    (String::from_utf8(done.item.parts[0].raw().to_vec()).unwrap(), done.issued)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

    #[test]
    fn sanitized_json_is_json_and_differs_only_in_the_values(text in SOUP, value in prop::sample::select(&VALUES[..])) {
        let around = |text: &Value, value: &Value| {
            format!("{{ \"n\" : 1.50e3,\t\"a\":[{text}, \"\\u00e9 \\/\"],\n\"b\": {value}, \"id\":9007199254740993 }}")
        };
        for scanner in &*SCANNERS {
            let (clean, _) = sanitize(scanner, &around(&json!(text), &json!(value)));
            let parsed: Value = serde_json::from_str(&clean).unwrap();
            prop_assert_ne!(&parsed["b"], value);
            prop_assert_eq!(&clean, &around(&parsed["a"][0], &parsed["b"]));
        }
    }

    #[test]
    fn sanitizing_twice_equals_once(text in SOUP) {
        let body = json!({"a": text, "password": text, "inner": json!({"b": text}).to_string()});
        for scanner in &*SCANNERS {
            let (once, _) = sanitize(scanner, &body.to_string());
            prop_assert_eq!(&sanitize(scanner, &once).0, &once);
        }
    }

    #[test]
    fn opening_restores_the_value(
        words in prop::collection::vec((prop::sample::select(&VALUES[..]), r#"[,;] [a-z"\\é\n]{0,6} "#), 1..6),
        password in r#"[a-w][0-9][!-~]{4,12}"#,
    ) {
        let text: String = words.iter().flat_map(|(value, gap)| [value, gap.as_str()]).collect();
        let body = json!({"a": text, "inner": json!({"b": text, "password": password}).to_string()}).to_string();
        let (clean, issued) = sanitize(&SCANNERS[0], &body);
        prop_assert!(words.iter().all(|(value, _)| !clean.contains(value)), "{}", clean);
        let open = &mut |seen: &crate::dlp::Sighting<'_>| Some(Swap::Text(issued.get(seen.text)?.value.clone()));
        let opened = SCANNERS[0].lens(None).rewrite(&Part::json(clean.into(), Rules::strict(64)).unwrap(), open);
        prop_assert_eq!(opened.unwrap().unwrap().raw().to_vec(), body.into_bytes());
    }
}

#[test]
fn keys_stay_distinct_and_a_mask_keeps_the_last_four() {
    let body = r#"{"415-555-0132":"x","415-555-0133":"4012888888881881"}"#;
    let expected = r#"{"[REDACTED:phone]":"x","[REDACTED:phone:2]":"************1881"}"#;
    assert_eq!(sanitize(&SCANNERS[1], body).0, expected);
}
