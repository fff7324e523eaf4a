//! Real clusters that lose their leaders.

mod brokers;
mod databases;
mod promotion;
mod whole_way;

use tokio::sync::{Mutex, MutexGuard};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Freeze,
    /// The leader still has its clients, and no longer reaches its peers.
    CutOff,
    /// Each node is restarted in turn.
    Roll,
}

/// Two cores cannot carry two such tests at once.
pub(crate) async fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::const_new(());
    TURN.lock().await
}
