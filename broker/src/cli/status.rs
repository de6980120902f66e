//! `keelmq status`.

use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use comfy_table::{CellAlignment, Table};
use keelmq_group::GroupStatus;
use keelmq_protocol::one_line;

use super::common::parse_duration;
use super::locate::Target;
use crate::status::humanize::{count, size, time};
use crate::status::{Finding, Latency, Status, Usage};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    /// Show it again every 2 s, or at this interval
    #[arg(long, value_name = "DURATION", num_args = 0..=1, default_missing_value = "2s", value_parser = parse_duration)]
    watch: Option<Duration>,
    /// Also show the idle SYSTEM.* objects
    #[arg(long)]
    all: bool,
    /// Print all of it as one line of JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args, target: &Target) -> anyhow::Result<ExitCode> {
    let client = target.connect("status").await?;
    let mut out = std::io::stdout();
    loop {
        let json = client.status().await?;
        let clear = if args.watch.is_some() && out.is_terminal() {
            CLEAR_SCREEN
        } else {
            ""
        };
        let text = if args.json {
            json
        } else {
            clear.to_owned() + &render(&serde_json::from_str(&json)?, args.all)
        };
        match (writeln!(out, "{text}"), args.watch) {
            (Err(error), _) if error.kind() != std::io::ErrorKind::BrokenPipe => {
                return Err(error.into());
            }
            (Ok(()), Some(interval)) => {
                tokio::time::sleep(interval.max(Duration::from_millis(100))).await
            }
            _ => break,
        }
    }
    _ = client.close().await;
    Ok(ExitCode::SUCCESS)
}

/// Renders a table, or None if it has no rows. The first `texts` columns are aligned left, and the
/// rest, which hold numbers, right.
fn table<const N: usize>(
    headings: [&str; N],
    texts: usize,
    rows: impl Iterator<Item = [String; N]>,
) -> Option<String> {
    let mut table = Table::new();
    table
        .load_preset(comfy_table::presets::NOTHING)
        .set_header(headings)
        .add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column
            .set_padding((0, 2))
            .set_cell_alignment(if index < texts {
                CellAlignment::Left
            } else {
                CellAlignment::Right
            });
    }
    (!table.is_empty()).then(|| table.trim_fmt())
}

fn p95(latency: &Option<Latency>) -> String {
    latency
        .as_ref()
        .map_or("-".to_owned(), |latency| time(latency.p95))
}

fn render(status: &Status, all: bool) -> String {
    let free = status
        .disk
        .map(|disk| format!(", and the disk has {} free", size(disk.free)))
        .unwrap_or_default();
    let heading = format!(
        "{} has been up for {}. Connections: {}. Its log takes {}{free}.",
        status.qmgr,
        time(status.uptime),
        status.connections,
        size(status.log_bytes)
    );
    let mut sections = vec![heading];
    sections.extend(queue_table(status, all));
    sections.extend(channel_table(status, all));
    sections.extend(latency_table(status));
    sections.extend(status.group.as_ref().and_then(member_table));
    sections.extend(describe_findings(&status.findings));
    sections.join("\n\n")
}

/// One paragraph for each finding.
pub fn describe_findings(findings: &[Finding]) -> Vec<String> {
    if findings.is_empty() {
        return vec!["Nothing needs attention.".to_owned()];
    }
    let describe = |finding: &Finding| {
        format!(
            "{:9} {}\n{:9} Next: {}",
            finding.severity.name().to_uppercase(),
            one_line(&finding.text),
            "",
            one_line(&finding.next_step)
        )
    };
    findings.iter().map(describe).collect()
}

pub fn member_table(group: &GroupStatus) -> Option<String> {
    let rows = group.members.iter().map(|member| {
        [
            one_line(&member.name).to_string(),
            member.role.name().to_owned(),
            if member.in_sync { "yes" } else { "no" }.to_owned(),
            one_line(member.address.as_deref().unwrap_or("-")).to_string(),
            size(member.backlog),
        ]
    });
    table(["MEMBER", "ROLE", "IN SYNC", "ADDRESS", "BACKLOG"], 4, rows)
}

fn is_system(name: &str) -> bool {
    name.starts_with("SYSTEM.")
}

fn whole(number: u64) -> String {
    count(number as f64)
}

fn queue_table(status: &Status, all: bool) -> Option<String> {
    let queues = status
        .queues
        .iter()
        .filter(|queue| {
            all || !is_system(&queue.name) || queue.depth > 0 || queue.usage == Usage::DeadLetters
        })
        .map(|queue| {
            [
                queue.name.clone(),
                whole(queue.depth),
                whole(queue.max_depth),
                size(queue.bytes),
                if queue.depth > 0 {
                    time(queue.oldest_age)
                } else {
                    "-".to_owned()
                },
                count(queue.rate_in),
                count(queue.rate_out),
                whole(queue.consumers),
                p95(&queue.wait),
                p95(&queue.consumer_time),
            ]
        });
    let headings = [
        "QUEUE",
        "DEPTH",
        "OF",
        "SIZE",
        "OLDEST",
        "IN/S",
        "OUT/S",
        "CONSUMERS",
        "WAIT P95",
        "WORK P95",
    ];
    table(headings, 1, queues)
}

fn channel_table(status: &Status, all: bool) -> Option<String> {
    let channels = status
        .channels
        .iter()
        .filter(|channel| all || !is_system(&channel.name))
        .map(|channel| {
            [
                channel.name.clone(),
                channel.r#type.clone(),
                channel.status.clone(),
                one_line(&channel.partner),
                whole(channel.waiting),
                whole(channel.messages),
                whole(channel.clients),
                p95(&channel.transit),
            ]
        });
    let headings = [
        "CHANNEL",
        "TYPE",
        "STATUS",
        "PARTNER",
        "WAITING",
        "MESSAGES",
        "CLIENTS",
        "TRANSIT P95",
    ];
    table(headings, 4, channels)
}

fn latency_table(status: &Status) -> Option<String> {
    let segments = status
        .latency
        .all()
        .into_iter()
        .filter_map(|(_, name, latency)| {
            latency.as_ref().map(|latency| {
                [
                    name.to_owned(),
                    time(latency.p50),
                    time(latency.p95),
                    time(latency.p99),
                ]
            })
        });
    table(["LATENCY", "P50", "P95", "P99"], 1, segments)
}
