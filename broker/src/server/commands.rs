//! Runs the MQSC of one request. Parsing and rendering happen outside the engine's lock.

use bytes::Bytes;
use keelmq_protocol::limits::MAX_BODY;
use keelmq_protocol::{Outcome, OutputFormat, Reason, Refusal, Response};

use super::shared::Shared;
use crate::engine::Peer;
use crate::mqsc::{self, Report};

/// Once a script has printed this much, its remaining commands are not run.
const MAX_OUTPUT: usize = 16 << 20;

pub async fn run(
    shared: &Shared,
    peer: &Peer,
    script: &[u8],
    format: OutputFormat,
    first_line: u32,
) -> Result<(Response, Bytes), Refusal> {
    if !peer.administers {
        let who =
            if peer.user.is_empty() { "A client on TCP".to_owned() } else { format!("User {}", peer.user) };
        let text = format!(
            "{who} may not run MQSC. Connect with --server unix:DATA/keelmq.sock, as root or as the broker's user."
        );
        return Err(Refusal::new(Reason::NOT_AUTHORIZED, text));
    }
    let script = std::str::from_utf8(script)
        .map_err(|error| Refusal::new(Reason::COMMAND_SYNTAX, format!("MQSC must be UTF-8: {error}.")))?;
    let too_much = |what: &str| {
        Report::refused(Refusal::new(Reason::LIMIT_REACHED, format!("The output is too long. {what}")))
    };
    let (mut outcome, mut output) = (Outcome::Done, String::new());
    for statement in mqsc::split(script, first_line) {
        let stop = output.len() > MAX_OUTPUT;
        let mut report = match mqsc::parse(&statement) {
            _ if stop => too_much(&format!(
                "Nothing was run from line {}: send the rest in another request.",
                statement.first_line
            )),
            Ok(command) => shared.with_engine(|engine| mqsc::execute(engine, &command)),
            Err(report) => *report,
        };
        let mut text = report.render(format);
        if output.len() + text.len() > MAX_BODY as usize {
            report = too_much("Display fewer objects or attributes.");
            text = report.render(format);
        }
        outcome = outcome.max(report.outcome());
        output.push_str(&text);
        if stop {
            break;
        }
        tokio::task::yield_now().await;
    }
    Ok((Response::Output { outcome }, output.into()))
}
