//! The status in Prometheus's text format.

use std::collections::BTreeSet;
use std::fmt;

use axum::http::header;
use axum::response::IntoResponse;
use keelmq_group::{GroupStatus, MemberStatus, Role};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::failure::Failure;
use super::requester::Requester;
use super::site::SiteState;
use crate::server::status;
use crate::status::{
    BOUNDS, ChannelStatus, Finding, GroupReport, Latency, QueueStatus, Status, Usage,
};

const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// A name, its help, and how to read it. A name that ends in `_total` is a counter.
type Metric<T> = (&'static str, &'static str, fn(&T) -> f64);
/// The same for a histogram, which has no series until something has been timed.
type Histogram<T> = (&'static str, &'static str, fn(&T) -> &Option<Latency>);

#[rustfmt::skip]
const OF_QMGR: &[Metric<Status>] = &[
    ("uptime_seconds", "The time since the broker started.", |status| status.uptime),
    ("busy_seconds_total", "The time for which the engine was at work. A rate near 1 is its limit.", |status| status.busy_time),
    ("connections", "Clients that are connected.", |status| status.connections as f64),
    ("accepting_puts", "0 while the log takes no messages.", |status| status.log_fault.is_none().into()),
    ("log_bytes", "What the log's segments take.", |status| status.log_bytes as f64),
    ("disk_free_bytes", "Free space on the log's file system.", |status| status.disk.map_or(f64::NAN, |disk| disk.free as f64)),
    ("disk_bytes", "The size of that file system.", |status| status.disk.map_or(f64::NAN, |disk| disk.total as f64)),
    ("oldest_unit_seconds", "The age of the oldest open unit of work.", |status| status.units.first().map_or(0.0, |unit| unit.age)),
];

#[rustfmt::skip]
const OF_QUEUES: &[Metric<QueueStatus>] = &[
    ("queue_depth", "Messages on the queue.", |queue| queue.depth as f64),
    ("queue_max_depth", "Its MAXDEPTH.", |queue| queue.max_depth as f64),
    ("queue_bytes", "The bytes of its messages' bodies.", |queue| queue.bytes as f64),
    ("queue_oldest_seconds", "The age of its oldest message.", |queue| queue.oldest_age),
    ("queue_uncommitted", "Puts and gets that wait for a commit.", |queue| queue.uncommitted as f64),
    ("queue_consumers", "Its consumers.", |queue| queue.consumers as f64),
    ("queue_arrived_total", "Messages that have reached it.", |queue| queue.arrived as f64),
    ("queue_departed_total", "Messages that have left it.", |queue| queue.departed as f64),
];

#[rustfmt::skip]
const OF_CHANNELS: &[Metric<ChannelStatus>] = &[
    ("channel_running", "1 while the channel runs.", |channel| (channel.status == "RUNNING").into()),
    ("channel_waiting", "Messages on its transmission queue.", |channel| channel.waiting as f64),
    ("channel_messages_total", "Messages that have crossed it.", |channel| channel.messages as f64),
    ("channel_bytes_total", "The bytes of their bodies.", |channel| channel.bytes as f64),
];

#[rustfmt::skip]
const OF_GROUP: &[Metric<GroupStatus>] = &[
    ("group_has_leader", "1 while this member knows of a leader that serves.", |group| group.leader.is_some().into()),
    ("group_is_leader", "1 while this member is that leader.", |group| (group.leader.as_ref() == Some(&group.member)).into()),
];

#[rustfmt::skip]
const OF_MEMBERS: &[Metric<MemberStatus>] = &[
    ("member_reachable", "1 while the member answers this one.", |member| (member.role != Role::Unreachable).into()),
    ("member_in_sync", "1 while it could take over at once.", |member| member.in_sync.into()),
    ("member_backlog_bytes", "The log that it lacks.", |member| member.backlog as f64),
    ("member_disk_short", "1 while its disk is nearly full.", |member| member.disk_short.into()),
    ("member_clock_skew_seconds", "How far its clock is ahead of this member's.", |member| member.clock_skew),
];

#[rustfmt::skip]
const OF_FINDINGS: &[Metric<()>] = &[
    ("finding", "1 for each finding of `keelmq status`.", |()| 1.0),
];

