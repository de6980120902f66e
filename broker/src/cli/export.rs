//! `keelmq export` and `keelmq copy`. Both read a page of messages at a time, and leave them on their queue.

use std::io::{BufWriter, Write};
use std::process::ExitCode;

use indicatif::ProgressBar;
use keelmq_client::{Browsed, Browser, Client, Depths, MessageStanding, Queue};

use super::common::{NO_MESSAGE, print_notice, progress_bar};
use super::filters::{Filters, Pace};
use super::import::{Identity, Pipeline};
use super::locate::Target;
use crate::describe;

#[derive(clap::Args)]
#[command(after_help = "It prints one JSON object for each message.")]
pub struct Args {
    /// The queue. Names are case-sensitive
    queue: String,
    #[command(flatten)]
    filters: Filters,
}

#[derive(clap::Args)]
pub struct CopyArgs {
    /// The queue that holds the messages
    source: String,
    /// The queue that gets the copies, or QUEUE@QMGR
    target: String,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    pace: Pace,
    #[command(flatten)]
    identity: Identity,
}

/// The messages that pass the filters.
struct Chosen<'a> {
    queue: Queue,
    browser: Browser,
    filters: &'a Filters,
    count: usize,
    /// The messages on the queue at the start.
    depth: u64,
    progress: ProgressBar,
}

impl<'a> Chosen<'a> {
    async fn open(client: &Client, name: &str, filters: &'a Filters) -> anyhow::Result<Self> {
        let queue = client.queue(name).await?;
        let Depths {
            ready,
            held,
            delayed,
            blocked,
            parked,
        } = queue.depths().await?;
        let depth = ready + held + delayed + blocked + parked;
        let mut browser = filters
            .selector
            .open(client, name)
            .await?
            .browse()
            .oldest_first();
        if let Some(id) = filters.msg_id {
            browser = browser.message_id(id);
        }
        Ok(Self {
            queue,
            browser,
            filters,
            count: 0,
            depth,
            progress: progress_bar(Some(depth)),
        })
    }

    async fn next(&mut self) -> anyhow::Result<Option<Browsed>> {
        while self.filters.count.is_none_or(|limit| self.count < limit)
            && let Some(message) = self.browser.next_message().await?
        {
            self.progress.inc(1);
            if self.filters.pass(
                message
                    .dead_letter()
                    .map(|letter| (letter.cause.reason, &letter.intended)),
            ) {
                self.count += 1;
                return Ok(Some(message));
            }
        }
        Ok(None)
    }

    /// How many messages pass the filters now.
    async fn count_all(mut self) -> anyhow::Result<u64> {
        if self.filters.pass_all() {
            return Ok(self.depth);
        }
        self.browser = self.browser.without_bodies();
        while self.next().await?.is_some() {}
        self.progress.finish_and_clear();
        Ok(self.count as u64)
    }

    /// A browse passes over damaged messages, so a listing has to count them.
    async fn finish(&self, verb: &str) -> anyhow::Result<ExitCode> {
        self.progress.finish_and_clear();
        let plural = if self.count == 1 { "" } else { "s" };
        _ = writeln!(std::io::stderr(), "{verb} {} message{plural}.", self.count);
        let mut listing = self.queue.list();
        if let Some(id) = self.filters.msg_id {
            listing = listing.message_id(id);
        }
        let mut damaged = 0;
        while let Some(listed) = listing.next_message().await? {
            damaged += u64::from(listed.standing == MessageStanding::Damaged);
        }
        anyhow::ensure!(
            damaged == 0,
            "Left out, because they are damaged on disk: {damaged}. `keelmq discard --damaged --dry-run` names them."
        );
        Ok(if self.count == 0 && self.filters.msg_id.is_some() {
            NO_MESSAGE.into()
        } else {
            ExitCode::SUCCESS
        })
    }
}

pub async fn run(args: Args, target: &Target) -> anyhow::Result<ExitCode> {
    let client = target.connect("export").await?;
    let mut chosen = Chosen::open(&client, &args.queue, &args.filters).await?;
    let mut out = BufWriter::new(std::io::stdout());
    while let Some(message) = chosen.next().await? {
        let mut object = describe::to_json(&message);
        describe::add_remainder(&mut object, &message);
        writeln!(out, "{object}")?;
    }
    out.flush()?;
    chosen.finish("Exported").await
}

pub async fn copy(args: CopyArgs, target: &Target) -> anyhow::Result<ExitCode> {
    let client = target.connect("copy").await?;
    // The target may lead back to the source, so copy no more messages than were chosen at the start.
    let counting = Chosen::open(&client, &args.source, &args.filters).await?;
    let most = counting.count_all().await?;
    let mut chosen = Chosen::open(&client, &args.source, &args.filters).await?;
    let mut pipeline = Pipeline::open(&client, &args.target).await?;
    let (group_size, mut pace) = args.pace.groups(usize::MAX);
    let copying = async {
        while (chosen.count as u64) < most
            && let Some(message) = chosen.next().await?
        {
            if let Some(pace) = pace
                .as_mut()
                .filter(|_| (chosen.count - 1).is_multiple_of(group_size))
            {
                pace.tick().await;
            }
            if !args.pace.dry_run {
                pipeline
                    .send(
                        format!("message {}", message.id()),
                        args.identity.message_of(&message),
                    )
                    .await?;
            }
        }
        Ok(())
    };
    let result = copying.await;
    if let Err(error) = pipeline.finish(result).await {
        chosen.progress.finish_and_clear();
        print_notice(format_args!(
            "Copied {} messages, and stopped.",
            pipeline.stored
        ));
        return Err(error);
    }
    let verb = if args.pace.dry_run {
        "Would copy"
    } else {
        "Copied"
    };
    chosen.finish(verb).await
}
