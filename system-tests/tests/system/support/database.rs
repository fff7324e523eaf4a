use serde_json::Value;
use sqlx::mysql::MySqlPoolOptions;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{AssertSqlSafe, MySqlPool, PgPool, SqlitePool};
use tempfile::TempDir;
use txoutbox::admin::{Backlog, Status};
use txoutbox::consumer::{Batch, Received};
use txoutbox::mysql::MySqlOutbox;
use txoutbox::postgres::PgOutbox;
use txoutbox::sqlite::SqliteOutbox;
use txoutbox::{Admin, Event, Message, Store, Uuid};
use txoutbox_sql::Outbox;
use txoutbox_sql::drivers::{Begin, Pool};
use txoutbox_sql::record::Record;

use super::{Output, Process, eventually, outbox, unique, variable};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Postgres,
    PgBouncer,
    MySql,
    MariaDb,
    Sqlite,
}

#[derive(Clone)]
pub(crate) enum Pools {
    Postgres(PgOutbox, PgPool),
    MySql(MySqlOutbox, MySqlPool),
    Sqlite(SqliteOutbox, SqlitePool),
}

/// A database of one test's own.
pub(crate) struct Db {
    pub kind: Kind,
    pub url: String,
    pub pools: Pools,
    pub folder: TempDir,
}

impl Db {
    pub(crate) async fn empty(kind: Kind) -> Self {
        let server = match kind {
            Kind::Postgres => variable("TEST_POSTGRES_URL"),
            Kind::PgBouncer => variable("TEST_PGBOUNCER_URL"),
            Kind::MySql => variable("TEST_MYSQL_URL"),
            Kind::MariaDb => variable("TEST_MARIADB_URL"),
            Kind::Sqlite => String::new(),
        };
        Self::on_server(kind, &server).await
    }

    pub(crate) async fn on_server(kind: Kind, server: &str) -> Self {
        let folder = TempDir::new().unwrap();
        if kind == Kind::Sqlite {
            let file = folder.path().join("test.db");
            let pool = SqlitePool::connect_with(txoutbox::sqlite::connect_options(&file)).await.unwrap();
            let url = format!("sqlite://{}", file.display());
            return Self { kind, url, pools: Pools::Sqlite(Outbox::default(), pool), folder };
        }
        let name = unique("test");
        let mut url = url::Url::parse(server).unwrap();
        let server = Self::connect(kind, server, folder);
        server.sql(&format!("CREATE DATABASE {name}")).await;
        url.set_path(&name);
        Self::connect(kind, url.as_str(), server.folder)
    }

    pub(crate) fn connect(kind: Kind, url: &str, folder: TempDir) -> Self {
        let pools = if url.starts_with("postgres") {
            let options = url.parse::<PgConnectOptions>().unwrap().extra_float_digits(None);
            Pools::Postgres(
                Outbox::default(),
                PgPoolOptions::new().max_connections(24).connect_lazy_with(options),
            )
        } else {
            Pools::MySql(
                Outbox::default(),
                MySqlPoolOptions::new().max_connections(24).connect_lazy(url).unwrap(),
            )
        };
        Self { kind, url: url.to_owned(), pools, folder }
    }

    pub(crate) async fn new(kind: Kind) -> Self {
        Self::empty(kind).await.migrated().await
    }

    pub(crate) async fn migrated(self) -> Self {
        with_pool!(self, |outbox, pool| outbox.migrate(pool).await.unwrap());
        self
    }

    pub(crate) fn pg(&self) -> &PgPool {
        let Pools::Postgres(_, pool) = &self.pools else { panic!("not PostgreSQL") };
        pool
    }

    /// One of three, for PostgreSQL, MySQL and SQLite.
    pub(crate) fn pick<T>(&self, [postgres, mysql, sqlite]: [T; 3]) -> T {
        match self.pools {
            Pools::Postgres(..) => postgres,
            Pools::MySql(..) => mysql,
            Pools::Sqlite(..) => sqlite,
        }
    }

    pub(crate) fn store(&self) -> Box<dyn Store> {
        with_pool!(self, |outbox, pool| Box::new(outbox.store(pool.clone())))
    }

    pub(crate) fn admin(&self) -> Box<dyn Admin> {
        with_pool!(self, |outbox, pool| Box::new(outbox.store(pool.clone())))
    }

    pub(crate) fn received(&self, consumer: &str) -> Box<dyn Received> {
        with_pool!(self, |outbox, pool| Box::new(outbox.received(pool.clone(), consumer)))
    }

    /// Stores events for a consumer, as its sources would.
    pub(crate) async fn receive(&self, consumer: &str, events: impl IntoIterator<Item = Event>) {
        let mut batch = Batch::new();
        events.into_iter().for_each(|event| batch.push("test", event));
        self.received(consumer).insert(&batch).await.unwrap();
    }

    pub(crate) async fn status(&self) -> Status {
        self.admin().status().await.unwrap()
    }

    pub(crate) async fn backlog_becomes(&self, what: &str, wanted: impl Fn(Backlog) -> bool) {
        eventually(what, async || self.admin().status().await.is_ok_and(|status| wanted(status.backlog)))
            .await;
    }

    pub(crate) async fn drained(&self) {
        self.backlog_becomes("nothing is pending", |backlog| backlog.pending == 0).await;
    }

