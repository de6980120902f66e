//! Tests one message. Throughout, None stands for a value that is null, and for a condition that is unknown.

use std::borrow::Cow;
use std::cmp::Ordering;

use super::number::Number;
use super::{Comparison, Node, Subject};

pub(super) enum Value<'a> {
    Boolean(bool),
    Number(Number),
    Text(Cow<'a, str>),
    /// JMS has no such property, so it equals nothing.
    Bytes,
}

/// `decisive` settles the result: true does for OR, and false for AND.
fn combine(conditions: impl IntoIterator<Item = Option<bool>>, decisive: bool) -> Option<bool> {
    let mut result = Some(!decisive);
    for condition in conditions {
        match condition {
            Some(value) if value == decisive => return condition,
            Some(_) => {}
            None => result = None,
        }
    }
    result
}

impl Comparison {
    /// Values of unlike types satisfy no comparison. Strings and booleans have no order.
    fn test(self, left: Option<&Value>, right: Option<&Value>) -> Option<bool> {
        let is_equal = match (left?, right?) {
            (Value::Number(left), Value::Number(right)) => {
                return Some(self.holds_for(left.compare(*right)));
            }
            (Value::Text(left), Value::Text(right)) => left == right,
            (Value::Boolean(left), Value::Boolean(right)) => left == right,
            _ => return Some(false),
        };
        Some(match self {
            Self::Equal => is_equal,
            Self::Unequal => !is_equal,
            _ => false,
        })
    }

    fn holds_for(self, order: Option<Ordering>) -> bool {
        match self {
            Self::Equal => order.is_some_and(Ordering::is_eq),
            Self::Unequal => order.is_none_or(Ordering::is_ne),
            Self::Less => order.is_some_and(Ordering::is_lt),
            Self::AtMost => order.is_some_and(Ordering::is_le),
            Self::Greater => order.is_some_and(Ordering::is_gt),
            Self::AtLeast => order.is_some_and(Ordering::is_ge),
        }
    }
}

impl Node {
    pub(super) fn test(&self, message: &Subject) -> Option<bool> {
        match self {
            Self::Or(nodes) => combine(nodes.iter().map(|node| node.test(message)), true),
            Self::And(nodes) => combine(nodes.iter().map(|node| node.test(message)), false),
            Self::Not(node) => node.test(message).map(|value| !value),
            Self::Compare(left, comparison, right) => {
                comparison.test(left.value(message).as_ref(), right.value(message).as_ref())
            }
            Self::Between {
                value,
                range,
                is_negated,
            } => {
                let value = value.value(message);
                let is = |comparison: Comparison, bound: &Self| {
                    comparison.test(value.as_ref(), bound.value(message).as_ref())
                };
                let (low, high) = &**range;
                if *is_negated {
                    combine(
                        [is(Comparison::Less, low), is(Comparison::Greater, high)],
                        true,
                    )
                } else {
                    combine(
                        [is(Comparison::AtLeast, low), is(Comparison::AtMost, high)],
                        false,
                    )
                }
            }
            Self::In(field, list) => Some(match message.value_of(field)? {
                Value::Text(text) => list.iter().any(|member| *member == text),
                _ => false,
            }),
            Self::Like(field, pattern) => Some(match message.value_of(field)? {
                Value::Text(text) => {
                    message
                        .searched
                        .update(|cost| cost + pattern.search_cost(&text));
                    pattern.matches(&text)
                }
                _ => false,
            }),
            Self::IsNull(field) => Some(message.value_of(field).is_none()),
            Self::Boolean(value) => Some(*value),
            Self::Field(field) => match message.value_of(field)? {
                Value::Boolean(value) => Some(value),
                _ => None,
            },
            Self::Number(_) | Self::Text(_) | Self::Negative(_) | Self::Arithmetic(..) => None,
        }
    }

    fn value<'a>(&'a self, message: &Subject<'a>) -> Option<Value<'a>> {
        Some(match self {
            Self::Number(number) => Value::Number(*number),
            Self::Text(text) => Value::Text(text.into()),
            Self::Field(field) => message.value_of(field)?,
            Self::Negative(node) => Value::Number(node.number(message)?.negative()),
            Self::Arithmetic(first, rest) => {
                let mut result = first.number(message)?;
                for (operator, node) in rest {
                    result = result.apply(*operator, node.number(message)?)?;
                }
                Value::Number(result)
            }
            condition => Value::Boolean(condition.test(message)?),
        })
    }

    fn number(&self, message: &Subject) -> Option<Number> {
        match self.value(message)? {
            Value::Number(number) => Some(number),
            _ => None,
        }
    }
}
