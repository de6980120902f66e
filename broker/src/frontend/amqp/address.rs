//! What an AMQP address names.

use keelmq_amqp::types::primitives::{Array, Symbol};
use keelmq_protocol::{Address, Quoted, Reason, Refusal, check_topic};

/// The broker announces it, and Qpid JMS then puts it before the name of each topic.
pub const TOPIC_PREFIX: &str = "topic://";
/// IBM MQ's JMS classes name a queue `queue://QMGR/NAME`, or `queue:///NAME`.
const QUEUE_PREFIX: &str = "queue://";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Destination {
    Queue(Address),
    Topic(String),
}

impl Destination {
    /// `is_topic` says that a capability or an annotation marks the address as a topic, so it needs no prefix.
    pub fn parse(address: &str, is_topic: bool) -> Result<Self, Refusal> {
        // IBM's JMS classes put options after a `?`. In a topic string they would silently name another topic.
        if let Some((name, options)) = address.split_once('?')
            && options.contains('=')
        {
            let text = format!(
                "An address takes no options. Use {}, without {}.",
                Quoted(name),
                Quoted(options)
            );
            return Err(Refusal::new(Reason::OBJECT_NAME_ERROR, text));
        }
        if let Some(topic) = address
            .strip_prefix(TOPIC_PREFIX)
            .or(is_topic.then_some(address))
        {
            check_topic(topic)?;
            return Ok(Self::Topic(topic.to_owned()));
        }
        let address = match address.strip_prefix(QUEUE_PREFIX) {
            None => address.into(),
            Some(path) => match path.split_once('/') {
                None => path.into(),
                Some((qmgr, queue)) => Address {
                    queue: queue.to_owned(),
                    qmgr: (!qmgr.is_empty()).then(|| qmgr.to_owned()),
                },
            },
        };
        address.check()?;
        Ok(Self::Queue(address))
    }

    /// A temporary topic needs no object, only a string that nobody else uses.
    pub fn temporary_topic(unique: impl std::fmt::Display) -> String {
        format!("{TOPIC_PREFIX}temporary/{unique}")
    }
}

pub fn has(capabilities: &Option<Array<Symbol>>, wanted: &str) -> bool {
    let mut all = capabilities.iter().flat_map(|array| array.iter());
    all.any(|capability| capability.as_str() == wanted)
}

pub fn is_topic(capabilities: &Option<Array<Symbol>>) -> bool {
    has(capabilities, "topic") || has(capabilities, "temporary-topic")
}

/// The capabilities that say what a terminus is, which the broker's answer repeats.
pub fn known(capabilities: &Option<Array<Symbol>>) -> Option<Array<Symbol>> {
    let kinds = [
        "queue",
        "topic",
        "temporary-queue",
        "temporary-topic",
        "shared",
        "global",
    ];
    let found: Array<Symbol> = kinds
        .into_iter()
        .filter(|kind| has(capabilities, kind))
        .map(Symbol::from)
        .collect();
    (!found.is_empty()).then_some(found)
}
