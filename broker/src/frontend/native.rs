//! keelmq's own protocol for clients, which `docs/reference/protocol.md` describes.

pub mod connection;
pub mod translate;
