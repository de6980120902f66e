//! Sorts the messages that wait for an operator into groups.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Path;
use keelmq_protocol::{Address, Listed, MessageId, MessageStanding, Reason, Selector};
use serde_json::{Value, json};

use crate::engine::Bodies;
use crate::frontend::http::failure::Failure;
use crate::frontend::http::requester::{Browsed, Requester};

/// The most messages that one request looks at, and the most groups that it describes.
const MAX_SCANNED: usize = 2_000_000;
const MAX_GROUPS: usize = 100;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    /// The dead letters that have one reason, and were meant for one queue.
    Dead(u16, Address),
    Parked,
    Damaged,
}

impl Group {
    fn of(standing: MessageStanding, dead_letter: Option<(Reason, Address)>) -> Option<Self> {
        match (standing, dead_letter) {
            (MessageStanding::Damaged, _) => Some(Self::Damaged),
            (_, Some((reason, intended))) => Some(Self::Dead(reason.0, intended)),
            (MessageStanding::Parked, None) => Some(Self::Parked),
            _ => None,
        }
    }

    pub fn of_listed(listed: &Listed) -> Option<Self> {
        Self::of(listed.standing, listed.dead_letter.clone())
    }

    pub fn of_browsed(browsed: &Browsed) -> Option<Self> {
        let letter = browsed.message.dead_letter();
        Self::of(
            browsed.standing,
            letter.map(|letter| (letter.cause.reason, letter.intended.clone())),
        )
    }

    /// A search may name the whole group, or only its reason, by number or by name.
    pub fn is_called(&self, wanted: &str) -> bool {
        let has_reason = |&reason: &u16| {
            let wanted = wanted.to_ascii_uppercase();
            wanted == reason.to_string()
                || wanted.trim_start_matches("MQRC_") == Reason(reason).name()
        };
        self.name() == wanted || matches!(self, Self::Dead(reason, _) if has_reason(reason))
    }

    /// What a search or a plan calls it.
    pub fn name(&self) -> String {
        match self {
            Self::Dead(reason, intended) => format!("{reason} {intended}"),
            Self::Parked => "parked".to_owned(),
            Self::Damaged => "damaged".to_owned(),
        }
    }
}

struct Summary {
    count: u64,
    first: MessageId,
}

/// `is_complete` is false if the queue has more messages or groups than one request takes.
pub async fn groups(
    Path(queue): Path<String>,
    mut requester: Requester,
) -> Result<Json<Value>, Failure> {
    super::open_existing(&mut requester, &queue, None).await?;
    let mut groups = BTreeMap::new();
    let mut scanned = 0;
    let count = |listed: Listed| {
        if let Some(group) = Group::of_listed(&listed) {
            if groups.len() == MAX_GROUPS && !groups.contains_key(&group) {
                return false;
            }
            let first = listed.message.id;
            groups
                .entry(group)
                .or_insert(Summary { count: 0, first })
                .count += 1;
        }
        scanned += 1;
        scanned < MAX_SCANNED
    };
    let is_complete = requester.list(count).await?;

    let mut rows = Vec::new();
    for (group, Summary { count, first }) in groups {
        let cause = cause_of(&mut requester, &group, first).await?;
        let mut row = json!({ "name": group.name(), "count": count, "cause": cause });
        if let Group::Dead(reason, intended) = group {
            row["reason"] = format!("{} {reason}", Reason(reason).name()).into();
            row["meant_for"] = intended.to_string().into();
        }
        rows.push(row);
    }
    Ok(Json(json!({ "groups": rows, "is_complete": is_complete })))
}

/// Says why the message with this id failed. The text is empty if the message has left meanwhile.
async fn cause_of(
    requester: &mut Requester,
    group: &Group,
    id: MessageId,
) -> Result<String, Failure> {
    /// The copies of a publication share an id, and may be in different groups.
    const MAX_COPIES: usize = 64;
    let mut cause = String::new();
    let note = |browsed: Browsed| {
        if Group::of_browsed(&browsed).as_ref() == Some(group) {
            let of_letter = browsed
                .message
                .dead_letter()
                .map(|letter| &*letter.cause.text);
            cause = of_letter
                .or(browsed.message.last_error())
                .unwrap_or_default()
                .to_owned();
        }
    };
    let selector = Selector {
        message_id: Some(id),
        correl_id: None,
    };
    requester
        .browse(selector, Bodies::None, MAX_COPIES, note)
        .await?;
    Ok(cause)
}
