//! What happens to messages, whoever asks for it. These functions own nothing, and work on the store alone.

pub mod browse;
pub mod dead_letters;
pub mod dedup;
pub mod expiry;
pub mod imports;
pub mod placement;
pub mod publish;
pub mod redelivery;
pub mod redrive;
pub mod relocation;
pub mod reports;
pub mod retained;
pub mod storing;
pub mod streaming;
pub mod subscriptions;
pub mod suspicion;
pub mod units;
