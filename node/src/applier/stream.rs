//! Applies the trail: as many whole transactions as are waiting go into one transaction of the target.
//!
//! They are folded first. On any fault the group is rolled back and replayed in order, which either
//! succeeds or finds the exact row; then all that comes before that row's transaction is committed.

use super::group::{Failure, Group, Mode};
use super::tables::Tables;
use crate::load;
use crate::manager::{TargetSite, Worker};
use crate::telemetry::of_batch;
use std::time::{Duration, Instant};
use tokio::sync::watch;
use trailgate_databases::{LoadedTable, Target};
use trailgate_protocol::batch::{Batch, Contents, Header};
use trailgate_protocol::encoding::Decompressor;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::gate::Gate;
use trailgate_protocol::link::Catalog;
use trailgate_protocol::position::Checkpoint;
use trailgate_protocol::status::State;
use trailgate_trail::failpoint::failpoint;
use trailgate_trail::{Reader, TrailError};

/// Shared by the routes that end at a node, down to a floor for each.
const GROUP_BYTES: usize = 20 << 20;
const LEAST_GROUP_BYTES: usize = 2 << 20;
/// What a change costs in memory while it is folded, beyond its own bytes.
const CHANGE_OVERHEAD_BYTES: usize = 128;
const BATCH_OVERHEAD_BYTES: usize = 2048;
/// An unfinished transaction holds locks on the target, so it is given up when its source falls silent.
const STALL: Duration = Duration::from_secs(20);
const ASK_SOURCE_EVERY: Duration = Duration::from_millis(200);

pub(super) struct Streamer<'a> {
    site: &'a TargetSite,
    worker: &'a Worker,
    target: &'a mut dyn Target,
    tables: Tables,
    committed: Checkpoint,
    reader: Reader,
    appended: watch::Receiver<()>,
    /// Read, but not part of the last group.
    peeked: Option<Batch>,
    gate: Gate,
    mode: Mode,
    /// The changes written so far, while the target has a transaction open.
    uncommitted: Option<u64>,
    /// When to ask the source for its tables, while that is due.
    plan_at: Option<Instant>,
    decompressor: Decompressor,
}

/// Whole transactions never share a target transaction with the start of one that may yet be voided.
fn may_follow(last: &Header, next: &Header) -> bool {
    if last.end.is_some() { next.end.is_some() } else { next.part > 0 }
}

impl<'a> Streamer<'a> {
    pub fn new(
        site: &'a TargetSite,
        worker: &'a Worker,
        target: &'a mut dyn Target,
        committed: Checkpoint,
        loaded: Vec<LoadedTable>,
        is_planned: bool,
    ) -> Result<Self, Fault> {
        Ok(Self {
            site,
            worker,
            target,
            tables: Tables::new(loaded),
            appended: site.trail.watch(),
            reader: super::read_after(site, &committed)?,
            peeked: None,
            gate: Gate::new(committed.bookmark.clone()),
            committed,
            mode: Mode::Folded,
            uncommitted: None,
            plan_at: (!is_planned).then(Instant::now),
            decompressor: Decompressor::default(),
        })
    }

    /// Returns with the source's tables, when some may need loading.
    pub fn run(mut self) -> Result<Catalog, Fault> {
        self.report(0);
        loop {
            self.worker.cancel.check()?;
            if self.uncommitted.is_none()
                && self.mode == Mode::Folded
                && self.plan_at.is_some_and(|at| at <= Instant::now())
            {
                match load::fetch_catalog(self.site, self.worker, false) {
                    Err(fault) if fault.is_transient() => self.plan_at = Some(Instant::now() + ASK_SOURCE_EVERY),
                    outcome => return outcome,
                }
            }
            let group = self.gather()?;
            if group.is_empty() {
                self.idle()?;
            } else if let Err(failure) = self.apply(&group) {
                self.recover(failure)?;
            }
        }
    }

    fn report(&self, changes: u64) {
        let state = match self.plan_at {
            Some(_) => State::Waiting,
            None if *self.committed.position() < self.tables.last_load => State::Loading,
            None => State::Running,
        };
        self.worker.status.advance(state, &self.committed.history, Some(&self.committed.bookmark), changes);
    }

    fn gather(&mut self) -> Result<Vec<Contents>, Fault> {
        let (mut group, mut bytes) = (Vec::<Contents>::new(), 0);
        let budget = (GROUP_BYTES / self.site.routes_here.max(1)).max(LEAST_GROUP_BYTES);
        while let Some(batch) = self.next_batch()? {
            let header = batch.header();
            bytes +=
                header.record_bytes as usize + header.changes as usize * CHANGE_OVERHEAD_BYTES + BATCH_OVERHEAD_BYTES;
            if group.last().is_some_and(|last| bytes > budget || !may_follow(&last.header, header)) {
                self.peeked = Some(batch);
                break;
            }
            group.push(batch.unpack(&mut self.decompressor)?);
        }
        Ok(group)
    }

