//! `keelmq export` and `keelmq copy`. Both read a page of messages at a time, and leave them on their queue.

use std::hash::{BuildHasher, RandomState};
use std::io::{BufWriter, Write};
use std::process::ExitCode;

use indicatif::ProgressBar;
use keelmq_client::{Browsed, Browser, Client, Depths, MessageId, MessageStanding, Queue};

use super::common::{NO_MESSAGE, print_notice, progress_bar};
use super::filters::{Filters, Pace};
use super::import::{Identity, Pipeline};
use super::locate::Target;
use crate::describe;

/// A copy ends after this many messages in a row that arrived after its start.
const MAX_NEWER: usize = 10_000;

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

/// The messages that were on the queue at the start. The target may lead back to it, and no copy must be copied.
struct Originals {
    hasher: RandomState,
    /// The hashes of their ids, in order. Several messages can have one id.
    hashes: Vec<u64>,
    is_taken: Vec<bool>,
}

impl Originals {
    async fn of(queue: &Queue, only: Option<MessageId>) -> anyhow::Result<Self> {
        let (hasher, mut hashes) = (RandomState::new(), Vec::new());
        let mut listing = queue.list().oldest_first();
        if let Some(id) = only {
            listing = listing.message_id(id);
        }
        while let Some(listed) = listing.next_message().await? {
            hashes.push(hasher.hash_one(listed.message.id));
        }
        hashes.sort_unstable();
        Ok(Self {
            hasher,
            is_taken: vec![false; hashes.len()],
            hashes,
        })
    }

    /// Returns true once for each of them.
    fn take(&mut self, id: MessageId) -> bool {
        let hash = self.hasher.hash_one(id);
        let start = self.hashes.partition_point(|other| *other < hash);
        let end = self.hashes.partition_point(|other| *other <= hash);
        let equal = &mut self.is_taken[start..end];
        let taken = equal.partition_point(|is_taken| *is_taken);
        equal.get_mut(taken).map(|next| *next = true).is_some()
    }
}

/// The messages that pass the filters.
struct Chosen<'a> {
    queue: Queue,
    browser: Browser,
    filters: &'a Filters,
    count: usize,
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
            progress: progress_bar(Some(depth)),
        })
    }

    /// Passes over newer messages, which are those that fail `is_original`.
    async fn next(
        &mut self,
        mut is_original: impl FnMut(MessageId) -> bool,
    ) -> anyhow::Result<Option<Browsed>> {
        // New messages come last, so a long run of them is the end, however fast more arrive.
        let mut newer = 0;
        while self.filters.count.is_none_or(|limit| self.count < limit)
            && newer < MAX_NEWER
            && let Some(message) = self.browser.next_message().await?
        {
            if !is_original(message.id()) {
                newer += 1;
                continue;
            }
            newer = 0;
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
    while let Some(message) = chosen.next(|_| true).await? {
        let mut object = describe::to_json(&message);
        describe::add_remainder(&mut object, &message);
        writeln!(out, "{object}")?;
    }
    out.flush()?;
    chosen.finish("Exported").await
}

pub async fn copy(args: CopyArgs, target: &Target) -> anyhow::Result<ExitCode> {
    let client = target.connect("copy").await?;
    let mut chosen = Chosen::open(&client, &args.source, &args.filters).await?;
    let mut originals = Originals::of(&chosen.queue, args.filters.msg_id).await?;
    let mut pipeline = Pipeline::open(&client, &args.target).await?;
    let (group_size, mut pace) = args.pace.groups(usize::MAX);
    let copying = async {
        while let Some(message) = chosen.next(|id| originals.take(id)).await? {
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
