//! The Applier: writes one route's transactions to its target, after loading the tables that need it.

mod group;
mod stream;
mod tables;

use crate::load::{self, Loader};
use crate::manager::{Halt, Shift, TargetSite, Worker, blocking};
use actix::prelude::*;
use std::sync::Arc;
use stream::Streamer;
use trailgate_protocol::custody::Standing;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::Checkpoint;
use trailgate_trail::{Reader, TrailError};

pub struct Applier {
    site: Arc<TargetSite>,
    shift: Shift,
}

impl Applier {
    pub fn new(site: Arc<TargetSite>, shift: Shift) -> Self {
        Self { site, shift }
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
        let (site, worker) = (self.site.clone(), self.shift.worker.clone());
        Shift::run(self, context, blocking(move || apply(&site, &worker)));
    }
}

impl Handler<Halt> for Applier {
    type Result = ();

    fn handle(&mut self, _: Halt, _: &mut Context<Self>) {
        self.shift.worker.cancel.cancel();
    }
}

fn apply(site: &TargetSite, worker: &Worker) -> Result<(), Fault> {
    let mut target = site.connect(&worker.cancel)?;
    target.set_up()?;
    let (mut catalog, mut is_planned) = (None, false);
    loop {
        let progress = load::chosen_progress(&mut *target, &site.route)?;
        let needs_load = progress.tables.iter().any(|table| table.position.is_none());
        match progress.checkpoint.clone() {
            // The source is asked for its tables when it can be reached, and what is collected need not wait for that.
            Some(checkpoint) if catalog.is_none() && !needs_load => {
                line_up_trail(site, &checkpoint)?;
                catalog =
                    Some(Streamer::new(site, worker, &mut *target, checkpoint, progress.tables, is_planned)?.run()?);
            }
            _ => {
                let mut loader = Loader { site, worker, target: &mut *target };
                let (checkpoint, jobs) = loader.prepare(&progress, catalog.take())?;
                line_up_trail(site, &checkpoint)?;
                loader.copy(jobs)?;
                is_planned = true;
            }
        }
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
