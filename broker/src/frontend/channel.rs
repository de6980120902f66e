//! The protocol between brokers, which `docs/internals/channel-protocol.md` describes.

pub mod connection;
pub mod dialer;
pub mod routes;
pub mod translate;
