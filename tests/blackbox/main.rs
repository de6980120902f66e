//! The product as its users meet it: the real binary, through the client crate, the command line and raw sockets.

mod bad_input;
mod command_line;
mod consumers;
mod crashes;
mod faulty_disk;
mod mqsc;
mod queues;
mod support;
mod units;
