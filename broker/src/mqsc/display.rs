//! DISPLAY: which objects a query selects, and which of their attributes.

use std::net::IpAddr;

use keelmq_protocol::{Reason, Refusal, Secured, glob};

use super::command::{Match, Pattern, Query, Shown, View};
use super::report::Row;
use super::vocabulary::Table;
use super::{Report, connections, rows};
use crate::engine::{Caller, Filters, Inspector, Lender, Owner, Peer, literal_levels};
use crate::objects::{
    Attributes, CLASS_PROFILE, Kind, Namespace, Object, QMGR_PROFILE, Rights, Value,
    profile_matches, shown_rule,
};

/// A row with all its attributes takes about 0.2 ms.
const ROWS_PER_HOLD: usize = 8;
/// The rows of the other tables are short.
pub(super) const SHORT_ROWS_PER_HOLD: usize = 64;

/// The name of each row, and its values.
pub(super) type NamedRows = Vec<(String, Attributes)>;

pub fn run(lender: &mut impl Lender, peer: &Peer, query: &Query) -> Result<Report, Refusal> {
    Ok(match query.view {
        View::Table(table) => list(lender, table, query)?,
        View::ConnectionHandles { includes_idle } => {
            let all = connections::handles_of_connections(lender, &query.pattern, includes_idle);
            table_report("AMQ8276I", "connection", named_rows("CONN", all, query))
        }
        View::QueueHandles(wanted) => {
            let all = connections::handles_of_queues(lender, peer, &query.pattern, wanted)?;
            let mut rows = named_rows("QUEUE", all, query);
            for row in &mut rows {
                row.insert(1, ("TYPE", Value::Text("HANDLE".to_owned())));
            }
            table_report("AMQ8450I", "queue handle", rows)
        }
        View::Definition | View::Status => objects(lender, peer, query)?,
    })
}

fn objects(lender: &mut impl Lender, peer: &Peer, query: &Query) -> Result<Report, Refusal> {
    let namespace = query.kinds[0].namespace();
    let mut rows = Vec::new();
    let mut add_rows = |inspector: Inspector, object: &Object| {
        if inspector.rights_on(peer, object).contains(Rights::DSP) {
            let passing = values(inspector, object, query)
                .into_iter()
                .filter(|values| query.passes(values));
            rows.extend(passing.map(|values| row(object, values, &query.shown)));
        }
    };
    match &query.pattern {
        Pattern::Exact(name) => lender.inspect(|inspector| {
            for object in find_exactly(inspector, name, &query.kinds)? {
                add_rows(inspector, object);
            }
            Ok::<_, Refusal>(())
        })?,
        Pattern::Prefix(stem) => {
            // A default object, which DEFINE copies from, never runs. Its status would only be noise.
            let is_noise = |object: &Object| {
                query.view == View::Status
                    && namespace != Namespace::Queue
                    && object.is_default_object()
            };
            let twins = (namespace == Namespace::Channel).then_some(Namespace::ClientChannel);
            for namespace in [namespace].into_iter().chain(twins) {
                lender.for_each_object(namespace, stem, ROWS_PER_HOLD, |inspector, object| {
                    if query.kinds.contains(&object.kind) && !is_noise(object) {
                        add_rows(inspector, object);
                    }
                });
            }
        }
    }
    if rows.is_empty() {
        return Err(Refusal::new(
            Reason::UNKNOWN_OBJECT_NAME,
            format!("No {} matches.", namespace.noun()),
        ));
    }
    let (id, heading) = heading(namespace, query.view);
    Ok(Report {
        rows,
        ..Report::done(id, heading, Vec::new())
    })
}

