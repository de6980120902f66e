//! Finds out which user of this host a caller is, from the kernel and the user database.
//!
//! The user database may be on the network, so it is read off the network's threads. A TCP caller
//! that runs as root or as the broker's user needs no such read.

use std::sync::LazyLock;

use tokio::net::TcpStream;

use super::sock_diag;
use crate::engine::{Owner, TRUSTED_GROUPS};

static LOOKUP_FAULT: LazyLock<Option<String>> =
    LazyLock::new(|| sock_diag::probe().err().map(|error| error.to_string()));

/// Why the kernel names no owner of any loopback connection, if that is so. The first call tries it.
pub fn lookup_fault() -> Option<&'static str> {
    LOOKUP_FAULT.as_deref()
}

pub fn is_root_or_broker(uid: u32) -> bool {
    uid == 0 || uid == rustix::process::geteuid().as_raw()
}

/// The same for the name that [`owner_of`] gives.
pub fn names_root_or_broker(name: &str) -> bool {
    name == "root" || name.parse().is_ok_and(is_root_or_broker)
}

/// The owner of a connection from a loopback address.
pub async fn owner_of(stream: &TcpStream) -> Owner {
    match sock_diag::owner_of_peer(stream) {
        Ok(Some(uid)) if is_root_or_broker(uid) => Owner::Trusted(if uid == 0 {
            "root".to_owned()
        } else {
            uid.to_string()
        }),
        Ok(Some(uid)) => look_up(uid).await.1,
        Ok(None) => {
            lookup_fault().map_or(Owner::Gone, |fault| Owner::LookupFailed(fault.to_owned()))
        }
        Err(error) => Owner::LookupFailed(error.to_string()),
    }
}

/// The user's name, or else its number, and whether it is trusted.
pub async fn look_up(uid: u32) -> (String, Owner) {
    let reading = tokio::task::spawn_blocking(move || {
        let name = uzers::get_user_by_uid(uid)?
            .name()
            .to_string_lossy()
            .into_owned();
        let is_trusted_group = |group: &String| TRUSTED_GROUPS.contains(&group.as_str());
        let is_member = !is_root_or_broker(uid) && groups_of(&name).iter().any(is_trusted_group);
        Some((name, is_member))
    });
    let (name, is_member) = match reading.await {
        Ok(Some(found)) => found,
        _ => (uid.to_string(), false),
    };
    if is_member || is_root_or_broker(uid) {
        (name.clone(), Owner::Trusted(name))
    } else {
        (name.clone(), Owner::Other(name))
    }
}

/// Blocks while it reads the user database.
pub fn groups_of(name: &str) -> Vec<String> {
    let Some(user) = uzers::get_user_by_name(name) else {
        return Vec::new();
    };
    let primary = user.primary_group_id();
    let groups = uzers::get_user_groups(name, primary).unwrap_or_default();
    groups
        .into_iter()
        // The library pads its list with group 0, so that one counts only as a primary group.
        .filter(|group| group.gid() != 0 || primary == 0)
        .map(|group| group.name().to_string_lossy().into_owned())
        .collect()
}
