//! The `outbox` command, and a service with a consumer inside for the tests to kill.

mod service;

fn main() -> std::process::ExitCode {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [command, from, topic] if command == "test-service" => {
            service::run(from, topic).map(|()| 0.into()).unwrap()
        }
        _ => txoutbox_cli::main(),
    }
}
