//! The protocols that the broker speaks. Each turns what arrives into the engine's operations, and the
//! engine's events into what leaves. All of them reach the engine through [`crate::server::port`].

pub mod admin;
pub mod amqp;
pub mod channel;
pub mod encode;
mod group;
pub mod handshake;
pub mod http;
pub mod native;
mod socket_loop;
mod wire;
