//! `migrate`, `adopt` and `create-slot`.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use txoutbox::printable;

use crate::args::{AdoptArgs, MigrationFormat};
use crate::config::Settings;
use crate::database::{Database, Matching};
use crate::output::{self, line};

/// A database that is down does not keep the others from being migrated.
pub(super) async fn migrate_all(all: &[Settings], patience: Duration) -> Result<()> {
    let mut result = Ok(());
    for settings in all {
        let migrated = migrate(settings, patience).await;
        let migrated = migrated.with_context(|| format!("cannot migrate {}", settings.name()));
        if let (Err(_), Err(error)) = (&result, &migrated) {
            tracing::error!(error = format!("{error:#}"), "another migration failed too");
        }
        result = result.and(migrated);
    }
    result
}

async fn migrate(settings: &Settings, patience: Duration) -> Result<()> {
    let database = Database::open(settings, true).await?;
    database.ready(patience).await?;
    let migrate = async |name: &str, database: Database| {
        database.table.migrate().await?;
        tracing::info!(outbox = name, "the schema is up to date");
        Ok(())
    };
    let migrated = match settings.pattern() {
        Some(pattern) => {
            super::fleet::each(&database, pattern, Matching::ToMigrate, migrate).await?.verdict()
        }
        None => migrate(settings.name(), database.clone()).await,
    };
    database.close().await;
    migrated
}

pub(super) async fn print_migration(settings: &Settings, from: usize, format: MigrationFormat) -> Result<()> {
    let table = Database::open(settings, false).await?.table;
    match format {
        MigrationFormat::Sql => line(table.migration_sql(from)?),
        MigrationFormat::Json => output::json(&json!(table.migration_statements(from)?)),
        MigrationFormat::Liquibase => {
            // One change set, because MySQL's statements share a session variable.
            let change =
                |sql| json!({ "sql": { "sql": sql, "splitStatements": false, "stripComments": false } });
            let changes: Vec<_> = table.migration_statements(from)?.into_iter().map(change).collect();
            let set = json!({ "id": format!("{}-from-{from}", table.name()), "author": "txoutbox", "changes": changes });
            output::json(&json!({ "databaseChangeLog": [{ "changeSet": set }] }))
        }
    }
}

pub(super) async fn create_slot(database: &Database, settings: &Settings) -> Result<()> {
    let postgres = database.postgres("create-slot")?;
    let source =
        settings.capture.source_table.as_deref().map(|table| settings.adoption(table)).transpose()?;
    // With a slot, what becomes of the table's rows is decided already.
    if let Some(source) = &source
        && !database.table.admin(None).status().await.is_ok_and(|status| status.slot.is_some())
    {
        line(printable(&database.table.plan_adoption(source).await?.to_string()))?;
    }
    database.table.migrate().await?;
    txoutbox::postgres::create_slot(&postgres.outbox, &postgres.pool, source.as_ref()).await?;
    line("the slot keeps the log from now on; read it with `outbox relay --source cdc`")
}

pub(super) async fn adopt(database: &Database, settings: &Settings, args: AdoptArgs) -> Result<()> {
    let adoption = settings.adoption(&args.old_table)?;
    let table = &database.table;
    if args.print {
        return line(table.adoption_sql(&adoption).await?);
    }
    let outcome = if args.undo {
        table.undo_adoption(&adoption).await?;
        "no longer feeds the outbox".to_owned()
    } else {
        line(printable(&table.plan_adoption(&adoption).await?.to_string()))?;
        table.migrate().await?;
        format!("now feeds the outbox: {}", table.adopt(&adoption).await?)
    };
    line(printable(&format!("{} {outcome}", args.old_table)))
}
