//! Replays, moves and discards in two steps: a plan names the messages, and running it deals with those alone.
//!
//! Invariant: a message leaves its plan before it is acted on. So no repeat of a request acts on it twice, and a
//! message that arrives after the plan was shown is never touched.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::http::StatusCode;
use keelmq_protocol::limits::MAX_REDRIVE;
use keelmq_protocol::{Address, Listed, MessageRef, MessageStanding, Reason, Redrive, Refusal};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::dead_letters::Group;
use crate::engine::{Chosen, Operation, Reply, Shown};
use crate::frontend::http::failure::Failure;
use crate::frontend::http::headers;
use crate::frontend::http::lease_holder::random_token;
use crate::frontend::http::requester::{HANDLE, Requester};
use crate::frontend::http::site::SiteState;

/// The most messages in one plan, and in all that wait. Each takes 32 bytes.
const MAX_PLANNED: usize = 1_000_000;
const MAX_WAITING: usize = 2 * MAX_PLANNED;
const MAX_PLANS_OF_USER: usize = 16;
const MAX_REQUEST: u32 = 1 << 20;
const LIFETIME: Duration = Duration::from_secs(600);
/// One request runs a plan for this long, and then reports its progress.
const RUN_TIME: Duration = Duration::from_millis(500);

struct Plan {
    token: String,
    user: Arc<str>,
    queue: String,
    action: Redrive,
    shown: Shown,
    messages: VecDeque<MessageRef>,
}

/// The plans that wait to be run or continued, oldest first.
#[derive(Default)]
pub struct Plans(Mutex<VecDeque<(Instant, Plan)>>);

impl Plans {
    /// A user with too many plans loses the oldest. Other users' plans are dropped only beyond `MAX_WAITING`.
    fn add(&self, plan: Plan) {
        let mut plans = self.0.lock();
        let mut own = (0..plans.len()).filter(|index| plans[*index].1.user == plan.user);
        if let Some(oldest) = own.next().filter(|_| own.count() + 1 >= MAX_PLANS_OF_USER) {
            plans.remove(oldest);
        }
        plans.push_back((Instant::now(), plan));
        while plans
            .iter()
            .map(|(_, plan)| plan.messages.len())
            .sum::<usize>()
            > MAX_WAITING
        {
            plans.pop_front();
        }
    }

    /// The console calls this as it polls, so that a plan which was cancelled frees its memory.
    pub fn forget_lapsed(&self) {
        self.0
            .lock()
            .retain(|(added, _)| added.elapsed() < LIFETIME);
    }

