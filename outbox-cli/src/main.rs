//! The `outbox` command.

fn main() -> std::process::ExitCode {
    txoutbox_cli::main()
}
