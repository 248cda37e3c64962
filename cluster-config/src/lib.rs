//! The cluster file: parsed, checked, and planned into routes.

mod cluster;
mod error;
mod expand;
mod expr;
mod mapping;
mod parse;
mod paths;
mod peers;
mod plan;
mod section;
mod selection;

pub use cluster::{Cluster, Database, LoadMode, Node, Place, Route, TrailLimits, TruncatePolicy};
pub use error::ConfigError;
pub use expr::{Stamp, parse_instant};
pub use mapping::{Collisions, HashKey, Mapping, Mappings, OnExists, OnMissing, Shaper};
pub use peers::Peering;
pub use selection::{Pattern, Selection};

/// What `trailgate init` writes.
pub const STARTER: &str = include_str!("../topologies/one-way.toml");

/// The other examples that `trailgate demo` runs.
pub const BROADCAST: &str = include_str!("../topologies/broadcast.toml");
pub const CONSOLIDATION: &str = include_str!("../topologies/consolidation.toml");
pub const ACTIVE_ACTIVE: &str = include_str!("../topologies/active-active.toml");

#[cfg(test)]
mod tests;
