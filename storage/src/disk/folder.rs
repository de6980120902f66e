//! The real disk: a locked directory.

use std::fs::{self, OpenOptions, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::fs::{FallocateFlags, IFlags, OFlags, ioctl_getflags, ioctl_setflags};
use rustix::io::Errno;

use super::extents::has_shared_blocks;
use super::traits::{Disk, File, Space};
use crate::{Error, Urgency};

/// NFS passes a lock on to other hosts only if it is on a regular file that is open for writing.
const LOCK_FILE: &str = "lock";

/// A directory that this process alone may use, until the value is dropped or the process ends.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    directory: fs::File,
    _lock_file: Option<fs::File>,
    /// Whether new files are overwritten in place on a file system that would otherwise copy them.
    is_no_cow: bool,
}

fn io_error(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io {
        action,
        file: path.display().to_string(),
        cause,
    }
}

fn is_no_cow(file: &fs::File) -> bool {
    ioctl_getflags(file).is_ok_and(|flags| flags.contains(IFlags::NOCOW))
}

impl Folder {
    /// Makes the directory and any missing parents, and locks it.
    pub fn lock(path: &Path) -> Result<Self, Error> {
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .map_err(io_error("make", path))?;
        let mut folder = Self::open_and_lock(path, true)?;
        // New files inherit the flag. Only btrfs has it, so a refusal is no error.
        _ = ioctl_getflags(&folder.directory)
            .and_then(|flags| ioctl_setflags(&folder.directory, flags | IFlags::NOCOW));
        folder.is_no_cow = is_no_cow(&folder.directory);
        // A new directory survives a power cut only once its parent is synced. A parent that this
        // user cannot read was not made by this user.
        for parent in fs::canonicalize(path)
            .map_err(io_error("open", path))?
            .ancestors()
            .skip(1)
        {
            match fs::File::open(parent).and_then(|parent| parent.sync_all()) {
                Err(cause)
                    if matches!(
                        cause.kind(),
                        io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidInput
                    ) => {}
                result => result.map_err(io_error("sync a parent of", path))?,
            }
        }
        Ok(folder)
    }

    /// Locks a directory that exists, and changes nothing in it.
    pub fn lock_for_reading(path: &Path) -> Result<Self, Error> {
        Self::open_and_lock(path, false)
    }

    /// Opens the directory of a running broker, for [`crate::back_up`] to read.
    pub fn share(path: &Path) -> Result<Self, Error> {
        let directory = fs::File::open(path).map_err(io_error("open", path))?;
        Ok(Self {
            path: path.to_owned(),
            directory,
            _lock_file: None,
            is_no_cow: false,
        })
    }

    fn open_and_lock(path: &Path, makes_lock_file: bool) -> Result<Self, Error> {
        let lock = |file: &fs::File| match file.try_lock() {
            Ok(()) => Ok(()),
            Err(TryLockError::WouldBlock) => Err(Error::Locked {
                folder: path.display().to_string(),
            }),
            Err(TryLockError::Error(cause)) => Err(io_error("lock", path)(cause)),
        };
        let mut folder = Self::share(path)?;
        // The first release locks only the directory, and must be kept out too.
        lock(&folder.directory)?;
        let lock_path = path.join(LOCK_FILE);
        match OpenOptions::new()
            .write(true)
            .create(makes_lock_file)
            .mode(0o600)
            .open(&lock_path)
        {
            Ok(file) => {
                lock(&file)?;
                folder._lock_file = Some(file);
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && !makes_lock_file => {}
            Err(cause) => return Err(io_error("open", &lock_path)(cause)),
        }
        Ok(folder)
    }

    fn file(&self, cached: fs::File) -> Box<dyn File> {
        Box::new(FolderFile {
            cached,
            direct: OnceLock::new(),
            should_be_no_cow: self.is_no_cow,
        })
    }
}

impl Disk for Folder {
    fn list(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            names.push(entry?.file_name().to_string_lossy().into_owned());
        }
        names.retain(|name| name != LOCK_FILE);
        Ok(names)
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
        let file = self.file(cached);
        file.resize(length)?;
        Ok(file)
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        let cached = OpenOptions::new()
            .read(true)
            .write(true)
            .open(self.path.join(name))?;
        Ok(self.file(cached))
    }

    #[allow(unsafe_code)]
    fn map(&self, name: &str) -> io::Result<Bytes> {
        let file = fs::File::open(self.path.join(name))?;
        // SAFETY: mapped bytes must not change. The folder's lock keeps other brokers out, and the
        // log maps only summaries, during a start. A backup maps only the files of summary-only
        // segments, which are never written again.
        Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(&file)? }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    /// Frees the blocks a mebibyte at a time, because a disk that is processing a large TRIM serves
    /// nothing else. If there is time, it pauses for as long after each step, so that a sync meets only one.
    fn discard(&self, name: &str, urgency: Urgency) -> io::Result<()> {
        const STEP: u64 = 1 << 20;
        const LONGEST_PAUSE: Duration = Duration::from_millis(2);
        let file = OpenOptions::new().write(true).open(self.path.join(name))?;
        self.remove(name)?;
        // A copy made with hard links shares these blocks.
        let left = file
            .metadata()
            .map(|file| if file.nlink() == 0 { file.len() } else { 0 })?;
        for steps in (0..left / STEP).rev() {
            let began = Instant::now();
            file.set_len(steps * STEP)?;
            if urgency == Urgency::Low {
                std::thread::sleep(began.elapsed().min(LONGEST_PAUSE));
            }
        }
        Ok(())
    }

    fn sync_directory(&self) -> io::Result<()> {
        self.directory.sync_all()
    }

    fn space(&self) -> io::Result<Space> {
        let found = rustix::fs::fstatvfs(&self.directory)?;
        Ok(Space {
            free: found.f_bavail * found.f_frsize,
            total: found.f_blocks * found.f_frsize,
        })
    }

    fn path_of(&self, name: &str) -> String {
        self.path.join(name).display().to_string()
    }
}

struct FolderFile {
    cached: fs::File,
    /// The same file with O_DSYNC and O_DIRECT: one system call for each commit, and no copy.
    direct: OnceLock<fs::File>,
    should_be_no_cow: bool,
}

impl FolderFile {
    fn direct(&self) -> io::Result<&fs::File> {
        if let Some(direct) = self.direct.get() {
            return Ok(direct);
        }
        // Opening the descriptor, not the name, finds the file after a rename.
        let path = format!("/proc/self/fd/{}", self.cached.as_raw_fd());
        let open = |flags: OFlags| {
            OpenOptions::new()
                .write(true)
                .custom_flags(flags.bits() as i32)
                .open(&path)
        };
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

    fn owns_its_blocks(&self) -> bool {
        const STAT_BLOCK: u64 = 512;
        let has_holes_or_links = self
            .cached
            .metadata()
            .is_ok_and(|file| file.blocks() * STAT_BLOCK < file.len() || file.nlink() > 1);
        let is_copied_on_write = self.should_be_no_cow && !is_no_cow(&self.cached);
        !has_holes_or_links && !is_copied_on_write && !has_shared_blocks(&self.cached)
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

    fn resize(&self, length: u64) -> io::Result<()> {
        let present = self.length()?;
        if length <= present {
            return self.cached.set_len(length);
        }
        match rustix::fs::fallocate(
            &self.cached,
            FallocateFlags::empty(),
            present,
            length - present,
        ) {
            Err(Errno::OPNOTSUPP) => self
                .cached
                .write_all_at(&vec![0; (length - present) as usize], present),
            result => Ok(result?),
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.cached.sync_all()
    }
}
