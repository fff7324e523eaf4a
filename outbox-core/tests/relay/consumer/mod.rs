mod behaviour;
mod database;
mod first_positions;
mod intake;
mod logs;
mod simulation;
mod world;
