//! Gives the engine threads, a disk and a clock, and lets callers in. It knows no wire protocol.
//!
//! [`handle::EngineHandle`] owns the engine, and [`port::SessionPort`] is how a front end reaches it.

pub mod acceptor;
mod audit;
pub mod auth;
mod clock;
mod compactor;
pub mod config;
pub mod connection;
pub mod descriptors;
pub mod group;
pub mod handle;
mod health;
pub mod limits;
mod line_queue;
pub mod listeners;
mod mailbox;
mod os_users;
pub mod outbox;
pub mod port;
mod replay;
pub mod roles;
pub mod shared_engine;
mod sock_diag;
pub mod startup;
pub mod status;
pub mod threads;
pub mod tls;
mod writer;

pub use auth::hash_password;
pub use config::{DEFAULT_NAME, LOG, REPAIRED_LOG, SOCKET, UNFINISHED_BACKUP};
pub use line_queue::LineQueue;
pub use startup::new_log;