    fn take(&self, token: &str, user: &str) -> Option<Plan> {
        self.forget_lapsed();
        let mut plans = self.0.lock();
        let index = plans
            .iter()
            .position(|(_, plan)| plan.token == token && *plan.user == *user)?;
        Some(plans.remove(index)?.1)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Replay,
    Discard,
    /// As `keelmq replay --to`: it arrives as an ordinary message.
    ReplayTo(String),
    /// As `keelmq move`: a dead letter stays one.
    Move(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Choice {
    All,
    Group(String),
    /// The stored number and the id of each.
    Messages(Vec<(String, String)>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    action: Action,
    choice: Choice,
}

impl Action {
    fn into_redrive(self) -> Result<Redrive, Failure> {
        let checked = |name: String| {
            let address = Address::from(name);
            address.check().map(|()| address)
        };
        Ok(match self {
            Self::Replay => Redrive::Replay,
            Self::Discard => Redrive::Discard,
            Self::ReplayTo(name) => Redrive::MoveTo(checked(name)?),
            Self::Move(name) => Redrive::Forward(checked(name)?),
        })
    }
}

#[derive(Default)]
struct Found {
    messages: VecDeque<MessageRef>,
    /// The messages that were left out because a client or a channel has them.
    held: u64,
    is_complete: bool,
}

async fn find(requester: &mut Requester, choice: Choice) -> Result<Found, Failure> {
    let mut found = Found {
        is_complete: true,
        ..Found::default()
    };
    let group = match choice {
        Choice::All => None,
        Choice::Group(name) => Some(name),
        Choice::Messages(named) => {
            for (stored, id) in named {
                found.messages.push_back(MessageRef {
                    stored: stored
                        .parse()
                        .map_err(|_| Failure::bad_request("A stored number is wrong."))?,
                    id: headers::parse_message_id(&id)?,
                });
            }
            return Ok(found);
        }
    };
    let add = |listed: Listed| {
        if group.is_some() && Group::of_listed(&listed).map(|group| group.name()) != group {
            return true;
        }
        if listed.standing == MessageStanding::Held {
            found.held += 1;
        } else if found.messages.len() < MAX_PLANNED {
            found.messages.push_back(listed.message);
        } else {
            return false;
        }
        true
    };
    found.is_complete = requester.list(add).await?;
    Ok(found)
}

impl Plan {
    /// Returns the refusal of each message that was tried, or None for one that was done.
    async fn redrive(
        &self,
        requester: &mut Requester,
        messages: Vec<MessageRef>,
        dry_run: bool,
    ) -> Result<Vec<Option<Refusal>>, Failure> {
        let operation = Operation::Redrive {
            handle: HANDLE,
            chosen: Chosen::Shown(messages, self.shown),
            action: self.action.clone(),
            dry_run,
        };
        match requester.call(operation).await? {
            Reply::Redriven(refusals) => Ok(refusals),
            _ => Err(Failure::unexpected_answer()),
        }
    }
}

/// Makes a plan, and changes no queue. A dry run with the first messages checks the user's rights and the destination.
pub async fn make(
    site: SiteState,
    Path(queue): Path<String>,
    mut requester: Requester,
    body: Body,
) -> Result<Json<Value>, Failure> {
    let (body, _) = site.read_body(body, MAX_REQUEST).await?;
    let Request { action, choice } = serde_json::from_slice(&body)
        .map_err(|error| Failure::bad_request(format!("The body is not a valid plan: {error}.")))?;
    let action = action.into_redrive()?;
    super::open_existing(&mut requester, &queue, None).await?;
    let (before, resolved) = requester.caller().engine().with_engine(|engine| {
        let inspector = engine.inspector();
        (
            inspector.next_sequence(),
            inspector.local_queue_behind(&Some(queue.clone())),
        )
    });
    let had_failed = matches!(choice, Choice::Group(_))
        || matches!(action, Redrive::Replay | Redrive::MoveTo(_));
    let mut plan = Plan {
        token: random_token(),
        user: Arc::clone(&requester.caller().peer().user),
        queue,
        action,
        shown: Shown { before, had_failed },
        messages: VecDeque::new(),
    };
    // A user without the right is refused before a deep queue is listed.
    plan.redrive(&mut requester, Vec::new(), true).await?;
    let found = find(&mut requester, choice).await?;
    plan.messages = found.messages;
    let first = plan.messages.iter().take(MAX_REDRIVE).copied().collect();
    let trial = plan.redrive(&mut requester, first, true).await?;
    let has_ended = trial.len() == plan.messages.len()
        || matches!(trial.last(), Some(Some(why)) if !Shown::concerns_one(why));
    let is_hopeless = has_ended && trial.iter().all(Option::is_some);

    let answer = json!({
        "token": plan.token,
        "queue": resolved,
        "count": plan.messages.len(),
        "held": found.held,
        "is_complete": found.is_complete,
        "refusal": trial.iter().flatten().next_back().map(ToString::to_string),
        "is_hopeless": is_hopeless,
    });
    if !is_hopeless {
        site.plans.add(plan);
    }
    Ok(Json(answer))
}

/// `has_more` asks for another request. The plan is gone once it is false, and after any failure.
pub async fn run(
    site: SiteState,
    Path(token): Path<String>,
    mut requester: Requester,
) -> Result<Json<Value>, Failure> {
    let text =
        "This plan has run already, or has lapsed. Look at the queue, and begin again if need be.";
    let plan = site.plans.take(&token, &requester.caller().peer().user);
    let mut plan = plan.ok_or_else(|| Failure::new(StatusCode::GONE, text))?;
    super::open_existing(&mut requester, &plan.queue, None).await?;

    let started = Instant::now();
    let (mut done, mut gone) = (0, 0);
    let mut refusal = None;
    while !plan.messages.is_empty() && started.elapsed() < RUN_TIME {
        let count = plan.messages.len().min(MAX_REDRIVE);
        let messages = plan.messages.drain(..count).collect();
        // What was done before a failure must still be reported.
        let results = plan
            .redrive(&mut requester, messages, false)
            .await
            .unwrap_or_else(|failure| {
                plan.messages.clear();
                refusal = Some(failure.text().to_owned());
                Vec::new()
            });
        for result in results {
            match result {
                None => done += 1,
                Some(why) if why.reason == Reason::NO_MSG_AVAILABLE => gone += 1,
                Some(why) => {
                    if !Shown::concerns_one(&why) {
                        plan.messages.clear();
                    }
                    refusal = Some(why.to_string());
                }
            }
        }
    }
    let has_more = !plan.messages.is_empty();
    if has_more {
        site.plans.add(plan);
    }
    Ok(Json(
        json!({ "done": done, "gone": gone, "refusal": refusal, "has_more": has_more }),
    ))
}
