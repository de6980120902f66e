//! Turns the metrics into findings: what is wrong, and what to do about it.

pub mod access;
pub mod group;
mod queues;

pub use queues::outgrows;

use super::Severity::{self, Critical, Note, Warning};
use super::humanize::{count, size, time};
use super::{BlockingSubscription, ChannelStatus, Disk, Finding, Status, UnitOwner, UnitStatus};
use crate::objects::in_mqsc;

/// A queue or a disk that will be full within this many seconds is critical.
const SOON: f64 = 600.0;
/// A wait, or a unit of work, that lasts longer than this many seconds is reported.
const LONG: f64 = 60.0;

fn finding(
    severity: Severity,
    kind: &str,
    subject: &str,
    text: String,
    next_step: impl Into<String>,
) -> Finding {
    Finding {
        severity,
        kind: kind.to_owned(),
        subject: subject.to_owned(),
        text,
        next_step: next_step.into(),
    }
}

pub fn findings(status: &Status) -> Vec<Finding> {
    let mut all = of_qmgr(status);
    all.extend(access::findings(status));
    all.extend(status.group.iter().flat_map(group::findings));
    for queue in &status.queues {
        all.extend(queues::findings(queue, status.disk));
    }
    all.extend(status.channels.iter().filter_map(stopped_channel));
    all.extend(status.blocking_subscriptions.iter().map(blocked_topic));
    all.extend(status.units.iter().filter_map(long_unit));
    all.sort_by_key(|finding| finding.severity);
    all
}

fn of_disk(status: &Status) -> Vec<Finding> {
    let qmgr = &status.qmgr;
    let mut all = Vec::new();
    let inflow: f64 = status
        .queues
        .iter()
        .filter(|queue| !queue.arrivals_ended)
        .map(|queue| (queue.rate_in - queue.rate_out) * queue.mean_size as f64)
        .sum();
    let make_room = "Drain the deepest queues, or free space. Puts resume by themselves.";
    match (&status.log_fault, status.disk) {
        (Some(fault), _) => all.push(finding(
            Critical,
            "puts_refused",
            qmgr,
            "The log takes no more messages.".to_owned(),
            fault,
        )),
        (_, Some(Disk { free, .. })) if inflow * SOON > free as f64 => {
            let text = format!(
                "The disk has {} free, and at {} a second it is full in {}.",
                size(free),
                size(inflow as u64),
                time(free as f64 / inflow)
            );
            all.push(finding(Critical, "disk_fills", qmgr, text, make_room));
        }
        (_, Some(Disk { free, total })) if free < (total / 10).min(20 << 30) => {
            all.push(finding(
                Warning,
                "disk_low",
                qmgr,
                format!("The disk has {} free, of {}.", size(free), size(total)),
                "Drain the deepest queues, or free space.",
            ));
        }
        _ => {}
    }
    all
}

fn of_qmgr(status: &Status) -> Vec<Finding> {
    let qmgr = &status.qmgr;
    let mut all = of_disk(status);
    for file in &status.torn_files {
        let text = "A start cut the last write from the log, because it was not whole. After a power cut that is normal, and nobody was told that the write had succeeded. Otherwise the disk may have damaged confirmed messages.";
        let next_step = format!(
            "Its bytes are in {file}. If there was no power cut, check the disk and the last messages before the stop. Delete the file to end this finding."
        );
        all.push(finding(
            Warning,
            "frame_cut",
            qmgr,
            text.to_owned(),
            next_step,
        ));
    }
    all.extend(status.security_warnings.iter().map(|warning| {
        finding(
            Warning,
            "security",
            qmgr,
            warning.clone(),
            "Undo it, unless it is meant.",
        )
    }));
    if !status.has_deadq {
        let text = format!(
            "{qmgr} has no DEADQ, so one undeliverable message stops a channel, and a rejected one stays parked."
        );
        all.push(finding(
            Note,
            "no_deadq",
            qmgr,
            text,
            "ALTER QMGR DEADQ(SYSTEM.DEAD.LETTER.QUEUE)",
        ));
    }
    all
}

fn blocked_topic(
    BlockingSubscription {
        name,
        filter,
        cause,
    }: &BlockingSubscription,
) -> Finding {
    finding(
        Critical,
        "topic_blocked",
        name,
        format!(
            "Subscription {name} cannot take a copy, so every persistent publication that matches '{filter}' is refused."
        ),
        format!(
            "{cause} If nobody needs it, run DELETE SUB({}).",
            in_mqsc(name)
        ),
    )
}

