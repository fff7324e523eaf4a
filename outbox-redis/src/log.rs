//! The commands that read one stream, and how its entries are numbered.
//!
//! Redis stores no number with an entry. It only counts those that were ever added, so a reader counts along. `XDEL` of an
//! unread entry leaves the reader's count too low, and never too high, until it reaches the end.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use redis::{Cmd, FromRedisValue, Value, cmd, from_redis_value};
use txoutbox_core::consumer::Offset;
use txoutbox_core::publisher::FailureClass;
use txoutbox_core::{BoxError, Error, ErrorKind, PublishError, Result};

use crate::link::Link;

pub(crate) type Fields = Vec<(Vec<u8>, Vec<u8>)>;

/// Redis limits a reply only by its entries, and nothing tells their sizes beforehand. So this many must fit in memory.
const LONGEST_PAGE: usize = 32;
const PAGE_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EntryId(u64, u64);

impl EntryId {
    pub(crate) fn first_of(milliseconds: u64) -> Self {
        Self(milliseconds, 0)
    }

    /// The id before an offset. One that has none is before every entry.
    pub(crate) fn before(offset: &Offset) -> Result<Self> {
        offset.id.as_deref().map_or(Ok(Self::default()), str::parse)
    }

    pub(crate) fn previous(self) -> Self {
        match self {
            Self(0, 0) => self,
            Self(milliseconds, 0) => Self(milliseconds - 1, u64::MAX),
            Self(milliseconds, sequence) => Self(milliseconds, sequence - 1),
        }
    }

    /// The offset after this entry.
    pub(crate) fn end(self, number: u64) -> Offset {
        Offset::from(number).with_id(self.to_string())
    }
}

impl FromStr for EntryId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (milliseconds, sequence) = text.split_once('-').unwrap_or((text, "0"));
        match (milliseconds.parse(), sequence.parse()) {
            (Ok(milliseconds), Ok(sequence)) => Ok(Self(milliseconds, sequence)),
            _ => Err(Error::new(
                ErrorKind::InvalidInput,
                "a position in a Redis stream is an entry's id, like 1700000000000-0",
            )),
        }
    }
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0, self.1)
    }
}

pub(crate) struct Entry {
    pub id: EntryId,
    pub fields: Fields,
}

impl Entry {
    fn parse(value: Value) -> Result<Self> {
        let (id, fields): (String, Fields) = parse(value)?;
        Ok(Self { id: id.parse()?, fields })
    }

    pub(crate) fn size(&self) -> usize {
        self.fields.iter().map(|(name, value)| name.len() + value.len()).sum()
    }
}

/// How many entries to ask for at once. It follows their size, and begins with one, which may be large.
#[derive(Clone, Copy)]
pub(crate) struct PageLength(usize);

impl PageLength {
    pub(crate) const FIRST: Self = Self(1);

    pub(crate) fn is_filled_by(self, page: &[Entry]) -> bool {
        page.len() == self.0
    }

    pub(crate) fn after(self, page: &[Entry]) -> Self {
        let Some(largest) = page.iter().map(Entry::size).max() else { return self };
        Self((PAGE_BYTES / largest.max(1)).clamp(1, LONGEST_PAGE.min(self.0 * 4)))
    }
}

/// What `XINFO STREAM` says. The default is that of a key that does not exist, which to Redis is an empty stream.
#[derive(Default)]
pub(crate) struct Info {
    pub added: u64,
    length: u64,
    /// The ids of the first and the last entry that it still has.
    pub first: Option<EntryId>,
    pub last: Option<EntryId>,
    pub last_added: EntryId,
    /// The highest id that `XDEL` has removed.
    last_deleted: EntryId,
}

impl Info {
    pub(crate) fn removed(&self) -> u64 {
        self.added.saturating_sub(self.length)
    }

    pub(crate) fn extent(&self) -> Range<Offset> {
        self.removed().into()..self.last_added.end(self.added)
    }

    pub(crate) fn begins_after(&self, id: EntryId) -> bool {
        self.first.is_none_or(|first| id < first)
    }

    /// Whether this stream cannot be the one in which `id` was the last of `number` entries.
    pub(crate) fn contradicts(&self, id: EntryId, number: u64) -> bool {
        id > self.last_added || number > self.added || self.begins_after(id) && self.removed() < number
    }