/// Returns runmqsc's message id, and the heading that is printed above each row.
fn heading(namespace: Namespace, view: View) -> (&'static str, String) {
    match (namespace, view) {
        (Namespace::QueueManager, View::Definition) => {
            ("AMQ8408I", "Display Queue Manager details.".to_owned())
        }
        (Namespace::QueueManager, _) => (
            "AMQ8705I",
            "Display Queue Manager Status Details.".to_owned(),
        ),
        (Namespace::Queue, View::Definition) => ("AMQ8409I", "Display Queue details.".to_owned()),
        (Namespace::Channel | Namespace::ClientChannel, View::Definition) => {
            ("AMQ8414I", "Display Channel details.".to_owned())
        }
        (Namespace::Channel, _) => ("AMQ8417I", "Display Channel Status details.".to_owned()),
        (_, View::Definition) => (
            namespace.message_ids()[3],
            format!("Display {} details.", namespace.noun()),
        ),
        (Namespace::Queue, _) => ("AMQ8450I", "Display queue status details.".to_owned()),
        (Namespace::Listener, _) => ("AMQ8631I", "Display listener status details.".to_owned()),
        _ => (
            "AMQ8099I",
            "Display subscription status details.".to_owned(),
        ),
    }
}

fn find_exactly<'a>(
    inspector: Inspector<'a>,
    name: &str,
    kinds: &[Kind],
) -> Result<Vec<&'a Object>, Refusal> {
    let catalog = inspector.catalog();
    if let [kind] = kinds {
        return Ok(vec![catalog.find_as(*kind, name)?]);
    }
    // A CLNTCONN has the name of its SVRCONN.
    let twin = catalog
        .lookup(Namespace::ClientChannel, name)
        .filter(|twin| kinds.contains(&twin.kind));
    match (catalog.find(kinds[0].namespace(), name), twin) {
        (Err(missing), None) => Err(missing),
        (found, twin) => Ok(found.into_iter().chain(twin).collect()),
    }
}

/// Each unit is read in its own hold of the lock, since it may have MAXUMSGS messages to count.
fn prepared_units(lender: &mut impl Lender, pattern: &Pattern) -> NamedRows {
    let mut all = Vec::new();
    let mut after = String::new();
    while let Some(unit) = lender.inspect(|inspector| inspector.next_prepared(&after)) {
        after.clone_from(&unit.xid);
        if pattern.matches(&unit.xid) {
            all.push(rows::prepared_unit(unit));
        }
    }
    all
}

/// A string without wildcards always has a row. A filter or a prefix lists the defined and the retained topics.
fn topics(lender: &mut impl Lender, pattern: &Pattern) -> NamedRows {
    if let Some(topic) = pattern.exact()
        && literal_levels(topic).count() == topic.split('/').count()
    {
        return vec![rows::topic_status(
            lender.inspect(|inspector| inspector.topic_snapshot(topic)),
        )];
    }
    let filter = pattern.exact().map(Filters::of);
    let is_selected = |topic: &str| {
        filter.as_ref().map_or_else(
            || pattern.matches(topic),
            |filter| !filter.matching(topic).is_empty(),
        )
    };
    let mut all = Vec::new();
    let mut next = Some(String::new());
    while let Some(after) = next {
        next = lender.inspect(|inspector| {
            let mut page = inspector.topics_after(&after, SHORT_ROWS_PER_HOLD);
            all.extend(
                page.iter()
                    .filter(|topic| is_selected(topic))
                    .map(|topic| inspector.topic_snapshot(topic)),
            );
            page.pop()
        });
    }
    all.into_iter().map(rows::topic_status).collect()
}

fn authority_records(lender: &mut impl Lender, query: &Query) -> NamedRows {
    let mut all = Vec::new();
    lender.for_each_object(
        Namespace::Authority,
        "",
        SHORT_ROWS_PER_HOLD,
        |_, record| {
            let record = &record.attributes;
            if selects_authority(query, record) {
                all.push((
                    record.text("PROFILE").to_owned(),
                    record.only(&["OBJTYPE", "ENTITY", "ENTTYPE", "AUTHLIST"]),
                ));
            }
        },
    );
    all
}

