//! Runs a command on the engine.

use keelmq_protocol::{Reason, Refusal};

use super::command::ChannelOrder;
use super::{Command, Report, ServerCommand, Statement, access, display, dump, parse, statistics};
use crate::engine::{Engine, Lender, Level, Peer};
use crate::objects::{Kind, Role, RuleChange, Value};

/// Runs a command. `Err` hands back an authorised command that only the server can carry out.
///
/// A command that changes something runs in one hold of the lock. One that only reads may take many.
pub fn execute<'a>(
    lender: &mut impl Lender,
    peer: &Peer,
    command: &'a Command,
) -> Result<Report, &'a ServerCommand> {
    let authorise = |engine: &mut Engine| access::authorise(engine, peer, command);
    let result = match command {
        Command::Display(query) => lender
            .with_engine(authorise)
            .and_then(|()| display::run(lender, peer, query)),
        Command::ResetStatistics(pattern) => lender
            .with_engine(authorise)
            .and_then(|()| statistics::reset(lender, peer, pattern)),
        Command::Dump => lender
            .with_engine(|engine| {
                authorise(engine).map(|()| engine.inspector().catalog().snapshot())
            })
            .map(|definitions| Report::said(dump::dump(definitions).trim_end())),
        _ => return lender.with_engine(|engine| execute_in_one_hold(engine, peer, command)),
    };
    Ok(result.map_or_else(Report::refused, |report| with_classes(report, command)))
}

fn execute_in_one_hold<'a>(
    engine: &mut Engine,
    peer: &Peer,
    command: &'a Command,
) -> Result<Report, &'a ServerCommand> {
    if let Err(refusal) = access::authorise(engine, peer, command) {
        return Ok(Report::refused(refusal));
    }
    if let Command::ServerCommand(for_server) = command {
        return Err(for_server);
    }
    let earlier_warnings =
        may_weaken_security(command).then(|| engine.inspector().security_warnings());
    let mut report = change(engine, command)
        .map_or_else(Report::refused, |report| with_classes(report, command));
    if let Some(earlier) = earlier_warnings {
        for warning in engine.inspector().security_warnings() {
            if !earlier.contains(&warning) {
                engine.audit(Level::Warning, warning.clone());
                report.warnings.push(warning);
            }
        }
    }
    Ok(report)
}

fn may_weaken_security(command: &Command) -> bool {
    match command {
        Command::Define { definition, .. } | Command::Alter(definition) => {
            matches!(definition.kind, Kind::QueueManager | Kind::AuthInfo)
        }
        Command::Delete { kinds, .. } => kinds[..] == [Kind::AuthInfo],
        other => matches!(other, Command::SetRule { .. }),
    }
}

fn change(engine: &mut Engine, command: &Command) -> Result<Report, Refusal> {
    Ok(match command {
        Command::Define {
            definition,
            like,
            existing,
        } => {
            let notes = engine.define(definition, like.as_deref(), *existing)?;
            done(definition.kind, &definition.name, Change::Created, notes)
        }
        Command::Alter(definition) => done(
            definition.kind,
            &definition.name,
            Change::Changed,
            engine.alter(definition)?,
        ),
        Command::Delete {
            kinds,
            name,
            purge,
            may_be_missing,
        } => {
            let kind = match (
                engine
                    .inspector()
                    .catalog()
                    .find(kinds[0].namespace(), name),
                &kinds[..],
            ) {
                (Err(_), _) if *may_be_missing => {
                    return Ok(Report::said(format!("There is no {name} to delete.")));
                }
                (_, [kind]) => *kind,
                (found, _) => found?.kind,
            };
            engine.delete(kind, name, *purge)?;
            done(kind, name, Change::Deleted, Vec::new())
        }
        Command::Clear { name } => {
            let count = engine.clear(name)?;
            Report::done(
                "AMQ8022I",
                format!("Queue {name} cleared. Messages discarded: {count}."),
                Vec::new(),
            )
        }
        Command::ClearRetained { topic } => Report::said(format!(
            "Topic string cleared. Retained publications discarded: {}.",
            engine.clear_retained(topic)
        )),
        Command::Channel { name, order } => order_channel(engine, name, *order)?,
        Command::ResolveTransaction { xid, resolution } => {
            engine.resolve_prepared(xid, *resolution)?;
            Report::said("The prepared unit of work is resolved.")
        }
        Command::SetRule {
            profile,
            given,
            action,
        } => {
            engine.set_rule(RuleChange {
                profile,
                given,
                action: *action,
            })?;
            Report::done("AMQ8877I", "Channel rule set.", Vec::new())
        }
        Command::SetAuthority(given) => Report::done(
            "AMQ8862I",
            "Authority record set.",
            engine.set_authority(given)?,
        ),
        Command::DeleteAuthority(given) => {
            engine.delete_authority(given)?;
            Report::done("AMQ8863I", "Authority record deleted.", Vec::new())
        }
        Command::StopConnection(name) => {
            engine.stop_connection(name)?;
            Report::done("AMQ8457I", "Connection stopped.", Vec::new())
        }
        Command::StartService(name) => return Err(cannot_start(name)),
        Command::Nothing(why) => Report::said(*why),
        Command::Unavailable(what) => return Err(unavailable(what)),
        Command::Display(_)
        | Command::ResetStatistics(_)
        | Command::Dump
        | Command::ServerCommand(_) => {
            unreachable!("`execute` does not send it here")
        }
    })
}

