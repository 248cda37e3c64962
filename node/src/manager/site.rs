//! What a node's actors share, and what outlasts their restarts.

use super::{DataDir, Retired};
use crate::link::Peers;
use crate::node::Settings;
use crate::peers::Group;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::sync::watch;
use trailgate_config::{Cluster, Route, TrailLimits};
use trailgate_databases::{Cancel, Captured, Database, Source, SourceScope, Target, TargetScope};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::RouteId;
use trailgate_protocol::parked::Until;
use trailgate_protocol::position::{Checkpoint, Position};
use trailgate_protocol::record::Path;
use trailgate_protocol::status::{ActorId, ActorStatus, State};
use trailgate_trail::Trail;

const SNAPSHOTS_AT_ONCE: usize = 2;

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
    /// By flow and database.
    pub groups: BTreeMap<(String, String), Arc<Group>>,
    pub retired: Retired,
    pub advise: Advise,
    pub span: tracing::Span,
}

/// A captured database, for its capture and its pumps.
pub struct SourceSite {
    pub database: Arc<dyn Database>,
    pub scope: SourceScope,
    routes: Vec<RouteId>,
    retired: Retired,
    /// Another route loads it, so it need not exist yet.
    pub is_loaded: bool,
    /// A load's snapshot takes a replication slot for a moment, and a server has few.
    pub snapshots: tokio::sync::Semaphore,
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
    /// The capture of the same database, if that may see what this route writes.
    pub capture: Option<Arc<SourceSite>>,
    /// Held to create tables that other routes into the database may be about to create too.
    pub creating: Arc<parking_lot::Mutex<()>>,
    /// How many routes end at this node, and so share its memory.
    pub routes_here: usize,
    /// What the target has committed. `None` until the applier has lined the trail up with that.
    pub applied: watch::Sender<Option<Position>>,
    /// Where an operator has told the applier to stop.
    pub until: parking_lot::Mutex<Option<Until>>,
    /// The trail is at its limit.
    pub is_full: watch::Sender<bool>,
}

