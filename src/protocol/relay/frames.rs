//! Cuts a stream into the pieces that are judged, and opens a server-sent event.

use bytes::{Bytes, BytesMut};

use crate::protocol::body::{Lease, Stop};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::protocol) enum Framing {
    /// Server-sent events, one by one.
    Events,
    /// One line at a time.
    Lines,
    /// Whatever has come.
    Text,
    /// Everything, at the end. Only for a reply that is not being held back.
    Whole,
}

#[derive(Debug)]
pub(in crate::protocol) struct Framer {
    pub framing: Framing,
    buffer: BytesMut,
    /// How much of the buffer is known to hold no end of a piece.
    searched: usize,
    limit: usize,
    lease: Lease,
}

impl Framer {
    pub fn new(framing: Framing, limit: usize, lease: Lease) -> Self {
        Self { framing, buffer: BytesMut::new(), searched: 0, limit, lease }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The next whole piece. It is an error for an unfinished one to outgrow its limit.
    pub fn pop(&mut self) -> Result<Option<Bytes>, Stop> {
        let unsearched = self.buffer.get(self.searched..).unwrap_or_default();
        let after = |at: usize| self.searched + at + 1;
        let end = match self.framing {
            Framing::Events => memchr::memchr2_iter(b'\r', b'\n', unsearched)
                .find_map(|at| event_end(&self.buffer, self.searched + at)),
            Framing::Lines => memchr::memchr(b'\n', unsearched).map(after),
            Framing::Text => Some(self.buffer.len()).filter(|length| *length > 0),
            Framing::Whole => None,
        };
        self.searched = if end.is_some() { 0 } else { self.buffer.len() };
        match end {
            Some(end) => Ok(Some(self.buffer.split_to(end).freeze())),
            None if self.buffer.len() > self.limit => Err(Stop::TooLarge),
            None => self.lease.resize(self.buffer.len()).then_some(None).ok_or(Stop::NoRoom),
        }
    }

    /// What is left when the stream ends.
    pub fn finish(&mut self) -> Bytes {
        self.buffer.split().freeze()
    }
}

/// Where the event ends, if the line break at `at` ends an empty line. Lines end in CR, LF or CRLF.
fn event_end(buffer: &[u8], at: usize) -> Option<usize> {
    let (previous, this) = (at.checked_sub(1).and_then(|at| buffer.get(at)), buffer.get(at)?);
    let empty_line = matches!((previous, this), (None | Some(b'\n'), _) | (Some(b'\r'), b'\r'));
    empty_line.then(|| at + 1 + usize::from(*this == b'\r' && buffer.get(at + 1) == Some(&b'\n')))
}

/// An event's data, joined as a client joins it.
pub fn event_data(event: &Bytes) -> Bytes {
    let data: Vec<_> =
        lines(event).filter_map(|(line, _)| split_data(line)).map(|(_, value)| value).collect();
    if let [only] = data.as_slice() { event.slice_ref(only) } else { data.join(&b'\n').into() }
}

/// An event's other lines.
pub fn event_fields(event: &[u8]) -> impl Iterator<Item = &[u8]> {
    lines(event).map(|(line, _)| line).filter(|line| !line.is_empty() && split_data(line).is_none())
}

/// The event with other data, and other fields where given.
pub fn write_event<'a>(
    event: &'a [u8],
    data: &[u8],
    mut fields: impl Iterator<Item = &'a [u8]>,
) -> Bytes {
    let (mut data, mut out) = (data.split(|&byte| byte == b'\n'), Vec::with_capacity(event.len()));
    let mut left = lines(event).filter(|(line, _)| split_data(line).is_some()).count();
    for (line, ending) in lines(event) {
        match split_data(line) {
            Some((field, _)) => {
                // The last of its data lines is followed by any that the new data has more.
                left -= 1;
                let values = data.by_ref().take(if left == 0 { usize::MAX } else { 1 });
                let field = |value: &[u8]| match value {
                    [b' ', ..] if !field.ends_with(b" ") => b"data: ",
                    [_, ..] if field.ends_with(b"data") => b"data: ",
                    _ => field,
                };
                out.extend(values.flat_map(|value| [field(value), value, ending].concat()));
            }
            None if line.is_empty() => out.extend(ending),
            None => out.extend([fields.next().unwrap_or(line), ending].concat()),
        }
    }
    out.into()
}

fn lines(mut rest: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        let (line, after) =
            rest.split_at(memchr::memchr2(b'\r', b'\n', rest).unwrap_or(rest.len()));
        let (ending, after) =
            after.split_at(if after.starts_with(b"\r\n") { 2 } else { after.len().min(1) });
        (!std::mem::replace(&mut rest, after).is_empty()).then_some((line, ending))
    })
}

/// Splits `data: value` after the space. The name alone is an empty line of data.
fn split_data(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let value = line.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(line).strip_prefix(b"data")?;
    let value = if value.is_empty() { value } else { value.strip_prefix(b":")? };
    Some(line.split_at(line.len() - value.strip_prefix(b" ").unwrap_or(value).len()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::body::Budget;

    #[test]
    fn an_event_leaves_when_its_empty_line_has_come_wherever_the_stream_is_cut() {
        for ending in ["\n", "\r\n", "\r"] {
            let stream = "\ndata: a\ndata: b\n\n: note\n\n".replace('\n', ending);
            for cut in 0..stream.len() {
                let mut framer = Framer::new(Framing::Events, 100, Budget::new(100).lease());
                let mut pieces = Vec::new();
                for chunk in [&stream.as_bytes()[..cut], &stream.as_bytes()[cut..]] {
                    framer.push(chunk);
                    pieces.extend(std::iter::from_fn(|| framer.pop().unwrap()));
                }
                assert_eq!(pieces.concat(), stream.as_bytes());
                assert!(pieces.iter().any(|piece| event_data(piece) == "a\nb"), "{ending:?} {cut}");
                assert!(pieces.iter().all(|piece| write_event(
                    piece,
                    &event_data(piece),
                    event_fields(piece)
                ) == piece));
            }
        }
    }
}
