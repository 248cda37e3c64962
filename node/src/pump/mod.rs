//! The Pump: serves one route from its source's node. It sends the trail, and the rows of a load.

mod feed;
mod reshape;

use crate::link::Stream;
use crate::load::LoadServer;
use crate::manager::{Halt, Shift, SourceSite};
use crate::peers::{self, Group};
use actix::prelude::*;
use std::rc::Rc;
use std::sync::Arc;
use tracing::Instrument;
use trailgate_config::Route;
use trailgate_protocol::link::RouteRequest;
use trailgate_protocol::status::State;

pub struct Pump {
    route: Arc<Route>,
    site: Arc<SourceSite>,
    group: Option<Arc<Group>>,
    shift: Shift,
    load: Rc<LoadServer>,
    /// The stream to the collector.
    feeding: Option<SpawnHandle>,
}

/// A request from the route's target node.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Serve {
    pub request: RouteRequest,
    pub stream: Stream,
}

impl Pump {
    pub fn new(route: Route, site: Arc<SourceSite>, group: Option<Arc<Group>>, shift: Shift) -> Self {
        let load = Rc::new(LoadServer::new(route.clone(), site.clone(), group.clone(), shift.worker.clone()));
        Self { route: route.into(), site, group, shift, load, feeding: None }
    }
}

impl Actor for Pump {
    type Context = Context<Self>;

    fn started(&mut self, _: &mut Context<Self>) {
        self.shift.worker.status.set(State::Waiting, None);
    }
}

impl Handler<Serve> for Pump {
    type Result = ();

    fn handle(&mut self, Serve { request, mut stream }: Serve, context: &mut Context<Self>) {
        let (route, site, load, worker) =
            (self.route.clone(), self.site.clone(), self.load.clone(), self.shift.worker.clone());
        let (is_feed, span) = (matches!(request, RouteRequest::Follow { .. }), worker.span.clone());
        let group = self.group.clone();
        let serve = async move {
            let outcome = match request {
                RouteRequest::Follow { standing, applied } => {
                    let outcome = feed::run(&route, &site, &worker.status, standing, applied, &mut stream).await;
                    // The fault is the collector's to report: it is the one that will ask again, or stop.
                    worker.status.set(State::Waiting, None);
                    outcome
                }
                RouteRequest::Catalog { start } => load.catalog(start, &mut stream).await,
                RouteRequest::Snapshot => load.snapshot(&mut stream).await,
                RouteRequest::Copy { snapshot, table, form } => load.copy(snapshot, *table, form, &mut stream).await,
                between_peers => peers::serve(group, &route, worker, between_peers, &mut stream).await,
            };
            if let Err(fault) = outcome {
                // If this fails, the link is what was lost, and the other end knows.
                let _ = stream.sender.reply::<()>(Err(fault)).await;
            }
        };
        let handle = context.spawn(serve.instrument(span).into_actor(self));
        // A collector that asks again has given up on its earlier stream.
        if is_feed && let Some(earlier) = self.feeding.replace(handle) {
            context.cancel_future(earlier);
        }
    }
}

impl Handler<Halt> for Pump {
    type Result = ();

    fn handle(&mut self, _: Halt, context: &mut Context<Self>) {
        self.shift.end(Ok(()), context);
    }
}
