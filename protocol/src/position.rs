//! Places in a source's log.

use serde::{Deserialize, Serialize};
use std::fmt;

/// A point in one source's log, such as `lsn:00000000/016B3748`.
///
/// Only the engine that wrote it can interpret it. It must write it so that the order of the text is
/// the order of the log, which is all that the rest of Trailgate relies on.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position(String);

impl Position {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Overwrites in place: this runs once per transaction.
    pub fn set(&mut self, text: &str) {
        text.clone_into(&mut self.0);
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Names one unbroken run of capture on one source. Positions compare only within a history.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct History(pub String);

/// Where a change lies and when it was committed. A log that was restored and then written again
/// reuses positions, but not with the same times.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub at: Position,
    pub unix_micros: i64,
}

/// A boundary between transactions, with the evidence needed to resume from it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    pub position: Position,
    /// The last change before the boundary, where known.
    pub last: Option<Stamp>,
}

impl From<Position> for Bookmark {
    fn from(position: Position) -> Self {
        Self { position, last: None }
    }
}

/// How far a reader has come, in which history.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub history: History,
    pub bookmark: Bookmark,
}

impl Checkpoint {
    pub fn position(&self) -> &Position {
        &self.bookmark.position
    }
}
