//! AMQP 1.0, which `docs/reference/amqp.md` describes. The `amqp` crate has frames, sessions and links, and this module
//! gives them their meaning in queues, topics and units of work.

mod address;
pub mod bridge;
mod browsers;
pub mod calls;
mod client_ids;
pub mod connection;
mod consumers;
mod errors;
mod inbound;
mod opening;
mod outbound;
mod producers;
mod source;
mod transactions;

pub use client_ids::ClientIds;
