//! The product as its users meet it: the real binary, through the client crate, the command line and raw sockets.

mod bad_input;
mod channel_faults;
mod channels;
mod command_line;
mod consumers;
mod crashes;
mod damage;
mod dead_letters;
mod faulty_disk;
mod mqsc;
mod namespaces;
mod pairs;
mod queues;
mod routing;
mod space;
mod support;
mod units;
