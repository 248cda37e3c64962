//! The target's side of a load.

use super::plan::{Fill, Job, check_distinct, plan};
use crate::manager::{TargetSite, Worker};
use parking_lot::Mutex;
use std::collections::HashSet;
use std::time::{Duration, Instant};
use trailgate_databases::{Progress, Target};
use trailgate_protocol::chunk::Chunk;
use trailgate_protocol::custody::CustodyError;
use trailgate_protocol::encoding::Decompressor;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::{SetAction, Slot, Step};
use trailgate_protocol::link::{Catalog, RouteRequest, SnapshotHandle};
use trailgate_protocol::position::Checkpoint;
use trailgate_protocol::row::RowBuf;
use trailgate_protocol::schema::Table;
use trailgate_protocol::status::{State, TableLoad};
use trailgate_trail::failpoint::failpoint;

const ASK_SOURCE_EVERY: Duration = Duration::from_millis(100);

pub fn fetch_catalog(site: &TargetSite, worker: &Worker, fresh: bool) -> Result<Catalog, Fault> {
    worker.wait(async {
        worker.peers.ask_source(&site.route, RouteRequest::Catalog { fresh }).await?.receiver.reply().await
    })
}

pub struct Loader<'a> {
    pub site: &'a TargetSite,
    pub worker: &'a Worker,
    pub target: &'a mut dyn Target,
}

impl Loader<'_> {
    fn wait_for_catalog(&self, fresh: bool) -> Result<Catalog, Fault> {
        loop {
            match fetch_catalog(self.site, self.worker, fresh) {
                Err(fault) if fault.is_transient() && self.worker.cancel.pause(ASK_SOURCE_EVERY) => {
                    self.worker.status.set(State::Waiting, Some(fault));
                }
                outcome => return outcome,
            }
        }
    }

    /// Checks every table, gives a fresh route its checkpoint, and returns that and the tables to copy.
    pub fn prepare(&mut self, progress: &Progress, catalog: Option<Catalog>) -> Result<(Checkpoint, Vec<Job>), Fault> {
        let is_fresh = progress.checkpoint.is_none();
        if is_fresh && progress.tables.iter().any(|loaded| loaded.position.is_some()) {
            return Err(Fault::broken_history("the route's checkpoint is gone from the target"));
        }
        let Catalog { source_identity, start, tables } =
            catalog.filter(|_| !is_fresh).map_or_else(|| self.wait_for_catalog(is_fresh), Ok)?;
        check_distinct(&source_identity, self.target)?;
        if progress.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.history != start.history) {
            return Err(CustodyError::OtherHistory.into());
        }
        let offered: HashSet<_> = tables.iter().map(|definition| definition.table.name.clone()).collect();
        let mut jobs =
            plan(&self.site.route, tables, progress, self.target).into_iter().collect::<Result<Vec<_>, _>>()?;
        // What a resync asked for must outlast a crash, table by table, before its own mark is forgotten.
        if is_fresh && !progress.tables.is_empty() {
            self.target.begin()?;
            jobs.iter().try_for_each(|job| self.target.mark_for_reload(&job.definition.table))?;
            self.target.commit()?;
        }
        for dropped in
            progress.tables.iter().filter(|loaded| loaded.position.is_none() && !offered.contains(&loaded.table.name))
        {
            self.target.forget_table(&dropped.table.name)?;
        }
        let mut seen = HashSet::new();
        let needs = jobs.iter().flat_map(|job| &job.recipe).flat_map(|recipe| &recipe.needs);
        let needs: Vec<_> = needs.filter(|need| seen.insert(&need.exists)).cloned().collect();
        if !needs.is_empty() {
            self.target.provide(&needs).map_err(not_created)?;
        }
        if let Some(checkpoint) = &progress.checkpoint {
            return Ok((checkpoint.clone(), jobs));
        }

        let skipped: Vec<Job> = jobs.extract_if(.., |job| job.fill == Fill::Skip).collect();
        for recipe in skipped.iter().flat_map(|job| &job.recipe) {
            self.target.begin()?;
            self.target.build(&[&recipe.before_rows[..], &recipe.after_rows].concat()).map_err(not_created)?;
            self.target.commit()?;
        }
        self.target.begin()?;
        skipped.iter().try_for_each(|job| self.target.record_load(&job.definition.table, start.position()))?;
        self.target.move_checkpoint(None, &start)?;
        self.target.commit()?;
        Ok((start, jobs))
    }

    /// Copies tables from one snapshot, the largest first and several at once.
    pub fn copy(&mut self, mut jobs: Vec<Job>) -> Result<(), Fault> {
        if jobs.is_empty() {
            return Ok(());
        }
        jobs.sort_by_key(|job| std::cmp::Reverse(job.definition.estimated_rows));
        let (site, worker, started) = (self.site, self.worker, Instant::now());
        worker.status.update(|status| {
            (status.state, status.fault) = (State::Loading, None);
            let load = |job: &Job| TableLoad {
                table: job.definition.table.name.to_string(),
                rows: 0,
                estimated_rows: job.definition.estimated_rows,
                done: false,
            };
            status.load = jobs.iter().map(load).collect();
        });
        tracing::info!("loading {} tables, as soon as the transactions now open on the source have ended", jobs.len());
        let mut holder = worker.wait(worker.peers.ask_source(&site.route, RouteRequest::Snapshot))?;
        let snapshot: SnapshotHandle = worker.wait(holder.receiver.reply())?;

        let (queue, first_fault) = (Mutex::new(jobs.iter().enumerate()), Mutex::new(None));
        let lane = || {
            let _span = worker.span.enter();
            let outcome = site.connect(&worker.cancel).and_then(|mut target| {
                let mut lane = Lane {
                    site,
                    worker,
                    target: &mut *target,
                    snapshot: &snapshot,
                    decompressor: Decompressor::default(),
                };
                std::iter::from_fn(|| queue.lock().next()).try_for_each(|(index, job)| lane.load(index, job))
            });
            if let Err(fault) = outcome {
                first_fault.lock().get_or_insert(fault);
                // The applier is about to end in any case, so the other lanes need not finish.
                worker.cancel.cancel();
            }
        };
        std::thread::scope(|threads| {
            (0..self.target.load_lanes().min(jobs.len())).for_each(|_| drop(threads.spawn(lane)))
        });
        first_fault.into_inner().map_or(Ok(()), Err)?;
        let rows: u64 = worker.status.get().load.iter().map(|table| table.rows).sum();
        tracing::info!("loaded {rows} rows in {:.1?}, as of {}", started.elapsed(), snapshot.position);
        Ok(())
    }
}

