//! From a command line to the function that carries it out.

use anyhow::Result;
use clap::CommandFactory;
use txoutbox::admin::Repair;

use super::loader::Loader;
use super::{amend, audit, doctor, fleet, inspect, positions, reconcile, repair, setup};
use crate::args::{Cli, Command, ConsumerCommand, ReplayArgs};
use crate::config::Settings;
use crate::database::Database;
use crate::error::usage;
use crate::id_file::IdFile;
use crate::{daemon, output};

pub(crate) async fn run(cli: Cli) -> Result<()> {
    if let Command::Completions { shell } = cli.command {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Cli::command(), "outbox", &mut script);
        return output::line(String::from_utf8(script)?);
    }
    let loader = Loader::new(&cli)?;
    if let Command::Relay(_) | Command::Consume(_) | Command::Run(_) = cli.command {
        return daemon::run(|| loader.load(), cli.config.is_some()).await;
    }
    let outboxes = loader.load()?;
    match (cli.command, &outboxes[..]) {
        (Command::Dashboard { .. }, _) => daemon::serve_dashboard(outboxes).await,
        (Command::Migrate { print: true, .. }, [settings]) if settings.pattern().is_some() => {
            Err(usage("--print takes no pattern; name one outbox with --table"))
        }
        (Command::Migrate { print: true, from, format }, [settings]) => {
            setup::print_migration(settings, from.unwrap_or(0), format.unwrap_or_default()).await
        }
        (Command::Migrate { print: false, .. }, _) => setup::migrate_all(&outboxes, cli.wait).await,
        (Command::Reconcile(args), [writer]) => {
            let consumer = loader.consumer_of(writer, &args)?;
            reconcile::run(writer, &consumer, &args, cli.wait).await
        }
        (command, [settings]) => {
            let database = Database::reach(settings, cli.wait).await?;
            let result = match settings.pattern() {
                Some(pattern) => fleet::operate(command, pattern, settings, &database).await,
                None => operate(command, settings, &database).await,
            };
            database.close().await;
            result
        }
        _ => Err(usage("the config file has several outboxes; choose one with --outbox NAME")),
    }
}

/// Whoever forgets `--consumer` would take an empty outbox for an all-clear. A role may not see the consumers.
async fn mention_consumers(command: &Command, database: &Database) {
    use Command::{Amend, Audit, Discard, Doctor, List, Pause, Resume, Retry, Show};
    if let List { .. }
    | Show { .. }
    | Amend { .. }
    | Retry(_)
    | Discard(_)
    | Pause { .. }
    | Resume { .. }
    | Audit { .. }
    | Doctor { .. } = command
        && let Ok(consumers @ [_, ..]) = database.table.consumers().await.as_deref()
    {
        tracing::info!(?consumers, "this is about the outbox; for a consumer's events, add --consumer NAME");
    }
}

async fn operate(command: Command, settings: &Settings, database: &Database) -> Result<()> {
    let admin = &*database.table.admin(settings.consumer());
    // A topic can be paused before its consumer first runs.
    let needs_a_known_consumer = !matches!(
        command,
        Command::Pause { .. }
            | Command::Resume { .. }
            | Command::Audit { .. }
            | Command::Doctor(_)
            | Command::Consumer(_)
    );
    match settings.consumer() {
        Some(name) if matches!(command, Command::Show { .. }) => database.check_has_inbox(name).await?,
        Some(name) if needs_a_known_consumer => {
            if database.table.current_name(name).await?.is_none() {
                admin.status().await?;
                let known = database.table.consumers().await?;
                anyhow::bail!("no consumer named {name:?} has run here; the consumers are {known:?}");
            }
        }
        Some(_) => {}
        None => mention_consumers(&command, database).await,
    }
    match command {
        Command::Status(args) => inspect::status(database, settings, &args).await,
        Command::List { selection, limit, json } => {
            inspect::list(admin, &selection.into_filter(admin, settings).await?, limit, json).await
        }
        Command::Show { event_id: typed, by, json } => {
            inspect::show(database, settings, &by.actor()?, &typed, json).await
        }
        Command::Retry(args) => repair::run(admin, settings, Repair::Retry, "retried", args).await,
        Command::Discard(args) => repair::run(admin, settings, Repair::Discard, "discarded", args).await,
        Command::Replay(ReplayArgs { repair: args, ids: None }) => {
            repair::run(admin, settings, Repair::Replay, "replayed", args).await
        }
        Command::Replay(ReplayArgs { repair: args, ids: Some(path) }) => {
            repair::replay_file(admin, &IdFile(path), &args).await
        }
        Command::Amend { event_id, payload_file, by } => {
            amend::run(admin, settings, &by.actor()?, &event_id, &payload_file).await
        }
        Command::Consumer(ConsumerCommand::Rename { old, new, by }) => {
            database.table.rename_consumer(&by.actor()?, old.trim(), new.trim()).await?;
            output::line(format!("{old:?} is now {new:?}; processes of either name share its work"))
        }
        Command::Consumer(ConsumerCommand::Remove { name, force, by }) => {
            database.table.remove_consumer(&by.actor()?, name.trim(), force).await?;
            output::line(format!("{name:?} is removed; its group or queue in the broker is not"))
        }
        Command::ExportIds(wanted) => reconcile::export_ids(&*database.table.written(), &wanted).await,
        Command::Pause { topic, by } => repair::set_paused(admin, &by.actor()?, &topic, true).await,
        Command::Resume { topic, by } => repair::set_paused(admin, &by.actor()?, &topic, false).await,
        Command::Rewind(args) => positions::rewind(admin, args).await,
        Command::CloseGap { gap_id, by, .. } => {
            positions::close_gaps(admin, &by.actor()?, gap_id.as_deref()).await
        }
        Command::Audit { limit, json } => audit::list(admin, limit, json).await,
        Command::Cleanup { json, .. } => repair::cleanup(admin, settings, json).await,
        Command::Adopt(args) => setup::adopt(database, settings, args).await,
        Command::CreateSlot { .. } => setup::create_slot(database, settings).await,
        Command::Doctor(args) => doctor::doctor(database, settings, args.json).await,
        Command::Notify { on } => {
            let table = database.postgres("notify")?;
            Ok(txoutbox::postgres::set_notify(&table.outbox, &table.pool, on).await?)
        }
        Command::RemoveSlot { force } => {
            let table = database.postgres("remove-slot")?;
            let removed = txoutbox::postgres::remove_slot(&table.outbox, &table.pool, force).await?;
            output::line(if removed { "the slot is removed" } else { "there was no slot" })
        }
        Command::Migrate { .. }
        | Command::Relay(_)
        | Command::Consume(_)
        | Command::Run(_)
        | Command::Reconcile(_)
        | Command::Dashboard { .. }
        | Command::Completions { .. } => {
            unreachable!("`run` handles these")
        }
    }
}
