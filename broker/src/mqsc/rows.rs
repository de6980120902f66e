//! The values of each kind of row that DISPLAY shows, made from the engine's typed snapshots.

use std::net::SocketAddr;

use crate::engine::{
    ChannelSnapshot, ChannelState, Inspector, PreparedSnapshot, SubscriptionSnapshot, TopicSnapshot,
};
use crate::objects::{
    Attributes, ChannelDef, HIDDEN, Kind, Object, Role, StatusField, TPSTATUS, Value,
};

#[derive(Default)]
pub struct RowBuilder(pub Attributes);

impl RowBuilder {
    pub fn text(&mut self, name: &'static str, text: impl Into<String>) {
        self.0.set_text(name, text);
    }

    pub fn number(&mut self, name: &'static str, number: impl Into<u64>) {
        self.0.set(name, Value::Number(number.into()));
    }

    pub fn yes_or_no(&mut self, name: &'static str, is_so: bool) {
        self.text(name, if is_so { "YES" } else { "NO" });
    }
}

/// An object's attributes, stored and counted. `is_wanted` spares the engine the counts that nobody asked for.
pub fn object(
    inspector: Inspector,
    object: &Object,
    is_wanted: impl Fn(&str) -> bool,
) -> Attributes {
    let mut row = Attributes::default();
    for attribute in object
        .kind
        .attributes()
        .iter()
        .filter(|attribute| is_wanted(attribute.name))
    {
        let value = match (attribute.role, object.attributes.get(attribute.name)) {
            (Role::Status(StatusField::Constant), _) => attribute.default_value(),
            (Role::Status(StatusField::HostName), _) => {
                Value::Text(gethostname::gethostname().to_string_lossy().into_owned())
            }
            (Role::Status(field), _) => inspector.status_field(object, field),
            (_, Some(Value::Text(secret))) if attribute.is_secret() && !secret.is_empty() => {
                Value::Text(HIDDEN.to_owned())
            }
            (_, Some(value)) => value.clone(),
            (_, None) => attribute.default_value(),
        };
        row.set(attribute.name, value);
    }
    row
}

pub fn channel_status(channel: ChannelDef, status: ChannelSnapshot) -> Attributes {
    let kind = channel.object.kind;
    let mut row = RowBuilder::default();
    row.text("STATUS", status.state.keyword());
    row.text("SUBSTATE", substate(kind, &status));
    row.yes_or_no("STOPREQ", status.state == ChannelState::Stopping);
    row.text("MONCHL", "HIGH");
    if kind == Kind::ServerConnection {
        row.number("CURINST", status.clients);
        return row.0;
    }
    row.0
        .set_date_and_time(["LSTMSGDA", "LSTMSGTI"], status.last_batch_at);
    row.text("CONNAME", status.address);
    row.text("RQMNAME", status.partner);
    row.number("LSTSEQNO", status.last_number);
    row.number("CURSEQNO", status.last_number + status.unconfirmed);
    row.number("CURMSGS", status.unconfirmed);
    row.number("MSGS", status.messages);
    row.number("BYTES", status.bytes);
    row.number("BATCHES", status.batches);
    row.number("XBATCHSZ", status.recent_batch_size);
    row.number("DEADMSGS", status.dead_letters);
    row.number("DROPPED", status.dropped);
    row.number(
        "LASTRC",
        status.last_error.as_ref().map_or(0, |error| error.reason.0),
    );
    row.text(
        "LASTERR",
        status
            .last_error
            .map(|error| error.text)
            .unwrap_or_default(),
    );
    if kind.sends() {
        row.text("XMITQ", &channel.transmission_queue);
        row.yes_or_no("INDOUBT", status.unconfirmed > 0);
        row.number("XQMSGSA", status.backlog);
        row.number("NETTIME", status.recent_transit_micros);
    }
    if kind != Kind::Receiver {
        row.number("SHORTRTS", status.short_tries_left);
        row.number("LONGRTS", status.long_tries_left);
    }
    if let Some(terms) = status.agreed {
        row.text("NPMSPEED", if terms.fast { "FAST" } else { "NORMAL" });
        row.number("BATCHSZ", terms.batch_size);
        row.number("MAXMSGL", terms.max_length);
        row.number("HBINT", terms.heartbeat);
    }
    row.0
}

fn substate(kind: Kind, status: &ChannelSnapshot) -> &'static str {
    match status.state {
        ChannelState::Binding => "NETCONNECT",
        ChannelState::Running if kind.sends() && status.unconfirmed == 0 => "MQGET",
        ChannelState::Paused if !kind.sends() => "MQPUT",
        ChannelState::Running | ChannelState::Paused => "RECEIVE",
        _ => "",
    }
}

pub fn listener_status(address: Option<SocketAddr>) -> Attributes {
    let mut row = RowBuilder::default();
    row.text(
        "STATUS",
        if address.is_some() {
            "RUNNING"
        } else {
            "STOPPED"
        },
    );
    if let Some(address) = address {
        row.text("IPADDR", address.ip().to_string());
        row.number("PORT", address.port());
        row.number("PID", std::process::id());
    }
    row.0
}

pub fn subscription_status(subscription: &Object, status: SubscriptionSnapshot) -> Attributes {
    let mut row = RowBuilder(subscription.attributes.only(&["DURABLE", "FILTER", "DEST"]));
    row.number("NUMMSGS", status.copies);
    row.number("SKIPPED", status.skipped);
    row.number("CURDEPTH", status.depth);
    row.yes_or_no("ACTIVE", status.is_active);
    row.0
}

pub fn prepared_unit(status: PreparedSnapshot) -> (String, Attributes) {
    let mut row = RowBuilder::default();
    row.text("USERID", &*status.user);
    row.0.set("AGE", Value::Time(status.age.as_secs() * 1000));
    row.number("PUTS", status.puts);
    row.number("GETS", status.gets);
    (status.xid, row.0)
}

/// Each setting comes from the nearest topic object that does not inherit it.
pub fn topic_status(status: TopicSnapshot) -> (String, Attributes) {
    let mut row = RowBuilder::default();
    for name in TPSTATUS.iter().map(|attribute| attribute.name) {
        let source = status.lineage.iter().find(|topic| !topic.inherits(name));
        if let Some(value) = source.and_then(|topic| topic.attributes.get(name)) {
            row.0.set(name, value.clone());
        }
    }
    row.text("ADMIN", &status.lineage[0].name);
    row.yes_or_no("RETAINED", status.has_retained);
    row.number("SUBCOUNT", status.subscriptions);
    (status.string, row.0)
}