impl SourceSite {
    /// One capture serves every route from a database, so it wants what any of them does.
    pub fn scope(cluster: &Cluster, cluster_id: &str, database: &str) -> SourceScope {
        let selections: Vec<_> = cluster.routes_from(database).map(|route| route.selection.clone()).collect();
        let wants = Arc::new(move |table: &_| selections.iter().any(|selection| selection.includes(table)));
        let mapped: Vec<_> =
            cluster.routes_from(database).map(|route| (route.selection.clone(), route.mappings.clone())).collect();
        let needs_old_rows = Arc::new(move |table: &_| {
            mapped.iter().any(|(selection, mappings)| mappings.need_old_rows(table) && selection.includes(table))
        });
        let routes: Vec<Route> = cluster.routes_from(database).cloned().collect();
        let forwards = Arc::new(move |path: Path<'_>| routes.iter().any(|route| route.may_pass(path.databases())));
        SourceScope { cluster: cluster_id.into(), database: database.into(), wants, needs_old_rows, forwards }
    }

    /// The routes that the trail is kept for.
    pub fn routes(&self) -> Vec<String> {
        self.routes.iter().filter(|route| !self.retired.has(&route.to)).map(RouteId::key).collect()
    }

    /// A place that capture will soon reach, past all that is committed.
    pub fn now(&self, cancel: &Cancel) -> Result<Checkpoint, Fault> {
        self.check_capturing()?;
        let mut source = self.connect(cancel)?;
        // A table that was created before the call is part of what was committed.
        source.refresh()?;
        let history = source.history()?.ok_or_else(|| Fault::transient("capture is being set up"))?;
        Ok(Checkpoint { history, bookmark: source.now()?.into() })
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
    pub fn scope(cluster: &Cluster, cluster_id: &str, route: &Route) -> TargetScope {
        let mappings = route.mappings.clone();
        let captured = || Captured {
            scope: SourceSite::scope(cluster, cluster_id, &route.id.to),
            is_forwarded: route.place.is_forwarded,
        };
        TargetScope {
            cluster: cluster_id.into(),
            route: route.id.key(),
            source_column: route.source_column.clone(),
            captured: route.place.is_marked.then(captured),
            column_rules: Some(Arc::new(move |table| {
                mappings.behind(table).map(|mapping| mapping.column_rules()).unwrap_or_default()
            })),
            parks: route.parks,
            group: route.peering.as_ref().map(|_| route.id.flow.clone()),
        }
    }

    /// Gives up the collected trail, so that it is fetched again from wherever the target's checkpoint is.
    pub fn forget_trail(&self) -> Result<(), Fault> {
        self.applied.send_replace(None);
        Ok(self.trail.reset(None)?)
    }

    pub fn connect(&self, cancel: &Cancel) -> Result<Box<dyn Target>, Fault> {
        self.database.target(&self.scope, cancel)
    }
}

impl Site {
    pub fn open(settings: Settings) -> Result<Self, Fault> {
        let Settings { cluster, cluster_id, name, data_dir, databases, advise, .. } = settings;
        let data_dir = DataDir::open(&data_dir, &cluster_id, &name)?;
        let (saved, is_named) =
            (data_dir.retired()?, |name: &String| cluster.routes.iter().any(|route| route.id.touches(name)));
        let retired = Retired::new(saved.iter().filter(|name| is_named(name)).cloned().collect());
        if retired.all() != saved {
            data_dir.save_retired(&retired.all())?;
        }
        let (mut sources, mut targets, mut groups) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
        let routes_here = cluster.routes.iter().filter(|route| route.target_node == name).count();
        for (database_name, database) in &databases {
            let limits = cluster.databases.get(database_name).map(|database| database.trail).unwrap_or_default();
            let routes: Vec<RouteId> = cluster.routes_from(database_name).map(|route| route.id.clone()).collect();
            if !routes.is_empty() {
                let source = SourceSite {
                    database: database.clone(),
                    scope: SourceSite::scope(&cluster, &cluster_id, database_name),
                    routes,
                    retired: retired.clone(),
                    is_loaded: cluster.is_loaded(database_name),
                    snapshots: tokio::sync::Semaphore::new(SNAPSHOTS_AT_ONCE),
                    trail: Trail::open(&data_dir.trail(database_name))?,
                    limits,
                    log_end: watch::Sender::new(None),
                };
                sources.insert(database_name.clone(), Arc::new(source));
            }
            let (capture, creating, mut sites) = (sources.get(database_name), Arc::default(), Vec::new());
            for route in cluster.routes_to(database_name) {
                sites.push(Arc::new(TargetSite {
                    database: database.clone(),
                    scope: TargetSite::scope(&cluster, &cluster_id, route),
                    route: route.clone(),
                    trail: Trail::open(&data_dir.trail(&route.id.key()))?,
                    limits,
                    capture: capture.filter(|_| route.place.is_marked).cloned(),
                    creating: Arc::clone(&creating),
                    routes_here,
                    applied: watch::Sender::new(None),
                    until: data_dir.until(&route.id)?.into(),
                    is_full: watch::Sender::new(false),
                }));
            }
            let flows = sites.chunk_by(|a, b| a.route.id.flow == b.route.id.flow);
            let of_peers = flows.filter_map(|inbound| Group::new(inbound, retired.clone()));
            groups.extend(of_peers.map(|group| ((group.flow.clone(), database_name.clone()), Arc::new(group))));
            targets.extend(sites.into_iter().map(|site| (site.route.id.clone(), site)));
        }
        let (peers, span) = (Arc::new(Peers::new(cluster.peers_of(&name))), tracing::info_span!("node", name));
        Ok(Self {
            cluster,
            cluster_id,
            name,
            data_dir,
            peers,
            databases,
            sources,
            targets,
            groups,
            retired,
            advise,
            span,
        })
    }

    pub fn group(&self, flow: &str, database: &str) -> Option<Arc<Group>> {
        self.groups.get(&(flow.into(), database.into())).cloned()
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
