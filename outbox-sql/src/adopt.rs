//! The outbox's methods for adoption, which the crate `txoutbox-adopt` carries out.

use async_trait::async_trait;
use auto_impl::auto_impl;
use txoutbox_core::Result;

use crate::database::Database;
use crate::dialect::Dialect;
use crate::drivers::Pool;
use crate::outbox::Outbox;

/// A table of another shape that can feed an outbox. `Adoption`, of the crate `txoutbox-adopt`, is one.
#[async_trait]
#[auto_impl(&, Box, Arc)]
pub trait Adoptable<D: Dialect>: Send + Sync {
    /// What would be done.
    type Plan;
    /// How the table's columns are read.
    type Shape;

    /// Carries out [`Outbox::plan_adoption`].
    async fn plan(&self, outbox: Database<D>) -> Result<Self::Plan>;
    /// Carries out [`Outbox::adopt`].
    async fn adopt(&self, outbox: Database<D>) -> Result<Self::Shape>;
    /// Carries out [`Outbox::adoption_sql`].
    async fn sql(&self, outbox: Database<D>) -> Result<String>;
    /// Carries out [`Outbox::undo_adoption`].
    async fn undo(&self, outbox: Database<D>) -> Result<()>;
}

impl<D: Dialect> Outbox<D> {
    /// Says what [`adopt`](Self::adopt) would do, or why it would refuse. It changes nothing.
    pub async fn plan_adoption<A: Adoptable<D>>(
        &self,
        pool: &(impl Pool<D> + Clone),
        adoption: &A,
    ) -> Result<A::Plan> {
        adoption.plan(self.database(pool.clone())).await
    }

    /// Adopts a table, and returns how its columns are read. If it is interrupted, run it again.
    /// Running it on an adopted table changes the mapping of rows to come.
    pub async fn adopt<A: Adoptable<D>>(
        &self,
        pool: &(impl Pool<D> + Clone),
        adoption: &A,
    ) -> Result<A::Shape> {
        adoption.adopt(self.database(pool.clone())).await
    }

    /// SQL that has the effect of [`adopt`](Self::adopt), under one lock. It changes nothing.
    pub async fn adoption_sql(
        &self,
        pool: &(impl Pool<D> + Clone),
        adoption: &impl Adoptable<D>,
    ) -> Result<String> {
        adoption.sql(self.database(pool.clone())).await
    }

    /// Removes the trigger. Rows that were fed stay in the outbox.
    pub async fn undo_adoption(
        &self,
        pool: &(impl Pool<D> + Clone),
        adoption: &impl Adoptable<D>,
    ) -> Result<()> {
        adoption.undo(self.database(pool.clone())).await
    }
}
