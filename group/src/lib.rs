//! Keeps one log on three or five hosts, with Raft. It knows nothing of queues.
//!
//! A [`Member`] follows the group's log and replays it into the caller's [`Replica`]. When the member is elected, the
//! caller gets that replica with a [`Leadership`], through which it proposes frames until the term is lost.
//!
//! Everything here runs as tasks of one runtime. Sockets, blocking work and the wall clock come from a [`Host`], so
//! the simulator runs this same code. `docs/internals/replication.md` explains the design.
#![warn(missing_docs)]

mod calls;
mod error;
mod follow;
mod formation;
mod handover;
mod host;
mod leadership;
mod member;
mod membership;
mod network;
mod peers;
mod raft;
mod retention;
mod settings;
mod snapshot;
mod spares;
mod status;
mod store;
mod tcp;
mod wire;

pub use error::Failure;
pub use follow::{Elected, Replica};
pub use host::{Host, Stream};
pub use leadership::{Deposed, Leadership};
pub use member::Member;
pub use settings::Settings;
pub use status::{GroupStatus, MemberStatus, Role};
pub use tcp::{GroupKey, TcpHost};
