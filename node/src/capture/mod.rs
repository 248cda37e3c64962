//! Capture: reads one database's log into its trail, once for all of its routes.
//!
//! The source may forget a position only once it is in a sealed segment. Were it told any sooner, a
//! power cut could take the open segment and the only other copy of its changes together.

mod sink;

use crate::manager::{Halt, Shift, SourceSite, Worker, blocking};
use actix::prelude::*;
use sink::TrailSink;
use std::sync::Arc;
use std::time::Duration;
use trailgate_databases::{Origin, Source};
use trailgate_protocol::batch::BatchId;
use trailgate_protocol::cutter::{Cutter, FULL_BATCH_BYTES};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::Checkpoint;

const LOOK_FOR_SCHEMA_CHANGES_EVERY: Duration = Duration::from_secs(2);

pub struct Capture {
    site: Arc<SourceSite>,
    shift: Shift,
}

impl Capture {
    pub fn new(site: Arc<SourceSite>, shift: Shift) -> Self {
        Self { site, shift }
    }
}

impl AsMut<Shift> for Capture {
    fn as_mut(&mut self) -> &mut Shift {
        &mut self.shift
    }
}

impl Actor for Capture {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        let (site, worker) = (self.site.clone(), self.shift.worker.clone());
        Shift::run(self, context, blocking(move || capture(&site, &worker)));
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.site.log_end.send_replace(None);
    }
}

impl Handler<Halt> for Capture {
    type Result = ();

    fn handle(&mut self, _: Halt, _: &mut Context<Self>) {
        self.shift.worker.cancel.cancel();
    }
}

/// Sets the source up, and returns where the trail is to be continued from.
fn line_up(site: &SourceSite, source: &mut dyn Source) -> Result<(Origin, Checkpoint), Fault> {
    let stored = site.trail.standing().map(|standing| standing.reached);
    if stored.is_some() && source.history()?.is_none() {
        return Err(Fault::broken_history(
            "this node has captured the source before, but the source has no record of it",
        ));
    }
    let origin = source.set_up()?;
    let head = match stored.filter(|stored| stored.history == origin.history) {
        Some(stored) if *stored.position() > origin.newest => {
            let cause = format!("the source's log ends at {}, but {} was captured", origin.newest, stored.position());
            return Err(Fault::broken_history(cause));
        }
        Some(stored) => stored,
        None => {
            let start = Checkpoint { history: origin.history.clone(), bookmark: origin.oldest.clone().into() };
            site.trail.reset(Some(start.clone()))?;
            start
        }
    };
    site.trail.keep_for(&site.routes())?;
    Ok((origin, head))
}

fn capture(site: &SourceSite, worker: &Worker) -> Result<(), Fault> {
    if site.is_loaded {
        site.database.create()?;
    }
    let mut source = site.connect(&worker.cancel)?;
    let (origin, head) = line_up(site, &mut *source)?;
    let writer = site.trail.writer();
    let first = BatchId { epoch: fastrand::u64(..), sequence: writer.next_index()? };
    let mut sink = TrailSink::new(site, writer, &worker.status, origin);
    let mut cutter = Cutter::new(head, first, FULL_BATCH_BYTES);
    std::thread::scope(|threads| {
        let watcher = threads.spawn(|| {
            let _ends_capture = worker.cancel.on_drop();
            worker.span.in_scope(|| watch_schema(site, worker))
        });
        let read = {
            let _ends_watcher = worker.cancel.on_drop();
            source.read_log(&mut cutter, &mut sink)
        };
        let watched = watcher.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        watched.and(read)
    })
}

fn watch_schema(site: &SourceSite, worker: &Worker) -> Result<(), Fault> {
    let mut source: Option<Box<dyn Source>> = None;
    while worker.cancel.pause(LOOK_FOR_SCHEMA_CHANGES_EVERY) {
        let refreshed = source.take().map_or_else(|| site.connect(&worker.cancel), Ok).and_then(|mut connected| {
            connected.refresh()?;
            Ok(connected)
        });
        match refreshed {
            Ok(connected) => source = Some(connected),
            // Most often the application holds a lock, which is no reason to interrupt the log.
            Err(fault) if fault.is_transient() => tracing::debug!("schema changes were not looked for: {fault}"),
            Err(fault) => return Err(fault),
        }
    }
    Ok(())
}