    pub(crate) async fn assert_nothing_charged(&self, table: &str) {
        let charged = format!("SELECT last_error FROM {table} WHERE attempts > 0 OR state = 2 LIMIT 1");
        let error = self.records(&charged).await.pop().map(|mut row| row.first::<String>());
        assert!(error.is_none(), "an outage was charged as an attempt in {table}: {error:?}");
    }

    pub(crate) async fn drain(&self) -> Vec<Event> {
        txoutbox_testkit::drain(self.store()).await
    }

    pub(crate) async fn try_sql(&self, sql: &str) -> sqlx::Result<()> {
        with_pool!(self, |_, pool| sqlx::raw_sql(AssertSqlSafe(sql)).execute(pool).await.map(drop))
    }

    pub(crate) async fn sql(&self, sql: &str) {
        self.try_sql(sql).await.unwrap_or_else(|error| panic!("{error} in {sql:.300}"));
    }

    pub(crate) async fn records(&self, sql: &str) -> Vec<Record> {
        async fn query<D>(_: &Outbox<D>, pool: &impl Pool<D>, sql: &str) -> Vec<Record> {
            pool.query(sql).await.unwrap()
        }
        with_pool!(self, |outbox, pool| query(outbox, pool, sql).await)
    }

    pub(crate) async fn int(&self, sql: &str) -> i64 {
        self.records(sql).await[0].first().unwrap()
    }

    pub(crate) async fn count(&self, from: &str) -> i64 {
        self.int(&format!("SELECT count(*) FROM {from}")).await
    }

    pub(crate) async fn enqueue(&self, messages: impl IntoIterator<Item = Message>) -> Vec<Uuid> {
        let messages: Vec<_> = messages.into_iter().collect();
        with_pool!(self, |outbox, pool| {
            let mut transaction = begin(outbox, pool).await;
            let ids = outbox.enqueue_all(&mut transaction, messages).await.unwrap();
            commit(outbox, pool, transaction).await;
            ids
        })
    }

    /// A relation `numbers(n)` of the range, which is within ten million.
    pub(crate) fn numbers(range: std::ops::Range<i64>) -> String {
        let places = (range.end - range.start).max(1).ilog10() + 1;
        let digits =
            (0..10).map(|digit| format!("SELECT {digit} AS d")).collect::<Vec<_>>().join(" UNION ALL ");
        let sum: String = (0..places).map(|place| format!(" + d{place}.d * {}", 10i64.pow(place))).collect();
        let from: Vec<_> = (0..places).map(|place| format!("({digits}) d{place}")).collect();
        format!(
            "(SELECT n FROM (SELECT {}{sum} AS n FROM {}) every WHERE n < {}) numbers",
            range.start,
            from.join(", "),
            range.end
        )
    }

    /// Inserts with plain SQL: row `n` has the payload `n` and the key `k` + `n % keys`.
    pub(crate) async fn fill(&self, topic: &str, range: std::ops::Range<i64>, keys: i64) {
        let payload = self.pick(["n::text::bytea", "n", "CAST(n AS TEXT)"]);
        let numbers = Self::numbers(range);
        self.sql(&format!(
            "INSERT INTO outbox (topic, message_key, payload) SELECT '{topic}', concat('k', n % {keys}), {payload} FROM {numbers} ORDER BY numbers.n"
        ))
        .await;
    }

    pub(crate) fn name(&self) -> String {
        url::Url::parse(&self.url).unwrap().path()[1..].to_owned()
    }

    /// A new role that may do anything to the tables and owns none, and its URL.
    pub(crate) async fn role(&self) -> (String, String) {
        let role = unique("role");
        let mut url = url::Url::parse(&self.url).unwrap();
        self.sql(&self.pick([
            format!("CREATE ROLE {role} LOGIN PASSWORD 'secret'; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}"),
            format!("CREATE USER {role}@'127.0.0.1' IDENTIFIED BY 'secret'; GRANT ALL ON {}.* TO {role}@'127.0.0.1'", self.name()),
            String::new(),
        ]))
        .await;
        url.set_username(&role).and(url.set_password(Some("secret"))).unwrap();
        (role, url.into())
    }

    /// What the command sends until the outbox is empty, as JSON.
    pub(crate) async fn relayed(&self, options: &str) -> Vec<Value> {
        let lines = self.run(&format!("relay --publish stdout: --until-empty {options}")).await.ok();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The payloads of that, in order.
    pub(crate) async fn payloads(&self, options: &str) -> Vec<Value> {
        self.relayed(options).await.iter().map(|event| event["payload"].clone()).collect()
    }

    pub(crate) fn spawn(&self, arguments: &str) -> Process {
        Process::spawn(outbox(arguments).env("DATABASE_URL", &self.url))
    }

    pub(crate) async fn run(&self, arguments: &str) -> Output {
        self.spawn(arguments).wait().await
    }

    /// Writes a file, and returns its path.
    pub(crate) fn file(&self, name: &str, contents: &str) -> String {
        std::fs::write(self.folder.path().join(name), contents).unwrap();
        self.folder.path().join(name).display().to_string()
    }
}

/// Begins as the manual says to: with `BEGIN IMMEDIATE` on SQLite.
pub(crate) async fn begin<D, P: Begin<D>>(_: &Outbox<D>, pool: &P) -> P::Transaction {
    pool.begin_writing().await.unwrap()
}

pub(crate) async fn commit<D, P: Begin<D>>(_: &Outbox<D>, _: &P, transaction: P::Transaction) {
    P::commit(transaction).await.unwrap();
}
