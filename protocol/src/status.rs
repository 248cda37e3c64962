//! What a node reports about itself.

use crate::fault::Fault;
use crate::link::RouteId;
use crate::position::{History, Position};
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum ActorId {
    Capture(String),
    Pump(RouteId),
    Collector(RouteId),
    Applier(RouteId),
}

impl ActorId {
    pub fn role(&self) -> &'static str {
        match self {
            ActorId::Capture(_) => "capture",
            ActorId::Pump(_) => "pump",
            ActorId::Collector(_) => "collector",
            ActorId::Applier(_) => "applier",
        }
    }

    pub fn touches(&self, database: &str) -> bool {
        match self {
            ActorId::Capture(captured) => captured == database,
            ActorId::Pump(route) | ActorId::Collector(route) | ActorId::Applier(route) => route.touches(database),
        }
    }

    pub fn route(&self) -> Option<&RouteId> {
        match self {
            ActorId::Capture(_) => None,
            ActorId::Pump(route) | ActorId::Collector(route) | ActorId::Applier(route) => Some(route),
        }
    }
}

impl fmt::Display for ActorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ActorId::Capture(database) => write!(f, "capture of {database}"),
            ActorId::Pump(route) | ActorId::Collector(route) | ActorId::Applier(route) => {
                write!(f, "{} of {route}", self.role())
            }
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Starting,
    /// For another actor or another node.
    Waiting,
    Loading,
    Running,
    /// After an outage.
    Retrying,
    /// By a fault, or by an operator if there is none.
    Stopped,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ActorStatus {
    pub state: State,
    pub history: Option<History>,
    /// How far it has captured, had acknowledged, stored or applied.
    pub position: Option<Position>,
    /// When the source committed the last change at or before `position`.
    pub commit_unix_micros: Option<i64>,
    /// Handled since the node started.
    pub changes: u64,
    /// The changes that an applier has set aside.
    pub parked: u64,
    /// The size of the trail that it writes.
    pub trail_bytes: u64,
    pub fault: Option<Fault>,
    /// The tables of the latest load.
    pub load: Vec<TableLoad>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableLoad {
    pub table: String,
    pub rows: u64,
    pub estimated_rows: u64,
    pub done: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub version: String,
    pub actors: Vec<(ActorId, ActorStatus)>,
    /// The databases that it has been told are gone.
    pub retired: Vec<String>,
    /// Sent and received on its present links to other nodes.
    pub link_bytes: u64,
}
