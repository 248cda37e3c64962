//! Applies the trail: as many whole transactions as are waiting go into one transaction of the target.
//!
//! They are folded first. On any fault the group is rolled back and replayed in order, which either
//! succeeds or finds the exact row; then all that comes before that row's transaction is committed.

use super::ahead::{Ahead, Folded};
use super::group::{Failure, Group, Hand, Mode, Written, mark};
use super::intake::{Hold, Intake};
use super::lot::Ground;
use super::mirror::Mirror;
use super::peer_tables::PeerTables;
use super::resolver::Resolver;
use super::sieve::Sieve;
use super::tables::Tables;
use crate::load;
use crate::manager::{TargetSite, Worker, pause_after};
use crate::peers::{self, Patience, Turn};
use crate::telemetry::of_batch;
use std::time::{Duration, Instant};
use tokio::sync::watch;
use trailgate_databases::{LoadedTable, Target};
use trailgate_protocol::batch::Contents;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::gate::Gate;
use trailgate_protocol::link::{Catalog, Start};
use trailgate_protocol::position::{Checkpoint, Position};
use trailgate_protocol::status::State;
use trailgate_trail::failpoint::failpoint;

/// An unfinished transaction holds locks on the target, so it is given up when its source falls silent.
const STALL: Duration = Duration::from_secs(20);
/// A delayed route applies what has come due this often, and looks this seldom when nothing has.
const LEAST_DELAY_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_DELAY_PAUSE: Duration = Duration::from_secs(1);
/// After a race with the application, a peer locks its keys before it looks at them, for this long.
const LOCK_KEYS_FOR: Duration = Duration::from_secs(10);

/// What a route between peers needs besides.
struct Peer<'a> {
    group: &'a peers::Group,
    tables: PeerTables,
    /// Held while the target has a transaction open.
    turn: Option<Turn>,
    raced_at: Option<Instant>,
    patience: Patience,
}

pub(super) struct Streamer<'a> {
    site: &'a TargetSite,
    worker: &'a Worker,
    target: &'a mut dyn Target,
    tables: Tables,
    sieve: Sieve,
    peer: Option<Peer<'a>>,
    committed: Checkpoint,
    intake: Intake<'a>,
    appended: watch::Receiver<()>,
    gate: Gate,
    mode: Mode,
    /// The changes written so far, while the target has a transaction open.
    uncommitted: Option<u64>,
    /// While the source is to be asked for its tables: since when, and when next.
    plan: Option<(Instant, Instant)>,
    /// Where the source's trail ended when it was last asked.
    planned_at: Option<Position>,
}

impl Peer<'_> {
    fn locks_keys(&self) -> bool {
        self.raced_at.is_some_and(|at| at.elapsed() < LOCK_KEYS_FOR)
    }
}

impl<'a> Streamer<'a> {
    pub fn new(
        site: &'a TargetSite,
        group: Option<&'a peers::Group>,
        worker: &'a Worker,
        target: &'a mut dyn Target,
        committed: Checkpoint,
        loaded: Vec<LoadedTable>,
        planned_at: Option<Position>,
    ) -> Result<Self, Fault> {
        let (tables, sieve) = (Tables::new(&site.route, loaded), Sieve::new(Ground::read(target)?, site.route.parks));
        Ok(Self {
            site,
            worker,
            target,
            sieve,
            peer: group.map(|group| Peer {
                group,
                tables: PeerTables::default(),
                turn: None,
                raced_at: None,
                patience: Patience::default(),
            }),
            appended: site.trail.watch(),
            intake: Intake::after(site, &committed, tables.first_load())?,
            tables,
            gate: Gate::new(committed.bookmark.clone()),
            committed,
            mode: Mode::Folded,
            uncommitted: None,
            plan: planned_at.is_none().then(|| (Instant::now(), Instant::now())),
            planned_at,
        })
    }

    /// Returns with the source's tables, when some may need loading.
    pub fn run(mut self) -> Result<Catalog, Fault> {
        self.report(0);
        loop {
            self.worker.cancel.check()?;
            if self.uncommitted.is_none()
                && self.mode == Mode::Folded
                && let Some((since, next)) = self.plan.as_mut().filter(|(_, next)| *next <= Instant::now())
            {
                // What is wrong with the source's tables now does not concern a route that is kept in the past.
                let is_kept_behind = !self.site.route.delay.is_zero() || self.site.until.lock().is_some();
                match load::fetch_catalog(self.site, self.worker, Start::Known) {
                    Err(fault) if fault.is_transient() || is_kept_behind => {
                        *next = Instant::now() + pause_after(*since);
                        self.worker.status.set(State::Waiting, Some(fault));
                    }
                    outcome => return outcome,
                }
            }
            let group = self.intake.gather(&self.committed)?;
            if group.is_empty() {
                self.idle()?;
            } else if group.iter().any(|batch| self.must_plan_before(batch)) {
                self.rollback()?;
                return self.worker.insist(|| load::fetch_catalog(self.site, self.worker, Start::Known));
            } else if let Err(failure) = self.apply_on(group) {
                self.recover(failure)?;
            }
        }
    }

