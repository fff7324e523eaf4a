//! A database cluster, and the manager that fails it over.

use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use super::Fault;
use crate::support::{Db, Kind, PrivateServer, Proxy, SECOND, address_of, eventually, with_address};

/// How long a manager takes to notice.
const DETECTION: u32 = 2;

pub(super) struct DatabaseCluster {
    /// Through `front`, which leads to the primary.
    pub db: std::sync::Arc<Db>,
    front: Proxy,
    /// The primary, the synchronous standby, and on PostgreSQL the asynchronous one.
    pub roles: Vec<usize>,
    /// A former primary that is not yet a standby.
    fallen: Option<usize>,
    pub servers: PrivateServer,
}

impl DatabaseCluster {
    pub(super) async fn new(kind: Kind) -> Self {
        let (servers, roles) = match kind {
            Kind::MySql => (PrivateServer::new("mysql-cluster"), vec![1, 2]),
            _ => (PrivateServer::new("postgres-cluster"), vec![1, 2, 3]),
        };
        let first = url_of(&servers, kind, 1);
        let front = Proxy::start(&address_of(&first)).await.unwrap();
        let db = Db::on_server(kind, &with_address(&first, front.address())).await.migrated().await.into();
        Self { db, front, roles, fallen: None, servers }
    }

    /// As users would write it: every host for PostgreSQL, and one address that moves for MySQL.
    pub(super) fn url(&self) -> String {
        if self.db.kind == Kind::MySql {
            return self.db.url.clone();
        }
        let hosts = [3, 2, 1].map(|node| self.address(node)).join(",");
        with_address(&self.db.url, hosts) + "&target_session_attrs=read-write"
    }

    fn address(&self, node: usize) -> String {
        address_of(&url_of(&self.servers, self.db.kind, node))
    }

    pub(super) fn node(&self, node: usize) -> Db {
        Db::connect(self.db.kind, &with_address(&self.db.url, self.address(node)), TempDir::new().unwrap())
    }

    pub(super) async fn set(&self, node: usize, setting: &str, value: &str) {
        let db = self.node(node);
        db.sql(&format!("ALTER SYSTEM SET {setting} = '{value}'")).await;
        db.sql("SELECT pg_reload_conf()").await;
    }

    /// The standby gets nothing more.
    pub(super) async fn detach(&self, node: usize) {
        let db = self.node(node);
        if db.kind == Kind::MySql {
            return db.sql("STOP REPLICA IO_THREAD").await;
        }
        self.set(node, "sync_replication_slots", "off").await;
        self.set(node, "primary_conninfo", "").await;
        eventually("it has let go", async || db.count("pg_stat_wal_receiver").await == 0).await;
    }

    /// Waits until these standbys have all that has committed, and a lasting copy of any slot.
    pub(super) async fn replicated(&self, standbys: &[usize]) {
        let primary = self.node(self.roles[0]);
        let end = primary.int("SELECT (pg_current_wal_flush_lsn() - '0/0')::bigint").await;
        let slots = primary.count("pg_replication_slots WHERE slot_type = 'logical'").await;
        for standby in standbys.iter().map(|&node| self.node(node)) {
            eventually("the standby has caught up, and has the slot", async || {
                // A copy lasts once the slot has passed one of these records.
                primary.sql("SELECT pg_log_standby_snapshot()").await;
                standby.int("SELECT (pg_last_wal_replay_lsn() - '0/0')::bigint").await >= end
                    && standby.count("pg_replication_slots WHERE synced AND NOT temporary AND invalidation_reason IS NULL").await == slots
            })
            .await;
        }
    }

