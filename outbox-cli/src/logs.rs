//! Everything on stderr passes a queue, so that a reader that has stalled costs only lines.

use std::io::{self, Write};
use std::sync::OnceLock;

use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer};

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

pub(crate) struct Logging {
    guard: WorkerGuard,
    #[cfg(feature = "otlp")]
    export: Option<crate::spans::Export>,
}

pub(crate) fn start(format: LogFormat) -> Logging {
    let (queue, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(QUEUED_LINES).finish(io::stderr());
    QUEUE.get_or_init(|| queue);
    // The clients' own logs repeat ours, and some quote URLs or statements.
    let filter = EnvFilter::try_from_env("OUTBOX_LOG")
        .unwrap_or_else(|_| EnvFilter::new("off,outbox=info,txoutbox=info"));
    let logs = tracing_subscriber::fmt::layer().with_writer(|| Stderr).with_target(false);
    let logs = match format {
        LogFormat::Text => logs.boxed(),
        LogFormat::Json => logs.json().boxed(),
    };
    let layers = logs.with_filter(filter).boxed();
    #[cfg(feature = "otlp")]
    let export = crate::spans::Export::from_env();
    // A layer that is `None` would turn the logs off.
    #[cfg(feature = "otlp")]
    let layers = match &export {
        Ok(Some(export)) => layers.and_then(export.layer()).boxed(),
        _ => layers,
    };
    tracing_subscriber::registry().with(layers).init();
    std::panic::set_hook(Box::new(|panic| tracing::error!(panic = panic.to_string(), "this is a bug")));
    Logging {
        guard,
        // Such variables are often set for a whole cluster, and must not stop a relay.
        #[cfg(feature = "otlp")]
        export: export
            .inspect_err(|error| tracing::error!(error = format!("{error:#}"), "spans are not exported"))
            .ok()
            .flatten(),
    }
}

pub(crate) fn dropped_lines() -> usize {
    QUEUE.get().map_or(0, |queue| queue.error_counter().dropped_lines())
}

/// Waits a second at most for the queue to empty.
pub(crate) fn finish(logging: Logging) {
    #[cfg(feature = "otlp")]
    logging.export.into_iter().for_each(crate::spans::Export::finish);
    // Over a full queue, the guard would complain on stdout.
    if dropped_lines() > 0 {
        std::thread::sleep(std::time::Duration::from_millis(100));
        std::mem::forget(logging.guard);
    }
}
