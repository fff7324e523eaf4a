mod behaviour;
mod database;
mod intake;
mod logs;
mod simulation;
mod world;
