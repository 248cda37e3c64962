//! Reads the trail a group at a time: as many whole transactions as are waiting, up to a budget.

use crate::clock;
use crate::manager::TargetSite;
use trailgate_protocol::batch::{Batch, Contents, Header};
use trailgate_protocol::encoding::Decompressor;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::{Checkpoint, Position, Stamp};
use trailgate_trail::{Reader, TrailError};

/// Shared by the routes that end at a node, down to a floor for each. A route holds two groups at most.
const GROUP_BYTES: usize = 20 << 20;
const LEAST_GROUP_BYTES: usize = 2 << 20;
/// What a change costs in memory while it is folded, beyond its own bytes.
const CHANGE_OVERHEAD_BYTES: usize = 128;
const PEER_CHANGE_OVERHEAD_BYTES: usize = 640;
const BATCH_OVERHEAD_BYTES: usize = 2048;

const REACHED: &str = "the route has come to where it was told to stop";

/// Why the next transaction is not taken.
pub(super) enum Hold {
    /// It was committed at this time, and its delay is not over.
    Delay(i64),
    Until(Fault),
}

pub fn has_reached_until(fault: &Fault) -> bool {
    fault.details().what == REACHED
}

pub(super) struct Intake<'a> {
    site: &'a TargetSite,
    reader: Reader,
    /// Read, but not part of the last group.
    peeked: Option<Batch>,
    decompressor: Decompressor,
    pub hold: Option<Hold>,
    /// Loads hold all up to here, so there is nothing to delay.
    first_load: Position,
}

/// Whole transactions never share a target transaction with the start of one that may yet be voided.
fn may_follow(last: &Header, next: &Header) -> bool {
    if last.end.is_some() { next.end.is_some() } else { next.part > 0 }
}

impl<'a> Intake<'a> {
    pub fn after(site: &'a TargetSite, checkpoint: &Checkpoint, first_load: Position) -> Result<Self, Fault> {
        Ok(Self {
            site,
            reader: super::read_after(site, checkpoint)?,
            peeked: None,
            decompressor: Decompressor::default(),
            hold: None,
            first_load,
        })
    }

    /// Whether the last group left some of the trail.
    pub fn has_more(&self) -> bool {
        self.peeked.is_some() && self.hold.is_none()
    }

    /// When the source committed the last that has been collected of the large transaction that is held.
    pub fn end_of_held(&mut self, committed: &Checkpoint) -> Result<Option<i64>, Fault> {
        while let Some(batch) = self.next_batch(committed)? {
            if let Some(end) = &batch.header().end {
                return Ok(end.last.as_ref().map(|last| last.unix_micros));
            }
        }
        Ok(None)
    }

    /// A damaged trail is fetched again from `committed`.
    pub fn gather(&mut self, committed: &Checkpoint) -> Result<Vec<Contents>, Fault> {
        let (route, mut group, mut bytes) = (&self.site.route, Vec::<Contents>::new(), 0);
        let budget = (GROUP_BYTES / self.site.routes_here.max(1)).max(LEAST_GROUP_BYTES);
        let overhead = if route.peering.is_some() { PEER_CHANGE_OVERHEAD_BYTES } else { CHANGE_OVERHEAD_BYTES };
        let (until, due) = (
            self.site.until.lock().clone(),
            clock::unix_micros().saturating_sub(route.delay.as_micros().try_into().unwrap_or(i64::MAX)),
        );
        if until.is_none() && matches!(self.hold, Some(Hold::Delay(committed_at)) if committed_at > due) {
            return Ok(group);
        }
        self.hold = None;
        while let Some(batch) = self.next_batch(committed)? {
            let header = batch.header();
            bytes += header.record_bytes as usize + header.changes as usize * overhead + BATCH_OVERHEAD_BYTES;
            if group.last().is_some_and(|last| bytes > budget || !may_follow(&last.header, header)) {
                self.peeked = Some(batch);
                break;
            }
            let mut contents = batch.unpack(&mut self.decompressor)?;
            route.source_column.iter().try_for_each(|column| column.add_to_batch(&mut contents))?;
            let is_held = |position: &str, unix_micros: i64| {
                let is_early = || unix_micros > due && position > self.first_load.as_str();
                position > committed.position().as_str()
                    && until.as_ref().map_or_else(is_early, |until| until.is_reached(position, unix_micros))
            };
            let held = if until.is_some() || !route.delay.is_zero() { contents.cut_before(is_held)? } else { None };
            let Some(Stamp { at, unix_micros }) = held else {
                group.push(contents);
                continue;
            };
            let is_new = contents.header.end.as_ref().is_some_and(|end| end.position > *committed.position());
            group.extend(is_new.then_some(contents));
            let reached = || {
                Fault::definite(REACHED)
                    .cause(format!("the next transaction has a change of {}", clock::show(unix_micros)))
                    .position(at)
            };
            self.hold = Some(until.map_or(Hold::Delay(unix_micros), |_| {
                Hold::Until(reached().remedy("`trailgate skip` shows it, and can pass over it"))
            }));
            self.peeked = Some(batch);
            break;
        }
        Ok(group)
    }

    fn next_batch(&mut self, committed: &Checkpoint) -> Result<Option<Batch>, Fault> {
        match self.peeked.take().map_or_else(|| self.reader.read(), |peeked| Ok(Some(peeked))) {
            Err(error @ (TrailError::Damaged { .. } | TrailError::Gone(_))) => {
                super::refetch_trail(self.site, committed)?;
                Err(Fault::transient("the collected trail is damaged, and will be fetched again").cause(error))
            }
            outcome => Ok(outcome?),
        }
    }
}
