//! The configuration of topics and subscriptions.

use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{Address, Refusal};

use super::fields::Fields;
use crate::selector::Expression;

/// Which subscribers must get a publication for it to succeed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum DeliveryRule {
    #[default]
    All,
    AllDurable,
    AllAvailable,
}

impl DeliveryRule {
    const KEYWORDS: [(&str, Self); 3] = [
        ("ALL", Self::All),
        ("ALLDUR", Self::AllDurable),
        ("ALLAVAIL", Self::AllAvailable),
    ];

    pub fn keyword(self) -> &'static str {
        Self::KEYWORDS[self as usize].0
    }
}

/// A setting of `None` is inherited from the topic above.
#[derive(Debug)]
pub struct TopicConfig {
    pub string: String,
    pub blocks_wildcards: bool,
    pub allows_publishing: Option<bool>,
    pub allows_subscribing: Option<bool>,
    pub allows_durable: Option<bool>,
    pub default_priority: Option<u8>,
    pub default_persistent: Option<bool>,
    pub persistent_delivery: Option<DeliveryRule>,
    pub non_persistent_delivery: Option<DeliveryRule>,
    pub uses_dead_letter_queue: Option<bool>,
    pub durable_model: Option<String>,
    pub non_durable_model: Option<String>,
    pub dedup_window: Option<Duration>,
    pub expiry_cap: Option<Option<Duration>>,
}

impl TopicConfig {
    pub(super) fn parse(fields: Fields) -> Self {
        let switch = |name| fields.choice(name, &[("ENABLED", true), ("DISABLED", false)]);
        let yes_or_no = |name| fields.choice(name, &[("YES", true), ("NO", false)]);
        Self {
            string: fields.string("TOPICSTR"),
            blocks_wildcards: fields.is("WILDCARD", "BLOCK"),
            allows_publishing: switch("PUB"),
            allows_subscribing: switch("SUB"),
            allows_durable: yes_or_no("DURSUB"),
            default_priority: fields
                .number_unless_word("DEFPRTY")
                .map(|priority| priority as u8),
            default_persistent: yes_or_no("DEFPSIST"),
            persistent_delivery: fields.choice("PMSGDLV", &DeliveryRule::KEYWORDS),
            non_persistent_delivery: fields.choice("NPMSGDLV", &DeliveryRule::KEYWORDS),
            uses_dead_letter_queue: yes_or_no("USEDLQ"),
            durable_model: fields.name("MDURMDL"),
            non_durable_model: fields.name("MNDURMDL"),
            dedup_window: fields.limit("DEDUPINT").map(Duration::from_millis),
            expiry_cap: super::expiry_cap::parse(fields.0),
        }
    }
}

#[derive(Debug)]
pub struct SubscriptionConfig {
    /// The whole filter. The broker builds it from `topic_object` and `topic_string` when it makes the subscription.
    pub filter: String,
    pub topic_object: Option<String>,
    pub topic_string: String,
    pub destination: Address,
    /// Whether the broker made its queue, which then ends with it.
    pub is_managed: bool,
    pub is_made_by_client: bool,
    pub user: String,
    pub selector_text: String,
    /// The first release stored a selector without parsing it, so a stored one can be wrong.
    pub selector: Result<Option<Arc<Expression>>, Refusal>,
    pub is_shared: bool,
    pub excluded_client: Option<String>,
}

impl SubscriptionConfig {
    pub(super) fn parse(fields: Fields) -> Self {
        Self {
            filter: fields.string("FILTER"),
            topic_object: fields.name("TOPICOBJ"),
            topic_string: fields.string("TOPICSTR"),
            destination: Address {
                queue: fields.string("DEST"),
                qmgr: fields.name("DESTQMGR"),
            },
            is_managed: fields.is("DESTCLAS", "MANAGED"),
            is_made_by_client: fields.is("SUBTYPE", "API"),
            user: fields.string("SUBUSER"),
            selector_text: fields.string("SELECTOR"),
            selector: Expression::parse(&fields.string("SELECTOR")),
            is_shared: fields.is("SHARED", "YES"),
            excluded_client: fields.name("NOLOCAL"),
        }
    }
}
