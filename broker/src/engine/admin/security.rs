//! Stores and deletes channel rules and authority records.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::encoding::encoded_length;
use keelmq_protocol::{Reason, Refusal};

use crate::engine::store::{Store, Write};
use crate::ids::ObjectId;
use crate::journal::Record;
use crate::objects::{
    Attributes, AuthorityChange, Config, Kind, Namespace, Object, Rights, RuleAction, RuleChange,
};

fn delete_all(store: &mut Store, objects: BTreeSet<ObjectId>) {
    store.atomically(|store| {
        for object in objects {
            store.delete(object);
        }
    });
}

pub fn set_rule(store: &mut Store, change: RuleChange) -> Result<(), Refusal> {
    if change.action == RuleAction::RemoveAll {
        let rules = store
            .catalog()
            .starting_with(Namespace::Rule, &change.name_prefix())
            .map(|rule| rule.id)
            .collect();
        delete_all(store, rules);
        return Ok(());
    }
    let name = change.rule_name();
    let old = store.catalog().lookup(Namespace::Rule, &name);
    let attributes = change.apply(old.map(|old| &old.attributes))?;
    match (attributes, old.map(|old| old.id)) {
        (Some(attributes), old) => {
            let rule = Object::new(
                old.unwrap_or_else(|| store.new_id()),
                Kind::Rule,
                name,
                attributes,
            );
            store.check_space_for(&rule, Write::Definition)?;
            store.define(&rule);
        }
        (None, Some(old)) => store.delete(old),
        (None, None) => {}
    }
    Ok(())
}

/// A record that is left with no right stays, and so overrides a wider profile. Returns a note.
pub fn set_authority(store: &mut Store, given: &Attributes) -> Result<Option<String>, Refusal> {
    let mut records = BTreeMap::new();
    let mut new_bytes = 0;
    for change in AuthorityChange::all(given) {
        let name = change.record_name();
        let old = store.catalog().lookup(Namespace::Authority, &name);
        let attributes = change.apply(match old.map(|old| &old.config) {
            Some(Config::Authority(old)) => old.rights,
            _ => Rights::empty(),
        });
        // A script that repeats at each start then writes nothing.
        if old.is_some_and(|old| old.attributes == attributes) {
            continue;
        }
        let old = old.map(|old| old.id);
        let record = Object::new(
            old.unwrap_or_else(|| store.new_id()),
            Kind::Authority,
            name.clone(),
            attributes,
        );
        store.check_space_for(&record, Write::Definition)?;
        if old.is_none() {
            new_bytes += encoded_length(&Record::define(&record, &record.attributes));
        }
        records.insert(name, record);
    }
    if new_bytes > 0 {
        store.check_space(Write::Definition, new_bytes)?;
    }
    let was_open = !store.qmgr().enforces_rights;
    store.atomically(|store| {
        for record in records.values() {
            store.define(record);
        }
        if was_open {
            store.define(&store.qmgr().object.with_rights_enforced());
        }
    });
    Ok(was_open.then(|| "Rights are enforced from now on: all but administrators need CONNECT on the QMGR, and a record for each object.".to_owned()))
}

pub fn delete_authority(store: &mut Store, given: &Attributes) -> Result<(), Refusal> {
    let find = |change: AuthorityChange| {
        Some(
            store
                .catalog()
                .lookup(Namespace::Authority, &change.record_name())?
                .id,
        )
    };
    let records: BTreeSet<ObjectId> = AuthorityChange::all(given).filter_map(find).collect();
    if records.is_empty() {
        return Err(Refusal::new(
            Reason::UNKNOWN_OBJECT_NAME,
            "There is no such authority record. DISPLAY AUTHREC lists them.",
        ));
    }
    delete_all(store, records);
    Ok(())
}
