mod audit;
mod consume;
mod doctor;
mod fleet;
mod inspect;
mod repair;
mod setup;

use anyhow::{Context, Result};
use clap::CommandFactory;
use txoutbox::admin::Repair;

use crate::args::{Cli, Command, event_id};
use crate::config::{Entries, Settings};
use crate::database::Database;
use crate::{daemon, output, usage};

pub(crate) async fn run(cli: Cli) -> Result<()> {
    let flags = match &cli.command {
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "outbox", &mut script);
            return output::line(String::from_utf8(script)?);
        }
        Command::Relay(settings) | Command::Run(settings) => (**settings).clone(),
        Command::Consume(args) => consume::flags(args)?,
        Command::Doctor { publish, trust_id_order, .. } => {
            Settings { publish: publish.clone(), trust_id_order: *trust_id_order, ..Settings::default() }
        }
        &Command::Cleanup { retention, inbox_retention, version_retention, .. } => {
            Settings { retention, inbox_retention, version_retention, ..Settings::default() }
        }
        Command::Dashboard { listen, dashboard_token, mask } => Settings {
            mask: mask.clone(),
            listen: listen.clone(),
            dashboard_token: dashboard_token.clone(),
            ..Settings::default()
        },
        Command::Adopt(args) => args.shape.settings(),
        Command::CreateSlot { source_table, shape } => {
            Settings { source_table: source_table.clone(), ..shape.settings() }
        }
        _ => Settings::default(),
    };
    use Command::{Adopt, CreateSlot, Notify, Relay, RemoveSlot};
    let is_the_outboxs =
        matches!(cli.command, Relay(_) | Adopt(_) | Notify { .. } | CreateSlot { .. } | RemoveSlot { .. });
    if is_the_outboxs && cli.consumer.is_some() {
        return Err(usage("this command works on the outbox, and takes no --consumer"));
    }
    let entries = match cli.command {
        Command::Run(_) if cli.consumer.is_some() => {
            return Err(usage("to run one consumer, use `outbox consume`"));
        }
        Command::Run(_) => Entries::All,
        Command::Migrate { print: false, .. } | Command::Dashboard { .. } if cli.consumer.is_none() => {
            Entries::All
        }
        Command::Consume(_) => Entries::Consumers,
        _ if is_the_outboxs => Entries::Outboxes,
        _ => Entries::Named,
    };
    let consumer = cli.consumer.map(|name| name.trim().to_owned());
    let flags = Settings { database: cli.database, table: cli.table, consumer, ..flags };
    // In the config file, these may be meant for `adopt`.
    let shapes_a_table = flags.skip_existing == Some(true) || flags.map.is_some();
    let uses_brokers =
        matches!(cli.command, Relay(_) | Command::Consume(_) | Command::Run(_) | Command::Doctor { .. });
    let load = || {
        let mut all =
            flags.clone().resolve(cli.config.as_deref(), cli.outbox.as_deref(), entries, uses_brokers)?;
        // One file can serve a relay and a consumer.
        all.iter_mut().filter(|_| is_the_outboxs).for_each(|settings| settings.consumer = None);
        match cli.command {
            Relay(_) | Command::Run(_)
                if shapes_a_table && all.iter().any(|one| one.source_table.is_none()) =>
            {
                Err(usage("--skip-existing and --map need --source-table"))
            }
            Command::Consume(_) if all.iter().any(|one| one.consumer.is_none()) => {
                Err(usage("no consumer is named; give --consumer NAME"))
            }
            _ => Ok(all),
        }
    };
    if let Relay(_) | Command::Consume(_) | Command::Run(_) = cli.command {
        return daemon::run(load, cli.config.is_some()).await;
    }
    let outboxes = load()?;
    match (cli.command, &outboxes[..]) {
        (Command::Dashboard { .. }, _) => daemon::dashboard::serve(outboxes).await,
        (Command::Migrate { print: true, .. }, [settings]) if settings.pattern().is_some() => {
            Err(usage("--print takes no pattern; name one outbox with --table"))
        }
        (Command::Migrate { print: true, from, format }, [settings]) => {
            setup::print_migration(settings, from.unwrap_or(0), format.unwrap_or_default()).await
        }
        (Command::Migrate { print: false, .. }, _) => {
            let mut result = Ok(());
            for settings in &outboxes {
                // One that is down does not keep the others from being migrated.
                let migrated = setup::migrate(settings, cli.wait).await;
                let migrated = migrated.with_context(|| format!("cannot migrate {}", settings.name()));
                if let (Err(_), Err(error)) = (&result, &migrated) {
                    tracing::error!(error = format!("{error:#}"), "another migration failed too");
                }
                result = result.and(migrated);
            }
            result
        }
        (command, [settings]) => {
            let database = Database::open(settings, false).await?;
            database.check_file_exists()?;
            database.ready(cli.wait).await?;
            let result = match settings.pattern() {
                Some(pattern) => fleet::operate(command, pattern, settings, &database).await,
                None => operate(command, settings, &database).await,
            };
            database.pools.close().await;
            result
        }
        _ => Err(usage("the config file has several outboxes; choose one with --outbox NAME")),
    }
}

