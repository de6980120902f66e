//! The flags by which a command chooses among a queue's messages.

use std::time::Duration;

use keelmq_client::{Address, MessageId, Reason};
use tokio::time::{Interval, MissedTickBehavior};

use super::common::SelectorArg;

#[derive(clap::Args)]
pub struct Filters {
    /// Only dead letters with this reason, such as 2053 or Q_FULL
    #[arg(long, value_parser = parse_reason)]
    reason: Option<Reason>,
    /// Only the message with this id, which need not be a dead letter
    #[arg(long, value_name = "ID")]
    pub msg_id: Option<MessageId>,
    /// Only dead letters that were meant for this queue
    #[arg(long, value_name = "QUEUE")]
    meant_for: Option<String>,
    #[command(flatten)]
    pub selector: SelectorArg,
    /// At most N messages
    #[arg(long, value_name = "N")]
    pub count: Option<usize>,
}

impl Filters {
    /// Tests a message's reason and the queue that it was meant for, which only a dead letter has.
    pub fn pass(&self, dead_letter: Option<(Reason, &Address)>) -> bool {
        let (reason, intended) = dead_letter.unzip();
        let is_for = |wanted: Address| {
            intended.is_some_and(|intended| {
                *intended == wanted || (wanted.qmgr.is_none() && intended.queue == wanted.queue)
            })
        };
        self.reason.is_none_or(|wanted| reason == Some(wanted))
            && self
                .meant_for
                .as_deref()
                .map(Address::from)
                .is_none_or(is_for)
    }
}

#[derive(clap::Args)]
pub struct Pace {
    /// At most N messages a second
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// Say what would happen, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl Pace {
    /// Returns the size of a group, which is at most `largest`, and the clock by which groups go.
    pub fn groups(&self, largest: usize) -> (usize, Option<Interval>) {
        let Some(rate) = self.rate.filter(|_| !self.dry_run) else {
            return (largest, None);
        };
        let size = (rate as usize / 50).clamp(1, largest);
        let mut clock =
            tokio::time::interval(Duration::from_secs_f64(size as f64 / f64::from(rate)));
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        (size, Some(clock))
    }
}

pub fn parse_reason(text: &str) -> Result<Reason, &'static str> {
    let name = text.to_ascii_uppercase();
    let named = Reason::ALL
        .iter()
        .copied()
        .find(|reason| reason.name() == name.trim_start_matches("MQRC_"));
    named
        .or(text.parse().ok().map(Reason))
        .ok_or("write a reason's number or name, such as 2053 or Q_FULL")
}
