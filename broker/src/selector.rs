//! Message selectors, with the grammar and the three-valued logic of JMS.
//!
//! Invariant: a selector's length, depth and patterns have limits, so testing a message takes time in
//! proportion to [`Expression::cost`].

mod evaluate;
mod fields;
mod lexer;
mod like;
mod number;
mod parser;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use fields::Subject;
use fields::{Field, correl_id_of_text};
use keelmq_protocol::{CorrelId, Reason, Refusal, check_selector_length};
use like::Pattern;
use number::{Number, Operator};

/// A selector that has been parsed.
#[derive(Debug)]
pub struct Expression {
    text: String,
    root: Node,
    patterns: usize,
}

#[derive(Debug)]
enum Node {
    Boolean(bool),
    Number(Number),
    Text(String),
    Field(Field),
    Negative(Box<Node>),
    /// A chain is a list, so that a long one needs no deep recursion.
    Arithmetic(Box<Node>, Vec<(Operator, Node)>),
    Or(Vec<Node>),
    And(Vec<Node>),
    Not(Box<Node>),
    Compare(Box<Node>, Comparison, Box<Node>),
    Between {
        value: Box<Node>,
        range: Box<(Node, Node)>,
        is_negated: bool,
    },
    In(Field, Vec<String>),
    Like(Field, Pattern),
    IsNull(Field),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Comparison {
    Equal,
    Unequal,
    Less,
    AtMost,
    Greater,
    AtLeast,
}

/// What is wrong with a selector, and at which byte.
#[derive(Debug)]
struct SyntaxError {
    offset: usize,
    what: String,
}

impl SyntaxError {
    fn at(offset: usize, what: impl Into<String>) -> Self {
        Self {
            offset,
            what: what.into(),
        }
    }
}

impl Expression {
    /// A blank selector selects everything, and gives None.
    pub fn parse(text: &str) -> Result<Option<Arc<Self>>, Refusal> {
        check_selector_length(text)?;
        if text.trim().is_empty() {
            return Ok(None);
        }
        let (root, patterns) = parser::parse(text).map_err(|error| {
            let position = text[..error.offset].chars().count() + 1;
            let text = format!(
                "The selector is not valid at character {position}: {}.",
                error.what
            );
            Refusal::new(Reason::SELECTOR_SYNTAX_ERROR, text)
        })?;
        Ok(Some(Arc::new(Self {
            text: text.to_owned(),
            root,
            patterns,
        })))
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Only true selects. False and unknown do not.
    pub fn selects(&self, message: &Subject) -> bool {
        match self.only_correl_id() {
            Some(id) => message.has_correl_id(&id),
            None => self.root.test(message) == Some(true),
        }
    }

    /// Roughly the bytes that a test reads, for a message whose envelope has this length.
    pub fn cost(&self, envelope_length: u64) -> u64 {
        self.text.len() as u64 + self.patterns as u64 * envelope_length
    }

    /// The id, if the selector is `JMSCorrelationID = '...'` and nothing else. An index serves that one.
    pub fn only_correl_id(&self) -> Option<CorrelId> {
        let Node::Compare(left, Comparison::Equal, right) = &self.root else {
            return None;
        };
        match (&**left, &**right) {
            (Node::Field(Field::CorrelationId), Node::Text(text)) => {
                Some(correl_id_of_text(text).for_matching())
            }
            _ => None,
        }
    }
}
