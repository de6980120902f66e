//! The `--mqsc` files, which run at each start.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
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
pub fn read(
    paths: &[PathBuf],
    admin_password_hash: Option<&str>,
) -> anyhow::Result<Vec<ScriptCommand>> {
    let mut commands = Vec::new();
    if let Some(hash) = admin_password_hash {
        let script =
            format!("DEFINE USER('admin') GROUPS('mqm','mqmremote') PWDHASH('{hash}') REPLACE");
        parse("admin-password-file", &script, &mut commands)?;
    }
    for path in paths {
        for file in files_of(path).with_context(|| format!("cannot read {}", path.display()))? {
            parse(
                file.display(),
                &text_file::read(&file, MAX_FILE)?,
                &mut commands,
            )?;
        }
    }
    Ok(commands)
}

/// The file itself, or a folder's scripts in the order of their names. Editors and Kubernetes keep hidden files there.
fn files_of(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in std::fs::read_dir(path)? {
        let name = entry?.file_name();
        let text = name.to_string_lossy().to_ascii_lowercase();
        let file = path.join(&name);
        if text.starts_with('.') || file.is_dir() {
            continue;
        }
        if text.ends_with(".mqsc") {
            files.push(file);
        } else {
            tracing::info!("{file:?} is not run, because its name does not end in .mqsc.");
        }
    }
    files.sort();
    Ok(files)
}

fn parse(
    source: impl Display,
    script: &str,
    commands: &mut Vec<ScriptCommand>,
) -> anyhow::Result<()> {
    for statement in mqsc::split(script, 1) {
        let command = mqsc::parse(&statement)
            .map_err(|report| anyhow!("{source}: {}", report.to_string().trim_end()))?;
        commands.push(ScriptCommand {
            location: format!("{source}, line {}", statement.first_line),
            text: statement.masked_text(),
            command,
        });
    }
    Ok(())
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
