//! The target's side of a load.

use super::plan::{Fill, Job, check_distinct, parents_first, plan, stale_children};
use crate::manager::{TargetSite, Worker};
use parking_lot::Mutex;
use std::collections::HashSet;
use std::time::Instant;
use trailgate_config::LoadMode;
use trailgate_databases::{Progress, Target};
use trailgate_protocol::chunk::{Chunk, Form};
use trailgate_protocol::custody::CustodyError;
use trailgate_protocol::encoding::Decompressor;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::fold::{SetAction, Slot, Step};
use trailgate_protocol::link::{Catalog, RouteRequest, SnapshotHandle, Start};
use trailgate_protocol::peers::Spellings;
use trailgate_protocol::position::Checkpoint;
use trailgate_protocol::row::RowBuf;
use trailgate_protocol::schema::{Table, TableName};
use trailgate_protocol::source_column::SourceColumn;
use trailgate_protocol::status::{State, TableLoad};
use trailgate_trail::failpoint::failpoint;

pub fn fetch_catalog(site: &TargetSite, worker: &Worker, start: Start) -> Result<Catalog, Fault> {
    worker.ask(&site.route, RouteRequest::Catalog { start })
}

pub struct Loader<'a> {
    pub site: &'a TargetSite,
    pub worker: &'a Worker,
    pub target: &'a mut dyn Target,
}

