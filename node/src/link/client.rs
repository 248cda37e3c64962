//! The operator's side: sends commands to any node, through another if it has no address.

use super::{Endpoint, Stream};
use crate::identity::{Credentials, Holder};
use futures_util::future::select_ok;
use futures_util::stream::{FuturesUnordered, StreamExt};
use quinn::Connection;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use trailgate_config::Cluster;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::{Command, Outcome, Request, RouteId};
use trailgate_protocol::status::NodeStatus;

pub struct Client {
    pub cluster: Arc<Cluster>,
    addresses: BTreeMap<String, String>,
    endpoint: Endpoint,
    credentials: Credentials,
    connections: RefCell<BTreeMap<String, Connection>>,
    /// The databases that some node has said are gone.
    retired: RefCell<BTreeSet<String>>,
}

impl Client {
    /// `addresses` has each node that can be dialled.
    pub fn new(
        cluster: Arc<Cluster>,
        addresses: BTreeMap<String, String>,
        credentials: Credentials,
    ) -> Result<Self, Fault> {
        Ok(Self {
            endpoint: Endpoint::open(None, &credentials)?,
            cluster,
            addresses,
            credentials,
            connections: RefCell::default(),
            retired: RefCell::default(),
        })
    }

    async fn connect(&self, node: &str, address: &str) -> Result<Connection, Fault> {
        let known = self.connections.borrow().get(node).filter(|known| known.close_reason().is_none()).cloned();
        let connection = match known {
            Some(known) => known,
            None => self.endpoint.dial(node, address).await?.connection,
        };
        self.connections.borrow_mut().insert(node.into(), connection.clone());
        Ok(connection)
    }

    /// The fault is transient if the node could not be reached.
    pub async fn ask(&self, node: &str, command: Command) -> Result<Outcome, Fault> {
        if let Some(address) = self.addresses.get(node) {
            return Stream::request(&self.connect(node, address).await?, &Request::Command(command))
                .await?
                .receiver
                .reply()
                .await;
        }
        let relays = self.cluster.peers_of(node).into_iter().filter_map(|peer| self.addresses.get_key_value(peer));
        let challenges: Vec<_> =
            relays.map(|(relay, address)| Box::pin(self.challenge(node, relay, address))).collect();
        if challenges.is_empty() {
            return Err(Fault::transient(format!("node {node} has no address, and no route to a node that has one")));
        }
        let ((mut stream, challenge), _) = select_ok(challenges).await?;
        stream.sender.send(&self.credentials.sign(&Holder::node(node), &challenge, command)?).await?;
        stream.receiver.reply().await
    }

    async fn challenge(&self, node: &str, relay: &str, address: &str) -> Result<(Stream, Vec<u8>), Fault> {
        let mut stream =
            Stream::request(&self.connect(relay, address).await?, &Request::Relay { node: node.into() }).await?;
        let challenge = stream.receiver.reply().await?;
        Ok((stream, challenge))
    }

    /// Takes these databases to be gone, as if a node had said so.
    pub fn leave_out(&self, databases: impl IntoIterator<Item = String>) {
        self.retired.borrow_mut().extend(databases);
    }

    pub fn retired(&self) -> BTreeSet<String> {
        self.retired.borrow().clone()
    }

    pub fn is_live(&self, route: &RouteId) -> bool {
        !self.retired.borrow().iter().any(|database| route.touches(database))
    }

    /// Whether `node` serves a database that a flow uses and that is not retired.
    fn is_needed(&self, node: &str) -> bool {
        let ends = self.cluster.routes.iter().flat_map(|r| [(&r.source_node, &r.id.from), (&r.target_node, &r.id.to)]);
        ends.into_iter().any(|(host, database)| host == node && !self.retired.borrow().contains(database))
    }

    /// The status of every node that is needed.
    pub async fn statuses(&self) -> BTreeMap<String, Result<NodeStatus, Fault>> {
        let nodes = self.cluster.nodes.keys().filter(|node| self.is_needed(node));
        let asked = nodes.map(|node| async move {
            let status = self.ask(node, Command::Status).await.and_then(|outcome| match outcome {
                Outcome::Status(status) => Ok(status),
                _ => Err(super::lost("the node answered another question")),
            });
            (node.clone(), status)
        });
        let (mut asked, mut statuses) = (asked.collect::<FuturesUnordered<_>>(), BTreeMap::new());
        // A retired database's node would be waited for in vain.
        while self.cluster.nodes.keys().any(|node| !statuses.contains_key(node) && self.is_needed(node)) {
            let Some((node, status)) = asked.next().await else { break };
            self.leave_out(status.iter().flat_map(|status| status.retired.clone()));
            statuses.insert(node, status);
        }
        statuses.retain(|node, _| self.is_needed(node));
        statuses
    }

    pub async fn close(&self) {
        self.endpoint.close("done", Duration::from_millis(1)).await;
    }
}
