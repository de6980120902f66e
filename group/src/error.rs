//! Why a member cannot go on, in words for an operator.

/// A member that meets one of these stops.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Failure {
    /// Its own copy of the log cannot be trusted.
    #[error(
        "this member's log cannot be used, because {0}. If the other members are healthy, move its folder `log` away and \
         start it again: the leader then sends it a new copy"
    )]
    Damaged(String),
    /// Its disk has failed.
    #[error(
        "the member stopped, because it can store nothing more. Check the disk, and start it again: {0}"
    )]
    Disk(String),
    /// Anything else, such as a configuration that does not fit the folder.
    #[error("{0}")]
    Other(String),
}

impl From<keelmq_storage::Error> for Failure {
    fn from(error: keelmq_storage::Error) -> Self {
        match error {
            error if error.is_damage() => Self::Damaged(error.cause()),
            error @ (keelmq_storage::Error::Io { .. } | keelmq_storage::Error::Closed) => {
                Self::Disk(error.to_string())
            }
            error => Self::Other(error.to_string()),
        }
    }
}
