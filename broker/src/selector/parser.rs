//! Builds a selector's tree, and refuses what could be true of no message, such as a sum of strings.
//!
//! ```text
//! or      = and {OR and}
//! and     = not {AND not}
//! not     = NOT not | test
//! test    = sum [comparison sum | [NOT] BETWEEN sum AND sum]
//!         | name ([NOT] IN list | [NOT] LIKE string [ESCAPE string] | IS [NOT] NULL)
//! sum     = product {(+ | -) product}
//! product = unary {(* | /) unary}
//! unary   = (+ | -) unary | "(" or ")" | name | string | number | TRUE | FALSE
//! ```

use keelmq_protocol::Quoted;

use super::lexer::{self, Token};
use super::{Comparison, Field, Node, Operator, Pattern, SyntaxError};

/// The most parentheses, NOTs and signs inside one another.
const MAX_DEPTH: u32 = 64;
/// Each LIKE may read a whole property.
const MAX_PATTERNS: usize = 64;

const COMPARISONS: [(&str, Comparison); 6] = [
    ("=", Comparison::Equal),
    ("<>", Comparison::Unequal),
    ("<", Comparison::Less),
    ("<=", Comparison::AtMost),
    (">", Comparison::Greater),
    (">=", Comparison::AtLeast),
];

type Parsed<T = Node> = Result<T, SyntaxError>;

/// Returns the tree, and how many patterns it has.
pub(super) fn parse(selector: &str) -> Parsed<(Node, usize)> {
    let mut parser = Parser {
        tokens: lexer::tokens(selector)?,
        next: 0,
        depth: 0,
        patterns: 0,
    };
    let root = parser.or()?;
    if *parser.peek() != Token::End {
        return Err(parser.expected("an operator or the end"));
    }
    Ok((condition(0, root)?, parser.patterns))
}

fn condition(offset: usize, node: Node) -> Parsed {
    match node {
        Node::Number(_) | Node::Text(_) | Node::Negative(_) | Node::Arithmetic(..) => Err(
            SyntaxError::at(offset, "this is a value, and a condition is needed"),
        ),
        node => Ok(node),
    }
}

fn numeric(offset: usize, node: Node) -> Parsed {
    match node {
        Node::Number(_) | Node::Field(_) | Node::Negative(_) | Node::Arithmetic(..) => Ok(node),
        _ => Err(SyntaxError::at(
            offset,
            "a number is needed, since strings and booleans have only = and <>",
        )),
    }
}

fn negated_if(is_negated: bool, node: Node) -> Node {
    if is_negated {
        Node::Not(Box::new(node))
    } else {
        node
    }
}

struct Parser<'a> {
    tokens: Vec<(usize, Token<'a>)>,
    /// It never passes [`Token::End`].
    next: usize,
    depth: u32,
    patterns: usize,
}

