//! RFC 8259, read into a flat list of spans.

use std::borrow::Cow;

use super::{Error, Node, Rules, number, string};

pub(super) fn parse(text: &str, rules: Rules) -> Result<Vec<Node>, Error> {
    if u32::try_from(text.len()).is_err() {
        return Err(Error::Syntax(u32::MAX as usize));
    }
    let at = if text.starts_with('\u{FEFF}') { 3 } else { 0 };
    let nodes = Vec::with_capacity((text.len() / 12).min(256) + 1);
    let mut parser = Parser { text, at, rules, nodes, keys: Vec::new() };
    parser.value(0)?;
    while rules.sequence && parser.peek().is_some() {
        parser.value(0)?;
    }
    match parser.peek() {
        None => Ok(parser.nodes),
        Some(_) => Err(parser.syntax()),
    }
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    rules: Rules,
    nodes: Vec<Node>,
    /// The keys of the objects that are open, with their offsets.
    keys: Vec<(Cow<'a, str>, usize)>,
}

impl<'a> Parser<'a> {
    fn value(&mut self, depth: usize) -> Result<(), Error> {
        let length = match self.peek() {
            Some(b'{') => return self.container(depth, b'}'),
            Some(b'[') => return self.container(depth, b']'),
            Some(b'"') => return self.string().map(drop),
            Some(b't') if self.rest().starts_with(b"true") => 4,
            Some(b'f') if self.rest().starts_with(b"false") => 5,
            Some(b'n') if self.rest().starts_with(b"null") => 4,
            _ => number::length(self.rest()).or_else(|| self.non_finite()).ok_or(self.syntax())?,
        };
        self.at += length;
        self.push(self.at - length, 0);
        Ok(())
    }

    fn non_finite(&self) -> Option<usize> {
        let mut words = ["NaN", "Infinity", "-Infinity"].into_iter().filter(|_| self.rules.lenient);
        words.find(|word| self.rest().starts_with(word.as_bytes())).map(str::len)
    }

    fn container(&mut self, depth: usize, close: u8) -> Result<(), Error> {
        if depth == self.rules.max_depth {
            return Err(Error::TooDeep(depth));
        }
        let (index, first_key) = (self.nodes.len(), self.keys.len());
        self.push(self.at, 0);
        self.at += 1;
        let mut more = !self.eat(close);
        while more {
            if close == b'}' {
                self.key()?;
            }
            self.value(depth + 1)?;
            more = self.eat(b',');
            if !more && !self.eat(close) {
                return Err(self.syntax());
            }
        }
        let held = self.nodes.len() - index - 1;
        if let Some(node) = self.nodes.get_mut(index) {
            (node.end, node.extra) = (self.at as u32, held as u32);
        }
        self.close_keys(first_key)
    }

    fn key(&mut self) -> Result<(), Error> {
        if self.peek() != Some(b'"') {
            return Err(self.syntax());
        }
        let start = self.at;
        let (inner, escaped) = self.string()?;
        if !self.rules.lenient {
            let key = if escaped { string::unescape(inner).into() } else { inner.into() };
            self.keys.push((key, start));
        }
        if self.eat(b':') { Ok(()) } else { Err(self.syntax()) }
    }

    fn close_keys(&mut self, first: usize) -> Result<(), Error> {
        let keys = self.keys.get_mut(first..).unwrap_or_default();
        keys.sort_unstable_by(|(a, i), (b, j)| (a.len(), a, i).cmp(&(b.len(), b, j)));
        for pair in keys.windows(2) {
            if let [(a, _), (b, offset)] = pair
                && a == b
            {
                return Err(Error::RepeatedKey(*offset));
            }
        }
        self.keys.truncate(first);
        Ok(())
    }

    /// Gives what stands between the quotes, and whether it has an escape.
    fn string(&mut self) -> Result<(&'a str, bool), Error> {
        let (start, mut escaped) = (self.at, false);
        self.at += 1;
        loop {
            let rest = self.rest();
            let stop = memchr::memchr2(b'"', b'\\', rest).ok_or(Error::Syntax(start))?;
            // `fold` has no early exit, which lets the compiler check many bytes at a time.
            if rest.iter().take(stop).fold(false, |found, &byte| found | (byte < 0x20)) {
                return Err(self.syntax());
            }
            self.at += stop;
            if rest.get(stop) == Some(&b'"') {
                break;
            }
            escaped = true;
            self.at += string::escape(self.rest()).ok_or(self.syntax())?.1;
        }
        self.at += 1;
        self.push(start, u32::from(escaped));
        Ok((self.text.get(start + 1..self.at - 1).unwrap_or_default(), escaped))
    }

    fn push(&mut self, start: usize, extra: u32) {
        self.nodes.push(Node { start: start as u32, end: self.at as u32, extra });
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    /// Passes over white space and gives the next byte.
    fn peek(&mut self) -> Option<u8> {
        loop {
            match self.text.as_bytes().get(self.at) {
                Some(b' ' | b'\n' | b'\r' | b'\t') => self.at += 1,
                other => return other.copied(),
            }
        }
    }

    fn rest(&self) -> &'a [u8] {
        self.text.as_bytes().get(self.at..).unwrap_or_default()
    }

    fn syntax(&self) -> Error {
        Error::Syntax(self.at)
    }
}
