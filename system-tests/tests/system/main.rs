//! The adapters and the command, against real servers. Tests that need one are ignored unless
//! `dev/test` runs them.

#[macro_use]
mod support;

mod adopt;
mod adopt_plans;
mod blame;
mod brokers;
mod causes;
mod cdc;
mod cdc_rows;
mod chaos;
mod checkout;
mod clock;
mod cloudevents;
mod consume;
mod consumer;
mod consumer_chaos;
mod dashboard;
mod drivers;
mod durability;
mod enqueue;
mod failover;
mod fleet;
mod http;
mod isolation;
mod kafka;
mod kafka_logins;
mod kit;
mod log_only;
mod mysql;
mod nats;
mod operations;
mod plans;
mod postgres;
mod rabbitmq;
mod redis;
mod refusals;
mod relay;
mod release;
mod repairs;
mod scheduling;
mod schema;
mod simulation;
mod sns;
mod sources;
mod sqs;
mod statements;
mod text;
mod traces;
mod tutorial;
mod urls;
mod usage;
mod vitess;
mod webhooks;
