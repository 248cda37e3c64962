//! The Manager: starts a node's actors, restarts them, and reports on them.
//!
//! actix's own supervisor neither survives a panic nor backs off, so this does both. An actor that ends
//! with an outage, or with no word at all, is started again. One that ends with a fault stays stopped.

mod commands;
mod data_dir;
mod keeper;
mod mending;
mod retired;
mod shift;
mod site;

pub use commands::Commands;
pub use data_dir::DataDir;
pub use retired::{Retired, was_retired};
pub use shift::{Halt, Shift, Status, Worker, blocking, pause_after};
pub use site::{Advise, Site, SourceSite, TargetSite};

use crate::{applier::Applier, capture::Capture, collector::Collector, pump::Pump};
use actix::prelude::*;
use shift::Exited;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::oneshot;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::RouteId;
use trailgate_protocol::status::{ActorId, NodeStatus, State};
use trailgate_trail::failpoint::failpoint;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Child {
    status: Status,
    running: Option<(Recipient<Halt>, Instant)>,
    /// Not to be started until somebody asks.
    is_held: bool,
    retry_after: Duration,
    last_fault: Option<Fault>,
    /// Its count of changes when it last ended.
    changes: u64,
    on_exit: Vec<oneshot::Sender<()>>,
}

pub struct Manager {
    site: Arc<Site>,
    children: BTreeMap<ActorId, Child>,
    pumps: BTreeMap<RouteId, Addr<Pump>>,
    /// By an operator, and so also after a restart.
    stopped: BTreeSet<ActorId>,
}

impl Manager {
    pub fn new(site: Arc<Site>) -> Result<Self, Fault> {
        let stopped = site.data_dir.stopped_actors()?;
        let own = site.cluster.actors().into_iter().filter(|(node, _)| *node == site.name);
        let children =
            own.map(|(_, id)| (id.clone(), Child { is_held: stopped.contains(&id), ..Child::default() })).collect();
        Ok(Self { site, children, pumps: BTreeMap::new(), stopped })
    }

    fn launch(&mut self, id: &ActorId, context: &mut Context<Self>) {
        let Some(child) = self.children.get_mut(id).filter(|child| child.running.is_none()) else { return };
        if child.is_held || self.site.retired.covers(id) {
            return child.status.set(State::Stopped, None);
        }
        let (site, shift) =
            (&self.site, Shift::new(&self.site, id, child.status.clone(), context.address().recipient()));
        let halt = match id {
            ActorId::Capture(database) => {
                site.sources.get(database).map(|source| Capture::new(source.clone(), shift).start().recipient())
            }
            ActorId::Pump(route) => {
                site.cluster.route(route).zip(site.sources.get(&route.from)).map(|(route, source)| {
                    let pump =
                        Pump::new(route.clone(), source.clone(), site.group(&route.id.flow, &route.id.from), shift)
                            .start();
                    self.pumps.insert(route.id.clone(), pump.clone());
                    pump.recipient()
                })
            }
            ActorId::Collector(route) => {
                site.targets.get(route).map(|target| Collector::new(target.clone(), shift).start().recipient())
            }
            ActorId::Applier(route) => site.targets.get(route).map(|target| {
                Applier::new(target.clone(), site.group(&route.flow, &route.to), shift).start().recipient()
            }),
        };
        child.running = halt.map(|halt| (halt, Instant::now()));
    }

    fn remember(&mut self, actors: &[ActorId], is_stopped: bool) -> Result<(), Fault> {
        let before = self.stopped.len();
        for id in actors.iter().filter(|id| self.children.contains_key(id)) {
            if is_stopped {
                self.stopped.insert(id.clone())
            } else {
                self.stopped.remove(id)
            };
        }
        if self.stopped.len() == before { Ok(()) } else { self.site.data_dir.save_stopped_actors(&self.stopped) }
    }
}

impl Actor for Manager {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        for id in self.children.keys().cloned().collect::<Vec<_>>() {
            self.launch(&id, context);
        }
        context.spawn(keeper::run(self.site.clone()).into_actor(self));
        for group in self.site.groups.values() {
            context.spawn(crate::peers::steward(group.clone(), Worker::of_node(&self.site)).into_actor(self));
        }
    }
}

impl Handler<Exited> for Manager {
    type Result = ();

