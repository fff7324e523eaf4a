//! What the engine and a user's publisher or handler tell each other about one send.

use parking_lot::Mutex;

use crate::key::Key;

/// An event carries this while it is being sent, because publishers, layers and handlers are given nothing else.
pub(crate) struct Attempt {
    /// It counts from 1.
    pub number: u32,
    /// An [`Intake`](crate::Intake) passes it on, so that its consumers keep the writer's order.
    pub order_key: Option<Key>,
    pub diversion: Mutex<Option<Diversion>>,
}

/// What a layer did in place of letting an event go to its own topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Diversion {
    Dropped,
    MovedTo(String),
}

impl Attempt {
    pub(crate) fn new(number: u32, order_key: Option<Key>) -> Self {
        Self { number, order_key, diversion: Mutex::default() }
    }
}
