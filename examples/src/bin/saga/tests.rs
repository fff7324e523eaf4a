//! The saga's outcomes, and then the tasks of its second month.

use std::time::Duration;

use tempfile::TempDir;
use txoutbox::admin::{Actor, Filter, NO_PROGRESS, Repair};
use txoutbox::memory::MemoryBroker;
use txoutbox::sqlite::SqliteOutbox;
use txoutbox::sqlite::sqlx::{self, SqlitePool};
use txoutbox::{Admin, Message, Relay, Service};
use txoutbox_testkit::World;

use crate::events::*;
use crate::orders::TIME_TO_PAY;
use crate::payments::Provider;
use crate::{open, orders, payments, shipping};

struct Shop {
    folder: TempDir,
    orders: SqlitePool,
    payments: SqlitePool,
    shipping: SqlitePool,
    provider: Provider,
}

impl Shop {
    async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let open = async |name, schema| open(&folder.path().join(name), schema).await.unwrap();
        let orders = open("orders.db", orders::SCHEMA).await;
        let payments = open("payments.db", "").await;
        let shipping = open("shipping.db", shipping::SCHEMA).await;
        Self { folder, orders, payments, shipping, provider: Provider::default() }
    }

    fn world(&self) -> World<'_> {
        let mut world = World::new();
        world.deploy("orders", |broker| orders::service(&self.orders, broker));
        world.deploy("payments", |broker| payments::service(&self.payments, broker, self.provider.clone()));
        world.deploy("shipping", |broker| shipping::service(&self.shipping, broker));
        world
    }

    /// Placing an order again only reads its state.
    async fn order(&self, id: &str, item: &str, cents: i64) -> String {
        orders::place(&self.orders, id, item, cents).await.unwrap()
    }

    /// The shipments, the stock that is left, and the cents that the provider has taken.
    async fn books(&self) -> (i64, i64, i64) {
        let counts = sqlx::query_as("SELECT (SELECT count(*) FROM shipments), count FROM stock");
        let (shipments, stock) = counts.fetch_one(&self.shipping).await.unwrap();
        (shipments, stock, self.provider.0.lock().await.charges.values().map(|(_, cents)| cents).sum())
    }

    fn shipping_admin(&self) -> impl Admin {
        SqliteOutbox::default().received(self.shipping.clone(), "shipping").admin()
    }
}

#[tokio::test]
async fn an_order_that_is_placed_twice_is_charged_and_shipped_once() {
    let shop = Shop::new().await;
    let world = shop.world();
    for _ in 0..2 {
        shop.order("1", "tea", 500).await;
    }
    world.settle().await;
    assert_eq!(world.scheduled().await[0].event_type(), Some("DeadlinePassed"));
    let events = world.events();
    assert!(events.iter().all(|event| event.correlation_id() == events[0].id()));

    world.advance(TIME_TO_PAY).await;
    assert_eq!((&*shop.order("1", "tea", 500).await, shop.books().await), ("paid", (1, 9, 500)));
}

#[tokio::test]
async fn no_stock_or_a_declined_card_cancels_it() {
    let shop = Shop::new().await;
    let world = shop.world();
    shop.order("1", "coffee", 500).await;
    shop.order("2", "tea", 50_000).await;
    world.settle().await;
    assert_eq!((world.published::<OrderCancelled>().len(), shop.books().await), (2, (0, 10, 0)));
}

#[tokio::test]
async fn no_charge_is_made_after_the_deadline() {
    let shop = Shop::new().await;
    let world = shop.world();
    shop.provider.0.lock().await.is_down = true;
    shop.order("1", "tea", 500).await;
    world.settle().await;
    assert_eq!(world.failing().await[0].1, "the provider is down");

    world.advance(TIME_TO_PAY).await;
    shop.provider.0.lock().await.is_down = false;
    world.advance(TIME_TO_PAY).await;
    assert!(world.dead().await[0].1.starts_with("it expired"));
    assert_eq!((&*shop.order("1", "tea", 500).await, shop.books().await), ("cancelled", (0, 10, 0)));
}

#[tokio::test]
async fn a_charge_whose_news_comes_too_late_is_refunded() {
    let shop = Shop::new().await;
    let mut world = shop.world();
    world.stop("payments");
    shop.order("1", "tea", 500).await;
    world.settle().await;
    world.advance(TIME_TO_PAY).await;
    world.publish(Message::of(&Payment::Charged { order: "1".into() }).unwrap()).await;
    world.settle().await;
    assert_eq!((world.published::<RefundCard>().len(), shop.books().await), (1, (0, 10, 0)));
}

