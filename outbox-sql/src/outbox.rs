use std::marker::PhantomData;
use std::sync::Arc;

use txoutbox_core::admin::Actor;
use txoutbox_core::store::NewRow;
use txoutbox_core::{Consumer, Enqueue, ErrorKind, Intake, Message, Result, Uuid};

use crate::database::Database;
use crate::dialect::{Dialect, HasLog};
use crate::drivers::{Begin, Pool, Transaction};
use crate::finding::Finding;
use crate::inbox::SqlInbox;
use crate::names::{self, Names};
use crate::owner::Owner;
use crate::received::SqlReceived;
use crate::store::SqlStore;
use crate::table::Table;
use crate::{doctor, enqueue, schema};

/// An outbox table. It holds no connection: each method borrows the service's own transaction or
/// pool. The default table is `outbox`.
///
/// Each database has an alias, and the same methods: `PgOutbox`, `MySqlOutbox` and `SqliteOutbox`.
///
/// ```
/// # mod txoutbox { pub use txoutbox_core::*; pub use txoutbox_sqlite as sqlite; }
/// use txoutbox::sqlite::{SqliteOutbox, sqlx};
/// use txoutbox::{Admin, Message};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), txoutbox::BoxError> {
/// # let folder = tempfile::tempdir()?;
/// # let pool = txoutbox::sqlite::sqlx::SqlitePool::connect_with(txoutbox::sqlite::connect_options(folder.path().join("db"))).await?;
/// # sqlx::query("CREATE TABLE orders (id, paid)").execute(&pool).await?;
/// let outbox = SqliteOutbox::default();
/// outbox.migrate(&pool).await?;
///
/// let mut tx = pool.begin_with("BEGIN IMMEDIATE").await?;
/// sqlx::query("UPDATE orders SET paid = true WHERE id = 42").execute(&mut *tx).await?;
/// outbox.enqueue(&mut tx, Message::new("orders", "paid").key("order-42")).await?;
/// tx.commit().await?;
///
/// assert_eq!(outbox.store(pool).status().await?.backlog.pending, 1);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Outbox<D> {
    table: Table,
    lock_keys: bool,
    pub(crate) trusts_id_order: bool,
    dialect: PhantomData<D>,
}

impl<D: Dialect> Outbox<D> {
    /// The outbox in `table`, which is `name` or `schema.name`. Only the schema may have capitals or a `-`.
    pub fn new(table: &str) -> Result<Self> {
        Ok(Self { table: table.parse()?, ..Self::default() })
    }

    /// Makes enqueue lock each key until the transaction ends, so that overlapping transactions are
    /// ordered too. Writers of one key then take turns, and can deadlock as on any two rows.
    #[must_use]
    pub fn with_key_lock(self) -> Self {
        Self { lock_keys: true, ..self }
    }

    /// Says that a later row always gets a higher id, whatever the server's settings suggest.
    ///
    /// Key order rests on that, so without this a relay or a consumer refuses a sequence with a cache, and engines such
    /// as Galera and TiDB. Use it once you have made the engine safe in a way that cannot be seen from a connection.
    #[must_use]
    pub fn trust_id_order(self) -> Self {
        Self { trusts_id_order: true, ..self }
    }

    /// The table's name.
    pub fn table(&self) -> &Table {
        &self.table
    }

    /// Creates or upgrades the outbox and inbox tables. Many processes may call it at once, and when
    /// there is nothing to do it only reads.
    ///
    /// # Errors
    /// Of kind [`Schema`](txoutbox_core::ErrorKind::Schema) if a table of that name is not ours, or is
    /// too new for this release.
    pub async fn migrate(&self, pool: &(impl Pool<D> + Clone)) -> Result<()> {
        schema::migrate(&self.database(pool.clone())).await
    }

    /// The SQL that takes the schema from version `from` to the latest. Version 0 is no schema.
    pub fn migration_sql(&self, from: usize) -> Result<String> {
        schema::sql::<D>(&self.table, from)
    }

    /// The same SQL as single statements, for a migration tool that takes no script. Run them in order, on one
    /// connection.
    pub fn migration_statements(&self, from: usize) -> Result<Vec<String>> {
        Ok(schema::statements(&self.migration_sql(from)?))
    }

    /// Inserts a message in the caller's transaction, and returns its event id.
    ///
    /// After an error of kind [`InvalidInput`](txoutbox_core::ErrorKind::InvalidInput) or
    /// [`Duplicate`](txoutbox_core::ErrorKind::Duplicate), nothing is inserted and the transaction
    /// is still usable. After any other, or a cancellation, roll it back.
    pub async fn enqueue(&self, transaction: &mut impl Transaction<D>, message: Message) -> Result<Uuid> {
        Ok(self.enqueue_all(transaction, [message]).await?[0])
    }

    /// Like [`enqueue`](Self::enqueue), for all of the messages or none, in this order. Each 2,000
    /// messages or 4 MiB take one statement.
    pub fn enqueue_all<T: Transaction<D>>(
        &self,
        transaction: &mut T,
        messages: impl IntoIterator<Item = Message>,
    ) -> impl Future<Output = Result<Vec<Uuid>>> + Send {
        let rows: Result<Vec<_>> = messages.into_iter().map(Message::into_row).collect();
        async move {
            let mut rows = rows?;
            if self.lock_keys {
                enqueue::lock_keys(&self.table, transaction, &rows).await?;
            }
            while let Err(error) = enqueue::insert(&self.table, transaction, &rows).await {
                if error.kind() != ErrorKind::Duplicate || !NewRow::renew_derived_ids(&mut rows) {
                    return Err(error);
                }
            }
            Ok(rows.iter().map(|row| row.event_id).collect())
        }
    }

