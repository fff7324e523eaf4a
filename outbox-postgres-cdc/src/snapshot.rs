use txoutbox_core::{Error, ErrorKind, Result};
use txoutbox_postgres::Postgres;
use txoutbox_sql::database::Database;
use txoutbox_sql::record::Record;

/// Which transactions a query can see. The log shows a commit first, by as long as a synchronous
/// standby takes. Nothing is sent until it is visible, so whatever is written about it finds its row.
#[derive(Clone)]
pub(crate) struct Snapshot {
    xmax: u32,
    running: Vec<u32>,
    pub any_held: bool,
    /// When the server that answered was started, as `primary_since` has it.
    pub started: Option<String>,
}

impl Snapshot {
    pub(crate) async fn take(database: &Database<Postgres>) -> Result<Self> {
        let decode = |record: &mut Record| {
            // `xmin:xmax:running,…`, of which the log has the low 32 bits.
            let text: String = record.get("snapshot")?;
            let mut xids = text
                .split([':', ','])
                .skip(1)
                .filter_map(|xid| xid.parse::<u64>().ok())
                .map(|xid| xid as u32);
            let any_held = record.get("any_held")?;
            let started = record.get("started")?;
            Ok(xids.next().map(|xmax| Self { xmax, running: xids.collect(), any_held, started }))
        };
        let snapshot = database.select("snapshot", &[], decode).await?.pop().flatten();
        snapshot.ok_or_else(|| Error::new(ErrorKind::Other, "cannot read the current snapshot"))
    }

    pub(crate) fn shows(&self, xid: u32) -> bool {
        (xid.wrapping_sub(self.xmax) as i32) < 0 && !self.running.contains(&xid)
    }
}
