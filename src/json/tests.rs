use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::fuzz::to_serde;
use super::*;

fn read(text: &str) -> Result<Document<&str>, Error> {
    Document::parse(text, Rules::strict(64))
}

#[test]
fn a_repeated_key_is_refused_however_it_is_spelt() {
    assert_eq!(read(r#"{"a":1,"\u0061":2}"#).unwrap_err(), Error::RepeatedKey(7));
    assert!(read(r#"[{"x":{"a":1,"b":2,"a":3}}]"#).is_err());
    assert!(read(r#"{"a":{"a":1},"b":{"a":2}}"#).is_ok());
    assert!(Document::parse(r#"{"a":1,"a":2}"#, Rules::lenient(64)).is_ok());
}

#[test]
fn depth_is_limited_exactly() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert!(read(&nested(64)).is_ok());
    assert_eq!(read(&nested(65)).unwrap_err(), Error::TooDeep(64));
}

#[test]
fn what_only_lenient_parsers_take_is_refused() {
    let texts = ["", "{}{}", "[1,]", "{'a':1}", "NaN", "01", "1.", "+1", "\"\n\"", "\"\\x\"", "[1"];
    for text in texts {
        assert!(matches!(read(text), Err(Error::Syntax(_))), "{text}");
    }
}

#[test]
fn surrogates_are_paired_or_replaced() {
    let document = read(r#""\ud83c\udf89 \ud83c\u0041""#).unwrap();
    assert_eq!(document.root().as_str().unwrap(), "🎉 \u{FFFD}A");
}

#[test]
fn numbers_are_scaled_exactly() {
    let scaled = |text, places| Scaled::parse(text, places).map(|n| (n.floor, n.ceil));
    for five in ["5", "5.0", "5e0", "0.5E+1", "500e-2"] {
        assert_eq!(scaled(five, 0), Some((5, 5)), "{five}");
    }
    assert_eq!(scaled("500.00001", 4), Some((5_000_000, 5_000_001)));
    assert_eq!(scaled("-0.00001", 4), Some((-1, 0)));
    assert_eq!(scaled("9007199254740993", 0).unwrap().0, 9_007_199_254_740_993);
    assert_eq!(scaled("1e-99999999999", 4), Some((0, 1)));
    assert_eq!(scaled("0e99999999999", 4), Some((0, 0)));
    assert!(scaled("1e99999999999", 4).unwrap().0 > i128::from(i64::MAX));
    assert_eq!(scaled("010", 0), None);
}

fn any_json() -> impl Strategy<Value = serde_json::Value> {
    let leaf = prop_oneof![
        Just(serde_json::Value::Null),
        any::<bool>().prop_map(Into::into),
        any::<i64>().prop_map(Into::into),
        any::<String>().prop_map(Into::into),
    ];
    leaf.prop_recursive(4, 32, 5, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..5).prop_map(Into::into),
            prop::collection::vec((any::<String>(), inner), 0..5)
                .prop_map(|members| members.into_iter().collect()),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn reads_what_serde_json_writes(value in any_json()) {
        let text = serde_json::to_string_pretty(&value).unwrap();
        prop_assert_eq!(to_serde(read(&text).unwrap().root()), value);
    }

    #[test]
    fn accepts_exactly_what_serde_json_accepts(text in r#"([\[\]{},:" \\01.e-]|true|"a"){0,8}"#) {
        let ours = Document::parse(text.as_str(), Rules::lenient(64)).is_ok();
        prop_assert_eq!(ours, serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok());
    }
}
