//! Holds writes to the [`Account`]: a write is made, waits for the compactor, or is refused.
//!
//! Invariant: the log is never appended to beyond its allocated spares, so a full disk cannot fail a write.
//! A write waits only while the compactor can end the wait, or while nothing at all fits.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use keelmq_protocol::{HeldLog, Reason, Refusal};
use keelmq_storage::{Inventory, Urgency, disk};

use super::account::{Account, Write};
use super::{Durable, Store};
use crate::engine::api::{ConnectionId, Event};
use crate::engine::env::Level;
use crate::ids::QueueId;

/// The spares beyond what is needed now, so that the writer seldom waits for an allocation.
const SPARES_AHEAD: u32 = 2;
/// This many further spares may stay, since reusing a file is cheaper than making one.
const SURPLUS_SPARES: u32 = 2;
/// The room for one large write is kept for this long after it was asked for.
const DEMAND_LASTS: Duration = Duration::from_secs(10);
/// The compactor does not pause for this long after anything has had to wait for it.
const HURRY_LASTS: Duration = Duration::from_millis(250);
/// The most queues that a refusal names.
const NAMED_QUEUES: usize = 3;
/// What a message's record takes besides its body, roughly.
const TYPICAL_FIELDS: u64 = 100;
/// While compaction is urgent, other writes get one byte for each `PACE` bytes that it gets through. `PACE_WHEN_FULL`
/// applies while puts are refused, and matches the part of the reserve that grows with the live data.
const PACE: u64 = 4;
const PACE_WHEN_FULL: u64 = 16;

#[derive(Debug)]
pub(super) struct Space {
    pub files: Inventory,
    /// Whether the last try to allocate a spare failed.
    pub is_disk_full: bool,
    /// Whether segments have left the log and are not yet counted as spares.
    is_freeing: bool,
    /// Why the log cannot be maintained. New data is refused meanwhile.
    fault: Option<String>,
    /// While compaction is urgent: the [`Store::log_length`] up to which others may write.
    paced_until: Option<u64>,
    /// The connections whose next request waits, each with the bytes that it may write.
    waiting: BTreeMap<ConnectionId, u64>,
    /// The bytes of the largest write that has had to wait, and when it did.
    demand: (u64, Duration),
    wakes_compactor: bool,
    /// The backups for which no segment is freed.
    backups: BTreeSet<ConnectionId>,
    pub largest_queues: Vec<QueueId>,
    refuses_puts: bool,
}

impl Default for Space {
    /// Until the files are first counted there is no limit.
    fn default() -> Self {
        Self {
            files: Inventory {
                last_spare: u32::MAX,
                ..Inventory::default()
            },
            is_disk_full: false,
            is_freeing: false,
            fault: None,
            paced_until: None,
            waiting: BTreeMap::new(),
            demand: (0, Duration::ZERO),
            wakes_compactor: false,
            backups: BTreeSet::new(),
            largest_queues: Vec::new(),
            refuses_puts: false,
        }
    }
}

impl Space {
    pub fn has_backup(&self) -> bool {
        !self.backups.is_empty()
    }

    pub fn note_freeing(&mut self) {
        self.is_freeing = true;
    }
}

/// Which spares the compactor is to have, by segment number.
#[derive(Debug, Clone, Copy)]
pub struct SparePlan {
    pub wanted_through: u32,
    /// The engine no longer counts on a spare beyond this one.
    pub keep_through: u32,
    /// Whether only the ballast can let the log go on.
    pub needs_ballast: bool,
    pub urgency: Urgency,
}

impl Store {
    pub(super) fn account(&self) -> Account {
        Account::of(&self.state, &self.tail, self.space.files.last_spare)
    }

    pub fn segment_bytes(&self) -> u64 {
        self.tail.segment_size().bytes().into()
    }

    /// All that was ever appended, with its padding.
    pub(super) fn log_length(&self) -> u64 {
        let position = self.tail.next_position();
        u64::from(position.segment()) * self.segment_bytes() + u64::from(position.offset())
    }

    /// The bytes of the segments in use and their summaries.
    pub fn log_size(&self) -> u64 {
        let account = self.account();
        account.filled() + account.open_rest() + self.space.files.extra_bytes
    }

