//! Runs the real `keelmq` binary, for the black-box tests and the benchmark.

mod bodies;
mod certificates;
mod flash_sale;
mod group;
mod process;
mod relay;

pub use bodies::{number_of, numbered_body};
pub use certificates::Authority;
pub use flash_sale::{FlashSale, SaleReport};
pub use group::GroupProcess;
pub use process::{BrokerProcess, Memory, memory_of};
pub use relay::{Cut, Relay};
pub use rustix::process::Signal;
