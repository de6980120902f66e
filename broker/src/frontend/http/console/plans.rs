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
use crate::engine::{Chosen, Operation, Reply};
use crate::frontend::http::failure::Failure;
use crate::frontend::http::headers;
use crate::frontend::http::lease_holder::random_token;
use crate::frontend::http::requester::{HANDLE, Requester};
use crate::frontend::http::site::SiteState;

/// The most messages in one plan, and in all that wait. Each takes 32 bytes.
const MAX_PLANNED: usize = 1_000_000;
const MAX_WAITING: usize = 2 * MAX_PLANNED;
const MAX_PLANS: usize = 64;
const MAX_REQUEST: u32 = 1 << 20;
const LIFETIME: Duration = Duration::from_secs(600);
/// One request runs a plan for this long, and then reports its progress.
const RUN_TIME: Duration = Duration::from_millis(500);
/// These concern one message. Any other refusal ends a plan, so that no later message overtakes the one that stays.
const OF_ONE_MESSAGE: [Reason; 4] = [
    Reason::NO_MSG_AVAILABLE,
    Reason::NOT_A_DEAD_LETTER,
    Reason::MESSAGE_EXPIRED,
    Reason::MESSAGE_DAMAGED,
];

struct Plan {
    token: String,
    user: Arc<str>,
    queue: String,
    action: Redrive,
    messages: VecDeque<MessageRef>,
}

/// The plans that wait to be run or continued, oldest first.
#[derive(Default)]
pub struct Plans(Mutex<VecDeque<(Instant, Plan)>>);

impl Plans {
    /// The oldest plans make room for it.
    fn add(&self, plan: Plan) {
        let mut plans = self.0.lock();
        plans.push_back((Instant::now(), plan));
        while plans.len() > MAX_PLANS
            || plans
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

async fn redrive(
    requester: &mut Requester,
    messages: Vec<MessageRef>,
    action: &Redrive,
    dry_run: bool,
) -> Result<Vec<Refusal>, Failure> {
    let operation = Operation::Redrive {
        handle: HANDLE,
        chosen: Chosen::Listed(messages),
        action: action.clone(),
        dry_run,
    };
    match requester.call(operation).await? {
        Reply::Redriven(refusals) => Ok(refusals.into_iter().flatten().collect()),
        _ => Err(Failure::unexpected_answer()),
    }
}

/// It changes nothing. A trial with the first messages checks the user's rights and the destination.
pub async fn make(
    site: SiteState,
    Path(queue): Path<String>,
    mut requester: Requester,
    body: Body,
) -> Result<Json<Value>, Failure> {
    let (body, _) = site.read_body(body, MAX_REQUEST).await?;
    let Request { action, choice } = serde_json::from_slice(&body)
        .map_err(|error| Failure::bad_request(format!("The body is no plan: {error}.")))?;
    let action = action.into_redrive()?;
    requester.open_queue(&queue).await?;
    // A user without the right is refused before a deep queue is listed.
    redrive(&mut requester, Vec::new(), &action, true).await?;
    let Found {
        messages,
        held,
        is_complete,
    } = find(&mut requester, choice).await?;
    let first = messages.iter().take(MAX_REDRIVE).copied().collect();
    let refusals = redrive(&mut requester, first, &action, true).await?;

    let token = random_token();
    let answer = json!({
        "token": token,
        "count": messages.len(),
        "held": held,
        "is_complete": is_complete,
        "refusal": refusals.first().map(ToString::to_string),
        "is_hopeless": refusals.len() == messages.len(),
    });
    let user = Arc::clone(&requester.caller().peer().user);
    site.plans.add(Plan {
        token,
        user,
        queue,
        action,
        messages,
    });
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
    requester.open_queue(&plan.queue).await?;

    let started = Instant::now();
    let (mut done, mut gone) = (0, 0);
    let mut refusal = None;
    while !plan.messages.is_empty() && started.elapsed() < RUN_TIME {
        let count = plan.messages.len().min(MAX_REDRIVE);
        let messages = plan.messages.drain(..count).collect();
        let refusals = redrive(&mut requester, messages, &plan.action, false).await?;
        done += count - refusals.len();
        for found in refusals {
            if found.reason == Reason::NO_MSG_AVAILABLE {
                gone += 1;
            } else if OF_ONE_MESSAGE.contains(&found.reason) {
                refusal.get_or_insert(found);
            } else {
                plan.messages.clear();
                refusal = Some(found);
            }
        }
    }
    let has_more = !plan.messages.is_empty();
    if has_more {
        site.plans.add(plan);
    }
    let refusal = refusal.map(|refusal| refusal.to_string());
    Ok(Json(
        json!({ "done": done, "gone": gone, "refusal": refusal, "has_more": has_more }),
    ))
}
