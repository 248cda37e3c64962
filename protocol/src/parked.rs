//! The changes that a route has set aside or passed over, as an operator sees them.

use crate::position::Position;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Held {
    /// The target refused it.
    Failed,
    /// It waits behind an earlier change to its row.
    Queued,
    /// Its row could not be made, so trying again is of no use.
    Unmapped,
    /// The record of a transaction that was passed over.
    Skipped,
}

impl Held {
    pub const ALL: [Held; 4] = [Held::Failed, Held::Queued, Held::Unmapped, Held::Skipped];

    pub fn name(self) -> &'static str {
        match self {
            Held::Failed => "failed",
            Held::Queued => "queued",
            Held::Unmapped => "unmapped",
            Held::Skipped => "skipped",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parked {
    /// Rises in the order of the source's log.
    pub id: i64,
    pub state: Held,
    pub table: String,
    pub key: String,
    pub operation: String,
    pub position: String,
    pub committed_at: String,
    /// A JSON object.
    pub row: String,
    pub error: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lot {
    /// Of those that wait, which the records of skips do not.
    pub total: u64,
    pub oldest: Vec<Parked>,
}

/// The next transaction that a route is to apply.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upcoming {
    /// Of its first change.
    pub position: Position,
    pub committed_at: String,
    /// Such as `3 inserts in public.orders`.
    pub counts: Vec<String>,
    pub first_changes: Vec<String>,
}

/// A route stops before the first transaction that has a change at or past this.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Until {
    UnixMicros(i64),
    Position(Position),
}

impl Until {
    pub fn is_reached(&self, position: &str, unix_micros: i64) -> bool {
        match self {
            Until::UnixMicros(end) => unix_micros >= *end,
            Until::Position(end) => position >= end.as_str(),
        }
    }
}
