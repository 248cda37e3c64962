//! What a node's actors share, and what outlasts their restarts.

use super::DataDir;
use crate::link::Peers;
use crate::node::Settings;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::sync::watch;
use trailgate_config::{Cluster, Route, TrailLimits};
use trailgate_databases::{Cancel, Database, Source, SourceScope, Target, TargetScope};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::RouteId;
use trailgate_protocol::position::Position;
use trailgate_protocol::status::{ActorId, ActorStatus, State};
use trailgate_trail::Trail;

pub type Advise = fn(&Cluster, &ActorId, &Fault) -> Option<String>;

pub struct Site {
    pub cluster: Arc<Cluster>,
    pub cluster_id: String,
    pub name: String,
    pub data_dir: DataDir,
    pub peers: Arc<Peers>,
    pub databases: BTreeMap<String, Arc<dyn Database>>,
    pub sources: BTreeMap<String, Arc<SourceSite>>,
    pub targets: BTreeMap<RouteId, Arc<TargetSite>>,
    pub advise: Advise,
    pub span: tracing::Span,
}

/// A captured database, for its capture and its pumps.
pub struct SourceSite {
    pub database: Arc<dyn Database>,
    pub scope: SourceScope,
    pub routes: Vec<String>,
    pub trail: Arc<Trail>,
    pub limits: TrailLimits,
    /// While capture is running: the furthest that the source's log is known to go.
    pub log_end: watch::Sender<Option<Position>>,
}

/// The receiving end of a route, for its collector and its applier.
pub struct TargetSite {
    pub database: Arc<dyn Database>,
    pub scope: TargetScope,
    pub route: Route,
    pub trail: Arc<Trail>,
    pub limits: TrailLimits,
    /// How many routes end at this node, and so share its memory.
    pub routes_here: usize,
    /// What the target has committed. `None` until the applier has lined the trail up with that.
    pub applied: watch::Sender<Option<Position>>,
    /// The trail is at its limit.
    pub is_full: watch::Sender<bool>,
}

impl SourceSite {
    /// One capture serves every route from a database, so it wants what any of them does.
    pub fn scope(cluster: &Cluster, cluster_id: &str, database: &str) -> SourceScope {
        let selections: Vec<_> = cluster.routes_from(database).map(|route| route.selection.clone()).collect();
        let wants = Arc::new(move |table: &_| selections.iter().any(|selection| selection.includes(table)));
        SourceScope { cluster: cluster_id.into(), database: database.into(), wants }
    }

    pub fn connect(&self, cancel: &Cancel) -> Result<Box<dyn Source>, Fault> {
        self.database.source(&self.scope, cancel)
    }

    /// Until capture runs, the source may not be set up, and the trail may be of another history.
    pub fn check_capturing(&self) -> Result<(), Fault> {
        match *self.log_end.borrow() {
            Some(_) => Ok(()),
            None => Err(Fault::transient(format!("the capture of {} is not running", self.scope.database))),
        }
    }
}

impl TargetSite {
    pub fn connect(&self, cancel: &Cancel) -> Result<Box<dyn Target>, Fault> {
        self.database.target(&self.scope, cancel)
    }
}

impl Site {
    pub fn open(settings: Settings) -> Result<Self, Fault> {
        let Settings { cluster, cluster_id, name, data_dir, databases, advise, .. } = settings;
        let data_dir = DataDir::open(&data_dir, &cluster_id, &name)?;
        let (mut sources, mut targets) = (BTreeMap::new(), BTreeMap::new());
        for (database_name, database) in &databases {
            let limits = cluster.databases.get(database_name).map(|database| database.trail).unwrap_or_default();
            let routes: Vec<String> = cluster.routes_from(database_name).map(|route| route.id.key()).collect();
            if !routes.is_empty() {
                let trail = Trail::open(&data_dir.trail(database_name))?;
                let (database, scope) = (database.clone(), SourceSite::scope(&cluster, &cluster_id, database_name));
                let source = SourceSite { database, scope, routes, trail, limits, log_end: watch::Sender::new(None) };
                sources.insert(database_name.clone(), Arc::new(source));
            }
            for route in cluster.routes.iter().filter(|route| route.id.to == *database_name) {
                let target = TargetSite {
                    database: database.clone(),
                    scope: TargetScope { cluster: cluster_id.clone(), route: route.id.key() },
                    route: route.clone(),
                    trail: Trail::open(&data_dir.trail(&route.id.key()))?,
                    limits,
                    routes_here: cluster.routes.iter().filter(|route| route.target_node == name).count(),
                    applied: watch::Sender::new(None),
                    is_full: watch::Sender::new(false),
                };
                targets.insert(route.id.clone(), Arc::new(target));
            }
        }
        let (peers, span) = (Arc::new(Peers::new(cluster.peers_of(&name))), tracing::info_span!("node", name));
        Ok(Self { cluster, cluster_id, name, data_dir, peers, databases, sources, targets, advise, span })
    }

    /// Adds to an actor's status what only its trail knows.
    pub(super) fn complete(&self, id: &ActorId, mut status: ActorStatus) -> ActorStatus {
        match id {
            ActorId::Capture(database) => {
                status.trail_bytes = self.sources.get(database).map_or(0, |s| s.trail.disk_bytes())
            }
            ActorId::Collector(route) => {
                status.trail_bytes = self.targets.get(route).map_or(0, |t| t.trail.disk_bytes())
            }
            ActorId::Pump(route) if status.state == State::Waiting => {
                if self
                    .sources
                    .get(&route.from)
                    .is_some_and(|source| source.trail.checkpoints().get(&route.key()) == Some(&None))
                {
                    let fault = Fault::broken_history(
                        "the source's trail reached its size limit, and gave up this route as its slowest",
                    );
                    (status.state, status.fault) = (State::Stopped, Some(fault));
                }
            }
            ActorId::Pump(_) | ActorId::Applier(_) => {}
        }
        status
    }
}
