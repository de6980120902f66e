//! The two questions that every member of a group answers, with or without an engine: its status, and a switch.
//!
//! A follower has no users or rights to consult. So anybody who reaches the port may read the status, which holds
//! nothing of the queue manager, and only root and the broker's own user on the member's host may switch.

use keelmq_protocol::{Outbound, Outcome, Reason, Refusal, Response};

use super::wire::{Socket, Wire};
use crate::server::acceptor::RemotePeer;
use crate::server::port::SessionPort;
use crate::status::GroupReport;

pub enum Question {
    Status,
    Switch(Option<String>),
}

pub async fn answer<S: Socket>(
    wire: Wire<S>,
    port: &SessionPort,
    peer: &RemotePeer,
    number: u64,
    question: Question,
) {
    let mut last = Outbound::default();
    match report_after(port, peer, question).await {
        Ok(report) => {
            let json = serde_json::to_vec(&report).expect("the status is plain data");
            let outcome = Outcome::Done;
            last.push(number, &Response::Output { outcome }, json.into());
        }
        Err(refusal) => last.push_start(number, &Response::Refused { refusal }, 0),
    }
    wire.close(last).await;
}

async fn report_after(
    port: &SessionPort,
    peer: &RemotePeer,
    question: Question,
) -> Result<GroupReport, Refusal> {
    let group = port.handle().group().ok_or_else(|| {
        let text = "This broker is not a member of a group. Its configuration has no `members`.";
        Refusal::new(Reason::FUNCTION_NOT_SUPPORTED, text)
    })?;
    if let Question::Switch(to) = question {
        if !peer.is_broker_owner() {
            let text = "Only root and the broker's own user may switch, on the host of any member.";
            port.log_denial(format_args!("Refused a switch to {}. {text}", peer.origin));
            return Err(Refusal::new(Reason::NOT_AUTHORIZED, text));
        }
        tracing::info!("A switch is asked for by {}.", peer.origin);
        let switched = group.switch(to).await;
        switched.map_err(|why| Refusal::new(Reason::SWITCH_FAILED, why))?;
    }
    Ok(GroupReport::of(group.member.status()))
}
