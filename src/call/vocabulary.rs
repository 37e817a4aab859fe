//! Which undeclared names may be recorded as they are.
//!
//! A path segment or a field name that the config does not declare is the agent's text:
//! `/users/alice` names a person. No pattern tells `alice` from `orders`, so a name is shown only
//! when it is made of words from a fixed list that are common in APIs.

use std::sync::LazyLock;

use rustc_hash::FxHashSet;

const LONGEST: usize = 48;

static WORDS: LazyLock<FxHashSet<&str>> =
    LazyLock::new(|| include_str!("vocabulary.txt").split_whitespace().collect());

/// Whether `name` is listed words in snake, kebab or camel case, or a version such as `v2`.
pub fn is_common(name: &str) -> bool {
    if name.is_empty() || name.len() > LONGEST {
        return false;
    }
    let mut word = String::with_capacity(LONGEST);
    let mut previous = '_';
    for c in name.chars() {
        let separator = matches!(c, '_' | '-' | '.');
        if separator || (c.is_ascii_uppercase() && previous.is_ascii_lowercase()) {
            if !is_listed(&word) {
                return false;
            }
            word.clear();
        }
        if !separator {
            word.push(c.to_ascii_lowercase());
        }
        previous = c;
    }
    is_listed(&word)
}

fn is_listed(word: &str) -> bool {
    WORDS.contains(word)
        || word.strip_suffix('s').is_some_and(|singular| WORDS.contains(singular))
        || matches!(word.as_bytes(), [b'v', b'0'..=b'9'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_words_are_shown() {
        for name in ["refunds", "payment_intents", "customerId", "v1", "Content-Type"] {
            assert!(is_common(name), "{name}");
        }
        for name in ["alice", "ana@example.com", "order_4711", "", "__", "users/1"] {
            assert!(!is_common(name), "{name}");
        }
    }
}
