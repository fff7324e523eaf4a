use std::collections::BTreeMap;
use std::time::{Instant, SystemTime};

use txoutbox_core::store::{Delivery, Key};
use txoutbox_core::{Event, Message, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Fresh,
    /// With no due time, it waits for the row before it.
    Parked(Option<Instant>),
    Dead {
        holds: bool,
    },
}

pub(super) struct Record {
    pub event: Event,
    pub key: Option<Key>,
    pub not_before: Instant,
    pub state: State,
    pub version: u32,
    pub attempts: u32,
}

#[derive(Default)]
pub(super) struct Table {
    pub records: BTreeMap<u128, Record>,
    last_id: u128,
}

impl Table {
    pub(super) fn insert(&mut self, message: Message) -> Result<()> {
        let row = message.into_row()?;
        let delay = row.delivery.map(|delivery| match delivery {
            Delivery::At(time) => time.duration_since(SystemTime::now()).unwrap_or_default(),
            Delivery::After(delay) => delay,
        });
        let key = row.effective_order_key().map(Key::new);
        let not_before = Instant::now() + delay.unwrap_or_default();
        self.last_id += 1;
        let record =
            Record { event: row.event, key, not_before, state: State::Fresh, version: 0, attempts: 0 };
        self.records.insert(self.last_id, record);
        Ok(())
    }

    /// The first row of each held key, and each parked row that has no key.
    pub(super) fn heads(&self) -> Vec<(&u128, &Record)> {
        let mut heads: Vec<(_, &Record)> = Vec::new();
        for (id, record) in &self.records {
            let is_first = record.key.is_none() || heads.iter().all(|(_, head)| head.key != record.key);
            if is_first && matches!(record.state, State::Parked(_) | State::Dead { holds: true }) {
                heads.push((id, record));
            }
        }
        heads
    }
}
