//! Runs MQSC scripts, and the commands that need sockets or files. Parsing and rendering happen outside
//! the engine's lock.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use keelmq_protocol::limits::{MAX_BODY, MAX_SCRIPT};
use keelmq_protocol::{Outcome, OutputFormat, Reason, Refusal};

use crate::engine::{Engine, Level, Peer};
use crate::frontend::channel::routes::Routes;
use crate::mqsc::{self, Command, Report, ServerCommand, Statement};
use crate::server::auth::look_up_groups;
use crate::server::listeners::ListenerObjects;
use crate::server::shared_engine::SharedEngine;
use crate::server::tls::KeyStore;

/// Once a script has printed this much, its remaining commands are not run.
const MAX_OUTPUT: usize = 16 << 20;

/// The room in the log that a command waits for. The largest is a SET AUTHREC for thousands of users.
const MAX_COMMAND_WRITE: u64 = 1 << 20;

/// What one command printed, and how it ended.
pub struct CommandOutput {
    pub outcome: Outcome,
    /// Why it failed, if it did.
    pub reason: Option<Reason>,
    pub text: String,
}

impl CommandOutput {
    fn of(report: &Report, format: OutputFormat) -> Self {
        Self {
            outcome: report.outcome(),
            reason: report.reason,
            text: report.render(format),
        }
    }

    fn refused(reason: Reason, text: impl Into<String>, format: OutputFormat) -> Self {
        Self::of(&Report::refused(Refusal::new(reason, text)), format)
    }

    fn too_long(remedy: &str, format: OutputFormat) -> Self {
        Self::refused(
            Reason::LIMIT_REACHED,
            format!("The output is too long. {remedy}"),
            format,
        )
    }
}

/// The output of each command of a script, in order.
pub struct ScriptOutput(pub Vec<CommandOutput>);

impl ScriptOutput {
    /// The worst outcome among the commands.
    pub fn outcome(&self) -> Outcome {
        let outcomes = self.0.iter().map(|command| command.outcome);
        outcomes.max().unwrap_or(Outcome::Done)
    }

    /// It does not copy the first text, which for a large DISPLAY is the only one.
    pub fn into_text(self) -> Bytes {
        let mut texts = self.0.into_iter().map(|command| command.text);
        let mut whole = texts.next().unwrap_or_default();
        whole.extend(texts);
        whole.into()
    }
}

/// What commands act on, besides the engine.
pub struct Commands {
    pub keys: Arc<KeyStore>,
    pub listeners: Arc<ListenerObjects>,
    pub routes: Arc<Routes>,
}

impl Commands {
    /// `script` is `None` if it was too long to read. The caller waits for a sync before it shows the output.
    pub async fn run_script(
        &self,
        engine: &Arc<SharedEngine>,
        peer: &Peer,
        script: Option<Bytes>,
        format: OutputFormat,
        first_line: u32,
    ) -> Result<ScriptOutput, Refusal> {
        check_may_run_mqsc(engine, peer)?;
        let Some(script) = script else {
            let text = format!(
                "The script has more than {MAX_SCRIPT} bytes. Send it in several requests."
            );
            return Err(Refusal::new(Reason::LIMIT_REACHED, text));
        };
        let script = String::from_utf8_lossy(&script);
        let mut outputs = Vec::new();
        let mut printed = 0;
        for statement in mqsc::split(&script, first_line) {
            if printed > MAX_OUTPUT {
                let line = statement.first_line;
                let remedy =
                    format!("Nothing was run from line {line}: send the rest in another request.");
                outputs.push(CommandOutput::too_long(&remedy, format));
                break;
            }
            let mut output = self.run_statement(engine, peer, &statement, format).await;
            if printed + output.text.len() > MAX_BODY as usize {
                output = CommandOutput::too_long("Display fewer objects or attributes.", format);
            }
            printed += output.text.len();
            outputs.push(output);
            tokio::task::yield_now().await;
        }
        Ok(ScriptOutput(outputs))
    }

    async fn run_statement(
        &self,
        engine: &Arc<SharedEngine>,
        peer: &Peer,
        statement: &Statement,
        format: OutputFormat,
    ) -> CommandOutput {
        match mqsc::parse(statement) {
            Ok(command @ (Command::Display(_) | Command::Dump)) => {
                display(engine, peer, command, format).await
            }
            Ok(command) => {
                let report = self
                    .run_command(engine, peer, &command, &statement.masked_text())
                    .await;
                CommandOutput::of(&report, format)
            }
            Err(report) => CommandOutput::of(&report, format),
        }
    }

