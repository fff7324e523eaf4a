//! The pages. Each gathers what its template shows, so a masked text never reaches one.

mod audit;
mod frame;
mod key;
mod lacking;
mod message;
mod messages;
mod overview;
mod receipts;
mod rows;
mod status;

pub(crate) use self::audit::audit;
pub(crate) use self::key::key;
pub(crate) use self::lacking::lacking;
pub(crate) use self::message::message;
pub(crate) use self::messages::messages;
pub(crate) use self::overview::overview;
pub(crate) use self::receipts::handled;
pub(crate) use self::status::status;
