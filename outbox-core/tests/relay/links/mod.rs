mod broker;
mod databases;
mod simulation;
mod world;
