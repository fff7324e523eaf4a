//! Applying each event once.

mod contract;
mod transactions;

pub use self::contract::{Inbox, Marker, Outcome};
pub use self::transactions::{Capacity, Isolation, Transactions, Work};
