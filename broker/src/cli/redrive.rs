//! `keelmq replay`, `discard` and `move`.
//!
//! The messages are listed before any is touched, so a replay ends even if they come straight back.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use futures_util::StreamExt;
use keelmq_client::{
    Address, MessageId, MessageRef, MessageStanding, Queue, Reason, Redrive, Refusal, RouteStep,
};
use keelmq_protocol::limits::MAX_REDRIVE;

use super::common::{NO_MESSAGE, print_notice, progress_bar};
use super::filters::{Filters, Pace};
use super::locate::Target;

#[derive(clap::Args)]
#[command(
    after_help = "It prints the id of each message that it dealt with. Exit status 1 means that some stay."
)]
pub struct Args {
    /// The queue that holds the dead letters
    queue: String,
    #[command(flatten)]
    filters: Filters,
    /// Only the messages that are damaged on disk, which can only be discarded
    #[arg(long)]
    damaged: bool,
    #[command(flatten)]
    pace: Pace,
}

#[derive(clap::Args)]
pub struct ReplayArgs {
    #[command(flatten)]
    selection: Args,
    /// Move them to this queue, or QUEUE@QMGR, in place of the one that each was meant for
    #[arg(long, value_name = "QUEUE")]
    to: Option<String>,
    /// Replay those that have expired too. They then have no expiry
    #[arg(long)]
    include_expired: bool,
}

#[derive(clap::Args)]
#[command(
    after_help = "It prints the id of each message that it moved. Exit status 1 means that some stay."
)]
pub struct MoveArgs {
    /// The queue that holds the messages
    source: String,
    /// The queue that gets them, or QUEUE@QMGR
    target: String,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    pace: Pace,
}

pub async fn move_messages(args: MoveArgs, target: &Target) -> anyhow::Result<ExitCode> {
    let job = Job {
        verb: "move",
        action: Redrive::Forward(args.target.into()),
        skips_expired: false,
    };
    let selection = Args {
        queue: args.source,
        filters: args.filters,
        damaged: false,
        pace: args.pace,
    };
    run(&selection, &job, target).await
}

pub async fn replay(args: ReplayArgs, target: &Target) -> anyhow::Result<ExitCode> {
    let action = match args.to {
        Some(to) if args.include_expired => Redrive::MoveToEvenIfExpired(to.into()),
        Some(to) => Redrive::MoveTo(to.into()),
        None if args.include_expired => Redrive::ReplayEvenIfExpired,
        None => Redrive::Replay,
    };
    let job = Job {
        verb: "replay",
        action,
        skips_expired: !args.include_expired,
    };
    run(&args.selection, &job, target).await
}

pub async fn discard(args: Args, target: &Target) -> anyhow::Result<ExitCode> {
    let job = Job {
        verb: "discard",
        action: Redrive::Discard,
        skips_expired: false,
    };
    run(&args, &job, target).await
}

struct Job {
    verb: &'static str,
    action: Redrive,
    skips_expired: bool,
}

#[derive(Clone, Copy)]
struct Chosen {
    message: MessageRef,
    length: u32,
    /// An index into [`Listing::destinations`].
    destination: usize,
}

struct Destination {
    /// None for a discard, and for a parked message, which stays on its queue.
    address: Option<Address>,
    /// What a message passes after this broker has taken it.
    onward: Vec<RouteStep>,
}

impl Destination {
    /// It takes a connection of its own, because a partner that is silent would hold up all later requests.
    async fn trace(&mut self, target: &Target) -> anyhow::Result<()> {
        let Some(address) = &self.address else {
            return Ok(());
        };
        let client = target.connect("route").await?;
        let mut steps = client.route(address.clone()).await?;
        _ = client.close().await;
        let local_queue = steps
            .iter()
            .position(|step| step.object.starts_with("QLOCAL"));
        self.onward = steps.split_off(local_queue.map_or(steps.len(), |index| index + 1));
        Ok(())
    }

    /// Why a message would become a dead letter again further on. The broker checks only its own queues.
    fn refusal(&self, length: u32) -> Option<Refusal> {
        const DEAD_LETTERED: [Reason; 4] = [
            Reason::UNKNOWN_OBJECT_NAME,
            Reason::UNKNOWN_REMOTE_Q_MGR,
            Reason::PUT_INHIBITED,
            Reason::HOP_LIMIT_REACHED,
        ];
        self.onward.iter().filter(|step| !step.optional).find_map(|step| {
            let RouteStep { qmgr, object, .. } = step;
            if step.is_too_small_for(length.into()) {
                let text = format!(
                    "A body of {length} bytes would fail again at {object} on {qmgr}. Raise its MAXMSGL first."
                );
                return Some(Refusal::new(step.reason_if_too_long(), text));
            }
            let problem = step.problem.as_ref().filter(|problem| DEAD_LETTERED.contains(&problem.reason))?;
            Some(Refusal::new(problem.reason, format!("It would fail again on {qmgr}. {}", problem.text)))
        })
    }
}

