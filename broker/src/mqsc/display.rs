//! DISPLAY: which objects a query selects, and which of their attributes.

use keelmq_protocol::{Reason, Refusal};

use super::Report;
use super::command::{Pattern, Query, Shown, View};
use super::report::Row;
use super::vocabulary::Table;
use crate::engine::{Engine, Object};
use crate::objects::{Attributes, Kind, Namespace, Value};

pub fn run(engine: &Engine, query: &Query) -> Result<Report, Refusal> {
    if let View::Table(table) = query.view {
        return list(engine, table, query);
    }
    let namespace = query.kinds[0].namespace();
    let candidates: Vec<&Object> = match (&query.pattern, &query.kinds[..]) {
        (Pattern::Exact(name), [kind]) => vec![engine.find_as(*kind, name)?],
        (Pattern::Exact(name), _) => vec![engine.find(namespace, name)?],
        (Pattern::Prefix(stem), kinds) => {
            // A supplied pattern never runs, so its status is only noise.
            let is_noise = |object: &Object| {
                query.view == View::Status
                    && namespace != Namespace::Queue
                    && object.kind.default_object() == Some(&object.name)
            };
            engine
                .objects(namespace, stem)
                .filter(|object| kinds.contains(&object.kind) && !is_noise(object))
                .collect()
        }
    };
    let rows_of = |object| {
        values(engine, object, query.view)
            .into_iter()
            .filter(|values| query.passes(values))
            .map(move |values| row(object, values, &query.shown))
    };
    let rows: Vec<Row> = candidates.into_iter().flat_map(rows_of).collect();
    if rows.is_empty() {
        return Err(Refusal::new(Reason::UNKNOWN_OBJECT_NAME, format!("No {} matches.", namespace.noun())));
    }
    let (id, heading) = match (namespace, query.view) {
        (Namespace::QueueManager, _) => ("AMQ8408I", "Display Queue Manager details."),
        (Namespace::Queue, View::Definition) => ("AMQ8409I", "Display Queue details."),
        (Namespace::Queue, _) => ("AMQ8450I", "Display queue status details."),
        (Namespace::Channel, View::Definition) => ("AMQ8414I", "Display Channel details."),
        (Namespace::Channel, _) => ("AMQ8417I", "Display Channel Status details."),
        (Namespace::Listener, View::Definition) => ("AMQ8630I", "Display listener information details."),
        (Namespace::Listener, _) => ("AMQ8631I", "Display listener status details."),
        (Namespace::Process, _) => ("AMQ8407I", "Display Process details."),
        (Namespace::Topic, _) => ("AMQ8633I", "Display topic details."),
        (Namespace::Subscription, View::Definition) => ("AMQ8096I", "Display subscription details."),
        (Namespace::Subscription, _) => ("AMQ8099I", "Display subscription status details."),
    };
    Ok(Report { rows, ..Report::done(id, heading, Vec::new()) })
}

fn list(engine: &Engine, table: Table, query: &Query) -> Result<Report, Refusal> {
    let (column, noun, all) = match table {
        Table::Transactions => ("XID", "prepared unit of work", engine.prepared_status()),
        Table::Topics => (
            "TOPICSTR",
            "topic status",
            engine.topic_status(match &query.pattern {
                Pattern::Exact(filter) => filter,
                Pattern::Prefix(_) => "#",
            }),
        ),
    };
    let chosen = all.into_iter().filter(|(name, values)| {
        (query.pattern.matches(name)
            || (table == Table::Topics && matches!(query.pattern, Pattern::Exact(_))))
            && query.passes(values)
    });
    let rows: Vec<Row> = chosen
        .map(|(name, values)| {
            [(column, Value::Text(name))].into_iter().chain(query.shown.of(values)).collect()
        })
        .collect();
    match (&query.pattern, rows.is_empty()) {
        (Pattern::Exact(_), true) => {
            Err(Refusal::new(Reason::UNKNOWN_OBJECT_NAME, format!("No {noun} matches.")))
        }
        (_, true) => Ok(Report::said(format!("No {noun} matches."))),
        _ => Ok(Report { rows, ..Report::said(format!("Display {noun} details.")) }),
    }
}

impl Query {
    fn passes(&self, values: &Attributes) -> bool {
        self.filter.as_ref().is_none_or(|filter| {
            values.get(filter.attribute.name).is_some_and(|found| filter.test.passes(found))
        })
    }
}

impl Shown {
    fn of(&self, values: Attributes) -> impl Iterator<Item = (&'static str, Value)> {
        values.into_sorted().filter(move |(name, _)| match self {
            Self::All => true,
            Self::Only(names) => names.contains(name),
        })
    }
}

fn values(engine: &Engine, object: &Object, view: View) -> Vec<Attributes> {
    match (object.kind.namespace(), view) {
        (Namespace::Channel, View::Status) => engine.channel_status(object),
        (Namespace::Subscription, View::Status) => vec![engine.subscription_status(object)],
        (Namespace::Listener, View::Status) => vec![engine.listener_status(object)],
        _ => {
            let mut all = Attributes::default();
            object
                .kind
                .attributes()
                .iter()
                .for_each(|attribute| all.set(attribute.name, engine.value(object, attribute)));
            vec![all]
        }
    }
}

/// The name and the type lead, and the rest is in alphabetical order.
fn row(object: &Object, values: Attributes, shown: &Shown) -> Row {
    let (name, kind) = (Value::Text(object.name.clone()), Value::Text(object.kind.keyword().to_owned()));
    let mut row = match object.kind {
        Kind::QueueManager => vec![("QMNAME", name)],
        Kind::Listener | Kind::Process | Kind::Topic | Kind::Subscription => {
            vec![(object.kind.keyword(), name)]
        }
        other if other.namespace() == Namespace::Channel => vec![("CHANNEL", name), ("CHLTYPE", kind)],
        _ => vec![("QUEUE", name), ("TYPE", kind)],
    };
    row.extend(shown.of(values));
    row
}
