//! Drivers of the engine that need no thread, socket or real clock.

mod frames;
pub mod fuzzing;
#[cfg(test)]
mod group_simulator;
#[cfg(test)]
mod scenario;
#[cfg(test)]
mod simulator;
