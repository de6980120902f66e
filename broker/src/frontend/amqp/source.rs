//! What a receiving client asks for in its attach frame: a queue, a browse or a subscription.

use std::sync::Arc;

use keelmq_amqp::types::messaging::{
    DistributionMode, FilterSet, Source, TerminusDurability, TerminusExpiryPolicy,
};
use keelmq_amqp::types::performatives::Attach;
use keelmq_amqp::types::primitives::{Symbol, Value};
use keelmq_amqp::{Described, Descriptor};
use keelmq_protocol::{Quoted, Reason, Refusal};

use super::address::{self, Destination, TOPIC_PREFIX, has};
use crate::engine::{OpenTarget, Subscribe};
use crate::objects::JMS_MODEL;
use crate::selector::Expression;

const SELECTOR: (u64, &str) = (0x468C_0000_0004, "apache.org:selector-filter:string");
const NO_LOCAL: (u64, &str) = (0x468C_0000_0003, "apache.org:no-local-filter:list");

/// What the broker makes of a source.
pub struct Request {
    pub target: OpenTarget,
    /// The source of the broker's answer. Its address is filled in later if the broker chooses it.
    pub answer: Source,
    pub browses: bool,
    /// The subscription that ends if the client closes the link.
    pub durable_name: Option<String>,
}

#[derive(Default)]
struct Filters {
    selector: Option<Arc<Expression>>,
    no_local: bool,
    /// For the answer, which must repeat the filters that apply.
    applied: FilterSet,
}

fn described(descriptor: Descriptor, value: Value) -> Value {
    Value::Described(Box::new(Described { descriptor, value }))
}

impl Filters {
    /// Clients differ in a filter's key, so only its descriptor counts.
    fn parse(source: &Source) -> Result<Self, Refusal> {
        let mut filters = Self::default();
        for (key, value) in source.filter.iter().flat_map(|set| set.iter()) {
            let filter = match value {
                Value::Null => continue,
                Value::Described(filter) => filter,
                _ => return Err(unknown_filter(key)),
            };
            let is = |(code, name): (u64, &str)| match &filter.descriptor {
                Descriptor::Code(given) => *given == code,
                Descriptor::Name(given) => given.as_str() == name,
            };
            let value = match &filter.value {
                Value::String(text) if is(SELECTOR) && filters.selector.is_none() => {
                    filters.selector = Expression::parse(text)?;
                    filter.value.clone()
                }
                value if is(NO_LOCAL) => {
                    filters.no_local = true;
                    if matches!(value, Value::String(_)) {
                        value.clone()
                    } else {
                        Value::List(Vec::new())
                    }
                }
                _ => return Err(unknown_filter(key)),
            };
            filters
                .applied
                .insert(key.clone(), described(filter.descriptor.clone(), value));
        }
        Ok(filters)
    }
}

fn unknown_filter(key: &Symbol) -> Refusal {
    let text = format!(
        "The filter {} is not supported. Use one selector, as {}.",
        Quoted(key.as_str()),
        SELECTOR.1
    );
    Refusal::new(Reason::FUNCTION_NOT_SUPPORTED, text)
}

/// Qpid JMS ends the name of a shared subscription's link with `|` and a suffix that makes it unique.
fn subscription_name(
    link: &str,
    client_id: &str,
    is_shared: bool,
    is_global: bool,
    is_durable: bool,
) -> String {
    let name = if is_shared {
        link.split('|').next().unwrap_or(link)
    } else {
        link
    };
    let class = if is_durable { "AMQP" } else { "AMQP.NDURABLE" };
    // With its colons escaped, no client id can run into the name.
    let client = if is_global {
        String::new()
    } else {
        client_id.replace('\\', "\\\\").replace(':', "\\:")
    };
    format!("{class}:{client}:{name}")
}

impl Request {
    /// `temporary_topic` gives the address for a dynamic source that asks for one.
    pub fn parse(
        attach: &Attach,
        client_id: &Arc<str>,
        temporary_topic: String,
    ) -> Result<Self, Refusal> {
        let Some(source) = attach.source.as_deref() else {
            return Ok(Self::lookup(attach, client_id));
        };
        let filters = Filters::parse(source)?;
        let is_topic = address::is_topic(&source.capabilities);
        let mut answer = Source {
            address: source.address.clone(),
            dynamic: source.dynamic,
            filter: (!filters.applied.is_empty()).then_some(filters.applied),
            capabilities: address::known(&source.capabilities),
            ..Source::default()
        };
        if source.dynamic {
            answer.address = is_topic.then_some(temporary_topic);
        }
        let destination = match &answer.address {
            Some(address) => Destination::parse(address, is_topic)?,
            None if source.dynamic => Destination::Queue(JMS_MODEL.into()),
            None => {
                return Err(Refusal::new(
                    Reason::OBJECT_NAME_ERROR,
                    "The receiver has no address. Name a queue, or topic:// and a topic.",
                ));
            }
        };
        let selector = filters.selector;
        let filter = match destination {
            Destination::Topic(filter) => filter,
            // JMS gives no-local no meaning on a queue.
            Destination::Queue(address) => {
                let browses = matches!(source.distribution_mode, Some(DistributionMode::Copy));
                answer.distribution_mode = Some(if browses {
                    DistributionMode::Copy
                } else {
                    DistributionMode::Move
                });
                let target = OpenTarget::Selection { address, selector };
                return Ok(Self {
                    target,
                    answer,
                    browses,
                    durable_name: None,
                });
            }
        };
        let is_durable = !matches!(source.durable, TerminusDurability::None);
        let is_shared = has(&source.capabilities, "shared");
        let is_global = is_shared && has(&source.capabilities, "global");
        let name = (is_durable || is_shared)
            .then(|| subscription_name(&attach.name, client_id, is_shared, is_global, is_durable));
        answer.distribution_mode = Some(DistributionMode::Copy);
        answer.durable = source.durable.clone();
        if is_durable {
            answer.expiry_policy = TerminusExpiryPolicy::Never;
        }
        Ok(Self {
            durable_name: name.clone().filter(|_| is_durable),
            target: OpenTarget::Subscription(Subscribe {
                filter,
                name,
                is_durable,
                is_shared,
                new_only: false,
                selector,
                excluded_client: filters.no_local.then(|| Arc::clone(client_id)),
                replaces: true,
            }),
            answer,
            browses: false,
        })
    }

    /// An attach without a source asks for a durable subscription by its name. JMS does so to unsubscribe.
    fn lookup(attach: &Attach, client_id: &str) -> Self {
        let is_global = has(&attach.desired_capabilities, "global");
        let name = subscription_name(&attach.name, client_id, is_global, is_global, true);
        Self {
            durable_name: Some(name.clone()),
            target: OpenTarget::Subscription(Subscribe {
                name: Some(name),
                is_durable: true,
                ..Subscribe::default()
            }),
            answer: Source {
                durable: TerminusDurability::UnsettledState,
                expiry_policy: TerminusExpiryPolicy::Never,
                distribution_mode: Some(DistributionMode::Copy),
                capabilities: Some(vec![Symbol::from("topic")].into()),
                ..Source::default()
            },
            browses: false,
        }
    }
}

/// Completes the answer to a lookup with what is stored.
pub fn describe_subscription(answer: &mut Source, filter: &str, selector: String) {
    answer.address = Some(format!("{TOPIC_PREFIX}{filter}"));
    if !selector.is_empty() {
        let value = described(Descriptor::Code(SELECTOR.0), Value::String(selector));
        answer.filter = Some(
            [(Symbol::from("jms-selector"), value)]
                .into_iter()
                .collect(),
        );
    }
}
