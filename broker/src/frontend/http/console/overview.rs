//! The broker's status, cut down to what one page of the console shows.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::Query;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::engine::Lender;
use crate::frontend::http::failure::Failure;
use crate::frontend::http::requester::Requester;
use crate::frontend::http::site::SiteState;
use crate::server::shared_engine::SharedEngine;
use crate::server::status;
use crate::status::{GroupReport, POINT_SECONDS, QueueStatus, Status};

const PAGE: usize = 50;
const MAX_FINDINGS: usize = 100;

/// It needs no right but to connect, so that any user can sign in.
pub async fn session(requester: Requester) -> Json<Value> {
    let caller = requester.caller();
    Json(json!({ "qmgr": &**caller.engine().qmgr_name(), "user": &*caller.peer().user }))
}

/// Every member answers it without a login, as it does `keelmq group status`. A single broker answers null.
pub async fn group(site: SiteState) -> Json<Option<GroupReport>> {
    let group = site.port.handle().group();
    Json(group.map(|group| GroupReport::of(group.member.status())))
}

/// The queues to list. Those with findings come first, and then the deepest.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wanted {
    /// One queue, and only its findings.
    queue: Option<String>,
    /// A part of their names, in any case.
    #[serde(default)]
    filter: String,
    /// Whether empty queues whose names begin with SYSTEM are wanted.
    #[serde(default)]
    system: bool,
    /// Only those with dead letters, or with parked or damaged messages.
    #[serde(default)]
    failed: bool,
    #[serde(default)]
    skip: usize,
}

impl Wanted {
    fn includes(&self, queue: &QueueStatus) -> bool {
        if let Some(name) = &self.queue {
            return *name == queue.name;
        }
        (self.system || queue.depth > 0 || !queue.name.starts_with("SYSTEM."))
            && (!self.failed || queue.dead_letters + queue.stuck + queue.expired > 0)
            && queue.name.to_ascii_uppercase().contains(&self.filter)
    }
}

pub async fn overview(
    site: SiteState,
    Query(mut wanted): Query<Wanted>,
    mut requester: Requester,
) -> Result<Json<Value>, Failure> {
    site.plans.forget_lapsed();
    wanted.filter.make_ascii_uppercase();
    let caller = requester.caller().clone();
    let engine = Arc::clone(caller.engine());
    let rendering = status::render(caller, move |status| Ok(cut(status, &wanted, &engine)));
    Ok(Json(requester.run_durably(rendering).await?))
}

fn cut(mut status: Status, wanted: &Wanted, mut engine: &SharedEngine) -> Value {
    let mut queues = std::mem::take(&mut status.queues);
    let sum = |figure: fn(&QueueStatus) -> f64| queues.iter().map(figure).sum::<f64>();
    let totals = json!({
        "depth": sum(|queue| queue.depth as f64),
        "rate_in": sum(|queue| queue.rate_in),
        "rate_out": sum(|queue| queue.rate_out),
    });

    queues.retain(|queue| wanted.includes(queue));
    let troubled: HashSet<&str> = status
        .findings
        .iter()
        .map(|finding| &*finding.subject)
        .collect();
    // The list of failed queues stays in the order of their names, so that its rows with buttons do not move.
    if !wanted.failed {
        queues.sort_by_cached_key(|queue| Reverse((troubled.contains(&*queue.name), queue.depth)));
    }
    let describe = |queue: &QueueStatus| {
        let mut row = json!(queue);
        if !wanted.failed {
            row["history"] =
                json!(engine.inspect(|inspector| inspector.queue_history(&queue.name)));
        }
        row
    };
    let rows: Value = queues
        .iter()
        .skip(wanted.skip)
        .take(PAGE)
        .map(describe)
        .collect();

    if let Some(name) = &wanted.queue {
        status.findings.retain(|finding| finding.subject == *name);
    }
    let finding_count = status.findings.len();
    status.findings.truncate(MAX_FINDINGS);
    let mut answer = json!(status);
    answer["queues"] = rows;
    answer["queue_count"] = queues.len().into();
    answer["finding_count"] = finding_count.into();
    answer["totals"] = totals;
    answer["point_seconds"] = POINT_SECONDS.into();
    answer
}
