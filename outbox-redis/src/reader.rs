//! Reads a stream from an offset on.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use tokio::task::JoinHandle;
use txoutbox_core::consumer::{Batch, Offset};
use txoutbox_core::{Error, ErrorKind, Result};

use crate::log::{Entry, EntryId, Info, Log, PageLength};
use crate::wire;

const IDLE_MILLISECONDS: u32 = 500;
const FETCH_ENTRIES: usize = 960;
const FETCH_BYTES: usize = 2 << 20;

pub(crate) struct Reader {
    log: Arc<Log>,
    /// The last entry that was yielded, and how many the stream had had with it.
    id: EntryId,
    number: u64,
    /// Of that entry's fields, if this reader has yielded it.
    digest: Option<u64>,
    /// The number of the connection on which the stream was verified.
    connection: u64,
    /// Whether the consumer has verified the stream since it was found to contradict this position.
    is_cleared: bool,
    page_length: PageLength,
    /// What was fetched and did not fit in a batch.
    rest: Option<Fetched>,
    /// Pages are short, so a reader that is behind fetches them while its last batch is stored.
    ahead: Option<JoinHandle<Result<Fetched>>>,
}

struct Fetched {
    entries: std::vec::IntoIter<Entry>,
    /// These two were asked for after the entries, so they show whatever happened to the stream before those were read.
    info: Info,
    /// The entry that they follow, if there are any and it is still there.
    previous: Option<Entry>,
    page_length: PageLength,
}

impl Reader {
    pub(crate) fn new(log: Arc<Log>, from: &Offset, is_cleared: bool) -> Result<Self> {
        Ok(Self {
            id: EntryId::before(from)?,
            number: from.number,
            digest: None,
            connection: log.link.connection(),
            is_cleared,
            page_length: PageLength::FIRST,
            rest: None,
            ahead: None,
            log,
        })
    }

    pub(crate) fn number(&self) -> u64 {
        self.number
    }

    /// Adds the next entries to the batch. It returns `false`, and adds none, if the stream may be another.
    pub(crate) async fn read(&mut self, name: &str, batch: &mut Batch) -> Result<bool> {
        let mut fetched = match self.rest.take() {
            Some(rest) => rest,
            None => {
                let fetched = self.fetch().await?;
                let is_contradicted = !self.is_cleared && self.is_contradicted_by(&fetched);
                if is_contradicted || self.connection != self.log.link.connection() {
                    return Ok(false);
                }
                self.skip_the_removed(&fetched);
                fetched
            }
        };
        while !batch.is_full()
            && let Some(entry) = fetched.entries.next()
        {
            self.id = entry.id;
            self.number += 1;
            self.is_cleared = false;
            self.digest = (fetched.entries.len() == 0).then(|| digest(&entry));
            batch.push_at(name, entry.id.end(self.number), wire::arrival(&self.log.key, &entry));
        }
        let info = &fetched.info;
        if fetched.entries.len() > 0 {
            self.rest = Some(fetched);
        } else if info.last.is_some_and(|last| self.id < last) {
            self.ahead = Some(tokio::spawn(fetch(Arc::clone(&self.log), self.id, self.page_length, None)));
        } else if (info.removed()..info.added).contains(&self.number) {
            // The entries that the count lacks were deleted from among the others.
            self.number = info.added;
            batch.pass(name, self.id.end(self.number));
        }
        Ok(true)
    }

    async fn fetch(&mut self) -> Result<Fetched> {
        let fetched = match &mut self.ahead {
            Some(task) => {
                task.await.unwrap_or_else(|_| Err(Error::new(ErrorKind::Other, "a read has ended early")))
            }
            None => fetch(Arc::clone(&self.log), self.id, self.page_length, Some(IDLE_MILLISECONDS)).await,
        };
        self.ahead = None;
        fetched.inspect(|fetched| self.page_length = fetched.page_length)
    }

    fn is_contradicted_by(&self, Fetched { entries, info, previous, .. }: &Fetched) -> bool {
        let follows_ours = match previous {
            Some(previous) => self.digest.is_none_or(|ours| ours == digest(previous)),
            None => entries.len() == 0 || self.id == EntryId::default() || info.may_have_removed(self.id),
        };
        !follows_ours || info.contradicts(self.id, self.number)
    }

    /// Leaves a hole in the numbers if more entries have been removed than were read.
    fn skip_the_removed(&mut self, Fetched { entries, info, .. }: &Fetched) {
        if entries.len() > 0 {
            let read_in_time = entries.as_slice().iter().filter(|entry| info.begins_after(entry.id)).count();
            self.number = self.number.max(info.removed().saturating_sub(read_in_time as u64));
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.ahead.iter().for_each(JoinHandle::abort);
    }
}

fn digest(entry: &Entry) -> u64 {
    let mut hasher = DefaultHasher::new();
    entry.fields.hash(&mut hasher);
    hasher.finish()
}

async fn fetch(
    log: Arc<Log>,
    from: EntryId,
    mut page_length: PageLength,
    mut wait_milliseconds: Option<u32>,
) -> Result<Fetched> {
    let mut entries = Vec::<Entry>::new();
    let mut bytes = 0;
    let mut has_more = true;
    while has_more && entries.len() < FETCH_ENTRIES && bytes < FETCH_BYTES {
        let after = entries.last().map_or(from, |entry| entry.id);
        let page = log.after(after, page_length, wait_milliseconds.take()).await?;
        has_more = page_length.is_filled_by(&page);
        page_length = page_length.after(&page);
        bytes += page.iter().map(Entry::size).sum::<usize>();
        entries.extend(page);
    }
    let previous = async { if entries.is_empty() { Ok(None) } else { log.entry(from).await } };
    let (previous, info) = futures::future::try_join(previous, log.info()).await?;
    Ok(Fetched { entries: entries.into_iter(), info, previous, page_length })
}