/// A name that is no pattern also finds the patterns that cover it, unless the match must be exact.
fn selects_authority(query: &Query, record: &Attributes) -> bool {
    let given = &query.given;
    let profile = record.text("PROFILE");
    let wanted = given.text("PROFILE");
    let has_profile = wanted.is_empty()
        || wanted == profile
        || (wanted.eq_ignore_ascii_case(profile)
            && [QMGR_PROFILE, CLASS_PROFILE].contains(&profile))
        || (query.matching != Match::Exact
            && !wanted.contains(['*', '?'])
            && profile_matches(profile, wanted));
    let has_type = given
        .get("OBJTYPE")
        .is_none_or(|wanted| record.get("OBJTYPE") == Some(wanted));
    let is_for_anybody = given
        .list("PRINCIPAL")
        .chain(given.list("GROUP"))
        .next()
        .is_none();
    has_profile
        && has_type
        && (is_for_anybody
            || given
                .list(record.text("ENTTYPE"))
                .any(|entity| entity == record.text("ENTITY")))
}

fn rules(lender: &mut impl Lender, query: &Query) -> NamedRows {
    let mut all = Vec::new();
    lender.for_each_object(Namespace::Rule, "", SHORT_ROWS_PER_HOLD, |_, rule| {
        all.push(shown_rule(&rule.attributes))
    });
    all.retain(|(profile, rule)| selects_rule(query, profile, rule));
    all
}

fn list(lender: &mut impl Lender, table: Table, query: &Query) -> Result<Report, Refusal> {
    let (id, column, noun, all) = match table {
        Table::Transactions => (
            "",
            "XID",
            "prepared unit of work",
            prepared_units(lender, &query.pattern),
        ),
        Table::Topics => (
            "AMQ8754I",
            "TOPICSTR",
            "topic status",
            topics(lender, &query.pattern),
        ),
        Table::Connections => (
            "AMQ8276I",
            "CONN",
            "connection",
            connections::connections(lender, &query.pattern),
        ),
        Table::Services => ("", "SERVICE", "running service", Vec::new()),
        Table::Authorities => (
            "AMQ8864I",
            "PROFILE",
            "authority record",
            authority_records(lender, query),
        ),
        Table::Rules if query.matching == Match::RunCheck => {
            return lender.inspect(|inspector| run_check(inspector, query));
        }
        Table::Rules => ("AMQ8878I", "CHLAUTH", "channel rule", rules(lender, query)),
    };
    let rows = named_rows(column, all, query);
    if rows.is_empty() && query.pattern.exact().is_some() {
        return Err(Refusal::new(
            Reason::UNKNOWN_OBJECT_NAME,
            format!("No {noun} matches."),
        ));
    }
    Ok(table_report(id, noun, rows))
}

fn table_report(id: &'static str, noun: &str, rows: Vec<Row>) -> Report {
    if rows.is_empty() {
        return Report::said(format!("No {noun} matches."));
    }
    Report {
        rows,
        ..Report::done(id, format!("Display {noun} details."), Vec::new())
    }
}

fn named_rows(column: &'static str, all: NamedRows, query: &Query) -> Vec<Row> {
    all.into_iter()
        .filter(|(_, values)| query.passes(values))
        .map(|(name, values)| named_row(column, name, values, query))
        .collect()
}

fn named_row(column: &'static str, name: String, values: Attributes, query: &Query) -> Row {
    [(column, Value::Text(name))]
        .into_iter()
        .chain(query.shown.of(values))
        .collect()
}

fn selects_rule(query: &Query, profile: &str, rule: &Attributes) -> bool {
    let written = match &query.pattern {
        Pattern::Exact(name) => name.clone(),
        Pattern::Prefix(stem) => format!("{stem}*"),
    };
    query
        .given
        .get("TYPE")
        .is_none_or(|wanted| rule.get("TYPE") == Some(wanted))
        && match query.matching {
            Match::Exact => profile == written,
            Match::All => glob(profile, &written),
            _ => glob(&written, profile),
        }
}