    /// `text` is the command as the audit log is to show it.
    pub async fn run_command(
        &self,
        engine: &SharedEngine,
        peer: &Peer,
        command: &Command,
        text: &str,
    ) -> Report {
        let execute = |engine: &mut Engine| mqsc::execute(engine, peer, command);
        let executed = if command.changes_something() {
            engine.with_room(MAX_COMMAND_WRITE, execute).await
        } else {
            engine.with_engine(execute)
        };
        let report = match executed {
            Ok(report) => report,
            Err(command) => self
                .run_server_command(engine, command)
                .await
                .unwrap_or_else(Report::refused),
        };
        if report.reason.is_none() && command.changes_something() {
            let record = format!("By {peer}: {}", text.replace(char::is_control, " "));
            engine.with_engine(|engine| engine.audit(Level::Change, record));
        }
        report
    }

    /// Runs a command that the engine has authorised, and cannot carry out because it does no I/O.
    async fn run_server_command(
        &self,
        engine: &SharedEngine,
        command: &ServerCommand,
    ) -> Result<Report, Refusal> {
        let done = |id, message: String| Report::done(id, message, Vec::new());
        Ok(match command {
            ServerCommand::RefreshSecurity { keys } => {
                let note = self.refresh_security(engine, *keys).await?;
                Report::done("AMQ8560I", "Security is refreshed.", Vec::from_iter(note))
            }
            ServerCommand::StartListener(name) => {
                let state = self.listeners.start(engine, name).await?;
                done("AMQ8021I", format!("Listener {name} is {state}."))
            }
            ServerCommand::StopListener(name) => {
                self.listeners.stop(engine, name).await?;
                done("AMQ8706I", format!("Listener {name} is stopped."))
            }
            ServerCommand::PingChannel(name) => {
                done("AMQ8020I", self.ping_channel(engine, name).await?)
            }
            ServerCommand::PingQmgr => done(
                "AMQ8415I",
                format!("Queue manager {} answers.", engine.qmgr_name()),
            ),
        })
    }

    /// Does what REFRESH SECURITY does, for a signal, and logs the result.
    pub async fn reload(&self, engine: &SharedEngine) {
        match self.refresh_security(engine, true).await {
            Ok(note) => tracing::info!("Security is refreshed. {}", note.unwrap_or_default()),
            Err(why) => tracing::error!("{why}"),
        }
    }

    /// Returns a note for the administrator, if there is one.
    async fn refresh_security(
        &self,
        engine: &SharedEngine,
        reloads_keys: bool,
    ) -> Result<Option<String>, Refusal> {
        for user in engine.with_engine(|engine| engine.users_with_os_groups()) {
            look_up_groups(engine, user).await;
        }
        if reloads_keys {
            self.keys.refresh(&engine.port_settings()).await
        } else {
            Ok(None)
        }
    }

    async fn ping_channel(&self, engine: &SharedEngine, channel: &str) -> Result<String, Refusal> {
        let onward = engine.with_engine(|engine| engine.reach_partner(channel))?;
        let started = Instant::now();
        let steps = self.routes.ask(engine, onward, None, 0).await?;
        let took = started.elapsed();
        let partner = steps.first().map_or_else(String::new, |step| {
            format!("{} on {}", step.object, step.qmgr)
        });
        let mut message =
            format!("Ping of channel {channel} complete: {partner} answered in {took:.1?}.");
        if let Some(note) = steps.first().and_then(|step| step.note.as_ref()) {
            message += &format!(" {note}");
        }
        Ok(message)
    }
}

/// Where rights are enforced, each command checks its own. Elsewhere MQSC is only for administrators.
fn check_may_run_mqsc(engine: &SharedEngine, peer: &Peer) -> Result<(), Refusal> {
    if peer.administers {
        return Ok(());
    }
    engine.with_engine(|engine| {
        if engine.qmgr().enforces_rights {
            Ok(())
        } else {
            engine.require_administrator(peer, "run MQSC")
        }
    })
}

/// Runs a command that only reads. Its output may be long, so it is made off the threads that carry messages.
async fn display(
    engine: &Arc<SharedEngine>,
    peer: &Peer,
    command: Command,
    format: OutputFormat,
) -> CommandOutput {
    let engine = Arc::clone(engine);
    let peer = peer.clone();
    let rendering = tokio::task::spawn_blocking(move || {
        let report = mqsc::execute(&mut &*engine, &peer, &command).expect("DISPLAY needs no I/O");
        CommandOutput::of(&report, format)
    });
    let stopping =
        |_| CommandOutput::refused(Reason::Q_MGR_STOPPING, "The broker is stopping.", format);
    rendering.await.unwrap_or_else(stopping)
}
