//! The cluster file: parsed, checked, and planned into routes.

mod cluster;
mod error;
mod expand;
mod parse;
mod plan;
mod section;
mod selection;

pub use cluster::{Cluster, Database, LoadMode, Node, Route, TrailLimits, TruncatePolicy};
pub use error::ConfigError;
pub use selection::{Pattern, Selection};

/// What `trailgate init` writes.
pub const STARTER: &str = include_str!("../topologies/one-way.toml");

#[cfg(test)]
mod tests;