/// Shows what would become of a caller, for MATCH(RUNCHECK).
fn run_check(inspector: Inspector, query: &Query) -> Result<Report, Refusal> {
    let given = |name| Some(query.given.text(name)).filter(|text| !text.is_empty());
    let (Some(channel), Some(Ok(address))) =
        (query.pattern.exact(), given("ADDRESS").map(str::parse))
    else {
        return Err(Refusal::new(
            Reason::ATTRIBUTE_MISSING,
            "MATCH(RUNCHECK) needs one channel's name and one ADDRESS. It may have CLNTUSER or QMNAME, SSLPEER and SSLCERTI.",
        ));
    };
    let name = |attribute| given(attribute).and_then(|text| text.parse().ok());
    let wants_tls = !inspector.catalog().find_channel(channel)?.cipher.is_empty();
    let secured = Secured {
        subject: name("SSLPEER"),
        issuer: name("SSLCERTI").unwrap_or_default(),
        is_tls13: true,
        was_resumed: false,
    };
    let caller = Caller {
        address: Some(address),
        // A loopback caller is assumed to be a trusted user. The answer says so if the outcome depends on that.
        owner: if IpAddr::is_loopback(&address) {
            Owner::Trusted(String::new())
        } else {
            Owner::Remote
        },
        secured: (wants_tls || secured.subject.is_some()).then(|| secured.into()),
        channel: Some(channel.to_owned()),
        login: given("CLNTUSER").map(str::to_owned),
        qmgr: given("QMNAME").map(str::to_owned),
        ..Caller::default()
    };
    let (rule, outcome) = inspector.check_admission(&caller);
    Ok(match rule.map(|rule| shown_rule(&rule.attributes)) {
        Some((profile, rule)) => Report {
            rows: vec![named_row("CHLAUTH", profile, rule, query)],
            ..Report::done("AMQ8878I", "Display channel rule details.", vec![outcome])
        },
        None => Report::done("", "No rule decides.", vec![outcome]),
    })
}

impl Query {
    fn passes(&self, values: &Attributes) -> bool {
        self.filter.as_ref().is_none_or(|filter| {
            values
                .get(filter.attribute.name)
                .is_some_and(|found| filter.test.passes(found))
        })
    }
}

impl Shown {
    fn has(&self, name: &str) -> bool {
        match self {
            Self::All => true,
            Self::Only(names) => names.contains(&name),
        }
    }

    fn of(&self, values: Attributes) -> impl Iterator<Item = (&'static str, Value)> {
        values.into_sorted().filter(move |(name, _)| self.has(name))
    }
}

fn values(inspector: Inspector, object: &Object, query: &Query) -> Vec<Attributes> {
    if query.view == View::Status {
        if let Some(channel) = object.as_channel() {
            return inspector
                .channel_snapshots(channel)
                .into_iter()
                .map(|status| rows::channel_status(channel, status))
                .collect();
        }
        if let Some(subscription) = object.as_subscription() {
            return vec![rows::subscription_status(
                object,
                inspector.subscription_snapshot(subscription),
            )];
        }
        if object.kind == Kind::Listener {
            return vec![rows::listener_status(inspector.listening_at(object))];
        }
    }
    let is_tested = |name: &str| {
        query
            .filter
            .as_ref()
            .is_some_and(|filter| filter.attribute.name == name)
    };
    let mut values = rows::object(inspector, object, |name| {
        query.shown.has(name) || is_tested(name)
    });
    if query.view == View::Status && values.get("MONQ").is_some() {
        // Whatever the definition says, every queue is measured.
        values.set_text("MONQ", "HIGH");
    }
    vec![values]
}

/// The name and the type lead, and the rest is in alphabetical order.
fn row(object: &Object, values: Attributes, shown: &Shown) -> Row {
    let name = Value::Text(object.name.clone());
    let kind = Value::Text(object.kind.keyword().to_owned());
    let mut row = match object.kind {
        Kind::QueueManager => vec![("QMNAME", name)],
        other if other.is_channel() => vec![("CHANNEL", name), ("CHLTYPE", kind)],
        other if other.namespace() == Namespace::Queue => vec![("QUEUE", name), ("TYPE", kind)],
        other => vec![(other.keyword(), name)],
    };
    row.extend(shown.of(values));
    row
}
