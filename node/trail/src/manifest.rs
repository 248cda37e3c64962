//! The small file in each segment's folder that says what the segment spans.
//!
//! It lets a long trail open without opening its segments. It is also how damage is noticed: sled
//! treats a bad record as the end of its log, and would otherwise just appear to hold less.

use crate::{TrailError, disk};
use serde::{Deserialize, Serialize};
use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::SystemTime;
use trailgate_protocol::batch::Header;
use trailgate_protocol::custody::{CustodyError, Standing};
use trailgate_protocol::encoding;
use trailgate_protocol::position::Position;

const FORMAT_VERSION: u16 = 1;
pub(crate) const FILE_NAME: &str = "manifest";

/// The end of a trail at some moment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tip {
    /// The index of the next batch.
    pub next: u64,
    /// The index just after the last batch that finished a transaction.
    pub boundary: u64,
    pub standing: Standing,
}

impl Tip {
    pub fn position(&self) -> &Position {
        self.standing.reached.position()
    }

    pub fn accept(&mut self, header: &Header) -> Result<(), CustodyError> {
        self.standing.accept(header)?;
        self.next += 1;
        if header.end.is_some() {
            self.boundary = self.next;
        }
        Ok(())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub start: Tip,
    pub end: Tip,
    pub sealed_at: Option<SystemTime>,
    pub disk_bytes: u64,
}

impl Manifest {
    pub fn empty(start: Tip) -> Self {
        Self { end: start.clone(), start, sealed_at: None, disk_bytes: 0 }
    }

    /// `None` for a folder that was being made or being removed.
    pub fn read(folder: &Path) -> Result<Option<Self>, TrailError> {
        let path = folder.join(FILE_NAME);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other.map_err(TrailError::io(&path))?,
        };
        encoding::unseal(FORMAT_VERSION, &bytes).and_then(encoding::decode).map(Some).map_err(TrailError::format(&path))
    }

    pub fn write(&self, folder: &Path) -> Result<(), TrailError> {
        let (path, draft) = (folder.join(FILE_NAME), folder.join("manifest.new"));
        let bytes = encoding::seal(FORMAT_VERSION, &[&encoding::encode(self).map_err(TrailError::format(&path))?]);
        fs::write(&draft, bytes).map_err(TrailError::io(&draft))?;
        disk::sync(&draft)?;
        fs::rename(&draft, &path).map_err(TrailError::io(&path))?;
        disk::sync(folder)
    }
}

/// Whether the segment in `folder` is sealed, and so relied upon.
pub fn is_sealed(folder: &Path) -> bool {
    Manifest::read(folder).is_ok_and(|manifest| manifest.is_some_and(|manifest| manifest.sealed_at.is_some()))
}
