//! Each relay writes only its own row, so relays never wait for each other.

use std::sync::atomic::Ordering;

use txoutbox_core::store::{Lease, Leases, Shards};
use txoutbox_core::{Error, ErrorKind, Result, tracing};

use super::{AfterPublish, SqlStore};
use crate::dialect::{Dialect, duration, micros};
use crate::schema;

impl<D: Dialect> SqlStore<D> {
    pub(crate) async fn check_once(&self) -> Result<()> {
        if self.after_publish == AfterPublish::Archive && !D::HAS_ARCHIVE {
            return Err(Error::new(
                ErrorKind::Config,
                "only PostgreSQL has an archive; mark or delete instead",
            ));
        }
        if !self.memory.schema_checked.load(Ordering::Relaxed) {
            schema::check(&self.database).await?;
            self.memory.schema_checked.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Not an error, because polling is the way back when the slot cannot be read.
    pub(super) async fn warn_of_slot_once(&self) -> Result<()> {
        if self.memory.slot_checked.load(Ordering::Relaxed) {
            return Ok(());
        }
        if let Some(slot) = D::slot(&self.database).await? {
            tracing::warn!(
                slot = slot.name,
                "polling beside a replication slot, whose log may hold messages that are not in the table; \
                 stop, run `outbox relay --source cdc --until-empty`, then `outbox remove-slot`"
            );
        }
        self.memory.slot_checked.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub(super) async fn write_lease(&self, claim: &Lease) -> Result<()> {
        let (relays, id) = (self.database.name("_relays"), D::key(claim.relay.as_bytes()));
        let (shards, expiry) = (claim.shards.bits() as i64, D::from_now(&micros(claim.ttl).to_string()));
        let upsert = D::upsert("id", &format!("shards = {shards}, expires_at = {expiry}"));
        let sql = format!(
            "INSERT INTO {relays} (id, shards, expires_at) VALUES ({id}, {shards}, {expiry}) {upsert}"
        );
        self.database.pool.execute(&sql).await?;
        // Every start adds a row, so every start removes those that are long gone.
        if !self.memory.leases_pruned.swap(true, Ordering::Relaxed) {
            let long_gone = D::from_now("-3600000000");
            self.database
                .pool
                .execute(&format!("DELETE FROM {relays} WHERE expires_at < {long_gone}"))
                .await?;
        }
        Ok(())
    }

    /// Reads the schema version too, so that a relay stops when a newer release migrates under it.
    pub(crate) async fn read_leases(&self) -> Result<Leases> {
        let [relays, pauses, record] =
            ["_relays", "_pauses", "_schema"].map(|suffix| self.database.name(suffix));
        let left = format!("{} - {}", D::to_epoch("expires_at"), D::to_epoch(D::NOW));
        let sql = format!(
            "SELECT 0, id, shards, {left} FROM {relays} WHERE expires_at > {}
             UNION ALL SELECT 1, topic, 0, 0 FROM {pauses}
             UNION ALL SELECT 2, NULL, {}, 0 FROM {record}",
            D::NOW,
            schema::version_column::<D>()
        );
        let mut leases = Leases::default();
        for mut record in self.database.pool.query(&sql).await? {
            match (record.int(), record.text(), record.int()) {
                (0, id, bits) => {
                    leases.live.push(Lease::new(id, Shards::from_bits(bits as u64), duration(record.int())))
                }
                (1, topic, _) => leases.paused_topics.push(topic),
                (_, _, version) => schema::check_version::<D>(&self.database.table, version as usize)?,
            }
        }
        Ok(leases)
    }
}
