//! Publishing: who gets a copy, and what a subscriber that cannot take one does to the publication.
//!
//! Invariant: a publication is decided whole before any of it is stored, and is then one atomic group with one body.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelmq_protocol::encoding::encoded_length;
use keelmq_protocol::{Quoted, Reason, Refusal};

use super::dead_letters::{self, Undeliverable};
use super::placement::{self, Body, Candidate, InUnit, NewMessage, Placement};
use super::{retained, storing, streaming};
use crate::engine::catalog::{Catalog, Filters, Lineage, filter_stem};
use crate::engine::env::{Counter, News};
use crate::engine::routing::{self, Route};
use crate::engine::store::{OWN_FIELDS, Store, Write};
use crate::ids::{ObjectId, QueueId};
use crate::journal::Header;
use crate::objects::{DeliveryRule, Namespace, Object, RETAINED_QUEUE, SubscriptionDef};
use crate::selector::Subject;

/// The most that a dead letter's header takes.
const DEAD_LETTER_HEADER: u64 = 4096;

/// What the selectors of all subscriptions may search in one publication, which is decided in one hold of the lock.
const MAX_SEARCH_COST: usize = 512 << 10;
/// This many characters of selectors and of searches take about as long as a change to one message.
const COST_PER_WORK: usize = 128;

/// Planning a copy, and reaching a queue that is in no CPU cache, cost about as much as this many changes to a message.
const WORK_PER_QUEUE: usize = 2;

/// Where one copy of a publication goes.
#[derive(Debug)]
pub struct Copy {
    placement: Placement,
    /// None for a dead letter, and for the copy that is retained.
    subscription: Option<ObjectId>,
}

/// What the plan needs to know of a publication.
pub struct Publication<'a> {
    pub route: &'a Route,
    pub topic: &'a Arc<str>,
    pub length: u64,
    pub persistent: bool,
    pub retain: bool,
    /// What each copy's record takes, without its header.
    pub field_bytes: u64,
    pub subject: Subject<'a>,
    /// The publisher's client id, if it has one.
    pub publisher: Option<&'a str>,
}

/// A subscription whose selector is not valid wants everything, so that its refusal of each copy is seen.
fn is_wanted_by(subscription: SubscriptionDef, message: &Subject) -> bool {
    match &subscription.selector {
        Ok(Some(selector)) => selector.selects(message),
        _ => true,
    }
}

/// The most that the copies of a publication may take in the log.
pub fn bytes_of_copies(store: &Store, topic: &str, field_bytes: u64) -> u64 {
    let header = if store.qmgr().dead_letter_queue.is_some() {
        DEAD_LETTER_HEADER
    } else {
        OWN_FIELDS
    };
    store.catalog().subscriptions_to(topic).len() as u64 * (field_bytes + header)
}

/// Decides what becomes of each subscriber's copy, or that nobody gets one.
pub fn plan(store: &mut Store, publication: &Publication) -> Result<Vec<Copy>, Refusal> {
    let mut plan = Plan::default();
    let copies = plan.all_copies(store, publication);
    let selecting = (plan.selector_bytes + publication.subject.search_cost()) / COST_PER_WORK;
    store.charge(selecting + WORK_PER_QUEUE * plan.copies.len());
    for queue in plan.full_queues {
        store.env.publish(News::QueueFull(queue));
    }
    let copies = copies?;
    for subscription in plan.skipped {
        store.env.count(subscription, Counter::Skipped);
    }
    Ok(copies)
}

/// The filter of the persistent publications that this subscription makes fail, and why, if it does.
pub fn obstacle(store: &Store, subscription: SubscriptionDef) -> Option<(String, Refusal)> {
    /// It runs under the lock, for every subscription that is full.
    const MAX_TOPICS: usize = 64;
    let catalog = store.catalog();
    let copy_under = |lineage: &Lineage| {
        Plan::default().copy_for(store, subscription, lineage, Candidate::new(0, true))
    };
    let stem = filter_stem(&subscription.filter);
    match copy_under(&catalog.lineage(&stem)) {
        Err(why) => return Some((subscription.filter.to_string(), why)),
        Ok(Some(copy)) if copy.subscription.is_some() => return None,
        Ok(_) => {}
    }
    // Its queue takes nothing, and a topic object further down may not allow a dead letter or a skip.
    let filter = Filters::of(&subscription.filter);
    let topics = catalog
        .topics()
        .range(stem.clone()..)
        .map(|(topic, _)| topic);
    topics
        .take_while(|topic| topic.starts_with(&stem))
        .take(MAX_TOPICS)
        .filter(|topic| !filter.matching(topic).is_empty())
        .find_map(|topic| {
            let lineage = catalog.lineage(topic);
            let why = copy_under(&lineage).err()?;
            (!lineage.hides_from(&subscription.filter)).then(|| (topic.clone(), why))
        })
}

