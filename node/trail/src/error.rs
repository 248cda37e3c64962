use std::{io, path::Path, path::PathBuf};
use trailgate_protocol::custody::CustodyError;
use trailgate_protocol::encoding::FormatError;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::position::Position;

#[derive(Debug, thiserror::Error)]
pub enum TrailError {
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("{}: {why}", path.display())]
    Damaged { path: PathBuf, why: String },
    #[error("{} is in format {version}", path.display())]
    Newer { path: PathBuf, version: u16 },
    #[error("the trail no longer holds the changes after {0}")]
    Gone(Position),
    #[error("the trail has no starting point yet")]
    NotStarted,
    #[error("the trail was cut back or started again")]
    Rewound,
    #[error(transparent)]
    Custody(#[from] CustodyError),
}

impl TrailError {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { path: path.into(), source }
    }

    pub(crate) fn sled(path: &Path) -> impl FnOnce(sled::Error) -> Self {
        move |error| match error {
            sled::Error::Io(source) => Self::Io { path: path.into(), source },
            other => Self::Damaged { path: path.into(), why: other.to_string() },
        }
    }

    pub(crate) fn format(path: &Path) -> impl FnOnce(FormatError) -> Self {
        move |error| match error {
            FormatError::Version(version) => Self::Newer { path: path.into(), version },
            other => Self::Damaged { path: path.into(), why: other.to_string() },
        }
    }
}

impl From<TrailError> for Fault {
    fn from(error: TrailError) -> Self {
        match error {
            TrailError::Io { .. } => Fault::transient("the trail cannot be written or read")
                .cause(error)
                .remedy("check the free space and the permissions of the node's data folder"),
            TrailError::Damaged { .. } => Fault::new(Recovery::Resync, "the trail is damaged").cause(error),
            TrailError::Newer { .. } => Fault::definite("the trail was written by a newer Trailgate")
                .cause(error)
                .remedy("upgrade Trailgate on this host"),
            TrailError::Gone(_) => Fault::broken_history(error),
            TrailError::NotStarted | TrailError::Rewound => Fault::transient(error.to_string()),
            TrailError::Custody(error) => error.into(),
        }
    }
}
