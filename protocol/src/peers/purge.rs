//! When a tombstone may go.
//!
//! A tombstone exists to beat a lower version that arrives late. A peer writes no lower one once it has
//! applied the delete. So it is spent when, for every other peer, that peer has applied all that this
//! one had when the round began, and this one has applied all that the peer had written by then. Dropped
//! any sooner, a late update would bring the row back here and nowhere else.

use crate::position::Checkpoint;
use std::collections::BTreeMap;

/// For each peer, a place in its log.
pub type Positions = BTreeMap<String, Checkpoint>;

/// Whether `reached` is at or past `wanted` in the log of `peer`.
pub fn covers(reached: &Positions, peer: &str, wanted: &Checkpoint) -> bool {
    reached.get(peer).is_some_and(|own| own.history == wanted.history && own.position() >= wanted.position())
}

/// One round, for the tombstones that a peer held when it began. Forgetting it only delays them.
#[derive(Debug, Clone)]
pub struct Purge {
    held: Positions,
    /// Where each peer's log ended once it had applied `held`.
    owed: Positions,
}

impl Purge {
    /// `held` is how far this peer had every peer's changes, its own included, after it chose the tombstones.
    pub fn new(held: Positions) -> Self {
        Self { held, owed: Positions::new() }
    }

    /// `now` is the end of `peer`'s log, read after `applied`.
    pub fn hear(&mut self, peer: &str, applied: &Positions, now: Checkpoint) {
        if self.held.iter().all(|(origin, wanted)| origin == peer || covers(applied, origin, wanted)) {
            self.owed.entry(peer.into()).or_insert(now);
        }
    }

    pub fn is_ready<'p>(&self, others: impl IntoIterator<Item = &'p str>, applied: &Positions) -> bool {
        others.into_iter().all(|peer| self.owed.get(peer).is_some_and(|wanted| covers(applied, peer, wanted)))
    }
}
