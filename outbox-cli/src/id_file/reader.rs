use std::path::{Path, PathBuf};
use std::time::SystemTime;

use futures::TryStreamExt;
use futures::stream::{self, BoxStream};
use tokio::fs::File;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use txoutbox::reconcile::{Written, WrittenEvent};
use txoutbox::{Error, ErrorKind, Result};

use super::lines::{self, Line};

/// A page is also what one replay takes.
const EVENTS_PER_PAGE: usize = 1000;
const LONGEST_LINE: u64 = 4096;
const BUFFER_BYTES: usize = 1 << 16;

/// The file is read once, so it may be a pipe.
pub(crate) struct IdFile(pub PathBuf);

impl Written for IdFile {
    fn pages(&self, _: Option<SystemTime>) -> BoxStream<'_, Result<Vec<WrittenEvent>>> {
        let pages = |reader| stream::try_unfold(reader, Reader::page);
        Box::pin(stream::once(Reader::open(&self.0)).map_ok(pages).try_flatten())
    }
}

struct Reader<'a> {
    path: &'a Path,
    file: BufReader<File>,
    line_number: u64,
    uncounted_events: u64,
    awaits_a_count: bool,
}

impl<'a> Reader<'a> {
    async fn open(path: &'a Path) -> Result<Self> {
        let file = File::open(path).await.map_err(|cause| unreadable(path, cause))?;
        let file = BufReader::with_capacity(BUFFER_BYTES, file);
        Ok(Self { path, file, line_number: 0, uncounted_events: 0, awaits_a_count: false })
    }

    async fn page(mut self) -> Result<Option<(Vec<WrittenEvent>, Self)>> {
        let mut events = Vec::new();
        while events.len() < EVENTS_PER_PAGE {
            match self.line().await? {
                None | Some(Line::Heading) if self.awaits_a_count => {
                    return Err(self.fault("the file is cut short; write it again"));
                }
                None => break,
                Some(Line::Heading) => self.awaits_a_count = true,
                Some(Line::Event(event)) => {
                    self.uncounted_events += 1;
                    events.push(event);
                }
                Some(Line::Count(count)) if count != self.uncounted_events => {
                    let found = self.uncounted_events;
                    return Err(self.fault(&format!("it counts {count} rows, and {found} come before it")));
                }
                Some(Line::Count(_)) => {
                    self.uncounted_events = 0;
                    self.awaits_a_count = false;
                }
                Some(Line::Decoration) => {}
            }
        }
        Ok((!events.is_empty()).then_some((events, self)))
    }

    async fn line(&mut self) -> Result<Option<Line>> {
        let mut bytes = Vec::new();
        let read = (&mut self.file).take(LONGEST_LINE).read_until(b'\n', &mut bytes).await;
        if read.map_err(|cause| unreadable(self.path, cause))? == 0 {
            return Ok(None);
        }
        self.line_number += 1;
        if bytes.contains(&0) {
            return Err(self.fault("it is UTF-16, or no text at all; save it as UTF-8"));
        }
        // The line is not quoted, because a wrong query may have selected keys or payloads.
        let line =
            lines::read(&String::from_utf8_lossy(&bytes)).filter(|_| (bytes.len() as u64) < LONGEST_LINE);
        line.map(Some).ok_or_else(|| {
            self.fault(
                "this is no event id; give one UUID on each line, or a file that `outbox export-ids` wrote",
            )
        })
    }

    fn fault(&self, what: &str) -> Error {
        Error::new(
            ErrorKind::InvalidInput,
            format!("{}, line {}: {what}", self.path.display(), self.line_number),
        )
    }
}

fn unreadable(path: &Path, cause: std::io::Error) -> Error {
    Error::new(ErrorKind::Other, format!("cannot read {}", path.display())).with_source(cause)
}
