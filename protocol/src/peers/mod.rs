//! Active-active: why peers end with the same rows, in whatever order their changes reach each other.
//!
//! Every write gets a [`Version`] above the one that it replaces, from a trigger in the writer's own
//! transaction. Versions are totally ordered, and a peer keeps the highest that it has met for each key,
//! with the whole row. A maximum does not depend on order, and neither does the sum that a delta column
//! holds, since each route delivers a change exactly once. A deleted row keeps its version as a
//! tombstone, until a [`Purge`] has shown that nothing lower can still arrive.

mod keys;
mod purge;
mod resolve;
mod version;

pub use keys::{Spellings, check_keys};
pub use purge::{Positions, Purge, covers};
pub use resolve::{Conflict, ConflictKind, Effect, Held, Resolution, Write};
pub use version::{GENERATED, Rank, UNVERSIONED, Version, Versioned};

use serde::{Deserialize, Serialize};
use std::fmt;

/// Each peer draws generated ids from its own residue class, of which there are this many.
pub const MAX_PEERS: usize = 16;

/// Which of two concurrent writes wins. The rules differ only in the rank that they give a version.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rule {
    /// No rank.
    #[default]
    Latest,
    /// Each write on this peer raises the rank by one.
    Prefer(String),
    /// The rank is the highest value that has been written to this column.
    Max(String),
    /// The same, for the value's negative.
    Min(String),
}

/// How one table's conflicts are settled.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub rule: Rule,
    /// Columns whose concurrent changes add up.
    pub delta: Vec<String>,
}

impl Policy {
    /// A rank or a total must outlive its row. Only a time can be replaced by a floor.
    pub fn purges_tombstones(&self) -> bool {
        self.rule == Rule::Latest && self.delta.is_empty()
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.rule {
            Rule::Latest => f.write_str("latest"),
            Rule::Prefer(peer) => write!(f, "prefer:{peer}"),
            Rule::Max(column) => write!(f, "max:{column}"),
            Rule::Min(column) => write!(f, "min:{column}"),
        }?;
        if self.delta.is_empty() { Ok(()) } else { write!(f, " with delta {}", self.delta.join(", ")) }
    }
}

/// A conflict as a peer keeps it on record. The rows are JSON objects, and `None` is a deleted row.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConflictRecord {
    pub detected_at: String,
    pub table: String,
    pub key: String,
    pub kind: String,
    /// The peer whose write stood.
    pub winner: String,
    pub local_version: String,
    pub local_row: Option<String>,
    pub incoming_version: String,
    pub incoming_row: Option<String>,
}

/// What one peer has on record.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conflicts {
    /// By kind, including those that have left the record.
    pub totals: Vec<(String, u64)>,
    /// Newest first.
    pub latest: Vec<ConflictRecord>,
}
