//! What the services say to each other. An order's id is the key of all its events, so they take effect in order.

use serde::{Deserialize, Serialize};
use txoutbox::Kind;

#[derive(Debug, Serialize, Deserialize, Kind)]
#[kind(topic = "orders", key = order)]
pub(crate) struct OrderPlaced {
    pub order: String,
    pub item: String,
}

#[derive(Debug, Serialize, Deserialize, Kind)]
#[kind(topic = "orders", key = order)]
pub(crate) struct OrderPaid {
    pub order: String,
}

#[derive(Debug, Serialize, Deserialize, Kind)]
#[kind(topic = "orders", key = order)]
pub(crate) struct OrderCancelled {
    pub order: String,
}

/// Orders sends this to itself, with a delay.
#[derive(Debug, Serialize, Deserialize, Kind)]
#[kind(topic = "deadlines", key = order)]
pub(crate) struct DeadlinePassed {
    pub order: String,
}

#[derive(Debug, Serialize, Deserialize, Kind)]
#[kind(topic = "stock", key = order)]
pub(crate) enum Stock {
    Reserved { order: String },
    SoldOut { order: String },
}

#[derive(Debug, Serialize, Deserialize, Kind)]
#[kind(topic = "cards", key = order)]
pub(crate) struct ChargeCard {
    pub order: String,
    pub cents: i64,
}

#[derive(Debug, Serialize, Deserialize, Kind)]
#[kind(topic = "cards", key = order)]
pub(crate) struct RefundCard {
    pub order: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, Kind)]
#[kind(topic = "payments", key = order)]
pub(crate) enum Payment {
    Charged { order: String },
    Declined { order: String },
}
