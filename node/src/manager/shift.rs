//! One run of one actor, from its start to the word that the Manager gets of its end.

use super::Site;
use crate::link::Peers;
use actix::prelude::*;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::runtime::Handle;
use tracing::{Instrument, Span};
use trailgate_config::Route;
use trailgate_databases::Cancel;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::RouteRequest;
use trailgate_protocol::position::{Bookmark, History};
use trailgate_protocol::status::{ActorId, ActorStatus, State};

const CANCEL_POLL: Duration = Duration::from_millis(100);

/// Asks an actor to end.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Halt;

#[derive(Message)]
#[rtype(result = "()")]
pub(super) struct Exited {
    pub id: ActorId,
    pub outcome: Result<(), Fault>,
}

/// An actor's status. It outlives the actor, and can be read while that is blocked on a database.
#[derive(Clone, Default)]
pub struct Status(Arc<Mutex<ActorStatus>>);

impl Status {
    pub fn get(&self) -> ActorStatus {
        self.0.lock().clone()
    }

    pub fn update(&self, change: impl FnOnce(&mut ActorStatus)) {
        change(&mut self.0.lock());
    }

    pub fn set(&self, state: State, fault: Option<Fault>) {
        self.update(|status| (status.state, status.fault) = (state, fault));
    }

    /// Sets the state and the position together, so that no reader pairs an old one with a new one.
    pub fn advance(&self, state: State, history: &History, reached: Option<&Bookmark>, changes: u64) {
        self.update(|status| {
            (status.state, status.fault) = (state, None);
            status.changes += changes;
            if let Some(reached) = reached {
                (status.history, status.position) = (Some(history.clone()), Some(reached.position.clone()));
                status.commit_unix_micros = reached.last.as_ref().map(|last| last.unix_micros);
            }
        });
    }
}

/// What an actor's work needs, on the actor's own thread or on another.
#[derive(Clone)]
pub struct Worker {
    pub status: Status,
    pub cancel: Cancel,
    pub peers: Arc<Peers>,
    pub span: Span,
    runtime: Handle,
}

impl Worker {
    /// For work that is no actor's.
    pub fn of_node(site: &Site) -> Self {
        let (status, cancel) = Default::default();
        Self { status, cancel, peers: site.peers.clone(), span: site.span.clone(), runtime: Handle::current() }
    }

    /// Asks the source's node of `route`, and blocks for its reply.
    pub fn ask<T: DeserializeOwned>(&self, route: &Route, request: RouteRequest) -> Result<T, Fault> {
        self.wait(async { self.peers.ask_source(route, request).await?.receiver.reply().await })
    }

    /// Repeats `attempt` through outages, and reports each as the reason for waiting.
    pub fn insist<T>(&self, mut attempt: impl FnMut() -> Result<T, Fault>) -> Result<T, Fault> {
        let started = Instant::now();
        loop {
            match attempt() {
                Err(fault) if fault.is_transient() => self.status.set(State::Waiting, Some(fault)),
                outcome => return outcome,
            }
            self.cancel.pause(pause_after(started));
            self.cancel.check()?;
        }
    }

    /// Blocks this thread until `future` is done, or the actor is halted.
    pub fn wait<T>(&self, future: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        self.runtime.block_on(async {
            let mut future = std::pin::pin!(future);
            loop {
                self.cancel.check()?;
                if let Ok(outcome) = tokio::time::timeout(CANCEL_POLL, &mut future).await {
                    return outcome;
                }
            }
        })
    }
}

/// What has been awaited for long is asked about less often.
pub fn pause_after(since: Instant) -> Duration {
    (since.elapsed() / 10).clamp(Duration::from_millis(50), Duration::from_secs(2))
}

fn panicked() -> Fault {
    Fault::transient("Trailgate hit a fault of its own").remedy("report it, with the panic that the node's log shows")
}

/// Runs `work` off the actors' thread.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Fault> + Send + 'static) -> Result<T, Fault> {
    let span = Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).await.unwrap_or_else(|_| Err(panicked()))
}

/// Held by the actor. However that ends, by a panic too, dropping this tells the Manager.
pub struct Shift {
    pub worker: Worker,
    id: ActorId,
    manager: Recipient<Exited>,
    outcome: Result<(), Fault>,
}

impl Shift {
    pub(super) fn new(site: &Site, id: &ActorId, status: Status, manager: Recipient<Exited>) -> Self {
        let span = match id {
            ActorId::Capture(database) => tracing::info_span!(parent: &site.span, "capture", database),
            ActorId::Pump(route) => tracing::info_span!(parent: &site.span, "pump", route = route.key()),
            ActorId::Collector(route) => tracing::info_span!(parent: &site.span, "collector", route = route.key()),
            ActorId::Applier(route) => tracing::info_span!(parent: &site.span, "applier", route = route.key()),
        };
        let worker = Worker { status, span, ..Worker::of_node(site) };
        Self { worker, id: id.clone(), manager, outcome: Err(panicked()) }
    }

    pub fn end<A: Actor<Context = Context<A>>>(&mut self, outcome: Result<(), Fault>, context: &mut Context<A>) {
        self.outcome = outcome;
        context.stop();
    }

    /// Runs `work` inside `actor`, and ends the actor with its outcome.
    pub fn run<A>(actor: &mut A, context: &mut Context<A>, work: impl Future<Output = Result<(), Fault>> + 'static)
    where
        A: Actor<Context = Context<A>> + AsMut<Shift>,
    {
        let work = work.instrument(actor.as_mut().worker.span.clone()).into_actor(actor);
        context.spawn(work.map(|outcome, actor, context| actor.as_mut().end(outcome, context)));
    }
}

impl Drop for Shift {
    fn drop(&mut self) {
        self.worker.cancel.cancel();
        self.manager.do_send(Exited { id: self.id.clone(), outcome: std::mem::replace(&mut self.outcome, Ok(())) });
    }
}
