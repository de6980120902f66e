//! The limits on connections: MAXCONNS, MAXCONNIP, and the process's open files.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use keelmq_protocol::{Reason, Refusal};
use parking_lot::Mutex;

use super::descriptors::Descriptors;
use super::shared_engine::SharedEngine;
use crate::engine::PortSettings;

#[derive(Default)]
struct Counts {
    total: u64,
    by_address: HashMap<IpAddr, u64>,
}

pub struct Limits {
    counts: Arc<Mutex<Counts>>,
    pub descriptors: Descriptors,
}

impl Limits {
    pub fn new() -> Self {
        Self {
            counts: Arc::default(),
            descriptors: Descriptors::of_this_process(),
        }
    }

    pub fn warn_of_low_file_limit(&self, engine: &SharedEngine) {
        let max_total = engine.with_engine(|engine| engine.qmgr().max_connections);
        self.descriptors.warn_if_too_few(max_total);
    }

    /// `address` is `None` on the Unix socket. An administrator gets in beyond MAXCONNS, to be able to raise it.
    pub fn count_connection(
        &self,
        settings: &PortSettings,
        address: Option<IpAddr>,
        is_administrator: bool,
    ) -> Result<ConnectionPermit, Refusal> {
        let max_total = settings.max_connections;
        let max_by_address = settings.max_connections_per_address;
        // All local programs share these addresses, so MAXCONNIP does not apply to them.
        let address = address
            .filter(|address| *address != Ipv4Addr::LOCALHOST && *address != Ipv6Addr::LOCALHOST);
        let mut counts = self.counts.lock();
        if counts.total >= max_total && !is_administrator {
            return Err(limit_reached("The broker", "MAXCONNS", max_total));
        }
        if let Some(address) = address {
            let count = counts.by_address.get(&address);
            if count.is_some_and(|count| *count >= max_by_address) {
                return Err(limit_reached("This address", "MAXCONNIP", max_by_address));
            }
            *counts.by_address.entry(address).or_default() += 1;
        }
        counts.total += 1;
        Ok(ConnectionPermit {
            counts: Arc::clone(&self.counts),
            address,
        })
    }
}

fn limit_reached(subject: &str, attribute: &str, limit: u64) -> Refusal {
    let text = format!(
        "{subject} has {limit} connections, which is its limit. \
         Share one connection in each program, or raise it with ALTER QMGR {attribute}(n)."
    );
    Refusal::new(Reason::MAX_CONNS_LIMIT_REACHED, text)
}

/// Counts as one connection until it is dropped.
pub struct ConnectionPermit {
    counts: Arc<Mutex<Counts>>,
    address: Option<IpAddr>,
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut counts = self.counts.lock();
        counts.total -= 1;
        if let Some(address) = self.address
            && let Entry::Occupied(mut count) = counts.by_address.entry(address)
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
