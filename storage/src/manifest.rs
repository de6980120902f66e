//! The manifest: which segments are the log. Every other segment file is a spare.
//!
//! Invariant: its two slots are written one after the other, the older or damaged one first. So a
//! power cut leaves one intact slot, and after a finished update either slot alone is current.

use bytes::{Buf, BufMut, BytesMut};

use crate::disk::{Disk, File};
use crate::files::OrFail;
use crate::format::{BLOCK, Layout, VERSION, aligned, checksum};
use crate::{Error, SegmentSize, ballast};

pub(crate) const NAME: &str = "manifest";
/// The manifest's name until a new log is complete.
pub(crate) const DRAFT: &str = "manifest.new";

/// The name of a copy that is about to replace it.
const COPY: &str = "manifest.copy";

const MAGIC: &[u8; 8] = b"KEELMQMF";
const SLOT_LENGTH: usize = 64;
/// Added to the version in a group member's manifest, so that a release without groups refuses the folder.
const MEMBER_FLAG: u32 = 1 << 16;

/// Who may write a log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    SingleBroker,
    GroupMember,
}

/// The segments of the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Span {
    pub first: u32,
    pub last: u32,
    /// The index of the first frame of the last segment.
    pub last_index: u64,
}

#[derive(Debug, Clone, Copy)]
struct Slot {
    generation: u64,
    layout: Layout,
    span: Span,
    owner: Owner,
}

impl Slot {
    fn encode(&self) -> BytesMut {
        let mut block = aligned(BLOCK as usize);
        block.put_slice(MAGIC);
        block.put_u32_le(match self.owner {
            Owner::SingleBroker => VERSION,
            Owner::GroupMember => VERSION | MEMBER_FLAG,
        });
        block.put_u64_le(self.generation);
        block.put_slice(&self.layout.identity);
        block.put_u32_le(self.layout.secret);
        block.put_u32_le(self.layout.segment_size.bytes());
        block.put_u32_le(self.span.first);
        block.put_u32_le(self.span.last);
        block.put_u64_le(self.span.last_index);
        block.put_u32_le(checksum(0, &block));
        block.resize(BLOCK as usize, 0);
        block
    }

    /// Makes a durable file with this in both slots.
    fn write_file(&self, disk: &dyn Disk, name: &str) -> Result<Box<dyn File>, Error> {
        let file = disk.create(name, 0).or_fail(disk, "make", name)?;
        file.write_at(&self.encode().repeat(2), 0)
            .and_then(|()| file.sync())
            .or_fail(disk, "write", name)?;
        Ok(file)
    }

    /// The error holds the format's version if the slot is another version's, and None if it is
    /// damaged.
    fn decode(block: &[u8]) -> Result<Self, Option<u32>> {
        let (covered, mut sum) = block[..SLOT_LENGTH].split_at(SLOT_LENGTH - 4);
        let mut fields = covered.strip_prefix(MAGIC).ok_or(None)?;
        let version = fields.get_u32_le();
        match version & !MEMBER_FLAG {
            VERSION if checksum(0, covered) == sum.get_u32_le() => {}
            VERSION => return Err(None),
            other => return Err(Some(other)),
        }
        let owner = match version & MEMBER_FLAG {
            0 => Owner::SingleBroker,
            _ => Owner::GroupMember,
        };
        let generation = fields.get_u64_le();
        let identity = fields.get_u128_le().to_le_bytes();
        let secret = fields.get_u32_le();
        let segment_size = SegmentSize::new(fields.get_u32_le().into()).ok_or(None)?;
        let span = Span {
            first: fields.get_u32_le(),
            last: fields.get_u32_le(),
            last_index: fields.get_u64_le(),
        };
        Ok(Self {
            generation,
            layout: Layout {
                identity,
                secret,
                segment_size,
            },
            span,
            owner,
        })
    }
}

pub(crate) struct Manifest {
    file: Box<dyn File>,
    current: Slot,
    older_slot: u32,
    /// After a failed update nobody knows what the slots hold, so no other update may follow.
    failed: bool,
}

