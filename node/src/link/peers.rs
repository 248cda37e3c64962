//! This node's connections to the nodes that it shares a route with.
//!
//! Whichever end can dial does, so either may be behind a firewall. One connection carries both
//! directions; if both ends dial at once there are two, and either will do.

use super::endpoint::Greeted;
use super::{Stream, lost};
use crate::identity::Holder;
use quinn::{Connection, VarInt};
use std::collections::HashMap;
use tokio::sync::watch;
use trailgate_config::Route;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::{Request, RouteRequest};

#[derive(Default)]
struct Peer {
    /// The newest is last.
    connections: Vec<Connection>,
    incarnation: u64,
    /// Why the last attempt to dial it failed.
    fault: Option<Fault>,
}

impl Peer {
    fn live(&self) -> Option<&Connection> {
        self.connections.iter().rev().find(|connection| connection.close_reason().is_none())
    }
}

pub struct Peers(HashMap<String, watch::Sender<Peer>>);

impl Peers {
    pub fn new<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        Self(names.into_iter().map(|name| (name.to_lowercase(), watch::Sender::default())).collect())
    }

    fn get(&self, node: &str) -> Result<&watch::Sender<Peer>, Fault> {
        self.0
            .get(&node.to_lowercase())
            .ok_or_else(|| Fault::transient(format!("this node shares no route with node {node}")))
    }

    pub(super) fn add(&self, greeted: &Greeted) -> Result<(), Fault> {
        let Holder::Node(name) = &greeted.holder else { return Ok(()) };
        self.get(name)?.send_modify(|peer| {
            if peer.incarnation != greeted.incarnation {
                peer.connections.drain(..).for_each(|old| old.close(VarInt::from_u32(0), b"the node has restarted"));
            }
            peer.connections.retain(|connection| connection.close_reason().is_none());
            peer.connections.push(greeted.connection.clone());
            (peer.incarnation, peer.fault) = (greeted.incarnation, None);
        });
        Ok(())
    }

    /// Returns whether this is news.
    pub(super) fn note_failure(&self, node: &str, fault: &Fault) -> bool {
        self.get(node)
            .is_ok_and(|peer| peer.send_if_modified(|peer| peer.fault.replace(fault.clone()).as_ref() != Some(fault)))
    }

    pub fn connection(&self, node: &str) -> Result<Connection, Fault> {
        let peer = self.get(node)?.borrow();
        let not_yet =
            || Fault::transient(format!("there is no link to node {node}")).remedy("check that it is running");
        peer.live().cloned().ok_or_else(|| peer.fault.clone().unwrap_or_else(not_yet))
    }

    /// Sent and received on the present connections.
    pub fn bytes(&self) -> u64 {
        let both_ways = |connection: &Connection| {
            let stats = connection.stats();
            stats.udp_tx.bytes + stats.udp_rx.bytes
        };
        self.0.values().map(|peer| peer.borrow().connections.iter().map(both_ways).sum::<u64>()).sum()
    }

    /// Waits for a link, telling `waiting` each reason why there is none.
    pub async fn wait_for(&self, node: &str, waiting: impl Fn(Fault)) -> Result<Connection, Fault> {
        let mut changes = self.get(node)?.subscribe();
        loop {
            match self.connection(node) {
                Ok(connection) => return Ok(connection),
                Err(fault) => waiting(fault),
            }
            changes.changed().await.map_err(lost)?;
        }
    }

    /// Opens a stream to the source's node of `route`.
    pub async fn ask_source(&self, route: &Route, request: RouteRequest) -> Result<Stream, Fault> {
        let request = Request::Route { route: route.id.clone(), terms: route.terms(), request };
        Stream::request(&self.connection(&route.source_node)?, &request).await
    }
}
