//! The `--mqsc` files, which run at each start.

use std::path::PathBuf;

use anyhow::{anyhow, bail};
use keelmq_protocol::Reason;

use super::commands::Commands;
use crate::engine::{Engine, Peer};
use crate::mqsc::{self, Command, Report};
use crate::objects::{Kind, Namespace};
use crate::server::shared_engine::SharedEngine;
use crate::text_file;

/// A dump of 100,000 objects has about half of this.
const MAX_FILE: u64 = 256 << 20;

pub struct ScriptCommand {
    /// Its file and line.
    location: String,
    /// Its text for the audit log, without passwords.
    text: String,
    command: Command,
}

/// One syntax error in any file stops the start before anything runs.
pub fn read(paths: &[PathBuf]) -> anyhow::Result<Vec<ScriptCommand>> {
    let mut commands = Vec::new();
    for path in paths {
        let file = path.display();
        let script = text_file::read(path, MAX_FILE)?;
        for statement in mqsc::split(&script, 1) {
            let command = mqsc::parse(&statement)
                .map_err(|report| anyhow!("{file}: {}", report.to_string().trim_end()))?;
            commands.push(ScriptCommand {
                location: format!("{file}, line {}", statement.first_line),
                text: statement.masked_text(),
                command,
            });
        }
    }
    Ok(commands)
}

/// The scripts run at every start, so what an earlier start did is no error, and no message is ever discarded.
pub async fn run(
    commands: &Commands,
    engine: &SharedEngine,
    script: &[ScriptCommand],
) -> anyhow::Result<()> {
    let peer = Peer::named("--mqsc", true);
    for ScriptCommand {
        location,
        text,
        command,
    } in script
    {
        if let Some(why) = engine.with_engine(|engine| reason_to_skip(engine, command)) {
            tracing::warn!(
                "{location} is skipped, because {why}. Run it with `keelmq mqsc` if you mean it."
            );
            continue;
        }
        let report = commands.run_command(engine, &peer, command, text).await;
        match log_report(location, command, &report) {
            // A group runs its scripts at each takeover, so a failure would stop one leader after another.
            Err(error) if engine.term().is_some() => tracing::error!("{error}"),
            logged => logged?,
        }
    }
    for warning in engine.with_engine(|engine| engine.inspector().security_warnings()) {
        tracing::warn!("{warning}");
    }
    Ok(())
}

/// Fails for a refusal that an earlier run of the same script does not explain.
fn log_report(location: &str, command: &Command, report: &Report) -> anyhow::Result<()> {
    match (report.reason, command) {
        (None, _) => tracing::info!("{location}: {}", report.to_string().trim_end()),
        (Some(Reason::OBJECT_ALREADY_EXISTS), Command::Define { definition, .. }) => {
            let name = &definition.name;
            tracing::info!(
                "{location}: {name} exists, and is left as it is. Add REPLACE to apply this definition."
            );
        }
        (Some(_), Command::Delete { .. } | Command::DeleteAuthority(_) | Command::Display(_))
        | (
            Some(Reason::OBJECT_ALREADY_EXISTS | Reason::UNKNOWN_OBJECT_NAME),
            Command::SetRule { .. },
        ) => {
            tracing::info!("{location}: {}", report.message);
        }
        (Some(_), _) => bail!("{location}: {}", report.to_string().trim_end()),
    }
    Ok(())
}

/// Why a command must not be repeated without an administrator.
fn reason_to_skip(engine: &Engine, command: &Command) -> Option<String> {
    match command {
        Command::Clear { name } if engine.inspector().has_messages(name) => {
            Some(format!("{name} holds messages"))
        }
        Command::Delete { kinds, name, .. }
            if kinds == &[Kind::LocalQueue] && engine.inspector().has_messages(name) =>
        {
            Some(format!("{name} holds messages"))
        }
        Command::Delete { kinds, name, .. } if kinds[0].namespace() == Namespace::Channel => engine
            .inspector()
            .channel_has_carried(name)
            .then(|| format!("{name} would forget what it has delivered")),
        Command::Delete { kinds, name, .. } if kinds == &[Kind::Subscription] => engine
            .inspector()
            .subscription_has_messages(name)
            .then(|| format!("the queue of {name} holds messages")),
        Command::ClearRetained { .. } => Some("it discards a publication".to_owned()),
        _ if command.settles_doubt() => {
            Some("RESET and RESOLVE can lose or double messages".to_owned())
        }
        _ => None,
    }
}
