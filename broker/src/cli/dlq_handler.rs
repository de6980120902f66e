//! `keelmq dlq-handler`: deals with dead letters by a table of rules.
//!
//! Each action is one atomic step in the broker, so the handler can be killed at any time. Only its counts of attempts
//! are lost then.

mod attempts;
mod patterns;
mod table;

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use keelmq_client::{
    Client, Listed, MessageId, MessageRef, MessageStanding, OutputFormat, Queue, Received, Redrive,
    Refusal,
};
use keelmq_protocol::limits::MAX_REDRIVE;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::attempts::Attempts;
use self::patterns::Letter;
use self::table::{Table, Wait};
use super::child;
use super::common::print_notice;
use super::locate::Target;

/// How often the handler checks whether the queue's depth has changed.
const POLL: Duration = Duration::from_millis(250);
/// How often the queue is listed although its depth is the same, since one message may have come as another left.
const RELIST: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(
    after_help = "It prints one line for each message that it retries, forwards or discards. SIGTERM or Ctrl-C ends it."
)]
pub struct Args {
    /// The dead-letter queue [default: the table's INPUTQ, or the queue manager's DEADQ]
    queue: Option<String>,
    /// The table of rules, as IBM's runmqdlq reads it
    #[arg(long, value_name = "FILE")]
    rules: PathBuf,
    /// Only check the table. Needs no broker
    #[arg(long)]
    check: bool,
}

pub async fn run(args: Args, target: &Target) -> anyhow::Result<ExitCode> {
    let table = Table::read(&args.rules)?;
    if args.check {
        write!(std::io::stdout(), "{table}")?;
        return Ok(ExitCode::SUCCESS);
    }
    let client = target.connect("dlq-handler").await?;
    if let Some(wanted) = table.qmgr.as_ref().filter(|_| target.qmgr.is_none()) {
        ensure!(
            wanted == client.qmgr(),
            "Q_MGR_NAME_ERROR (2058): The table has INPUTQM({wanted}), and the broker that answered is {}. Choose one with --qmgr or --server.",
            client.qmgr()
        );
    }
    let name = match args.queue.or(table.queue.clone()) {
        Some(name) => name,
        None => dead_letter_queue(&client).await?,
    };
    let stop = CancellationToken::new();
    tokio::spawn(child::stop_on_signal(stop.clone())?);
    let mut handler = Handler {
        queue: client.queue(&name).await?,
        attempts: Attempts::new(table.retry_interval),
        table,
        descriptors: HashMap::new(),
        others: 0,
    };
    _ = super::systemd::notify(&[super::systemd::READY]);
    print_notice(format_args!("Handling the dead letters on {name}."));
    stop.run_until_cancelled(handler.run()).await.transpose()?;
    Ok(ExitCode::SUCCESS)
}

async fn dead_letter_queue(client: &Client) -> anyhow::Result<String> {
    let output = client
        .mqsc_with("DISPLAY QMGR DEADQ", OutputFormat::Json, 1)
        .await?;
    let report: serde_json::Value = serde_json::from_str(&output.text)?;
    let name = report["objects"][0]["deadq"]
        .as_str()
        .filter(|name| !name.is_empty());
    name.map(str::to_owned)
        .context("the queue manager has no DEADQ, or this user may not display it. Name the queue, here or with INPUTQ")
}

struct Handler {
    queue: Queue,
    table: Table,
    attempts: Attempts,
    /// The descriptors of messages that share an id, by stored number. They are kept for one pass.
    descriptors: HashMap<u64, Received>,
    /// How many messages in the last pass were not dead letters. A rise is reported.
    others: u64,
}

/// A message whose attempt is due, and the index of its rule.
struct Due {
    listed: Listed,
    rule: usize,
    action: Result<Redrive, Refusal>,
}

impl Handler {
    async fn run(&mut self) -> anyhow::Result<()> {
        let mut last_work = Instant::now();
        loop {
            let started = Instant::now();
            let depths = self.queue.depths().await?;
            if self.pass().await? {
                last_work = Instant::now();
                continue;
            }
            let next_attempt = self.attempts.next_due();
            let end = match self.table.wait {
                Wait::For(time) if next_attempt.is_none() => Some(last_work + time),
                _ => None,
            };
            if end.is_some_and(|end| end <= Instant::now()) {
                return Ok(());
            }
            // A deep queue of ignored messages must not keep the broker busy with listings.
            tokio::time::sleep(started.elapsed() * 4).await;
            let deadline = next_attempt
                .into_iter()
                .chain(end)
                .fold(Instant::now() + RELIST, Instant::min);
            while Instant::now() < deadline && self.queue.depths().await? == depths {
                tokio::time::sleep_until(deadline.min(Instant::now() + POLL)).await;
            }
        }
    }

