//! What a trail's writer, readers and keeper share.

use crate::failpoint::failpoint;
use crate::manifest::{Manifest, Tip};
use crate::segment::{self, Segment};
use crate::writer::OpenSegment;
use crate::{TrailError, disk, recovery};
use parking_lot::Mutex;
use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;
use tokio::sync::watch;
use trailgate_protocol::batch::Batch;
use trailgate_protocol::custody::Standing;
use trailgate_protocol::position::{Checkpoint, Position};

/// How far each route has applied. `None` marks a route that the trail is no longer kept for.
pub type Checkpoints = BTreeMap<String, Option<Position>>;

pub struct Trail {
    pub(crate) folder: PathBuf,
    /// Held across writes to disk. Taken before `state`.
    pub(crate) open: Mutex<Option<OpenSegment>>,
    /// Never held across I/O.
    pub(crate) state: Mutex<State>,
    /// sled allows one handle on a database, so readers share it.
    pub(crate) handles: Mutex<BTreeMap<u64, Weak<Segment>>>,
    pub(crate) changed: watch::Sender<()>,
}

#[derive(Default)]
pub(crate) struct State {
    /// Moves when batches are taken back, which ends every reader and writer.
    pub generation: u64,
    pub sealed: BTreeMap<u64, Manifest>,
    /// The open segment, which may not be on disk yet. `None` until the trail is started.
    pub current: Option<(u64, Manifest)>,
    /// The newest batches, so that a reader which keeps up never waits for the disk.
    pub tail: VecDeque<Batch>,
    pub tail_bytes: usize,
    /// Whether the latest read was of the tail.
    pub is_kept_up_with: bool,
    pub checkpoints: Checkpoints,
    pub checkpoints_unsaved: bool,
    pub checkpoints_lost: bool,
}

impl State {
    pub fn tip(&self) -> Result<&Tip, TrailError> {
        self.current.as_ref().map(|(_, manifest)| &manifest.end).ok_or(TrailError::NotStarted)
    }

    pub fn segments(&self) -> impl Iterator<Item = (u64, &Manifest)> {
        let current = self.current.iter().map(|(number, manifest)| (number, manifest));
        self.sealed.iter().chain(current).map(|(number, manifest)| (*number, manifest))
    }

    pub fn rewind(&mut self) {
        self.generation += 1;
        self.tail.clear();
        self.tail_bytes = 0;
    }
}