/// Refuses a topic string that is only the name of a topic object with another string.
fn check_not_an_object_name(catalog: &Catalog, topic: &str) -> Result<(), Refusal> {
    let named = catalog
        .lookup(Namespace::Topic, topic)
        .and_then(Object::as_topic);
    let is_meant = || {
        catalog.topics().contains_key(topic)
            || catalog
                .subscriptions_to(topic)
                .any(|subscription| subscription.filter.starts_with(topic))
    };
    match named {
        Some(named) if !is_meant() => Err(Refusal::new(
            Reason::TOPIC_STRING_ERROR,
            format!(
                "No subscription names the topic string '{topic}', which is the name of {named}. Publish to its TOPICSTR, '{}'. If you do mean this string, define a topic with it.",
                named.config.string
            ),
        )),
        _ => Ok(()),
    }
}

/// What planning a publication has found so far.
#[derive(Default)]
struct Plan {
    /// The copies that each queue is to get.
    copies: BTreeMap<QueueId, u64>,
    full_queues: Vec<QueueId>,
    skipped: Vec<ObjectId>,
    selector_bytes: usize,
}

impl Plan {
    fn all_copies(
        &mut self,
        store: &Store,
        publication: &Publication,
    ) -> Result<Vec<Copy>, Refusal> {
        let &Publication {
            route,
            topic,
            length,
            persistent,
            ..
        } = publication;
        let catalog = store.catalog();
        let lineage = catalog.lineage(topic);
        lineage.check_allows_publishing()?;
        check_not_an_object_name(catalog, topic)?;
        placement::check_route(catalog, route, length)?;
        // Without this, a full disk would first show as a dead-letter queue that takes no copy.
        store.check_space_for_messages(Write::NewData, persistent, 0)?;
        let message = Candidate::new(length, persistent);
        let mut copies = Vec::new();
        for subscription in catalog.subscriptions_to(topic) {
            if publication.subject.search_cost() > MAX_SEARCH_COST {
                let text = format!(
                    "The LIKE patterns of the subscriptions to {} would search more than {MAX_SEARCH_COST} characters of this publication's properties. Move its long values into the body, or use fewer patterns. DISPLAY SUB(*) SELECTOR shows them.",
                    Quoted(topic)
                );
                return Err(Refusal::new(Reason::LIMIT_REACHED, text));
            }
            self.selector_bytes += subscription.selector_text.len();
            let is_own = publication.publisher.is_some()
                && publication.publisher == subscription.excluded_client.as_deref();
            if !is_own
                && !lineage.hides_from(&subscription.filter)
                && is_wanted_by(subscription, &publication.subject)
            {
                copies.extend(self.copy_for(store, subscription, &lineage, message)?);
            }
        }
        if publication.retain {
            copies.push(retained_copy(store, topic, message)?);
        }
        let records: u64 = copies
            .iter()
            .map(|copy| publication.field_bytes + encoded_length(&copy.placement.header))
            .sum();
        // A long body is admitted part by part.
        let body_bytes = length.min(store.piece_length() as u64);
        store.check_space_for_messages(Write::NewData, persistent, body_bytes + records)?;
        Ok(copies)
    }

    fn take_room(
        &mut self,
        store: &Store,
        placement: Placement,
        length: u64,
    ) -> Result<Placement, Refusal> {
        let queue = placement.target.queue();
        let earlier = self.copies.entry(queue).or_default();
        if let Err(why) = placement::check_room(store, queue, *earlier, length) {
            if why.reason == Reason::Q_FULL {
                self.full_queues.push(queue);
            }
            return Err(why);
        }
        *earlier += 1;
        Ok(placement)
    }

    fn place(
        &mut self,
        store: &Store,
        subscription: SubscriptionDef,
        message: Candidate,
    ) -> Result<Placement, Refusal> {
        let catalog = store.catalog();
        subscription.object.check_built()?;
        if let Err(why) = &subscription.selector {
            return Err(why.clone());
        }
        let route = routing::resolve(catalog, &subscription.destination)?;
        placement::check_not_for_commands(&catalog[route.last()])?;
        let placement = placement::check_destination(
            catalog,
            &route,
            message.dropping_persistence_if_needed(),
        )?;
        streaming::check_needs_no_copy(store.queue(placement.target.queue()))?;
        self.take_room(store, placement, message.length)
    }

