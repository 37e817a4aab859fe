//! What stands around a candidate: the characters at its edges and the words near it.

/// How far back a word still says what a value is.
const REACH: usize = 48;

/// A decoded string, and the name of its field.
#[derive(Clone, Copy)]
pub(super) struct Haystack<'a> {
    pub text: &'a str,
    pub name: Option<&'a str>,
}

impl<'a> Haystack<'a> {
    /// The byte at `at`, or NUL outside the text.
    pub fn byte(self, at: usize) -> u8 {
        self.text.as_bytes().get(at).copied().unwrap_or(0)
    }

    /// The byte that stands `back` places before `at`, or NUL outside the text.
    pub fn byte_before(self, at: usize, back: usize) -> u8 {
        at.checked_sub(back).map_or(0, |at| self.byte(at))
    }

    /// At most `most` bytes that end at `at`.
    pub fn before(self, at: usize, most: usize) -> &'a str {
        (at.saturating_sub(most)..at).find_map(|start| self.text.get(start..at)).unwrap_or_default()
    }

    /// At most `most` bytes that start at `at`.
    pub fn after(self, at: usize, most: usize) -> &'a str {
        let end = (at + most).min(self.text.len());
        (at..=end).rev().find_map(|end| self.text.get(at..end)).unwrap_or_default()
    }

    /// Whether a value can start at `at`: not inside a word, but after an escape such as `\n`.
    pub fn starts_word(self, at: usize) -> bool {
        let previous = self.byte_before(at, 1);
        !is_word_byte(previous) || (self.byte_before(at, 2) == b'\\' && b"nrt".contains(&previous))
    }

    /// Whether the field's name, or the text shortly before `at`, has one of `cues`.
    pub fn hints(self, at: usize, cues: &[&str]) -> bool {
        let nearby = words(self.before(at, REACH)).skip(usize::from(at > REACH));
        let mut words =
            nearby.chain(words(self.name.filter(|n| n.len() <= 128).unwrap_or_default()));
        words.any(|word| is_one_of(word, cues))
    }
}

pub(super) fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

pub(super) fn is_one_of(word: &str, list: &[&str]) -> bool {
    list.iter().any(|listed| listed.eq_ignore_ascii_case(word))
}

/// The words of prose or of an identifier: `authToken` and `AUTH_TOKEN` each have two.
pub(super) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphabetic()).flat_map(|mut rest| {
        std::iter::from_fn(move || {
            let mut pairs = rest.bytes().zip(rest.bytes().skip(1));
            let hump = pairs.position(|(a, b)| a.is_ascii_lowercase() && b.is_ascii_uppercase());
            let (word, after) = rest.split_at(hump.map_or(rest.len(), |at| at + 1));
            rest = after;
            (!word.is_empty()).then_some(word)
        })
    })
}
