//! Whether the log may grow, and whether it must stay still for a backup.

use keelmq_protocol::{HeldLog, Reason, Refusal};

use super::{ConnectionId, Engine};

impl Engine {
    /// While the disk is full, puts are refused, and the reserve serves everything else.
    pub fn set_disk_full(&mut self, full: bool) {
        self.disk_full = full;
        if full {
            // Gets could not go on for long if nothing were freed.
            self.log_holders.clear();
        }
    }

    /// While there is one, puts are refused.
    pub fn set_log_fault(&mut self, fault: Option<String>) {
        self.log_fault = fault;
    }

    /// The bytes of the segments in use.
    pub(super) fn log_size(&self) -> u64 {
        let segments = self.tail.end().segment() - self.tail.oldest_segment() + 1
            - self.tail.hollow_segments().len() as u32;
        u64::from(segments) * u64::from(self.tail.segment_size().bytes())
    }

    /// The open segment can never be freed, so a log of one is never too large.
    pub(super) fn is_log_too_large(&self) -> bool {
        let limit = self.qmgr().rules.max_log_size;
        limit > 0 && self.log_size() > limit.max(self.tail.segment_size().bytes().into())
    }

    pub(super) fn hold_log(&mut self, connection: ConnectionId) -> Result<HeldLog, Refusal> {
        self.require_administrator(&self.connections[&connection].peer.clone(), "back the broker up")?;
        if self.disk_full {
            return Err(hold_broken());
        }
        self.log_holders.insert(connection);
        // Segments that are already retired count on records up to the very end, so the answer waits for those.
        let end = self.tail.close_frame();
        self.depends_on = end;
        Ok(HeldLog {
            folder: self.log_folder.clone(),
            first: self.tail.oldest_segment(),
            last: end.segment(),
            end: end.offset(),
        })
    }

    pub(super) fn release_log(&mut self, connection: ConnectionId) -> Result<(), Refusal> {
        if self.log_holders.remove(&connection) { Ok(()) } else { Err(hold_broken()) }
    }
}

fn hold_broken() -> Refusal {
    let text = "The broker's disk is full, so it must free files of its log, and cannot hold them. Free some space, and back up again.";
    Refusal::new(Reason::Q_SPACE_NOT_AVAILABLE, text)
}
