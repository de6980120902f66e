//! The product as its users meet it: the real binary, through the client crate, the command line and raw sockets.

mod bad_input;
mod channel_faults;
mod channels;
mod command_line;
mod consumers;
mod crashes;
mod damage;
mod dead_letters;
mod dedup;
mod faulty_disk;
mod fixtures;
mod flow;
mod mqsc;
mod namespaces;
mod pairs;
mod queues;
mod reconnect;
mod redelivery;
mod routing;
mod space;
mod support;
mod two_phase;
mod units;
mod workers;
