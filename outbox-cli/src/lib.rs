//! The `outbox` command. It is a library only so that the system tests can link it.

mod args;
mod brokers;
mod commands;
mod config;
mod daemon;
mod database;
mod error;
mod id_file;
mod logs;
mod output;
mod publishers;
mod secrets;
mod sources;
#[cfg(feature = "otlp")]
mod spans;
mod stdout;
mod values;
mod worker;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use txoutbox::ErrorKind;

use crate::args::Cli;

/// Runs the command with the arguments of this process.
pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if !error.use_stderr() => error.exit(),
        Err(error) => {
            eprint!("{}", output::escaped(&without_urls(error.to_string())));
            return ExitCode::from(2);
        }
    };
    let logging = logs::start(cli.log_format);
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(commands::run(cli));
        // A write to a full pipe must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    let code = result.map_or_else(report, |()| ExitCode::SUCCESS);
    logs::finish(logging);
    code
}

fn report(error: anyhow::Error) -> ExitCode {
    let code = if error::is_usage(&error) { 2 } else { 1 };
    let described = txoutbox::Error::new(ErrorKind::Other, "error").with_source(error);
    let _ = logs::Stderr.write(format!("{described:#}\n").as_bytes());
    ExitCode::from(code)
}

/// clap quotes an argument that it did not expect, and a URL may hold a password.
fn without_urls(mut message: String) -> String {
    for argument in std::env::args_os() {
        if let Some((_, rest)) = argument.to_string_lossy().split_once("://")
            && !rest.is_empty()
        {
            message = message.replace(&format!("://{rest}"), "://…");
        }
    }
    message
}
