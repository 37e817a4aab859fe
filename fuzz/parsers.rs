//! Hands libFuzzer's inputs to the target that `TARGET` names.

#![no_main]

use std::sync::LazyLock;

use aegis_gateway::unstable::FUZZ_TARGETS;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let wanted = std::env::var("TARGET").unwrap_or_default();
    FUZZ_TARGETS.iter().find(|(name, _)| *name == wanted).expect("TARGET names no target").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
