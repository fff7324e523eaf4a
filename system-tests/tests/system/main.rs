//! The adapters and the command, against real servers. Tests that need one are ignored unless
//! `dev/test` runs them.

#[macro_use]
mod support;

mod adopt;
mod brokers;
mod cdc;
mod chaos;
mod checkout;
mod dashboard;
mod drivers;
mod enqueue;
mod http;
mod kafka;
mod mysql;
mod nats;
mod operations;
mod postgres;
mod rabbitmq;
mod relay;
mod schema;
mod sqs;
mod traces;
mod usage;
