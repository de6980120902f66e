//! Notes on a definition that is allowed, but may not be what was meant.

use super::Inspector;
use crate::engine::messaging::streaming;
use crate::engine::routing;
use crate::ids::ObjectId;
use crate::objects::{
    Attribute, Attributes, Config, Namespace, Object, Role, Type, Value, in_mqsc,
    is_only_expiry_cap,
};
use crate::status::advice;

/// The settings of a queue that only its clients obey.
const FOR_CLIENTS: [&str; 4] = ["MAXRATE", "LEASE", "BOTHRESH", "EXCLUSIVE"];

/// It looks only at the attributes that were just `given`.
pub fn on_definition(inspector: Inspector, object: ObjectId, given: &Attributes) -> Vec<String> {
    let object = &inspector.catalog()[object];
    let note = |attribute: &Attribute| {
        on_attribute(inspector, object, attribute, given.get(attribute.name)?)
    };
    object.kind.attributes().iter().filter_map(note).collect()
}

fn on_attribute(
    inspector: Inspector,
    object: &Object,
    attribute: &Attribute,
    value: &Value,
) -> Option<String> {
    let catalog = inspector.catalog();
    let qmgr = catalog.qmgr();
    let name = attribute.name;
    if object.is_transmission_queue()
        && FOR_CLIENTS.contains(&name)
        && *value != attribute.default_value()
    {
        return Some(format!(
            "{name} applies to clients that get from this queue, and has no effect on its channel."
        ));
    }
    match value {
        Value::Text(queue)
            if name == "DEADQ"
                && routing::transmission_queue(catalog, qmgr.object, queue).is_ok() =>
        {
            Some(format!(
                "DEADQ({}) is a transmission queue, and takes no dead letters.",
                in_mqsc(queue)
            ))
        }
        Value::Text(custom) if name == "CUSTOM" && attribute.role == Role::Setting => {
            (!custom.is_empty() && !is_only_expiry_cap(custom)).then(|| {
                "Of CUSTOM, only CAPEXPRY(n) has an effect, with n in tenths of a second."
                    .to_owned()
            })
        }
        _ if name == "STREAMQ"
            && let Some(queue) = object.as_queue()
            && let Some(stream) = &queue.config.stream
            && let Err(why) = streaming::route_of_copies(catalog, queue, stream) =>
        {
            Some(format!("The STREAMQ takes no copies yet. {}", why.text))
        }
        Value::Text(queue)
            if attribute.values == Type::QueueName
                && !queue.is_empty()
                && names_queues_here(object) =>
        {
            let is_missing = catalog.lookup(Namespace::Queue, queue).is_none();
            is_missing.then(|| {
                format!(
                    "{name}({}) names a queue that does not exist yet.",
                    in_mqsc(queue)
                )
            })
        }
        _ if name == "MAXDEPTH" => {
            let finding = advice::outgrows(
                &inspector.queue_status(object.as_queue()?),
                inspector.disk(),
            )?;
            Some(format!("{} {}", finding.text, finding.next_step))
        }
        _ if name == "MAXLOGSZ" => {
            let least = 2 * inspector.segment_bytes();
            qmgr.max_log_size.filter(|limit| *limit < least).map(|_| {
                format!(
                    "MAXLOGSZ is under two segments, so even with empty queues a put can be refused until a segment is freed. Use {}MB or more.",
                    least >> 20
                )
            })
        }
        Value::Number(length) if name == "MAXMSGL" && *length > qmgr.max_length => Some(format!(
            "The queue manager's MAXMSGL({}) is lower, and still applies. Raise it with ALTER QMGR MAXMSGL({length}).",
            qmgr.max_length
        )),
        _ => None,
    }
}

fn names_queues_here(object: &Object) -> bool {
    match &object.config {
        Config::Alias(alias) => !alias.is_for_topic,
        Config::Subscription(subscription) => subscription.destination.qmgr.is_none(),
        _ => true,
    }
}
