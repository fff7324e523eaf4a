//! Turns the replication stream into batches of messages, in the order that they were enqueued.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use txoutbox_core::{Error, ErrorKind, Result};
use txoutbox_postgres::internal::lost;

use crate::emitted::{self, Forgeries};
use crate::layout::Layout;
use crate::logged::{Logged, Origin};
use crate::pgoutput::{self, Message};
use crate::signatures::Secret;
use crate::source::SourceTable;

/// A batch ends at this many rows or bytes.
pub(crate) const BATCH_ROWS: usize = 1024;
pub(crate) const BATCH_BYTES: usize = 512 << 10;

#[derive(Default)]
pub(crate) struct Batch {
    pub rows: Vec<Logged>,
    pub bytes: usize,
    /// Every transaction that ends at or before this position is in this batch or an earlier one.
    pub complete_to: u64,
}

impl Batch {
    fn push(&mut self, row: Logged) {
        self.bytes += row.size();
        self.rows.push(row);
    }
}

#[derive(Default)]
pub(crate) struct Decoder {
    /// The slot's name, which our log-only messages have as their prefix.
    prefix: String,
    malformed: Forgeries,
    /// The secret that has probably signed them.
    pub likely_secret: Option<Secret>,
    source: Option<SourceTable>,
    /// Values come in binary, in which a large payload fits a message, until a type needs text.
    as_text: Arc<AtomicBool>,
    pub stopped: Option<Error>,
    layouts: HashMap<u32, Layout>,
    transaction: Option<Origin>,
    /// The last inserts, which have one position. A log-only message may yet come that belongs before them.
    last_inserts: (u64, Vec<Logged>),
    pub batch: Batch,
    pub reply_wanted: bool,
}

impl Decoder {
    pub(crate) fn new(source: Option<SourceTable>, prefix: String, as_text: Arc<AtomicBool>) -> Self {
        Self { source, prefix, as_text, ..Self::default() }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.stopped.is_some() || self.batch.rows.len() >= BATCH_ROWS || self.batch.bytes >= BATCH_BYTES
    }

    pub(crate) fn take(&mut self, data: &[u8]) {
        if let Err(error) = self.decode(data) {
            self.release_inserts();
            self.stopped = Some(error);
        }
    }

    fn release_inserts(&mut self) {
        self.last_inserts.1.drain(..).for_each(|row| self.batch.push(row));
    }

    fn decode(&mut self, data: &[u8]) -> Result<()> {
        match pgoutput::parse(data).ok_or_else(malformed)? {
            // This is what moves the slot on while only other tables are written.
            Message::KeepAlive { sent, reply } => {
                self.reply_wanted |= reply;
                if self.transaction.is_none() {
                    self.batch.complete_to = sent.max(self.batch.complete_to);
                }
            }
            Message::Begin { commit, time, xid } => {
                self.transaction =
                    Some(Origin { commit, time, xid, ordinal: 0, resume_from: self.batch.complete_to });
            }
            Message::Commit { end } => {
                self.release_inserts();
                self.transaction = None;
                self.batch.complete_to = end.max(self.batch.complete_to);
            }
            Message::Relation { oid, columns } => {
                let layout = Layout::new(&columns, self.source.as_ref())?;
                if !layout.reads_binary() && !self.as_text.swap(true, Relaxed) {
                    return Err(lost("a column of the source table must be read as text; connecting again"));
                }
                self.layouts.insert(oid, layout);
            }
            Message::Insert { position, relation, values } => {
                if std::mem::replace(&mut self.last_inserts.0, position) != position {
                    self.release_inserts();
                }
                let (origin, layout) =
                    self.transaction.as_mut().zip(self.layouts.get(&relation)).ok_or_else(malformed)?;
                self.last_inserts.1.extend(layout.read(&values, *origin));
                origin.ordinal += 1;
            }
            Message::Emitted { position, prefix, content } if prefix == self.prefix.as_bytes() => {
                self.emitted(position, content)?
            }
            Message::Emitted { .. } | Message::Other => {}
        }
        Ok(())
    }

    fn emitted(&mut self, position: u64, content: &[u8]) -> Result<()> {
        if position != self.last_inserts.0 {
            self.release_inserts();
        }
        let origin = self.transaction.as_mut().ok_or_else(malformed)?;
        let Some(mut message) = emitted::parse(content, position, *origin, self.likely_secret.as_ref())
        else {
            self.malformed.note(*origin);
            return Ok(());
        };
        // The server sorts a message by its end and an insert by its start. Where a savepoint parts a message from
        // the insert right after it, that is a tie, and the insert can come first.
        message.origin.ordinal = self.last_inserts.1.first().map_or(origin.ordinal, |row| row.origin.ordinal);
        self.last_inserts.1.iter_mut().for_each(|row| row.origin.ordinal += 1);
        origin.ordinal += 1;
        self.batch.push(message);
        Ok(())
    }
}

fn malformed() -> Error {
    Error::new(ErrorKind::Other, "the replication stream has a malformed message")
}