    /// How far the log is below MAXLOGSZ, if that is set.
    fn below_limit(&self, account: &Account) -> Option<i64> {
        let limit = self.qmgr().max_log_size?;
        // The open segment cannot be compacted, so it always fits, and its garbage does not count.
        let used = account.filled() - account.garbage(&self.state, &self.tail).open
            + self.space.files.extra_bytes;
        Some(limit.max(self.segment_bytes()) as i64 - used as i64)
    }

    /// The spares that must be there before a request that writes `bytes` begins.
    fn spares_needed(&self, account: &Account, bytes: u64) -> u64 {
        // Any request may write one record, and a subscription may copy every retained publication.
        account.reserve() + self.segment_bytes() / 4 + self.state.retained_bytes + bytes
    }

    /// Whether the compactor is about to add to the room.
    fn is_room_coming(&self, account: &Account) -> bool {
        self.space.is_freeing
            || (self.space.fault.is_none()
                && account.can_copy()
                && account.is_worth_compacting(account.garbage(&self.state, &self.tail)))
    }

    /// Whether a request that may write `bytes` besides one record has to wait.
    pub(super) fn must_wait_for(&self, bytes: u64) -> bool {
        let account = self.account();
        let can_allocate = !self.space.is_disk_full && self.space.fault.is_none();
        (can_allocate && account.spare() < self.spares_needed(&account, bytes))
            || self
                .space
                .paced_until
                .is_some_and(|until| self.log_length() > until)
            || (account.is_below_floor()
                && (account.is_exhausted() || self.is_room_coming(&account)))
    }

    /// Whether work that may write, and can be put off, has to wait for room.
    pub fn must_wait(&self) -> bool {
        self.must_wait_for(0)
    }

    /// Whether even what cannot wait, such as the end of a connection, must do without the log.
    pub fn is_out_of_room(&self) -> bool {
        let account = self.account();
        account.is_only_for_compaction()
            && (account.is_exhausted() || self.is_room_coming(&account))
    }

    /// False means: ask again later. The compactor then makes room for `bytes`, or finds that it cannot.
    pub fn ask_for_room(&mut self, bytes: u64) -> bool {
        // MAXLOGSZ refuses a larger write, so no spares are allocated for one.
        let bytes = match self.qmgr().max_log_size {
            Some(limit) => bytes.min(limit.max(self.segment_bytes()) + self.segment_bytes()),
            None => bytes,
        };
        if !self.must_wait_for(bytes) {
            return true;
        }
        self.space.demand = (bytes.max(self.demand()), self.uptime());
        // A stalled log gains nothing from a wake. The compactor looks for new space by itself.
        self.space.wakes_compactor |= !self.is_stalled();
        false
    }

    /// Whether nothing at all can be written until somebody frees space on the disk.
    pub(super) fn is_stalled(&self) -> bool {
        let account = self.account();
        self.space.is_disk_full
            && account.is_exhausted()
            && !self.is_room_coming(&account)
            && !self.oldest_segment_is_empty()
    }

    /// Why the log cannot be maintained, if it cannot.
    pub fn log_fault(&self) -> Option<&str> {
        self.space.fault.as_deref()
    }

    pub fn disk_space(&self) -> Option<disk::Space> {
        self.space.files.space
    }

    pub fn torn_files(&self) -> &[String] {
        &self.space.files.torn_files
    }

    /// As [`Self::ask_for_room`]. After false, the connection is not to be read until [`Event::Resume`].
    pub fn ask_for_room_or_pause(&mut self, connection: ConnectionId, bytes: u64) -> bool {
        let has_room = self.ask_for_room(bytes);
        if !has_room {
            self.space.waiting.insert(connection, bytes);
        }
        has_room
    }

    fn demand(&self) -> u64 {
        let (bytes, asked_at) = self.space.demand;
        if self.uptime() < asked_at + DEMAND_LASTS {
            bytes
        } else {
            0
        }
    }

    pub fn resume_waiting_connections(&mut self) {
        if self.space.waiting.is_empty() || self.must_wait() {
            return;
        }
        for (connection, bytes) in std::mem::take(&mut self.space.waiting) {
            if self.ask_for_room_or_pause(connection, bytes) {
                self.send(connection, Durable::at_once(Event::Resume));
            }
        }
    }

    /// Ends a connection's backup, and its wait.
    pub fn release_space(&mut self, connection: ConnectionId) {
        self.space.backups.remove(&connection);
        if self.space.waiting.remove(&connection).is_some() {
            self.send(connection, Durable::at_once(Event::Resume));
        }
    }

