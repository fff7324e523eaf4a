/// Tests that need a server.
macro_rules! server_tests {
    ($(async fn $name:ident() $body:block)*) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        #[ignore = "needs a server; run dev/test"]
        async fn $name() $body
    )*};
}

/// Runs each function on a new, empty database of each kind.
macro_rules! on_every_database {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use crate::support::{Db, Kind};
            server_tests! {
                async fn postgres() { super::$name(Db::empty(Kind::Postgres).await).await }
                async fn pgbouncer() { super::$name(Db::empty(Kind::PgBouncer).await).await }
                async fn mysql() { super::$name(Db::empty(Kind::MySql).await).await }
                async fn mariadb() { super::$name(Db::empty(Kind::MariaDb).await).await }
            }
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn sqlite() { super::$name(Db::empty(Kind::Sqlite).await).await }
        }
    )*};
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
