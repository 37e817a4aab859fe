//! Text files that people write, and problems that point at a line in one.

use std::fmt;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use miette::{Diagnostic, GraphicalReportHandler, GraphicalTheme, LabeledSpan, NamedSource};

/// A decoded file and the name that messages call it by.
#[derive(Clone, Debug)]
pub struct Source(Arc<NamedSource<String>>);

impl serde::Serialize for Source {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.0.name(), self.text()).serialize(serializer)
    }
}

impl<'de> serde::Deserialize<'de> for Source {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        <(String, String)>::deserialize(from).map(|(name, text)| Self::new(name, text))
    }
}

impl Source {
    pub fn new(name: impl AsRef<str>, text: String) -> Self {
        Self(Arc::new(NamedSource::new(name, text)))
    }

    /// Reads TOML or Cedar.
    pub fn read(path: &Path) -> Result<Self, Problem> {
        let exact = Self::read_exactly(path)?;
        Ok(Self::new(exact.0.name(), plain_spaces(exact.text())))
    }

    pub fn read_exactly(path: &Path) -> Result<Self, Problem> {
        let text = read_text(path)
            .map_err(|error| Problem::error(format!("cannot read {}: {error}", path.display())))?;
        Ok(Self::new(path.display().to_string(), text))
    }

    /// Reads JSON, also with the comments and trailing commas that editors allow.
    pub fn json(&self) -> Result<serde_json::Value, Problem> {
        serde_json::from_str(self.text()).or_else(|_| {
            let parsed = jsonc_parser::parse_to_serde_value(
                &plain_spaces(self.text()),
                &jsonc_parser::ParseOptions::default(),
            );
            parsed.map_err(|error| {
                let (name, line) = (self.0.name(), error.line_display());
                Problem::error(format!("{name}:{line}: this is not JSON: {}", error.kind()))
            })
        })
    }

    /// `top` are keys that people put below a section by mistake.
    pub fn toml<T: serde::de::DeserializeOwned>(&self, top: &[&str]) -> Result<T, Problem> {
        toml::from_str(self.text()).map_err(|error| explain(self, &error, top))
    }

    pub fn json_or_yaml(&self) -> Result<serde_json::Value, Problem> {
        if self.text().trim_start().starts_with(['{', '/']) {
            return self.json();
        }
        // The default budget is for small files from strangers. Aliases stay bounded.
        let budget =
            serde_saphyr::budget! { max_events: 50_000_000, max_nodes: 20_000_000, max_depth: 128 };
        let options =
            serde_saphyr::options! { budget: budget, strict_booleans: true, with_snippet: false };
        serde_saphyr::from_str_with_options(self.text(), options).map_err(|error| {
            Problem::error(format!("{}: this is not YAML: {error}", self.0.name()))
        })
    }

    pub fn name(&self) -> &str {
        self.0.name()
    }

    pub fn text(&self) -> &str {
        self.0.inner()
    }

    pub fn error(&self, span: Range<usize>, message: impl Into<String>) -> Problem {
        // An error at the very end points at the last thing that was written.
        let end = self
            .text()
            .trim_end()
            .char_indices()
            .next_back()
            .map_or(0..0, |(at, c)| at..at + c.len_utf8());
        let span = if span.start >= end.end { end } else { span };
        Problem { place: Some((self.clone(), span)), ..Problem::error(message) }
    }

    /// `NAME:LINE` for a byte offset.
    pub fn locate(&self, offset: usize) -> String {
        let line = self.text().bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        format!("{}:{line}", self.0.name())
    }
}

/// Rewords serde's "unknown field `a`, expected one of `b`, `c`" to name the nearest valid one.
fn explain(source: &Source, error: &toml::de::Error, top: &[&str]) -> Problem {
    let (message, span) = (error.message().trim(), error.span().unwrap_or_default());
    let mut quoted = message.split('`').skip(1).step_by(2);
    match quoted.next() {
        Some(given) if message.starts_with("unknown field") && top.contains(&given) => source
            .error(span, format!("`{given}` is not a key of this section"))
            .help("move it above the first [section]"),
        Some(given) if message.starts_with("unknown field") => {
            source.error(span, format!("unknown key `{given}`")).suggest(given, quoted)
        }
        Some(given) if message.starts_with("unknown variant") => {
            source.error(span, message.replacen("variant", "value", 1)).suggest(given, quoted)
        }
        _ => {
            let (given, expected) = message.rsplit_once(", expected ").unwrap_or((message, ""));
            let expected = match expected {
                "" => "",
                name if name.starts_with("struct ") => ", expected a table",
                "u64" | "usize" => ", expected a whole number that is not negative",
                "a nonzero u16" => ", expected a whole number from 1 to 65,535",
                "a nonzero u8" => ", expected a whole number from 1 to 255",
                _ => return source.error(span, message),
            };
            source.error(span, given.replacen("missing field", "missing key", 1) + expected)
        }
    }
}

/// Reads a file in UTF-8 or UTF-16, with or without a BOM, and gives it line feeds.
pub fn read_text(path: &Path) -> io::Result<String> {
    let text = decode(&std::fs::read(path)?)?;
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

/// Decodes UTF-8 or UTF-16 and drops the BOM.
pub fn decode(bytes: &[u8]) -> io::Result<String> {
    match bytes {
        [0xEF, 0xBB, 0xBF, rest @ ..] => utf8(rest),
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0, ..] if is_utf16(bytes) => utf16(bytes, u16::from_be_bytes),
        _ if is_utf16(bytes) => utf16(bytes, u16::from_le_bytes),
        _ => utf8(bytes),
    }
}

