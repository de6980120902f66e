//! Runs a command on the engine.

use keelmq_protocol::{Reason, Refusal};

use super::command::ChannelOrder;
use super::{Command, Errand, Report, Statement, display, parse};
use crate::engine::Engine;
use crate::objects::{Kind, Namespace};

/// The error is a command that only the server can carry out.
pub fn execute<'a>(engine: &mut Engine, command: &'a Command) -> Result<Report, &'a Errand> {
    let result = match command {
        Command::Define { definition, like, existing } => engine
            .define(definition, like.as_deref(), *existing)
            .map(|notes| done(definition.kind, &definition.name, 0, notes)),
        Command::Alter(definition) => {
            engine.alter(definition).map(|notes| done(definition.kind, &definition.name, 1, notes))
        }
        Command::Delete { kinds, name, purge } => {
            let kind = if let [kind] = kinds[..] {
                Ok(kind)
            } else {
                engine.find(kinds[0].namespace(), name).map(|object| object.kind)
            };
            kind.and_then(|kind| engine.delete(kind, name, *purge).map(|()| done(kind, name, 2, Vec::new())))
        }
        Command::Clear { name } => engine.clear(name).map(|count| {
            Report::done(
                "AMQ8022I",
                format!("Queue {name} cleared. Messages discarded: {count}."),
                Vec::new(),
            )
        }),
        Command::ClearRetained { topic } => Ok(Report::said(format!(
            "Topic string cleared. Retained publications discarded: {}.",
            engine.retire_retained(topic, 0)
        ))),
        Command::Display(query) => display::run(engine, query),
        Command::Channel { name, order } => order_channel(engine, name, *order),
        Command::ResolveTransaction { xid, resolution } => engine
            .resolve_for_operator(xid, *resolution)
            .map(|()| Report::said("The prepared unit of work is resolved.")),
        Command::Errand(errand) => return Err(errand),
        Command::Unavailable(what) => Err(unavailable(what)),
    };
    engine.dispatch();
    Ok(result.unwrap_or_else(Report::refused))
}

/// `deed` counts through created, changed and deleted.
fn done(kind: Kind, name: &str, deed: usize, notes: Vec<String>) -> Report {
    let (noun, ids) = match kind.namespace() {
        Namespace::QueueManager => return Report::done("AMQ8005I", "Queue manager changed.", notes),
        Namespace::Queue => ("Queue", ["AMQ8006I", "AMQ8008I", "AMQ8007I"]),
        Namespace::Channel => ("Channel", ["AMQ8014I", "AMQ8016I", "AMQ8015I"]),
        Namespace::Listener => ("Listener", ["AMQ8626I", "AMQ8623I", "AMQ8628I"]),
        Namespace::Process => ("Process", ["AMQ8010I", "AMQ8012I", "AMQ8011I"]),
        Namespace::Topic => ("Topic", ["AMQ8690I", "AMQ8691I", "AMQ8692I"]),
        Namespace::Subscription => ("Subscription", ["AMQ8094I", "AMQ8098I", "AMQ8095I"]),
    };
    Report::done(ids[deed], format!("{noun} {name} {}.", ["created", "changed", "deleted"][deed]), notes)
}

fn order_channel(engine: &mut Engine, name: &str, order: ChannelOrder) -> Result<Report, Refusal> {
    let (id, message) = match order {
        ChannelOrder::Start => {
            engine.start_channel(name).map(|()| ("AMQ8018I", format!("Start of channel {name} accepted.")))
        }
        ChannelOrder::Stop(stop) => engine
            .stop_channel(name, stop)
            .map(|()| ("AMQ8019I", format!("Stop of channel {name} accepted."))),
        ChannelOrder::Reset(next) => engine
            .reset_channel(name, next)
            .map(|()| ("AMQ8023I", format!("Channel {name} reset. Its next message is number {next}."))),
        ChannelOrder::Resolve(resolution) => engine.resolve_channel(name, resolution).map(|count| {
            ("AMQ8017I", format!("Channel {name} resolved. Messages that were in doubt: {count}."))
        }),
    }?;
    Ok(Report::done(id, message, Vec::new()))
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
