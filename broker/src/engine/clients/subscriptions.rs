//! A client's subscriptions: making, resuming and ending them. One that is not durable ends with its handle.

use keelmq_protocol::limits::MAX_LABEL;
use keelmq_protocol::{Quoted, Reason, Refusal};

use super::handles::Opened;
use super::usage::Usage;
use super::{Handle, Services};
use crate::engine::access::Peer;
use crate::engine::api::Subscribe;
use crate::engine::catalog::filter_stem;
use crate::engine::messaging::subscriptions::{self, Checked};
use crate::engine::routing;
use crate::engine::store::Store;
use crate::ids::ObjectId;
use crate::objects::{Namespace, Object, Rights, SubscriptionDef};

fn find<'a>(store: &'a Store, name: &str) -> Option<SubscriptionDef<'a>> {
    store
        .catalog()
        .lookup(Namespace::Subscription, name)?
        .as_subscription()
}

fn no_such(name: &str) -> Refusal {
    Refusal::new(
        Reason::NO_SUBSCRIPTION,
        format!(
            "There is no durable subscription {}. Names are case-sensitive.",
            Quoted(name)
        ),
    )
}

/// Opens a handle on a subscription's queue.
pub(super) fn subscribe(
    services: &mut Services,
    usage: &Usage,
    peer: &Peer,
    wanted: &Subscribe,
) -> Result<Opened, Refusal> {
    let id_of = |name| find(services.store, name).map(|existing| existing.id);
    let id = match wanted.name.as_deref().map(|name| (name, id_of(name))) {
        Some((_, Some(existing))) => resume(services, usage, peer, existing, wanted)?,
        Some((name, None)) if wanted.filter.is_empty() => return Err(no_such(name)),
        _ => {
            let (id, checked) = check_new(services, peer, wanted)?;
            subscriptions::create(services.store, checked);
            id
        }
    };
    let catalog = services.store.catalog();
    let subscription = catalog.subscription(id);
    let route = routing::resolve(catalog, &subscription.destination)?;
    let Some(queue) = route.queue() else {
        let text = format!(
            "The DEST of {subscription} is {}, which stands for a topic and holds no messages. Name a queue with ALTER {subscription} DEST(name).",
            catalog[route.first()]
        );
        return Err(Refusal::new(Reason::OBJECT_TYPE_ERROR, text));
    };
    Ok(Opened {
        name: catalog[queue].name.clone(),
        handle: Handle::new(route.behind(id), subscription.object.policy.is_temporary),
    })
}

fn selector_text(wanted: &Subscribe) -> &str {
    wanted
        .selector
        .as_ref()
        .map_or("", |selector| selector.text())
}

fn check_new(
    services: &mut Services,
    peer: &Peer,
    wanted: &Subscribe,
) -> Result<(ObjectId, Checked), Refusal> {
    let Services { store, access, .. } = services;
    if !wanted.filter.is_empty() {
        access.authorise_topic(store, peer, &filter_stem(&wanted.filter), Rights::SUB)?;
    }
    let name = match &wanted.name {
        Some(name) => check_subscription_name(name)?.to_owned(),
        None => format!("SYSTEM.NDURABLE.{:016X}", store.env.random.u64(..)),
    };
    let excluded_client = wanted.excluded_client.as_deref().unwrap_or_default();
    let object = Object::client_subscription(
        store.new_id(),
        name,
        &wanted.filter,
        &peer.user,
        wanted.is_durable,
    )
    .with_subscriber_options(selector_text(wanted), wanted.is_shared, excluded_client);
    let subscription = object.as_subscription().expect("it was just made as one");
    let checked = subscriptions::check(store, subscription, wanted.new_only)?;
    Ok((object.id, checked))
}

fn check_subscription_name(name: &str) -> Result<&str, Refusal> {
    if !(1..=MAX_LABEL).contains(&name.len())
        || name.contains(char::is_control)
        || name.ends_with(['*', ' '])
        || name.starts_with("SYSTEM.")
    {
        let text = format!(
            "{} cannot name a subscription. Use a line of 1 to {MAX_LABEL} bytes that neither starts with SYSTEM. nor ends with * or a space.",
            Quoted(name)
        );
        return Err(Refusal::new(Reason::OBJECT_NAME_ERROR, text));
    }
    Ok(name)
}