    /// Whether something has begun to wait for the compactor since this was last asked.
    pub fn take_compactor_signal(&mut self) -> bool {
        std::mem::take(&mut self.space.wakes_compactor)
    }

    fn fits_on_disk(&self, account: &Account, write: Write, bytes: u64) -> bool {
        if account.headroom() > bytes {
            return true;
        }
        // While more can be allocated, the reserve is refilled at once.
        let write = match write {
            Write::NewData | Write::Definition if !self.space.is_disk_full => Write::Bookkeeping,
            write => write,
        };
        let garbage = account.garbage(&self.state, &self.tail);
        account.headroom_for(write, garbage.sealed + garbage.open) > bytes
    }

    pub(super) fn fits_in_limit(&self, account: &Account, write: Write, bytes: u64) -> bool {
        // One write may pass the limit by a segment, or nothing could be put while the open one is full of garbage.
        let beyond = bytes.saturating_sub(self.segment_bytes()) as i64;
        self.below_limit(account).is_none_or(|left| match write {
            Write::NewData => left >= beyond,
            Write::Definition => {
                let garbage = account.garbage(&self.state, &self.tail).sealed;
                left + (garbage + self.segment_bytes()) as i64 >= bytes as i64
            }
            Write::Bookkeeping | Write::Report => true,
        })
    }

    /// As [`Self::check_space`], without the cost of building a refusal.
    pub fn has_space(&self, write: Write, bytes: u64) -> bool {
        let account = self.account();
        (self.space.fault.is_none() || write != Write::NewData)
            && self.fits_in_limit(&account, write, bytes)
            && self.fits_on_disk(&account, write, bytes)
    }

    /// Also gives up the spares beyond [`SparePlan::keep_through`].
    pub fn plan_spares(&mut self) -> SparePlan {
        let account = self.account();
        let needed = self
            .spares_needed(&account, self.demand())
            .div_ceil(self.segment_bytes());
        let wanted_through = self.tail.next_position().segment() + needed as u32 + SPARES_AHEAD;
        let keep_through = wanted_through + SURPLUS_SPARES;
        self.space.files.last_spare = self.space.files.last_spare.min(keep_through);
        SparePlan {
            wanted_through,
            keep_through,
            needs_ballast: !account.can_copy(),
            urgency: self.urgency(&account),
        }
    }

    fn urgency(&self, account: &Account) -> Urgency {
        let has_less_than = |bytes: u64| {
            self.below_limit(account)
                .is_some_and(|left| left < bytes as i64)
        };
        let (_, last_wait) = self.space.demand;
        if self.space.is_disk_full || has_less_than(self.segment_bytes()) {
            Urgency::Short
        } else if has_less_than(account.filled())
            || !self.space.waiting.is_empty()
            || self.uptime() < last_wait + HURRY_LASTS
        {
            Urgency::High
        } else {
            Urgency::Low
        }
    }

    /// Takes the compactor's count of the files.
    pub fn set_files(&mut self, files: Inventory, is_disk_full: bool) {
        self.space.files = files;
        self.space.is_disk_full = is_disk_full;
        self.space.is_freeing = false;
        if is_disk_full && self.account().headroom() == 0 {
            // Gets could not go on for long if nothing were freed.
            self.space.backups.clear();
        }
        if is_disk_full || self.qmgr().max_log_size.is_some() {
            self.find_largest_queues();
        }
        self.review_pace();
        self.announce_refusal();
    }

    /// While there is a fault, new data is refused and nothing waits for compaction.
    pub fn set_log_fault(&mut self, fault: Option<String>) {
        self.space.fault = fault;
        self.review_pace();
    }

    fn find_largest_queues(&mut self) {
        let mut largest: Vec<(u64, QueueId)> = Vec::new();
        for queue in self.state.all_queues().filter(|queue| queue.depth > 0) {
            // A queue whose messages are only in memory, such as an event queue, takes nothing.
            if queue
                .any()
                .is_some_and(|slot| self.state.messages[slot].location.extent().is_none())
            {
                continue;
            }
            let bytes = queue.bytes + queue.depth * TYPICAL_FIELDS;
            largest.insert(
                largest.partition_point(|(other, _)| *other >= bytes),
                (bytes, queue.id),
            );
            largest.truncate(NAMED_QUEUES);
        }
        // A small queue would only hide what matters.
        let most = largest.first().map_or(0, |(bytes, _)| *bytes);
        self.space.largest_queues = largest
            .into_iter()
            .filter(|(bytes, _)| *bytes >= most / 100)
            .map(|(_, queue)| queue)
            .collect();
    }

