//! The patterns of LIKE. Matching never backtracks, so it takes time in proportion to the text.

use std::collections::BTreeMap;

/// The most characters between two `%`, if one of them is `_`. Each is a bit of the search's state.
const MAX_WILD_RUN: usize = u128::BITS as usize;

/// Characters of a pattern. None is `_`.
type Run = Vec<Option<char>>;

#[derive(Debug)]
pub(super) struct Pattern {
    /// What comes before the first `%`.
    start: Run,
    middle: Vec<Search>,
    /// What comes after the last `%`. None if there is no `%`.
    end: Option<Run>,
}

/// Finds a run that has `%` on both sides.
#[derive(Debug)]
enum Search {
    Literal(String),
    /// Bit n of a mask says that the character fits position n.
    Wild {
        masks: BTreeMap<char, u128>,
        any: u128,
        last: u128,
    },
}

impl Search {
    fn new(run: Run) -> Result<Self, String> {
        if let Some(literal) = run.iter().copied().collect() {
            return Ok(Self::Literal(literal));
        }
        if run.len() > MAX_WILD_RUN {
            return Err(format!(
                "a part of a pattern that has _ and lies between two % may have {MAX_WILD_RUN} characters"
            ));
        }
        let mut masks = BTreeMap::new();
        let mut any = 0;
        for (position, character) in run.iter().enumerate() {
            match character {
                Some(character) => *masks.entry(*character).or_default() |= 1 << position,
                None => any |= 1 << position,
            }
        }
        let last = 1 << (run.len() - 1);
        Ok(Self::Wild { masks, any, last })
    }

    /// The text behind the first occurrence.
    fn skip<'a>(&self, text: &'a str) -> Option<&'a str> {
        match self {
            Self::Literal(literal) => Some(text.split_once(literal)?.1),
            Self::Wild { masks, any, last } => {
                let mut characters = text.chars();
                let mut matched = 0;
                while matched & last == 0 {
                    let fits = masks.get(&characters.next()?).unwrap_or(&0) | any;
                    matched = (matched << 1 | 1) & fits;
                }
                Some(characters.as_str())
            }
        }
    }
}

fn fits(wanted: &Option<char>, found: Option<char>) -> bool {
    found.is_some() && (wanted.is_none() || *wanted == found)
}

impl Pattern {
    pub fn new(pattern: &str, escape: Option<char>) -> Result<Self, String> {
        let mut runs = Vec::new();
        let mut run = Run::new();
        let mut characters = pattern.chars();
        while let Some(character) = characters.next() {
            match character {
                _ if Some(character) == escape => {
                    let escaped = characters.next();
                    run.push(Some(
                        escaped.ok_or("the pattern ends with its ESCAPE character")?,
                    ));
                }
                '%' => runs.push(std::mem::take(&mut run)),
                '_' => run.push(None),
                _ => run.push(Some(character)),
            }
        }
        let mut runs = runs.into_iter();
        let (start, end) = match runs.next() {
            Some(start) => (start, Some(run)),
            None => (run, None),
        };
        Ok(Self {
            start,
            middle: runs.map(Search::new).collect::<Result<_, _>>()?,
            end,
        })
    }

    /// The time that a search of this text can take, in units of one character of a search with `_`.
    pub fn search_cost(&self, text: &str) -> usize {
        /// A search for plain text is about so many times quicker.
        const SPEED_OF_LITERALS: usize = 16;
        if self
            .middle
            .iter()
            .any(|search| matches!(search, Search::Wild { .. }))
        {
            text.len()
        } else if self.middle.is_empty() {
            0
        } else {
            text.len() / SPEED_OF_LITERALS
        }
    }

    pub fn matches(&self, text: &str) -> bool {
        let mut rest = text.chars();
        if !self.start.iter().all(|wanted| fits(wanted, rest.next())) {
            return false;
        }
        let Some(end) = &self.end else {
            return rest.next().is_none();
        };
        let mut searches = self.middle.iter();
        end.iter()
            .rev()
            .all(|wanted| fits(wanted, rest.next_back()))
            && searches
                .try_fold(rest.as_str(), |rest, search| search.skip(rest))
                .is_some()
    }
}
