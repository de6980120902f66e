//! The control file: a member's Raft state, which is opaque here, and any unfinished cut or install.
//!
//! Invariant: as in the manifest, both slots are written at each update, the older or damaged one first.

use bytes::{Buf, BufMut};

use super::Outline;
use crate::disk::{Disk, File};
use crate::files::{OrFail, remove_if_there};
use crate::format::{BLOCK, aligned, checksum};
use crate::{Error, Position, ballast};

pub const NAME: &str = "raft";
const DRAFT: &str = "raft.draft";
const MAGIC: &[u8; 8] = b"KEELMQRF";
const SLOT: usize = 64 << 10;
/// The rest of a slot is for its header and the intent.
pub const MAX_STATE: usize = SLOT - 128;

/// A change to the segments that must be finished before they are read.
#[derive(Debug, Clone, Copy)]
pub enum Intent {
    None,
    /// Nothing from this position on is part of the log.
    Cut(Position),
    Install(Outline),
}

struct Slot {
    generation: u64,
    intent: Intent,
    state: Vec<u8>,
}

impl Slot {
    fn encode(&self) -> bytes::BytesMut {
        assert!(self.state.len() <= MAX_STATE, "the caller bounds its state");
        let mut fields = Vec::new();
        fields.put_u64_le(self.generation);
        match self.intent {
            Intent::None => fields.put_u8(0),
            Intent::Cut(end) => {
                fields.put_u8(1);
                fields.put_u64_le(end.to_bits());
            }
            Intent::Install(outline) => {
                fields.put_u8(2);
                fields.put_slice(&outline.to_bytes());
            }
        }
        fields.put_slice(&self.state);
        let mut blocks = aligned(SLOT);
        blocks.put_slice(MAGIC);
        blocks.put_u32_le(fields.len() as u32);
        blocks.put_u32_le(checksum(0, &fields));
        blocks.put_slice(&fields);
        blocks.resize(blocks.len().next_multiple_of(BLOCK as usize), 0);
        blocks
    }

    fn decode(slot: &[u8]) -> Option<Self> {
        let mut rest = slot.strip_prefix(MAGIC)?;
        let length = rest.get_u32_le() as usize;
        let sum = rest.get_u32_le();
        let mut fields = rest
            .get(..length)
            .filter(|fields| checksum(0, fields) == sum)?;
        let generation = fields.try_get_u64_le().ok()?;
        let intent = match fields.try_get_u8().ok()? {
            0 => Intent::None,
            1 => Intent::Cut(Position::from_bits(fields.try_get_u64_le().ok()?)),
            2 => Intent::Install(Outline::from_bytes(fields.split_off(..Outline::LENGTH)?)?),
            _ => return None,
        };
        Some(Self {
            generation,
            intent,
            state: fields.to_vec(),
        })
    }
}

pub struct Control {
    file: Box<dyn File>,
    current: Slot,
    older_slot: usize,
    /// After a failed update nobody knows what the slots hold, so no other update may follow.
    failed: bool,
}

impl Control {
    /// Replaces any file of this name. Every block is written, so that a full disk cannot fail an update.
    pub fn create(disk: &dyn Disk, state: Vec<u8>) -> Result<(), Error> {
        let slot = Slot {
            generation: 1,
            intent: Intent::None,
            state,
        };
        let mut bytes = slot.encode().to_vec();
        bytes.resize(SLOT, 0);
        let file = disk.create(DRAFT, 0).or_fail(disk, "make", DRAFT)?;
        file.write_at(&bytes.repeat(2), 0)
            .and_then(|()| file.sync())
            .or_fail(disk, "write", DRAFT)?;
        disk.rename(DRAFT, NAME)
            .and_then(|()| disk.sync_directory())
            .or_fail(disk, "rename", DRAFT)
    }

    pub fn remove(disk: &dyn Disk) -> Result<(), Error> {
        remove_if_there(disk, NAME)?;
        disk.sync_directory().or_fail(disk, "remove", NAME)
    }

    /// What it read is durable when it returns, although it may have come from the page cache alone.
    pub fn open(disk: &dyn Disk) -> Result<Self, Error> {
        let file = match disk.open(NAME) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {
                return Err(Error::Missing {
                    file: disk.path_of(NAME),
                });
            }
            opened => opened.or_fail(disk, "open", NAME)?,
        };
        let mut slots = vec![0; 2 * SLOT];
        file.read_at(&mut slots, 0).or_fail(disk, "read", NAME)?;
        let (current, older_slot) =
            match (Slot::decode(&slots[..SLOT]), Slot::decode(&slots[SLOT..])) {
                (Some(first), Some(second)) if second.generation > first.generation => (second, 0),
                (Some(first), _) => (first, 1),
                (None, Some(second)) => (second, 0),
                (None, None) => {
                    return Err(Error::Damaged {
                        file: disk.path_of(NAME),
                        offset: 0,
                        what: "neither slot is intact",
                    });
                }
            };
        let mut control = Self {
            file,
            current,
            older_slot,
            failed: false,
        };
        disk.sync_directory().or_fail(disk, "sync", "")?;
        control.save(disk, None, control.intent())?;
        Ok(control)
    }

    pub fn state(&self) -> &[u8] {
        &self.current.state
    }

    pub fn intent(&self) -> Intent {
        self.current.intent
    }

    /// Returns once both slots are durable. `None` keeps the state.
    pub fn save(
        &mut self,
        disk: &dyn Disk,
        state: Option<Vec<u8>>,
        intent: Intent,
    ) -> Result<(), Error> {
        if std::mem::replace(&mut self.failed, true) {
            return Err(Error::Closed);
        }
        if let Some(state) = state {
            self.current.state = state;
        }
        self.current.intent = intent;
        self.current.generation += 1;
        let blocks = self.current.encode();
        for slot in [self.older_slot, 1 - self.older_slot] {
            ballast::write_durably(disk, &*self.file, &blocks, (slot * SLOT) as u32)
                .or_fail(disk, "write", NAME)?;
        }
        self.failed = false;
        Ok(())
    }
}
