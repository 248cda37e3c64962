//! Reads the trail a group at a time: as many whole transactions as are waiting, up to a budget.

use crate::manager::TargetSite;
use trailgate_protocol::batch::{Batch, Contents, Header};
use trailgate_protocol::encoding::Decompressor;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::Checkpoint;
use trailgate_trail::{Reader, TrailError};

/// Shared by the routes that end at a node, down to a floor for each. A route holds two groups at most.
const GROUP_BYTES: usize = 20 << 20;
const LEAST_GROUP_BYTES: usize = 2 << 20;
/// What a change costs in memory while it is folded, beyond its own bytes.
const CHANGE_OVERHEAD_BYTES: usize = 128;
const PEER_CHANGE_OVERHEAD_BYTES: usize = 640;
const BATCH_OVERHEAD_BYTES: usize = 2048;

pub(super) struct Intake<'a> {
    site: &'a TargetSite,
    reader: Reader,
    /// Read, but not part of the last group.
    peeked: Option<Batch>,
    decompressor: Decompressor,
}

/// Whole transactions never share a target transaction with the start of one that may yet be voided.
fn may_follow(last: &Header, next: &Header) -> bool {
    if last.end.is_some() { next.end.is_some() } else { next.part > 0 }
}

impl<'a> Intake<'a> {
    pub fn after(site: &'a TargetSite, checkpoint: &Checkpoint) -> Result<Self, Fault> {
        Ok(Self {
            site,
            reader: super::read_after(site, checkpoint)?,
            peeked: None,
            decompressor: Decompressor::default(),
        })
    }

    /// Whether the last group left some of the trail.
    pub fn has_more(&self) -> bool {
        self.peeked.is_some()
    }

    /// A damaged trail is fetched again from `committed`.
    pub fn gather(&mut self, committed: &Checkpoint) -> Result<Vec<Contents>, Fault> {
        let (route, mut group, mut bytes) = (&self.site.route, Vec::<Contents>::new(), 0);
        let budget = (GROUP_BYTES / self.site.routes_here.max(1)).max(LEAST_GROUP_BYTES);
        let overhead = if route.peering.is_some() { PEER_CHANGE_OVERHEAD_BYTES } else { CHANGE_OVERHEAD_BYTES };
        while let Some(batch) = self.next_batch(committed)? {
            let header = batch.header();
            bytes += header.record_bytes as usize + header.changes as usize * overhead + BATCH_OVERHEAD_BYTES;
            if group.last().is_some_and(|last| bytes > budget || !may_follow(&last.header, header)) {
                self.peeked = Some(batch);
                break;
            }
            let mut contents = batch.unpack(&mut self.decompressor)?;
            route.source_column.iter().try_for_each(|column| column.add_to_batch(&mut contents))?;
            group.push(contents);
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
