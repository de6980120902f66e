//! The refusal of a write for lack of space, and its account of what takes the space.

use keelmq_protocol::{Reason, Refusal};

use super::account::{Account, Write};
use super::state::UsageKind;
use super::{OWN_FIELDS, Store};
use crate::journal::DedupEntry;
use crate::status::humanize::{count, size};

/// Slots are 32 bits wide.
const MAX_MESSAGES: usize = 4_000_000_000;
/// The open segment, the reserve and the ballast of an empty log, in segments.
const SMALLEST_DISK: u64 = 7;

impl Store {
    /// Admits records that add `bytes` to the live data.
    pub fn check_space(&self, write: Write, bytes: u64) -> Result<(), Refusal> {
        if self.has_space(write, bytes) {
            return Ok(());
        }
        let account = self.account();
        let qmgr = self.qmgr();
        let text = if let Some(fault) = self.log_fault() {
            fault.to_owned()
        } else if let Some(limit) = qmgr
            .max_log_size
            .filter(|_| !self.fits_in_limit(&account, write, bytes))
        {
            format!(
                "{}'s log takes {} bytes, and it has MAXLOGSZ({limit}). {} Drain some queues, or raise it with ALTER QMGR MAXLOGSZ(n).",
                qmgr.name,
                self.log_size(),
                self.describe_usage(&account)
            )
        } else {
            format!(
                "{}'s disk is full, so it takes no more messages. {} {}",
                qmgr.name,
                self.describe_usage(&account),
                self.remedy_for_full_disk(&account, bytes)
            )
        };
        Err(Refusal::new(Reason::Q_SPACE_NOT_AVAILABLE, text))
    }

    /// Admits messages that are new to this broker, and take about `bytes` in all.
    pub fn check_space_for_messages(
        &self,
        write: Write,
        persistent: bool,
        bytes: u64,
    ) -> Result<(), Refusal> {
        if self.state.messages.len() >= MAX_MESSAGES {
            let text = format!(
                "{} holds {MAX_MESSAGES} messages, which is its limit. Drain some queues.",
                self.qmgr().name
            );
            return Err(Refusal::new(Reason::Q_SPACE_NOT_AVAILABLE, text));
        }
        if !persistent && self.fits_in_memory(bytes) && self.log_fault().is_none() {
            return Ok(());
        }
        self.check_space(write, bytes)
    }

    /// Whether the log takes a persistent message of any length now.
    pub fn check_takes_puts(&self) -> Result<(), Refusal> {
        self.check_space_for_messages(
            Write::NewData,
            true,
            self.piece_length() as u64 + OWN_FIELDS,
        )
    }

    /// What to tell an operator while even gets wait for space.
    pub fn log_stall(&self) -> Option<String> {
        self.is_stalled().then(|| {
            format!(
                "The disk is full and the log has no reserve, so even gets and commits wait. Free {} on the disk, or delete its snapshots, and the broker goes on by itself.",
                size(SMALLEST_DISK * self.segment_bytes())
            )
        })
    }

    fn remedy_for_full_disk(&self, account: &Account, bytes: u64) -> String {
        if let Some(stall) = self.log_stall() {
            return stall;
        }
        if self.state.usage.live() < self.segment_bytes() / 2 {
            let needed = SMALLEST_DISK * self.segment_bytes() + bytes;
            return format!(
                "Draining the queues would not help: the log needs at least {} for its reserve and this write, and has {}. Free some space, or use a larger disk.",
                size(needed),
                size(self.own_bytes(account))
            );
        }
        "Gets still work: drain some queues or free space, and puts resume.".to_owned()
    }

    /// What all the log's files take.
    fn own_bytes(&self, account: &Account) -> u64 {
        self.log_size() + account.spare() + self.space.files.idle_bytes
    }

    pub(super) fn describe_usage(&self, account: &Account) -> String {
        let usage = &self.state.usage;
        let mut text = format!(
            "Messages take {}",
            size(usage.held_by(UsageKind::Messages) + self.state.growth.total())
        );
        let mut separator = ':';
        for &id in &self.space.largest_queues {
            if let Some(object) = self.catalog().get(id)
                && self.depth(id) > 0
            {
                let queue = self.state.queue(id);
                text += &format!(
                    "{separator} {object} has {} with {} of bodies",
                    count(queue.depth as f64),
                    size(queue.bytes)
                );
                separator = ',';
            }
        }
        if usage.held_by(UsageKind::DedupIds) > 0 {
            text += &format!(
                ". {} deduplication ids take {}, each until its DEDUPINT is over",
                count(self.state.dedup.all.len() as f64),
                size(usage.held_by(UsageKind::DedupIds))
            );
            if let Some(entry) = self.state.dedup.longest_lived() {
                text += &format!(
                    ": those of {} last longest, and a lower DEDUPINT there frees them sooner",
                    DedupEntry::split_key(&entry.key).0
                );
            }
        }
        let files = &self.space.files;
        text += &format!(
            ". Definitions, sessions and prepared units take {}, summaries {}, records that await compaction {}, and the reserve {}.",
            size(usage.held_by(UsageKind::Definitions) + usage.held_by(UsageKind::Other)),
            size(files.extra_bytes),
            size(account.filled().saturating_sub(usage.live())),
            size(account.spare() + account.open_rest() + files.idle_bytes)
        );
        if let Some(disk) = files.space.filter(|_| self.space.is_disk_full) {
            let others = disk
                .total
                .saturating_sub(disk.free + self.own_bytes(account));
            text += &format!(
                " Other files take {} of the disk's {}.",
                size(others),
                size(disk.total)
            );
        }
        text
    }
}
