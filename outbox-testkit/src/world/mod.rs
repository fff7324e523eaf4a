mod faults;
mod rest;
mod services;

pub use self::services::World;