fn stopped_channel(channel: &ChannelStatus) -> Option<Finding> {
    let ChannelStatus {
        name,
        status,
        waiting,
        last_error,
        ..
    } = channel;
    let start = format!("Run START CHANNEL({}).", in_mqsc(name));
    let next_step = match status.as_str() {
        "STOPPED" if last_error.contains("START CHANNEL(") => last_error.clone(),
        "STOPPED" => format!("{last_error} {start}"),
        "RETRYING" | "PAUSED" => last_error.clone(),
        "INACTIVE" if *waiting > 0 && channel.r#type == "SDR" => start,
        _ => return None,
    };
    let backlog = if *waiting > 0 {
        format!(" Messages that wait for it: {}.", count(*waiting as f64))
    } else {
        String::new()
    };
    let severity = if *waiting > 0 { Critical } else { Warning };
    Some(finding(
        severity,
        "channel_stopped",
        name,
        format!("Channel {name} is {status}.{backlog}"),
        next_step.trim(),
    ))
}

fn long_unit(UnitStatus { age, user, owner }: &UnitStatus) -> Option<Finding> {
    let (subject, state, next_step) = match owner {
        _ if *age <= LONG => return None,
        UnitOwner::Connection(id) => (
            id,
            "open",
            format!("Look at DISPLAY CONN({id}). STOP CONN({id}) rolls it back."),
        ),
        UnitOwner::Xid(xid) => (
            xid,
            "prepared",
            format!(
                "Start its coordinator. If that will never return, use RESOLVE TRANSACTION({}).",
                in_mqsc(xid)
            ),
        ),
    };
    Some(finding(
        Warning,
        "long_unit",
        subject,
        format!(
            "A unit of work of {user} has been {state} for {}, and nobody gets its messages.",
            time(*age)
        ),
        next_step,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::{Latency, QueueStatus, Usage};

    fn advice_for(queue: QueueStatus) -> String {
        let disk = Some(Disk {
            free: 44_000_000_000,
            total: 200_000_000_000,
        });
        let status = Status {
            queues: vec![queue],
            disk,
            has_deadq: true,
            ..Status::default()
        };
        findings(&status)
            .iter()
            .map(|found| format!("{:?} {} {}\n", found.severity, found.text, found.next_step))
            .collect()
    }

    #[track_caller]
    fn assert_says(queue: QueueStatus, parts: &[&str]) {
        let text = advice_for(queue);
        assert!(parts.iter().all(|part| text.contains(part)), "{text}");
    }

    fn sale(depth: u64, rate_in: f64) -> QueueStatus {
        QueueStatus {
            name: "ORDERS".to_owned(),
            depth,
            ready: depth,
            bytes: depth * 40_000,
            max_depth: 500_000,
            mean_size: 40_000,
            rate_in,
            rate_out: 600.0,
            consumers: 5,
            ..Default::default()
        }
    }

    #[test]
    fn the_flash_sale() {
        assert_says(
            sale(100, 3000.0),
            &[
                "Critical The backlog of ORDERS grows by 2,400 a second",
                "full in 208 s",
                "takes 25 consumers",
            ],
        );
        assert_says(
            sale(240_000, 3000.0),
            &[
                "full in 108 s",
                "expect to wait 6.7 minutes",
                "at 96 MB a second",
            ],
        );
        assert_says(
            sale(240_000, 800.0),
            &[
                "Warning The backlog of ORDERS grows by 200 a second",
                "takes 7 consumers",
            ],
        );
        assert_says(
            QueueStatus {
                max_depth: 2_000_000,
                ..sale(240_000, 800.0)
            },
            &["need 80 GB", "under 1340000"],
        );
        assert_says(sale(500_000, 600.0), &["is full"]);
        assert_eq!(advice_for(sale(200, 605.0)), "");
    }

    #[test]
    fn the_next_step_names_what_holds_the_messages_back() {
        let filling = sale(240_000, 3000.0);
        assert_says(
            QueueStatus {
                refuses_gets: true,
                ..filling.clone()
            },
            &["ALTER QLOCAL(ORDERS) GET(ENABLED)"],
        );
        assert_says(
            QueueStatus {
                ready: 0,
                delayed: 240_000,
                ..filling.clone()
            },
            &["full in 108 s", "not due yet"],
        );
        assert_says(
            QueueStatus {
                usage: Usage::Transmission,
                lacks_channel: true,
                ..filling
            },
            &["XMITQ(ORDERS)"],
        );
    }

    #[test]
    fn the_payment_provider() {
        let consumer_time = Some(Latency {
            p95: 0.3,
            ..Latency::default()
        });
        let queue = QueueStatus {
            max_rate: 120,
            rate_out: 120.0,
            consumers: 42,
            consumer_time,
            mean_size: 100,
            ..sale(8400, 140.0)
        };
        assert_says(
            queue,
            &[
                "grows by 20 a second",
                "MAXRATE(120) forbids 140",
                "42 handlers, at 300 ms",
                "expect to wait 70 s",
            ],
        );
    }

    #[test]
    fn a_unit_is_named_once_it_is_old() {
        let unit = |age| {
            long_unit(&UnitStatus {
                age,
                user: "ann".into(),
                owner: UnitOwner::Connection("2A".into()),
            })
        };
        assert!(unit(59.0).is_none() && unit(61.0).unwrap().next_step.contains("STOP CONN(2A)"));
    }
}
