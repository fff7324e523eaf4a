//! The `outbox` command.

/// A relay allocates for each message, on one thread, what another frees.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    txoutbox_cli::main()
}
