/// Runs each function on a new, empty database of each of these kinds. Only SQLite needs no server.
macro_rules! on {
    ($kinds:tt: $($name:ident),* $(,)?) => {$(
        mod $name {
            on!(@test $name $kinds);
        }
    )*};
    (@test $name:ident [$($kind:ident),*]) => {$(on!(@one $name $kind);)*};
    (@one $name:ident postgres) => { on!(@server $name postgres Postgres); };
    (@one $name:ident pgbouncer) => { on!(@server $name pgbouncer PgBouncer); };
    (@one $name:ident mysql) => { on!(@server $name mysql MySql); };
    (@one $name:ident mariadb) => { on!(@server $name mariadb MariaDb); };
    (@one $name:ident sqlite) => { on!(@server $name sqlite Sqlite, cfg(true)); };
    (@server $name:ident $test:ident $kind:ident) => {
        on!(@server $name $test $kind, ignore = "needs a server; run dev/test");
    };
    (@server $name:ident $test:ident $kind:ident, $attribute:meta) => {
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        #[$attribute]
        async fn $test() {
            super::$name(crate::support::Db::empty(crate::support::Kind::$kind).await).await
        }
    };
}

macro_rules! on_every_database {
    ($($name:ident),* $(,)?) => { on!([postgres, pgbouncer, mysql, mariadb, sqlite]: $($name),*); };
}

/// Evaluates `$body` with the database's own outbox and pool.
macro_rules! with_pool {
    ($db:expr, |$outbox:pat_param, $pool:pat_param| $body:expr) => {
        match &$db.pools {
            $crate::support::Pools::Postgres($outbox, $pool) => $body,
            $crate::support::Pools::MySql($outbox, $pool) => $body,
            $crate::support::Pools::Sqlite($outbox, $pool) => $body,
        }
    };
}
