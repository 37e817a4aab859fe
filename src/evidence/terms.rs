//! The values that a record can be found by, each in one spelling.

use std::collections::BTreeSet;

use unicode_normalization::UnicodeNormalization;

use crate::call::{Field, Item, Kind, Part, Role};
use crate::config::Pointer;
use crate::dlp::Scanner;
use crate::json::Type;
use crate::keys::Keys;

/// Of those that DLP finds in a call, and of the texts of one memory item.
const MAX_FOUND: usize = 100;
const MAX_TEXTS: usize = 16;
/// Of one call.
pub const MAX_RECIPIENTS: usize = 1000;
const USUAL_RECIPIENTS: [&str; 5] = ["to", "cc", "bcc", "recipient", "recipients"];

#[derive(Debug, Default)]
pub struct Terms(BTreeSet<String>);

impl Terms {
    /// Those by which what an analyst has typed may be known.
    pub fn of_typed(text: &str, scanner: &Scanner) -> Self {
        let mut terms = Self::default();
        terms.add(text);
        terms.add(&text.split('/').filter(|step| !step.is_empty()).collect::<Vec<_>>().join("/"));
        // DLP knows some values only beside a word or in a marked field.
        for kind in scanner.kinds() {
            terms.0.insert(found(kind, text, scanner));
        }
        // An address with its owner's name, as a mail program shows it.
        if let Some((_, address)) = text.trim().strip_suffix('>').and_then(|it| it.rsplit_once('<'))
        {
            terms.0.append(&mut Self::of_typed(address, scanner).0);
        }
        if let Some(address) = text.trim().strip_prefix("mailto:").filter(|it| !it.contains(':')) {
            terms.0.append(&mut Self::of_typed(address, scanner).0);
        }
        terms
    }

    pub fn add(&mut self, text: &str) {
        self.0.extend(Some(fold(text)).filter(|term| !term.is_empty()));
    }

    /// A handle is known by the keyed hash that its value is kept under.
    pub fn add_handle(&mut self, recorded: &str) {
        self.0.extend((self.0.len() < MAX_FOUND).then(|| recorded.to_owned()));
    }

    pub fn add_found(&mut self, kind: Option<Kind>, text: &str, scanner: &Scanner) {
        match kind {
            _ if self.0.len() >= MAX_FOUND => {}
            // A hash would let whoever has the keys test guesses of a password.
            Some(Kind::SECRET | Kind::INJECTION) => {}
            Some(kind) => drop(self.0.insert(found(kind, text, scanner))),
            None => self.add(text),
        }
    }

    /// A memory item's key, and the first of its strings.
    pub fn add_stored(&mut self, item: &Item) {
        self.add(&own_name(item.key.as_deref().unwrap_or_default()));
        let mut count = 0;
        for part in &item.parts {
            Part::each_text(part, &mut |text| {
                if text.role == Role::Value && count < MAX_TEXTS {
                    self.add(text.decoded);
                    count += 1;
                }
            });
        }
    }

    /// That of one value of a kind, even if it is a secret.
    pub fn of_found(kind: &str, value: &str, scanner: &Scanner) -> Self {
        Self(
            scanner.kinds().filter(|it| it.0 == kind).map(|it| found(it, value, scanner)).collect(),
        )
    }

    pub fn meets(&self, other: &Self) -> bool {
        !self.0.is_disjoint(&other.0)
    }

    pub fn clues(&self, keys: &Keys) -> Vec<u64> {
        self.0.iter().map(|term| keys.clue(term)).collect()
    }

    /// Under each hashing key that there has been.
    pub fn all_clues(&self, keys: &Keys) -> Vec<u64> {
        self.0.iter().flat_map(|term| keys.clues(term)).collect()
    }
}

/// A store's key may be a list, whose last string is the item's own name.
pub fn own_name(key: &str) -> String {
    let last = key
        .starts_with('[')
        .then(|| serde_json::from_str::<Vec<serde_json::Value>>(key).ok()?.pop());
    last.flatten().as_ref().and_then(|it| it.as_str()).unwrap_or(key).to_owned()
}

fn found(kind: Kind, text: &str, scanner: &Scanner) -> String {
    format!("{}\0{}", kind.0, scanner.canonical(kind, text))
}

/// Without what means nothing to a reader: letter case, spacing and ways of writing one letter.
pub fn fold(text: &str) -> String {
    let mut plain = match text.is_ascii() {
        true => text.to_ascii_lowercase(),
        false => text
            .nfkc()
            .filter(|c| !matches!(c, '\u{200B}' | '\u{FEFF}'))
            .flat_map(char::to_lowercase)
            .collect(),
    };
    let is_tidy =
        plain.split(' ').all(|word| !word.is_empty() && !word.contains(char::is_whitespace));
    if !is_tidy {
        plain = plain.split_whitespace().collect::<Vec<_>>().join(" ");
    }
    plain
}

/// The strings and numbers at these pointers, or without any in the usual fields of a message.
pub fn recipients(item: &Item, pointers: Option<&[Pointer]>, declared: &[Field]) -> Vec<String> {
    let mut all = Vec::new();
    let mut select = |steps: &[String]| {
        item.select(steps, declared, &mut |value| {
            let number = (value.root.ty() == Type::Number).then(|| value.root.raw().into());
            let text = value.root.as_str().or(number).unwrap_or_default();
            // A list may come as one string, where a comma may also be part of a name.
            let is_list = text.len() > 1024 || text.matches('@').count() > 1;
            let each = text.split(|c| is_list && matches!(c, ',' | ';')).map(str::trim);
            let each = each.filter(|it| !it.is_empty()).map(|it| format!("{it:.1024}"));
            all.extend(each.take(MAX_RECIPIENTS.saturating_sub(all.len())));
            (all.len() < MAX_RECIPIENTS).then_some(())
        });
    };
    match pointers {
        Some(pointers) => pointers.iter().for_each(|pointer| select(&pointer.steps)),
        None => {
            let names = item
                .arguments()
                .flat_map(|it| it.root.members())
                .filter_map(|(key, _)| key.as_str());
            let usual = names
                .filter(|name| USUAL_RECIPIENTS.iter().any(|it| it.eq_ignore_ascii_case(name)));
            usual.for_each(|name| select(&[name.into_owned()]));
        }
    }
    all
}
