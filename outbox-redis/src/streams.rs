//! What a source reports of its stream.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use txoutbox_core::consumer::{Inheritance, Lookup, Offset, Stream, Streams, Subscription};
use txoutbox_core::{ErrorKind, Result};

use crate::log::{EntryId, Info, PageLength};
use crate::reader::Reader;
use crate::source::{Count, PREFIX};
use crate::{RedisSource, wire};

/// Under this, earlier releases stored the id of the last entry that they had read.
const OLD_PREFIX: &str = "redis";

impl RedisSource {
    /// The offset after the last entry that has this id or a lower one.
    async fn offset_after(&mut self, target: EntryId, info: &Info) -> Result<Offset> {
        if target >= info.last_added {
            return Ok(info.extent().end);
        } else if info.begins_after(target) {
            return Ok(info.extent().start);
        }
        let fresh = Count { target, reached: info.last_added, number: info.added };
        let count = self.count.insert(self.count.filter(|count| count.target == target).unwrap_or(fresh));
        let mut length = PageLength::FIRST;
        let offset = 'counting: loop {
            let page = self.log.backwards(count.reached, length).await?;
            if page.is_empty() {
                break Offset::from(count.number);
            }
            length = length.after(&page);
            for entry in page {
                if entry.id <= target {
                    break 'counting entry.id.end(count.number);
                }
                count.reached = entry.id.previous();
                count.number = count.number.saturating_sub(1);
            }
        };
        self.count = None;
        Ok(offset)
    }

    async fn offset_before(&mut self, id: EntryId) -> Result<Offset> {
        let info = self.log.info().await?;
        self.offset_after(id.previous(), &info).await
    }
}

#[async_trait]
impl Streams for RedisSource {
    async fn survey(&mut self, _: &Subscription) -> Result<Vec<Stream>> {
        let name = self.name(PREFIX);
        let stream = match self.log.info().await {
            Ok(info) => Stream::log(&name, info.extent()),
            Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
            Err(error) => Stream::unreadable(&name, error),
        };
        Ok(vec![if self.from_latest { stream.start_at_latest(name) } else { stream }])
    }

    async fn assign(&mut self, _: &str, from: Option<&Offset>) -> Result<()> {
        self.reader = None;
        if let Some(from) = from {
            let is_cleared = self.interrupted_at.take() == Some(from.number);
            self.reader = Some(Reader::new(Arc::clone(&self.log), from, is_cleared)?);
        }
        Ok(())
    }

    async fn message_before(&mut self, _: &str, offset: &Offset) -> Result<Lookup> {
        let id = EntryId::before(offset)?;
        if let Some(entry) = self.log.entry(id).await? {
            return Ok(Lookup::Found(wire::arrival(&self.log.key, &entry).into()));
        }
        let info = self.log.info().await?;
        let was_removed = info.may_have_removed(id) && !info.contradicts(id, offset.number);
        Ok(if was_removed { Lookup::Removed } else { Lookup::NeverThere })
    }

    async fn offset_at(&mut self, _: &str, time: SystemTime) -> Result<Offset> {
        let milliseconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        self.offset_before(EntryId::first_of(milliseconds.try_into().unwrap_or(u64::MAX))).await
    }

    async fn offset_of(&mut self, _: &str, position: &str) -> Result<Offset> {
        self.offset_before(position.parse()?).await
    }

    async fn inheritance(&mut self, _: &str, subscription: &Subscription) -> Result<Inheritance> {
        let stored = subscription.position(&self.name(OLD_PREFIX)).await?;
        let Some(stored) = stored.filter(|stored| !stored.is_empty()) else { return Ok(Inheritance::None) };
        let id: EntryId = stored.parse()?;
        let info = self.log.info().await?;
        Ok(if info.begins_after(id) && info.removed() == 0 {
            // The stream was made anew, and nothing in it has been read.
            Inheritance::Stored(info.extent().start)
        } else if self.log.entry(id).await?.is_none() && !info.may_have_removed(id) {
            Inheritance::OfAnotherLog
        } else if info.begins_after(id) && id < info.last_added {
            // Of the removed entries, only this one is known to have been read.
            Inheritance::Stored(id.end(1))
        } else {
            Inheritance::Stored(self.offset_after(id, &info).await?)
        })
    }
}
