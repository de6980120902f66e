//! The findings about one queue.

use super::{LONG, SOON, finding};
use crate::objects::in_mqsc;
use crate::status::Severity::{self, Critical, Warning};
use crate::status::humanize::{count, size, time};
use crate::status::{Disk, Finding, LengthLimit, OFTEN_RETRIED, QueueStatus, Usage};

/// Fewer messages than this are no backlog, unless they are a tenth of MAXDEPTH.
const BACKLOG: u64 = 100;
/// Rates that differ by less than this share are taken for equal.
const NOISE: f64 = 0.02;

pub(super) fn findings(queue: &QueueStatus, disk: Option<Disk>) -> impl Iterator<Item = Finding> {
    let disk = disk.filter(|_| !queue.name.starts_with("SYSTEM."));
    [
        full(queue),
        growing(queue),
        long_wait(queue),
        unread_dead_letters(queue),
        stuck(queue),
        often_retried(queue),
        stalled_trigger(queue),
        length_limit(queue),
        outgrows(queue, disk),
    ]
    .into_iter()
    .flatten()
}

impl QueueStatus {
    fn finding(
        &self,
        severity: Severity,
        kind: &str,
        text: String,
        next_step: impl Into<String>,
    ) -> Finding {
        finding(severity, kind, &self.name, text, next_step)
    }

    /// The messages that it can hold, by MAXDEPTH and MAXFSIZE.
    fn capacity(&self) -> u64 {
        self.max_bytes
            .checked_div(self.mean_size)
            .filter(|_| self.max_bytes > 0)
            .map_or(self.max_depth, |fitting| fitting.min(self.max_depth))
    }

    /// False for the broker's own queues, such as event queues, which drop their oldest messages
    /// and so need no consumer.
    fn is_for_applications(&self) -> bool {
        !self.name.starts_with("SYSTEM.") || self.name.starts_with("SYSTEM.MANAGED.")
    }

    /// The next step for a queue with a backlog. Every consumer is busy then, so the rate out shows
    /// what each one can manage.
    fn how_to_keep_up(&self) -> String {
        let Self {
            rate_in,
            rate_out,
            max_rate,
            consumers,
            ..
        } = *self;
        match self.usage {
            _ if self.refuses_gets => {
                format!("Gets are off. Run ALTER QLOCAL({}) GET(ENABLED).", in_mqsc(&self.name))
            }
            Usage::Transmission if self.lacks_channel => {
                format!("No channel empties it. Define a sender with XMITQ({}).", in_mqsc(&self.name))
            }
            _ if self.delayed > self.ready && self.often_retried > 0 => format!(
                "Its handlers keep failing. See their last errors with `keelmq browse {} --json`.",
                self.name
            ),
            _ if self.delayed > self.ready => {
                "Most of its messages are not due yet. Raise MAXDEPTH, or shorten their delay or backoff."
                    .to_owned()
            }
            Usage::Transmission => "Look at its channel: start it, or raise its BATCHSZ.".to_owned(),
            Usage::DeadLetters => {
                format!("See why messages fail, with `keelmq browse {} --count 5`.", self.name)
            }
            _ if max_rate > 0 && rate_in > max_rate as f64 => {
                let handlers = self.consumer_time.as_ref().filter(|each| rate_in * each.p95 > 1.0).map(|each| {
                    format!(
                        " That rate would take {} handlers, at {} each.",
                        count((rate_in * each.p95).ceil()),
                        time(each.p95)
                    )
                });
                format!(
                    "No number of consumers can keep up, because MAXRATE({max_rate}) forbids {} a second.{} Raise it, or refuse the least valuable puts with MAXWAIT and SHEDPRTY.",
                    count(rate_in),
                    handlers.unwrap_or_default()
                )
            }
            _ if consumers == 0 => "Nobody reads it. Start its consumers.".to_owned(),
            _ if rate_out == 0.0 => format!(
                "Its consumers finish nothing. Look at them, and at DISPLAY QSTATUS({}).",
                in_mqsc(&self.name)
            ),
            _ if rate_in <= rate_out || self.arrivals_ended => "More consumers would drain it sooner.".to_owned(),
            _ => {
                let each = rate_out / consumers as f64;
                format!(
                    "Keeping up takes {} consumers, at {} a second each. It has {consumers}.",
                    count((rate_in / each).ceil()),
                    count(each)
                )
            }
        }
    }
}

fn full(queue: &QueueStatus) -> Option<Finding> {
    let text = || {
        format!(
            "{} is full, with {} messages, and refuses puts.",
            queue.name,
            count(queue.depth as f64)
        )
    };
    (queue.depth > 0 && queue.depth >= queue.capacity() && !queue.name.ends_with(".EVENT"))
        .then(|| queue.finding(Critical, "queue_full", text(), queue.how_to_keep_up()))
}

