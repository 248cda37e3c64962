//! One node: its data folder, its link and its manager, put together.

use crate::identity::Credentials;
use crate::link::{self, Endpoint, Server};
use crate::manager::{Commands, Manager, Site};
use actix::Actor;
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use trailgate_config::Cluster;
use trailgate_databases::Database;
use trailgate_protocol::fault::Fault;

const STOP_PATIENCE: Duration = Duration::from_secs(10);

/// What a node needs of the cluster file, with its variables expanded.
pub struct Settings {
    pub cluster: Arc<Cluster>,
    pub cluster_id: String,
    pub name: String,
    pub data_dir: std::path::PathBuf,
    pub listen: Option<String>,
    /// Of the peers that have one.
    pub addresses: BTreeMap<String, String>,
    pub databases: BTreeMap<String, Arc<dyn Database>>,
    /// Writes the command that gets a stopped actor going again.
    pub advise: crate::manager::Advise,
}

pub struct Node {
    pub commands: Commands,
    /// Where this process reaches it, if it listens.
    pub local_address: Option<SocketAddr>,
    endpoint: Endpoint,
}

impl Node {
    pub async fn start(mut settings: Settings, credentials: Credentials) -> Result<Self, Fault> {
        let listen = match &settings.listen {
            Some(listen) => link::resolve(listen).await?.first().copied(),
            None => None,
        };
        let mut addresses = std::mem::take(&mut settings.addresses);
        let site = Arc::new(Site::open(settings)?);
        let endpoint = Endpoint::open(listen, &credentials)?;
        let local_address =
            listen.and(endpoint.quic.local_addr().ok()).map(|bound| match bound.ip().is_unspecified() {
                true => (Ipv4Addr::LOCALHOST, bound.port()).into(),
                false => bound,
            });
        // A route within one node goes over the link too, by the shortest way.
        if let (Some(own), Some(local)) = (addresses.get_mut(&site.name), local_address) {
            *own = local.to_string();
        }
        site.span.in_scope(|| match local_address {
            Some(address) => {
                tracing::info!("started, and listening on {}", endpoint.quic.local_addr().unwrap_or(address))
            }
            None => tracing::info!("started, and dialling out"),
        });
        let commands = Commands::new(site.clone(), Manager::new(site.clone())?.start());
        Server {
            site,
            endpoint: endpoint.clone(),
            credentials,
            commands: commands.clone(),
            started: tokio::time::Instant::now(),
        }
        .start(addresses.into_iter().collect());
        Ok(Self { commands, local_address, endpoint })
    }

    /// Nothing is lost without this. It spares the next start some work, and the peers a timeout.
    pub async fn stop(self) {
        if tokio::time::timeout(STOP_PATIENCE, self.commands.halt_all()).await.is_err() {
            tracing::warn!("some actors did not stop in time");
        }
        self.endpoint.close("the node is stopping", Duration::from_millis(100)).await;
    }
}
