//! Multipart bodies (RFC 2046 and RFC 7578), as spans of their bytes.

use std::ops::Range;

use memchr::memmem;
use serde::Serialize;

use super::{Code, Refusal, Role, Text, form, part};

const MAX_SECTIONS: usize = 10_000;

#[derive(Clone, Debug)]
pub(super) struct Multipart {
    pub boundary: String,
    sections: Vec<Section>,
    /// What stands before the first boundary and after the last.
    margins: [Range<usize>; 2],
}

#[derive(Clone, Debug)]
struct Section {
    head: Range<usize>,
    body: Range<usize>,
    name: Option<String>,
    /// By its label. Such a section is scanned as far as it can be even if it is not UTF-8.
    is_text: bool,
    /// The main media type, if some of the section cannot be scanned.
    unread: Option<&'static str>,
}

/// A section that was not scanned, in words that are fit to record.
#[derive(Clone, Debug, Serialize)]
pub struct Unread {
    /// Counted from 1.
    pub part: usize,
    pub media: &'static str,
    pub bytes: usize,
}

impl Multipart {
    pub fn parse(raw: &[u8], boundary: &str) -> Option<Self> {
        let marker = format!("--{boundary}");
        let starts_line = |at: &usize| *at == 0 || raw.get(at - 1) == Some(&b'\n');
        let (mut sections, mut open, mut preamble) = (Vec::new(), None, 0);
        // Servers differ on whether a bare line feed ends a line where the others end in CRLF.
        let mut crlf = None;
        for at in memmem::find_iter(raw, &marker).filter(starts_line) {
            if crlf.is_some_and(|crlf| crlf != raw.split_at(at).0.ends_with(b"\r\n")) {
                return None;
            }
            match open {
                Some(start) => sections.push(Section::read(raw, start..at)?),
                None => preamble = at,
            }
            let rest = raw.get(at + marker.len()..)?;
            if rest.starts_with(b"--") {
                let margins = [0..preamble, at + marker.len() + 2..raw.len()];
                let are_text = margins.iter().all(|margin| text(raw, margin).is_some());
                return are_text.then(|| Self { boundary: boundary.to_owned(), sections, margins });
            }
            let (padding, _) = rest.split_at(memchr::memchr(b'\n', rest)? + 1);
            if !padding.trim_ascii().is_empty() || sections.len() == MAX_SECTIONS {
                return None;
            }
            crlf.get_or_insert(padding.ends_with(b"\r\n"));
            open = Some(at + marker.len() + padding.len());
        }
        None
    }

    /// Reads a changed copy, in which no new value may have passed for a boundary.
    pub fn again(&self, raw: &[u8]) -> Result<Self, Refusal> {
        let count = |multipart: &Self| (multipart.sections.len(), multipart.margins[1].len() > 2);
        (Self::parse(raw, &self.boundary).filter(|again| count(again) == count(self)))
            .ok_or_else(|| Refusal::new(Code::Malformed, "a value holds the multipart boundary"))
    }

    pub fn unread(&self) -> impl Iterator<Item = Unread> {
        (1..).zip(&self.sections).filter_map(|(part, section)| {
            Some(Unread { part, media: section.unread?, bytes: section.body.len() })
        })
    }

    pub fn each_text(&self, raw: &[u8], visit: &mut dyn FnMut(&Text<'_>)) {
        let read = |span: &Range<usize>| part::patched(raw.get(span.clone()).unwrap_or_default());
        let wrapping = |span: &Range<usize>, visit: &mut dyn FnMut(&Text<'_>)| {
            visit(&Text { role: Role::Key, ..Text::plain(&read(span), span.start) });
        };
        let ([preamble, epilogue], mut names) = (&self.margins, form::Names::default());
        wrapping(preamble, visit);
        for Section { head, body, name, is_text, .. } in &self.sections {
            wrapping(head, visit);
            if *is_text || text(raw, body).is_some() {
                names.visit(name.as_deref(), &Text::plain(&read(body), body.start), visit);
            }
        }
        wrapping(epilogue, visit);
    }
}

/// The `name` of a `Content-Disposition`, or `None` if servers might read it in different ways.
fn field_name(disposition: &str) -> Option<Option<String>> {
    let mut quoted = false;
    let parameters = disposition.split(|c| {
        quoted ^= c == '"';
        c == ';' && !quoted
    });
    let pairs = parameters.filter_map(|parameter| parameter.split_once('='));
    let mut names =
        pairs.filter(|(key, _)| key.trim().trim_end_matches('*').eq_ignore_ascii_case("name"));
    let name = names.next().map(|(_, name)| name.trim().trim_matches('"').to_owned());
    (names.next().is_none() && !disposition.contains("\\\"")).then_some(name)
}

impl Section {
    /// `span` ends with the line break that belongs to the next boundary.
    fn read(raw: &[u8], span: Range<usize>) -> Option<Self> {
        let whole = raw.get(span.clone())?;
        let lines = whole.split_inclusive(|byte| *byte == b'\n');
        let length: usize =
            lines.take_while(|line| !matches!(*line, b"\n" | b"\r\n")).map(<[u8]>::len).sum();
        let rest = whole.get(length..)?;
        let after_gap = rest.get(memchr::memchr(b'\n', rest).map_or(0, |at| at + 1)..)?;
        let content = after_gap.strip_suffix(b"\n").unwrap_or(after_gap);
        let start = span.end - after_gap.len();
        let body = start..start + content.strip_suffix(b"\r").unwrap_or(content).len();
        let head = span.start..span.start + length;

        let headers = String::from_utf8_lossy(raw.get(head.clone())?);
        let header = |wanted: &str| {
            let mut fields = headers.lines().filter_map(|line| line.split_once(':'));
            fields
                .find(|(name, _)| name.eq_ignore_ascii_case(wanted))
                .map(|(_, value)| value.trim())
        };
        let label = header("content-type").unwrap_or("text/").to_ascii_lowercase();
        let media = ["text", "image", "audio", "video", "application", "multipart"]
            .into_iter()
            .find(|main| label.starts_with(main));
        let as_sent = |coding: &str| {
            ["7bit", "8bit", "binary"].iter().any(|plain| plain.eq_ignore_ascii_case(coding))
        };
        let readable = [&head, &body].into_iter().all(|span| text(raw, span).is_some())
            && media != Some("multipart")
            && header("content-transfer-encoding").is_none_or(as_sent);
        let dispositions = headers.to_ascii_lowercase().matches("content-disposition").count();
        let name = match header("content-disposition") {
            _ if dispositions > 1 => return None,
            Some(value) => field_name(value)?,
            None => None,
        };
        let is_text = media == Some("text") && !raw.get(body.clone())?.contains(&0);
        Some(Self {
            head,
            body,
            name,
            is_text,
            unread: (!readable).then(|| media.unwrap_or("other")),
        })
    }
}

fn text<'a>(raw: &'a [u8], span: &Range<usize>) -> Option<&'a str> {
    std::str::from_utf8(raw.get(span.clone())?).ok().filter(|text| !text.contains('\0'))
}
