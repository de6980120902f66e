//! What a definition must satisfy before it is stored.

use keelmq_protocol::{Quoted, Reason, Refusal, check_topic};

use crate::engine::catalog::Catalog;
use crate::engine::channels::check_complete;
use crate::engine::messaging::subscriptions;
use crate::objects::{Attributes, BASE_TOPIC, Config, Object, TopicDef};

/// A definition is one record, whose fields are bounded.
const MAX_TEXT: usize = 40 << 10;

pub fn check_size(attributes: &Attributes) -> Result<(), Refusal> {
    if attributes.text_length() > MAX_TEXT {
        return Err(Refusal::new(
            Reason::LIMIT_REACHED,
            format!("An object's attributes may have {MAX_TEXT} bytes of text. Shorten some."),
        ));
    }
    Ok(())
}

pub fn check_definition(
    catalog: &Catalog,
    new: &Object,
    old: Option<&Object>,
) -> Result<(), Refusal> {
    if let Some(subscription) = new.as_subscription() {
        subscription.selector.clone()?;
    }
    if new.is_default_object() {
        let has_topic = new.as_topic().is_some_and(|topic| !topic.string.is_empty())
            || new
                .as_subscription()
                .is_some_and(|subscription| !subscription.topic_string.is_empty());
        if has_topic {
            return Err(Refusal::new(
                Reason::TOPIC_STRING_ERROR,
                format!("{new} is only a pattern, and takes no TOPICSTR."),
            ));
        }
    } else if let Some(topic) = new.as_topic() {
        check_topic_object(catalog, topic, old.and_then(Object::as_topic))?;
    } else if let Some(channel) = new.as_channel() {
        check_complete(channel)?;
    }
    Ok(())
}

/// Refuses a topic object that would not fit the tree.
fn check_topic_object(
    catalog: &Catalog,
    new: TopicDef,
    old: Option<TopicDef>,
) -> Result<(), Refusal> {
    if old.is_some_and(|old| old.string != new.string) {
        return Err(Refusal::new(
            Reason::TOPIC_STRING_ERROR,
            format!("The TOPICSTR of {new} cannot change. Delete it, and define it again."),
        ));
    }
    if new.name == BASE_TOPIC {
        return match new.object.first_inherited() {
            Some(name) => Err(Refusal::new(
                Reason::ATTRIBUTE_MISSING,
                format!("{new} has no parent. Give {name} a value."),
            )),
            None => Ok(()),
        };
    }
    // IBM MQ has such objects, which stand for no topic.
    if new.string.is_empty() && new.name.starts_with("SYSTEM.") {
        return Ok(());
    }
    check_topic(&new.string)
        .map_err(|why| Refusal::new(why.reason, format!("{new} needs a TOPICSTR. {}", why.text)))?;
    if let Some(&other) = catalog.topics().get(&new.string)
        && other != new.id
    {
        let text = format!(
            "{} has the TOPICSTR {} already. Alter that one.",
            catalog[other],
            Quoted(&new.string)
        );
        return Err(Refusal::new(Reason::OBJECT_ALREADY_EXISTS, text));
    }
    Ok(())
}

/// Refuses a change of what a subscription is, and keeps its managed queue. Other objects pass unchanged.
pub fn check_changed_subscription(new: Object, old: &Object) -> Result<Object, Refusal> {
    let (Some(changed), Some(old), false) = (
        new.as_subscription(),
        old.as_subscription(),
        old.is_default_object(),
    ) else {
        return Ok(new);
    };
    let fixed = [
        ("TOPICSTR", changed.topic_string != old.topic_string),
        ("TOPICOBJ", changed.topic_object != old.topic_object),
        ("SELECTOR", changed.selector_text != old.selector_text),
        ("DESTCLAS", changed.is_managed != old.is_managed),
    ];
    if let Some((name, _)) = fixed.into_iter().find(|(_, differs)| *differs) {
        return Err(Refusal::new(
            Reason::SUBSCRIPTION_MISMATCH,
            format!("The {name} of {old} cannot change. Delete it, and define it again."),
        ));
    }
    subscriptions::check_destination(changed)?;
    Ok(if old.is_managed {
        new.with_managed_queue(&old.destination.queue)
    } else {
        new
    })
}

/// Whether messages would go elsewhere after the change.
pub fn changes_route(old: &Object, new: &Object) -> bool {
    match (&old.config, &new.config) {
        (Config::Alias(old), Config::Alias(new)) => old != new,
        (Config::Remote(old), Config::Remote(new)) => old != new,
        (Config::Queue(old), Config::Queue(new)) => old.transmits != new.transmits,
        (Config::Channel(before), Config::Channel(after)) => {
            old.kind.sends() && before.transmission_queue != after.transmission_queue
        }
        _ => false,
    }
}

/// True whenever DEDUPINT is given, even with its present value. A restart brings back the longer windows of
/// remembered ids, and setting the same value again must shorten them.
pub fn may_shorten_dedup_window(given: &Attributes) -> bool {
    given.get("DEDUPINT").is_some()
}
