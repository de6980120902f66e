//! The README's chart: a group of bars for each rate that keelmq and a peer both have.

use std::fmt::Write;

use crate::contest::BARE;
use crate::loads::RATE;
use crate::report::{Figure, Report};
use crate::systems::Keelmq;

const PANELS: [(&str, &str); 6] = [
    ("W1", "One put of 1 KiB at a time"),
    ("W2", "64 producers of 1 KiB"),
    ("W3", "Pipelined, 1 KiB, keelmq with a backout queue"),
    ("W6", "Requests with their replies, in transactions"),
    ("Amqp", "Pipelined over AMQP 1.0, 1 KiB"),
    ("Group W3", "Pipelined on three replicas, 1 KiB"),
];
const PANEL_WIDTH: usize = 420;
const PANEL_HEIGHT: usize = 150;
const LONGEST_BAR: f64 = 240.0;

pub fn draw(report: &Report) -> Result<String, std::fmt::Error> {
    let (mut panels, mut count) = (String::new(), 0);
    for (workload, title) in PANELS {
        let mut bars: Vec<&Figure> = report
            .figures
            .iter()
            .filter(|figure| figure.workload == workload && figure.unit == RATE)
            .collect();
        // The queue with a backout threshold stands for keelmq, since that is how users set theirs up.
        if bars.iter().any(|figure| figure.subject == Keelmq::GUARDED) {
            bars.retain(|figure| figure.subject != Keelmq::NAME);
        }
        bars.retain(|figure| ![BARE, Keelmq::BASELINE].contains(&figure.subject));
        bars.sort_by(|one, other| other.median.total_cmp(&one.median));
        let Some(longest) = bars.first().map(|figure| figure.median) else {
            continue;
        };
        let (x, y) = (20 + count % 2 * PANEL_WIDTH, 70 + count / 2 * PANEL_HEIGHT);
        writeln!(
            panels,
            r#"<g transform="translate({x} {y})"><text font-weight="bold">{title}</text>"#
        )?;
        for (
            Figure {
                subject, median, ..
            },
            y,
        ) in bars.into_iter().zip((24..).step_by(21))
        {
            let subject = if *subject == Keelmq::GUARDED {
                Keelmq::NAME
            } else {
                subject
            };
            let (width, colour) = (
                median / longest * LONGEST_BAR,
                if subject == Keelmq::NAME {
                    "#0b6bcb"
                } else {
                    "#aab4bf"
                },
            );
            writeln!(
                panels,
                r#"<text y="{y}">{subject}</text><rect x="85" y="{}" width="{width:.1}" height="15" fill="{colour}"/><text x="{:.0}" y="{y}">{median:.0}</text>"#,
                y - 12,
                width + 91.0
            )?;
        }
        panels.push_str("</g>\n");
        count += 1;
    }
    let (width, height) = (2 * PANEL_WIDTH, 50 + count.div_ceil(2) * PANEL_HEIGHT);
    Ok(format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" font-family="sans-serif" font-size="13" fill="#1c2733">
<rect width="100%" height="100%" rx="8" fill="#fff"/>
<text x="20" y="32" font-size="16" font-weight="bold">Messages a second, each synced before it is acknowledged</text>
{panels}</svg>
"##
    ))
}
