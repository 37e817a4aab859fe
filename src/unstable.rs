//! What the benchmarks and the fuzzers need. None of it is part of the product's interface.

use bytes::Bytes;

use crate::call::Part;
use crate::dlp::Scanner;
use crate::json::Rules;

type Target = fn(&[u8]);

/// Each panics if its input breaks a property.
pub const FUZZ_TARGETS: [(&str, Target); 7] = [
    ("json", crate::json::fuzz::read),
    ("splice", crate::handles::fuzz::splice),
    ("handles", crate::handles::fuzz::handles),
    ("events", crate::protocol::fuzz::events),
    ("routes", crate::protocol::fuzz::routes),
    ("trace", crate::trace::fuzz::read),
    ("journal", crate::state::fuzz::read),
];

/// The DLP engine as an empty config has it.
#[derive(Debug)]
pub struct Dlp(Scanner);

/// A body as the gateway has parsed it.
#[derive(Debug)]
pub struct Body(Part);

impl Dlp {
    pub fn new() -> Option<Self> {
        Scanner::new(&Default::default()).ok().map(Self)
    }

    /// Counts the findings.
    pub fn scan(&self, body: &Body) -> usize {
        self.0.lens(None).scan(&body.0, &mut |_| None).len()
    }
}

impl Body {
    pub fn parse(bytes: Bytes, is_json: bool) -> Option<Self> {
        let part =
            if is_json { Part::json(bytes, Rules::strict(64)).ok()? } else { Part::text(bytes) };
        Some(Self(part))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_seed_and_each_finding_of_the_fuzzers_passes() {
        for (name, target) in super::FUZZ_TARGETS {
            let folder = format!("{}/fuzz/seeds/{name}", env!("CARGO_MANIFEST_DIR"));
            for file in std::fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()) {
                println!("{}", file.display());
                target(&std::fs::read(file).unwrap());
            }
        }
    }
}
