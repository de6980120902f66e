//! The subscriptions' filters as a tree of levels, so that a publication visits only those that can match.

use std::collections::BTreeSet;

use foldhash::HashMap;
use slab::Slab;

use crate::ids::ObjectId;

#[derive(Debug, Default)]
struct Node {
    children: HashMap<Box<str>, usize>,
    subscriptions: BTreeSet<ObjectId>,
    /// Whether its own level is `#`, which takes any number of levels.
    repeats: bool,
}

#[derive(Debug)]
pub struct Filters(Slab<Node>);

const ROOT: usize = 0;

impl Default for Filters {
    fn default() -> Self {
        Self([(ROOT, Node::default())].into_iter().collect())
    }
}

impl Filters {
    /// A tree with this filter alone.
    pub fn of(filter: &str) -> Self {
        let mut filters = Self::default();
        filters.insert(filter, ObjectId(0));
        filters
    }

    pub fn is_empty(&self) -> bool {
        self.0.len() == 1
    }

    pub fn insert(&mut self, filter: &str, subscription: ObjectId) {
        let mut node = ROOT;
        for level in filter.split('/') {
            node = self.0[node]
                .children
                .get(level)
                .copied()
                .unwrap_or_else(|| {
                    let child = self.0.insert(Node {
                        repeats: level == "#",
                        ..Node::default()
                    });
                    self.0[node].children.insert(level.into(), child);
                    child
                });
        }
        self.0[node].subscriptions.insert(subscription);
    }

    pub fn remove(&mut self, filter: &str, subscription: ObjectId) {
        let mut node = ROOT;
        let mut way = Vec::new();
        for level in filter.split('/') {
            way.push((node, level));
            node = self.0[node].children[level];
        }
        self.0[node].subscriptions.remove(&subscription);
        while let Some((parent, level)) = way
            .pop()
            .filter(|_| self.0[node].subscriptions.is_empty() && self.0[node].children.is_empty())
        {
            self.0.remove(node);
            self.0[parent].children.remove(level);
            node = parent;
        }
    }

    /// The subscriptions that match a topic, oldest first.
    /// All paths through the tree advance together, so no filter makes the search backtrack.
    pub fn matching(&self, topic: &str) -> Vec<ObjectId> {
        let mut reached = self.with_skipped_levels(vec![ROOT]);
        for level in topic.split('/') {
            let next = reached.iter().flat_map(|&key| {
                let node = &self.0[key];
                [level, "+"]
                    .into_iter()
                    .filter_map(|name| node.children.get(name).copied())
                    .chain(node.repeats.then_some(key))
            });
            reached = self.with_skipped_levels(next.collect());
        }
        let mut found: Vec<ObjectId> = reached
            .into_iter()
            .flat_map(|node| &self.0[node].subscriptions)
            .copied()
            .collect();
        found.sort_unstable();
        found
    }

    /// A `#` may also take no level.
    fn with_skipped_levels(&self, nodes: Vec<usize>) -> BTreeSet<usize> {
        let mut reached = BTreeSet::new();
        for node in nodes {
            let mut next = Some(node);
            while let Some(node) = next.filter(|node| reached.insert(*node)) {
                next = self.0[node].children.get("#").copied();
            }
        }
        reached
    }
}

/// The levels of a filter before its first wildcard.
pub fn literal_levels(filter: &str) -> impl Iterator<Item = &str> {
    filter
        .split('/')
        .take_while(|level| !["#", "+"].contains(level))
}

/// The topic string above all that a filter can match.
pub fn filter_stem(filter: &str) -> String {
    literal_levels(filter).collect::<Vec<_>>().join("/")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(filter: &[&str], topic: &[&str]) -> bool {
        match (filter, topic) {
            (["#", rest @ ..], _) => {
                (0..=topic.len()).any(|skipped| matches(rest, &topic[skipped..]))
            }
            ([first, rest @ ..], [level, others @ ..]) => {
                (first == level || *first == "+") && matches(rest, others)
            }
            _ => filter.is_empty() && topic.is_empty(),
        }
    }

    #[test]
    fn it_agrees_with_matching_each_filter_and_shrinks_again() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut levels = || -> Vec<&str> {
            (0..random.usize(1..5))
                .map(|_| ["a", "b", "", "a#", "#", "+"][random.usize(..6)])
                .collect()
        };
        let (mut tree, filters) = (
            Filters::default(),
            Vec::from_iter((0..300).map(|id| (ObjectId(id), levels()))),
        );
        filters
            .iter()
            .for_each(|(id, filter)| tree.insert(&filter.join("/"), *id));
        for (index, (id, filter)) in filters.iter().enumerate() {
            let topic = levels();
            let expected = filters[index..]
                .iter()
                .filter(|(_, filter)| matches(filter, &topic))
                .map(|(id, _)| *id);
            assert_eq!(
                tree.matching(&topic.join("/")),
                Vec::from_iter(expected),
                "{topic:?}"
            );
            tree.remove(&filter.join("/"), *id);
        }
        assert_eq!(tree.0.len(), 1);
    }
}