#[rustfmt::skip]
const OF_SEGMENTS: &[Histogram<Option<Latency>>] = &[
    ("latency_seconds", "Each segment of a message's way.", |latency| latency),
];

#[rustfmt::skip]
const TIMES_OF_QUEUES: &[Histogram<QueueStatus>] = &[
    ("queue_wait_seconds", "The wait on the queue.", |queue| &queue.wait),
    ("queue_consumer_seconds", "The consumer's own time.", |queue| &queue.consumer_time),
];

#[rustfmt::skip]
const TIMES_OF_CHANNELS: &[Histogram<ChannelStatus>] = &[
    ("channel_transit_seconds", "From a batch's end to its confirmation.", |channel| &channel.transit),
];

/// The labels of one series, besides `qmgr`.
type Labels<'a> = Vec<(&'static str, &'a str)>;

/// A follower cannot log anyone in, so it gives the group's metrics to anybody. They are needed most without a leader.
pub async fn scrape(
    site: SiteState,
    requester: Result<Requester, Failure>,
) -> Result<impl IntoResponse, Failure> {
    let handle = site.port.handle();
    let text = match (requester, handle.group()) {
        (Ok(mut requester), _) => {
            let rendering = status::render(requester.caller().clone(), |status| Ok(render(status)));
            requester.run_durably(rendering).await?
        }
        (Err(_), Some(group)) if handle.current().is_err() => {
            let report = GroupReport::of(group.member.status());
            encode(&handle.port_settings().qmgr, GroupCollector(report))
        }
        (Err(failure), _) => return Err(failure),
    };
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], text))
}

fn render(status: Status) -> String {
    encode(&status.qmgr.clone(), StatusCollector(status))
}

fn encode(qmgr: &str, collector: impl Collector) -> String {
    let qmgr_label = ("qmgr".into(), qmgr.to_owned().into());
    let mut registry = Registry::with_prefix_and_labels("keelmq", [qmgr_label].into_iter());
    registry.register_collector(Box::new(collector));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    text
}

#[derive(Debug)]
struct GroupCollector(GroupReport);

impl Collector for GroupCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        encode_group(&mut encoder, &self.0.status)?;
        encode_findings(&mut encoder, &self.0.findings)
    }
}

fn encode_group(encoder: &mut DescriptorEncoder, group: &GroupStatus) -> fmt::Result {
    let members: Vec<_> = (group.members.iter())
        .map(|member| (vec![("member", member.name.as_str())], member))
        .collect();
    encode_values(encoder, OF_GROUP, &[(Labels::new(), group)])?;
    encode_values(encoder, OF_MEMBERS, &members)
}

fn encode_findings(encoder: &mut DescriptorEncoder, findings: &[Finding]) -> fmt::Result {
    // Two findings can have the same labels, and a series must appear only once.
    let series: BTreeSet<_> = findings
        .iter()
        .map(|finding| (finding_labels(finding), &()))
        .collect();
    encode_values(encoder, OF_FINDINGS, &Vec::from_iter(series))
}

#[derive(Debug)]
struct StatusCollector(Status);

impl Collector for StatusCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let status = &self.0;
        let encoder = &mut encoder;
        let queues: Vec<_> = status
            .queues
            .iter()
            .map(|queue| (queue_labels(queue), queue))
            .collect();
        let channels: Vec<_> = status
            .channels
            .iter()
            .map(|channel| (channel_labels(channel), channel))
            .collect();
        encode_values(encoder, OF_QMGR, &[(Labels::new(), status)])?;
        encode_values(encoder, OF_QUEUES, &queues)?;
        encode_values(encoder, OF_CHANNELS, &channels)?;
        encode_findings(encoder, &status.findings)?;
        if let Some(group) = &status.group {
            encode_group(encoder, group)?;
        }

        let segments = status
            .latency
            .all()
            .map(|(key, _, latency)| (vec![("segment", key)], latency));
        encode_histograms(encoder, OF_SEGMENTS, &segments)?;
        encode_histograms(encoder, TIMES_OF_QUEUES, &queues)?;
        encode_histograms(encoder, TIMES_OF_CHANNELS, &channels)
    }
}