    /// Makes each attempt that is due. Returns whether there was any.
    async fn pass(&mut self) -> anyhow::Result<bool> {
        let mut due = Vec::new();
        let mut others = 0;
        let mut listing = self.queue.list();
        self.attempts.begin_pass();
        while let Some(listed) = listing.next_message().await? {
            if listed.dead_letter.is_none() {
                others += 1;
            } else if listed.standing != MessageStanding::Held {
                due.extend(self.next_attempt(listed).await?);
            }
        }
        self.attempts.end_pass();
        self.descriptors.clear();
        if std::mem::replace(&mut self.others, others) < others {
            print_notice(format_args!(
                "Left alone, because they are not dead letters: {others}."
            ));
        }
        // The broker writes one audit record for each request, and each discard must have its own.
        let share_request = |first: &Due, second: &Due| {
            first.action == second.action && first.action != Ok(Redrive::Discard)
        };
        for group in due
            .chunk_by(share_request)
            .flat_map(|run| run.chunks(MAX_REDRIVE))
        {
            self.attempt(group).await?;
        }
        Ok(!due.is_empty())
    }

    async fn next_attempt(&mut self, listed: Listed) -> anyhow::Result<Option<Due>> {
        let Some(first_rule) = self.attempts.due_from(&listed) else {
            return Ok(None);
        };
        let message = if self.table.needs_descriptors() {
            let Some(message) = self.descriptor_of(&listed).await? else {
                return Ok(None);
            };
            Some(message)
        } else {
            None
        };
        let (reason, intended) = listed
            .dead_letter
            .as_ref()
            .expect("only dead letters come here");
        let letter = Letter {
            reason: *reason,
            intended,
            message: message.as_ref(),
            qmgr: self.queue.client().qmgr(),
        };
        let found = self
            .table
            .find(&letter, first_rule)
            .and_then(|(index, rule)| Some((index, rule.action.for_letter(&letter)?)));
        let Some((rule, action)) = found else {
            self.attempts.ignore(&listed);
            return Ok(None);
        };
        Ok(Some(Due {
            listed,
            rule,
            action,
        }))
    }

    /// None if the message has left the queue, or if its copies changed meanwhile. The next pass then looks again.
    async fn descriptor_of(&mut self, listed: &Listed) -> anyhow::Result<Option<Received>> {
        let MessageRef { id, stored } = listed.message;
        if let Some(known) = self.descriptors.remove(&stored) {
            return Ok(Some(known));
        }
        let mut copies = self.browse(id).await?;
        if copies.len() <= 1 {
            return Ok(copies.pop());
        }
        // Only a listing tells messages with one id apart, and it has them in the same order as a browse.
        let before = self.list(id).await?;
        let copies = self.browse(id).await?;
        if copies.len() == before.len() && self.list(id).await? == before {
            self.descriptors.extend(before.into_iter().zip(copies));
        }
        Ok(self.descriptors.remove(&stored))
    }

    async fn browse(&self, id: MessageId) -> anyhow::Result<Vec<Received>> {
        let mut browser = self.queue.browse().message_id(id).without_bodies();
        let mut copies = Vec::new();
        while let Some(message) = browser.next_message().await? {
            copies.push(Received::clone(&message));
        }
        Ok(copies)
    }

    /// The stored numbers of the messages with this id that a browse shows.
    async fn list(&self, id: MessageId) -> anyhow::Result<Vec<u64>> {
        let mut listing = self.queue.list().message_id(id);
        let mut numbers = Vec::new();
        while let Some(listed) = listing.next_message().await? {
            if listed.standing != MessageStanding::Damaged {
                numbers.push(listed.message.stored);
            }
        }
        Ok(numbers)
    }

    /// Makes one attempt for each message of the group. They must all have the same action.
    async fn attempt(&mut self, group: &[Due]) -> anyhow::Result<()> {
        let messages: Vec<_> = group.iter().map(|due| due.listed.message).collect();
        let refusals = match &group[0].action {
            Err(why) => vec![Some(why.clone()); group.len()],
            Ok(action) => match self.queue.redrive_listed(&messages, action).await {
                // The next listing shows what became of them.
                Err(keelmq_client::Error::OutcomeUnknown(_)) => return Ok(()),
                refusals => refusals?,
            },
        };
        for (due, refusal) in group.iter().zip(refusals) {
            let rule = &self.table.rules[due.rule];
            let is_last =
                self.attempts
                    .count(&due.listed, due.rule, rule.attempts, refusal.is_none());
            let (reason, intended) = due
                .listed
                .dead_letter
                .as_ref()
                .expect("only dead letters come here");
            let what = format!(
                "{}, meant for {intended} with {reason}, by the rule on line {}",
                due.listed.message.id, rule.line
            );
            match (refusal, &due.action) {
                (None, Ok(Redrive::Discard)) => writeln!(std::io::stdout(), "Discarded {what}.")?,
                (None, Ok(action)) if let Some(to) = action.address() => {
                    writeln!(std::io::stdout(), "Forwarded {what}, to {to}.")?
                }
                (None, _) => writeln!(std::io::stdout(), "Retried {what}.")?,
                (Some(why), _) if is_last => print_notice(format_args!(
                    "Attempt {0} of {0} failed for {what}: {why}",
                    rule.attempts
                )),
                (Some(_), _) => {}
            }
        }
        Ok(())
    }
}
