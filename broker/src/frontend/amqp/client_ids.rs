//! The container ids that are connected. JMS allows one connection for each client id.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

#[derive(Debug, Default)]
pub struct ClientIds(Mutex<HashMap<Arc<str>, Holders>>);

#[derive(Debug)]
struct Holders {
    count: usize,
    is_sole: bool,
}

/// Dropping it frees the id.
#[derive(Debug)]
pub struct Claim<'a> {
    ids: &'a ClientIds,
    id: Arc<str>,
}

impl ClientIds {
    /// None if the id is in use, and either connection wants it alone.
    pub fn claim(&self, id: &Arc<str>, is_sole: bool) -> Option<Claim<'_>> {
        let mut all = self.0.lock();
        let holders = all
            .entry(Arc::clone(id))
            .or_insert(Holders { count: 0, is_sole });
        if holders.count > 0 && (is_sole || holders.is_sole) {
            return None;
        }
        holders.count += 1;
        Some(Claim {
            ids: self,
            id: Arc::clone(id),
        })
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut all = self.ids.0.lock();
        let holders = all.get_mut(&self.id).expect("it was claimed");
        holders.count -= 1;
        if holders.count == 0 {
            all.remove(&self.id);
        }
    }
}