fn growing(queue: &QueueStatus) -> Option<Finding> {
    let growth = queue.rate_in - queue.rate_out;
    let room = queue.capacity().saturating_sub(queue.depth);
    let is_backlog = queue.ready + queue.delayed >= BACKLOG.min(queue.max_depth / 10).max(1);
    (queue.is_for_applications() && is_backlog && !queue.arrivals_ended && room > 0 && growth > NOISE * queue.rate_in).then(|| {
        let left = room as f64 / growth;
        let text = format!(
            "The backlog of {} grows by {} a second ({} in, {} out). It holds {}, and is full in {}.",
            queue.name,
            count(growth),
            count(queue.rate_in),
            count(queue.rate_out),
            count(queue.depth as f64),
            time(left)
        );
        queue.finding(
            if left < SOON { Critical } else { Warning },
            "backlog_grows",
            text,
            queue.how_to_keep_up(),
        )
    })
}

fn long_wait(queue: &QueueStatus) -> Option<Finding> {
    let name = &queue.name;
    let ready = queue.ready as f64;
    let text = match queue.rate_out {
        _ if queue.usage == Usage::DeadLetters || !queue.is_for_applications() || ready == 0.0 => {
            return None;
        }
        0.0 if queue.oldest_age > LONG => format!(
            "Nothing leaves {name}. It has {} ready, and the oldest has waited {}.",
            count(ready),
            time(queue.oldest_age)
        ),
        rate if rate > 0.0 && ready / rate > LONG => format!(
            "A new message on {name} can expect to wait {}: {} are ahead of it, and {} leave a second.",
            time(ready / rate),
            count(ready),
            count(rate)
        ),
        _ => return None,
    };
    Some(queue.finding(Warning, "long_wait", text, queue.how_to_keep_up()))
}

fn unread_dead_letters(queue: &QueueStatus) -> Option<Finding> {
    let is_read = queue.consumers > 0 && queue.expired == 0;
    if queue.usage != Usage::DeadLetters || queue.depth == 0 || is_read {
        return None;
    }
    let name = &queue.name;
    let text = format!(
        "{name} holds messages that failed, and that no consumer takes. It has {}, and the oldest came {} ago.",
        count(queue.depth as f64),
        time(queue.oldest_age)
    );
    let mut next_step = format!(
        "See why with `keelmq browse {name}`, fix the cause, and run `keelmq replay {name}`."
    );
    if queue.expired > 0 {
        next_step += &format!(
            " Those that have expired ({}) need --include-expired, or `keelmq discard {name}`.",
            count(queue.expired as f64)
        );
    }
    Some(queue.finding(Warning, "dead_letters", text, next_step))
}

fn stuck(queue: &QueueStatus) -> Option<Finding> {
    let name = &queue.name;
    (queue.stuck > 0).then(|| {
        let text = format!(
            "{name} has messages that are parked or damaged, which no consumer gets: {}.",
            count(queue.stuck as f64)
        );
        let mut steps = Vec::from_iter(queue.why_parked.clone());
        if queue.damaged > 0 {
            steps.push(format!(
                "Remove damaged ones with `keelmq discard {name} --damaged`."
            ));
        }
        if steps.is_empty() {
            steps.push(
                "Their backout queue takes them now, so they move within seconds.".to_owned(),
            );
        }
        queue.finding(Warning, "stuck_messages", text, steps.join(" "))
    })
}

fn often_retried(queue: &QueueStatus) -> Option<Finding> {
    let name = &queue.name;
    (queue.often_retried > 0).then(|| {
        let text = format!("{name} has messages that keep being retried, {OFTEN_RETRIED} times or more each: {}.", count(queue.often_retried as f64));
        let next_step = format!(
            "See their last errors with `keelmq browse {name} --json`, and fix what their handler waits for. To move such messages to the backout queue, run ALTER QLOCAL({}) RETRYLIM(n).",
            in_mqsc(name)
        );
        queue.finding(Warning, "keeps_retrying", text, next_step)
    })
}

fn stalled_trigger(queue: &QueueStatus) -> Option<Finding> {
    let text = || {
        format!(
            "The trigger of {} starts no worker, and it has {} ready.",
            queue.name,
            count(queue.ready as f64)
        )
    };
    queue
        .trigger_fault
        .as_ref()
        .map(|why| queue.finding(Warning, "trigger_stalled", text(), why))
}

fn length_limit(queue: &QueueStatus) -> Option<Finding> {
    let LengthLimit {
        object,
        limit,
        queue_limit,
    } = queue.narrower.as_ref()?;
    let text = format!(
        "{} takes bodies of {} bytes, but {object} lets only {} through.",
        queue.name,
        count(*queue_limit as f64),
        count(*limit as f64)
    );
    Some(queue.finding(
        Warning,
        "length_limit",
        text,
        format!("ALTER {object} MAXMSGL({queue_limit}). `keelmq route` also checks other brokers."),
    ))
}

/// Finds a queue that would fill the disk before it reaches its own limits. ALTER prints this
/// warning too.
pub fn outgrows(queue: &QueueStatus, disk: Option<Disk>) -> Option<Finding> {
    let needed = queue.capacity().saturating_mul(queue.mean_size);
    let room = disk?.free + queue.bytes;
    (needed > room).then(|| {
        let text = format!(
            "{} messages of {} on {} need {}, and the disk has room for {}. The disk would fill first, and refuse every queue's puts.",
            count(queue.capacity() as f64), size(queue.mean_size), queue.name, size(needed), size(room)
        );
        queue.finding(Warning, "exceeds_disk", text, format!("Add disk, or keep MAXDEPTH under {}.", room / queue.mean_size))
    })
}
