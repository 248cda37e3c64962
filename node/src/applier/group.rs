//! Turns a group of batches into steps, and writes them within the target's open transaction.

use super::tables::{Mention, Tables};
use trailgate_config::{Route, TruncatePolicy};
use trailgate_databases::Target;
use trailgate_protocol::batch::Contents;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::fold::{Fold, Folding, Slot};
use trailgate_protocol::gate::Gate;
use trailgate_protocol::position::Position;
use trailgate_protocol::record::{Record, TableId};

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

pub(super) struct Group<'s> {
    pub route: &'s Route,
    pub target: &'s mut dyn Target,
    pub tables: &'s mut Tables,
    pub gate: &'s mut Gate,
    pub mode: &'s Mode,
}

/// What has been made of the records so far.
#[derive(Default)]
struct Work<'a> {
    fold: Fold<'a>,
    written: Written,
    /// Where the current changes lie, if they are new.
    at: Option<&'a str>,
    /// In order only: each step's position, and the boundary before its transaction.
    places: Vec<(&'a str, Option<&'a str>)>,
    boundary: Option<&'a str>,
}

impl Group<'_> {
    pub fn write(mut self, batches: &[Contents]) -> Result<Written, Failure> {
        let (start, mut work) = (self.gate.passed().position.clone(), Work::default());
        let read = self.read(batches, &mut work);
        let fail = |fault: Fault, at: Option<&str>, boundary: Option<&str>| Failure {
            fault: at.into_iter().fold(fault, Fault::position),
            after: boundary.map_or_else(|| start.clone(), Position::new),
        };
        // In order, what comes before a record that stops the route is still tried: it may fail first.
        if read.is_ok() || *self.mode != Mode::Folded {
            self.target.write(&work.fold.finish()).map_err(|failure| {
                let (at, boundary) = work.places.get(failure.step).copied().unzip();
                fail(failure.fault, at, boundary.flatten())
            })?;
        }
        read.map(|()| work.written).map_err(|fault| fail(fault, work.at, work.boundary))
    }

    fn read<'a>(&mut self, batches: &'a [Contents], work: &mut Work<'a>) -> Result<(), Fault> {
        for contents in batches {
            if contents.header.part == 0 {
                self.gate.enter(&contents.header.after)?;
            }
            let mut mentions: Vec<Mention<'_>> =
                contents.tables.iter().map(|table| self.tables.mention(table)).collect();
            let is_new = |mention: &Mention<'_>| {
                !self.tables.is_known(mention) && self.route.selection.includes(&mention.described.name)
            };
            let has_new_table = mentions.iter().any(is_new);
            for record in contents.records() {
                match record? {
                    Record::At { position, unix_micros, .. } => {
                        work.at = self.gate.admit(position, unix_micros)?.then_some(position)
                    }
                    Record::Commit { position } => {
                        if self.gate.commit(position)? {
                            work.boundary = Some(position);
                        }
                        if matches!(self.mode, Mode::UpTo(last) if position >= last.as_str()) {
                            return Ok(());
                        }
                    }
                    change => {
                        let Some(at) = work.at else { continue };
                        work.written.found_new_table |= has_new_table;
                        self.add(change, at, &mut mentions, work)?;
                    }
                }
            }
            if let Some(end) = &contents.header.end {
                self.gate.commit(end.position.as_str())?;
            }
        }
        Ok(())
    }

    #[inline]
    fn add<'a>(
        &mut self,
        record: Record<'a>,
        at: &'a str,
        mentions: &mut [Mention<'_>],
        work: &mut Work<'a>,
    ) -> Result<(), Fault> {
        let is_ordered = *self.mode != Mode::Folded;
        match record {
            Record::Row { table, change } => {
                let Some((slot, folding)) = self.tables.destination(&mut mentions[table as usize], at, self.target)?
                else {
                    return Ok(());
                };
                work.fold.push(*slot, if is_ordered { &Folding::Never } else { folding }, change);
            }
            Record::Truncate { tables } => {
                let slots = self.truncated(&tables, at, mentions)?;
                if slots.is_empty() {
                    return Ok(());
                }
                work.fold.truncate(slots);
            }
            Record::TableChanged { table, how } if self.tables.lacks(&mentions[table as usize], at) => {
                return Err(Fault::schema_changed(&mentions[table as usize].described.name, how));
            }
            _ => return Ok(()),
        }
        work.written.changes += 1;
        work.places.extend(is_ordered.then_some((at, work.boundary)));
        Ok(())
    }

    fn truncated(&mut self, tables: &[TableId], at: &str, mentions: &mut [Mention<'_>]) -> Result<Vec<Slot>, Fault> {
        let mut slots = Vec::new();
        for &table in tables {
            let mention = &mut mentions[table as usize];
            match (self.tables.destination(mention, at, self.target)?, self.route.truncate) {
                (None, _) | (_, TruncatePolicy::Ignore) => {}
                (Some((slot, _)), TruncatePolicy::Apply) => slots.push(*slot),
                (Some(_), TruncatePolicy::Stop) => {
                    return Err(Fault::new(
                        Recovery::Resync,
                        "a table was truncated, and the flow says to stop at that",
                    )
                    .table(&mention.described.name)
                    .remedy(
                        "to keep the target's rows, set truncate = \"ignore\" and restart its node; \
                             to follow the source, copy the table again",
                    ));
                }
            }
        }
        Ok(slots)
    }
}
