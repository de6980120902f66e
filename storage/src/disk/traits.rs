//! The operations that the log needs of a directory and of its files.

use std::io;

use bytes::Bytes;

use crate::Urgency;

/// The bytes of a file system.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Space {
    /// What an ordinary user may still allocate.
    pub free: u64,
    /// Its size.
    pub total: u64,
}

/// One flat directory. A change to it is durable only after [`Disk::sync_directory`].
pub trait Disk: Send + Sync {
    /// The names of its files.
    fn list(&self) -> io::Result<Vec<String>>;
    /// Makes a file, or empties one, and allocates `length` bytes that read as zeroes.
    fn create(&self, name: &str, length: u64) -> io::Result<Box<dyn File>>;
    /// Opens a file that exists.
    fn open(&self, name: &str) -> io::Result<Box<dyn File>>;
    /// All of a file that nobody changes while the result lives.
    fn map(&self, name: &str) -> io::Result<Bytes>;
    /// Renames a file, and replaces any of the new name.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Removes a name. An open file stays readable.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Removes a long file that nobody has open.
    fn discard(&self, name: &str, _urgency: Urgency) -> io::Result<()> {
        self.remove(name)
    }
    /// Makes the names durable.
    fn sync_directory(&self) -> io::Result<()>;
    /// How much room the file system has.
    fn space(&self) -> io::Result<Space>;
    /// The file's full path, for messages.
    fn path_of(&self, name: &str) -> String;
}

/// An open file.
pub trait File: Send + Sync {
    /// Its length.
    fn length(&self) -> io::Result<u64>;
    /// Whether it can be overwritten on a full disk. It cannot if it has holes, if it shares blocks with a
    /// copy or a snapshot, or if the file system copies it on write although that can be turned off.
    fn owns_its_blocks(&self) -> bool;
    /// Fills `buffer`.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    /// Writes, with no promise that the bytes survive a power cut.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    /// Writes, and returns once these bytes are durable. Address, length and offset are multiples of 4 KiB.
    fn write_durably(&self, blocks: &[u8], offset: u64) -> io::Result<()>;
    /// Cuts the file to `length` bytes, or allocates what it lacks of them.
    fn resize(&self, length: u64) -> io::Result<()>;
    /// Makes the length and every write durable.
    fn sync(&self) -> io::Result<()>;
}
