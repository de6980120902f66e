//! The queue manager's attributes that apply to a connection before it is admitted.
//!
//! A group's follower has no engine, and still accepts connections, in order to name the leader.

use std::sync::Arc;

use keelmq_protocol::{Reason, Refusal};

use crate::objects::QmgrDef;

#[derive(Debug, Clone)]
pub struct PortSettings {
    pub qmgr: Arc<str>,
    pub max_connections: u64,
    pub max_connections_per_address: u64,
    pub key_folder: String,
    pub certificate_label: String,
    /// The error is for the log. A caller learns only that TLS failed.
    pub tls_is_allowed: Result<(), Refusal>,
}

impl PortSettings {
    pub(super) fn of(qmgr: QmgrDef) -> Self {
        let built = qmgr.object.check_built();
        Self {
            qmgr: qmgr.name.into(),
            max_connections: qmgr.max_connections,
            max_connections_per_address: qmgr.max_connections_per_address,
            key_folder: qmgr.key_folder.clone(),
            certificate_label: qmgr.certificate_label.clone(),
            tls_is_allowed: built
                .map_err(|why| Refusal::new(Reason::KEY_REPOSITORY_ERROR, why.text)),
        }
    }

    /// For a member that has no copy of the log yet. Its connections last only as long as a refusal takes.
    pub fn without_log(qmgr: &str) -> Self {
        const MAX_CONNECTIONS: u64 = 1000;
        Self {
            qmgr: qmgr.into(),
            max_connections: MAX_CONNECTIONS,
            max_connections_per_address: MAX_CONNECTIONS,
            key_folder: String::new(),
            certificate_label: String::new(),
            tls_is_allowed: Ok(()),
        }
    }
}
