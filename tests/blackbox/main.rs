//! The product as its users meet it: the real binary, through the client crate, the command line and raw sockets.
//!
//! A test belongs here if a process, the client library, a socket or the disk matters to it. Tests of the engine's
//! behaviour alone are in `broker/src/testing/scenario`.
//!
//! A test that stops a broker while it has a client uses the `multi_thread` runtime. The stop blocks the test's own
//! thread, and the broker waits for two seconds unless another thread closes the client's end.

mod admission;
mod amqp;
mod amqp_frames;
mod bad_input;
mod certificates;
mod channel_faults;
mod channel_tables;
mod channels;
mod claim_checks;
mod command_line;
mod consumers;
mod copy_on_write;
mod crashes;
mod damage;
mod dead_letters;
mod dedup;
mod dlq_handler;
mod events;
mod faulty_disk;
mod fetching_ahead;
mod fixtures;
mod flow;
mod full_disk;
mod group_disks;
mod group_history;
mod group_storms;
mod groups;
mod how_tos;
mod http;
mod imports;
mod local_users;
mod migration;
mod monitoring_scripts;
mod moving;
mod mqsc;
mod namespaces;
mod pairs;
mod queues;
mod reconnect;
mod redelivery;
mod resources;
mod rights;
mod routing;
mod scripts;
mod selectors;
mod service;
mod session_port;
mod space;
mod starts;
mod status;
mod streaming;
mod support;
mod text_files;
mod topics;
mod triggers;
mod two_phase;
mod units;
mod workers;
