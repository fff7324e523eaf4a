//! From a URL to an outbox. Each kind of database is a [`Server`](server::Server), which opens [`Table`](table::Table)s.

mod handle;
mod login;
mod mysql;
mod mysql_url;
mod postgres;
mod server;
mod sqlite;
mod table;

pub(crate) use self::handle::Database;
pub(crate) use self::mysql::shard_and_table;
pub(crate) use self::server::Purpose;
pub(crate) use self::table::{MakeStore, Matching};
