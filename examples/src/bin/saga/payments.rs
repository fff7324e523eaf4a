//! Payments calls a slow provider, with no transaction open.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::Mutex;
use txoutbox::memory::MemoryBroker;
use txoutbox::sqlite::sqlx::SqlitePool;
use txoutbox::sqlite::{SqliteOutbox, SqliteTx};
use txoutbox::{Event, HandlerError, Message, Relay, Service, State};

use crate::events::*;

pub(crate) fn service(pool: &SqlitePool, broker: &MemoryBroker, provider: Provider) -> Service {
    let outbox = SqliteOutbox::default();
    let consumer = outbox
        .consumer(pool.clone(), "payments")
        .from(broker.source().topic("cards"))
        .on_call_then(charge, report)
        .on_call(refund)
        .call_timeout(Duration::from_secs(20))
        .with_state(provider)
        .with_state(outbox.clone());
    Service::new().relay(Relay::new(outbox.store(pool.clone()), broker.clone())).consumer(consumer)
}

/// A crash can repeat the call, so the event's id is its idempotency key.
async fn charge(State(provider): State<Provider>, event: Event, request: ChargeCard) -> Result<Payment> {
    let ChargeCard { order, cents } = request;
    let is_accepted = provider.charge(event.id(), &order, cents).await.map_err(HandlerError::unavailable)?;
    Ok(if is_accepted { Payment::Charged { order } } else { Payment::Declined { order } })
}

async fn report(tx: &mut SqliteTx, State(outbox): State<SqliteOutbox>, payment: Payment) -> Result<()> {
    outbox.enqueue(tx, Message::of(&payment)?).await?;
    Ok(())
}

async fn refund(State(provider): State<Provider>, request: RefundCard) -> Result<()> {
    provider.refund(&request.order).await;
    Ok(())
}

/// It stands in for a card provider's API, and declines 100.00 or more.
#[derive(Clone, Default)]
pub(crate) struct Provider(pub Arc<Mutex<Accounts>>);

#[derive(Default)]
pub(crate) struct Accounts {
    pub is_down: bool,
    /// For each idempotency key, the order and what it has paid.
    pub charges: HashMap<String, (String, i64)>,
}

impl Provider {
    async fn charge(&self, key: &str, order: &str, cents: i64) -> Result<bool> {
        let mut accounts = self.0.lock().await;
        anyhow::ensure!(!accounts.is_down, "the provider is down");
        if cents < 10_000 {
            accounts.charges.entry(key.to_owned()).or_insert((order.to_owned(), cents));
        }
        Ok(cents < 10_000)
    }

    async fn refund(&self, order: &str) {
        self.0
            .lock()
            .await
            .charges
            .values_mut()
            .filter(|(paid, _)| paid == order)
            .for_each(|(_, cents)| *cents = 0);
    }
}
