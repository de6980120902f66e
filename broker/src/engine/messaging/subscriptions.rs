//! Making a subscription, whether a client or an administrator asks for it.
//!
//! Invariant: a managed subscription and its queue begin in one atomic group. One that is not durable is never logged.

use std::sync::Arc;

use keelmq_protocol::{Reason, Refusal, check_topic};

use super::publish;
use crate::engine::catalog::{Catalog, filter_stem};
use crate::engine::env::Level;
use crate::engine::store::{Store, Write};
use crate::objects::{Kind, Namespace, Object, QueueDef, SubscriptionDef};

const MANAGED_PREFIX: &str = "SYSTEM.MANAGED.";

/// A managed queue ends with its subscription, so no other may use it.
pub fn check_destination(subscription: SubscriptionDef) -> Result<(), Refusal> {
    let queue = &subscription.destination.queue;
    if !subscription.is_managed && (queue.is_empty() || queue.starts_with(MANAGED_PREFIX)) {
        let text = format!(
            "{subscription} needs DEST(queue), with a queue that is not managed, or DESTCLAS(MANAGED)."
        );
        return Err(Refusal::new(Reason::ATTRIBUTE_MISSING, text));
    }
    Ok(())
}

/// The queue that the broker made for a subscription.
pub fn managed_queue<'a>(
    catalog: &'a Catalog,
    subscription: SubscriptionDef,
) -> Option<QueueDef<'a>> {
    let queue = catalog
        .lookup(Namespace::Queue, &subscription.destination.queue)?
        .as_queue()?;
    (subscription.is_managed && queue.name.starts_with(MANAGED_PREFIX)).then_some(queue)
}

/// Refuses to delete a managed queue by itself, since every publication for its subscription would then fail.
pub fn check_not_managed(catalog: &Catalog, queue: QueueDef) -> Result<(), Refusal> {
    if !queue.name.starts_with(MANAGED_PREFIX) {
        return Ok(());
    }
    let owner = catalog
        .starting_with(Namespace::Subscription, "")
        .filter_map(Object::as_subscription)
        .find(|subscription| {
            subscription.is_managed && subscription.destination.queue == queue.name
        });
    match owner {
        Some(owner) => Err(Refusal::new(
            Reason::OBJECT_IN_USE,
            format!(
                "{queue} is the managed queue of {owner}. DELETE {owner} deletes both, and CLEAR {queue} empties it."
            ),
        )),
        None => Ok(()),
    }
}

fn whole_filter(catalog: &Catalog, subscription: SubscriptionDef) -> Result<String, Refusal> {
    let mut parts = Vec::new();
    if let Some(name) = &subscription.topic_object {
        parts.extend(
            catalog
                .find(Namespace::Topic, name)?
                .as_topic()
                .map(|topic| topic.config.string.as_str()),
        );
    }
    parts.push(&subscription.topic_string);
    parts.retain(|part| !part.is_empty());
    let filter = parts.join("/");
    check_topic(&filter)?;
    Ok(filter)
}

/// A subscription that has passed every check, so that making it cannot fail.
pub struct Checked {
    object: Object,
    /// For its managed queue, if it has one.
    model: Option<Arc<Object>>,
    new_only: bool,
}

/// With `new_only` the subscription will get no retained publications.
pub fn check(
    store: &mut Store,
    subscription: SubscriptionDef,
    new_only: bool,
) -> Result<Checked, Refusal> {
    let catalog = store.catalog();
    let filter = whole_filter(catalog, subscription)?;
    subscription.selector.clone()?;
    let is_durable = !subscription.object.policy.is_temporary;
    let lineage = catalog.lineage(&filter_stem(&filter));
    lineage.check_allows_subscribing(is_durable)?;
    let mut model = None;
    if subscription.is_managed {
        let name = lineage.get(|topic| {
            if is_durable {
                topic.durable_model.as_deref()
            } else {
                topic.non_durable_model.as_deref()
            }
        });
        model = Some(catalog.shared(catalog.find_as(Kind::ModelQueue, name)?.id));
    }
    check_destination(subscription)?;
    let new = subscription.object.with_filter(&filter);
    store.check_space_for(
        &new,
        if subscription.is_made_by_client {
            Write::NewData
        } else {
            Write::Definition
        },
    )?;
    let retained_bytes = if is_durable && !new_only {
        publish::bytes_of_retained(store, &filter)
    } else {
        0
    };
    if retained_bytes > 0 {
        store.check_space(Write::NewData, retained_bytes)?;
    }
    Ok(Checked {
        object: new,
        model,
        new_only,
    })
}

/// Returns a note if its queue refused some retained publications.
pub fn create(store: &mut Store, checked: Checked) -> Option<String> {
    let Checked {
        object: mut new,
        model,
        new_only,
    } = checked;
    let is_durable = !new.policy.is_temporary;
    let refused = store.atomically(|store| {
        if let Some(model) = model {
            let class = if is_durable { "DURABLE" } else { "NDURABLE" };
            let name = format!("{MANAGED_PREFIX}{class}.{:016X}", store.env.random.u64(..));
            new = new.with_managed_queue(&name);
            let queue = Object::queue_from_model(store.new_id(), name, &model, !is_durable);
            store.define(&queue);
        }
        store.define(&new);
        if new_only {
            0
        } else {
            publish::send_retained(store, new.id)
        }
    });
    if refused == 0 {
        return None;
    }
    let note = format!(
        "The queue of {new} refused {refused} retained publications. Raise its limits, and subscribe again."
    );
    store.env.log(Level::Warning, note.clone());
    Some(note)
}
