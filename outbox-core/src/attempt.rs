//! What the engine and a user's publisher or handler tell each other about one send.

use parking_lot::Mutex;

use crate::chain::Step;
use crate::key::Key;
use crate::link::Link;

/// An event carries this while it is being sent, because publishers, layers and handlers are given nothing else.
pub(crate) struct Attempt {
    /// The first attempt has the number 1.
    pub number: u32,
    /// An [`Intake`](crate::Intake) passes it on, so that its consumers keep the writer's order.
    pub order_key: Option<Key>,
    pub diversion: Mutex<Option<Diversion>>,
    /// What its link is made from, if it gets one.
    pub step: Option<Step>,
    pub linking: Mutex<Linking>,
}

#[derive(Default)]
pub(crate) struct Linking {
    /// The link that was made last, which is the one that the publisher got.
    pub link: Option<Link>,
    /// The message is too large with its link.
    pub is_left_out: bool,
}

/// What a layer did in place of letting an event go to its own topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Diversion {
    Dropped,
    MovedTo(String),
}

impl Attempt {
    pub(crate) fn new(number: u32, order_key: Option<Key>) -> Self {
        Self { number, order_key, diversion: Mutex::default(), step: None, linking: Mutex::default() }
    }
}
