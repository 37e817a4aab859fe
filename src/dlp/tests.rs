use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::call::Place;

static SCANNER: std::sync::LazyLock<Scanner> = std::sync::LazyLock::new(|| Scanner::new().unwrap());

fn bytes(text: &str) -> Bytes {
    Bytes::copy_from_slice(text.as_bytes())
}

fn found(text: &str) -> Vec<(&'static str, &str)> {
    let findings = SCANNER.scan(&Part::text(bytes(text)));
    findings.into_iter().map(|f| (f.kind.0, text.get(f.span).unwrap())).collect()
}

fn redacted(part: &Part) -> String {
    let changed = redact(part, &SCANNER.scan(part), &Kind::ALL.into()).unwrap();
    String::from_utf8(changed.as_ref().unwrap_or(part).raw().to_vec()).unwrap()
}

fn json(text: &str) -> Part {
    Part::json(bytes(text), Rules::strict(64)).unwrap()
}

#[test]
fn each_kind_is_found_with_its_exact_span() {
    let token = format!("ghp_{}", "a1B2".repeat(9));
    let key = "-----BEGIN EC PRIVATE KEY-----\nbWFkZSB1cA==\n-----END EC PRIVATE KEY-----";
    let cases = [
        ("email", "write to ", "o'neil+x@mail.example.co.uk", "."),
        ("email", "请联系", "zoë@example.de", "谢谢"),
        ("phone", "", "+44 20 7946 0958", ", evenings"),
        ("phone", "ask ", "(415) 555-0132", " first"),
        ("phone", "", "1-415-555-0132", ""),
        ("phone", "Tel. ", "030 1234567", ""),
        ("card", "", "4242424242424242", ""),
        ("card", "use ", "3782 822463 10005", " 12 2030"),
        ("card", "", "5555-5555-5555-4444", "."),
        ("iban", "to ", "GB82 WEST 1234 5698 7654 32", " now"),
        ("iban", "", "nl91abna0417164300", ""),
        ("ssn", "", "219-09-9999", ""),
        ("ssn", "SSN ", "219099999", ""),
        ("ip", "from ", "203.0.113.9", ":443"),
        ("ip", "peer:[", "2001:db8::7", "]:443"),
        ("secret", "", &token, ""),
        ("secret", "key: ", key, " done"),
        ("secret", "postgres://app:", "s3cr3t", "@db.example.com/x"),
        ("secret", "DB_PASSWORD=", "hunter22", "\nUSER=x"),
        ("secret", "Authorization: Bearer ", "Zx81Qm4Ld09Pw7Rt5Yh2Kb", ""),
    ];
    for (kind, before, value, after) in cases {
        assert_eq!(found(&format!("{before}{value}{after}")), [(kind, value)]);
    }
}

#[test]
fn lookalikes_are_left_alone() {
    let texts = [
        "4242424242424241 fails its checksum, as GB82 WEST 1234 5698 7654 33 does",
        "000-12-3456 and 666-12-3456 were never assigned",
        "id 550e8400-e29b-41d4-a716-446655440000 at 2026-12-25T10:11:12.123456Z",
        "call on 2026-12-25, or at 1798156800",
        "lat +48.85836612, total 4242424242424242.5, ratio 0.4242424242424242",
        "Chrome/120.0.0.1, version 10.2.3.4, 1.2.3.4.5, 127.0.0.1",
        "logo@2x.png react@18.2.0 @handle",
        "Vec::<u8>::new(); xs[::2]; 12:30:45; aa:bb:cc:dd:ee:ff; dead::beef",
        "password = args.password; token: ${TOKEN}; next_page_token=Zx81Qm4Ld09Pw7Rt5Yh2Kb",
        "task-force-a1b2c3d4e5f6a7b8c9d0e1f2a3b4c5d6",
    ];
    for text in texts {
        assert_eq!(found(text), [], "{text}");
    }
}

#[test]
fn only_the_value_is_replaced_however_it_was_escaped() {
    let part = json(r#"{ "n": 9007199254740993, "s": "\u00e9\n\u0061na\u0040example.com \/" }"#);
    assert_eq!(redacted(&part), r#"{ "n": 9007199254740993, "s": "\u00e9\n[REDACTED:email] \/" }"#);
    let form = Part::form(Place::Body, bytes("a=%C3%A9+ana%40example.com+x&b=1.50"), 8).unwrap();
    assert_eq!(redacted(&form), "a=%C3%A9+%5BREDACTED%3Aemail%5D+x&b=1.50");
}

#[test]
fn json_inside_a_string_stays_json() {
    let inner = serde_json::json!({"password": "a\"b\\c-12", "to": "x\nana@example.com"});
    let part = json(&serde_json::json!({"body": inner.to_string()}).to_string());
    let outer: serde_json::Value = serde_json::from_str(&redacted(&part)).unwrap();
    let expected = r#"{"password":"[REDACTED:secret]","to":"x\n[REDACTED:email]"}"#;
    assert_eq!(outer["body"], expected);
}

#[test]
fn redacted_keys_stay_distinct() {
    let part = json(r#"{"a@example.com":1,"b@example.com":2}"#);
    assert_eq!(redacted(&part), r#"{"[REDACTED:email]":1,"[REDACTED:email:2]":2}"#);
}

#[test]
fn two_detectors_on_one_span_make_one_replacement() {
    let part = Part::text(bytes("sms 415-555-0132@txt.example.com ok"));
    assert_eq!(redacted(&part), "sms [REDACTED:email] ok");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..Default::default() })]

    #[test]
    fn redacted_json_is_json_and_spans_are_in_order(
        text in r#"(ana@example\.com|4242|password|\+|[0-9]{1,4}|://|é|🎉|[ :=@."\\(){}\n-]){0,24}"#
    ) {
        let part = json(&serde_json::json!({"a": text, text.clone() + "k": [text]}).to_string());
        let findings = SCANNER.scan(&part);
        prop_assert!(findings.windows(2).all(|pair| pair[0].span.end <= pair[1].span.start));
        prop_assert!(serde_json::from_str::<serde_json::Value>(&redacted(&part)).is_ok());
    }
}

#[test]
fn a_finding_inside_another_keeps_its_kind() {
    let token = format!("ghp_{}", "a1B2".repeat(9));
    assert_eq!(found(&format!("https://{token}@example.com/x")), [("secret", token.as_str())]);
    let part = Part::text(bytes("to 4242424242424242@example.com"));
    let changed = redact(&part, &SCANNER.scan(&part), &[Kind::CARD].into()).unwrap().unwrap();
    assert_eq!(changed.raw(), "to [REDACTED:card]");
}

#[test]
fn a_form_fields_name_is_redacted_without_brackets() {
    let form = Part::form(Place::Body, bytes("meta[ana%40example.com]=1"), 8).unwrap();
    assert_eq!(redacted(&form), "meta[REDACTED%3Aemail]=1");
}
