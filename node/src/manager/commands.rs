//! What a node does when an operator asks.

use super::{FindPump, Hold, Manager, Release, Report, Site, SourceSite, TargetSite, Worker, blocking};
use crate::link::Stream;
use crate::peers::{self, Group};
use crate::pump::Serve;
use actix::{Addr, MailboxError};
use std::sync::Arc;
use tracing::Instrument;
use trailgate_config::Pattern;
use trailgate_databases::Cancel;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::link::{Command, Outcome, RouteId, RouteRequest};
use trailgate_protocol::position::{Checkpoint, Position};
use trailgate_protocol::status::{ActorId, ActorStatus};

#[derive(Clone)]
pub struct Commands {
    pub(super) site: Arc<Site>,
    manager: Addr<Manager>,
    /// Commands that stop and start actors take turns.
    turn: Arc<tokio::sync::Mutex<()>>,
}

fn stopping(_: MailboxError) -> Fault {
    Fault::transient("the node is stopping")
}

fn patterns(tables: &[String]) -> Result<Vec<Pattern>, Fault> {
    tables.iter().map(|table| Pattern::parse(table).map_err(|error| Fault::definite(error.to_string()))).collect()
}

/// The actors at the target's end of these routes.
fn receivers<'s>(sites: impl IntoIterator<Item = &'s Arc<TargetSite>>) -> Vec<ActorId> {
    sites
        .into_iter()
        .flat_map(|site| [ActorId::Collector, ActorId::Applier].map(|role| role(site.route.id.clone())))
        .collect()
}

impl Commands {
    pub fn new(site: Arc<Site>, manager: Addr<Manager>) -> Self {
        Self { site, manager, turn: Arc::default() }
    }

    pub async fn hand_to_pump(&self, route: RouteId, request: RouteRequest, mut stream: Stream) -> Result<(), Fault> {
        match self.manager.send(FindPump(route)).await.map_err(stopping)? {
            Some(pump) => pump.send(Serve { request, stream }).await.map_err(stopping),
            None => stream.sender.reply::<()>(Err(Fault::transient("the route's pump is not running"))).await,
        }
    }

    pub async fn run(&self, command: Command) -> Result<Outcome, Fault> {
        let _turn = match command {
            Command::Status | Command::Now { .. } | Command::Conflicts { .. } | Command::Parked { .. } => None,
            _ => Some(self.turn.lock().await),
        };
        let done = async {
            match command {
                Command::Status => return self.manager.send(Report).await.map(Outcome::Status).map_err(stopping),
                Command::Now { database } => return self.now(&database).await.map(Outcome::Now),
                Command::Start(actors) => self.start(actors).await,
                Command::StartUntil { route, until } => self.start_until(&route, until).await,
                Command::Parked { route, limit } => return self.parked(&route, limit).await.map(Outcome::Parked),
                Command::Retry { route } => return self.retry(&route).await.map(Outcome::Parked),
                Command::Discard { route, ids } => return self.discard(&route, ids).await.map(Outcome::Parked),
                Command::Skip { route, confirmed } => return self.skip(&route, confirmed).await.map(Outcome::Upcoming),
                Command::Stop(actors) => self.hold(actors, true).await,
                Command::MendCapture { database } => self.mend_capture(database).await,
                Command::Resync { routes, tables } => self.resync(routes, patterns(&tables)?).await,
                Command::PassOver { route, tables } => self.pass_over(route, patterns(&tables)?).await,
                Command::Conflicts { flow, database, limit } => {
                    let group = self.group(&flow, &database)?;
                    return blocking(move || group.connect(&Cancel::default())?.conflicts(limit))
                        .await
                        .map(Outcome::Conflicts);
                }
                Command::CatchUp { route, via } => {
                    return Ok(self.catch_up(route, via).await?.map_or(Outcome::Done, Outcome::Collected));
                }
                Command::Retire { database } => self.retire(database).await,
                Command::Teardown => self.teardown().await,
            }
            .map(|()| Outcome::Done)
        };
        done.instrument(self.site.span.clone()).await
    }

    pub(super) async fn hold(&self, actors: Vec<ActorId>, is_remembered: bool) -> Result<(), Fault> {
        let exits = self.manager.send(Hold { actors, is_remembered }).await.map_err(stopping)??;
        futures_util::future::join_all(exits).await;
        Ok(())
    }

    pub(super) async fn release(&self, actors: Vec<ActorId>) -> Result<(), Fault> {
        self.manager.send(Release(actors)).await.map_err(stopping)?
    }

    /// Runs `work` while `actors` are stopped, and starts them again whatever comes of it.
    async fn without(
        &self,
        actors: Vec<ActorId>,
        work: impl FnOnce() -> Result<(), Fault> + Send + 'static,
    ) -> Result<(), Fault> {
        self.hold(actors.clone(), false).await?;
        let outcome = blocking(work).await;
        self.release(actors).await.and(outcome)
    }

    pub(super) async fn status_of(&self, actor: &ActorId) -> Result<ActorStatus, Fault> {
        let all = self.manager.send(Report).await.map_err(stopping)?.actors;
        Ok(all.into_iter().find(|(id, _)| id == actor).map(|(_, status)| status).unwrap_or_default())
    }