    fn next_batch(&mut self) -> Result<Option<Batch>, Fault> {
        match self.peeked.take().map_or_else(|| self.reader.read(), |peeked| Ok(Some(peeked))) {
            Err(error @ (TrailError::Damaged { .. } | TrailError::Gone(_))) => {
                super::refetch_trail(self.site, &self.committed)?;
                Err(Fault::transient("the collected trail is damaged, and will be fetched again").cause(error))
            }
            outcome => Ok(outcome?),
        }
    }

    /// Returns whether anything was appended in time.
    fn wait_for_trail(&mut self, patience: Duration) -> Result<bool, Fault> {
        self.worker.wait(async { Ok(tokio::time::timeout(patience, self.appended.changed()).await.is_ok()) })
    }

    fn idle(&mut self) -> Result<(), Fault> {
        if self.uncommitted.is_none() {
            return self.wait_for_trail(if self.plan_at.is_some() { ASK_SOURCE_EVERY } else { STALL }).map(drop);
        }
        if self.wait_for_trail(STALL)? {
            return Ok(());
        }
        tracing::warn!("the rest of a large transaction has not come; it will be applied when it is whole");
        self.start_over()?;
        while self.site.trail.standing().is_some_and(|own| own.reached.position() == self.committed.position()) {
            self.wait_for_trail(STALL)?;
        }
        Ok(())
    }

    fn rollback(&mut self) -> Result<(), Fault> {
        self.gate = Gate::new(self.committed.bookmark.clone());
        self.uncommitted.take().map_or(Ok(()), |_| self.target.rollback())
    }

    /// Goes back to the checkpoint, in the target and in the trail.
    fn start_over(&mut self) -> Result<(), Fault> {
        self.rollback()?;
        self.peeked = None;
        self.reader = super::read_after(self.site, &self.committed)?;
        Ok(())
    }

    fn apply(&mut self, group: &[Contents]) -> Result<(), Failure> {
        let (Some(first), Some(last)) = (group.first(), group.last()) else { return Ok(()) };
        let _span = of_batch(tracing::debug_span!("apply", batches = group.len()), last.header.id).entered();
        let after = self.committed.position().clone();
        let whole = |fault: Fault| Failure { fault, after: after.clone() };
        if first.header.part == 0 {
            self.rollback().and_then(|()| self.target.begin()).map_err(whole)?;
        }
        let changes = self.uncommitted.get_or_insert(0);
        let (route, target) = (&self.site.route, &mut *self.target);
        let written =
            Group { route, target, tables: &mut self.tables, gate: &mut self.gate, mode: &self.mode }.write(group)?;
        *changes += written.changes;
        if written.found_new_table {
            self.plan_at.get_or_insert_with(Instant::now);
        }
        if last.header.end.is_some() { self.commit().map_err(whole) } else { Ok(()) }
    }

    fn commit(&mut self) -> Result<(), Fault> {
        let reached = Checkpoint { history: self.committed.history.clone(), bookmark: self.gate.passed().clone() };
        if reached.position() == self.committed.position() {
            return self.rollback();
        }
        self.target.move_checkpoint(Some(&self.committed), &reached)?;
        failpoint("applier.before_commit");
        self.target.commit()?;
        failpoint("applier.after_commit");
        self.site.applied.send_replace(Some(reached.position().clone()));
        self.committed = reached;
        let changes = self.uncommitted.take().unwrap_or(0);
        self.report(changes);
        match &self.mode {
            Mode::Ordered { through } if self.committed.position() >= through => self.mode = Mode::Folded,
            Mode::UpTo(last) if self.committed.position() >= last => {
                self.mode = Mode::Ordered { through: last.clone() };
                self.start_over()?;
            }
            _ => {}
        }
        Ok(())
    }

    fn recover(&mut self, Failure { fault, after }: Failure) -> Result<(), Fault> {
        if fault.is_transient() {
            return Err(fault);
        }
        let through = self.gate.passed().position.clone();
        self.start_over()?;
        // What looks like bad data may be the work of a second applier, or of a commit whose reply was lost.
        if self.target.progress()?.checkpoint.as_ref() != Some(&self.committed) {
            return Err(Fault::transient("the target's checkpoint moved under this applier"));
        }
        self.mode = match self.mode {
            Mode::Folded => {
                tracing::debug!("replaying in order: {fault}");
                Mode::Ordered { through }
            }
            _ if after > *self.committed.position() => Mode::UpTo(after),
            _ => return Err(fault),
        };
        Ok(())
    }
}
