//! DISPLAY: which objects a query selects, and which of their attributes.

use keelmq_protocol::{Reason, Refusal};

use super::Report;
use super::command::{Pattern, Query, Shown};
use super::report::Row;
use crate::engine::{Engine, Object};
use crate::objects::{Attribute, Kind, Role, Value};

pub fn run(engine: &Engine, query: &Query) -> Result<Report, Refusal> {
    let namespace = query.kinds[0].namespace();
    let candidates: Vec<&Object> = match (&query.pattern, &query.kinds[..]) {
        (Pattern::Exact(name), [kind]) => vec![engine.find_as(*kind, name)?],
        (Pattern::Exact(name), _) => vec![engine.find(namespace, name)?],
        (Pattern::Prefix(stem), kinds) => {
            engine.objects(namespace, stem).filter(|object| kinds.contains(&object.kind)).collect()
        }
    };
    let passes = |object: &&Object| {
        query.filter.as_ref().is_none_or(|filter| {
            object
                .kind
                .attribute(filter.attribute.name)
                .is_some_and(|attribute| filter.test.passes(&engine.value(object, attribute)))
        })
    };
    let rows: Vec<Row> =
        candidates.into_iter().filter(passes).map(|object| row(engine, object, &query.shown)).collect();
    if rows.is_empty() {
        return Err(Refusal::new(Reason::UNKNOWN_OBJECT_NAME, format!("No {} matches.", namespace.noun())));
    }
    let (id, heading) = match (query.kinds[0], &query.shown) {
        (Kind::QueueManager, _) => ("AMQ8408I", "Display Queue Manager details."),
        (_, Shown::Status) => ("AMQ8450I", "Display queue status details."),
        _ => ("AMQ8409I", "Display Queue details."),
    };
    Ok(Report { rows, ..Report::done(id, heading, Vec::new()) })
}

/// The name and the type lead, and the rest is in alphabetical order.
fn row(engine: &Engine, object: &Object, shown: &Shown) -> Row {
    let name = Value::Text(object.name.clone());
    let mut row = match object.kind {
        Kind::QueueManager => vec![("QMNAME", name)],
        kind => vec![("QUEUE", name), ("TYPE", Value::Text(kind.keyword().to_owned()))],
    };
    let is_shown = |attribute: &&Attribute| match shown {
        Shown::All => true,
        Shown::Status => matches!(attribute.role, Role::Status(_)),
        Shown::Only(names) => names.contains(&attribute.name),
    };
    let leading = row.len();
    row.extend(
        object
            .kind
            .attributes()
            .iter()
            .filter(is_shown)
            .map(|attribute| (attribute.name, engine.value(object, attribute))),
    );
    row[leading..].sort();
    row
}
