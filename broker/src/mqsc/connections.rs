//! The rows of DISPLAY CONN and of DISPLAY QSTATUS TYPE(HANDLE).

use std::collections::BTreeSet;

use keelmq_protocol::{Refusal, one_line};

use super::command::{OpenType, Pattern};
use super::display::{NamedRows, SHORT_ROWS_PER_HOLD};
use super::rows::RowBuilder;
use crate::engine::{ConnectionId, ConnectionSnapshot, HandleSnapshot, Inspector, Lender, Peer};
use crate::objects::{Attributes, Namespace, Object, Rights};

fn snapshots(lender: &mut impl Lender, ids: &[ConnectionId]) -> Vec<ConnectionSnapshot> {
    let mut all = Vec::new();
    for page in ids.chunks(SHORT_ROWS_PER_HOLD) {
        lender.inspect(|inspector| {
            all.extend(
                page.iter()
                    .filter_map(|id| inspector.connection_snapshot(*id)),
            )
        });
    }
    all
}

fn matching(lender: &mut impl Lender, pattern: &Pattern) -> Vec<ConnectionSnapshot> {
    let mut ids = lender.inspect(|inspector| inspector.connection_ids());
    ids.retain(|id| pattern.matches(&id.to_string()));
    snapshots(lender, &ids)
}

pub fn connections(lender: &mut impl Lender, pattern: &Pattern) -> NamedRows {
    let row = |connection: ConnectionSnapshot| {
        let opened: Vec<&str> = connection
            .handles
            .iter()
            .map(|handle| handle.opened.as_str())
            .collect();
        let mut row = connection_values(&connection);
        row.text("OBJNAME", opened.join(","));
        (connection.id.to_string(), row.0)
    };
    matching(lender, pattern).into_iter().map(row).collect()
}

pub fn handles_of_connections(
    lender: &mut impl Lender,
    pattern: &Pattern,
    includes_idle: bool,
) -> NamedRows {
    let mut rows = Vec::new();
    for connection in matching(lender, pattern) {
        let id = connection.id.to_string();
        if connection.handles.is_empty() && includes_idle {
            rows.push((id.clone(), connection_values(&connection).0));
        }
        for handle in &connection.handles {
            rows.push((id.clone(), handle_values(&connection, handle)));
        }
    }
    rows
}

/// Lists the handles on the matching queues that the peer may display.
pub fn handles_of_queues(
    lender: &mut impl Lender,
    peer: &Peer,
    pattern: &Pattern,
    wanted: OpenType,
) -> Result<NamedRows, Refusal> {
    let mut queues = BTreeSet::new();
    let mut ids = BTreeSet::new();
    let mut add = |inspector: Inspector, queue: &Object| {
        if inspector.rights_on(peer, queue).contains(Rights::DSP) {
            queues.insert(queue.name.clone());
            ids.extend(inspector.connections_using(queue.id));
        }
    };
    match pattern {
        Pattern::Exact(name) => lender.inspect(|inspector| {
            inspector
                .catalog()
                .find_queue(name)
                .map(|queue| add(inspector, queue.object))
        })?,
        Pattern::Prefix(stem) => {
            lender.for_each_object(Namespace::Queue, stem, SHORT_ROWS_PER_HOLD, add)
        }
    }
    let mut rows = Vec::new();
    for connection in snapshots(lender, &Vec::from_iter(ids)) {
        for handle in &connection.handles {
            let has_type = match wanted {
                OpenType::All => true,
                OpenType::Input => handle.usage.reads,
                OpenType::Output => handle.usage.produces,
            };
            if let Some(queue) = handle
                .queue
                .as_ref()
                .filter(|queue| has_type && queues.contains(*queue))
            {
                let mut values = handle_values(&connection, handle);
                values.set_text("CONN", connection.id.to_string());
                rows.push((queue.clone(), values));
            }
        }
    }
    rows.sort_by(|(first, _), (second, _)| first.cmp(second));
    Ok(rows)
}

fn connection_values(connection: &ConnectionSnapshot) -> RowBuilder {
    let peer = &connection.peer;
    let secured = peer.secured.as_deref();
    let mut row = RowBuilder::default();
    row.text("APPLTAG", one_line(&peer.application));
    row.text("APPLTYPE", "USER");
    row.text(
        "CLIENTID",
        one_line(peer.client_id.as_deref().unwrap_or_default()),
    );
    row.number("PID", peer.process.unwrap_or(0));
    row.text("USERID", &*peer.user);
    row.text("CHANNEL", &connection.channel);
    row.text(
        "CONNAME",
        peer.address
            .map(|address| address.to_string())
            .unwrap_or_default(),
    );
    let protocol = match secured {
        Some(secured) if secured.is_tls13 => "TLSV13",
        Some(_) => "TLSV12",
        None => "NONE",
    };
    row.text("SECPROT", protocol);
    let subject = secured.and_then(|secured| secured.subject.as_ref());
    row.text(
        "SSLPEER",
        subject.map(ToString::to_string).unwrap_or_default(),
    );
    row.yes_or_no(
        "SSLRESUMED",
        secured.is_some_and(|secured| secured.was_resumed),
    );
    row.text(
        "UOWSTATE",
        if connection.has_open_unit {
            "ACTIVE"
        } else {
            "NONE"
        },
    );
    row
}

fn handle_values(connection: &ConnectionSnapshot, handle: &HandleSnapshot) -> Attributes {
    let usage = handle.usage;
    let mut row = connection_values(connection);
    row.text("OBJNAME", handle.queue.as_deref().unwrap_or_default());
    row.text(
        "OBJTYPE",
        if handle.queue.is_some() {
            "QUEUE"
        } else {
            "TOPIC"
        },
    );
    row.text("OPENNAME", one_line(&handle.opened));
    row.text("TOPICSTR", one_line(&handle.topic));
    row.text("SUBNAME", one_line(&handle.subscription));
    row.text(
        "HSTATE",
        if handle.is_waiting {
            "ACTIVE"
        } else {
            "INACTIVE"
        },
    );
    let (input, input_option) = match (usage.reads, handle.is_exclusive) {
        (false, _) => ("NO", None),
        (true, false) => ("SHARED", Some("MQOO_INPUT_SHARED")),
        (true, true) => ("EXCL", Some("MQOO_INPUT_EXCLUSIVE")),
    };
    row.text("INPUT", input);
    row.yes_or_no("OUTPUT", usage.produces);
    row.yes_or_no("BROWSE", usage.browses);
    let options = [
        input_option,
        usage.browses.then_some("MQOO_BROWSE"),
        usage.produces.then_some("MQOO_OUTPUT"),
    ];
    row.text(
        "OPENOPTS",
        options.into_iter().flatten().collect::<Vec<_>>().join(","),
    );
    row.0
}
