//! A tool's route, such as `POST /orders/{id}/refund`.

use std::fmt;

use http::Method;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use crate::call::Name;

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Route {
    pub method: Method,
    pub segments: Vec<Segment>,
    pub trailing_slash: bool,
}

/// Fixed text, or one parameter with fixed text around it, as in `{id}.json`.
#[derive(Clone, Debug)]
pub struct Segment {
    pub prefix: String,
    pub parameter: Option<Name>,
    pub suffix: String,
}

impl Default for Route {
    fn default() -> Self {
        Self { method: Method::POST, segments: Vec::new(), trailing_slash: false }
    }
}

impl Route {
    pub fn parameters(&self) -> impl Iterator<Item = &Name> {
        self.segments.iter().filter_map(|segment| segment.parameter.as_ref())
    }

    /// Equal for two routes that match the same requests.
    pub fn pattern(&self) -> String {
        let segments = self.segments.iter().map(|Segment { prefix, parameter, suffix }| {
            format!("/{prefix}{}{suffix}", if parameter.is_some() { "{}" } else { "" })
        });
        let slash = if self.trailing_slash { "/" } else { "" };
        format!("{} {}{slash}", self.method, segments.collect::<String>())
    }
}

impl TryFrom<String> for Route {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const EXPECTED: &str = "expected a method and a path, such as \"POST /refunds/{id}\"";
        let words: Vec<_> = text.split_whitespace().collect();
        let &[method, path] = words.as_slice() else { return Err(EXPECTED) };
        let method = Method::from_bytes(method.to_ascii_uppercase().as_bytes());
        let method = method.ok().filter(|_| path.starts_with('/')).ok_or(EXPECTED)?;
        let slip = |known: &str| {
            method != known && strsim::damerau_levenshtein(method.as_str(), known) == 1
        };
        if ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD"].into_iter().any(slip) {
            return Err("the method is misspelt");
        }
        if path.contains("/:") {
            return Err("write a parameter as `{name}`, not `:name`");
        }
        if path.contains(['?', '#']) {
            return Err("a route has no query; declare query fields in `input`");
        }
        let segments = path.split('/').filter(|segment| !segment.is_empty()).map(Segment::parse);
        let segments = segments.collect::<Result<Vec<_>, _>>()?;
        let trailing_slash = path.ends_with('/') && !segments.is_empty();
        let route = Self { method, segments, trailing_slash };
        if route.parameters().any(|a| route.parameters().filter(|b| a == *b).count() > 1) {
            return Err("two parameters of the route have the same name");
        }
        Ok(route)
    }
}

impl Segment {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let around = text.split_once('{').and_then(|(prefix, rest)| {
            let (name, suffix) = rest.split_once('}').filter(|(name, _)| !name.is_empty())?;
            Some((prefix, Some(name), suffix))
        });
        let (prefix, name, suffix) = around.unwrap_or((text, None, ""));
        if [prefix, name.unwrap_or_default(), suffix].iter().any(|s| s.contains(['{', '}'])) {
            return Err("a path segment holds at most one `{parameter}`");
        }
        if matches!(text, "." | "..") || text.contains('*') {
            return Err("a route may not hold `.`, `..` or `*`; write `{name}` for any segment");
        }
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        Ok(Self { prefix: decode(prefix), parameter: name.map(Into::into), suffix: decode(suffix) })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.pattern();
        for name in self.parameters() {
            text = text.replacen("{}", &format!("{{{name}}}"), 1);
        }
        f.write_str(&text)?;
        if self.segments.is_empty() { f.write_str("/") } else { Ok(()) }
    }
}
