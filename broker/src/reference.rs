//! Writes the reference pages from the tables in the code, and fails if those in `docs/` differ.

use std::fmt::Write;

use keelmq_protocol::Reason;

use crate::objects::{
    Attribute, CHSTATUS, CONN, HANDLE, Kind, LSSTATUS, Namespace, QSTATS, Role, SBSTATUS, TPSTATUS,
    TRANSACTION, Type,
};

fn check(page: &str, expected: &str) {
    let path = format!("{}/../docs/reference/{page}", env!("CARGO_MANIFEST_DIR"));
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, expected).unwrap();
    }
    assert!(
        std::fs::read_to_string(&path).unwrap() == expected,
        "run `UPDATE_DOCS=1 cargo test reference` to rewrite {page}"
    );
}

#[test]
fn the_page_of_attributes_is_the_tables() {
    let mut page = "# Attributes\n\nThis page is made from the tables in `broker/src/objects`. Sizes are binary. An attribute works, unless it is\nmarked as having no effect or as not built: see [Coming from IBM MQ](../guides/from-ibm-mq.md#which-attributes-work).\n".to_owned();
    for kind in Kind::ALL {
        if let Some(heading) = heading(kind) {
            write_section(&mut page, &heading, kind.attributes());
        }
    }
    for (heading, attributes) in [
        ("CHSTATUS", CHSTATUS),
        ("LSSTATUS", LSSTATUS),
        ("CONN", CONN),
        ("CONN and QSTATUS with TYPE(HANDLE)", HANDLE),
        ("RESET QSTATS", QSTATS),
        ("SBSTATUS", SBSTATUS),
        ("TPSTATUS", TPSTATUS),
        ("TRANSACTION", TRANSACTION),
    ] {
        write_section(&mut page, heading, attributes);
    }
    check("attributes.md", &page);
}

/// None for a kind that another kind's section covers.
fn heading(kind: Kind) -> Option<String> {
    const NEVER_RUN: &str =
        "CHANNEL with CHLTYPE(CLNTCONN), or with CLUSSDR, CLUSRCVR, AMQP or MQTT, which never run";
    Some(match kind {
        Kind::Server | Kind::ClusterSender | Kind::ClusterReceiver | Kind::Amqp | Kind::Mqtt => {
            return None;
        }
        Kind::ClientConnection => NEVER_RUN.to_owned(),
        Kind::Sender => "CHANNEL with CHLTYPE(SDR) or CHLTYPE(SVR)".to_owned(),
        _ if kind.namespace() == Namespace::Channel => {
            format!("CHANNEL with CHLTYPE({})", kind.keyword())
        }
        _ => kind.keyword().to_owned(),
    })
}

fn write_section(page: &mut String, heading: &str, attributes: &[Attribute]) {
    *page += &format!("\n## {heading}\n\n");
    *page += "| Attribute | Values | Default | Meaning |\n|---|---|---|---|\n";
    let mut without_effect = Vec::new();
    for attribute in attributes {
        if attribute.role == Role::NoEffect && attribute.help.is_empty() {
            without_effect.push(format!("`{}`", attribute.name));
        } else {
            *page += &row(attribute);
        }
    }
    if !without_effect.is_empty() {
        *page += &format!("\nStored, with no effect: {}.\n", without_effect.join(", "));
    }
}

fn row(attribute: &Attribute) -> String {
    let Attribute { name, help, .. } = attribute;
    let default = if attribute.default.is_empty() {
        "blank"
    } else {
        attribute.default
    };
    let values = match attribute.values {
        Type::Flag => format!("{name} (YES) or NO{name}"),
        values => values.to_string(),
    };
    let synonym = attribute
        .synonym
        .map(|synonym| format!(" or `{synonym}`"))
        .unwrap_or_default();
    let cells = match attribute.role {
        Role::Setting => format!("{values} | {default} | {help}"),
        Role::NoEffect => format!("{values} | {default} | No effect. {help}"),
        Role::Unbuilt | Role::Blocking => format!("{values} | {default} | **Not built.** {help}"),
        Role::Fixed | Role::Status(_) => format!("read only | | {help}"),
    };
    format!("| `{name}`{synonym} | {cells} |\n")
}

#[test]
fn the_page_of_reasons_is_the_table() {
    let mut page = "# Reason codes\n\nA code has IBM MQ's number where IBM has one. Those from 9000 to 9999 are keelmq's own. \
                    This page is made\nfrom `protocol/src/reason.rs`.\n\n\
                    | Code | Name | Can the same request succeed later? | Meaning |\n|---|---|---|---|\n"
        .to_owned();
    for reason in Reason::ALL {
        let transient = if reason.is_transient() { "yes" } else { "no" };
        writeln!(
            page,
            "| {} | `{}` | {transient} | {} |",
            reason.0,
            reason.name(),
            reason.meaning()
        )
        .unwrap();
    }
    check("reasons.md", &page);
}
