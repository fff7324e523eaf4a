#![doc = include_str!("../README.md")]

mod adopt;
mod adoption;
mod names;
mod plan;
mod rows;
mod shape;
mod statements;
mod steps;

pub use adoption::{Adoption, Field};
pub use plan::AdoptionPlan;
pub use rows::Rows;
pub use shape::{Shape, Source, Waiting};
pub use statements::statements;
