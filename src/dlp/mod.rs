//! Finds personal data and secrets, and redacts them. It takes time linear in the text.

mod context;
mod email;
mod iban;
mod ipv6;
mod numbers;
mod secret;

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use crate::call::{Edit, Finding, Kind, Part, Refusal, Text, each_json_text};
use crate::json::{self, Document, Rules};
use context::Haystack;

/// Part of `policy_version`. Raise it with any change to what is found.
pub const VERSION: u32 = 1;

/// How many times JSON inside a string is opened. Deeper text is scanned as it stands.
const NESTED_JSON: usize = 3;
/// Nothing shorter than `a@b.co` is ever a finding.
const SHORTEST: usize = 6;

#[derive(Debug)]
pub struct Scanner {
    tokens: secret::Tokens,
}

impl Scanner {
    pub fn new() -> Result<Self, regex::Error> {
        Ok(Self { tokens: secret::Tokens::new()? })
    }

    /// The findings of a part, in order and apart, as spans of its bytes.
    pub fn scan(&self, part: &Part) -> Vec<Finding> {
        let mut findings = Vec::new();
        part.each_text(&mut |text| self.scan_text(&text, NESTED_JSON, &mut findings));
        findings
    }

    fn scan_text(&self, text: &Text<'_>, depth: usize, findings: &mut Vec<Finding>) {
        if text.decoded.len() < SHORTEST {
            return;
        }
        let first = findings.len();
        let haystack = Haystack { text: text.decoded, name: text.name };
        let nested = (depth > 0
            && json::opens_container(text.decoded)
            && secret::in_named_field(haystack).is_none())
        .then(|| Document::parse(text.decoded, Rules::lenient(64)).ok());
        match nested.flatten() {
            Some(document) => each_json_text(document.root(), text.name, &mut |inner| {
                self.scan_text(&inner, depth - 1, findings);
            }),
            None => self.detect(haystack, findings),
        }
        let mut locate = text.locator();
        for finding in findings.iter_mut().skip(first) {
            finding.span = locate(finding.span.start)..locate(finding.span.end);
            finding.in_key |= text.is_key;
        }
    }

    fn detect(&self, haystack: Haystack<'_>, findings: &mut Vec<Finding>) {
        let bytes = haystack.text.as_bytes();
        let (mut found, mut examined) = (Found::from_iter(secret::in_named_field(haystack)), 0);
        self.tokens.find(haystack, &mut found);
        for at in memchr::memchr3_iter(b'@', b':', b'=', bytes) {
            match bytes.get(at) {
                Some(b'@') => {
                    found.extend(secret::in_url(haystack, at).or_else(|| email::at(haystack, at)))
                }
                _ => {
                    found.extend(secret::after_name(haystack, at, &mut examined));
                    found.extend(ipv6::at(haystack, at));
                }
            }
        }
        // `fold` has no early exit, which lets the compiler check many bytes at a time.
        if bytes.iter().fold(false, |any, byte| any | byte.is_ascii_digit()) {
            numbers::find(haystack, &mut found);
        }
        // Findings that overlap become one that covers them all, and keeps all their kinds.
        found.sort_by_key(|(_, span)| (span.start, usize::MAX - span.end));
        let first = findings.len();
        for (kind, span) in found {
            match findings.get_mut(first..).and_then(<[_]>::last_mut) {
                Some(kept) if span.start < kept.span.end => {
                    kept.span.end = kept.span.end.max(span.end);
                    if !kept.kinds().any(|known| known == kind) {
                        kept.also.push(kind);
                    }
                }
                _ => findings.push(Finding { kind, span, in_key: false, also: Vec::new() }),
            }
        }
    }
}

type Hit = (Kind, Range<usize>);
type Found = Vec<Hit>;

/// Replaces the findings of the given kinds. Gives `None` when there are none.
pub fn redact(
    part: &Part,
    findings: &[Finding],
    kinds: &BTreeSet<Kind>,
) -> Result<Option<Part>, Refusal> {
    // Two keys of one object must not become the same key, so values in keys are numbered.
    let mut in_keys = HashMap::new();
    let edit = |finding: &Finding| {
        let (Kind(kind), span) =
            (finding.kinds().find(|kind| kinds.contains(kind))?, finding.span.clone());
        let next = in_keys.len() + 1;
        let text = match finding
            .in_key
            .then(|| *in_keys.entry(part.raw().get(span.clone())).or_insert(next))
        {
            None | Some(1) => format!("REDACTED:{kind}"),
            Some(number) => format!("REDACTED:{kind}:{number}"),
        };
        // In a form field's name, brackets would nest.
        Some(Edit {
            span,
            text: if finding.in_key && part.is_form() { text } else { format!("[{text}]") },
        })
    };
    let edits: Vec<_> = findings.iter().filter_map(edit).collect();
    (!edits.is_empty()).then(|| part.splice(&edits)).transpose()
}

#[cfg(test)]
mod tests;
