//! `migrate`, `adopt` and `create-slot`.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use txoutbox::printable;

use crate::args::{AdoptArgs, MigrationFormat};
use crate::config::Settings;
use crate::database::{Database, on};
use crate::output::{self, line};

pub(super) async fn migrate(settings: &Settings, patience: Duration) -> Result<()> {
    let database = Database::open(settings, true).await?;
    database.ready(patience).await?;
    let migrate = async |name: &str, database: Database| {
        on!(database, |outbox, pool| outbox.migrate(&pool).await)?;
        tracing::info!(outbox = name, "the schema is up to date");
        Ok(())
    };
    let migrated = match settings.pattern() {
        Some(pattern) => super::fleet::each(&database, pattern, true, migrate).await?.verdict(),
        None => migrate(settings.name(), database.clone()).await,
    };
    database.pools.close().await;
    migrated
}

pub(super) async fn print_migration(settings: &Settings, from: usize, format: MigrationFormat) -> Result<()> {
    let (table, script, statements) = on!(Database::open(settings, false).await?, |outbox, _| (
        outbox.table().to_string(),
        outbox.migration_sql(from)?,
        outbox.migration_statements(from)?
    ));
    match format {
        MigrationFormat::Sql => line(script),
        MigrationFormat::Json => output::json(&json!(statements)),
        MigrationFormat::Liquibase => {
            // One change set, because MySQL's statements share a session variable.
            let change =
                |sql| json!({ "sql": { "sql": sql, "splitStatements": false, "stripComments": false } });
            let changes: Vec<_> = statements.iter().map(change).collect();
            let set =
                json!({ "id": format!("{table}-from-{from}"), "author": "txoutbox", "changes": changes });
            output::json(&json!({ "databaseChangeLog": [{ "changeSet": set }] }))
        }
    }
}

pub(super) async fn create_slot(database: &Database, settings: &Settings) -> Result<()> {
    let (outbox, pool) = database.postgres("create-slot")?;
    let source = settings.source_table.as_deref().map(|table| settings.adoption(table)).transpose()?;
    // With a slot, what becomes of the table's rows is decided already.
    if let Some(source) = &source
        && !database.admin().status().await.is_ok_and(|status| status.slot.is_some())
    {
        line(printable(&outbox.plan_adoption(pool, source).await?.to_string()))?;
    }
    outbox.migrate(pool).await?;
    txoutbox::postgres::create_slot(outbox, pool, source.as_ref()).await?;
    line("the slot keeps the log from now on; read it with `outbox relay --source cdc`")
}

pub(super) async fn adopt(database: &Database, settings: &Settings, args: AdoptArgs) -> Result<()> {
    let adoption = settings.adoption(&args.old_table)?;
    if args.print {
        return line(on!(database, |outbox, pool| outbox.adoption_sql(&pool, &adoption).await)?);
    }
    let outcome = if args.undo {
        on!(database, |outbox, pool| outbox.undo_adoption(&pool, &adoption).await)?;
        "no longer feeds the outbox".to_owned()
    } else {
        line(printable(
            &on!(database, |outbox, pool| outbox.plan_adoption(&pool, &adoption).await)?.to_string(),
        ))?;
        on!(database, |outbox, pool| outbox.migrate(&pool).await)?;
        format!(
            "now feeds the outbox: {}",
            on!(database, |outbox, pool| outbox.adopt(&pool, &adoption).await)?
        )
    };
    line(printable(&format!("{} {outcome}", args.old_table)))
}