#[tokio::test]
async fn crashes_and_repeats_change_nothing() {
    for seed in 0..3 {
        let shop = Shop::new().await;
        let world = shop.world().with_faults(seed);
        for (id, cents) in [("1", 100), ("2", 50_000), ("3", 200)] {
            shop.order(id, "tea", cents).await;
        }
        world.settle().await;
        world.advance(TIME_TO_PAY).await;
        assert_eq!(shop.books().await, (2, 8, 300), "with the seed {seed}");
    }
}

/// Shipping as it was before it had a handler for `OrderPaid`.
fn old_shipping(pool: &SqlitePool, broker: &MemoryBroker) -> Service {
    let outbox = SqliteOutbox::default();
    let consumer = outbox.consumer(pool.clone(), "shipping").from(broker.source().topic("orders"));
    let relay = Relay::new(outbox.store(pool.clone()), broker.clone());
    Service::new().relay(relay).consumer(consumer.on(shipping::reserve).with_state(outbox))
}

#[tokio::test]
async fn a_new_handler_is_rolled_out_with_no_loss() {
    let shop = Shop::new().await;
    let mut world = shop.world().allow_skipped();
    world.deploy("shipping", |broker| old_shipping(&shop.shipping, broker));
    shop.order("before", "tea", 100).await;
    world.settle().await;
    assert_eq!(world.skipped().await.len(), 1);

    world.deploy("new shipping", |broker| shipping::service(&shop.shipping, broker));
    for id in 0..8 {
        shop.order(&id.to_string(), "tea", 100).await;
    }
    world.settle().await;
    assert_eq!((shop.books().await, world.skipped().await.len()), ((8, 1, 900), 1));
    world.stop("shipping");
    let skipped = Filter::default().event_type("OrderPaid");
    shop.shipping_admin().repair(Repair::Retry, &skipped, NO_PROGRESS).await.unwrap();
    world.settle().await;
    assert_eq!(shop.books().await, (9, 1, 900));
}

#[tokio::test]
async fn a_restored_database_causes_no_second_effect() {
    let shop = Shop::new().await;
    let backup = shop.folder.path().join("backup.db");
    let restored;
    let mut world = shop.world();
    world.settle().await;
    sqlx::query("VACUUM INTO ?").bind(backup.to_str()).execute(&shop.shipping).await.unwrap();
    shop.provider.0.lock().await.is_down = true;
    shop.order("1", "tea", 500).await;
    world.settle().await;

    // Shipping reserves again. If that had a new id, orders would ask for a second charge.
    restored = open(&backup, "").await.unwrap();
    world.deploy("shipping", |broker| shipping::service(&restored, broker));
    world.settle().await;
    shop.provider.0.lock().await.is_down = false;
    world.advance(Duration::from_secs(60)).await;
    assert_eq!((world.published::<ChargeCard>().len(), world.published::<OrderPaid>().len()), (1, 1));
    assert_eq!(sqlx::query("SELECT * FROM shipments").fetch_all(&restored).await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_renamed_consumer_ships_nothing_twice() {
    let shop = Shop::new().await;
    let mut world = shop.world();
    shop.order("1", "tea", 500).await;
    world.settle().await;

    world.deploy("renamed", |broker| {
        let consumer =
            SqliteOutbox::default().consumer(shop.shipping.clone(), "dispatch").formerly("shipping");
        let consumer =
            consumer.from(broker.source().topic("orders")).on(shipping::reserve).on(shipping::ship);
        Service::new().consumer(consumer.with_state(SqliteOutbox::default()))
    });
    shop.order("2", "tea", 500).await;
    world.settle().await;
    assert_eq!(shop.books().await, (2, 8, 1000));
}

#[tokio::test]
async fn a_wrong_payload_is_amended_in_its_place() {
    let shop = Shop::new().await;
    let world = shop.world();
    let wrong = Message::new("orders", r#"{"order": "1", "item": 7}"#).event_type("OrderPlaced").key("1");
    world.publish(wrong).await;
    world.publish(Message::of(&OrderCancelled { order: "1".into() }).unwrap()).await;
    world.settle().await;
    let (event, error) = world.dead().await.remove(0);
    assert!(error.contains("at `item`, invalid type"), "{error}");

    let mended = br#"{"order": "1", "item": "tea"}"#;
    assert!(shop.shipping_admin().amend(&Actor::new("on-call"), event.id(), mended).await.unwrap());
    world.settle().await;
    // The cancellation came second, so it found the reservation.
    assert_eq!((world.published::<Stock>().len(), shop.books().await), (1, (0, 10, 0)));
}
