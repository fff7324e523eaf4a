//! Everything on stderr passes a queue, so that a reader that has stalled costs only lines.

use std::io::{self, Write};
use std::sync::OnceLock;

use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;

use crate::args::LogFormat;
use crate::output::escaped;

const QUEUED_LINES: usize = 4096;

static QUEUE: OnceLock<NonBlocking> = OnceLock::new();

/// Each write is a whole line.
pub(crate) struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = escaped(&String::from_utf8_lossy(line));
        QUEUE.get().cloned().map_or(Ok(()), |mut queue| queue.write_all(text.as_bytes())).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn start(format: LogFormat) -> WorkerGuard {
    let (queue, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(QUEUED_LINES).finish(io::stderr());
    QUEUE.get_or_init(|| queue);
    // The clients' own logs repeat ours, and some quote URLs or statements.
    let filter = EnvFilter::try_from_env("OUTBOX_LOG")
        .unwrap_or_else(|_| EnvFilter::new("off,outbox=info,txoutbox=info"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| Stderr).with_target(false);
    match format {
        LogFormat::Text => logs.init(),
        LogFormat::Json => logs.json().init(),
    }
    std::panic::set_hook(Box::new(|panic| tracing::error!(panic = panic.to_string(), "this is a bug")));
    guard
}

pub(crate) fn dropped_lines() -> usize {
    QUEUE.get().map_or(0, |queue| queue.error_counter().dropped_lines())
}

/// Waits a second at most for the queue to empty.
pub(crate) fn finish(guard: WorkerGuard) {
    // Over a full queue, the guard would complain on stdout.
    if dropped_lines() > 0 {
        std::thread::sleep(std::time::Duration::from_millis(100));
        std::mem::forget(guard);
    }
}