pub fn is_utf16(start: &[u8]) -> bool {
    matches!(
        start,
        [0xFF, 0xFE, ..]
            | [0xFE, 0xFF, ..]
            | [1..=0x7F, 0, 1..=0xFF, 0, ..]
            | [0, 1..=0x7F, 0, 1..=0xFF, ..]
    )
}

fn utf8(bytes: &[u8]) -> io::Result<String> {
    std::str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
        let line = bytes.iter().take(error.valid_up_to()).filter(|&&b| b == b'\n').count() + 1;
        let message = format!("line {line} is not UTF-8; save the file as UTF-8");
        io::Error::new(io::ErrorKind::InvalidData, message)
    })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> io::Result<String> {
    let (pairs, odd) = bytes.as_chunks();
    let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
    text.ok().filter(|_| odd.is_empty()).ok_or_else(|| {
        io::Error::new(io::ErrorKind::InvalidData, "it is damaged UTF-16; save the file as UTF-8")
    })
}

/// Text pasted from a web page has non-breaking spaces. Outside quotes they can only mean a space.
fn plain_spaces(text: &str) -> String {
    let (mut quote, mut escaped) = (None, false);
    let plain = |c: char| {
        match (quote, c) {
            (_, '\n') => quote = None,
            (None, '"' | '\'') => quote = Some(c),
            (Some(open), _) if c == open && !escaped => quote = None,
            (None, '\u{A0}' | '\u{202F}' | '\u{FEFF}') => return ' ',
            _ => {}
        }
        escaped = quote == Some('"') && c == '\\' && !escaped;
        c
    };
    text.chars().map(plain).collect()
}

/// An error or a warning about something that a person wrote.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    message: String,
    help: Option<String>,
    place: Option<(Source, Range<usize>)>,
    warning: bool,
}

impl Problem {
    pub fn error(message: impl Into<String>) -> Self {
        Self { message: message.into(), help: None, place: None, warning: false }
    }

    pub fn at(self, source: &Source, span: Range<usize>) -> Self {
        Self { help: self.help, ..source.error(span, self.message) }
    }

    pub fn into_warning(self) -> Self {
        Self { warning: true, ..self }
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// Adds "did you mean" for the known name that is nearest to `given`.
    pub fn suggest<'a>(self, given: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let given = given.to_lowercase();
        let likeness = |name: &str| strsim::jaro_winkler(&given, &name.to_lowercase());
        match known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
            Some(nearest) => self.help(format!("did you mean `{nearest}`?")),
            None => self,
        }
    }

    pub fn is_warning(&self) -> bool {
        self.warning
    }

    /// `NAME:LINE`, when the problem has a place.
    pub fn location(&self) -> Option<String> {
        self.place.as_ref().map(|(source, span)| source.locate(span.start))
    }

    /// The problem on one line, for logs.
    pub fn brief(&self) -> String {
        let place = self.location().map(|place| format!("{place}: ")).unwrap_or_default();
        let help = self.help.as_ref().map(|help| format!(" ({help})")).unwrap_or_default();
        format!("{place}{}{help}", self.message)
    }

    /// The problem with an excerpt of its file, for a terminal.
    pub fn render(&self) -> String {
        let mut out = String::new();
        let handler = GraphicalReportHandler::new_themed(GraphicalTheme::none())
            .with_wrap_lines(false)
            .with_context_lines(1);
        if handler.render_report(&mut out, self).is_err() {
            out = self.brief();
        }
        // An excerpt must not print a credential that was put in the config by mistake.
        if let Ok(secret) = regex::Regex::new(
            r#"(://[^/:@\s]*:|\b\w*(?:token|password|secret|api_key)\s*=\s*["'])[^\s@"']+([@"'])"#,
        ) {
            out = secret.replace_all(&out, "${1}***${2}").into_owned();
        }
        let level = if self.warning { "warning" } else { "error" };
        format!("{level}: {}", out.trim().trim_start_matches(['x', '!']).trim_start())
    }
}

impl Diagnostic for Problem {
    fn help<'a>(&'a self) -> Option<Box<dyn fmt::Display + 'a>> {
        self.help.as_ref().map(|help| Box::new(help) as _)
    }

    fn source_code(&self) -> Option<&dyn miette::SourceCode> {
        self.place.as_ref().map(|(source, _)| &*source.0 as _)
    }

    fn labels(&self) -> Option<Box<dyn Iterator<Item = LabeledSpan> + '_>> {
        let (_, span) = self.place.as_ref()?;
        Some(Box::new(std::iter::once(LabeledSpan::underline(span.clone()))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_encoding_gives_the_same_text() {
        let text = "mode = \"é\"\n";
        let le: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let be: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let marked = [
            [b"\xEF\xBB\xBF", text.as_bytes()].concat(),
            [b"\xFF\xFE".as_slice(), &le].concat(),
            [b"\xFE\xFF".as_slice(), &be].concat(),
        ];
        for bytes in marked.iter().chain([&le, &be]) {
            assert_eq!(decode(bytes).unwrap(), text);
        }
    }

    #[test]
    fn a_legacy_encoding_is_refused_with_its_line() {
        assert!(decode(b"a\ncaf\xE9").unwrap_err().to_string().contains("line 2"));
    }

    #[test]
    fn non_breaking_spaces_survive_only_in_quotes() {
        assert_eq!(plain_spaces("a\u{A0}= \"\\\"\u{A0}\"\u{A0}"), "a = \"\\\"\u{A0}\" ");
    }
}
