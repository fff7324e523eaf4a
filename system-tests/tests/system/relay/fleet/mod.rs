//! Many outboxes, and a process whose secrets and config change under it.

mod credentials;
mod pools;
mod reload;
mod secrets;
mod tenants;
mod until_empty;

use crate::support::{Db, Kind};

/// Replaces a file at once, as a secret store does.
fn rewrite(db: &Db, name: &str, contents: &str) -> String {
    let path = db.folder.path().join(name);
    std::fs::rename(db.file("next", contents), &path).unwrap();
    path.display().to_string()
}

fn with_password(url: &str, password: &str) -> String {
    let mut url = url::Url::parse(url).unwrap();
    url.set_password(Some(password)).unwrap();
    url.into()
}

/// Also ends the role's connections, which would go on working.
async fn change_password(db: &Db, role: &str, password: &str) {
    if db.kind == Kind::Postgres {
        db.sql(&format!("ALTER ROLE {role} PASSWORD '{password}'")).await;
        return db
            .sql(&format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{role}'"))
            .await;
    }
    db.sql(&format!("ALTER USER {role}@'127.0.0.1' IDENTIFIED BY '{password}'")).await;
    for mut row in
        db.records(&format!("SELECT id FROM information_schema.processlist WHERE user = '{role}'")).await
    {
        // It may have ended by itself.
        let _ = db.try_sql(&format!("KILL {}", row.first::<i64>().unwrap())).await;
    }
}
