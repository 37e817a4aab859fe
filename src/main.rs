//! The `aegis` binary.

/// A call makes many small allocations, and frees some of them on another thread.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    aegis_gateway::run()
}
