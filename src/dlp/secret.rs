//! Credentials: known token formats, passwords in URLs, and values under a telling name.

use regex::bytes::Regex;

use super::context::{Haystack, is_one_of, is_word_byte, words};
use super::{Found, Hit};
use crate::call::Kind;

/// Formats that say what they are, whatever stands around them.
const FORMATS: &[&str] = &[
    r"(?:AKIA|ASIA)[A-Z2-7]{16}\b",                              // AWS
    r"gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{22,}",            // GitHub
    r"glpat-[\w-]{20,}",                                         // GitLab
    r"[sr]k_(?:live|test)_\w{16,}|whsec_[A-Za-z0-9]{24,}",       // Stripe
    r"xox[abeprs]-[A-Za-z0-9-]{16,}",                            // Slack
    r"sk-(?:ant-|proj-|svcacct-)[\w-]{20,}|sk-[A-Za-z0-9]{32,}", // Anthropic, OpenAI
    r"AIza[\w-]{35}",                                            // Google
    r"npm_[A-Za-z0-9]{36}|hf_[A-Za-z0-9]{34}",                   // npm, Hugging Face
    r"SG\.[\w-]{22}\.[\w-]{43}",                                 // SendGrid
    r"aegis_[0-9a-f]{48}",
    r"eyJ[\w-]{8,}\.eyJ[\w-]{4,}\.[\w-]*", // JWT
    r"Bearer [\w.~+/-]{20,}=*",
];
/// A key that is cut off still has its body taken.
const PRIVATE_KEY: &str = concat!(
    r"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:[\w\s+/=:,.]|\\[nr]|-\w)*",
    r"(?:-----END [A-Z ]*PRIVATE KEY(?: BLOCK)?-----)?"
);
const SHORTEST_TOKEN: usize = 16;

const PASSWORDS: &[&str] = &["password", "passwd", "pwd", "passphrase"];
const TOKENS: &[&str] = &["secret", "token", "apikey", "credential", "credentials"];
const BEFORE_KEY: &[&str] =
    &["api", "secret", "access", "private", "auth", "signing", "encryption"];
/// Tokens that only mark a place in a listing.
const BEFORE_CURSOR: &[&str] =
    &["page", "next", "continuation", "pagination", "sync", "idempotency"];

#[derive(Debug)]
pub(super) struct Tokens(Regex);

impl Tokens {
    pub fn new() -> Result<Self, regex::Error> {
        Regex::new(&format!("(?-u){}|{PRIVATE_KEY}", FORMATS.join("|"))).map(Self)
    }

    pub fn find(&self, haystack: Haystack<'_>, found: &mut Found) {
        if haystack.text.len() < SHORTEST_TOKEN {
            return;
        }
        for token in self.0.find_iter(haystack.text.as_bytes()) {
            let value = token.as_bytes().strip_prefix(b"Bearer ");
            let fits = match value {
                Some(value) => looks_random(&String::from_utf8_lossy(value)),
                None => token.as_bytes().starts_with(b"-") || haystack.starts_word(token.start()),
            };
            let length = value.map_or(token.len(), <[u8]>::len);
            found.extend(fits.then(|| (Kind::SECRET, token.end() - length..token.end())));
        }
    }
}

/// The password of `scheme://user:password@host`, given the `@`.
pub(super) fn in_url(haystack: Haystack<'_>, at: usize) -> Option<Hit> {
    let outside = |byte| b"/@ \t\r\n\"\0".contains(&byte);
    let length = (1..=512).take_while(|&back| !outside(haystack.byte_before(at, back))).count();
    let (_, password) = haystack.text.get(at - length..at)?.split_once(':')?;
    let fits = haystack.before(at - length, 3) == "://" && !is_placeholder(password);
    fits.then(|| (Kind::SECRET, at - password.len()..at))
}

/// The whole value of a field such as `"password"`.
pub(super) fn in_named_field(haystack: Haystack<'_>) -> Option<Hit> {
    // A named object, such as `credentials`, is opened and judged field by field.
    let fits =
        !haystack.text.starts_with("{\"") && Sort::of(haystack.name?)?.fits(haystack.text, true);
    fits.then_some((Kind::SECRET, 0..haystack.text.len()))
}

