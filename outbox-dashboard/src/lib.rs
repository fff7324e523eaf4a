#![doc = include_str!("../README.md")]

mod act;
mod confirmations;
mod contents;
mod dashboard;
mod headers;
mod jobs;
mod listing;
mod masking;
mod pages;
mod params;
mod queries;
mod routes;
mod selection;
mod session;
mod site;
mod text;
mod trouble;
mod user;
mod visit;
mod watch;

pub use axum;

pub use crate::dashboard::Dashboard;
pub use crate::listing::Listing;
pub use crate::masking::Sensitive;
pub use crate::user::{Token, User};