    fn handle(&mut self, Exited { id, outcome }: Exited, context: &mut Context<Self>) {
        let _node = self.site.span.clone().entered();
        let Some(child) = self.children.get_mut(&id) else { return };
        let ran_for = child.running.take().map(|(_, since)| since.elapsed()).unwrap_or_default();
        if let ActorId::Pump(route) = &id {
            self.pumps.remove(route);
        }
        if ran_for > LONGEST_RETRY {
            (child.retry_after, child.last_fault) = (Duration::ZERO, None);
        }
        // An applier that gets on between giving way to locks is not in an outage.
        let changes = child.status.get().changes;
        if std::mem::replace(&mut child.changes, changes) < changes && matches!(id, ActorId::Applier(_)) {
            child.retry_after = Duration::ZERO;
        }
        match outcome {
            Err(fault) if !child.is_held && fault.is_transient() => {
                if child.last_fault.replace(fault.clone()).as_ref() != Some(&fault) {
                    tracing::warn!("{id} will try again: {fault}");
                }
                child.status.set(State::Retrying, Some(fault));
                child.retry_after = (child.retry_after * 2).clamp(FIRST_RETRY, LONGEST_RETRY);
                context.run_later(child.retry_after, move |manager, context| {
                    if manager.children.get(&id).is_some_and(|child| child.status.get().state == State::Retrying) {
                        manager.launch(&id, context);
                    }
                });
            }
            Err(fault) if !child.is_held => {
                tracing::error!(
                    "{id} stopped: {}",
                    fault.report((self.site.advise)(&self.site.cluster, &id, &fault).as_deref())
                );
                child.status.set(State::Stopped, Some(fault));
            }
            _ => self.launch(&id, context),
        }
        // Dropping these is what wakes those who wait.
        self.children.values_mut().filter(|child| child.running.is_none()).for_each(|child| child.on_exit.clear());
    }
}

/// Stops actors. The reply has a receiver for each, which wakes when it is gone.
#[derive(Message)]
#[rtype(result = "Result<Vec<oneshot::Receiver<()>>, Fault>")]
struct Hold {
    actors: Vec<ActorId>,
    is_remembered: bool,
}

impl Handler<Hold> for Manager {
    type Result = Result<Vec<oneshot::Receiver<()>>, Fault>;

    fn handle(&mut self, Hold { actors, is_remembered }: Hold, _: &mut Context<Self>) -> Self::Result {
        if is_remembered {
            self.remember(&actors, true)?;
        }
        let mut exits = Vec::new();
        for (_, child) in self.children.iter_mut().filter(|(id, _)| actors.contains(id)) {
            child.is_held = true;
            match &child.running {
                Some((halt, _)) => {
                    let (sender, receiver) = oneshot::channel();
                    child.on_exit.push(sender);
                    exits.push(receiver);
                    halt.do_send(Halt);
                }
                None if child.status.get().state != State::Stopped => child.status.set(State::Stopped, None),
                None => {}
            }
        }
        Ok(exits)
    }
}

/// Starts those of these actors that are not running, whatever stopped them.
#[derive(Message)]
#[rtype(result = "Result<(), Fault>")]
struct Release(Vec<ActorId>);

impl Handler<Release> for Manager {
    type Result = Result<(), Fault>;

    fn handle(&mut self, Release(actors): Release, context: &mut Context<Self>) -> Self::Result {
        self.remember(&actors, false)?;
        for id in &actors {
            let Some(child) = self.children.get_mut(id) else { continue };
            (child.is_held, child.retry_after) = (false, Duration::ZERO);
            if child.running.is_none() {
                child.status.set(State::Starting, None);
                self.launch(id, context);
            }
        }
        Ok(())
    }
}

#[derive(Message)]
#[rtype(result = "NodeStatus")]
struct Report;

impl Handler<Report> for Manager {
    type Result = MessageResult<Report>;

    fn handle(&mut self, _: Report, _: &mut Context<Self>) -> Self::Result {
        failpoint("manager.report");
        let actors = self.children.iter().map(|(id, child)| (id.clone(), self.site.complete(id, child.status.get())));
        let (version, retired) = (env!("CARGO_PKG_VERSION").into(), self.site.retired.all().into_iter().collect());
        MessageResult(NodeStatus { version, actors: actors.collect(), retired, link_bytes: self.site.peers.bytes() })
    }
}

#[derive(Message)]
#[rtype(result = "Option<Addr<Pump>>")]
struct FindPump(RouteId);

impl Handler<FindPump> for Manager {
    type Result = Option<Addr<Pump>>;

    fn handle(&mut self, FindPump(route): FindPump, _: &mut Context<Self>) -> Self::Result {
        self.pumps.get(&route).cloned()
    }
}
