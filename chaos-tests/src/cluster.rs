//! The plainest cluster: one flow, from a source on one node to a target on another.

pub use crate::nodes::Ran;

use crate::compare;
use crate::database::Database;
use crate::nodes::Nodes;
use crate::servers::free_port;
use anyhow::{Context, Result};
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;

/// The source's node, which has an address.
pub const EAST: &str = "east";
/// The target's node, which dials out.
pub const WEST: &str = "west";

pub struct Cluster {
    pub source: Database,
    pub target: Database,
    /// Where the source's node listens.
    pub port: u16,
    nodes: Nodes,
}

impl Deref for Cluster {
    type Target = Nodes;

    fn deref(&self) -> &Nodes {
        &self.nodes
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut Nodes {
        &mut self.nodes
    }
}

impl Cluster {
    /// One flow from `source` to `target`, not yet running. `more` is added to the end of the cluster file.
    pub fn new(source: &Database, target: &Database, more: &str) -> Result<Self> {
        Self::with_binary(crate::trailgate_binary("debug")?, source, target, more)
    }

    pub fn with_binary(binary: PathBuf, source: &Database, target: &Database, more: &str) -> Result<Self> {
        let port = free_port();
        let file = format!(
            "[nodes.{EAST}]\naddress = '127.0.0.1:{port}'\n[nodes.{WEST}]\n\
             [databases.source]\nnode = '{EAST}'\nurl = '{}'\n[databases.target]\nnode = '{WEST}'\nurl = '{}'\n\
             [flows.main]\nfrom = 'source'\nto = 'target'\n{more}\n",
            source.url(),
            target.url()
        );
        Ok(Self { source: source.clone(), target: target.clone(), port, nodes: Nodes::new(binary, &file)? })
    }

    pub fn start_both(&mut self) -> Result<()> {
        self.start(EAST).and_then(|()| self.start(WEST))
    }

    /// Started, and caught up.
    pub fn running(source: &Database, target: &Database, more: &str) -> Result<Self> {
        let mut cluster = Self::new(source, target, more)?;
        cluster.start_both()?;
        cluster.wait().map(|()| cluster)
    }

    /// Waits, and then compares every table.
    pub fn converge(&self) -> Result<usize> {
        self.wait()?;
        compare::equal(&self.source, &self.target).with_context(|| self.logs())
    }

    /// Runs `sql`, and returns once capture has stored a change.
    pub fn in_trail(&self, sql: &str) -> Result<()> {
        let before = self.actor("capture")?["changes"].clone();
        self.source.run(sql)?;
        crate::until("the change is captured", || Ok(self.actor("capture")?["changes"] != before))
    }

    /// Has the applier meet all that `statements` do in one group.
    pub fn in_one_group(&self, statements: &[&str]) -> Result<()> {
        self.command(&["stop", "--actor", "applier"])?.expect(0, &[])?;
        let mut session = self.source.session()?;
        statements.iter().try_for_each(|sql| session.run(sql))?;
        let end = self.source.log_end()?;
        crate::until("the changes are collected", || Ok(self.actor("collector")?["position"].as_str() >= Some(&end)))?;
        self.command(&["start"])?.expect(0, &[]).map(drop)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.kill_all();
        // The server may be one that the test has stopped.
        let _ = self.source.drop_slots();
    }
}