    /// None skips this subscriber.
    fn copy_for(
        &mut self,
        store: &Store,
        subscription: SubscriptionDef,
        lineage: &Lineage,
        message: Candidate,
    ) -> Result<Option<Copy>, Refusal> {
        let why = match self.place(store, subscription, message) {
            Ok(placement) => {
                return Ok(Some(Copy {
                    placement,
                    subscription: Some(subscription.id),
                }));
            }
            Err(why) => why,
        };
        let (uses_dead_letter_queue, topic) = lineage.find(|topic| topic.uses_dead_letter_queue);
        let undeliverable = Undeliverable {
            why: &why,
            intended: &subscription.destination,
            length: message.length,
            persistent: message.persistent,
            by: subscription.object,
            forbidden_by: (!uses_dead_letter_queue).then_some(topic.object),
        };
        let causes = match dead_letters::place(store, &undeliverable) {
            Ok(placement) => match self.take_room(store, placement, message.length) {
                Ok(placement) => {
                    return Ok(Some(Copy {
                        placement,
                        subscription: None,
                    }));
                }
                Err(full) => format!("{} Nor can it be dead-lettered: {}", why.text, full.text),
            },
            Err(both) => both.text,
        };
        let (setting, (rule, topic)) = if message.persistent {
            ("PMSGDLV", lineage.find(|topic| topic.persistent_delivery))
        } else {
            (
                "NPMSGDLV",
                lineage.find(|topic| topic.non_persistent_delivery),
            )
        };
        if rule == DeliveryRule::AllAvailable
            || (rule == DeliveryRule::AllDurable && subscription.object.policy.is_temporary)
        {
            self.skipped.push(subscription.id);
            return Ok(None);
        }
        let text = format!(
            "Nobody gets the publication, because {subscription} cannot take it and {topic} has {setting}({}). {causes}",
            rule.keyword()
        );
        Err(Refusal {
            cause: Some(why.reason),
            ..Refusal::new(Reason::PUBLICATION_FAILURE, text)
        })
    }
}

fn retained_copy(store: &Store, topic: &Arc<str>, message: Candidate) -> Result<Copy, Refusal> {
    let queue = store.catalog().find_queue(RETAINED_QUEUE)?.id;
    let placement = placement::check_destination(store.catalog(), &Route::to(queue), message)?;
    if !retained::has_retained(store, topic) {
        placement::check_room(store, queue, 0, message.length)?;
    }
    Ok(Copy {
        placement: placement.with_header(Header::Retained(Arc::clone(topic))),
        subscription: None,
    })
}

/// `enlist` gives a copy its place in the publisher's unit of work, if there is one. It is told the copy's persistence.
pub fn store_copies(
    store: &mut Store,
    copies: Vec<Copy>,
    mut message: NewMessage,
    persistent: bool,
    mut enlist: impl FnMut(bool) -> Option<InUnit>,
) {
    let is_alone = matches!(&copies[..], [Copy { subscription: Some(_), placement }] if placement.persistent == persistent);
    // A copy that is not persistent waits for the shared body, and so for the group that makes the others durable.
    if !is_alone && !copies.is_empty() {
        storing::share_body(store, &mut message, persistent);
    }
    for Copy {
        placement,
        subscription,
    } in copies
    {
        if let Some(subscription) = subscription {
            store.env.count(subscription, Counter::Copies);
        }
        let mut copy = message.clone();
        if matches!(placement.header, Some(Header::Retained(_))) {
            copy.counts = Default::default();
            copy.envelope.reports = Default::default();
        }
        let in_unit = enlist(placement.persistent);
        storing::store_message(store, placement, copy, in_unit);
    }
    if let Body::Chunked { id, .. } = message.body {
        store.drop_body_if_unused(id);
    }
}

/// What the copies that [`send_retained`] makes would take in the log.
pub fn bytes_of_retained(store: &Store, filter: &str) -> u64 {
    retained::matching(store, filter)
        .map(|(_, envelope)| OWN_FIELDS + envelope.logged_length())
        .sum()
}

/// Gives a new subscription what is kept for its filter. Returns how many copies its queue refused.
pub fn send_retained(store: &mut Store, subscription: ObjectId) -> usize {
    let subscription = store.catalog().shared(subscription);
    let subscription = subscription
        .as_subscription()
        .expect("it was just made as one");
    let kept: Vec<_> = retained::matching(store, &subscription.filter)
        .map(|(key, _)| key.clone())
        .collect();
    let mut refused = 0;
    for key in kept {
        let (topic, message) = &key;
        let lineage = store.catalog().lineage(topic);
        let messages = store.messages();
        let Some(slot) = messages.find(*message) else {
            continue;
        };
        let entry = &messages[slot];
        let subject = Subject::new(
            &store.state().retained[&key],
            messages.message_id(slot),
            entry.priority,
            entry.is_persistent(),
        );
        if !entry.status.is_queued()
            || !is_wanted_by(subscription, &subject)
            || store.is_expired(slot)
            || messages.is_marked_expired(slot)
            || lineage.hides_from(&subscription.filter)
        {
            continue;
        }
        let length = store.state().body_length(slot);
        let candidate = Candidate::new(length.into(), entry.is_persistent());
        let Ok(Some(Copy { placement, .. })) =
            Plan::default().copy_for(store, subscription, &lineage, candidate)
        else {
            refused += 1;
            continue;
        };
        let mut envelope = store.state().retained[&key].clone();
        if let Some(publication) = &mut envelope.publication {
            publication.retained = true;
        }
        let new = NewMessage {
            message_id: messages.message_id(slot),
            priority: entry.priority,
            expires_at: messages.expiry_times.get(&slot).copied(),
            counts: Default::default(),
            is_restored: false,
            envelope,
            body: Body::Chunked {
                id: messages.bodies[&slot],
                length,
            },
        };
        // The commit that made it the retained publication may not be durable yet.
        store.hold_back(placement.target.queue());
        storing::store_message(store, placement, new, None);
    }
    refused
}