/// Whoever forgets `--consumer` would take an empty outbox for an all-clear. A role may not see the consumers.
async fn mention_consumers(command: &Command, database: &Database) {
    use Command::{Audit, Discard, Doctor, List, Pause, Resume, Retry, Show};
    if let List { .. }
    | Show { .. }
    | Retry(_)
    | Discard(_)
    | Pause { .. }
    | Resume { .. }
    | Audit { .. }
    | Doctor { .. } = command
        && let Ok(consumers @ [_, ..]) = database.consumers().await.as_deref()
    {
        tracing::info!(?consumers, "this is about the outbox; for a consumer's events, add --consumer NAME");
    }
}

async fn operate(command: Command, settings: &Settings, database: &Database) -> Result<()> {
    let admin = &*database.admin_of(settings.consumer.as_deref());
    // A topic can be paused before its consumer first runs.
    if let Some(name) = settings.consumer.as_ref().filter(|_| {
        !matches!(
            command,
            Command::Pause { .. } | Command::Resume { .. } | Command::Audit { .. } | Command::Doctor { .. }
        )
    }) {
        let known = database.consumers().await?;
        if !known.contains(name) {
            admin.status().await?;
            anyhow::bail!("no consumer named {name:?} has run here; the consumers are {known:?}");
        }
    }
    if settings.consumer.is_none() {
        mention_consumers(&command, database).await;
    }
    match command {
        Command::Status(args) => inspect::status(database, settings, &args).await,
        Command::List { selection, limit, json } => {
            inspect::list(admin, &selection.into_filter(admin, settings).await?, limit, json).await
        }
        Command::Show { event_id: typed, by, json } => {
            inspect::show(admin, &by.actor()?, &event_id(&typed, admin, settings).await?, json).await
        }
        Command::Retry(args) => repair::run(admin, settings, Repair::Retry, "retried", args).await,
        Command::Discard(args) => repair::run(admin, settings, Repair::Discard, "discarded", args).await,
        Command::Replay(args) => repair::run(admin, settings, Repair::Replay, "replayed", args).await,
        Command::Pause { topic, by } => repair::set_paused(admin, &by.actor()?, &topic, true).await,
        Command::Resume { topic, by } => repair::set_paused(admin, &by.actor()?, &topic, false).await,
        Command::Audit { limit, json } => audit::list(admin, limit, json).await,
        Command::Cleanup { json, .. } => repair::cleanup(admin, settings, json).await,
        Command::Adopt(args) => setup::adopt(database, settings, args).await,
        Command::CreateSlot { .. } => setup::create_slot(database, settings).await,
        Command::Doctor { json, .. } => doctor::doctor(database, settings, json).await,
        Command::Notify { on } => {
            let (outbox, pool) = database.postgres("notify")?;
            Ok(txoutbox::postgres::set_notify(outbox, pool, on).await?)
        }
        Command::RemoveSlot { force } => {
            let (outbox, pool) = database.postgres("remove-slot")?;
            let removed = txoutbox::postgres::remove_slot(outbox, pool, force).await?;
            output::line(if removed { "the slot is removed" } else { "there was no slot" })
        }
        Command::Migrate { .. }
        | Command::Relay(_)
        | Command::Consume(_)
        | Command::Run(_)
        | Command::Dashboard { .. }
        | Command::Completions { .. } => {
            unreachable!("`run` handles these")
        }
    }
}
