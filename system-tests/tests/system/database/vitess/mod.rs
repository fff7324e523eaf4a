//! A real keyspace of two shards, set up as the manual says. `dev/test vitess` runs these.

mod load;
mod shards;

use sqlx::MySqlPool;
use sqlx::mysql::MySqlConnectOptions;
use tempfile::TempDir;
use txoutbox::mysql::{MySqlOutbox, vitess_shards};
use txoutbox::{Message, Uuid};

use crate::support::{Db, Kind, Output, Pools, PrivateServer, eventually};

const EVERY_SHARD: &str = "--table shop:*.outbox";

struct Keyspace {
    server: PrivateServer,
    /// As a service sees it, with no shard named.
    db: Db,
}

fn connect(url: &str) -> Db {
    let options = url.parse::<MySqlConnectOptions>().unwrap().pipes_as_concat(false);
    let pools = Pools::MySql(MySqlOutbox::default(), MySqlPool::connect_lazy_with(options));
    Db { kind: Kind::MySql, url: url.to_owned(), pools, folder: TempDir::new().unwrap() }
}

fn pool(db: &Db) -> &MySqlPool {
    let Pools::MySql(_, pool) = &db.pools else { unreachable!() };
    pool
}

impl Keyspace {
    async fn start() -> Self {
        let server = PrivateServer::new("vitess");
        let db = connect(&server.variable("TEST_VITESS_URL"));
        let keyspace = Self { server, db };
        let control = |arguments: &[&str]| keyspace.server.control(arguments);
        let counter = "CREATE TABLE outbox_ids (id INT PRIMARY KEY, next_id BIGINT, cache BIGINT) COMMENT 'vitess_sequence'";
        control(&["ApplySchema", "--sql", counter, "counters"]);
        control(&[
            "ApplyVSchema",
            "--vschema",
            r#"{"tables": {"outbox_ids": {"type": "sequence"}}}"#,
            "counters",
        ]);
        control(&[
            "ApplySchema",
            "--sql",
            "CREATE TABLE accounts (id BIGINT PRIMARY KEY, version BIGINT NOT NULL)",
            "shop",
        ]);
        control(&[
            "ApplyVSchema",
            "--vschema",
            include_str!("../../../../../docs/databases/vschema.json"),
            "shop",
        ]);
        eventually("vtgate knows the VSchema", async || {
            keyspace.db.try_sql("SELECT 1 FROM accounts").await.is_ok()
        })
        .await;
        keyspace.db.sql("INSERT INTO counters.outbox_ids (id, next_id, cache) VALUES (0, 1, 1000)").await;
        keyspace.run("migrate").await.ok();
        keyspace
    }

    async fn run(&self, command: &str) -> Output {
        self.db.run(&format!("{command} {EVERY_SHARD}")).await
    }

    async fn shards(&self) -> Vec<String> {
        vitess_shards(pool(&self.db), "shop").await.unwrap()
    }

    fn shard(&self, name: &str) -> Db {
        connect(&self.db.url.replace("/shop", &format!("/{name}")))
    }
}

/// Raises the account's version, and enqueues an event that has the new one as its payload.
async fn change(pool: &MySqlPool, account: i64, commits: bool) -> anyhow::Result<Uuid> {
    let mut transaction = pool.begin().await?;
    let raise =
        "INSERT INTO accounts (id, version) VALUES (?, 1) ON DUPLICATE KEY UPDATE version = version + 1";
    sqlx::query(raise).bind(account).execute(&mut *transaction).await?;
    let version = sqlx::query_scalar("SELECT version FROM accounts WHERE id = ?").bind(account);
    let version: i64 = version.fetch_one(&mut *transaction).await?;
    let message = Message::new("accounts", version.to_string()).key(account.to_string());
    let id = MySqlOutbox::default().enqueue(&mut transaction, message).await?;
    if commits {
        transaction.commit().await?
    } else {
        transaction.rollback().await?
    }
    Ok(id)
}
