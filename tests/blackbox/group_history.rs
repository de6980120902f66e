//! Checks what applications were told against what a group delivered in the end.

use std::collections::{BTreeMap, BTreeSet};

/// A producer's key, and the order's number within it.
pub type Order = (String, u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Confirmed,
    /// The producer was told that the put had no effect.
    Refused,
    Unknown,
}

#[derive(Debug, Clone, Default)]
pub struct History {
    pub puts: BTreeMap<Order, Outcome>,
    /// Each commit that a consumer was told had succeeded.
    pub commits: Vec<Order>,
    /// What those commits forwarded, in the order of its arrival.
    pub arrivals: Vec<Order>,
}

impl History {
    /// One line for each broken promise.
    pub fn violations(&self) -> Vec<String> {
        let mut lines = Vec::new();
        let mut committed = BTreeSet::new();
        for order in self
            .commits
            .iter()
            .filter(|order| !committed.insert(*order))
        {
            lines.push(format!("{order:?} was committed twice"));
        }
        let mut arrived = BTreeSet::new();
        let mut latest = BTreeMap::new();
        for order @ (key, number) in &self.arrivals {
            match self.puts.get(order) {
                _ if !arrived.insert(order) => lines.push(format!("{order:?} arrived twice")),
                None | Some(Outcome::Refused) => {
                    lines.push(format!("{order:?} arrived, and was never accepted"))
                }
                // Its producer went on without waiting for it.
                Some(Outcome::Unknown) => {}
                Some(Outcome::Confirmed) => {
                    if latest.insert(key, number) > Some(number) {
                        lines.push(format!("{order:?} is out of order"));
                    }
                }
            }
        }
        let confirmed = self
            .puts
            .iter()
            .filter(|(_, outcome)| **outcome == Outcome::Confirmed);
        let promised: BTreeSet<_> = confirmed.map(|(order, _)| order).chain(committed).collect();
        lines.extend(
            promised
                .difference(&arrived)
                .map(|order| format!("{order:?} is lost")),
        );
        lines
    }
}

#[test]
fn the_checker_finds_each_kind_of_violation() {
    let orders = |numbers: &[u64]| {
        numbers
            .iter()
            .map(|number| ("key".to_owned(), *number))
            .collect::<Vec<_>>()
    };
    let outcomes = [
        Outcome::Confirmed,
        Outcome::Confirmed,
        Outcome::Unknown,
        Outcome::Refused,
    ];
    let violations = |commits, arrivals| {
        let history = History {
            puts: orders(&[1, 2, 3, 4]).into_iter().zip(outcomes).collect(),
            commits: orders(commits),
            arrivals: orders(arrivals),
        };
        history.violations().concat()
    };
    assert_eq!(violations(&[1, 2], &[1, 2]), "");
    assert_eq!(violations(&[1], &[3, 1, 2]), "");
    assert!(violations(&[1], &[1]).ends_with("2) is lost"));
    assert!(violations(&[3], &[1, 2]).ends_with("3) is lost"));
    assert!(violations(&[1, 1], &[1, 2]).ends_with("committed twice"));
    assert!(violations(&[], &[1, 2, 2]).ends_with("arrived twice"));
    assert!(violations(&[], &[2, 1]).ends_with("out of order"));
    assert!(violations(&[], &[1, 2, 4]).ends_with("never accepted"));
}
