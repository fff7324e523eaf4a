//! The adapters and the command, against real servers. Tests that need one are ignored unless
//! `dev/test` runs them.

#[macro_use]
mod support;

mod broker;
mod consumer;
mod database;
mod operator;
mod relay;
mod writer;