    /// Whether an entry that is absent may have been trimmed or deleted.
    pub(crate) fn may_have_removed(&self, id: EntryId) -> bool {
        id <= self.last_added && self.removed() > 0 && (self.begins_after(id) || id <= self.last_deleted)
    }
}

/// One stream. An error of kind `Unavailable` is the server's, and any other is this stream's.
pub(crate) struct Log {
    pub link: Link,
    pub key: String,
}

impl Log {
    pub(crate) async fn info(&self) -> Result<Info> {
        let mut fields: HashMap<String, Value> =
            match self.link.ask(cmd("XINFO").arg("STREAM").arg(&self.key)).await {
                Err(error) if error.to_string().contains("no such key") => return Ok(Info::default()),
                answer => answer.map_err(|cause| self.error(cause))?,
            };
        if !fields.contains_key("entries-added") {
            let message = "this Redis does not count a stream's entries; use version 7.0 or later, or Valkey";
            return Err(Error::new(ErrorKind::Config, message));
        }
        let mut take = |name: &str| fields.remove(name).unwrap_or(Value::Nil);
        let id_of = |entry| match entry {
            Value::Nil => Ok(None),
            entry => Entry::parse(entry).map(|entry| Some(entry.id)),
        };
        Ok(Info {
            added: parse(take("entries-added"))?,
            length: parse(take("length"))?,
            first: id_of(take("first-entry"))?,
            last: id_of(take("last-entry"))?,
            last_added: parse::<String>(take("last-generated-id"))?.parse()?,
            last_deleted: parse::<String>(take("max-deleted-entry-id"))?.parse()?,
        })
    }

    /// The next entries. If there are none, it waits for up to `wait_milliseconds`.
    pub(crate) async fn after(
        &self,
        id: EntryId,
        length: PageLength,
        wait_milliseconds: Option<u32>,
    ) -> Result<Vec<Entry>> {
        let mut read = cmd("XREAD");
        read.arg("COUNT").arg(length.0);
        if let Some(wait) = wait_milliseconds {
            read.arg("BLOCK").arg(wait);
        }
        let entries = match self.ask(read.arg("STREAMS").arg(&self.key).arg(id.to_string())).await? {
            Value::Nil => return Ok(Vec::new()),
            // RESP3 has a map where RESP2 has a list of pairs.
            Value::Map(mut streams) => streams.pop().map(|(_, entries)| entries),
            streams => {
                parse::<Vec<Value>>(streams)?.pop().map(parse::<(Value, Value)>).transpose()?.map(|it| it.1)
            }
        };
        entries.map_or(Ok(Vec::new()), parse_entries)
    }

    /// The entries from this id down.
    pub(crate) async fn backwards(&self, from: EntryId, length: PageLength) -> Result<Vec<Entry>> {
        let mut read = cmd("XREVRANGE");
        read.arg(&self.key).arg(from.to_string()).arg("-").arg("COUNT").arg(length.0);
        parse_entries(self.ask(&read).await?)
    }

    pub(crate) async fn entry(&self, id: EntryId) -> Result<Option<Entry>> {
        Ok(parse_entries(
            self.ask(cmd("XRANGE").arg(&self.key).arg(id.to_string()).arg(id.to_string())).await?,
        )?
        .pop())
    }

    async fn ask(&self, command: &Cmd) -> Result<Value> {
        self.link.ask(command).await.map_err(|cause| self.error(cause))
    }

    fn error(&self, cause: PublishError) -> Error {
        let message = format!("cannot read the Redis stream {:?}", self.key);
        let error = if cause.class() == FailureClass::Unavailable {
            Error::new(ErrorKind::Unavailable, message)
        } else if cause.to_string().contains("NOPERM") || cause.to_string().contains("no permissions") {
            Error::new(
                ErrorKind::Config,
                format!("{message}; allow its user XREAD, XRANGE, XREVRANGE and XINFO STREAM"),
            )
        } else {
            Error::new(ErrorKind::Other, message)
        };
        error.with_source(BoxError::from(cause))
    }
}

fn parse_entries(list: Value) -> Result<Vec<Entry>> {
    parse::<Vec<Value>>(list)?.into_iter().map(Entry::parse).collect()
}

/// The client's error would quote the reply, and so a payload.
fn parse<T: FromRedisValue>(value: Value) -> Result<T> {
    from_redis_value(value).map_err(|_| Error::new(ErrorKind::Other, "Redis's reply is not that of a stream"))
}