/// Adds one note on what is stored without effect, and a warning for each thing that is not built.
fn with_classes(mut report: Report, command: &Command) -> Report {
    if let Command::Display(query) = command {
        let left_out = query
            .unbuilt
            .iter()
            .map(|keyword| format!("{keyword} is not built, and is left out."));
        report.warnings.extend(left_out);
    }
    let (Command::Define { definition, .. } | Command::Alter(definition)) = command else {
        return report;
    };
    let kind = definition.kind;
    let given = &definition.attributes;
    let harmless: Vec<_> = kind
        .attributes()
        .iter()
        .filter(|attribute| attribute.role == Role::NoEffect && given.get(attribute.name).is_some())
        .collect();
    match kind {
        _ if let Some(why) = kind.unbuilt() => report.warnings.push(format!(
            "This object of the type {} is stored, and never runs. {why}",
            kind.keyword()
        )),
        Kind::ClientConnection => report.notes.push(
            "A CLNTCONN is stored, and has no effect. Give clients a JSON table, or MQSERVER."
                .to_owned(),
        ),
        _ if harmless.is_empty() => {}
        _ => {
            let names: Vec<&str> = harmless.iter().map(|attribute| attribute.name).collect();
            report.without_effect.clone_from(&names);
            let reasons = harmless
                .iter()
                .filter(|attribute| !attribute.help.is_empty())
                .map(|attribute| format!(" {}", attribute.help));
            let verbs = if names.len() == 1 {
                "is stored, and has"
            } else {
                "are stored, and have"
            };
            report.notes.push(format!(
                "{} {verbs} no effect.{}",
                names.join(", "),
                reasons.collect::<String>()
            ));
        }
    }
    let unbuilt = [Role::Unbuilt, Role::Blocking]
        .into_iter()
        .flat_map(|role| given.changed(kind, role));
    report.warnings.extend(unbuilt.map(|attribute| {
        format!(
            "{} is stored, and is not built. {}",
            attribute.name, attribute.help
        )
    }));
    report
}

fn cannot_start(service: &str) -> Refusal {
    Refusal::new(
        Reason::FUNCTION_NOT_SUPPORTED,
        format!(
            "SERVICE({service}) cannot run. {}",
            Kind::Service.unbuilt().unwrap_or_default()
        ),
    )
}

/// In the order of [`crate::objects::Namespace::message_ids`].
#[derive(Clone, Copy)]
enum Change {
    Created,
    Changed,
    Deleted,
}

fn done(kind: Kind, name: &str, change: Change, notes: Vec<String>) -> Report {
    let namespace = kind.namespace();
    let verb = ["created", "changed", "deleted"][change as usize];
    let (first, rest) = namespace.noun().split_at(1);
    let name = if name.is_empty() {
        String::new()
    } else {
        format!(" {name}")
    };
    Report::done(
        namespace.message_ids()[change as usize],
        format!("{}{rest}{name} {verb}.", first.to_uppercase()),
        notes,
    )
}

fn order_channel(engine: &mut Engine, name: &str, order: ChannelOrder) -> Result<Report, Refusal> {
    let (id, message) = match order {
        ChannelOrder::Start => engine
            .start_channel(name)
            .map(|()| ("AMQ8018I", format!("Start of channel {name} accepted."))),
        ChannelOrder::Stop(stop) => engine
            .stop_channel(name, stop)
            .map(|()| ("AMQ8019I", format!("Stop of channel {name} accepted."))),
        ChannelOrder::Reset(next) => engine.reset_channel(name, next).map(|()| {
            (
                "AMQ8023I",
                format!("Channel {name} reset. Its next message is number {next}."),
            )
        }),
        ChannelOrder::Resolve(resolution) => {
            engine.resolve_channel(name, resolution).map(|count| {
                (
                    "AMQ8017I",
                    format!("Channel {name} resolved. Messages that were in doubt: {count}."),
                )
            })
        }
    }?;
    Ok(Report::done(id, message, Vec::new()))
}

/// Says all that can be said of a statement without an engine.
pub fn check(statement: &Statement) -> Report {
    match parse(statement) {
        Ok(Command::Unavailable(what)) => Report::refused(unavailable(&what)),
        Ok(Command::StartService(name)) => Report::refused(cannot_start(&name)),
        Ok(Command::Nothing(why)) => Report {
            notes: vec![why.to_owned()],
            ..Report::valid()
        },
        Ok(command) => {
            let mut report = with_classes(Report::valid(), &command);
            if let Command::Define { definition, .. } | Command::Alter(definition) = &command {
                let is_off = |(name, off): &(&str, &str)| {
                    definition.attributes.get(name) == Some(&Value::Text((*off).to_owned()))
                };
                let switches = [
                    ("CHLAUTH", "DISABLED"),
                    ("CONNAUTH", ""),
                    ("CHCKCLNT", "NONE"),
                ]
                .into_iter()
                .filter(is_off);
                report.warnings.extend(switches.map(|(name, off)| {
                    format!("{name}({off:1}) turns a check off, and will be obeyed.")
                }));
            }
            report
        }
        Err(report) => *report,
    }
}

fn unavailable(what: &str) -> Refusal {
    let remedy = match what {
        "MOVE" => " Use `keelmq move`.",
        _ if what.starts_with("selection") => " WHERE selects by any attribute that DISPLAY shows.",
        _ => "",
    };
    Refusal::new(
        Reason::FUNCTION_NOT_SUPPORTED,
        format!("This version of keelmq has no {what}. It is not built.{remedy}"),
    )
}