impl Trail {
    pub fn open(folder: &Path) -> Result<Arc<Self>, TrailError> {
        std::fs::create_dir_all(folder).map_err(TrailError::io(folder))?;
        folder.ancestors().skip(1).take(2).filter(|above| above.is_dir()).try_for_each(disk::sync)?;
        let recovered = recovery::recover(folder)?;
        let state = State {
            sealed: recovered.sealed,
            checkpoints_lost: recovered.last.is_some() && recovered.checkpoints.is_none(),
            current: recovered.last.map(|(number, last)| (number + 1, Manifest::empty(last.end))),
            checkpoints: recovered.checkpoints.unwrap_or_default(),
            ..State::default()
        };
        let trail = Arc::new(Self {
            folder: folder.into(),
            open: Mutex::default(),
            state: Mutex::new(state),
            handles: Mutex::default(),
            changed: watch::Sender::new(()),
        });
        // On a full disk this fails, and the trail must still open so that it can be read and purged.
        if trail.standing().is_some() && trail.save_checkpoints().is_ok() {
            recovered.spent.iter().try_for_each(|folder| segment::remove(folder))?;
        }
        Ok(trail)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// `None` until the trail is started.
    pub fn standing(&self) -> Option<Standing> {
        self.state.lock().tip().ok().map(|tip| tip.standing.clone())
    }

    /// How far the trail is in sealed segments, and so safe from any crash.
    pub fn sealed(&self) -> Option<Position> {
        self.state.lock().current.as_ref().map(|(_, manifest)| manifest.start.position().clone())
    }

    pub fn disk_bytes(&self) -> u64 {
        self.state.lock().segments().map(|(_, manifest)| manifest.disk_bytes).sum()
    }

    /// Fires whenever a batch is added or the trail is rewound.
    pub fn watch(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Removes every batch and checkpoint, and starts again from `start` if one is given.
    pub fn reset(&self, start: Option<Checkpoint>) -> Result<(), TrailError> {
        let mut open = self.open.lock();
        *open = None;
        let next_number = {
            let mut state = self.state.lock();
            let number = state.current.as_ref().map_or(0, |(number, _)| number + 1);
            *state = State { generation: state.generation + 1, ..State::default() };
            number
        };
        self.changed.send_replace(());
        // Oldest first, so that what a crash leaves is still one unbroken trail.
        let entries = std::fs::read_dir(&self.folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let mut folders: Vec<_> = entries.map_err(TrailError::io(&self.folder))?.iter().map(|e| e.path()).collect();
        folders.sort();
        folders.iter().filter(|path| path.is_dir()).try_for_each(|folder| segment::remove(folder))?;
        disk::sync(&self.folder)?;
        if let Some(start) = start {
            let tip = Tip { next: 0, boundary: 0, standing: Standing::at(start) };
            self.state.lock().current = Some((next_number, Manifest::empty(tip)));
            self.write(&mut open, |_| Ok(()))?;
            self.changed.send_replace(());
        }
        Ok(())
    }

    pub fn checkpoints(&self) -> Checkpoints {
        self.state.lock().checkpoints.clone()
    }

    /// Takes effect at once, and is stored by the next [`Self::save_checkpoints`]. An old value is
    /// harmless: it keeps more of the trail than is needed.
    pub fn set_checkpoint(&self, route: &str, applied: Option<Position>) {
        let mut state = self.state.lock();
        let before = state.checkpoints.insert(route.into(), applied.clone());
        state.checkpoints_unsaved |= before != Some(applied);
    }

    /// Keeps the trail for exactly these routes. One that is new starts at the trail's end.
    pub fn keep_for(&self, routes: &[String]) -> Result<(), TrailError> {
        {
            let mut state = self.state.lock();
            let oldest = state.segments().next().filter(|_| state.checkpoints_lost).map(|(_, first)| &first.start);
            let start = oldest.unwrap_or(state.tip()?).position().clone();
            state.checkpoints.retain(|route, _| routes.contains(route));
            for route in routes {
                state.checkpoints.entry(route.clone()).or_insert_with(|| Some(start.clone()));
            }
            state.checkpoints_unsaved = true;
        }
        self.save_checkpoints()
    }

    pub fn save_checkpoints(&self) -> Result<(), TrailError> {
        let mut open = self.open.lock();
        let unsaved = {
            let mut state = self.state.lock();
            std::mem::take(&mut state.checkpoints_unsaved).then(|| state.checkpoints.clone())
        };
        self.write(&mut open, |open| match unsaved {
            Some(checkpoints) => open.segment.put_checkpoints(&checkpoints).and_then(|()| open.segment.sync()),
            None => Ok(()),
        })
    }

    /// Removes the sealed segments that a reader at `applied` does not need and that are older than `retain`.
    pub fn purge(&self, applied: &Position, retain: Duration) -> Result<(), TrailError> {
        let spent: Vec<u64> = {
            let mut state = self.state.lock();
            let passed = state.sealed.values().take_while(|manifest| manifest.end.position() <= applied);
            let needed_from = passed.last().map_or(0, |manifest| manifest.end.boundary);
            let is_old = |at: std::time::SystemTime| at.elapsed().unwrap_or_default() >= retain;
            let is_spent =
                |manifest: &Manifest| manifest.end.next <= needed_from && manifest.sealed_at.is_some_and(is_old);
            let spent: Vec<_> =
                state.sealed.iter().take_while(|(_, m)| is_spent(m)).map(|(number, _)| *number).collect();
            spent.iter().for_each(|number| drop(state.sealed.remove(number)));
            spent
        };
        // Without the lock, a reader could make a segment again by opening it.
        let _no_opening = self.handles.lock();
        for number in spent {
            segment::remove(&segment::folder_of(&self.folder, number))?;
            failpoint("trail.after_purge");
        }
        Ok(())
    }
}
