//! Finding a place in the trail, and reading on from it.

use crate::manifest::FILE_NAME;
use crate::segment::{self, Segment};
use crate::{Trail, TrailError};
use std::ops::Range;
use std::sync::Arc;
use trailgate_protocol::batch::Batch;
use trailgate_protocol::custody::{CustodyError, Standing};
use trailgate_protocol::position::Position;

pub struct Reader {
    trail: Arc<Trail>,
    generation: u64,
    index: u64,
    /// The last boundary read, for messages.
    after: Position,
    segment: Option<(u64, Arc<Segment>)>,
}

impl Trail {
    /// Reads what one who stands at `standing` lacks. The first batch may also hold some that it has.
    pub fn reader(self: &Arc<Self>, standing: &Standing) -> Result<Reader, TrailError> {
        let position = standing.reached.position();
        let (generation, start, scan, end) = {
            let state = self.state.lock();
            let tip = state.tip()?;
            if tip.standing.reached.history != standing.reached.history {
                return Err(CustodyError::OtherHistory.into());
            }
            let (start, scan): (u64, Range<u64>) = match state.segments().find(|(_, m)| m.end.position() > position) {
                None => (tip.boundary, 0..0),
                Some((_, m)) if m.start.position() <= position => (m.start.boundary, m.start.next..m.end.next),
                Some(_) => return Err(TrailError::Gone(position.clone())),
            };
            (state.generation, start, scan, tip.next)
        };
        let mut reader = Reader { trail: self.clone(), generation, index: 0, after: position.clone(), segment: None };

        if let Some((last, Some(_unfinished))) = standing.last
            && last.sequence < end
            && reader.fetch(last.sequence).is_ok_and(|batch| batch.header().id == last)
        {
            reader.index = last.sequence + 1;
            return Ok(reader);
        }
        reader.index = start;
        for index in scan {
            match &reader.fetch(index)?.header().end {
                Some(end) if end.position > *position => break,
                Some(_) => reader.index = index + 1,
                None => {}
            }
        }
        if self.state.lock().segments().next().is_some_and(|(_, oldest)| reader.index < oldest.start.next) {
            return Err(TrailError::Gone(position.clone()));
        }
        Ok(reader)
    }
}

impl Reader {
    pub fn has_next(&self) -> Result<bool, TrailError> {
        let state = self.trail.state.lock();
        if state.generation != self.generation {
            return Err(TrailError::Rewound);
        }
        Ok(self.index < state.tip()?.next)
    }

    /// The next batch if it is in memory, so that this never blocks.
    pub fn next_in_memory(&mut self) -> Option<Batch> {
        let batch = self.in_memory(self.index)?;
        self.close_segment();
        Some(self.advance(batch))
    }

    /// A reader that keeps up must not hold a sealed segment's memory, or its disk.
    pub fn close_segment(&mut self) {
        self.segment = None;
    }

    /// `None` at the end of the trail.
    pub fn read(&mut self) -> Result<Option<Batch>, TrailError> {
        if let Some(batch) = self.next_in_memory() {
            return Ok(Some(batch));
        }
        if !self.has_next()? {
            self.close_segment();
            return Ok(None);
        }
        let batch = self.fetch(self.index)?;
        Ok(Some(self.advance(batch)))
    }

    fn advance(&mut self, batch: Batch) -> Batch {
        self.index += 1;
        if let Some(end) = &batch.header().end {
            self.after.set(end.position.as_str());
        }
        batch
    }

    fn in_memory(&self, index: u64) -> Option<Batch> {
        let mut state = self.trail.state.lock();
        let first = state.tip().ok()?.next - state.tail.len() as u64;
        state.is_kept_up_with = index >= first;
        let batch = state.tail.get(usize::try_from(index.checked_sub(first)?).ok()?)?;
        (state.generation == self.generation).then(|| batch.clone())
    }

    fn fetch(&mut self, index: u64) -> Result<Batch, TrailError> {
        if let Some(batch) = self.in_memory(index) {
            return Ok(batch);
        }
        let holder = self
            .trail
            .state
            .lock()
            .segments()
            .find(|(_, m)| (m.start.next..m.end.next).contains(&index))
            .map(|(n, _)| n);
        let batch = holder.ok_or_else(|| TrailError::Gone(self.after.clone())).and_then(|number| {
            let segment = match self.segment.take() {
                Some((held, segment)) if held == number => segment,
                other => {
                    other.into_iter().for_each(|(_, passed)| passed.leave_cache());
                    self.share(number)?
                }
            };
            self.segment.insert((number, segment)).1.get(index)
        });
        // A rewind explains any failure, and makes any success suspect.
        self.has_next().and(batch)
    }

    fn share(&self, number: u64) -> Result<Arc<Segment>, TrailError> {
        let mut handles = self.trail.handles.lock();
        if let Some(segment) = handles.get(&number).and_then(std::sync::Weak::upgrade) {
            return Ok(segment);
        }
        let folder = segment::folder_of(&self.trail.folder, number);
        if !folder.join(FILE_NAME).exists() {
            return Err(TrailError::Gone(self.after.clone()));
        }
        let segment = Arc::new(Segment::open(folder)?);
        handles.insert(number, Arc::downgrade(&segment));
        Ok(segment)
    }
}
