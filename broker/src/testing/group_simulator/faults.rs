//! What goes wrong in a simulated group, and what its operator does about it.

use std::time::Duration;

use keelmq_storage::disk::Disk;

use super::World;

/// A fault begins about this often, in steps.
const FAULT_EVERY: u32 = 220;
/// A full disk still has room for the small files that a start and a founding write.
const FULL_DISK_MARGIN: usize = 512 << 10;

pub enum Repair {
    Network,
    /// With the time that its clock will have advanced by, if it has.
    Resume(usize, Option<Duration>),
    Start(usize),
    DiskSpeed(usize),
    DiskSpace(usize),
    DiskHealth(usize),
}

impl World {
    pub(super) fn run_faults(&mut self) {
        let now = self.now;
        for (_, repair) in self
            .repairs
            .extract_if(.., |(time, _)| *time <= now)
            .collect::<Vec<_>>()
        {
            match repair {
                Repair::Network => self.network.repair(),
                Repair::Resume(index, lost) => self.nodes[index].resume(lost),
                Repair::Start(index) => self.nodes[index].is_held_down = false,
                Repair::DiskSpeed(index) => self.network.delay_disk(index, Duration::ZERO),
                Repair::DiskSpace(index) => self.nodes[index].disk.set_capacity(None),
                Repair::DiskHealth(index) => self.nodes[index].disk.die_after(None),
            }
        }
        if self.random.u8(..100) == 0 {
            self.replace_damaged_member();
        }
        if self.is_stormy && self.random.u32(..FAULT_EVERY) == 0 {
            self.begin_fault();
        }
    }

    /// As the runbook says.
    fn replace_damaged_member(&mut self) {
        for index in 0..self.nodes.len() {
            let node = &self.nodes[index];
            assert!(
                node.may_be_damaged || !node.knows_of_damage(),
                "a sound member counts as damaged"
            );
            // An operator is not always at hand.
            let is_noticed = !self.is_stormy || self.random.u8(..8) == 0;
            if node.knows_of_damage() && is_noticed && self.is_healthy_except(Some(index)) {
                self.count("damaged members that were replaced");
                self.nodes[index].replace_disk(self.now);
            }
        }
    }

    fn begin_fault(&mut self) {
        let leader = self.nodes.iter().position(|node| node.service().is_some());
        let any = self.random.usize(..self.nodes.len());
        let victim = leader.filter(|_| self.random.bool()).unwrap_or(any);
        let longest = [300, 2_000, 7_000][self.random.usize(..3)];
        let length = Duration::from_millis(self.random.u64(20..longest));
        let (what, repair) = match self.random.u8(..17) {
            0..=3 => {
                self.partition(victim);
                ("partitions", Repair::Network)
            }
            4 | 5 if !self.nodes[victim].is_paused => {
                self.nodes[victim].is_paused = true;
                if self.random.bool() {
                    // It then wakes among clients, before any member can tell it that it was replaced.
                    self.cut_off(victim, true, true);
                    self.repairs
                        .push((self.now + length + Duration::from_secs(1), Repair::Network));
                }
                (
                    "pauses",
                    Repair::Resume(victim, self.random.bool().then_some(length)),
                )
            }
            6 | 7 => {
                self.nodes[victim].crash(self.random.u8(..4) > 0);
                self.nodes[victim].is_held_down = true;
                ("power cuts", Repair::Start(victim))
            }
            8 => {
                self.nodes.iter_mut().for_each(|node| node.crash(true));
                self.nodes[victim].is_held_down = true;
                ("power cuts of the whole group", Repair::Start(victim))
            }
            9 => {
                // The member stops in the middle of whatever it is writing, and may lose power then.
                self.nodes[victim]
                    .disk
                    .die_after(Some(self.random.u64(..40)));
                ("dying disks", Repair::DiskHealth(victim))
            }
            10 => {
                let delay = [10, 100, 6_000][self.random.usize(..3)];
                self.network
                    .delay_disk(victim, Duration::from_millis(delay));
                ("slow disks", Repair::DiskSpeed(victim))
            }
            11 => {
                let disk = &self.nodes[victim].disk;
                disk.set_capacity(
                    Some(disk.used() + FULL_DISK_MARGIN).filter(|_| self.ledger.consumed > 0),
                );
                ("full disks", Repair::DiskSpace(victim))
            }
            12 | 13 if self.may_lose(victim) => {
                self.nodes[victim].replace_disk(self.now);
                self.nodes[victim].is_held_down = true;
                ("lost disks", Repair::Start(victim))
            }
            14 | 15 if self.may_lose(victim) => return self.damage(victim),
            _ => {
                self.nodes[any].switch();
                return self.count("switches");
            }
        };
        tracing::info!("At {:?}: {what}, on mq-{victim}, for {length:?}", self.now);
        self.count(what);
        self.repairs.push((self.now + length, repair));
    }

    /// A group survives the loss of one copy at a time.
    fn may_lose(&self, victim: usize) -> bool {
        let is_whole = |(index, node): (usize, &super::Node)| {
            index == victim || (!node.may_be_damaged && !node.has_been_harmed(self.now))
        };
        self.is_healthy_except(None) && self.nodes.iter().enumerate().all(is_whole)
    }

    fn partition(&mut self, victim: usize) {
        match self.random.u8(..4) {
            0 => self.cut_off(victim, true, false),
            1 => self.cut_off(victim, false, true),
            2 => self.cut_off(victim, true, true),
            _ => {
                let other = (victim + 1) % self.nodes.len();
                self.network.cut(victim, other);
                self.network.cut(other, victim);
            }
        }
    }

    fn cut_off(&self, victim: usize, mutes: bool, deafens: bool) {
        for other in (0..self.nodes.len()).filter(|other| *other != victim) {
            if mutes {
                self.network.cut(victim, other);
            }
            if deafens {
                self.network.cut(other, victim);
            }
        }
    }

    /// Flips bits in the sealed segments. The last frame is spared, since damage there looks like a torn write.
    fn damage(&mut self, victim: usize) {
        let node = &mut self.nodes[victim];
        for summary in node.disk.list().unwrap() {
            if let Some(number) = summary.strip_suffix(".sum")
                && node.disk.open(&format!("{number}.seg")).is_ok()
            {
                for _ in 0..32 {
                    node.disk
                        .flip_bit(&format!("{number}.seg"), self.random.usize(4096..1 << 20));
                }
                node.may_be_damaged = true;
            }
        }
        self.count("damaged disks");
    }
}
