//! Runs a mapping over rows: those of a load, and the changes in the log.

use super::shape::{Output, Shaper};
use crate::expr::{Input, Stamp, Why};
use smallvec::SmallVec;
use std::convert::Infallible;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::SetAction;
use trailgate_protocol::record::{Action, Change, Record, TableId, name_row, unmapped};
use trailgate_protocol::row::{Cell, Row, put_row};

type Cells<'a> = SmallVec<[Cell<'a>; 16]>;

/// The column that has no value, or none for a filter, and why.
struct Failure(Option<usize>, Why);

/// A change that is to be sent.
struct Chosen<'a> {
    action: SetAction,
    input: Input<'a>,
    /// The new row as the log has it, which may leave out large values that did not change.
    logged: &'a [Cell<'a>],
}

impl Shaper {
    /// By the filters that read only the row, or else by the others.
    fn takes(&self, input: &Input<'_>, by_change: bool) -> Result<bool, Why> {
        let filters = self.filters.iter().filter(|filter| filter.uses.change == by_change);
        filters.map(|filter| filter.holds(input)).find(|holds| *holds != Ok(true)).unwrap_or(Ok(true))
    }

    /// Puts the target's cells for `input.row`, with those that are only copied taken from `copied`.
    fn put_cells(&self, input: &Input<'_>, copied: &[Cell<'_>], is_old: bool, out: &mut Vec<u8>) -> Option<Failure> {
        let mut failure = None;
        let before = input.old.map(|row| Input { row, old: None, ..*input });
        for (at, output) in self.outputs.iter().enumerate() {
            let (output, input, copied) = match (output, &before) {
                (Output::Before(of), Some(before)) => (&self.outputs[*of], before, before.row),
                _ => (output, input, copied),
            };
            match output {
                Output::Copied(index) => copied[*index].put(out),
                Output::Before(_) => Cell::Null.put(out),
                // What this was made from is no longer known, and no row is found by it.
                Output::Computed(compiled) if is_old && compiled.uses.change => Cell::Absent.put(out),
                Output::Computed(compiled) => {
                    if let Err(why) = compiled.put(input, out) {
                        failure.get_or_insert(Failure(Some(at), why));
                        Cell::Absent.put(out);
                    }
                }
            }
        }
        failure
    }

    fn put_row(&self, input: &Input<'_>, copied: &[Cell<'_>], is_old: bool, out: &mut Vec<u8>) -> Option<Failure> {
        let mut failure = None;
        let Ok(()) = put_row(out, |out| {
            failure = self.put_cells(input, copied, is_old, out);
            Ok::<_, Infallible>(())
        });
        failure
    }

    fn explain(&self, Failure(column, why): Failure) -> String {
        match column {
            Some(at) => format!("in `set` of {}, {}", self.table.columns[at].name, why.0),
            None if why == Why::ABSENT => format!("{}: on MySQL and MariaDB, binlog_row_image must be FULL", why.0),
            None => format!("in `where`, {}", why.0),
        }
    }

    /// A row of which only the key shows, since it may be one that the filter leaves out.
    fn put_key(&self, input: &Input<'_>, out: &mut Vec<u8>) {
        let mut whole = Vec::new();
        self.put_row(input, input.row, true, &mut whole);
        let cells = Row::take(&mut &whole[..], self.outputs.len()).into_iter().flat_map(Row::cells).enumerate();
        let Ok(()) = put_row(out, |out| {
            cells.for_each(|(at, cell)| if self.table.key.contains(&at) { cell } else { Cell::Absent }.put(out));
            Ok::<_, Infallible>(())
        });
    }

    /// Appends the target's row, with its length, unless the filter leaves it out. Returns whether it did.
    pub fn load(&self, row: Row<'_>, stamp: Stamp<'_>, out: &mut Vec<u8>) -> Result<bool, Fault> {
        let (cells, start): (Cells<'_>, _) = (row.cells().collect(), out.len());
        let input = Input { row: &cells, old: None, operation: "load", stamp };
        let failure = match self.takes(&input, false).and_then(|takes| Ok(takes && self.takes(&input, true)?)) {
            Ok(false) => return Ok(false),
            Ok(true) => self.put_row(&input, &cells, false, out),
            Err(why) => Some(Failure(None, why)),
        };
        let Some(failure) = failure else { return Ok(true) };
        out.truncate(start);
        self.put_key(&input, out);
        let key = Row::take(&mut &out[start..], self.outputs.len())?;
        Err(unmapped(&self.explain(failure))
            .instead("correct the row on the source, or the expression")
            .table(&self.mapping.source)
            .key(name_row(&self.table, key)))
    }

    /// A row that comes into the filter is inserted, and one that leaves it is deleted.
    fn choose<'a>(&self, change: Chosen<'a>) -> Result<Option<Chosen<'a>>, Why> {
        let Chosen { action, input, .. } = &change;
        let is_incomplete = |old: &[Cell<'_>]| old.iter().any(|cell| cell.is_absent());
        if self.needs_old_rows && *action != SetAction::Insert && input.old.is_none_or(is_incomplete) {
            return Err(Why::ABSENT);
        }
        let old = match input.old {
            Some(old) if *action == SetAction::Update => old,
            _ => return Ok(self.takes(input, false)?.then_some(change)),
        };
        let (leaves, comes) =
            (Input { row: old, operation: "delete", ..*input }, Input { old: None, operation: "insert", ..*input });
        // An old row that the filter failed on was never sent.
        Ok(match (self.takes(&leaves, false).unwrap_or(false), self.takes(input, false)?) {
            (true, true) => Some(change),
            (true, false) => Some(Chosen { action: SetAction::Delete, logged: old, input: leaves }),
            (false, true) => Some(Chosen { action: SetAction::Insert, logged: comes.row, input: comes }),
            (false, false) => None,
        })
    }

    /// Whether the row cannot be found without the value that has failed.
    fn loses_row(&self, Failure(at, _): &Failure) -> bool {
        self.table.key.is_empty() || at.is_some_and(|at| self.table.key.contains(&at))
    }

    /// Whether the target needs an update's old row: to find it, or for the values that the new one lacks.
    fn must_send(&self, old: &[Cell<'_>], new: &[Cell<'_>]) -> bool {
        let is_kept = |at: &usize| matches!(self.outputs[*at], Output::Copied(index) if old[index].is(new[index]));
        self.table.key.is_empty() || !self.table.key.iter().all(is_kept) || new.iter().any(|cell| cell.is_absent())
    }

    fn put_change(
        &self,
        Chosen { action, input, logged }: &Chosen<'_>,
        id: TableId,
        out: &mut Vec<u8>,
    ) -> Option<Failure> {
        match (action, input.old.filter(|old| self.must_send(old, logged))) {
            _ if self.mapping.is_history() || *action == SetAction::Insert => {
                Action::Insert.put(id, out);
                self.put_row(input, input.row, false, out)
            }
            (SetAction::Delete, _) => {
                Action::Delete.put(id, out);
                self.put_row(input, input.row, true, out).filter(|failure| self.loses_row(failure))
            }
            (_, None) => {
                Action::Update.put(id, out);
                self.put_row(input, logged, false, out)
            }
            (_, Some(old)) => {
                Action::UpdateFrom.put(id, out);
                let before = self.put_row(&Input { row: old, old: None, ..*input }, old, true, out);
                self.put_row(input, logged, false, out).or(before.filter(|failure| self.loses_row(failure)))
            }
        }
    }

    /// Appends the record for the table `id` that `change` calls for, after `prefix`. Returns whether there is one.
    ///
    /// Where an expression fails, the record says so. Only the applier knows whether a load has covered the change.
    pub fn change(
        &self,
        change: Change<'_>,
        prefix: Option<&Record<'_>>,
        stamp: Stamp<'_>,
        id: TableId,
        out: &mut Vec<u8>,
    ) -> bool {
        let (action, old, new) = match change {
            Change::Insert { new } => (SetAction::Insert, None, new),
            Change::Update { old, new } => (SetAction::Update, old, new),
            Change::Delete { old } => (SetAction::Delete, Some(old), old),
        };
        let (old, logged): (Option<Cells<'_>>, Cells<'_>) =
            (old.map(|old| old.cells().collect()), new.cells().collect());
        let filled: Option<Cells<'_>> = old
            .as_ref()
            .filter(|_| logged.iter().any(|cell| cell.is_absent()))
            .map(|old| logged.iter().zip(old).map(|(new, old)| if new.is_absent() { *old } else { *new }).collect());
        let input =
            Input { row: filled.as_ref().unwrap_or(&logged), old: old.as_deref(), operation: action.name(), stamp };
        let start = out.len();
        let chosen = self.choose(Chosen { action, input, logged: &logged }).and_then(|chosen| match chosen {
            Some(chosen) => Ok(self.takes(&chosen.input, true)?.then_some(chosen)),
            None => Ok(None),
        });
        let failure = match chosen {
            Ok(Some(chosen)) if !self.mapping.ignores(chosen.action) => {
                prefix.iter().for_each(|prefix| prefix.put(out));
                self.put_change(&chosen, id, out)
            }
            Ok(_) => return false,
            Err(_) if action != SetAction::Update && self.mapping.ignores(action) => return false,
            Err(why) => {
                Action::Update.put(id, out);
                self.put_key(&input, out);
                Some(Failure(None, why))
            }
        };
        if let Some(failure) = failure {
            let row = out.split_off(start);
            Record::Unmapped { why: &self.explain(failure) }.put(out);
            out.extend(row);
        }
        true
    }

    /// Appends the row by which a history records that its table was emptied.
    pub fn truncated(&self, stamp: Stamp<'_>, id: TableId, out: &mut Vec<u8>) {
        let input = Input { row: &[], old: None, operation: "truncate", stamp };
        Action::Insert.put(id, out);
        let Ok(()) = put_row(out, |out| {
            for output in &self.outputs {
                let is_put = matches!(output, Output::Computed(compiled) if compiled.uses.columns.is_empty() && compiled.put(&input, out).is_ok());
                if !is_put {
                    Cell::Null.put(out);
                }
            }
            Ok::<_, Infallible>(())
        });
    }
}