    /// Like [`enqueue`](Self::enqueue), but into PostgreSQL's log, where a CDC relay reads it. No row is written
    /// unless the message has to wait. So it cannot be cancelled or replayed, its id is not checked for a repeat, and
    /// it is lost with the replication slot. It fails if there is no slot.
    pub async fn emit(&self, transaction: &mut impl Transaction<D>, message: Message) -> Result<Uuid>
    where
        D: HasLog,
    {
        let rows = [message.into_row()?];
        if self.lock_keys {
            enqueue::lock_keys(&self.table, transaction, &rows).await?;
        }
        enqueue::emit(&self.table, transaction, &rows).await.map(|()| rows[0].event_id)
    }

    /// The store for a [`Relay`](txoutbox_core::Relay), which also answers the operator's queries.
    pub fn store(&self, pool: impl Pool<D>) -> SqlStore<D> {
        SqlStore::new(self.database(pool))
    }

    /// The inbox, for a consumer whose database this is.
    pub fn inbox<P: Begin<D>>(&self, pool: P) -> SqlInbox<D, P> {
        SqlInbox::new(self.table.clone(), pool)
    }

    /// A consumer whose handlers get this pool's transactions. The pool needs no rights on the outbox table.
    pub fn consumer<P>(&self, pool: P, name: &str) -> Consumer<SqlInbox<D, P>>
    where
        P: Pool<D> + Begin<D, Transaction: 'static> + Clone,
    {
        Consumer::new(self.received(pool.clone(), name), self.inbox(pool))
    }

    /// The events that a consumer has received and not yet handled, which the operator's queries can reach.
    pub fn received<P: Pool<D> + Begin<D> + Clone>(&self, pool: P, consumer: &str) -> SqlReceived<D, P> {
        SqlReceived::new(self.database(pool.clone()).for_owner(Owner::Consumer(consumer.into())), pool)
    }

    /// A publisher that delivers to these consumers in this database, with no broker.
    pub fn intake(
        &self,
        pool: impl Pool<D> + Begin<D> + Clone,
        consumers: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Intake {
        Intake::new(consumers.into_iter().map(|consumer| self.received(pool.clone(), consumer.as_ref())))
    }

    /// The names of the consumers that have run on this database, or been delivered to.
    pub async fn consumers(&self, pool: &(impl Pool<D> + Clone)) -> Result<Vec<String>> {
        Ok(Names::read(&self.database(pool.clone())).await?.all_current())
    }

    /// What the consumer that has or had this name is called now, or `None` if there is none.
    pub async fn current_name(
        &self,
        pool: &(impl Pool<D> + Clone),
        consumer: &str,
    ) -> Result<Option<String>> {
        Ok(Names::read(&self.database(pool.clone())).await?.current(consumer).map(str::to_owned))
    }

    /// Gives a consumer a new name, under which it has all of its markers, positions and waiting events. Processes of the
    /// old name go on sharing them. It fails if the new name is another consumer's.
    pub async fn rename_consumer(
        &self,
        pool: &(impl Pool<D> + Clone),
        by: &Actor,
        old: &str,
        new: &str,
    ) -> Result<()> {
        names::rename(&self.store_of(pool.clone(), old), by, old, new).await
    }

    /// Deletes all that a consumer has stored, except its audit trail. It fails while the consumer runs, and without `force`
    /// if it has events that it has not handled.
    pub async fn remove_consumer(
        &self,
        pool: &(impl Pool<D> + Clone),
        by: &Actor,
        name: &str,
        force: bool,
    ) -> Result<()> {
        names::remove(&self.store_of(pool.clone(), name), by, name, force).await
    }

    fn store_of(&self, pool: impl Pool<D>, consumer: &str) -> SqlStore<D> {
        SqlStore::new(self.database(pool).for_owner(Owner::Consumer(consumer.into())))
    }

    /// Checks the schema, the indexes, the grants and the database's health.
    pub async fn doctor(&self, pool: &(impl Pool<D> + Clone)) -> Result<Vec<Finding>> {
        doctor::diagnose(self.database(pool.clone())).await
    }

    /// The table and a pool together, for an adapter's own statements.
    pub fn database(&self, pool: impl Pool<D>) -> Database<D> {
        Database {
            pool: Arc::new(pool),
            table: self.table.clone(),
            owner: Owner::Outbox,
            outbox_statements: D::statements(),
            received_statements: D::received_statements(),
            trusts_id_order: self.trusts_id_order,
        }
    }
}

impl<D: Dialect, Tx: Transaction<D>> Enqueue<Tx> for Outbox<D> {
    fn enqueue_all(
        &self,
        transaction: &mut Tx,
        messages: Vec<Message>,
    ) -> impl Future<Output = Result<Vec<Uuid>>> + Send {
        self.enqueue_all(transaction, messages)
    }
}