#[derive(Default)]
struct Listing {
    messages: Vec<Chosen>,
    destinations: Vec<Destination>,
    /// How many messages were passed over because they are not dead letters.
    others: u64,
    /// How many were passed over because they have expired.
    expired: u64,
}

/// The first release has no `List` request, and closes the connection when it gets one. Both
/// releases speak the same protocol version, so only the refusal's text shows this.
fn explain_old_broker(error: keelmq_client::Error) -> anyhow::Error {
    let is_old_broker =
        error.reason() == Reason::PROTOCOL_ERROR && error.to_string().contains("is unknown");
    let error = anyhow::Error::from(error);
    if is_old_broker {
        error.context("the broker is older than this command, and cannot list messages for it. Nothing was changed. Upgrade the broker, and run this again")
    } else {
        error
    }
}

/// The stored numbers of the messages that match. A browse gives only ids, which copies of a publication share, so
/// an id counts only if every message that has it matches.
async fn selected_messages(queue: &Queue, selector: &str) -> anyhow::Result<HashSet<u64>> {
    let mut by_id = HashMap::<MessageId, (Vec<u64>, usize)>::new();
    let mut listing = queue.list();
    while let Some(listed) = listing.next_message().await.map_err(explain_old_broker)? {
        if listed.standing != MessageStanding::Damaged {
            by_id
                .entry(listed.message.id)
                .or_default()
                .0
                .push(listed.message.stored);
        }
    }
    let mut browser = queue.select(selector).await?.browse().without_bodies();
    while let Some(message) = browser.next_message().await? {
        by_id.entry(message.id()).or_default().1 += 1;
    }
    let mut selected = HashSet::new();
    for (id, (stored, matches)) in by_id {
        if matches >= stored.len() {
            selected.extend(stored);
        } else if matches > 0 {
            print_notice(format_args!(
                "Several messages have the id {id}, and only some match. They all stay."
            ));
        }
    }
    Ok(selected)
}

async fn list(queue: &Queue, args: &Args, job: &Job) -> anyhow::Result<Listing> {
    let selected = match &args.filters.selector.selector {
        Some(selector) => Some(selected_messages(queue, selector).await?),
        None => None,
    };
    let mut on_queue = queue.list();
    // The target puts each message last in its priority and its key, so a key's order survives only this way.
    if matches!(job.action, Redrive::Forward(_)) {
        on_queue = on_queue.oldest_first();
    }
    if let Some(id) = args.filters.msg_id {
        on_queue = on_queue.message_id(id);
    }
    let mut listing = Listing::default();
    let mut indexes = BTreeMap::<Option<Address>, usize>::new();
    let takes_all =
        matches!(job.action, Redrive::Forward(_)) || args.damaged || args.filters.msg_id.is_some();
    while args
        .filters
        .count
        .is_none_or(|count| listing.messages.len() < count)
    {
        let Some(listed) = on_queue.next_message().await.map_err(explain_old_broker)? else {
            break;
        };
        if selected
            .as_ref()
            .is_some_and(|selected| !selected.contains(&listed.message.stored))
        {
            continue;
        }
        let dead_letter = listed
            .dead_letter
            .as_ref()
            .map(|(reason, intended)| (*reason, intended));
        let is_parked = listed.standing == MessageStanding::Parked;
        if args.damaged && listed.standing != MessageStanding::Damaged {
            continue;
        }
        if dead_letter.is_none() && !is_parked && !takes_all {
            listing.others += 1;
        } else if args.filters.pass(dead_letter) {
            if listed.expired && job.skips_expired {
                listing.expired += 1;
                continue;
            }
            let address = match &job.action {
                Redrive::Replay | Redrive::ReplayEvenIfExpired => {
                    dead_letter.map(|(_, intended)| intended.clone())
                }
                action => action.address().cloned(),
            };
            let destination = *indexes
                .entry(address.clone())
                .or_insert(listing.destinations.len());
            if destination == listing.destinations.len() {
                listing.destinations.push(Destination {
                    address,
                    onward: Vec::new(),
                });
            }
            listing.messages.push(Chosen {
                message: listed.message,
                length: listed.length,
                destination,
            });
        }
    }
    Ok(listing)
}

/// Follows the routes, and says which of them it could not follow in time.
async fn trace_all(destinations: &mut [Destination], target: &Target) {
    const AT_ONCE: usize = 8;
    const TIMEOUT: Duration = Duration::from_secs(3);
    let trace = async |destination: &mut Destination| {
        let traced = tokio::time::timeout(TIMEOUT, destination.trace(target)).await;
        if let Some(address) = &destination.address
            && !matches!(traced, Ok(Ok(())))
        {
            print_notice(format_args!(
                "The route to {address} could not be checked beyond this broker."
            ));
        }
    };
    futures_util::stream::iter(destinations)
        .for_each_concurrent(AT_ONCE, trace)
        .await;
}