fn not_created(fault: Fault) -> Fault {
    if fault.is_transient() {
        return fault;
    }
    Fault::definite("a missing table, or something that it needs, could not be created on the target")
        .cause(fault.details().cause.as_ref().unwrap_or(&fault.details().what))
        .remedy("create it yourself; `trailgate check --sql` prints the statements")
}

struct Lane<'a> {
    site: &'a TargetSite,
    worker: &'a Worker,
    target: &'a mut dyn Target,
    snapshot: &'a SnapshotHandle,
    decompressor: Decompressor,
}

impl Lane<'_> {
    fn load(&mut self, index: usize, job: &Job) -> Result<(), Fault> {
        let table = &job.definition.table;
        let _span = tracing::debug_span!("load", table = %table.name).entered();
        self.fill(index, job).map_err(|fault| {
            match job.recipe.is_some() && fault.details().column.is_some() {
                // The table was rolled back with its rows, so there is nothing to alter.
                true => fault.instead("create the target's table yourself, with a type that holds the value"),
                false => fault,
            }
            .table(&table.name)
        })?;
        self.worker.status.update(|status| status.load[index].done = true);
        Ok(())
    }

    fn fill(&mut self, index: usize, job: &Job) -> Result<(), Fault> {
        let (table, recipe) = (&job.definition.table, job.recipe.clone().unwrap_or_default());
        self.target.begin()?;
        // First, so that a second applier waits or fails here, and not over the rows.
        self.target.record_load(table, &self.snapshot.position)?;
        self.target.build(&recipe.before_rows).map_err(not_created)?;
        let (slot, _) = self.target.bind(table)?;
        if job.fill == Fill::Replace {
            self.target.write(&[Step::Truncate { tables: vec![slot] }]).map_err(|failure| failure.fault)?;
        }
        if job.fill != Fill::Skip {
            self.copy_rows(index, table, slot, job.fill)?;
        }
        self.target.build(&recipe.after_rows).map_err(not_created)?;
        failpoint("load.before_commit");
        self.target.commit().inspect(|()| failpoint("load.after_commit"))
    }

    fn copy_rows(&mut self, index: usize, table: &Table, slot: Slot, fill: Fill) -> Result<(), Fault> {
        let request = RouteRequest::Copy { snapshot: self.snapshot.id, table: table.clone() };
        let mut stream = self.worker.wait(self.worker.peers.ask_source(&self.site.route, request))?;
        while let Some(packed) = self.worker.wait(stream.receiver.data())? {
            let chunk = Chunk::unpack(&packed, &mut self.decompressor)?;
            drop(packed);
            let rows: Vec<RowBuf<'_>> = chunk.rows(table.columns.len())?.into_iter().map(Into::into).collect();
            let count = rows.len() as u64;
            match fill {
                Fill::Merge => self.target.merge(slot, &rows)?,
                _ => self
                    .target
                    .write(&[Step::Set { table: slot, action: SetAction::Insert, rows }])
                    .map_err(|failure| failure.fault)?,
            }
            self.worker.status.update(|status| status.load[index].rows += count);
            failpoint("load.after_chunk");
        }
        Ok(())
    }
}
