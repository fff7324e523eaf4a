//! What the server's settings mean for the guarantees.

use std::collections::HashMap;

use txoutbox_core::Result;
use txoutbox_sql::database::Database;
use txoutbox_sql::record::Record;

/// A source that waits this long for its replica is taken to wait for good.
const HOUR_IN_MILLISECONDS: u64 = 3_600_000;

pub(crate) struct Settings(HashMap<String, String>);

impl Settings {
    pub(crate) async fn read<D: 'static>(database: &Database<D>) -> Result<Self> {
        let decode = |record: &mut Record| {
            Ok((record.get("Variable_name")?, record.get::<Option<String>>("Value")?.unwrap_or_default()))
        };
        Ok(Self(database.select("server_settings", &[], decode).await?.into_iter().collect()))
    }

    /// Empty if the server has no such setting.
    fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub(crate) fn engine_fault(&self) -> Option<&'static str> {
        if self.get("version").contains("TiDB") {
            Some(
                "TiDB gives each server its own range of ids, so a key can go out of order; create the tables with \
                 AUTO_ID_CACHE 1, on TiDB 6.5 or later",
            )
        } else if self.get("wsrep_on") == "ON" && self.get("wsrep_auto_increment_control") == "ON" {
            Some(
                "Galera with several writers interleaves their ids, so a key can go out of order; send all writers and \
                 relays to one node, and then set wsrep_auto_increment_control = OFF",
            )
        } else if !self.get("group_replication_group_name").is_empty()
            && self.get("group_replication_single_primary_mode") == "OFF"
        {
            Some(
                "Group Replication with several primaries interleaves their ids, so a key can go out of order; use \
                 group_replication_single_primary_mode = ON",
            )
        } else {
            None
        }
    }

    pub(crate) fn commit_fault(&self) -> Option<String> {
        let unsynced = |name| {
            format!(
                "{name} is {}, so a crash can take back a commit whose event has gone out; set it to 1",
                self.get(name)
            )
        };
        if matches!(self.get("innodb_flush_log_at_trx_commit"), "0" | "2") {
            return Some(unsynced("innodb_flush_log_at_trx_commit"));
        } else if self.get("log_bin") == "ON" && self.get("sync_binlog") != "1" {
            return Some(unsynced("sync_binlog"));
        }
        let prefix = ["rpl_semi_sync_source", "rpl_semi_sync_master"]
            .into_iter()
            .find(|prefix| self.get(&format!("{prefix}_enabled")) == "ON")?;
        let timeout = self.get(&format!("{prefix}_timeout"));
        if self.get(&format!("{prefix}_wait_point")) == "AFTER_COMMIT" {
            Some(format!(
                "a commit can be read before a replica has it; set {prefix}_wait_point = AFTER_SYNC"
            ))
        } else {
            timeout.parse().is_ok_and(|timeout: u64| timeout < HOUR_IN_MILLISECONDS).then(|| {
                format!("after {timeout} ms commits stop waiting for a replica, and a failover can lose them; raise {prefix}_timeout")
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tidb_is_known_by_its_version() {
        let fault =
            |version: &str| Settings([("version".to_owned(), version.to_owned())].into()).engine_fault();
        assert!(fault("8.0.11-TiDB-v8.5.0").is_some_and(|fault| fault.contains("AUTO_ID_CACHE 1")));
        assert_eq!(fault("10.11.6-MariaDB"), None);
    }
}