fn queue_labels(queue: &QueueStatus) -> Labels<'_> {
    let usage = match queue.usage {
        Usage::Normal => "normal",
        Usage::Transmission => "transmission",
        Usage::DeadLetters => "dead_letters",
    };
    vec![("queue", &queue.name), ("usage", usage)]
}

fn channel_labels(channel: &ChannelStatus) -> Labels<'_> {
    vec![
        ("channel", &channel.name),
        ("type", &channel.r#type),
        ("partner", &channel.partner),
    ]
}

fn finding_labels(finding: &Finding) -> Labels<'_> {
    vec![
        ("kind", &finding.kind),
        ("subject", &finding.subject),
        ("severity", finding.severity.name()),
    ]
}

fn encode_values<T>(
    encoder: &mut DescriptorEncoder,
    metrics: &[Metric<T>],
    series: &[(Labels, &T)],
) -> fmt::Result {
    for (name, help, read) in metrics {
        // The library adds a counter's suffix itself.
        if let Some(name) = name.strip_suffix("_total") {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for (labels, subject) in series {
                let mut counter = family.encode_family(labels)?;
                counter.encode_counter::<NoLabelSet, _, f64>(&(read(subject) as u64), None)?;
            }
        } else {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (labels, subject) in series {
                encode_gauge(family.encode_family(labels)?, read(subject))?;
            }
        }
    }
    Ok(())
}

/// A whole number is written as an integer, because the library would add `.0` to a float.
fn encode_gauge(mut gauge: MetricEncoder, value: f64) -> fmt::Result {
    if value.fract() == 0.0 {
        gauge.encode_gauge(&(value as i64))
    } else {
        gauge.encode_gauge(&value)
    }
}

fn encode_histograms<T>(
    encoder: &mut DescriptorEncoder,
    histograms: &[Histogram<T>],
    series: &[(Labels, &T)],
) -> fmt::Result {
    for (name, help, read) in histograms {
        let mut family = encoder.encode_descriptor(name, help, None, MetricType::Histogram)?;
        for (labels, subject) in series {
            if let Some(latency) = read(subject) {
                let mut histogram = family.encode_family(labels)?;
                histogram.encode_histogram::<NoLabelSet>(
                    latency.sum,
                    latency.count,
                    &buckets_of(latency),
                    None,
                )?;
            }
        }
    }
    Ok(())
}

/// Each bound in seconds, with the count of that bucket alone. The status has running totals.
fn buckets_of(latency: &Latency) -> Vec<(f64, u64)> {
    let mut below = 0;
    let mut buckets = Vec::new();
    for (bound, total) in BOUNDS.into_iter().zip(latency.buckets) {
        buckets.push((bound as f64 / 1e6, total - below));
        below = total;
    }
    buckets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_labels_and_buckets_have_their_documented_form() {
        let wait = Latency {
            count: 15,
            sum: 0.5,
            buckets: std::array::from_fn(|index| index as u64 + 1),
            ..Latency::default()
        };
        let queue = QueueStatus {
            name: "A\"B".to_owned(),
            arrived: 3,
            wait: Some(wait),
            ..QueueStatus::default()
        };
        let text = render(Status {
            qmgr: "QM1".to_owned(),
            queues: vec![queue],
            ..Status::default()
        });
        let labels = r#"qmgr="QM1",queue="A\"B",usage="normal""#;
        for line in [
            "# TYPE keelmq_queue_arrived_total counter".to_owned(),
            r#"keelmq_disk_bytes{qmgr="QM1"} NaN"#.to_owned(),
            format!("keelmq_queue_arrived_total{{{labels}}} 3"),
            format!(r#"keelmq_queue_wait_seconds_bucket{{{labels},le="0.0001"}} 1"#),
            format!(r#"keelmq_queue_wait_seconds_bucket{{{labels},le="1"}} 9"#),
            format!(r#"keelmq_queue_wait_seconds_bucket{{{labels},le="3600"}} 14"#),
            format!(r#"keelmq_queue_wait_seconds_bucket{{{labels},le="+Inf"}} 15"#),
            format!("keelmq_queue_wait_seconds_sum{{{labels}}} 0.5"),
        ] {
            assert!(text.lines().any(|other| other == line), "{line}\n{text}");
        }
    }
}
