//! A request's path, normalised once. Routing, rules and the upstream all get this form.

use std::borrow::Cow;
use std::fmt::Write;

use percent_encoding::percent_decode_str;

use crate::call::{Code, Refusal, vocabulary};

/// Segments are never empty, `.` or `..`. Unreserved characters are decoded, and every other
/// escape is in capitals, as RFC 3986 has it.
#[derive(Debug, Default)]
pub(super) struct Path {
    pub segments: Vec<String>,
    pub trailing_slash: bool,
    /// What remains of the path as it was sent, unless it had `..`, which could leave the upstream's URL.
    sent: Option<String>,
    malformed: bool,
}

impl Path {
    pub fn normalise(raw: &str) -> Self {
        let mut path = Self { sent: Some(raw.to_owned()), ..Self::default() };
        for segment in raw.split('/').skip(1) {
            let normal = normal_segment(segment).unwrap_or_else(|| {
                path.malformed = true;
                segment.to_owned()
            });
            path.trailing_slash = matches!(normal.as_str(), "" | "." | "..");
            match normal.as_str() {
                "" => {}
                "." if path.segments.first().is_some_and(|first| first != "v1") => {}
                "." => path.sent = None,
                ".." => path.sent = path.segments.pop().and(None),
                _ => path.segments.push(normal),
            }
        }
        path
    }

    pub fn take_first(&mut self) -> Option<String> {
        if let Some(sent) = &mut self.sent {
            let rest = sent.trim_start_matches('/').trim_start_matches(|c| c != '/').len();
            sent.drain(..sent.len() - rest);
        }
        (!self.segments.is_empty()).then(|| self.segments.remove(0))
    }

    /// Takes off `/v1/sessions/{name}`, and gives the name.
    pub fn take_session(&mut self) -> Option<String> {
        if !matches!(self.segments.as_slice(), [v1, sessions, _, _, ..] if v1 == "v1" && sessions == "sessions")
        {
            return None;
        }
        let [_, _, name] = [(); 3].map(|()| self.take_first());
        name.map(|name| decode(&name).into_owned())
    }

    /// Refuses a path that servers read in different ways.
    pub fn check(&self, allow_encoded_slashes: bool) -> Result<(), Refusal> {
        if self.malformed {
            return Err(Refusal::new(Code::Malformed, "the path has a `%` that starts no escape"));
        }
        for segment in self.segments.iter().filter(|segment| segment.contains(['%', ';'])) {
            let decoded = percent_decode_str(segment).decode_utf8();
            let decoded =
                decoded.map_err(|_| Refusal::new(Code::Malformed, "the path is not UTF-8"))?;
            let is_dots = |piece: &str| matches!(piece.split(';').next(), Some("." | ".."));
            let reason = if decoded.contains(char::is_control) {
                "the path has a control character"
            } else if decoded.split(['/', '\\']).any(is_dots) {
                "the path has a disguised `.` or `..` segment"
            } else if decoded.contains(['/', '\\']) && !allow_encoded_slashes {
                "the path has an encoded slash or a backslash; the upstream's `allow_encoded_slashes` lets it pass"
            } else {
                continue;
            };
            return Err(Refusal::new(Code::Ambiguous, reason));
        }
        Ok(())
    }

    pub fn normal(&self) -> String {
        self.join(|segment| segment)
    }

    /// For shadow mode, which changes nothing that it need not.
    pub fn as_sent(&self) -> String {
        self.sent.clone().unwrap_or_else(|| self.normal())
    }

    /// The path with `{}` for each segment that might be content.
    pub fn template(&self) -> String {
        let mut count = 0;
        self.join(|segment| {
            count += 1;
            if count <= 16 && vocabulary::is_common(segment) { segment } else { "{}" }
        })
        .chars()
        .take(256)
        .collect()
    }

    fn join<'a>(&'a self, mut show: impl FnMut(&'a str) -> &'a str) -> String {
        let segments = self.segments.iter().flat_map(|segment| ["/", show(segment)]);
        segments.chain(self.trailing_slash.then_some("/")).collect()
    }
}

pub(super) fn decode(segment: &str) -> Cow<'_, str> {
    percent_decode_str(segment).decode_utf8_lossy()
}

fn normal_segment(raw: &str) -> Option<String> {
    let (mut normal, mut bytes) = (String::with_capacity(raw.len()), raw.bytes());
    while let Some(byte) = bytes.next() {
        let mut digit = || char::from(bytes.next()?).to_digit(16);
        let (byte, escaped) =
            if byte == b'%' { ((digit()? * 16 + digit()?) as u8, true) } else { (byte, false) };
        if byte.is_ascii_alphanumeric()
            || b"-._~".contains(&byte)
            || (!escaped && b"!$&'()*+,;=:@[]".contains(&byte))
        {
            normal.push(char::from(byte));
        } else {
            write!(normal, "%{byte:02X}").ok()?;
        }
    }
    Some(normal)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_path_become_one() {
        for raw in ["/a/b", "//a//b", "/a/./b", "/a/x/../b", "/a/x/%2e%2E/b", "/%61/b", "/../a/b"] {
            assert_eq!(Path::normalise(raw).normal(), "/a/b", "{raw}");
        }
        assert_eq!(Path::normalise("/a%3fb/é/").normal(), "/a%3Fb/%C3%A9/");
    }

    #[test]
    fn paths_that_servers_read_differently_are_refused() {
        for raw in ["/a%2Fb", "/a\\b", "/a/..;/b", "/a%00", "/a%zz", "/a%FF"] {
            assert!(Path::normalise(raw).check(false).is_err(), "{raw}");
        }
        assert!(Path::normalise("/a%2Fb").check(true).is_ok());
        assert!(Path::normalise("/a%2F..%2Fb").check(true).is_err());
    }

    #[test]
    fn prefixes_come_off_both_forms() {
        let mut path = Path::normalise("/v1/sessions/a%20b//pay//users/%61lice");
        assert_eq!(path.take_session().unwrap(), "a b");
        assert_eq!(path.take_first().unwrap(), "pay");
        assert_eq!(
            [path.normal(), path.as_sent(), path.template()],
            ["/users/alice", "//users/%61lice", "/users/{}"]
        );
    }
}