/// Returns the subscription to open, which is a new one if the client has replaced it.
fn resume(
    services: &mut Services,
    usage: &Usage,
    peer: &Peer,
    id: ObjectId,
    wanted: &Subscribe,
) -> Result<ObjectId, Refusal> {
    let Services { store, access, .. } = services;
    let stem = filter_stem(&store.catalog().subscription(id).filter);
    access.authorise_topic(store, peer, &stem, Rights::SUB | Rights::RESUME)?;
    let subscription = store.catalog().subscription(id);
    check_owner(peer, subscription)?;
    let mismatch = mismatch(subscription, wanted);
    if !(subscription.is_shared && wanted.is_shared && mismatch.is_none()) {
        check_not_in_use(usage, subscription)?;
    }
    let Some(text) = mismatch else {
        return Ok(id);
    };
    let is_same_kind = subscription.is_shared == wanted.is_shared;
    if !(wanted.replaces && is_same_kind && subscription.is_made_by_client) {
        return Err(Refusal::new(Reason::SUBSCRIPTION_MISMATCH, text));
    }
    // The old one and its messages must stay if the new one is refused.
    let (new_id, checked) = check_new(services, peer, wanted)?;
    services.store.atomically(|store| {
        delete_subscription(store, usage, id)?;
        subscriptions::create(store, checked);
        Ok(new_id)
    })
}

/// How a subscription differs from the one that a client asks for, if it does.
fn mismatch(subscription: SubscriptionDef, wanted: &Subscribe) -> Option<String> {
    let difference = if wanted.filter.is_empty() && wanted.selector.is_none() {
        return None;
    } else if !wanted.filter.is_empty() && wanted.filter != subscription.filter {
        format!("has the filter {}", Quoted(&subscription.filter))
    } else if selector_text(wanted) != subscription.selector_text {
        format!("has the selector {}", Quoted(&subscription.selector_text))
    } else if wanted.excluded_client.as_deref() != subscription.excluded_client.as_deref() {
        "has another setting for no-local".to_owned()
    } else if wanted.is_shared != subscription.is_shared {
        "has another setting for sharing".to_owned()
    } else {
        return None;
    };
    Some(format!(
        "{subscription} {difference}. Give that one, or unsubscribe first."
    ))
}

fn check_owner(peer: &Peer, subscription: SubscriptionDef) -> Result<(), Refusal> {
    // A shared subscription is its first user's too, because its messages would otherwise go to a stranger.
    let is_owner = (subscription.is_made_by_client || !peer.user.is_empty())
        && subscription.user == *peer.user;
    if subscription.object.is_default_object() || !(peer.administers || is_owner) {
        return Err(Refusal::new(
            Reason::NOT_AUTHORIZED,
            format!("{subscription} is somebody else's. Choose another name."),
        ));
    }
    Ok(())
}

fn check_not_in_use(usage: &Usage, subscription: SubscriptionDef) -> Result<(), Refusal> {
    if usage.open_handles(subscription.id) > 0 {
        let remedy = if subscription.is_shared {
            "Close all its consumers before you change or end it."
        } else {
            "To share the work, give a subscription a queue with DEFINE SUB."
        };
        let text = format!("Another client has {subscription} open. {remedy}");
        return Err(Refusal::new(Reason::SUBSCRIPTION_IN_USE, text));
    }
    Ok(())
}

pub(super) fn unsubscribe(
    store: &mut Store,
    usage: &Usage,
    peer: &Peer,
    name: &str,
) -> Result<(), Refusal> {
    let subscription = find(store, name).ok_or_else(|| no_such(name))?;
    check_owner(peer, subscription)?;
    check_not_in_use(usage, subscription)?;
    delete_subscription(store, usage, subscription.id)
}

/// A managed queue goes with its subscription, in one atomic group, whatever it holds.
pub fn delete_subscription(store: &mut Store, usage: &Usage, id: ObjectId) -> Result<(), Refusal> {
    let mut objects = vec![id];
    if let Some(queue) =
        subscriptions::managed_queue(store.catalog(), store.catalog().subscription(id))
    {
        usage.check_idle(store, queue.object)?;
        objects.push(queue.object.id);
    }
    store.atomically(|store| {
        for object in objects {
            store.delete(object);
        }
    });
    Ok(())
}
