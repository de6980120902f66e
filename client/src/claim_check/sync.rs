//! Makes an object of a folder store durable, which `object_store` does not do.

use std::fs::File;
use std::io;
use std::path::Path;

/// Syncs the file, and then each directory above it on the same file system.
///
/// Any of those may be new, whether this put, another put or the application made it. The nearest
/// `own_directories` belong to the store. Directories above them are skipped if they may not be read.
#[cfg(unix)]
pub fn sync_with_directories(file: &File, path: &Path, own_directories: usize) -> io::Result<()> {
    use std::io::ErrorKind;
    use std::os::unix::fs::MetadataExt;

    file.sync_all()?;
    let device = file.metadata()?.dev();
    for (level, directory) in path.ancestors().skip(1).enumerate() {
        let directory = match File::open(directory) {
            Err(error)
                if error.kind() == ErrorKind::PermissionDenied && level >= own_directories =>
            {
                continue;
            }
            opened => opened?,
        };
        if level >= own_directories && directory.metadata()?.dev() != device {
            break;
        }
        match directory.sync_all() {
            // Some network file systems have no sync for directories.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::InvalidInput | ErrorKind::Unsupported
                ) => {}
            synced => synced?,
        }
    }
    Ok(())
}

/// Windows has no sync for a directory, and syncs only a file that is open for writing.
#[cfg(not(unix))]
pub fn sync_with_directories(_: &File, path: &Path, _: usize) -> io::Result<()> {
    File::options().write(true).open(path)?.sync_all()
}
