//! The many outboxes of one database.

mod rounds;
pub(crate) mod watcher;

use std::fmt;
use std::sync::Arc;

use txoutbox_core::{Error, Result};

use self::rounds::Rounds;
use self::watcher::Watcher;
use crate::database::Database;
use crate::dialect::Dialect;
use crate::drivers::Pool;
use crate::holes;
use crate::outbox::Outbox;
use crate::record::Record;
use crate::store::SqlStore;
use crate::table::Table;

/// The outboxes that one pool reaches, such as one for each tenant. Cheap to clone.
///
/// It finds them by a pattern, and makes stores whose relays sleep in a [`RelaySet`](txoutbox_core::RelaySet). Twice
/// a second, a few statements ask of all that sleep whether they have work.
///
/// ```
/// # mod txoutbox { pub use txoutbox_core::*; pub use txoutbox_sqlite as sqlite; }
/// use txoutbox::sqlite::{Fleet, SqliteOutbox};
/// use txoutbox::{Relay, RelaySet, memory::MemoryPublisher};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// # let folder = tempfile::tempdir()?;
/// # let pool = txoutbox::sqlite::sqlx::SqlitePool::connect_with(txoutbox::sqlite::connect_options(folder.path().join("db"))).await?;
/// # for table in ["acme_outbox", "globex_outbox"] { SqliteOutbox::new(table)?.migrate(&pool).await?; }
/// let (fleet, set, broker) = (Fleet::new(pool), RelaySet::new("tenants"), MemoryPublisher::new());
/// for table in fleet.find("*_outbox").await? {
///     set.insert(Relay::new(fleet.store(&SqliteOutbox::new(&table)?), broker.clone()).name(table))?;
/// }
/// assert_eq!(Vec::from_iter(set.health().into_keys()), ["acme_outbox", "globex_outbox"]);
/// assert!(set.run_until_empty(std::future::pending()).await?);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Fleet<D> {
    database: Database<D>,
    rounds: Arc<Rounds<D>>,
}

impl<D: Dialect> Fleet<D> {
    /// The outboxes that `pool` reaches. About 16 connections serve any number of them.
    pub fn new(pool: impl Pool<D>) -> Self {
        let database = Outbox::default().database(pool);
        Self { rounds: Arc::new(Rounds::new(database.clone())), database }
    }

    /// Like [`Outbox::store`], with a [`Lookout`](txoutbox_core::store::Lookout).
    pub fn store(&self, outbox: &Outbox<D>) -> SqlStore<D> {
        let database = Database {
            table: outbox.table().clone(),
            trusts_id_order: outbox.trusts_id_order,
            ..self.database.clone()
        };
        SqlStore::new(database.clone()).watched_by(Watcher::new(database, Arc::clone(&self.rounds)))
    }

    /// The sorted names of the outboxes that match, for [`Outbox::new`]. In `tenant_*.outbox` or `outbox_*`, each `*`
    /// stands for any text without a dot, and letter case counts. On MySQL a schema is a database.
    pub async fn find(&self, pattern: &str) -> Result<Vec<String>> {
        let (schema, name) = parts(pattern)?;
        self.database.misconnection().await?;
        let holes = holes![like_schema = schema.map(like), like_record = like(&format!("{name}_schema"))];
        let decode = |record: &mut Record| {
            let (found_in, record): (String, String) = (record.get("in_schema")?, record.get("record")?);
            let name = record.strip_suffix("_schema").unwrap_or(&record);
            Ok(if schema.is_some() { format!("{found_in}.{name}") } else { name.to_owned() })
        };
        self.database.select("find_outboxes", &holes, decode).await.map(sorted)
    }

    /// The names to [migrate](Outbox::migrate). If only the pattern's schema has a `*`, that is one for every schema
    /// that matches, whether or not it has an outbox yet. Otherwise it is what [`find`](Self::find) gives.
    pub async fn find_to_migrate(&self, pattern: &str) -> Result<Vec<String>> {
        match parts(pattern)? {
            (Some(schema), name) if !name.contains('*') => {
                let schemas: Vec<String> =
                    self.database.column("find_schemas", &holes![like_schema = like(schema)]).await?;
                Ok(sorted(schemas.iter().map(|schema| format!("{schema}.{name}")).collect()))
            }
            _ => self.find(pattern).await,
        }
    }
}

fn parts(pattern: &str) -> Result<(Option<&str>, &str)> {
    let wrong = |cause: Error| {
        Error::new(cause.kind(), format!("the pattern {pattern:?} cannot match")).with_source(cause)
    };
    pattern.replace('*', "x").parse::<Table>().map_err(wrong)?;
    Ok(pattern.split_once('.').map_or((None, pattern), |(schema, name)| (Some(schema), name)))
}

/// Writes a pattern for `LIKE … ESCAPE '!'`. A name has neither `!` nor `%`.
fn like(pattern: &str) -> String {
    pattern.replace('_', "!_").replace('*', "%")
}

fn sorted(mut names: Vec<String>) -> Vec<String> {
    names.sort_unstable();
    names
}

impl<D> fmt::Debug for Fleet<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fleet").finish_non_exhaustive()
    }
}
