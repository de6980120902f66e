//! Parses the commands for channel rules and authority records, and says which right each command needs.

use keelmq_protocol::Refusal;

use super::command::{ChannelOrder, Command, ServerCommand, View};
use super::lexer::{SyntaxError, Word};
use super::options::{Options, attributes};
use super::vocabulary::Verb;
use crate::engine::{Engine, Existing, Peer};
use crate::objects::{Kind, Namespace, Rights, RuleAction, check_rule};

pub(super) fn set_rule(
    profile: String,
    named: &Word,
    options: &Options,
    others: &[&Word],
) -> Result<Command, SyntaxError> {
    let actions = [
        ("ADD", RuleAction::Add),
        ("REPLACE", RuleAction::Replace),
        ("REMOVE", RuleAction::Remove),
        ("REMOVEALL", RuleAction::RemoveAll),
    ];
    let given = attributes(Kind::Rule, others, &["ACTION"])?;
    let action = options
        .choice("ACTION", &actions)?
        .unwrap_or(RuleAction::Add);
    check_rule(&profile, &given, action).map_err(|why| SyntaxError::new(named.keyword.at, why))?;
    Ok(Command::SetRule {
        profile,
        given,
        action,
    })
}

pub(super) fn change_authority(
    verb: Verb,
    named: &Word,
    others: &[&Word],
) -> Result<Command, SyntaxError> {
    let given = attributes(Kind::Authority, others, &[])?;
    let profile = given.text("PROFILE");
    let has = |name| !given.text(name).is_empty();
    let misplaces_stars = profile.matches("**").count() > 1
        || profile
            .split('.')
            .any(|part| part.contains("**") && part != "**");
    let wrong = if !has("OBJTYPE") {
        "It needs an OBJTYPE, such as QUEUE, TOPIC or QMGR."
    } else if !has("PROFILE") && given.text("OBJTYPE") != "QMGR" {
        "It needs a PROFILE: an object's name, or a pattern such as 'APP.**'."
    } else if !has("PRINCIPAL") && !has("GROUP") {
        "It needs a PRINCIPAL or a GROUP."
    } else if misplaces_stars {
        "In a PROFILE, ** may stand once, and alone between dots."
    } else if verb != Verb::Set {
        return Ok(Command::DeleteAuthority(given));
    } else if !has("AUTHADD") && !has("AUTHRMV") {
        "It needs AUTHADD or AUTHRMV."
    } else {
        return Ok(Command::SetAuthority(given));
    };
    Err(SyntaxError::new(named.keyword.at, wrong))
}

/// DISPLAY of objects needs no right here, because it shows only those that its user has DSP on.
pub fn authorise(engine: &mut Engine, peer: &Peer, command: &Command) -> Result<(), Refusal> {
    let (namespace, name, needed) = match command {
        _ if peer.administers => return Ok(()),
        _ if !engine.inspector().catalog().qmgr().enforces_rights => {
            return engine.require_administrator(peer, "run MQSC");
        }
        Command::Define { definition, .. } | Command::Alter(definition)
            if definition.kind == Kind::Process =>
        {
            return engine.require_administrator(peer, "say what a PROCESS runs");
        }
        Command::Define {
            definition,
            like,
            existing,
        } => {
            let namespace = definition.kind.namespace();
            if let Some(like) = like {
                engine.authorise(peer, namespace, like, Rights::DSP)?;
            }
            let exists = engine
                .inspector()
                .catalog()
                .lookup(namespace, &definition.name)
                .is_some();
            let needed = if *existing == Existing::Replace && exists {
                Rights::CHG
            } else {
                Rights::CRT
            };
            (namespace, &definition.name, needed)
        }
        Command::Alter(definition) => (definition.kind.namespace(), &definition.name, Rights::CHG),
        Command::Delete { kinds, name, .. } => (kinds[0].namespace(), name, Rights::DLT),
        Command::Clear { name } => (Namespace::Queue, name, Rights::CLR),
        Command::Channel {
            name,
            order: ChannelOrder::Start | ChannelOrder::Stop(_),
        }
        | Command::ServerCommand(ServerCommand::PingChannel(name)) => {
            (Namespace::Channel, name, Rights::CTRL)
        }
        Command::Channel { name, .. } => (Namespace::Channel, name, Rights::CTRLX),
        Command::ServerCommand(
            ServerCommand::StartListener(name) | ServerCommand::StopListener(name),
        ) => (Namespace::Listener, name, Rights::CTRL),
        Command::ServerCommand(ServerCommand::PingQmgr) => return Ok(()),
        Command::ResetStatistics(pattern) => {
            return pattern.exact().map_or(Ok(()), |name| {
                engine.authorise(peer, Namespace::Queue, name, Rights::CHG)
            });
        }
        Command::Display(query)
            if !matches!(query.view, View::Table(_) | View::ConnectionHandles { .. }) =>
        {
            let namespace = query.kinds[0].namespace();
            let exact = query
                .pattern
                .exact()
                .or((namespace == Namespace::QueueManager).then_some(""));
            return exact.map_or(Ok(()), |name| {
                engine.authorise(peer, namespace, name, Rights::DSP)
            });
        }
        _ => return engine.require_administrator(peer, "run this command"),
    };
    engine.authorise(peer, namespace, name, needed)
}
