//! Values behind encodings, and replacements that keep those encodings whole.

use ::base64::prelude::*;

use super::*;
use crate::call::{Place, percent_encode};

#[test]
fn only_the_value_is_replaced_however_it_was_escaped() {
    let part = json(r#"{ "n": 9007199254740993, "s": "\u00e9\n\u0061na\u0040example.com \/" }"#);
    assert_eq!(redacted(&part), r#"{ "n": 9007199254740993, "s": "\u00e9\n[REDACTED:email] \/" }"#);
    let form = Part::form(Place::Body, "a=%C3%A9+ana%40example.com+x&b=1.50".into(), 8).unwrap();
    assert_eq!(redacted(&form), "a=%C3%A9+%5BREDACTED%3Aemail%5D+x&b=1.50");
    assert_eq!(
        redacted(&text("?q=hi%20ana%40example.com%21&n=5%")),
        "?q=hi%20%5BREDACTED%3Aemail%5D%21&n=5%"
    );
}

#[test]
fn json_inside_a_string_stays_json() {
    let inner = serde_json::json!({"password": "a\"b\\c-12", "to": "x\nana@example.com", "n": 4242424242424242_u64});
    let part = json(&serde_json::json!({"body": inner.to_string()}).to_string());
    let outer: serde_json::Value = serde_json::from_str(&redacted(&part)).unwrap();
    let expected =
        r#"{"password":"[REDACTED:secret]","to":"x\n[REDACTED:email]","n":"[REDACTED:card]"}"#;
    assert_eq!(outer["body"], expected);
    assert_eq!(
        redacted(&text(r#"It said {"n": 4242424242424242}."#)),
        r#"It said {"n": "[REDACTED:card]"}."#
    );
}

#[test]
fn a_fields_name_is_context_and_a_number_is_a_value() {
    let body = r#"{"a":4242424242424242,"b":[4242424242424242.0],"phone":91234567,"order_id":4242424242424242,"n":91234567}"#;
    assert_eq!(
        seen(&USUAL, &json(body)),
        ["card:4242424242424242", "card:4242424242424242", "phone:91234567"]
    );
}

#[test]
fn a_columns_heading_is_context() {
    let tables = [
        "name,Phone,ssn,total\r\n\"Lima, Ana\",\"91234567\",219099999,91234567\r\n",
        "Found one:\n\n| mobile | n | SSN |\n|---|--:|---|\n| 91234567 | 91234567 | 219099999 |\n\n| 91234567 | a | b |",
    ];
    for table in tables {
        assert_eq!(found(table), ["phone:91234567", "ssn:219099999"]);
    }
    assert_eq!(
        found("order_id,paid_with\n4242424242424242,5555555555554444\n"),
        ["card:5555555555554444"]
    );
    assert_eq!(found("user\tpassword\nana\tsunshine"), ["secret:sunshine"]);
}

#[test]
fn other_spellings_of_characters_are_seen_through() {
    let cases = [
        ("４２４２ ４２４２ ４２４２ ４２４２", "card:4242 4242 4242 4242"),
        ("4242\u{A0}4242\u{202F}4242\u{2009}4242", "card:4242 4242 4242 4242"),
        ("٤٢٤٢٤٢٤٢٤٢٤٢٤٢٤٢", "card:4242424242424242"),
        ("415\u{2011}555\u{2013}0132", "phone:415-555-0132"),
        ("a\u{200B}na@exam\u{AD}ple\u{2060}.com", "email:ana@example.com"),
        ("ana＠example．com", "email:ana@example.com"),
        ("ana%2540example.com", "email:ana@example.com"),
        (r"ana\\u0040example.com", "email:ana@example.com"),
        ("%2B44%2020%207946%200958", "phone:+44 20 7946 0958"),
        ("%7B%22password%22%3A%22hunter22%22%7D", "secret:hunter22"),
    ];
    for (given, expected) in cases {
        for around in [String::new(), "words and more words, ".repeat(20)] {
            assert_eq!(found(&format!("{around}see {given} and {around}")), [expected], "{given}");
        }
    }
}

#[test]
fn base64_is_opened_and_written_again_in_its_own_style() {
    let (before, after) =
        ("To: ana@example.com\r\n\r\nHello?>>>", "To: [REDACTED:email]\r\n\r\nHello?>>>");
    let long = |text: &str| {
        let encoded =
            BASE64_STANDARD.encode(format!("{}{text}{}", "word ".repeat(9), " word".repeat(20)));
        encoded
            .as_bytes()
            .chunks(60)
            .map(|line| String::from_utf8_lossy(line) + "\n")
            .collect::<String>()
    };
    let styles: [&dyn Fn(&str) -> String; 5] = [
        &|text| format!("data:text/plain;base64,{}", BASE64_STANDARD.encode(text)),
        &|text| BASE64_URL_SAFE_NO_PAD.encode(text),
        &|text| format!("?state={}&a=1", percent_encode(&BASE64_STANDARD.encode(text))),
        &|text| serde_json::json!({"content": long(text)}).to_string(),
        &|text| long(text) + "Thanks",
    ];
    for style in styles {
        assert_eq!(redacted(&text(&style(before))), style(after));
    }
    assert_eq!(found("/users/YW5hQGV4YW1wbGUuY29t/orders"), ["email:ana@example.com"]);
    assert_eq!(found(&BASE64_STANDARD.encode(b"\x89PNG\0\0 ana@example.com")), [""; 0]);
}

#[test]
fn lines_that_turn_out_to_be_no_text_are_joined_only_once() {
    let encoded = BASE64_STANDARD.encode([b"hello world ".repeat(50), vec![0xE9; 200]].concat());
    let lines: String =
        encoded.as_bytes().chunks(76).map(|line| String::from_utf8_lossy(line) + "\n").collect();
    let mut tried = 0;
    assert!(base64::at(context::Haystack { text: &lines, name: None }, 0, &mut tried).is_none());
    assert!(tried > lines.len() - 80);
}

#[test]
fn layers_are_opened_to_a_depth_of_four() {
    let wrappers: [fn(String) -> String; 3] = [
        |text| BASE64_STANDARD.encode(text),
        |text| percent_encode(&text),
        |text| serde_json::json!([text]).to_string().replace('@', r"\u0040"),
    ];
    for (first, wrap) in wrappers.iter().enumerate() {
        let same = (0..4).fold("ana@example.com".to_owned(), |text, _| wrap(text));
        let mixed = wrappers
            .iter()
            .cycle()
            .skip(first)
            .take(4)
            .fold("ana@example.com".to_owned(), |text, wrap| wrap(text));
        for wrapped in [same, mixed] {
            assert_eq!(
                seen(&USUAL, &json(&serde_json::json!([wrapped]).to_string())),
                ["email:ana@example.com"],
                "{wrapped}"
            );
        }
    }
    assert_eq!(
        found(&(0..5).fold("ana@example.com".to_owned(), |text, _| wrappers[0](text))),
        [""; 0]
    );
}

#[test]
fn bytes_that_are_not_utf8_are_kept_and_the_text_around_them_is_scanned() {
    let part = Part::text(Bytes::from_static(b"\xFFcaf\xE9 ana@example.com\xC3"));
    assert_eq!(&redact(&USUAL, &part).raw()[..], b"\xFFcaf\xE9 [REDACTED:email]\xC3");
}

#[test]
fn what_has_taken_a_values_place_is_no_value() {
    let named = scanner(
        "dlp.kinds.name.words = [\"email\"]\n[[dlp.fields]]\npointer = \"/name\"\nkind = \"name\"",
    );
    for mark in
        [Mark::Hash(1, 7 << 100), Mark::Mask("Ana Lima"), Mark::Redaction(1), Mark::Redaction(2)]
    {
        for spelling in [Spelling::Bracketed, Spelling::Bare] {
            let written = mark.write(Kind::EMAIL, spelling);
            let part = json(&serde_json::json!({"name": written, "password": written}).to_string());
            assert_eq!(seen(&named, &part), [""; 0], "{written}");
        }
    }
    let handle = Mark::Handle(1, 7 << 100).write(Kind::PHONE, Spelling::Bare);
    assert_eq!(
        found(&format!("password={handle} {handle} 91234567")),
        [0; 2].map(|_| format!("handle:{handle}"))
    );
}
