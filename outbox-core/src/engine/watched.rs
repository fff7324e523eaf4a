use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

/// A value that tasks can wait on. Tokio's `watch` wakes them in a random order, which no simulation could repeat.
#[derive(Clone, Debug, Default)]
pub(crate) struct Watched<T>(Arc<(Mutex<T>, Notify)>);

impl<T: Copy + PartialEq> Watched<T> {
    pub(crate) fn get(&self) -> T {
        *self.0.0.lock()
    }

    pub(crate) fn set(&self, value: T) {
        let (current, changed) = &*self.0;
        if std::mem::replace(&mut *current.lock(), value) != value {
            changed.notify_waiters();
        }
    }

    pub(crate) async fn wait_for(&self, condition: impl Fn(&T) -> bool) -> T {
        loop {
            let changed = self.0.1.notified();
            let value = self.get();
            if condition(&value) {
                return value;
            }
            changed.await;
        }
    }
}
