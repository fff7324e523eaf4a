mod behaviour;
mod database;
mod intake;
mod simulation;
mod world;
