//! Acknowledge and resend, between a pump and its collector.
//!
//! The collector says where it stands, and the pump sends on from there, at most a window ahead of
//! what is acknowledged. Nothing is remembered about a broken stream: the next one starts from what
//! the collector then says, which is how anything unacknowledged is sent again.

use crate::batch::{BatchId, Header};
use crate::gate::Break;
use crate::position::{Bookmark, Checkpoint, Position};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;

/// Where a trail ends.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    /// Its furthest boundary.
    pub reached: Checkpoint,
    /// Its last batch, and that batch's part number if its transaction is unfinished. A pump that
    /// still has this very batch can resume inside a large transaction.
    pub last: Option<(BatchId, Option<u32>)>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CustodyError {
    #[error("capture was set up afresh on the source, so its changes do not continue those that came before")]
    OtherHistory,
    #[error(transparent)]
    Break(#[from] Break),
    #[error("part {0} of a transaction arrived without the part before it")]
    StrayPart(u32),
    #[error("{acknowledged} batches were acknowledged, but {sent} were sent")]
    Overacknowledged { acknowledged: u64, sent: u64 },
}

impl Standing {
    pub fn at(reached: Checkpoint) -> Self {
        Self { reached, last: None }
    }

    /// Moves past a batch, if it may come next. It may repeat changes, but never leave any out.
    pub fn accept(&mut self, header: &Header) -> Result<(), CustodyError> {
        if header.history != self.reached.history {
            return Err(CustodyError::OtherHistory);
        }
        if header.after.position > *self.reached.position() {
            let (have, offered) = (self.reached.position().clone(), header.after.position.clone());
            return Err(Break::Gap { have, offered }.into());
        }
        if let Some(previous_part) = header.part.checked_sub(1) {
            let previous = BatchId { sequence: header.id.sequence.wrapping_sub(1), ..header.id };
            if self.last != Some((previous, Some(previous_part))) {
                return Err(CustodyError::StrayPart(header.part));
            }
        }
        self.last = Some((header.id, header.end.is_none().then_some(header.part)));
        if let Some(end) = header.end.as_ref().filter(|end| end.position > *self.reached.position()) {
            self.reached.bookmark = end.clone();
        }
        Ok(())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ack {
    /// How many batches of this stream are synced to the collector's disk.
    pub durable: u64,
    /// What the target has committed and flushed. Only this lets the source's trail be purged.
    pub applied: Position,
}

/// The batches that a pump has sent and its collector has not yet acknowledged.
#[derive(Debug)]
pub struct Window {
    limit_bytes: usize,
    in_flight_bytes: usize,
    /// Each batch's size, and the boundary that it reaches.
    in_flight: VecDeque<(usize, Option<Bookmark>)>,
    acknowledged: u64,
}

impl Window {
    pub fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, in_flight_bytes: 0, in_flight: VecDeque::new(), acknowledged: 0 }
    }

    /// Whether to send another batch. One of any size fits an empty window.
    pub fn is_open(&self) -> bool {
        self.in_flight_bytes < self.limit_bytes
    }

    pub fn sent(&mut self, bytes: usize, end: Option<Bookmark>) {
        self.in_flight_bytes += bytes;
        self.in_flight.push_back((bytes, end));
    }

    /// Returns the boundary that the collector has now made durable, if that has moved.
    pub fn handle(&mut self, ack: &Ack) -> Result<Option<Bookmark>, CustodyError> {
        let sent = self.acknowledged + self.in_flight.len() as u64;
        if ack.durable > sent {
            return Err(CustodyError::Overacknowledged { acknowledged: ack.durable, sent });
        }
        let newly = ack.durable.saturating_sub(self.acknowledged);
        let mut durable = None;
        for (bytes, end) in self.in_flight.drain(..newly as usize) {
            self.in_flight_bytes -= bytes;
            durable = end.or(durable);
        }
        self.acknowledged += newly;
        Ok(durable)
    }
}
