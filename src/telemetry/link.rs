//! A call's place in a distributed trace, as W3C's `traceparent` carries it.

use http::{HeaderMap, HeaderValue};

#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub trace_id: u128,
    /// The caller's span.
    pub parent: Option<u64>,
    pub parent_sampled: bool,
    /// Our own span, if it will be exported.
    pub span: Option<u64>,
}

impl Link {
    /// The caller's context. An invalid header counts as none, as the standard says.
    pub fn of_caller(traceparent: &str) -> Option<Self> {
        let mut fields = traceparent.trim().split('-');
        let mut hex = |width| {
            let field = fields
                .next()
                .filter(|f| f.len() == width && f.bytes().all(|b| b.is_ascii_hexdigit()))?;
            u128::from_str_radix(field, 16).ok()
        };
        let (version, trace_id, parent, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
        let valid = version != 0xFF
            && trace_id != 0
            && parent != 0
            && (version > 0 || fields.next().is_none());
        valid.then_some(Self {
            trace_id,
            parent: Some(parent as u64),
            parent_sampled: flags & 1 == 1,
            span: None,
        })
    }

    /// Makes our span the parent of the upstream's. Without one, the caller's header stays.
    pub fn pass_on(&self, headers: &mut HeaderMap) {
        let Some(span) = self.span else { return };
        let flags = u8::from(self.parent_sampled || self.parent.is_none());
        if let Ok(value) =
            HeaderValue::try_from(format!("00-{:032x}-{span:016x}-{flags:02x}", self.trace_id))
        {
            headers.insert("traceparent", value);
        }
    }
}
