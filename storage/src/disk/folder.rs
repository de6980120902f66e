//! The real disk: a locked directory.

use std::fs::{self, OpenOptions, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use bytes::Bytes;
use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::Errno;

use super::{Disk, File};
use crate::Error;

/// A directory that this process alone may use, until the value is dropped or the process ends.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    directory: fs::File,
}

impl Folder {
    /// Makes the directory if its parent lacks it, and locks it.
    pub fn lock(path: &Path) -> Result<Self, Error> {
        let failed = |action| move |cause| Error::Io { action, file: path.display().to_string(), cause };
        fs::DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed("make"))?;
        let directory = fs::File::open(path).map_err(failed("open"))?;
        match directory.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                return Err(Error::Locked { folder: path.display().to_string() });
            }
            Err(TryLockError::Error(cause)) => return Err(failed("lock")(cause)),
        }
        // A new directory survives a power cut only once its parent is synced. A parent that this
        // user cannot read was not made by this user.
        for parent in fs::canonicalize(path).map_err(failed("open"))?.ancestors().skip(1) {
            match fs::File::open(parent).and_then(|parent| parent.sync_all()) {
                Err(cause)
                    if matches!(
                        cause.kind(),
                        io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidInput
                    ) => {}
                result => result.map_err(failed("sync a parent of"))?,
            }
        }
        Ok(Self { path: path.to_owned(), directory })
    }

    /// Opens the directory of a running broker, for [`crate::back_up`] to read.
    pub fn share(path: &Path) -> Result<Self, Error> {
        let failed = |cause| Error::Io { action: "open", file: path.display().to_string(), cause };
        Ok(Self { path: path.to_owned(), directory: fs::File::open(path).map_err(failed)? })
    }
}

impl Disk for Folder {
    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn create(&self, name: &str, length: u64) -> io::Result<Box<dyn File>> {
        let mut options = OpenOptions::new();
        let cached = options
            .read(true)
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(self.path.join(name))?;
        if length > 0 {
            match rustix::fs::fallocate(&cached, FallocateFlags::empty(), 0, length) {
                Err(Errno::OPNOTSUPP) => cached.write_all_at(&vec![0; length as usize], 0)?,
                result => result?,
            }
        }
        Ok(Box::new(FolderFile { cached, direct: OnceLock::new() }))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        let cached = OpenOptions::new().read(true).write(true).open(self.path.join(name))?;
        Ok(Box::new(FolderFile { cached, direct: OnceLock::new() }))
    }

    #[allow(unsafe_code)]
    fn map(&self, name: &str) -> io::Result<Bytes> {
        let file = fs::File::open(self.path.join(name))?;
        // SAFETY: mapped bytes must not change. The folder's lock keeps other brokers out, and the
        // log maps only sealed files, on the one thread that could recycle them. A backup maps only
        // the summaries of hollow segments, which are never written again.
        Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(&file)? }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    /// A disk that is told of freed blocks serves nothing else meanwhile, so they go a few at a time.
    fn discard(&self, name: &str) -> io::Result<()> {
        const STEP: u64 = 1 << 20;
        let file = OpenOptions::new().write(true).open(self.path.join(name))?;
        self.remove(name)?;
        // A copy made with hard links shares these blocks.
        let left = file.metadata().map(|file| if file.nlink() == 0 { file.len() } else { 0 })?;
        (0..left / STEP).rev().try_for_each(|steps| file.set_len(steps * STEP))
    }

    fn sync_directory(&self) -> io::Result<()> {
        self.directory.sync_all()
    }

    fn path_of(&self, name: &str) -> String {
        self.path.join(name).display().to_string()
    }
}

struct FolderFile {
    cached: fs::File,
    /// The same file with O_DSYNC and O_DIRECT: one system call for each commit, and no copy.
    direct: OnceLock<fs::File>,
}

impl FolderFile {
    fn direct(&self) -> io::Result<&fs::File> {
        if let Some(direct) = self.direct.get() {
            return Ok(direct);
        }
        // Opening the descriptor, not the name, finds the file after a rename.
        let path = format!("/proc/self/fd/{}", self.cached.as_raw_fd());
        let open =
            |flags: OFlags| OpenOptions::new().write(true).custom_flags(flags.bits() as i32).open(&path);
        let direct = match open(OFlags::DSYNC | OFlags::DIRECT) {
            // The file system has no direct I/O. The write is as durable without it.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => open(OFlags::DSYNC)?,
            result => result?,
        };
        Ok(self.direct.get_or_init(|| direct))
    }
}

impl File for FolderFile {
    fn length(&self) -> io::Result<u64> {
        Ok(self.cached.metadata()?.len())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.cached.read_exact_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.cached.write_all_at(bytes, offset)
    }

    fn write_durably(&self, blocks: &[u8], offset: u64) -> io::Result<()> {
        self.direct()?.write_all_at(blocks, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.cached.sync_all()
    }
}
