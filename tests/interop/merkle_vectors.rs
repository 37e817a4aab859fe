//! Our proof checker against the RFC 6962 cases of transparency-dev/merkle.

#[expect(dead_code, reason = "only the checker is under test")]
#[path = "../../src/trace/merkle.rs"]
mod merkle;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

fn agrees_on(file: &str, accepts: impl Fn(&Value, &[merkle::Hash]) -> Option<bool>) {
    let folder = std::env::var("MERKLE_VECTORS").expect("MERKLE_VECTORS names the folder of cases");
    let text = std::fs::read_to_string(format!("{folder}/{file}")).unwrap();
    for line in text.lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        // A hash of the wrong length is refused where a proof is parsed.
        let proof: Option<Vec<_>> =
            case["proof"].as_array().into_iter().flatten().map(hash).collect();
        let accepted = proof.and_then(|proof| accepts(&case, &proof)).unwrap_or(false);
        assert_eq!(!accepted, case["wantErr"], "{line}");
    }
    assert!(text.lines().count() > 0);
    println!("{file}: agrees on {} cases", text.lines().count());
}

fn bytes(value: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(value.as_str().unwrap_or_default()).unwrap()
}

fn hash(value: &Value) -> Option<merkle::Hash> {
    bytes(value).try_into().ok()
}

#[test]
fn inclusion() {
    agrees_on("inclusion.jsonl", |case, proof| {
        let (index, size) = (case["leafIdx"].as_u64().unwrap(), case["treeSize"].as_u64().unwrap());
        Some(merkle::verify_inclusion(
            index,
            size,
            &hash(&case["leafHash"])?,
            proof,
            &bytes(&case["root"]),
        ))
    });
}

#[test]
fn consistency() {
    agrees_on("consistency.jsonl", |case, proof| {
        let old = (case["size1"].as_u64().unwrap(), &bytes(&case["root1"])[..]);
        let new = (case["size2"].as_u64().unwrap(), &bytes(&case["root2"])[..]);
        Some(merkle::verify_consistency(old, new, proof))
    });
}