/// The value in `password: 'value'` or `API_KEY=value`, given the `:` or `=`.
///
/// `examined` is where the last long value ended. Reading each again from every `=` in it would
/// make `token=token=...` a thousand times dearer than prose.
pub(super) fn after_name(haystack: Haystack<'_>, at: usize, examined: &mut usize) -> Option<Hit> {
    if at < *examined {
        return None;
    }
    let before = haystack.before(at, 48).trim_end_matches([' ', '"', '\'', '\\']);
    let name = before
        .rsplit(|c: char| !(is_word_byte(c as u8) && c.is_ascii()) && c != '-' && c != ' ')
        .next()?;
    let sort = Sort::of(name)?;

    let after = haystack.after(at + 1, 1024);
    let opened = after.trim_start_matches([' ', '\t', '\\']);
    let quote = opened.chars().next().filter(|c| "\"'`".contains(*c));
    let rest = opened.get(usize::from(quote.is_some())..)?;
    let value = match quote {
        Some(quote) => rest.split([quote, '\n']).next()?.trim_end_matches('\\'),
        None => rest.split(|c: char| c.is_whitespace() || "\"'`&,;\\".contains(c)).next()?,
    };
    let start = at + 1 + after.len() - rest.len();
    if value.len() > 64 {
        *examined = start + value.len();
    }
    sort.fits(value, quote.is_some()).then(|| (Kind::SECRET, start..start + value.len()))
}

#[derive(Clone, Copy)]
enum Sort {
    /// People choose these, so almost any value is one.
    Password,
    /// Machines make these, so a value that is one looks random.
    Token,
}

impl Sort {
    /// Goes by the end of the name: `auth_token` holds a secret, and `token_count` does not.
    fn of(name: &str) -> Option<Self> {
        let ending = name.bytes().last()?.to_ascii_lowercase();
        if name.len() > 128 || !b"detnyls".contains(&ending) {
            return None;
        }
        let (previous, last) = words(name).fold(("", ""), |(_, last), word| (last, word));
        let token = (is_one_of(last, TOKENS) && !is_one_of(previous, BEFORE_CURSOR))
            || (last.eq_ignore_ascii_case("key") && is_one_of(previous, BEFORE_KEY));
        if is_one_of(last, PASSWORDS) { Some(Self::Password) } else { token.then_some(Self::Token) }
    }

    fn fits(self, value: &str, quoted: bool) -> bool {
        if is_placeholder(value) {
            return false;
        }
        match self {
            Self::Token => value.len() >= SHORTEST_TOKEN && looks_random(value),
            // Unquoted, `password = args.password` and `password: get(name)` are code.
            Self::Password if !quoted => {
                value.len() >= 6
                    && !value.contains(['(', '[', '<'])
                    && !value.starts_with('/')
                    && value.contains(|c: char| c.is_ascii_digit() || "!@#$%^*+".contains(c))
            }
            Self::Password => value.len() >= 6 && value.split(' ').count() <= 2,
        }
    }
}

fn is_placeholder(value: &str) -> bool {
    ["[REDACTED", "${", "{{", "<", "%(", "$("].iter().any(|start| value.starts_with(start))
        || value.bytes().all(|byte| b"*xX.".contains(&byte))
        || (value.contains(['_', '$'])
            && value.bytes().all(|b| b.is_ascii_uppercase() || b"_$".contains(&b)))
        || is_one_of(value, &["password", "string", "secret"])
}

/// Words joined by dashes change between letters, capitals and digits far less often than a key.
fn looks_random(value: &str) -> bool {
    let class = |byte: u8| (byte.is_ascii_digit(), byte.is_ascii_uppercase());
    let alphanumerics = value.bytes().filter(u8::is_ascii_alphanumeric);
    let changes =
        alphanumerics.clone().zip(alphanumerics.skip(1)).filter(|&(a, b)| class(a) != class(b));
    !value.contains([' ', '(', '\n'])
        && value.bytes().any(|byte| byte.is_ascii_digit())
        && changes.count() * 5 >= value.len()
}