    /// Makes `node` the primary, with `standby` as its synchronous one.
    pub(super) async fn promote(&mut self, node: usize, standby: Option<usize>) {
        let db = self.node(node);
        if db.kind == Kind::MySql {
            db.sql(
                "STOP REPLICA IO_THREAD;
                 SELECT WAIT_FOR_EXECUTED_GTID_SET(received_transaction_set) FROM performance_schema.replication_connection_status;
                 STOP REPLICA; RESET REPLICA ALL; SET GLOBAL read_only = OFF",
            )
            .await;
        } else {
            let name = standby.map(|node| format!("node{node}")).unwrap_or_default();
            self.set(node, "synchronous_standby_names", &name).await;
            self.set(node, "synchronized_standby_slots", &name).await;
            db.sql("SELECT pg_promote()").await;
            if let Some(standby) = standby {
                self.follow(standby, node).await;
            }
        }
        self.fallen = Some(self.roles[0]);
        self.roles = [node].into_iter().chain(standby).collect();
        self.front.redirect(&self.address(node));
        self.front.cut();
        sleep(SECOND / 10).await;
        self.front.restore();
    }

    pub(super) async fn follow(&self, node: usize, primary: usize) {
        self.servers.on_node(node, "control", &["follow", &primary.to_string()]);
        if self.db.kind != Kind::MySql {
            self.set(node, "sync_replication_slots", "on").await;
        }
    }

    pub(super) fn kill_primary(&self) {
        self.servers.on_node(self.roles[0], "signal", &["KILL"]);
    }

    /// Returns once the cluster takes commits again.
    pub(super) async fn strike(&mut self, fault: Fault) {
        let roles = self.roles.clone();
        if self.db.kind != Kind::MySql {
            self.replicated(&roles[1..]).await;
        }
        match fault {
            Fault::Kill => self.kill_primary(),
            Fault::Freeze => drop(self.servers.on_node(roles[0], "signal", &["STOP"])),
            Fault::CutOff => {
                for &standby in &roles[1..] {
                    self.detach(standby).await;
                }
            }
            Fault::Roll => {
                for &node in roles.iter().rev() {
                    self.servers.on_node(node, "stop", &[]);
                    self.servers.on_node(node, "start", &[]);
                }
            }
        }
        if fault != Fault::Roll {
            sleep(DETECTION * SECOND).await;
            if fault == Fault::CutOff {
                self.kill_primary();
            }
            self.promote(roles[1], roles.get(2).copied()).await;
        }
        let primary = self.node(self.roles[0]);
        let mut patience = SECOND;
        eventually("it commits", async || {
            patience += SECOND / 2;
            let commit = primary
                .try_sql("CREATE TABLE IF NOT EXISTS heartbeats (n int); INSERT INTO heartbeats VALUES (1)");
            matches!(timeout(patience, commit).await, Ok(Ok(())))
        })
        .await;
    }

    /// Makes the former primary a standby. One that was frozen first wakes, and still takes itself for the primary.
    pub(super) async fn mend(&mut self, fault: Fault) {
        let Some(fallen) = self.fallen.take() else { return };
        if fault == Fault::Freeze {
            self.servers.on_node(fallen, "signal", &["CONT"]);
            sleep(DETECTION * SECOND).await;
            self.servers.on_node(fallen, "signal", &["KILL"]);
        }
        self.follow(fallen, self.roles[0]).await;
        self.roles.push(fallen);
        if self.db.kind != Kind::MySql {
            let listed = format!("node{},node{fallen}", self.roles[1]);
            return self.set(self.roles[0], "synchronized_standby_slots", &listed).await;
        }
        let primary = self.node(self.roles[0]);
        let replica = self.node(fallen);
        primary.sql("SET GLOBAL rpl_semi_sync_source_enabled = ON; INSERT INTO heartbeats VALUES (1)").await;
        // It replays the whole log, and no one relies on it yet.
        replica.sql("SET GLOBAL sync_binlog = 0, GLOBAL innodb_flush_log_at_trx_commit = 0").await;
        let written: String = primary.records("SELECT @@gtid_executed").await[0].first().unwrap();
        eventually("the replica has caught up", async || {
            replica.try_sql(&format!("SELECT WAIT_FOR_EXECUTED_GTID_SET('{written}')")).await.is_ok()
        })
        .await;
        replica.sql("SET GLOBAL sync_binlog = 1, GLOBAL innodb_flush_log_at_trx_commit = 1").await;
    }
}

fn url_of(servers: &PrivateServer, kind: Kind, node: usize) -> String {
    servers.variable(&format!("TEST_{}_URL_{node}", if kind == Kind::MySql { "MYSQL" } else { "POSTGRES" }))
}
