mod behaviour;
mod database;
mod simulation;
mod world;
