//! keelmq, a durable queue manager. `docs/internals/architecture.md` is the map.
//!
//! Applications use the `keelmq-client` crate. This library is the broker itself, for the `keelmq`
//! binary and for tests that want a broker in their own process.

mod broker;
#[doc(hidden)]
pub mod cli;
mod compactor;
mod describe;
mod engine;
mod fetch;
mod frontend;
mod ids;
mod journal;
mod mqsc;
mod objects;
#[cfg(test)]
mod reference;
mod scanner;
mod scratch;
mod selector;
mod server;
mod status;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod testing;
mod text_file;
mod token_bucket;
mod typed_json;

pub use broker::Broker;
pub use scratch::ScratchBroker;
pub use server::config::{Config, GroupConfig, MemberAddress};
