//! Links, from our relay through each broker to our consumer.

mod chaos;
mod order;
mod route;
mod size;
