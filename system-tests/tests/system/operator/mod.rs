//! The command, the dashboard and the manual, as an operator uses them.

mod causes;
mod dashboard;
mod operations;
mod reconcile;
mod release;
mod repairs;
mod tutorial;
mod urls;
mod usage;
