use std::collections::HashMap;
use std::time::Instant;

use tokio::sync::Mutex;
use txoutbox_core::store::{Change, Lease, Leases, Read, Row, RowRef, Scope, Shards};
use txoutbox_core::{Result, Store, async_trait};

use super::table::Table;

#[derive(Default)]
pub(super) struct OwnStore {
    pub table: Mutex<Table>,
    claims: Mutex<HashMap<String, (Shards, Instant)>>,
}

#[async_trait]
impl Store for OwnStore {
    async fn lease(&self, claim: Option<&Lease>) -> Result<Leases> {
        let mut claims = self.claims.lock().await;
        let now = Instant::now();
        claims.extend(claim.map(|claim| (claim.relay.clone(), (claim.shards, now + claim.ttl))));
        claims.retain(|_, (_, end)| *end > now);
        Ok(Leases::new(
            claims.iter().map(|(relay, &(shards, end))| Lease::new(relay, shards, end - now)).collect(),
        ))
    }

    async fn fresh(&self, read: &Read) -> Result<Vec<Row>> {
        Ok(self.table.lock().await.fresh(read))
    }

    async fn due(&self, read: &Read) -> Result<Vec<Row>> {
        Ok(self.table.lock().await.due(read))
    }

    async fn settle(&self, changes: &[(RowRef, Change)]) -> Result<()> {
        let mut table = self.table.lock().await;
        changes.iter().for_each(|(row, change)| table.settle(*row, change));
        Ok(())
    }

    async fn unblock(&self, _: &Scope) -> Result<()> {
        self.table.lock().await.unblock();
        Ok(())
    }

    async fn is_drained(&self) -> Result<bool> {
        Ok(self.table.lock().await.is_drained())
    }

    fn shard_count(&self) -> u8 {
        1
    }
}
