//! MQSC, the command language: a script is split into statements, each is parsed into a [`Command`]
//! without the engine, and running it gives a [`Report`].

mod access;
mod command;
mod completion;
mod connections;
mod display;
mod dump;
mod execute;
mod ibm;
mod lexer;
mod options;
mod parser;
mod query;
mod report;
mod rows;
mod script;
mod statistics;
mod vocabulary;

pub use command::{Command, ServerCommand};
pub use completion::completions;
pub use execute::{check, execute};
pub use ibm::is_shown_by_ibm;
pub use lexer::{Item, SyntaxError, Word};
pub use parser::{parse, parse_words};
pub use report::Report;
pub use script::{SECRET_KEYWORDS, Splitter, Statement, split};
