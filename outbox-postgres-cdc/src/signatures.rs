//! Any role can write to the log, so each log-only message is signed.
//!
//! The secret can change at any time, so a signature is checked against secrets that were read after the message's commit.
//! The task that reads the log tries the secret that was last known, which spares the relay's own task the hashing.

use std::time::{Duration, Instant};

use ring::digest::{Context, SHA256, digest};
use tokio::sync::watch;
use txoutbox_core::Result;
use txoutbox_postgres::Postgres;
use txoutbox_sql::database::Database;
use txoutbox_sql::record::Record;

use crate::error::fatal;
use crate::snapshot::Snapshot;

const SNAPSHOT_LASTS: Duration = Duration::from_secs(1);

type Signature = [u8; 16];
/// Tells a secret from the others, and does not give it away.
type Tag = [u8; 8];

#[derive(Clone)]
pub(crate) struct Secret {
    bytes: Vec<u8>,
    tag: Tag,
    /// A former secret signed up to this position in the log.
    retired_at: Option<u64>,
}

impl Secret {
    fn new(bytes: Vec<u8>, retired_at: Option<u64>) -> Self {
        let tag = digest(&SHA256, &bytes).as_ref().first_chunk().copied().unwrap_or_default();
        Self { bytes, tag, retired_at }
    }

    /// Half of the digest is left out, so it cannot be extended. Nobody can time the comparison.
    fn gives(&self, signature: &Signature, message: &[u8], xid: u32) -> bool {
        let mut digest = Context::new(&SHA256);
        digest.update(&self.bytes);
        digest.update(&xid.to_be_bytes());
        digest.update(message);
        digest.finish().as_ref().starts_with(signature)
    }
}

/// A message's signature, which has not been accepted yet.
pub(crate) struct Signed {
    /// Where the message ends in the log.
    position: u64,
    signer: Signer,
}

enum Signer {
    /// This secret has signed it, and may have been retired before that.
    Known(Tag),
    Unknown(Box<(Signature, Vec<u8>)>),
}

impl Signed {
    pub(crate) fn new(
        signature: Signature,
        message: &[u8],
        xid: u32,
        position: u64,
        likely: Option<&Secret>,
    ) -> Self {
        let signer = match likely.filter(|secret| secret.gives(&signature, message, xid)) {
            Some(secret) => Signer::Known(secret.tag),
            None => Signer::Unknown(Box::new((signature, message.to_vec()))),
        };
        Self { position, signer }
    }
}

#[derive(Default)]
pub(crate) struct Secrets {
    known: Vec<Secret>,
    current: watch::Sender<Option<Secret>>,
    /// The commits that were visible before they were read, and when that was.
    read_after: Option<(Snapshot, Instant)>,
}

impl Secrets {
    pub(crate) fn were_read_after(&self, xid: u32) -> bool {
        self.read_after.as_ref().is_some_and(|(snapshot, _)| snapshot.shows(xid))
    }

    /// Transaction ids wrap around, so an old snapshot can seem to show a new commit.
    pub(crate) fn forget_an_old_snapshot(&mut self) {
        self.read_after.take_if(|(_, read_at)| read_at.elapsed() > SNAPSHOT_LASTS);
    }

    /// `earlier` is a snapshot that was taken before this call.
    pub(crate) async fn refresh(&mut self, database: &Database<Postgres>, earlier: &Snapshot) -> Result<()> {
        self.read_after = None;
        let decode = |record: &mut Record| Ok(Secret::new(record.get("secret")?, record.get("retired_at")?));
        self.known = database.select("secrets", &[], decode).await?;
        // Every message would pass for forged.
        if self.known.is_empty() {
            return Err(fatal(format!(
                "this role sees no secret in {}, so log-only messages cannot be checked; exempt it from that \
                 table's row-level security, or if the table is empty, insert DEFAULT VALUES",
                database.name("_signing")
            )));
        }
        self.current.send_replace(self.known.iter().find(|secret| secret.retired_at.is_none()).cloned());
        self.read_after = Some((earlier.clone(), Instant::now()));
        Ok(())
    }

    /// The secret that was in force when they were last read.
    pub(crate) fn current(&self) -> watch::Receiver<Option<Secret>> {
        self.current.subscribe()
    }

    pub(crate) fn have_signed(&self, signed: &Signed, xid: u32) -> bool {
        let in_force =
            |secret: &&Secret| secret.retired_at.is_none_or(|retired_at| signed.position <= retired_at);
        self.known.iter().filter(in_force).any(|secret| match &signed.signer {
            Signer::Known(tag) => *tag == secret.tag,
            Signer::Unknown(unchecked) => secret.gives(&unchecked.0, &unchecked.1, xid),
        })
    }
}
