//! Consumers' names: looking them up, renaming a consumer, and removing one.

use std::collections::{BTreeSet, HashMap};

use txoutbox_core::admin::{Action, Actor, Filter};
use txoutbox_core::{Admin, Error, ErrorKind, Result, limits};

use crate::database::Database;
use crate::dialect::Dialect;
use crate::holes;
use crate::owner::{ConsumerName, Owner};
use crate::record::Record;
use crate::store::SqlStore;

/// The tables with a consumer's rows. Its markers go last, so that a removal which is cut short lets no event run twice.
const TABLES: [&str; 12] = [
    "_received",
    "_streams",
    "_gaps",
    "_claims",
    "_skips",
    "_consumer_pauses",
    "_consumer_relays",
    "_reports",
    "_inbox_versions",
    "_inbox",
    "_discards",
    "_expiries",
];
const ROWS_PER_DELETE: usize = 10_000;

/// For every name that a consumer has had, the name of its rows, and when it was given.
pub(crate) struct Names(HashMap<String, (String, i64)>);

impl Names {
    pub(crate) async fn read<D: 'static>(database: &Database<D>) -> Result<Self> {
        let decode = |record: &mut Record| {
            let name: String = record.get("consumer")?;
            let stored_as = record.get::<Option<String>>("stored_as")?.unwrap_or_else(|| name.clone());
            Ok((name, (stored_as, record.get::<Option<i64>>("named_at")?.unwrap_or(0))))
        };
        Ok(Self(database.select("consumers", &[], decode).await?.into_iter().collect()))
    }

    fn stored_as(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|(stored_as, _)| &**stored_as)
    }

    /// The latest name of the consumer that has or had this one.
    pub(crate) fn current(&self, name: &str) -> Option<&str> {
        let wanted = self.stored_as(name)?;
        let names = self.0.iter().filter(|(_, (stored_as, _))| stored_as == wanted);
        names.max_by_key(|(name, (_, named_at))| (named_at, *name)).map(|(name, _)| &**name)
    }

    pub(crate) fn all_current(&self) -> Vec<String> {
        let current = self.0.keys().filter_map(|name| self.current(name));
        BTreeSet::from_iter(current).into_iter().map(str::to_owned).collect()
    }

    /// It is later than every other, whatever the clock does.
    fn next_time(&self, now: i64) -> i64 {
        self.0.values().map(|(_, named_at)| named_at.saturating_add(1)).fold(now, i64::max)
    }
}

fn is_taken(new: &str, old: &str, kind: ErrorKind) -> Error {
    let message = format!(
        "{new:?} and {old:?} are two consumers, each with markers of its own; to have {new:?} take over from {old:?}, stop it \
         and run `outbox consumer remove` on it first"
    );
    Error::new(kind, message)
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// Finds out which name a consumer's rows have. It comes before any other statement about them.
pub(crate) async fn resolve<D: Dialect>(database: &Database<D>) -> Result<()> {
    let Owner::Consumer(ConsumerName { given, former, stored }) = &database.owner else { return Ok(()) };
    let mut names = Names::read(database).await?;
    if let Some(former) = former.as_deref() {
        if names.stored_as(given).is_none() {
            check_is_no_typo(database, &names, former).await?;
            // In a new database the former name is unknown, but a process of that name may be starting now.
            let stored_as = names.stored_as(former).unwrap_or(former);
            let named_at = names.next_time(database.now().await?);
            database.execute("add_name", &holes![called = stored_as, stored_as, named_at = 0i64]).await?;
            database.execute("add_name", &holes![called = &**given, stored_as, named_at]).await?;
            names = Names::read(database).await?;
        }
        if names.stored_as(former).is_some_and(|old| Some(old) != names.stored_as(given)) {
            return Err(is_taken(given, former, ErrorKind::Config));
        }
    }
    stored.get_or_init(|| names.stored_as(given).unwrap_or(given).to_owned());
    Ok(())
}

/// A wrong former name would apply the history again.
async fn check_is_no_typo<D: Dialect>(database: &Database<D>, names: &Names, former: &str) -> Result<()> {
    let is_known = names.stored_as(former).is_some()
        || database.for_owner(Owner::Consumer(former.into())).history().await?.has_had_events;
    if is_known || !database.exists("next_inbox", &holes![after = ""]).await? {
        return Ok(());
    }
    let message = format!(
        "no consumer named {former:?} has run here, and others have: {:?}; correct the name in `formerly`, or delete that call",
        names.all_current()
    );
    Err(Error::new(ErrorKind::Config, message))
}

/// The consumer's current name. It fails for one that has never run.
fn require_known<'a>(names: &'a Names, name: &str) -> Result<&'a str> {
    let unknown =
        || format!("no consumer named {name:?} has run here; the consumers are {:?}", names.all_current());
    names.current(name).ok_or_else(|| invalid(unknown()))
}

pub(crate) async fn rename<D: Dialect>(store: &SqlStore<D>, by: &Actor, old: &str, new: &str) -> Result<()> {
    limits::check_name("consumer name", new).map_err(invalid)?;
    let database = store.checked().await?;
    let names = Names::read(database).await?;
    require_known(&names, old)?;
    let stored_as = names.stored_as(old);
    let holes = holes![called = new, stored_as, named_at = names.next_time(database.now().await?)];
    let mut trail = database.begin_trail(by, Action::Rename, format!("consumer {old} to {new}")).await?;
    match names.stored_as(new) {
        None => database.change_on_record("add_name", &holes, &mut trail).await?,
        same if same == stored_as => database.change_on_record("prefer_name", &holes, &mut trail).await?,
        Some(_) => return Err(is_taken(new, old, ErrorKind::InvalidInput)),
    };
    // A process of the new name may have started meanwhile.
    if Names::read(database).await?.stored_as(new) == stored_as {
        Ok(())
    } else {
        Err(is_taken(new, old, ErrorKind::InvalidInput))
    }
}

pub(crate) async fn remove<D: Dialect>(
    store: &SqlStore<D>,
    by: &Actor,
    name: &str,
    force: bool,
) -> Result<()> {
    let database = store.checked().await?;
    let names = Names::read(database).await?;
    let current = require_known(&names, name)?;
    if current != name {
        return Err(invalid(format!(
            "{name:?} is an earlier name of {current:?}, which has all that it had; nothing is left to remove"
        )));
    } else if !store.status().await?.relays.is_empty() {
        return Err(invalid(format!("{name:?} is running; stop it first")));
    } else if !force && !store.list(&Filter::default(), None, 1).await?.is_empty() {
        return Err(invalid(format!(
            "{name:?} has events that it has not handled, which `outbox list` shows; to delete them too, add --force"
        )));
    }
    let mut trail = database.begin_trail(by, Action::Remove, format!("consumer {name}")).await?;
    for suffix in TABLES {
        let holes = holes![relation = database.name(suffix), limit = ROWS_PER_DELETE];
        while database.change_on_record("forget", &holes, &mut trail).await? > 0 {}
    }
    database.change_on_record("forget_names", &[], &mut trail).await.map(drop)
}
