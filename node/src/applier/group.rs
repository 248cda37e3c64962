//! Reads a group of batches, and has their changes written within the target's open transaction.

use trailgate_config::Route;
use trailgate_databases::{Target, WriteFault};
use trailgate_protocol::batch::Contents;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::gate::Gate;
use trailgate_protocol::position::Position;
use trailgate_protocol::record::{Path, Record};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Mode {
    Folded,
    /// Change by change, so that a failure is the exact row's. Ends with a commit at or past `through`.
    Ordered {
        through: Position,
    },
    /// Only the transactions up to here, which come before one that fails.
    UpTo(Position),
}

pub(super) struct Failure {
    pub fault: Fault,
    /// The boundary just before the transaction that failed. Exact only in order.
    pub after: Position,
}

#[derive(Default)]
pub(super) struct Written {
    pub changes: u64,
    /// A table turned up that the route should have, and has not loaded.
    pub found_new_table: bool,
}

pub(super) enum Added {
    Change,
    Nothing,
    NewTable,
}

/// Makes a route's changes into writes: as they are for a one-way route, or by their versions for a peer.
pub(super) trait Changes<'a> {
    /// The records that follow are this batch's.
    fn enter(&mut self, batch: &'a Contents);
    /// The changes that follow were committed then.
    fn stamp(&mut self, _unix_micros: i64) {}
    fn add(&mut self, record: Record<'a>, at: &'a str, target: &mut Hand<'_>) -> Result<Added, Fault>;
    /// Writes the changes that were added since the last call. In order, a fault's step counts those changes.
    fn write(&mut self, target: &mut dyn Target) -> Result<(), WriteFault>;
}

/// The target, unless that is busy with the group before.
pub(super) struct Hand<'s>(pub Option<&'s mut dyn Target>);

impl<'s> Hand<'s> {
    pub fn get(&mut self) -> Result<&mut (dyn Target + 's), Fault> {
        self.0.as_deref_mut().ok_or_else(|| Fault::transient("the target is busy"))
    }
}

/// Says that the changes which follow came by `path`, and then from the route's source.
pub(super) fn mark(route: &Route, path: Path<'_>, target: &mut dyn Target) -> Result<(), Fault> {
    target.mark(&path.databases().chain([route.id.from.as_str()]).collect::<Vec<_>>())
}

pub(super) struct Group<'s> {
    pub route: &'s Route,
    pub target: Hand<'s>,
    pub gate: &'s mut Gate,
    pub mode: &'s Mode,
}

/// Where a change lies, and the boundary before its transaction if that is in the group.
type Place<'a> = (Option<&'a str>, Option<&'a str>);

/// What has been made of the records so far.
#[derive(Default)]
struct Work<'a> {
    written: Written,
    /// Of the current changes. They lie nowhere if they are not new.
    place: Place<'a>,
    /// By which the changes that are waiting to be written came.
    path: Path<'a>,
    has_waiting: bool,
    /// In order only: those of the waiting changes.
    places: Vec<Place<'a>>,
}

impl Group<'_> {
    pub fn write<'a>(mut self, batches: &'a [Contents], changes: &mut impl Changes<'a>) -> Result<Written, Failure> {
        let (start, mut work) = (self.gate.passed().position.clone(), Work::default());
        let read = self.read(batches, changes, &mut work).map_err(|fault| (fault, work.place));
        // In order, what comes before a record that stops the route is still tried: it may fail first.
        let written = match read.is_ok() || *self.mode != Mode::Folded {
            true => self.flush(changes, &mut work).map_err(|fault| (fault, work.place)),
            false => Ok(()),
        };
        written.and(read).map(|()| work.written).map_err(|(fault, (at, boundary))| Failure {
            fault: at.into_iter().fold(crate::load::explain_clash(self.route, fault), Fault::position),
            after: boundary.map_or(start, Position::new),
        })
    }

    /// Leaves the changes waiting, and returns the path by which they came. `None` on any fault.
    pub fn read_only<'a>(
        mut self,
        batches: &'a [Contents],
        changes: &mut impl Changes<'a>,
    ) -> Option<(Written, Path<'a>)> {
        let mut work = Work::default();
        self.read(batches, changes, &mut work).ok().map(|()| (work.written, work.path))
    }

    /// On a fault, `work.place` is that of the change.
    fn flush<'a>(&mut self, changes: &mut impl Changes<'a>, work: &mut Work<'a>) -> Result<(), Fault> {
        if !std::mem::take(&mut work.has_waiting) {
            return Ok(());
        }
        let places = std::mem::take(&mut work.places);
        mark(self.route, work.path, self.target.get()?)?;
        changes.write(self.target.get()?).map_err(|failure| {
            work.place = places.get(failure.step).copied().unwrap_or_default();
            failure.fault
        })
    }

    fn read<'a>(
        &mut self,
        batches: &'a [Contents],
        changes: &mut impl Changes<'a>,
        work: &mut Work<'a>,
    ) -> Result<(), Fault> {
        // Only an onward route asks where a change has been before this one's source.
        let (tells_paths, mut path) = (self.route.place.is_forwarded, Path::default());
        for contents in batches {
            if contents.header.part == 0 {
                self.gate.enter(&contents.header.after)?;
            }
            changes.enter(contents);
            for record in contents.records() {
                match record? {
                    Record::At { position, unix_micros, path: came_by } => {
                        changes.stamp(unix_micros);
                        (work.place.0, path) = (self.gate.admit(position, unix_micros)?.then_some(position), came_by);
                    }
                    Record::Commit { position } => {
                        if self.gate.commit(position)? {
                            work.place.1 = Some(position);
                        }
                        if matches!(self.mode, Mode::UpTo(last) if position >= last.as_str()) {
                            return Ok(());
                        }
                    }
                    change => {
                        let Some(at) = work.place.0 else { continue };
                        if tells_paths && path != work.path {
                            self.flush(changes, work)?;
                            work.path = path;
                        }
                        match changes.add(change, at, &mut self.target)? {
                            Added::Change => {
                                (work.written.changes, work.has_waiting) = (work.written.changes + 1, true);
                                work.places.extend((*self.mode != Mode::Folded).then_some(work.place));
                            }
                            Added::NewTable => work.written.found_new_table = true,
                            Added::Nothing => {}
                        }
                    }
                }
            }
            if let Some(end) = &contents.header.end {
                self.gate.commit(end.position.as_str())?;
            }
        }
        Ok(())
    }
}
