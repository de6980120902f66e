//! Runs the MQSC that is put on the command queue, and answers on each command's reply-to queue.

use std::sync::Arc;

use bytes::Bytes;
use keelmq_protocol::limits::MAX_SCRIPT;
use keelmq_protocol::{Descriptor, Outcome, OutputFormat, Refusal};

use super::commands::{Commands, ScriptOutput};
use crate::engine::{Engine, Logged, Outgoing, Peer, Source};
use crate::fetch::FetchError;
use crate::journal::{Envelope, Origin};
use crate::mqsc::Report;
use crate::server::auth::look_up_groups;
use crate::server::connection::HOW_TO_DISCARD;
use crate::server::shared_engine::SharedEngine;

pub async fn run(commands: Arc<Commands>, engine: Arc<SharedEngine>) {
    loop {
        while let Some(message) = engine.with_engine(Engine::next_command) {
            serve(&commands, &engine, message).await;
        }
        engine.command_queue_changed().await;
    }
}

/// A message from the command queue.
struct Request {
    envelope: Box<Envelope>,
    /// `None` if it is too long.
    script: Option<Bytes>,
}

async fn serve(commands: &Commands, engine: &Arc<SharedEngine>, message: Outgoing) {
    let stored = message.stored;
    let Some(read) = read_once_synced(Arc::clone(engine), message).await else {
        return;
    };
    if let Err(error) = &read {
        tracing::error!("Set aside a command: {error}. {HOW_TO_DISCARD}");
    }
    let taken = engine
        .with_room(0, |engine| engine.take_command(stored, read.is_ok()))
        .await;
    let (Ok(Request { envelope, script }), Some(taken)) = (read, taken) else {
        return;
    };
    let peer = match envelope.origin {
        // A report or a reply is no command, and answering it could start an endless exchange.
        Origin::Broker => return,
        // The user name comes from another broker, so it carries no authority here.
        Origin::Channel => Peer::default(),
        origin => Peer::named(&envelope.user, origin == Origin::Administrator),
    };
    if !peer.administers && !peer.user.is_empty() {
        look_up_groups(engine, peer.user.to_string()).await;
    }
    let format = wanted_format(&envelope);
    let output = if envelope.origin == Origin::Channel {
        Err(engine.with_engine(|engine| {
            engine.deny("A command came through a channel, and so has no user.")
        }))
    } else {
        commands.run_script(engine, &peer, script, format, 1).await
    };
    let (descriptor, body) = reply_of(output, format);
    let length = body.len() as u64;
    engine
        .with_room(length, |engine| {
            engine.answer_command(&peer, &envelope, taken, descriptor, body)
        })
        .await;
}

fn wanted_format(envelope: &Envelope) -> OutputFormat {
    match envelope.properties.get("format") {
        Some(format) if format.eq_ignore_ascii_case("json") => OutputFormat::Json,
        _ => OutputFormat::Text,
    }
}

fn reply_of(output: Result<ScriptOutput, Refusal>, format: OutputFormat) -> (Descriptor, Bytes) {
    let outcome = match &output {
        Ok(output) if output.outcome() == Outcome::Done => "done",
        _ => "failed",
    };
    let content_type = match format {
        OutputFormat::Json => "application/json",
        OutputFormat::Text => "text/plain",
    };
    let descriptor = Descriptor {
        content_type: Some(content_type.into()),
        properties: [("outcome".into(), outcome.into())].into(),
        ..Descriptor::default()
    };
    let body = match output {
        Ok(output) => output.into_text(),
        Err(refusal) => Report::refused(refusal).render(format).into(),
    };
    (descriptor, body)
}

/// A command must not run before its own put is durable. `None` means that the log has closed.
async fn read_once_synced(
    engine: Arc<SharedEngine>,
    message: Outgoing,
) -> Option<Result<Request, FetchError>> {
    let reading = tokio::task::spawn_blocking(move || {
        engine.wait_for_sync().then(|| read(&engine, &message))
    });
    reading.await.ok()?
}

fn read(engine: &SharedEngine, message: &Outgoing) -> Result<Request, FetchError> {
    let fetch = |logged: &Logged| engine.read(std::slice::from_ref(logged)).remove(0);
    let (envelope, body) = match &message.content {
        Source::Memory(content) => (Box::new(content.envelope.clone()), content.body.clone()),
        Source::Log(logged) => fetch(logged)?.into_message(),
    };
    if message.length > MAX_SCRIPT {
        return Ok(Request {
            envelope,
            script: None,
        });
    }
    let mut script = Vec::from(body);
    for chunk in &message.chunks {
        match chunk {
            Source::Memory(bytes) => script.extend_from_slice(bytes),
            Source::Log(logged) => script.extend_from_slice(&fetch(logged)?.body),
        }
    }
    Ok(Request {
        envelope,
        script: Some(script.into()),
    })
}
