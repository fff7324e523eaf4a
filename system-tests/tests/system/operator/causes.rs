//! A database's error names its true cause, whatever the driver.

use txoutbox::postgres::diesel_async::pooled_connection::{
    AsyncDieselConnectionManager as Manager, deadpool,
};
use txoutbox::postgres::diesel_async::{AsyncMysqlConnection, AsyncPgConnection};
use txoutbox::postgres::{deadpool_postgres, sea_orm, tokio_postgres};
use txoutbox_sql::Dialect;
use txoutbox_sql::Outbox;
use txoutbox_sql::drivers::Pool;

use crate::support::{Db, Kind, Pools};

async fn failure<D: Dialect>(_: &Outbox<D>, table: &str, pool: impl Pool<D> + Clone) -> String {
    let error = Outbox::<D>::new(table).unwrap().migrate(&pool).await.unwrap_err();
    format!("{error:#}")
}

/// Migrates with the command and with each driver, and expects that all give this cause.
async fn all_say(kind: Kind, url: &str, table: &str, cause: &str) {
    let db = Db::connect(kind, url, tempfile::tempdir().unwrap());
    db.run(&format!("migrate --table {table}")).await.fails(1, cause);
    let mut errors = with_pool!(db, |outbox, pool| vec![
        failure(outbox, table, pool.clone()).await,
        failure(outbox, table, sea_orm::DatabaseConnection::from(pool.clone())).await
    ]);
    match &db.pools {
        Pools::Postgres(outbox, _) => {
            let diesel = deadpool::Pool::builder(Manager::<AsyncPgConnection>::new(url));
            let plain = deadpool_postgres::Manager::new(url.parse().unwrap(), tokio_postgres::NoTls);
            errors.push(failure(outbox, table, diesel.build().unwrap()).await);
            errors
                .push(failure(outbox, table, deadpool_postgres::Pool::builder(plain).build().unwrap()).await);
        }
        Pools::MySql(outbox, _) => {
            let diesel = deadpool::Pool::builder(Manager::<AsyncMysqlConnection>::new(url));
            errors.push(failure(outbox, table, diesel.build().unwrap()).await);
        }
        Pools::Sqlite(..) => unreachable!("it has no server"),
    }
    assert!(errors.iter().all(|error| error.contains(cause)), "expected {cause:?}: {errors:#?}");
}

async fn a_server_names_what_is_missing(db: Db) {
    let no_schema = db.pick(["the schema does not exist", "the database does not exist", ""]);
    all_say(db.kind, &db.url, "nowhere.outbox", no_schema).await;
    all_say(db.kind, &db.url.replace(&db.name(), "nowhere"), "outbox", "the database does not exist").await;

    let (role, url) = db.role().await;
    all_say(db.kind, &url.replace(":secret@", ":wrong@"), "outbox", "refused the login").await;
    if matches!(db.pools, Pools::MySql(..)) {
        db.sql(&format!("REVOKE CREATE ON {}.* FROM {role}@'127.0.0.1'", db.name())).await;
    }
    all_say(db.kind, &url, "outbox", "this role lacks a right").await;
}
on!([postgres, mysql, mariadb]: a_server_names_what_is_missing);

async fn postgres_names_its_limits(db: Db) {
    let (role, url) = db.role().await;
    db.sql(&format!(
        "GRANT CREATE ON SCHEMA public TO {role}; ALTER ROLE {role} SET default_transaction_read_only = on"
    ))
    .await;
    db.run(&format!("migrate --wait 0s --database {url}")).await.fails(1, "read-only");
    db.sql(&format!("ALTER ROLE {role} CONNECTION LIMIT 0")).await;
    db.run(&format!("migrate --wait 0s --database {url}")).await.fails(1, "no connection to spare");
    let strict = db.url.replace("sslmode=disable", "sslmode=verify-full");
    db.run(&format!("migrate --database {strict}")).await.fails(1, "TLS with the database failed");
}
on!([postgres]: postgres_names_its_limits);

async fn sqlite_names_what_is_wrong_with_its_file(db: Db) {
    let text = db.file("notes.txt", &"This is no database. ".repeat(20));
    db.run(&format!("migrate --database sqlite://{text}")).await.fails(1, "not a SQLite database");
    db.run(&format!("migrate --database sqlite://{text}.d/shop.db")).await.fails(1, "cannot be opened");
    db.run(&format!("migrate --wait 0s --database {}?mode=ro", db.url)).await.fails(1, "is read-only");
}
on!([sqlite]: sqlite_names_what_is_wrong_with_its_file);

#[test]
fn a_value_in_the_message_never_decides() {
    use txoutbox::ErrorKind::{Conflict, Other, Schema, Unavailable};
    use txoutbox::mysql::MySql;
    use txoutbox::sqlite::Sqlite;

    // diesel gives only the SQLSTATE and the message.
    let by_diesel = |state: &str, message: &str| MySql::ERRORS.diagnose(&[state], message).kind;
    let waited = "Lock wait timeout exceeded; try restarting transaction";
    assert_eq!(by_diesel("HY000", waited), Conflict);
    assert_eq!(
        by_diesel(
            "HY000",
            &format!("target: shop.0.primary: vttablet: rpc error: code = Aborted desc = {waited}")
        ),
        Conflict
    );
    assert_eq!(by_diesel("45000", waited), Other);
    assert_eq!(by_diesel("45000", "1205 orders are open"), Other);
    assert_eq!(by_diesel("22007", "Incorrect integer value: 'Lock wait timeout exceeded'"), Other);
    assert_eq!(by_diesel("HY000", "Incorrect string value: 'password has expired'"), Unavailable);

    assert_eq!(Sqlite::ERRORS.diagnose(&["1"], "no such table: outbox").kind, Schema);
    assert_eq!(Sqlite::ERRORS.diagnose(&["1"], "bad JSON path: 'no such table'").kind, Other);
}
