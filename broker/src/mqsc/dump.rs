//! Writes a queue manager's definitions as the MQSC that makes them again on a new one.
//!
//! Only what differs from the tables' defaults is written. The default objects, which DEFINE copies from, are therefore
//! altered after the other objects are defined.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::objects::{
    Attribute, Attributes, BASE_TOPIC, Kind, Namespace, Object, SUPPLIED_RULES, Type, Value,
    shown_rule,
};

fn quoted(text: &str) -> String {
    format!(
        "'{}'",
        if text.is_empty() {
            " ".to_owned()
        } else {
            text.replace('\'', "''")
        }
    )
}

fn setting(attribute: &Attribute, value: &Value) -> String {
    match (attribute.values, value) {
        (_, Value::Flag(on)) => format!("{}{}", if *on { "" } else { "NO" }, attribute.name),
        (Type::List(_), Value::Text(list)) => {
            format!(
                "{}({})",
                attribute.name,
                list.split(',').map(quoted).collect::<Vec<_>>().join(",")
            )
        }
        (Type::Choice(_), _) | (_, Value::Number(_) | Value::Time(_)) => {
            format!("{}({value})", attribute.name)
        }
        (_, Value::Text(text)) => format!("{}({})", attribute.name, quoted(text)),
    }
}

fn command(
    start: String,
    kind: Kind,
    values: &Attributes,
    is_wanted: impl Fn(&str) -> bool,
) -> String {
    let differing = kind.attributes().iter().filter(|attribute| {
        attribute.is_settable() && !attribute.is_secret() && is_wanted(attribute.name)
    });
    let settings = differing.filter_map(|attribute| {
        Some(setting(
            attribute,
            values
                .get(attribute.name)
                .filter(|value| **value != attribute.default_value())?,
        ))
    });
    [start]
        .into_iter()
        .chain(settings)
        .collect::<Vec<_>>()
        .join(" +\n    ")
        + "\n"
}

fn named(verb: &str, object: &Object) -> String {
    match object.kind {
        kind if kind.is_channel() => {
            format!(
                "{verb} CHANNEL({}) CHLTYPE({})",
                quoted(&object.name),
                kind.keyword()
            )
        }
        kind => format!("{verb} {}({})", kind.keyword(), quoted(&object.name)),
    }
}

fn is_supplied_in_place(object: &Object) -> bool {
    object.kind.default_object() == Some(&object.name)
        || (object.kind == Kind::Topic && object.name == BASE_TOPIC)
}

pub fn dump(mut definitions: Vec<Arc<Object>>) -> String {
    use Namespace::*;
    definitions.sort_unstable_by(|first, second| first.name.cmp(&second.name));
    let objects_in = |namespace| {
        definitions
            .iter()
            .map(Arc::as_ref)
            .filter(move |object| object.kind.namespace() == namespace)
    };
    let qmgr = objects_in(QueueManager)
        .next()
        .expect("there is a queue manager");
    let topics: BTreeSet<&str> = objects_in(Topic).map(|topic| topic.name.as_str()).collect();
    let mut script = format!(
        "* The definitions of {}. Passwords and messages are left out.\n",
        qmgr.name
    );
    let namespaces = [
        User,
        AuthInfo,
        Namelist,
        Service,
        CommInfo,
        Process,
        Queue,
        Channel,
        ClientChannel,
        Listener,
        Topic,
        Subscription,
    ];
    let objects = || {
        namespaces
            .into_iter()
            .flat_map(objects_in)
            .filter(|object| {
                !object.policy.is_temporary && !object.name.starts_with("SYSTEM.MANAGED.")
            })
    };
    // A topic's SUB and DURSUB could forbid its subscriptions, so they are set after those are defined.
    let comes_later = |object: &Object, name: &str| {
        object.kind == Kind::Topic && ["SUB", "DURSUB"].contains(&name)
    };
    for object in objects().filter(|object| !is_supplied_in_place(object)) {
        let mut values = object.attributes.clone();
        if object.kind == Kind::Subscription && !topics.contains(values.text("TOPICOBJ")) {
            values.set("TOPICSTR", Value::Text(values.text("FILTER").to_owned()));
            values.set("TOPICOBJ", Value::Text(String::new()));
        }
        let is_managed = values.text("DESTCLAS") == "MANAGED";
        script += &command(
            named("DEFINE", object) + " REPLACE",
            object.kind,
            &values,
            |name| !(comes_later(object, name) || (is_managed && name == "DEST")),
        );
    }
    for object in
        objects().filter(|object| is_supplied_in_place(object) || object.kind == Kind::Topic)
    {
        let alter = command(
            named("ALTER", object),
            object.kind,
            &object.attributes,
            |name| is_supplied_in_place(object) || comes_later(object, name),
        );
        script.extend(alter.contains("+\n").then_some(alter));
    }
    script.extend(SUPPLIED_RULES.map(|(profile, rule_type, _)| {
        format!(
            "SET CHLAUTH({}) TYPE({rule_type}) ACTION(REMOVEALL)\n",
            quoted(profile)
        )
    }));
    for (profile, rule) in objects_in(Rule).map(|rule| shown_rule(&rule.attributes)) {
        script += &command(
            format!(
                "SET CHLAUTH({}) TYPE({}) ACTION(REPLACE)",
                quoted(&profile),
                rule.text("TYPE")
            ),
            Kind::Rule,
            &rule,
            |name| name != "TYPE",
        );
    }
    for record in objects_in(Authority).map(|record| &record.attributes) {
        let [object_type, entity_type, entity, rights] =
            ["OBJTYPE", "ENTTYPE", "ENTITY", "AUTHLIST"].map(|name| record.text(name));
        script += &format!(
            "SET AUTHREC PROFILE({}) OBJTYPE({object_type}) {entity_type}({}) AUTHRMV(ALL,CRT) AUTHADD({rights})\n",
            quoted(record.text("PROFILE")),
            quoted(entity)
        );
    }
    let qmgr = &qmgr.attributes;
    script
        + &command(
            format!("ALTER QMGR AUTHRECS({})", qmgr.text("AUTHRECS")),
            Kind::QueueManager,
            qmgr,
            |name| name != "AUTHRECS",
        )
}
