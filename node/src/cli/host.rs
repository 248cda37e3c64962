//! The cluster as this host sees it: its file, and what that leads to here.

use super::{Outcome, Routes};
use crate::identity::{self, Credentials, Holder};
use crate::link::Client;
use crate::node::Settings;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use trailgate_config::{Cluster, Route};
use trailgate_databases::Database;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::link::RouteId;
use trailgate_protocol::status::ActorId;

pub(super) struct Host {
    pub cluster: Arc<Cluster>,
}

/// The command that gets `actor` going again after `fault`.
pub(super) fn advise(cluster: &Cluster, actor: &ActorId, fault: &Fault) -> Option<String> {
    let table = fault.details().table.as_deref().map(|table| {
        match table.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c)) {
            true => format!(" --table {table}"),
            false => format!(" --table '{}'", table.replace('\'', "'\\''")),
        }
    });
    let (verb, table) = match fault.details().recovery {
        Recovery::Retry => return None,
        Recovery::Start => ("start", None),
        Recovery::Resync => ("resync", table.filter(|_| matches!(actor, ActorId::Applier(_)))),
    };
    let chosen = |route: &Route| {
        let RouteId { flow, from, to } = &route.id;
        let has_sources = cluster.routes.iter().any(|other| other.id.flow == *flow && other.id.from != *from);
        // Sources whose rows cannot be told apart are copied again together.
        let from = match verb == "resync" && route.source_column.is_none() {
            true if route.peering.is_some() => return format!("{flow} --from PEER_WHOSE_ROWS_STAND"),
            false if has_sources => format!(" --from {from}"),
            _ => String::new(),
        };
        format!("{flow}{from}{}", actor.route().map(|_| format!(" --to {to}")).unwrap_or_default())
    };
    let mut routes: Vec<String> = match actor {
        ActorId::Capture(database) => cluster.routes_from(database).map(chosen).collect(),
        ActorId::Pump(id) | ActorId::Collector(id) | ActorId::Applier(id) => {
            cluster.route(id).map(chosen).into_iter().collect()
        }
    };
    routes.dedup();
    let commands =
        routes.iter().map(|route| format!("trailgate {verb} {route}{}", table.as_deref().unwrap_or_default()));
    Some(commands.collect::<Vec<_>>().join(" && "))
}

impl Host {
    pub fn read(path: &Path) -> Outcome<Self> {
        Ok(Self { cluster: Arc::new(Cluster::read(path)?) })
    }

    pub fn routes(&self, chosen: &Routes) -> Outcome<Vec<&Route>> {
        Ok(self.cluster.choose(chosen.flow.as_deref(), chosen.from.as_deref(), chosen.to.as_deref())?)
    }

    /// The named node, or else all of them.
    pub fn nodes(&self, chosen: Option<&str>) -> Outcome<Vec<String>> {
        match chosen {
            Some(name) => Ok(self.cluster.node(name).map(|_| vec![name.into()])?),
            None => Ok(self.cluster.nodes.keys().cloned().collect()),
        }
    }

    pub fn database(&self, name: &str) -> Outcome<Arc<dyn Database>> {
        trailgate_databases::open(&self.cluster.url(name)?, &self.cluster.folder).map_err(|fault| {
            let details = fault.details();
            self.cluster.url_error(name, &details.what, details.remedy.as_deref().unwrap_or_default()).into()
        })
    }

    /// Those of `node` that a flow uses.
    pub fn databases_of(&self, node: &str) -> Outcome<BTreeMap<String, Arc<dyn Database>>> {
        let is_used = |name: &String| self.cluster.routes.iter().any(|route| route.id.touches(name));
        let names = self.cluster.databases.iter().filter(|(name, database)| database.node == node && is_used(name));
        let mut databases: BTreeMap<String, Arc<dyn Database>> = BTreeMap::new();
        for (name, _) in names {
            let database = self.database(name)?;
            if let Some((twin, _)) = databases.iter().find(|(_, other)| other.label() == database.label()) {
                let message = format!("`{name}` and `{twin}` are the same database");
                return Err(self.cluster.url_error(name, &message, "give each its own URL").into());
            }
            databases.insert(name.clone(), database);
        }
        Ok(databases)
    }

    fn addresses<'a>(&self, nodes: impl IntoIterator<Item = &'a str>) -> Outcome<BTreeMap<String, String>> {
        let found =
            nodes.into_iter().map(|node| Ok(self.cluster.address(node)?.map(|address| (node.to_owned(), address))));
        found.filter_map(Result::transpose).collect()
    }

    pub fn settings(&self, node: &str) -> Outcome<Settings> {
        Ok(Settings {
            cluster: self.cluster.clone(),
            cluster_id: identity::cluster_id(&self.cluster)?,
            name: node.into(),
            data_dir: self.cluster.data_dir(node)?,
            listen: self.cluster.listen(node)?.or(self.cluster.address(node)?),
            addresses: self.addresses(self.cluster.peers_of(node))?,
            databases: self.databases_of(node)?,
            advise,
        })
    }

    pub fn client(&self) -> Outcome<Client> {
        let addresses = self.addresses(self.cluster.nodes.keys().map(String::as_str))?;
        Ok(Client::new(self.cluster.clone(), addresses, Credentials::read(&self.cluster, &Holder::Operator)?)?)
    }
}