impl Manifest {
    /// Writes the manifest of a new log, under its draft name.
    pub fn draft(disk: &dyn Disk, layout: Layout, span: Span, owner: Owner) -> Result<(), Error> {
        Slot {
            generation: 1,
            layout,
            span,
            owner,
        }
        .write_file(disk, DRAFT)?;
        disk.sync_directory()
            .or_fail(disk, "sync the folder of", DRAFT)
    }

    /// Gives the draft its real name, durably.
    pub fn publish_draft(disk: &dyn Disk) -> Result<(), Error> {
        disk.rename(DRAFT, NAME)
            .and_then(|()| disk.sync_directory())
            .or_fail(disk, "rename", DRAFT)
    }

    pub fn read(disk: &dyn Disk) -> Result<Self, Error> {
        let file = disk.open(NAME).or_fail(disk, "open", NAME)?;
        let mut blocks = vec![0; 2 * BLOCK as usize];
        // The file is synced at its full length before it gets this name, so no crash leaves it short.
        let length = file.length().or_fail(disk, "read", NAME)?;
        if length < blocks.len() as u64 {
            return Err(Error::Damaged {
                file: disk.path_of(NAME),
                offset: length as u32,
                what: "the file is too short",
            });
        }
        file.read_at(&mut blocks, 0).or_fail(disk, "read", NAME)?;
        let (current, older_slot) = match (
            Slot::decode(&blocks),
            Slot::decode(&blocks[BLOCK as usize..]),
        ) {
            (Ok(first), Ok(second)) if second.generation > first.generation => (second, 0),
            (Ok(first), _) => (first, 1),
            (_, Ok(second)) => (second, 0),
            (Err(Some(found)), _) | (_, Err(Some(found))) => {
                return Err(Error::Version {
                    file: disk.path_of(NAME),
                    found,
                });
            }
            _ => {
                return Err(Error::Damaged {
                    file: disk.path_of(NAME),
                    offset: 0,
                    what: "neither slot is intact",
                });
            }
        };
        Ok(Self {
            file,
            current,
            older_slot,
            failed: false,
        })
    }

    /// Replaces a file that would need new blocks for every update, as one that was copied onto btrfs does.
    /// On a full disk it stays as it is.
    pub fn replace_if_copied_on_write(&mut self, disk: &dyn Disk) -> Result<(), Error> {
        if self.file.owns_its_blocks() {
            return Ok(());
        }
        let replaced = self.current.write_file(disk, COPY).and_then(|file| {
            disk.rename(COPY, NAME).or_fail(disk, "rename", COPY)?;
            Ok(file)
        });
        match replaced {
            Ok(file) => self.file = file,
            Err(error) if error.is_disk_full() => return Ok(()),
            Err(error) => return Err(error),
        }
        disk.sync_directory()
            .or_fail(disk, "sync the folder of", NAME)
    }

    /// Rewrites both slots if a snapshot shares their blocks, so that the copy on write happens
    /// now, while the disk has room.
    pub fn unshare(&mut self, disk: &dyn Disk) -> Result<(), Error> {
        if self.file.owns_its_blocks() {
            Ok(())
        } else {
            self.update(disk, |_| {})
        }
    }

    pub fn layout(&self) -> Layout {
        self.current.layout
    }

    pub fn span(&self) -> Span {
        self.current.span
    }

    pub fn owner(&self) -> Owner {
        self.current.owner
    }

    /// Returns once both slots are durable.
    pub fn set_owner(&mut self, disk: &dyn Disk, owner: Owner) -> Result<(), Error> {
        self.current.owner = owner;
        self.update(disk, |_| {})
    }

    /// Changes the span, and returns once both slots are durable.
    pub fn update(&mut self, disk: &dyn Disk, change: impl FnOnce(&mut Span)) -> Result<(), Error> {
        if std::mem::replace(&mut self.failed, true) {
            return Err(Error::Closed);
        }
        change(&mut self.current.span);
        self.current.generation += 1;
        let block = self.current.encode();
        for slot in [self.older_slot, 1 - self.older_slot] {
            ballast::write_durably(disk, &*self.file, &block, slot * BLOCK)
                .or_fail(disk, "write", NAME)?;
        }
        self.failed = false;
        Ok(())
    }
}
