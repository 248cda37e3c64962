//! The Applier: writes one route's transactions to its target, after loading the tables that need it.

mod ahead;
mod cascade;
mod collision;
mod conflicts;
mod group;
mod intake;
mod lot;
mod mirror;
mod peer_tables;
mod resolver;
mod retry;
mod sieve;
mod skip;
mod stream;
mod tables;

pub use intake::has_reached_until;
pub use lot::table_id;
pub use retry::retry;
pub use skip::skip;

use crate::load::{self, Loader};
use crate::manager::{Halt, Shift, TargetSite, Worker, blocking};
use crate::peers::{Group, Joiner};
use actix::prelude::*;
use std::sync::Arc;
use stream::Streamer;
use trailgate_databases::Target;
use trailgate_protocol::custody::Standing;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::Checkpoint;
use trailgate_trail::{Reader, TrailError};

pub struct Applier {
    site: Arc<TargetSite>,
    group: Option<Arc<Group>>,
    shift: Shift,
}

impl Applier {
    pub fn new(site: Arc<TargetSite>, group: Option<Arc<Group>>, shift: Shift) -> Self {
        Self { site, group, shift }
    }
}

impl AsMut<Shift> for Applier {
    fn as_mut(&mut self) -> &mut Shift {
        &mut self.shift
    }
}

impl Actor for Applier {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        let (site, group, worker) = (self.site.clone(), self.group.clone(), self.shift.worker.clone());
        let work = move || match group {
            None => apply(&site, &worker),
            Some(group) => group.while_applying(&site, || apply_for_peer(&site, &group, &worker)),
        };
        Shift::run(self, context, blocking(work));
    }
}

impl Handler<Halt> for Applier {
    type Result = ();

    fn handle(&mut self, _: Halt, _: &mut Context<Self>) {
        self.shift.worker.cancel.cancel();
    }
}

/// What a captured database is given must be marked, which takes capture's set-up.
fn connect(site: &TargetSite, worker: &Worker) -> Result<Box<dyn Target>, Fault> {
    if let Some(capture) = &site.capture {
        let is_set_up =
            || capture.connect(&worker.cancel).and_then(|mut source| source.history()).is_ok_and(|h| h.is_some());
        worker.insist(|| capture.check_capturing().or_else(|fault| if is_set_up() { Ok(()) } else { Err(fault) }))?;
    }
    let mut target = site.connect(&worker.cancel)?;
    let _one_at_a_time = site.creating.lock();
    target.set_up().map(|()| target)
}

fn apply(site: &TargetSite, worker: &Worker) -> Result<(), Fault> {
    let mut target = connect(site, worker)?;
    let (mut catalog, mut planned_at) = (None, None);
    loop {
        let progress = load::chosen_progress(&mut *target, &site.route)?;
        let needs_load = progress.tables.iter().any(|table| table.position.is_none());
        match progress.checkpoint.clone() {
            // The source is asked for its tables when it can be reached, and what is collected need not wait for that.
            Some(checkpoint) if catalog.is_none() && !needs_load => {
                line_up_trail(site, &checkpoint)?;
                catalog = Some(
                    Streamer::new(site, None, worker, &mut *target, checkpoint, progress.tables, planned_at.take())?
                        .run()?,
                );
            }
            _ => {
                let (mut loader, head) = (
                    Loader { site, worker, target: &mut *target },
                    catalog.as_ref().map(|c| c.start.position().clone()),
                );
                let (checkpoint, jobs) = loader.prepare(&progress, catalog.take())?;
                line_up_trail(site, &checkpoint)?;
                loader.copy(jobs)?;
                planned_at = Some(head.unwrap_or(checkpoint.bookmark.position));
            }
        }
    }
}

fn apply_for_peer(site: &TargetSite, group: &Group, worker: &Worker) -> Result<(), Fault> {
    let mut target = connect(site, worker)?;
    let checkpoint = Joiner { site, group, worker, target: &mut *target }.start()?;
    line_up_trail(site, &checkpoint)?;
    Joiner { site, group, worker, target: &mut *target }.await_seeding()?;
    let mut planned_at = None;
    loop {
        let progress = target.progress()?;
        let checkpoint = progress.checkpoint.ok_or_else(|| Fault::transient("the route's checkpoint was dropped"))?;
        let catalog =
            Streamer::new(site, Some(group), worker, &mut *target, checkpoint, progress.tables, planned_at)?.run()?;
        planned_at = Some(catalog.start.position().clone());
        Joiner { site, group, worker, target: &mut *target }.take_new_tables(catalog)?;
    }
}

/// Fails if the trail has been cut back to before `checkpoint`, since the collector would never fill it.
fn read_after(site: &TargetSite, checkpoint: &Checkpoint) -> Result<Reader, TrailError> {
    let reader = site.trail.reader(&Standing::at(checkpoint.clone()))?;
    let reaches = site.trail.standing().is_some_and(|own| own.reached.position() >= checkpoint.position());
    reaches.then_some(reader).ok_or(TrailError::Rewound)
}

/// The target's checkpoint is the one authority. A trail that does not continue from it is fetched again.
fn line_up_trail(site: &TargetSite, checkpoint: &Checkpoint) -> Result<(), Fault> {
    if let Err(error) = read_after(site, checkpoint) {
        if let TrailError::Damaged { .. } = error {
            tracing::warn!("the collected trail is damaged, and will be fetched again: {error}");
        }
        return refetch_trail(site, checkpoint);
    }
    site.applied.send_replace(Some(checkpoint.position().clone()));
    Ok(())
}

fn refetch_trail(site: &TargetSite, checkpoint: &Checkpoint) -> Result<(), Fault> {
    site.applied.send_replace(None);
    site.trail.reset(Some(checkpoint.clone()))?;
    site.applied.send_replace(Some(checkpoint.position().clone()));
    Ok(())
}