    /// Logs when the disk begins and ceases to refuse puts.
    fn announce_refusal(&mut self) {
        let account = self.account();
        let is_refusing =
            self.space.is_disk_full && (self.space.refuses_puts || account.headroom() == 0);
        match (
            std::mem::replace(&mut self.space.refuses_puts, is_refusing),
            is_refusing,
        ) {
            (false, true) => {
                let usage = self.describe_usage(&account);
                self.env.log(Level::Warning, format!("The disk is full. Puts are refused with 2056 until queues are drained or space is freed. {usage}"));
            }
            (true, false) => self.env.log(
                Level::Info,
                "The disk has room again, and puts are accepted.".to_owned(),
            ),
            _ => {}
        }
    }

    /// Whether the disk is too full for puts, as the log has last announced.
    pub fn refuses_puts(&self) -> bool {
        self.space.refuses_puts
    }

    /// What new data may still take, if the disk or MAXLOGSZ sets a limit now.
    fn headroom(&self, account: &Account) -> Option<u64> {
        let on_disk = self.space.is_disk_full.then(|| account.headroom());
        let in_limit = self.below_limit(account).map(|left| left.max(0) as u64);
        on_disk.into_iter().chain(in_limit).min()
    }

    /// Whether the compactor may copy now.
    pub fn may_compact(&self) -> bool {
        !self.space.has_backup() && self.account().can_copy()
    }

    pub(super) fn is_compaction_due(&self) -> bool {
        let account = self.account();
        let garbage = account.garbage(&self.state, &self.tail);
        let is_short = account.is_below_floor()
            || self
                .headroom(&account)
                .is_some_and(|left| left < garbage.sealed);
        self.may_compact()
            && (garbage.sealed > account.tolerated_garbage(self.state.usage.of(self.tail.oldest_segment()))
                || (is_short && account.is_worth_compacting(garbage))
                // An older log may have any number of segments with only a summary. One pass frees them all.
                || (!self.tail.summary_only_segments().is_empty() && account.headroom() > 0))
    }

    fn review_pace(&mut self) {
        let account = self.account();
        let garbage = account.garbage(&self.state, &self.tail);
        let is_urgent = self.space.fault.is_none()
            && self.is_compaction_due()
            && (garbage.sealed > account.most_garbage()
                || self
                    .headroom(&account)
                    .is_some_and(|left| left < garbage.sealed / 2));
        let until = self
            .space
            .paced_until
            .unwrap_or(self.log_length() + self.segment_bytes() / 4);
        self.space.paced_until = is_urgent.then_some(until);
    }

    /// Compaction has got through `passed` bytes of the oldest segment, and has appended `appended` bytes.
    pub(super) fn note_compaction(&mut self, passed: u64, appended: u64) {
        let pace = if self.headroom(&self.account()) == Some(0) {
            PACE_WHEN_FULL
        } else {
            PACE
        };
        let most = self.log_length() + self.segment_bytes();
        if let Some(until) = &mut self.space.paced_until {
            *until = most.min(*until + appended + passed / pace);
        }
    }

    /// Frees no segment until the backup on this connection ends.
    pub fn hold_log(&mut self, connection: ConnectionId) -> Result<Durable<HeldLog>, Refusal> {
        if self.space.is_disk_full && self.account().headroom() == 0 {
            return Err(hold_broken());
        }
        self.space.backups.insert(connection);
        self.review_pace();
        // Segments that are already retired count on records up to the very end, so the reply waits for those.
        let end = self.tail.close_frame();
        let held = HeldLog {
            folder: self.log.folder.clone(),
            first: self.tail.oldest_segment(),
            last: end.segment(),
            end: end.offset(),
        };
        Ok(Durable::after(end, held))
    }

    pub fn release_log(&mut self, connection: ConnectionId) -> Result<(), Refusal> {
        if self.space.backups.remove(&connection) {
            Ok(())
        } else {
            Err(hold_broken())
        }
    }
}

fn hold_broken() -> Refusal {
    let text = "The broker's disk is full, so it must free files of its log, and cannot hold them. Free some space, and back up again.";
    Refusal::new(Reason::Q_SPACE_NOT_AVAILABLE, text)
}
