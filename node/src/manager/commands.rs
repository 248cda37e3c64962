//! What a node does when an operator asks.

use super::{FindPump, Hold, Manager, Release, Report, Site, SourceSite, blocking};
use crate::link::Stream;
use crate::pump::Serve;
use actix::{Addr, MailboxError};
use std::sync::Arc;
use tracing::Instrument;
use trailgate_config::Pattern;
use trailgate_databases::Cancel;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::link::{Command, Outcome, RouteId, RouteRequest};
use trailgate_protocol::position::Checkpoint;
use trailgate_protocol::status::ActorId;

#[derive(Clone)]
pub struct Commands {
    site: Arc<Site>,
    manager: Addr<Manager>,
    /// Commands that stop and start actors take turns.
    turn: Arc<tokio::sync::Mutex<()>>,
}

fn stopping(_: MailboxError) -> Fault {
    Fault::transient("the node is stopping")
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
            Command::Status | Command::Now { .. } => None,
            _ => Some(self.turn.lock().await),
        };
        let done = async {
            match command {
                Command::Status => return self.manager.send(Report).await.map(Outcome::Status).map_err(stopping),
                Command::Now { database } => return self.now(&database).await.map(Outcome::Now),
                Command::Start(actors) => self.release(actors).await,
                Command::Stop(actors) => self.hold(actors, true).await,
                Command::MendCapture { database } => self.mend_capture(database).await,
                Command::Resync { route, tables } => self.resync(route, tables).await,
                Command::Teardown => self.teardown().await,
            }
            .map(|()| Outcome::Done)
        };
        done.instrument(self.site.span.clone()).await
    }

    async fn hold(&self, actors: Vec<ActorId>, is_remembered: bool) -> Result<(), Fault> {
        let exits = self.manager.send(Hold { actors, is_remembered }).await.map_err(stopping)??;
        futures_util::future::join_all(exits).await;
        Ok(())
    }

    async fn release(&self, actors: Vec<ActorId>) -> Result<(), Fault> {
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

    async fn now(&self, database: &str) -> Result<Checkpoint, Fault> {
        let site = self.source(database)?;
        site.check_capturing()?;
        blocking(move || {
            let mut source = site.connect(&Cancel::default())?;
            // A table that was created before the call is part of what was committed.
            source.refresh()?;
            let history = source.history()?.ok_or_else(|| Fault::transient("capture is being set up"))?;
            Ok(Checkpoint { history, bookmark: source.now()?.into() })
        })
        .await
    }

    async fn mend_capture(&self, database: String) -> Result<(), Fault> {
        let (site, capture) = (self.source(&database)?, ActorId::Capture(database));
        let status = self.manager.send(Report).await.map_err(stopping)?;
        let fault = status.actors.into_iter().find(|(id, _)| *id == capture).and_then(|(_, status)| status.fault);
        if fault.is_none_or(|fault| fault.details().recovery != Recovery::Resync) {
            return Ok(());
        }
        tracing::warn!("starting a new history for {}", site.scope.database);
        self.without(vec![capture], move || {
            site.connect(&Cancel::default())?.abandon_history()?;
            Ok(site.trail.reset(None)?)
        })
        .await
    }

    async fn resync(&self, route: RouteId, tables: Vec<String>) -> Result<(), Fault> {
        let site = self.site.targets.get(&route).cloned().ok_or_else(|| self.not_here(&route))?;
        let patterns =
            tables.iter().map(|table| Pattern::parse(table).map_err(|error| Fault::definite(error.to_string())));
        let patterns = patterns.collect::<Result<Vec<_>, _>>()?;
        self.without(vec![ActorId::Collector(route.clone()), ActorId::Applier(route)], move || {
            crate::load::request_resync(&mut *site.connect(&Cancel::default())?, &patterns)?;
            if patterns.is_empty() {
                site.applied.send_replace(None);
                site.trail.reset(None)?;
            }
            Ok(())
        })
        .await
    }

    async fn teardown(&self) -> Result<(), Fault> {
        self.halt_all().await?;
        let site = self.site.clone();
        blocking(move || {
            site.databases
                .iter()
                .try_for_each(|(name, database)| database.teardown(&site.cluster_id, name).map(drop))?;
            site.sources.values().try_for_each(|source| source.trail.reset(None))?;
            for target in site.targets.values() {
                target.applied.send_replace(None);
                target.trail.reset(None)?;
            }
            tracing::info!("torn down: every actor is stopped");
            Ok(())
        })
        .await
    }
}
