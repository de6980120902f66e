//! Runs a command on the engine.

use keelmq_protocol::{Reason, Refusal};

use super::{Command, Report, Statement, display, parse};
use crate::engine::Engine;
use crate::objects::Kind;

pub fn execute(engine: &mut Engine, command: &Command) -> Report {
    let result = match command {
        Command::Define { definition, like, existing } => engine
            .define(definition, like.as_deref(), *existing)
            .map(|notes| Report::done("AMQ8006I", format!("Queue {} created.", definition.name), notes)),
        Command::Alter(definition) => engine.alter(definition).map(|notes| match definition.kind {
            Kind::QueueManager => Report::done("AMQ8005I", "Queue manager changed.", notes),
            _ => Report::done("AMQ8008I", format!("Queue {} changed.", definition.name), notes),
        }),
        Command::Delete { kind, name, purge } => engine
            .delete(*kind, name, *purge)
            .map(|()| Report::done("AMQ8007I", format!("Queue {name} deleted."), Vec::new())),
        Command::Clear { name } => engine.clear(name).map(|count| {
            Report::done(
                "AMQ8022I",
                format!("Queue {name} cleared. Messages discarded: {count}."),
                Vec::new(),
            )
        }),
        Command::Display(query) => display::run(engine, query),
        Command::Unavailable(what) => Err(unavailable(what)),
    };
    result.unwrap_or_else(Report::refused)
}

/// Says all that can be said of a statement without an engine.
pub fn check(statement: &Statement) -> Report {
    match parse(statement) {
        Ok(Command::Unavailable(what)) => Report::refused(unavailable(&what)),
        Ok(_) => Report::valid(),
        Err(report) => *report,
    }
}

fn unavailable(what: &str) -> Refusal {
    Refusal::new(Reason::FUNCTION_NOT_SUPPORTED, format!("This version of keelmq has no {what}."))
}