    /// The route that closes a ring has no load to make up for a new table's changes that it passed over.
    fn must_plan_before(&self, batch: &Contents) -> bool {
        self.site.route.place.closes_ring
            && Some(&batch.header.after.position) >= self.planned_at.as_ref()
            && batch.tables.iter().any(|table| self.tables.is_new(&self.tables.mention(table)))
    }

    fn report(&self, changes: u64) {
        let state = match self.plan {
            Some(_) => State::Waiting,
            None if *self.committed.position() < self.tables.last_load => State::Loading,
            None => State::Running,
        };
        self.worker.status.advance(state, &self.committed.history, Some(&self.committed.bookmark), changes);
        self.worker.status.update(|status| status.parked = self.sieve.ground.count);
    }

    /// Returns whether anything was appended in time.
    fn wait_for_trail(&mut self, patience: Duration) -> Result<bool, Fault> {
        self.worker.wait(async { Ok(tokio::time::timeout(patience, self.appended.changed()).await.is_ok()) })
    }

    /// Waits a little for a transaction's delay to end. No locks are held meanwhile.
    fn await_delay(&mut self, mut committed_at: i64) -> Result<(), Fault> {
        if self.uncommitted.is_some() {
            committed_at = self.intake.end_of_held(&self.committed)?.unwrap_or(0).max(committed_at);
            self.start_over()?;
        }
        self.intake.hold = Some(Hold::Delay(committed_at));
        let waited =
            Duration::from_micros(crate::clock::unix_micros().saturating_sub(committed_at).max(0).unsigned_abs());
        self.worker
            .cancel
            .pause(self.site.route.delay.saturating_sub(waited).clamp(LEAST_DELAY_PAUSE, LONGEST_DELAY_PAUSE));
        Ok(())
    }