impl Loader<'_> {
    /// Checks every table, gives a fresh route its checkpoint, and returns that and the tables to copy.
    pub fn prepare(&mut self, progress: &Progress, catalog: Option<Catalog>) -> Result<(Checkpoint, Vec<Job>), Fault> {
        let is_fresh = progress.checkpoint.is_none();
        if is_fresh && progress.tables.iter().any(|loaded| loaded.position.is_some()) {
            return Err(Fault::broken_history("the route's checkpoint is gone from the target"));
        }
        let (site, route) = (self.site, &self.site.route);
        let start = match route.load {
            _ if !is_fresh => Start::Known,
            LoadMode::None => Start::Kept,
            _ => Start::Head,
        };
        let fetch = || self.worker.insist(|| fetch_catalog(site, self.worker, start));
        let Catalog { source_identity, start, tables, .. } = catalog.filter(|_| !is_fresh).map_or_else(fetch, Ok)?;
        check_distinct(&source_identity, self.target)?;
        if progress.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.history != start.history) {
            return Err(CustodyError::OtherHistory.into());
        }
        let offered: HashSet<_> = tables.iter().map(|definition| definition.table.name.clone()).collect();
        let _creating = site.creating.lock();
        let stale = stale_children(&tables, progress);
        let is_resync = progress.tables.iter().any(|loaded| loaded.position.is_none());
        if let Some(merged) = stale.first().filter(|_| route.load == LoadMode::Merge && !is_resync) {
            let fault = Fault::new(
                Recovery::Resync,
                "a table was merged before a table that cascades into it, and has missed that one's changes",
            );
            return Err(fault
                .table(&merged.name)
                .remedy("save the rows that only the target has, since copying it again replaces them"));
        } else if !stale.is_empty() {
            self.target.begin()?;
            stale.iter().try_for_each(|table| self.target.mark_for_reload(table))?;
            self.target.commit()?;
        }
        let progress = &if stale.is_empty() { progress.clone() } else { self.target.progress()? };
        let mut jobs = plan(route, tables, progress, self.target).into_iter().collect::<Result<Vec<_>, _>>()?;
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
        self.provide(&jobs)?;

        // A table that other routes may fill too must be there for them, whatever becomes of this load.
        let (is_shared, starts_here) =
            (!route.place.shares_target_with.is_empty(), is_fresh || route.place.closes_ring);
        for job in jobs.iter_mut().filter(|job| is_shared || (starts_here && job.fill == Fill::Skip)) {
            let Some(recipe) = job.recipe.take() else { continue };
            self.target.begin()?;
            self.target.build(&[recipe.before_rows, recipe.after_rows].concat()).map_err(not_created)?;
            self.target.capture_created(&job.definition.table.name)?;
            self.target.commit()?;
        }
        let checkpoint = progress.checkpoint.clone().unwrap_or(start);
        let skipped: Vec<Job> = jobs.extract_if(.., |job| starts_here && job.fill == Fill::Skip).collect();
        if is_fresh || !skipped.is_empty() {
            self.target.begin()?;
            skipped.iter().try_for_each(|job| self.target.record_load(&job.definition.table, checkpoint.position()))?;
            if is_fresh {
                self.target.move_checkpoint(None, &checkpoint)?;
            }
            self.target.commit()?;
        }
        Ok((checkpoint, jobs))
    }

    /// Creates the types, sequences and schemas that missing tables need.
    pub fn provide(&mut self, jobs: &[Job]) -> Result<(), Fault> {
        let mut seen = HashSet::new();
        let needs = jobs.iter().flat_map(|job| &job.recipe).flat_map(|recipe| &recipe.needs);
        let needs: Vec<_> = needs.filter(|need| seen.insert(&need.exists)).cloned().collect();
        if needs.is_empty() { Ok(()) } else { self.target.provide(&needs).map_err(not_created) }
    }

    /// Copies tables, several at once.
    pub fn copy(&mut self, jobs: Vec<Job>) -> Result<(), Fault> {
        let lanes = (self.target.load_lanes() / (1 + self.site.route.place.shares_target_with.len())).max(1);
        let (has_parking, mappings) = (self.target.has_parking()?, &self.site.route.mappings);
        self.copy_with(jobs, lanes, |lane, job| {
            // First, so that a second applier waits or fails here, and not over the rows.
            lane.target.record_load(&job.definition.table, &lane.snapshot.position)?;
            // The copy has all that they would have done, unless they are themselves the record.
            if has_parking && !mappings.behind(&job.definition.table).is_some_and(|mapping| mapping.is_history()) {
                lane.target.discard_table(&crate::applier::table_id(&job.definition.table.name))?;
            }
            lane.fill(job, |_, _| Ok(()))?;
            job.recipe.iter().try_for_each(|_| lane.target.capture_created(&job.definition.table.name))
        })
    }

    /// Has `load` do each job in a transaction of its own, from one snapshot and the largest first.
    pub fn copy_with(
        &mut self,
        mut jobs: Vec<Job>,
        lanes: usize,
        load: impl Fn(&mut Lane<'_>, &Job) -> Result<(), Fault> + Sync,
    ) -> Result<(), Fault> {
        if jobs.is_empty() {
            return Ok(());
        }
        jobs.sort_by_key(|job| std::cmp::Reverse(job.definition.estimated_rows));
        let has_cascades = jobs.iter().any(|job| !job.definition.table.cascades.is_empty());
        let (jobs, lanes) = if has_cascades { (parents_first(jobs), 1) } else { (jobs, lanes) };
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
                    index: 0,
                    decompressor: Decompressor::default(),
                };
                std::iter::from_fn(|| queue.lock().next()).try_for_each(|(index, job)| lane.load(index, job, &load))
            });
            if let Err(fault) = outcome {
                first_fault.lock().get_or_insert(fault);
                // The applier is about to end in any case, so the other lanes need not finish.
                worker.cancel.cancel();
            }
        };
        std::thread::scope(|threads| (0..lanes.min(jobs.len())).for_each(|_| drop(threads.spawn(lane))));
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

pub struct Lane<'a> {
    site: &'a TargetSite,
    worker: &'a Worker,
    pub target: &'a mut dyn Target,
    pub snapshot: &'a SnapshotHandle,
    /// Of the current job.
    index: usize,
    decompressor: Decompressor,
}

