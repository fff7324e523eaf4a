//! Each database and driver: its schema, its plans and its log.

pub(crate) mod cdc;
mod cdc_rows;
mod drivers;
mod durability;
mod links;
mod log_only;
mod mysql;
mod plans;
mod postgres;
mod refusals;
mod schema;
mod statements;
mod vitess;