/// What became of the chosen messages so far.
#[derive(Default)]
struct Results {
    done: u64,
    /// By destination and reason code: the first refusal, and how many messages stay for it.
    staying: BTreeMap<(usize, u16), (Refusal, u64)>,
}

impl Results {
    /// Counts a message as staying if its destination has already refused one for lack of room.
    /// Trying it could find room there by now, and it would then overtake the earlier message.
    fn skip_if_blocked(&mut self, destination: usize) -> bool {
        for reason in [
            Reason::Q_FULL,
            Reason::Q_SPACE_NOT_AVAILABLE,
            Reason::PUT_INHIBITED,
        ] {
            if let Some((_, count)) = self.staying.get_mut(&(destination, reason.0)) {
                *count += 1;
                return true;
            }
        }
        false
    }

    fn add_refusal(&mut self, destination: usize, refusal: Refusal) {
        let key = (destination, refusal.reason.0);
        let (_, count) = self.staying.entry(key).or_insert((refusal, 0));
        *count += 1;
    }
}

async fn run(args: &Args, job: &Job, target: &Target) -> anyhow::Result<ExitCode> {
    let client = target.connect(job.verb).await?;
    let queue = client.queue(&args.queue).await?;
    let mut listing = list(&queue, args, job).await?;
    trace_all(&mut listing.destinations, target).await;
    let results = redrive(&queue, args, &job.action, &listing).await?;
    _ = client.close().await;

    print_summary(args, job.verb, &listing, &results)?;
    Ok(
        if listing.messages.is_empty() && args.filters.msg_id.is_some() {
            NO_MESSAGE.into()
        } else if results.staying.is_empty() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        },
    )
}

/// Sends the listed messages to the broker in groups, at `--rate`, and prints each one that is done.
async fn redrive(
    queue: &Queue,
    args: &Args,
    action: &Redrive,
    listing: &Listing,
) -> anyhow::Result<Results> {
    let progress = progress_bar(Some(listing.messages.len() as u64));
    let (group_size, mut pace) = args.pace.groups(MAX_REDRIVE);
    let mut results = Results::default();
    for group in listing.messages.chunks(group_size) {
        let mut to_try = Vec::new();
        for chosen in group {
            if let Some(refusal) = listing.destinations[chosen.destination].refusal(chosen.length) {
                results.add_refusal(chosen.destination, refusal);
            } else if !results.skip_if_blocked(chosen.destination) {
                to_try.push(*chosen);
            }
        }
        if let Some(pace) = &mut pace
            && !to_try.is_empty()
        {
            pace.tick().await;
        }
        let chosen: Vec<MessageRef> = to_try.iter().map(|chosen| chosen.message).collect();
        let refusals = if args.pace.dry_run {
            queue.check_redrive_listed(&chosen, action).await?
        } else {
            queue.redrive_listed(&chosen, action).await?
        };
        let mut lines = String::new();
        for (
            Chosen {
                message,
                destination,
                ..
            },
            refusal,
        ) in to_try.into_iter().zip(refusals)
        {
            match refusal {
                Some(refusal) => results.add_refusal(destination, refusal),
                None => {
                    lines += &match &listing.destinations[destination].address {
                        Some(address) => format!("{} {address}\n", message.id),
                        None => format!("{}\n", message.id),
                    };
                    results.done += 1;
                }
            }
        }
        progress.suspend(|| std::io::stdout().write_all(lines.as_bytes()))?;
        progress.inc(group.len() as u64);
    }
    progress.finish_and_clear();
    Ok(results)
}

fn print_summary(
    args: &Args,
    verb: &str,
    listing: &Listing,
    results: &Results,
) -> std::io::Result<()> {
    let mut err = std::io::stderr().lock();
    let action = if args.pace.dry_run {
        format!("Would {verb}")
    } else {
        format!(
            "{}{}ed",
            verb[..1].to_uppercase(),
            verb[1..].trim_end_matches('e')
        )
    };
    writeln!(
        err,
        "{action} {} of {} matching messages.",
        results.done,
        listing.messages.len()
    )?;
    if listing.others > 0 {
        writeln!(
            err,
            "Left alone, because they are not dead letters: {}.",
            listing.others
        )?;
    }
    if listing.expired > 0 {
        writeln!(
            err,
            "Left alone, because they have expired: {}. Discard them, or add --include-expired.",
            listing.expired
        )?;
    }
    for (refusal, count) in results.staying.values() {
        writeln!(err, "Staying: {count}, because of {refusal}")?;
    }
    Ok(())
}