impl Lane<'_> {
    fn load(
        &mut self,
        index: usize,
        job: &Job,
        load: &impl Fn(&mut Lane<'_>, &Job) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let table = &job.definition.table;
        let _span = tracing::debug_span!("load", table = %table.name).entered();
        self.index = index;
        self.target.begin().and_then(|()| load(self, job)).map_err(|fault| {
            match job.recipe.as_ref().is_some_and(|recipe| !recipe.before_rows.is_empty()) && fault.details().column.is_some() && fault.details().key.is_some() {
                // The table was rolled back with its rows, so there is nothing to alter.
                true => fault.instead("under [flows.FLOW.table.NAME], give the column a `type` that holds the value or an `on_invalid`, and restart the node"),
                false => fault,
            }
            .table(&table.name)
        })?;
        failpoint("load.before_commit");
        self.target.commit().map_err(|fault| fault.table(&table.name))?;
        failpoint("load.after_commit");
        self.worker.status.update(|status| status.load[index].done = true);
        Ok(())
    }

    /// Creates and fills the table. `check` sees it before any row is touched.
    pub fn fill(
        &mut self,
        job: &Job,
        check: impl FnOnce(&mut dyn Target, Slot) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let (route, table, recipe) = (&self.site.route, &job.definition.table, job.recipe.clone().unwrap_or_default());
        self.target.mark(&route.place.load_path.iter().map(String::as_str).collect::<Vec<_>>())?;
        self.target.build(&recipe.before_rows).map_err(not_created)?;
        let (slot, _) = self.target.bind(table)?;
        check(self.target, slot)?;
        if job.fill == Fill::Replace {
            self.target.write(&[Step::Truncate { tables: vec![slot] }]).map_err(|failure| failure.fault)?;
        }
        if job.fill != Fill::Skip {
            let own = route.source_column.as_ref().map(|_| SourceColumn::remove_from(table));
            self.copy_rows(own.as_ref().unwrap_or(table), slot, job.fill, None)?;
        }
        self.target.build(&recipe.after_rows).map_err(not_created)?;
        self.target.mark(&[])
    }

    /// `table` is the source's. `landing` is given for versions: it is this peer's table of them.
    pub fn copy_rows(
        &mut self,
        table: &Table,
        slot: Slot,
        fill: Fill,
        landing: Option<&TableName>,
    ) -> Result<(), Fault> {
        let Self { site, worker, target, snapshot, index, decompressor } = self;
        let (route, are_counted) = (&site.route, landing.is_none());
        let own = if route.peering.is_some() { target.describe(landing.unwrap_or(&table.name))? } else { None };
        let spellings = own.map(|own| Spellings::new(table, &own.table)).unwrap_or_default();
        let is_as_it_was =
            fill != Fill::Merge && !table.is_shaped() && route.source_column.is_none() && spellings.are_free();
        let native = is_as_it_was.then(|| target.native_load(slot)).flatten();
        let form = if native.is_some() { Form::Native } else { Form::Cells };
        let request = RouteRequest::Copy { snapshot: snapshot.id, table: table.clone().into(), form };
        let (mut stream, mut count) = (worker.wait(worker.peers.ask_source(route, request))?, None);
        let mut next = || {
            if let Some(count) = count.take() {
                worker.status.update(|status| status.load[*index].rows += if are_counted { count } else { 0 });
                failpoint("load.after_chunk");
            }
            let Some(packed) = worker.wait(stream.receiver.data())? else { return Ok(None) };
            Ok(Some(Chunk::unpack(&packed, decompressor).inspect(|chunk| count = Some(chunk.count))?))
        };
        if let Some(mut native) = native {
            return native.insert(&mut next).map_err(|fault| super::explain_clash(route, fault));
        }
        drop(native);
        while let Some(chunk) = next()? {
            let own = |row| route.source_column.as_ref().map_or(RowBuf::from(row), |column| column.add_to_row(row));
            let mut rows: Vec<RowBuf<'_>> = chunk.rows(table.columns.len())?.into_iter().map(own).collect();
            match are_counted {
                true => rows.iter().try_for_each(|row| spellings.check(table, row.row()))?,
                // The tombstone of a misspelt key must not land on the key that is spelt right.
                false => rows.retain(|row| spellings.check(table, row.row()).is_ok()),
            }
            match fill {
                Fill::Merge => target.merge(slot, &rows)?,
                _ => target
                    .write(&[Step::Set { table: slot, action: SetAction::Insert, rows }])
                    .map_err(|failure| super::explain_clash(route, failure.fault))?,
            }
        }
        Ok(())
    }
}