    fn idle(&mut self) -> Result<(), Fault> {
        match self.intake.hold.take() {
            Some(Hold::Until(fault)) => return self.rollback().and(Err(fault)),
            Some(Hold::Delay(committed_at)) => return self.await_delay(committed_at),
            None => {}
        }
        if self.uncommitted.is_none() {
            return self.wait_for_trail(self.plan.map_or(STALL, |(since, _)| pause_after(since))).map(drop);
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
        let _turn = self.peer.as_mut().and_then(|peer| peer.turn.take());
        self.uncommitted.take().map_or(Ok(()), |_| self.target.rollback())?;
        if self.sieve.ground.is_changed {
            self.sieve.ground = Ground::read(self.target)?;
        }
        Ok(())
    }

    fn begin(&mut self) -> Result<(), Fault> {
        self.rollback()?;
        if let Some(peer) = &mut self.peer {
            peer.turn = Some(peer.group.turn(self.worker)?);
            peer.patience.attempt(peer.group, self.site);
        }
        self.target.begin()?;
        self.uncommitted = Some(0);
        self.peer.as_mut().map_or(Ok(()), |peer| peer.tables.enter(peer.group, self.target))
    }

    /// Goes back to the checkpoint, in the target and in the trail.
    fn start_over(&mut self) -> Result<(), Fault> {
        self.rollback()?;
        self.intake = Intake::after(self.site, &self.committed, self.tables.first_load())?;
        Ok(())
    }

    /// Whether to fold the next group while the target writes this one. A peer weighs its changes against
    /// what the target holds, and so cannot.
    fn looks_ahead(&self) -> bool {
        let is_plain = self.peer.is_none() && !self.site.route.place.closes_ring;
        is_plain
            && self.mode == Mode::Folded
            && self.plan.is_none()
            && self.intake.has_more()
            && !self.worker.cancel.is_cancelled()
    }

    /// Applies `group`, and those that follow for as long as there is a backlog.
    fn apply_on(&mut self, mut group: Vec<Contents>) -> Result<(), Failure> {
        if self.mode == Mode::Folded && self.sieve.is_needed() {
            self.mode = Mode::Ordered { through: self.committed.position().clone() };
        }
        if !self.looks_ahead() {
            return self.apply(&group);
        }
        // A fold borrows its batches, so two buffers take turns.
        let mut other = Vec::new();
        let mut ahead = Ahead::fold(&self.site.route, &mut self.tables, &self.gate, &group);
        loop {
            let Some(next) = self.apply_ahead(ahead, &mut other)? else { return Ok(()) };
            let Some(next) = self.apply_ahead(next, &mut group)? else { return Ok(()) };
            ahead = next;
        }
    }

    /// Returns the next group, if that has been read into `buffer` meanwhile.
    fn apply_ahead<'n>(
        &mut self,
        group: Ahead<'_>,
        buffer: &'n mut Vec<Contents>,
    ) -> Result<Option<Ahead<'n>>, Failure> {
        buffer.clear();
        let Some(Folded { steps, path, written, gate }) = group.folded else {
            return self.apply(group.batches).map(|()| None);
        };
        let (mut next, looks_ahead) = (None, self.looks_ahead());
        self.within_transaction(group.batches, |streamer| {
            let Self { site, target, tables, intake, committed, .. } = streamer;
            streamer.gate = gate;
            let (route, gate) = (&site.route, &streamer.gate);
            let fold_next = || {
                let buffer = buffer;
                *buffer = intake.gather(committed)?;
                Ok(Ahead::fold(route, tables, gate, buffer))
            };
            let outcome = std::thread::scope(|threads| {
                let folding = looks_ahead.then(|| threads.spawn(fold_next));
                if written.changes > 0 {
                    mark(route, path, *target)?;
                    target.write(&steps).map_err(|failure| failure.fault)?;
                }
                let folded =
                    folding.map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
                folded.transpose().map(|folded| next = folded)
            });
            outcome.map(|()| written).map_err(|fault| Failure { fault, after: committed.position().clone() })
        })?;
        Ok(next)
    }

    fn apply(&mut self, group: &[Contents]) -> Result<(), Failure> {
        self.within_transaction(group, |streamer| {
            let Self { site, target, tables, peer, gate, mode, sieve, .. } = streamer;
            let (route, is_ordered) = (&site.route, *mode != Mode::Folded);
            let reader = Group { route, target: Hand(Some(&mut **target)), gate, mode };
            match peer {
                None if is_ordered && (route.parks || route.mappings.allow_collisions() || sieve.is_needed()) => {
                    reader.write(group, &mut Mirror::sifting(route, tables, sieve))
                }
                None => reader.write(group, &mut Mirror::new(route, tables, is_ordered)),
                Some(peer) => {
                    let locks = peer.locks_keys();
                    reader.write(group, &mut Resolver::new(route, &mut peer.tables, is_ordered, locks))
                }
            }
        })
    }

    /// Begins if the group starts a transaction, has `write` write it, and commits if it ends one.
    fn within_transaction(
        &mut self,
        group: &[Contents],
        write: impl FnOnce(&mut Self) -> Result<Written, Failure>,
    ) -> Result<(), Failure> {
        let (Some(first), Some(last)) = (group.first(), group.last()) else { return Ok(()) };
        let _span = of_batch(tracing::debug_span!("apply", batches = group.len()), last.header.id).entered();
        let after = self.committed.position().clone();
        let whole = |fault: Fault| Failure { fault, after: after.clone() };
        if first.header.part == 0 {
            self.begin().map_err(whole)?;
        }
        self.uncommitted.get_or_insert(0);
        let written = write(self)?;
        *self.uncommitted.get_or_insert(0) += written.changes;
        if written.found_new_table {
            self.plan.get_or_insert_with(|| (Instant::now(), Instant::now()));
        }
        if last.header.end.is_some() { self.commit().map_err(whole) } else { Ok(()) }
    }

    fn commit(&mut self) -> Result<(), Fault> {
        let reached = Checkpoint { history: self.committed.history.clone(), bookmark: self.gate.passed().clone() };
        if reached.position() == self.committed.position() {
            if matches!(&self.mode, Mode::Ordered { through } if through == reached.position())
                && self.sieve.is_needed()
            {
                self.mode = Mode::Folded;
            }
            return self.rollback();
        }
        self.target.move_checkpoint(Some(&self.committed), &reached)?;
        failpoint("applier.before_commit");
        self.target.commit()?;
        failpoint("applier.after_commit");
        self.site.applied.send_replace(Some(reached.position().clone()));
        (self.committed, self.sieve.ground.is_changed) = (reached, false);
        let changes = self.uncommitted.take().unwrap_or(0);
        if let Some(peer) = &mut self.peer {
            peer.group.committed(changes);
            (peer.turn, peer.patience) = (None, Patience::default());
        }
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
        self.mode = match (&self.mode, &mut self.peer) {
            (Mode::Folded, Some(peer)) if !peer.locks_keys() => {
                tracing::debug!("trying again with the keys locked: {fault}");
                peer.raced_at = Some(Instant::now());
                Mode::Folded
            }
            (Mode::Folded, _) => {
                tracing::debug!("replaying in order: {fault}");
                Mode::Ordered { through }
            }
            _ if after > *self.committed.position() => Mode::UpTo(after),
            (_, Some(peer)) if fault.details().recovery == Recovery::Start => {
                peer.patience.wait_for_others(peer.group, self.site, self.worker, fault)?;
                Mode::Folded
            }
            _ => return Err(fault),
        };
        Ok(())
    }
}
