//! RESET QSTATS: shows each queue's traffic since the last reset, and begins a new interval.

use keelmq_protocol::{Reason, Refusal};

use super::Report;
use super::command::Pattern;
use super::display::SHORT_ROWS_PER_HOLD;
use super::report::Row;
use crate::engine::{Interval, Lender, Peer};
use crate::objects::{Kind, Namespace, QSTATS, Rights, Value};

pub fn reset(lender: &mut impl Lender, peer: &Peer, pattern: &Pattern) -> Result<Report, Refusal> {
    let mut names = Vec::new();
    match pattern {
        Pattern::Exact(name) => {
            lender.inspect(|inspector| inspector.catalog().find_queue(name).map(drop))?;
            names.push(name.clone());
        }
        Pattern::Prefix(stem) => lender.for_each_object(
            Namespace::Queue,
            stem,
            SHORT_ROWS_PER_HOLD,
            |inspector, queue| {
                if queue.kind == Kind::LocalQueue
                    && inspector.rights_on(peer, queue).contains(Rights::CHG)
                {
                    names.push(queue.name.clone());
                }
            },
        ),
    }
    let mut rows = Vec::new();
    for page in names.chunks(SHORT_ROWS_PER_HOLD) {
        lender.with_engine(|engine| {
            for name in page {
                rows.extend(
                    engine
                        .reset_statistics(name)
                        .map(|(interval, length)| row(name, interval, length.as_secs())),
                );
            }
        });
    }
    if rows.is_empty() {
        return Err(Refusal::new(
            Reason::UNKNOWN_OBJECT_NAME,
            "No queue matches.",
        ));
    }
    Ok(Report {
        rows,
        ..Report::said("Reset queue statistics.")
    })
}

fn row(queue: &str, interval: Interval, seconds: u64) -> Row {
    let numbers = [
        seconds,
        interval.greatest_depth,
        interval.arrived,
        interval.departed,
    ];
    let values = QSTATS
        .iter()
        .map(|attribute| attribute.name)
        .zip(numbers.map(Value::Number));
    [("QSTATS", Value::Text(queue.to_owned()))]
        .into_iter()
        .chain(values)
        .collect()
}
