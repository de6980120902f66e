//! What can go wrong with the log, in words for an operator.

use std::io;

use crate::format::VERSION;

/// A failure of the log. `file` and `folder` are full paths.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum Error {
    #[error("cannot {action} {file}: {cause}")]
    Io {
        action: &'static str,
        file: String,
        cause: io::Error,
    },
    #[error(
        "another broker is running on {folder}. Stop it first, or name another folder with --data"
    )]
    Locked { folder: String },
    #[error(
        "{file} is damaged at byte {offset}, inside confirmed data: {what}. Nothing was changed. \
         Restore a backup, or run `keelmq check --data DIR` to see what a repair would lose"
    )]
    Damaged {
        file: String,
        offset: u32,
        what: &'static str,
    },
    #[error(
        "{file} is missing, and the log needs it. Nothing was changed. \
         Put it back, restore a backup, or run `keelmq check --data DIR` to see what a repair would lose"
    )]
    Missing { file: String },
    #[error(
        "{file} has format {found}, and this keelmq reads format {VERSION}. Run a newer keelmq"
    )]
    Version { file: String, found: u32 },
    #[error(
        "the record at byte {offset} of {file} is intact but makes no sense: {why}. Nothing was changed"
    )]
    Unreadable {
        file: String,
        offset: u32,
        why: String,
    },
    #[error(
        "{folder} belongs to a member of a group. Start it with the group's `members` and `group-key`. \
         If the other members are permanently lost, run `keelmq group force --data DIR --accept-loss`"
    )]
    BelongsToGroup { folder: String },
    #[error(
        "{file} lacks frames that the broker has confirmed. In a group, run this on the leader's host. \
         Otherwise the file is damaged"
    )]
    Behind { file: String },
    #[error("the file of segment {segment} was reused before this record was read")]
    Recycled { segment: u32 },
    #[error("an earlier write to the log failed, and is never tried again")]
    Closed,
}

impl Error {
    /// Whether a file was not there.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }

    /// Whether the log's own bytes are wrong, missing or unreadable.
    pub fn is_damage(&self) -> bool {
        matches!(
            self,
            Self::Damaged { .. } | Self::Missing { .. } | Self::Io { action: "read", .. }
        )
    }

    /// What is wrong, without the remedies for a single broker. A group member has others.
    pub fn cause(&self) -> String {
        match self {
            Self::Damaged { file, offset, what } => {
                format!("{file} is damaged at byte {offset}: {what}")
            }
            Self::Missing { file } => format!("{file} is missing"),
            other => other.to_string(),
        }
    }

    /// Whether the file system had no room.
    pub fn is_disk_full(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if is_disk_full(cause))
    }
}

pub(crate) fn is_disk_full(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
    )
}