impl<'a> Parser<'a> {
    fn peek(&self) -> &Token<'a> {
        &self.tokens[self.next].1
    }

    fn offset(&self) -> usize {
        self.tokens[self.next].0
    }

    fn accept(&mut self, fixed: &'static str) -> bool {
        let is_next = *self.peek() == Token::Fixed(fixed);
        self.next += usize::from(is_next);
        is_next
    }

    fn accept_one_of<T: Copy>(&mut self, choices: &[(&'static str, T)]) -> Option<T> {
        let found = choices.iter().find(|(fixed, _)| self.accept(fixed));
        found.map(|(_, meaning)| *meaning)
    }

    fn expect(&mut self, fixed: &'static str) -> Parsed<()> {
        if self.accept(fixed) {
            Ok(())
        } else {
            Err(self.expected(fixed))
        }
    }

    fn expected(&self, wanted: &str) -> SyntaxError {
        let found = match self.peek() {
            Token::End => "the end".to_owned(),
            Token::Text(_) => "a string".to_owned(),
            Token::Fixed("NULL") => "NULL, which only follows IS or IS NOT".to_owned(),
            Token::Fixed(text) | Token::Name(text) | Token::Digits(text) => {
                Quoted(text).to_string()
            }
        };
        SyntaxError::at(
            self.offset(),
            format!("expected {wanted}, and found {found}"),
        )
    }

    fn nested(&mut self, rule: fn(&mut Self) -> Parsed) -> Parsed {
        if self.depth == MAX_DEPTH {
            let what = format!("it is nested more than {MAX_DEPTH} deep");
            return Err(SyntaxError::at(self.offset(), what));
        }
        self.depth += 1;
        let node = rule(self);
        self.depth -= 1;
        node
    }

    fn or(&mut self) -> Parsed {
        self.conditions("OR", Self::and, Node::Or)
    }

    fn and(&mut self) -> Parsed {
        self.conditions("AND", Self::not, Node::And)
    }

    fn conditions(
        &mut self,
        keyword: &'static str,
        rule: fn(&mut Self) -> Parsed,
        join: fn(Vec<Node>) -> Node,
    ) -> Parsed {
        let offset = self.offset();
        let first = rule(self)?;
        if *self.peek() != Token::Fixed(keyword) {
            return Ok(first);
        }
        let mut nodes = vec![condition(offset, first)?];
        while self.accept(keyword) {
            nodes.push(condition(self.offset(), rule(self)?)?);
        }
        Ok(join(nodes))
    }

    fn not(&mut self) -> Parsed {
        if !self.accept("NOT") {
            return self.test();
        }
        let node = condition(self.offset(), self.nested(Self::not)?)?;
        Ok(Node::Not(Box::new(node)))
    }

    fn test(&mut self) -> Parsed {
        let offset = self.offset();
        let left = self.sum()?;
        if let Some(comparison) = self.accept_one_of(&COMPARISONS) {
            let (left, right) = match comparison {
                Comparison::Equal | Comparison::Unequal => (left, self.sum()?),
                _ => (numeric(offset, left)?, self.numeric_sum()?),
            };
            return Ok(Node::Compare(left.into(), comparison, right.into()));
        }
        let field = |node| match node {
            Node::Field(field) => Ok(field),
            _ => Err(SyntaxError::at(
                offset,
                "IN, LIKE and IS need a name on their left",
            )),
        };
        if self.accept("IS") {
            let is_negated = self.accept("NOT");
            self.expect("NULL")?;
            return Ok(negated_if(is_negated, Node::IsNull(field(left)?)));
        }
        let is_negated = self.accept("NOT");
        if self.accept("BETWEEN") {
            let value = Box::new(numeric(offset, left)?);
            let low = self.numeric_sum()?;
            self.expect("AND")?;
            Ok(Node::Between {
                value,
                range: Box::new((low, self.numeric_sum()?)),
                is_negated,
            })
        } else if self.accept("IN") {
            Ok(negated_if(is_negated, Node::In(field(left)?, self.list()?)))
        } else if self.accept("LIKE") {
            Ok(negated_if(
                is_negated,
                Node::Like(field(left)?, self.pattern()?),
            ))
        } else if is_negated {
            Err(self.expected("BETWEEN, IN or LIKE"))
        } else {
            Ok(left)
        }
    }

    fn string(&mut self) -> Parsed<String> {
        let Token::Text(text) = self.peek().clone() else {
            return Err(self.expected("a string"));
        };
        self.next += 1;
        Ok(text)
    }

    fn list(&mut self) -> Parsed<Vec<String>> {
        self.expect("(")?;
        let mut list = vec![self.string()?];
        while self.accept(",") {
            list.push(self.string()?);
        }
        self.expect(")")?;
        Ok(list)
    }

    fn pattern(&mut self) -> Parsed<Pattern> {
        let offset = self.offset();
        self.patterns += 1;
        if self.patterns > MAX_PATTERNS {
            let what = format!("it may use LIKE {MAX_PATTERNS} times");
            return Err(SyntaxError::at(offset, what));
        }
        let pattern = self.string()?;
        let mut escape = None;
        if self.accept("ESCAPE") {
            let wrong = SyntaxError::at(self.offset(), "ESCAPE takes one character");
            escape = Some(self.string()?.parse().map_err(|_| wrong)?);
        }
        Pattern::new(&pattern, escape).map_err(|what| SyntaxError::at(offset, what))
    }

    fn numeric_sum(&mut self) -> Parsed {
        numeric(self.offset(), self.sum()?)
    }

    fn sum(&mut self) -> Parsed {
        self.chain(
            [("+", Operator::Add), ("-", Operator::Subtract)],
            Self::product,
        )
    }

    fn product(&mut self) -> Parsed {
        self.chain(
            [("*", Operator::Multiply), ("/", Operator::Divide)],
            Self::unary,
        )
    }

    fn chain(
        &mut self,
        operators: [(&'static str, Operator); 2],
        rule: fn(&mut Self) -> Parsed,
    ) -> Parsed {
        let offset = self.offset();
        let first = rule(self)?;
        let mut rest = Vec::new();
        while let Some(operator) = self.accept_one_of(&operators) {
            rest.push((operator, numeric(self.offset(), rule(self)?)?));
        }
        if rest.is_empty() {
            return Ok(first);
        }
        Ok(Node::Arithmetic(numeric(offset, first)?.into(), rest))
    }

    fn unary(&mut self) -> Parsed {
        if self.accept("(") {
            let node = self.nested(Self::or)?;
            self.expect(")")?;
            return Ok(node);
        }
        if self.accept("+") {
            return numeric(self.offset(), self.nested(Self::unary)?);
        }
        let is_negative = self.accept("-");
        let offset = self.offset();
        let node = match self.peek().clone() {
            // The lowest long is in range only with its sign.
            Token::Digits(digits) => {
                let what = || format!("{} is not a number that Java can hold", Quoted(digits));
                let number = lexer::number(digits, is_negative);
                Node::Number(number.ok_or_else(|| SyntaxError::at(offset, what()))?)
            }
            _ if is_negative => {
                let node = numeric(offset, self.nested(Self::unary)?)?;
                return Ok(Node::Negative(Box::new(node)));
            }
            Token::Name(name) => {
                let what = || format!("{name} can change after the put, so no selector may use it");
                Node::Field(Field::named(name).ok_or_else(|| SyntaxError::at(offset, what()))?)
            }
            Token::Text(text) => Node::Text(text),
            Token::Fixed("TRUE") => Node::Boolean(true),
            Token::Fixed("FALSE") => Node::Boolean(false),
            _ => return Err(self.expected("a name or a value")),
        };
        self.next += 1;
        Ok(node)
    }
}
