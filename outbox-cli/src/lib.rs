//! The `outbox` command. It is a library only so that the system tests can link it.

mod args;
mod brokers;
mod commands;
mod config;
mod daemon;
mod database;
mod logs;
mod output;
mod pools;
mod publishers;
mod secrets;
mod sources;
#[cfg(feature = "otlp")]
mod spans;
mod stdout;
mod values;

use std::fmt;
use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use txoutbox::ErrorKind;

use crate::args::Cli;

/// Wrong usage, which exits with 2.
#[derive(Debug)]
struct Usage(String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

fn usage(message: impl fmt::Display) -> anyhow::Error {
    Usage(format!("{message:#}")).into()
}

/// Runs the command with the arguments of this process.
#[doc(hidden)]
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
    let described = txoutbox::Error::new(ErrorKind::Other, "error");
    let wrong_usage = error.chain().any(|cause| {
        cause.is::<Usage>()
            || cause
                .downcast_ref::<txoutbox::Error>()
                .is_some_and(|ours| ours.kind() == ErrorKind::InvalidInput)
    });
    let _ = logs::Stderr.write(format!("{:#}\n", described.with_source(error)).as_bytes());
    ExitCode::from(if wrong_usage { 2 } else { 1 })
}

/// clap quotes an argument that it did not expect, and a URL may hold a password.
fn without_urls(message: String) -> String {
    let arguments = std::env::args_os().map(|argument| argument.to_string_lossy().into_owned());
    arguments.fold(message, |message, argument| match argument.split_once("://") {
        Some((_, rest)) if !rest.is_empty() => message.replace(&format!("://{rest}"), "://…"),
        _ => message,
    })
}
