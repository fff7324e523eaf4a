//! The task that reads the log. It waits when the relay is behind, and keeps the connection alive.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};
use txoutbox_core::Result;
use txoutbox_postgres::internal::{Connection, lost};

use crate::decoder::{BATCH_BYTES, BATCH_ROWS, Batch, Decoder};
use crate::signatures::Secret;
use crate::source::SourceTable;

/// What may wait for the relay, in parts of a batch: four whole ones, or many small ones.
const PARTS_OF_A_BATCH: usize = 16;
const WAITING_PARTS: usize = 4 * PARTS_OF_A_BATCH;
/// After a batch of one part, more of the log gathers in the socket. To wake for each commit costs more than to decode it.
const GATHERING: Duration = Duration::from_millis(1);
const CONFIRM_INTERVAL: Duration = Duration::from_millis(100);
/// Well within any sensible `wal_sender_timeout`.
const PING_INTERVAL: Duration = Duration::from_millis(500);
/// The server can be silent for half of `wal_sender_timeout` while it decodes a large transaction.
const SILENCE: Duration = Duration::from_secs(70);

/// Dropping it drops the connection.
pub(crate) struct Reader {
    batches: mpsc::Receiver<(Batch, tokio::sync::OwnedSemaphorePermit)>,
    confirmed: watch::Sender<u64>,
    task: JoinHandle<Result<()>>,
}

impl Reader {
    pub(crate) fn spawn(
        connection: Connection,
        source: Option<SourceTable>,
        slot: String,
        as_text: Arc<AtomicBool>,
        arrived: Arc<Notify>,
        secret: watch::Receiver<Option<Secret>>,
    ) -> Self {
        let (sender, batches) = mpsc::channel(WAITING_PARTS);
        let (confirmed, to_confirm) = watch::channel(0);
        let decoder = Decoder::new(source, slot, as_text);
        Self {
            batches,
            confirmed,
            task: tokio::spawn(run(connection, decoder, sender, to_confirm, arrived, secret)),
        }
    }

    /// The next batch if one is waiting, or why the task has ended.
    pub(crate) async fn next(&mut self) -> Result<Option<Batch>> {
        match self.batches.try_recv() {
            Ok((batch, _)) => Ok(Some(batch)),
            Err(mpsc::error::TryRecvError::Empty) => Ok(None),
            Err(_) => Err((&mut self.task)
                .await
                .map_or_else(lost, |ended| ended.err().unwrap_or_else(|| lost("stopped")))),
        }
    }

    pub(crate) fn confirm(&self, position: u64) {
        self.confirmed.send_replace(position);
    }

    /// Sends the last confirmation, so that the next relay repeats nothing.
    pub(crate) async fn close(mut self) {
        self.batches.close();
        if !self.task.is_finished() {
            let _ = timeout(PING_INTERVAL, &mut self.task).await;
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn run(
    mut connection: Connection,
    mut decoder: Decoder,
    batches: mpsc::Sender<(Batch, tokio::sync::OwnedSemaphorePermit)>,
    confirmed: watch::Receiver<u64>,
    arrived: Arc<Notify>,
    mut secret: watch::Receiver<Option<Secret>>,
) -> Result<()> {
    let room = Arc::new(tokio::sync::Semaphore::new(WAITING_PARTS));
    let mut ticks = interval(CONFIRM_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut heard = Instant::now();
    let mut pinged = Instant::now();
    let mut last_confirmed = 0;
    let mut last_handed = 0;
    secret.mark_changed();
    loop {
        if secret.has_changed().unwrap_or(false) {
            decoder.likely_secret.clone_from(&secret.borrow_and_update());
        }
        while !decoder.is_full()
            && let Some(frame) = connection.buffered()?
        {
            match frame.tag {
                b'd' => decoder.take(&frame.body),
                b'c' | b'C' => return Err(lost("the server ended the replication stream")),
                _ => {}
            }
        }
        let has_news = !decoder.batch.rows.is_empty() || decoder.batch.complete_to > last_handed;
        // A large row takes the room of several batches.
        let parts = (PARTS_OF_A_BATCH * decoder.batch.bytes / BATCH_BYTES)
            .max(PARTS_OF_A_BATCH * decoder.batch.rows.len() / BATCH_ROWS);
        let needed = parts.clamp(1, WAITING_PARTS) as u32;
        tokio::select! {
            biased;
            () = batches.closed() => break,
            _ = ticks.tick() => {
                let position = *confirmed.borrow();
                let ping = pinged.elapsed() >= PING_INTERVAL;
                // What came before a row that cannot be read is sent first.
                if decoder.stopped.is_some() && position >= decoder.batch.complete_to {
                    break;
                } else if decoder.is_full() {
                    heard = Instant::now();
                } else if heard.elapsed() > SILENCE {
                    return Err(lost("the replication connection is silent"));
                }
                if ping || position != last_confirmed || std::mem::take(&mut decoder.reply_wanted) {
                    connection.confirm(position, ping && !decoder.is_full() && heard.elapsed() > SILENCE / 10).await?;
                    pinged = Instant::now();
                    last_confirmed = position;
                }
            }
            Ok(permit) = Arc::clone(&room).acquire_many_owned(needed), if has_news => {
                last_handed = decoder.batch.complete_to;
                let batch = std::mem::replace(&mut decoder.batch, Batch { complete_to: last_handed, ..Batch::default() });
                let has_rows = !batch.rows.is_empty();
                if batches.send((batch, permit)).await.is_ok() && has_rows {
                    arrived.notify_one();
                    if parts == 0 {
                        tokio::time::sleep(GATHERING).await;
                    }
                }
            }
            filled = connection.fill(), if !decoder.is_full() => {
                filled?;
                heard = Instant::now();
            }
        }
    }
    let position = *confirmed.borrow();
    connection.confirm(position, false).await?;
    let closed = connection.close().await;
    decoder.stopped.map_or(closed, Err)
}
