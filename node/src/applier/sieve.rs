//! Writes changes of which some fail, for a route that settles collisions or parks what is refused.
//!
//! Each table's changes are folded a window at a time, behind a savepoint. A window that fails is halved
//! until the one change is found. So the outcome is that of writing them one by one, at about the speed of folding.

use super::collision;
use super::lot::{Ground, Note, Refusal, RowId, row_ids};
use super::tables::{Known, Tables};
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use trailgate_databases::{Target, WriteFault, is_about_row};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::{Fold, Folding, Slot, Step};
use trailgate_protocol::parked::Held;
use trailgate_protocol::record::{Change, unmapped};

/// After one failure, more are expected for this long.
const WARY_FOR: Duration = Duration::from_secs(10);

pub(super) struct Sieve {
    pub ground: Ground,
    parks: bool,
    troubled_at: Option<Instant>,
    /// How many changes to try at once, for each lane.
    windows: HashMap<Option<Slot>, usize>,
}

pub(super) struct Entry<'a> {
    /// Among the steps.
    pub index: usize,
    pub known: &'a Known,
    pub slot: Slot,
    pub change: Change<'a>,
    pub note: &'a Note<'a>,
}

enum Verdict {
    Free,
    /// Every row that it touches is held back already.
    Queued,
    /// It is parked, and holds back more rows.
    Holds(Held, Vec<RowId>),
}

impl Sieve {
    pub fn new(ground: Ground, parks: bool) -> Self {
        Self { ground, parks, troubled_at: None, windows: HashMap::default() }
    }

    /// Whether changes must come through here, even before one has failed.
    pub fn is_needed(&self) -> bool {
        self.ground.count > 0 || self.troubled_at.is_some_and(|at| at.elapsed() < WARY_FOR)
    }

    /// A cascade that the source does not log could not tell a parked row from one that is gone.
    pub fn may_park(&self, known: &Known) -> bool {
        self.parks && known.links.is_empty() && known.table.cascades.is_empty()
    }

    /// `steps` are one for each change, as are `notes`.
    pub fn write(
        &mut self,
        tables: &Tables,
        steps: &[Step<'_>],
        notes: &[Note<'_>],
        target: &mut dyn Target,
    ) -> Result<(), WriteFault> {
        let (mut lanes, anywhere) =
            (BTreeMap::<Option<Slot>, Vec<Entry<'_>>>::new(), |fault| WriteFault { step: usize::MAX, fault });
        for (index, (step, note)) in steps.iter().zip(notes).enumerate() {
            match step {
                &Step::Row { table: slot, change } => {
                    let known = tables.bound_at(slot).map_err(anywhere)?;
                    // Tables whose triggers fire keep their order among each other.
                    let lane = Some(slot).filter(|_| *known.folding() != Folding::Never);
                    lanes.entry(lane).or_default().push(Entry { index, known, slot, change, note });
                }
                other => {
                    self.write_lanes(std::mem::take(&mut lanes), target)?;
                    target
                        .write(std::slice::from_ref(other))
                        .map_err(|failure| WriteFault { step: index, ..failure })?;
                    let Step::Truncate { tables: emptied } = other else { continue };
                    emptied
                        .iter()
                        .try_for_each(|slot| self.ground.clear(tables.bound_at(*slot)?, target))
                        .map_err(anywhere)?;
                }
            }
        }
        self.write_lanes(lanes, target)
    }

    fn write_lanes(
        &mut self,
        lanes: BTreeMap<Option<Slot>, Vec<Entry<'_>>>,
        target: &mut dyn Target,
    ) -> Result<(), WriteFault> {
        let mut refusals = Vec::new();
        lanes.iter().try_for_each(|(lane, entries)| self.write_lane(*lane, entries, &mut refusals, target))?;
        refusals.sort_by_key(|refusal| refusal.entry.index);
        self.ground.park(&refusals, target)
    }

    fn verdict(&self, entry: &Entry<'_>) -> Verdict {
        let held = self.ground.held_in(entry.known);
        if held.is_none() && entry.note.unmapped.is_none() {
            return Verdict::Free;
        }
        let ids = row_ids(&entry.known.table, entry.change);
        match ids.iter().filter(|id| held.is_some_and(|held| held.contains(*id))).count() {
            _ if entry.note.unmapped.is_some() => Verdict::Holds(Held::Unmapped, ids),
            0 => Verdict::Free,
            all if all == ids.len() => Verdict::Queued,
            _ => Verdict::Holds(Held::Queued, ids),
        }
    }

    fn write_lane<'e>(
        &mut self,
        lane: Option<Slot>,
        mut rest: &'e [Entry<'e>],
        refusals: &mut Vec<Refusal<'e>>,
        target: &mut dyn Target,
    ) -> Result<(), WriteFault> {
        // `suspects` counts the next changes among which one is known to fail.
        let (mut window, mut suspects, mut since_failure) =
            (self.windows.get(&lane).copied().unwrap_or(usize::MAX), 0usize, 0);
        while let Some(first) = rest.first() {
            if let Verdict::Holds(state, ids) = self.verdict(first) {
                self.ground.hold(first.known, ids);
                refusals.push(Refusal { entry: first, state, fault: first.note.unmapped.map(unmapped) });
                (rest, suspects) = (&rest[1..], suspects.saturating_sub(1));
                continue;
            }
            let (mut fold, mut queued, mut taken) = (Fold::default(), Vec::new(), 0);
            let size = if suspects > 0 { suspects.div_ceil(2) } else { window };
            for entry in rest.iter().take(size) {
                match self.verdict(entry) {
                    Verdict::Free => fold.push(
                        entry.slot,
                        if size == 1 { &Folding::Never } else { entry.known.folding() },
                        entry.change,
                    ),
                    Verdict::Queued => queued.push(Refusal { entry, state: Held::Queued, fault: None }),
                    Verdict::Holds(..) => break,
                }
                taken += 1;
            }
            match if queued.len() < taken { target.attempt(&fold.finish()) } else { Ok(()) } {
                Ok(()) => {
                    refusals.append(&mut queued);
                    window = if suspects == 0 && taken == window { window.saturating_mul(2) } else { window };
                    (rest, suspects, since_failure) =
                        (&rest[taken..], suspects.saturating_sub(taken), since_failure + taken);
                }
                Err(fault) if size > 1 && !fault.is_transient() => suspects = taken,
                Err(fault) => {
                    let refusal =
                        self.settle(first, fault, target).map_err(|fault| WriteFault { step: first.index, fault })?;
                    refusals.extend(refusal);
                    (rest, suspects, window, since_failure) = (&rest[1..], 0, 1 + since_failure / 2, 0);
                }
            }
        }
        self.windows.insert(lane, window.max(since_failure / 2));
        Ok(())
    }

    /// Deals with the one change that has failed.
    fn settle<'e>(
        &mut self,
        entry: &'e Entry<'e>,
        fault: Fault,
        target: &mut dyn Target,
    ) -> Result<Option<Refusal<'e>>, Fault> {
        self.troubled_at = Some(Instant::now());
        match collision::settle(entry, fault, target) {
            Ok(()) => Ok(None),
            Err(fault) if is_about_row(&fault) && self.may_park(entry.known) => {
                self.ground.hold(entry.known, row_ids(&entry.known.table, entry.change));
                Ok(Some(Refusal { entry, state: Held::Failed, fault: Some(fault) }))
            }
            Err(fault) => Err(fault),
        }
    }
}