    pub fn has_manager(&self) -> bool {
        self.manager.connected()
    }

    pub async fn halt_all(&self) -> Result<(), Fault> {
        self.hold(self.site.cluster.actors().into_iter().map(|(_, id)| id).collect(), false).await
    }

    fn not_here(&self, what: impl std::fmt::Display) -> Fault {
        Fault::definite(format!("node {} does not serve {what}", self.site.name))
            .remedy("give every host the same cluster file")
    }

    fn source(&self, database: &str) -> Result<Arc<SourceSite>, Fault> {
        self.site.sources.get(database).cloned().ok_or_else(|| self.not_here(database))
    }

    pub(super) fn target(&self, route: &RouteId) -> Result<Arc<TargetSite>, Fault> {
        self.site.targets.get(route).cloned().ok_or_else(|| self.not_here(route))
    }

    fn group(&self, flow: &str, database: &str) -> Result<Arc<Group>, Fault> {
        self.site
            .group(flow, database)
            .ok_or_else(|| self.not_here(format_args!("{database} as a peer of flow {flow}")))
    }

    async fn now(&self, database: &str) -> Result<Checkpoint, Fault> {
        let site = self.source(database)?;
        blocking(move || site.now(&Cancel::default())).await
    }

    async fn mend_capture(&self, database: String) -> Result<(), Fault> {
        let (site, capture) = (self.source(&database)?, ActorId::Capture(database));
        if self.status_of(&capture).await?.fault.is_none_or(|fault| fault.details().recovery != Recovery::Resync) {
            return Ok(());
        }
        tracing::warn!("starting a new history for {}", site.scope.database);
        self.without(vec![capture], move || {
            site.connect(&Cancel::default())?.abandon_history()?;
            Ok(site.trail.reset(None)?)
        })
        .await
    }

    /// The routes all end at one database.
    async fn resync(&self, mut routes: Vec<RouteId>, tables: Vec<Pattern>) -> Result<(), Fault> {
        // The ranges of a table that is split cannot be told apart in the target, so they are copied together.
        let split = routes
            .iter()
            .filter_map(|route| self.site.cluster.route(route))
            .flat_map(|route| route.place.split_with.clone());
        let more: std::collections::BTreeSet<RouteId> = split.filter(|route| !routes.contains(route)).collect();
        routes.extend(more);
        let sites = routes.iter().map(|route| self.target(route)).collect::<Result<Vec<_>, _>>()?;
        let Some(RouteId { flow, from, to }) = routes.into_iter().next() else { return Ok(()) };
        let retired = self.site.retired.clone();
        match self.site.group(&flow, &to) {
            Some(group) => {
                self.without(receivers(group.inbound()), move || peers::request_reseed(&group, &from, &tables)).await
            }
            None => {
                self.without(receivers(&sites), move || crate::load::request_resync(&sites, &tables, &retired)).await
            }
        }
    }

    async fn pass_over(&self, route: RouteId, tables: Vec<Pattern>) -> Result<(), Fault> {
        let (site, group, worker) =
            (self.target(&route)?, self.group(&route.flow, &route.to)?, Worker::of_node(&self.site));
        self.without(receivers([&site]), move || peers::pass_over(&group, &site, &worker, &tables)).await
    }

    async fn catch_up(&self, route: RouteId, via: Vec<String>) -> Result<Option<[Position; 2]>, Fault> {
        let (site, group, worker) =
            (self.target(&route)?, self.site.group(&route.flow, &route.to), Worker::of_node(&self.site));
        if self.site.retired.has(&route.from) {
            return Ok(None);
        }
        self.hold(vec![ActorId::Collector(route)], true).await?;
        blocking(move || match group {
            Some(group) => peers::catch_up(&group, &site, &worker, &via),
            None => Ok(site.trail.standing().map(|standing| [standing.reached.bookmark.position, Position::default()])),
        })
        .await
    }

    async fn retire(&self, database: String) -> Result<(), Fault> {
        let actors: Vec<ActorId> =
            self.site.cluster.actors().into_iter().map(|(_, id)| id).filter(|id| id.touches(&database)).collect();
        self.hold(actors.clone(), false).await?;
        let (site, worker, name) = (self.site.clone(), Worker::of_node(&self.site), database.clone());
        blocking(move || {
            let mut groups =
                site.groups.values().filter(|group| group.database != name && group.peering.peers.contains(&name));
            groups.try_for_each(|group| peers::record_retired(group, &worker, &name))
        })
        .await?;
        self.site.retired.add(&database);
        self.site.data_dir.save_retired(&self.site.retired.all())?;
        tracing::warn!("{database} is retired");
        // This starts none of them, and forgets that they were stopped, for the day when the name is used again.
        self.release(actors).await
    }

    async fn teardown(&self) -> Result<(), Fault> {
        self.halt_all().await?;
        let site = self.site.clone();
        blocking(move || {
            site.databases
                .iter()
                .try_for_each(|(name, database)| database.teardown(&site.cluster_id, name).map(drop))?;
            site.sources.values().try_for_each(|source| source.trail.reset(None))?;
            site.targets.values().try_for_each(|target| target.forget_trail())?;
            tracing::info!("torn down: every actor is stopped");
            Ok(())
        })
        .await
    }
}
