//! Appending, syncing and sealing.

use crate::failpoint::failpoint;
use crate::manifest::Manifest;
use crate::segment::{self, Segment};
use crate::{Trail, TrailError, disk};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use trailgate_protocol::batch::Batch;

const FULL_SEGMENT_BYTES: usize = 8 << 20;
const TAIL_BYTES: usize = 2 << 20;
/// What a batch costs in memory beyond its bytes, which matters when each holds one small row.
const BATCH_OVERHEAD_BYTES: usize = 512;

pub(crate) struct OpenSegment {
    pub segment: Arc<Segment>,
    bytes: usize,
    first_batch_at: Option<Instant>,
}

fn weight(batch: &Batch) -> usize {
    batch.bytes().len() + BATCH_OVERHEAD_BYTES
}

/// The right to append to a trail, until the trail is rewound.
#[derive(Clone)]
pub struct Writer {
    trail: Arc<Trail>,
    generation: u64,
}

impl Writer {
    pub fn check(&self) -> Result<(), TrailError> {
        if self.trail.state.lock().generation == self.generation { Ok(()) } else { Err(TrailError::Rewound) }
    }

    /// The index that the next batch will have.
    pub fn next_index(&self) -> Result<u64, TrailError> {
        Ok(self.trail.state.lock().tip()?.next)
    }

    /// Readers see the batch at once. It is durable after [`Self::sync`].
    pub fn append(&self, batch: Batch) -> Result<(), TrailError> {
        let trail = &self.trail;
        let mut open = trail.open.lock();
        self.check()?;
        let mut tip = trail.state.lock().tip()?.clone();
        tip.accept(batch.header())?;
        let (disk_bytes, is_full) = trail.write(&mut open, |open| {
            open.segment.put(tip.next - 1, &batch)?;
            open.bytes += weight(&batch);
            open.first_batch_at.get_or_insert_with(Instant::now);
            Ok((open.bytes as u64, open.bytes >= FULL_SEGMENT_BYTES))
        })?;
        {
            let mut state = trail.state.lock();
            if let Some((_, manifest)) = &mut state.current {
                (manifest.end, manifest.disk_bytes) = (tip, disk_bytes);
            }
            state.tail_bytes += weight(&batch);
            state.tail.push_back(batch);
            while state.tail_bytes > TAIL_BYTES {
                state.tail_bytes -= state.tail.pop_front().as_ref().map_or(state.tail_bytes, weight);
            }
        }
        trail.changed.send_replace(());
        if is_full { trail.seal(&mut open) } else { Ok(()) }
    }

    pub fn sync(&self) -> Result<(), TrailError> {
        let mut open = self.trail.open.lock();
        self.check()?;
        self.trail.write(&mut open, |open| open.segment.sync())
    }
}

impl Trail {
    pub fn writer(self: &Arc<Self>) -> Writer {
        Writer { trail: self.clone(), generation: self.state.lock().generation }
    }

    /// Seals the open segment if it has held a batch for `age`.
    pub fn seal_if_older(&self, age: Duration) -> Result<(), TrailError> {
        let mut open = self.open.lock();
        match open.as_ref().and_then(|open| open.first_batch_at) {
            Some(since) if since.elapsed() >= age => self.seal(&mut open),
            _ => Ok(()),
        }
    }

    fn seal(&self, open: &mut Option<OpenSegment>) -> Result<(), TrailError> {
        let (number, mut manifest) = self.state.lock().current.clone().ok_or(TrailError::NotStarted)?;
        self.write(open, |open| {
            failpoint("trail.before_seal_sync");
            open.segment.sync_all()?;
            failpoint("trail.after_seal_sync");
            manifest.sealed_at = Some(SystemTime::now());
            manifest.disk_bytes = open.segment.disk_bytes();
            if self.state.lock().is_kept_up_with {
                open.segment.leave_cache();
            }
            manifest.write(open.segment.folder())
        })?;
        *open = None;
        failpoint("trail.after_seal");
        // The next segment is made before this one can be purged, so that one always says where the trail ends.
        let next = Manifest::empty(manifest.end.clone());
        let created = self.create(number + 1, &next);
        let mut state = self.state.lock();
        state.current = Some((number + 1, next));
        state.sealed.insert(number, manifest);
        *open = Some(created?);
        Ok(())
    }

    /// Runs `action` on the open segment. After a failed write nothing in a sled database can be
    /// trusted, so the trail is then cut back to its last sealed segment.
    pub(crate) fn write<T>(
        &self,
        open: &mut Option<OpenSegment>,
        action: impl FnOnce(&mut OpenSegment) -> Result<T, TrailError>,
    ) -> Result<T, TrailError> {
        let segment = match open {
            Some(segment) => segment,
            None => {
                let (number, manifest) = self.state.lock().current.clone().ok_or(TrailError::NotStarted)?;
                open.insert(self.create(number, &manifest)?)
            }
        };
        let folder = segment.segment.folder().to_owned();
        action(segment).inspect_err(|_| {
            *open = None;
            let mut state = self.state.lock();
            state.rewind();
            state.current = state.current.take().map(|(number, lost)| (number + 1, Manifest::empty(lost.start)));
            drop(state);
            self.changed.send_replace(());
            if let Err(error) = segment::remove(&folder) {
                tracing::warn!("a failed trail segment could not be removed: {error}");
            }
        })
    }

    fn create(&self, number: u64, manifest: &Manifest) -> Result<OpenSegment, TrailError> {
        let folder = segment::folder_of(&self.folder, number);
        segment::remove(&folder)?;
        let segment = Arc::new(Segment::open(folder)?);
        segment.put_checkpoints(&self.checkpoints())?;
        segment.sync_all()?;
        manifest.write(segment.folder())?;
        disk::sync(&self.folder)?;
        let mut handles = self.handles.lock();
        handles.retain(|_, handle| handle.strong_count() > 0);
        handles.insert(number, Arc::downgrade(&segment));
        Ok(OpenSegment { segment, bytes: 0, first_batch_at: None })
    }
}
