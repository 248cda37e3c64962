//! What an engine provides in order to be written to.

use crate::binding::find_name;
use crate::ledger::LedgerSql;
use crate::sql::{join, literal, quote};
use crate::{ConflictLog, Findings, Ledger, Parking, Roster, SourceScope, TextRow, Versions};
use std::sync::Arc;
use trailgate_protocol::chunk::Chunk;
use trailgate_protocol::column_rule::ColumnRule;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::fold::{Folding, Slot, Step};
use trailgate_protocol::record::{Change, name_row};
use trailgate_protocol::row::{Cell, Row, RowBuf};
use trailgate_protocol::schema::{Definition, Need, Recipe, Table, TableName};
use trailgate_protocol::source_column::SourceColumn;

#[derive(Clone, Default)]
pub struct TargetScope {
    pub cluster: String,
    pub route: String,
    /// Only the rows with this source's name are the route's to count or to empty.
    pub source_column: Option<SourceColumn>,
    /// Set if the cluster's capture of this database may see what the route writes.
    pub captured: Option<Captured>,
    /// The flow, for a route between peers.
    pub group: Option<String>,
    pub column_rules: Option<Arc<ColumnRules>>,
    /// The route needs the table of parked changes.
    pub parks: bool,
}

type ColumnRules = dyn Fn(&Table) -> Vec<ColumnRule> + Send + Sync;

/// Says whether a cell of the column with this index would be stored.
pub type Rehearsal = Box<dyn Fn(usize, Cell<'_>) -> Result<(), Fault>>;

#[derive(Clone)]
pub struct Captured {
    pub scope: SourceScope,
    /// Some route passes the changes on.
    pub is_forwarded: bool,
}

impl TargetScope {
    /// One for each of the table's columns.
    pub(crate) fn rules(&self, table: &Table) -> Vec<ColumnRule> {
        let rules = self.column_rules.as_ref().map(|rules| rules(table)).unwrap_or_default();
        let rule = |name: &str| rules.iter().find(|rule| rule.column.eq_ignore_ascii_case(name)).cloned();
        table.columns.iter().map(|column| rule(&column.name).unwrap_or_default()).collect()
    }

    /// Follows a table's name in a statement about all of the route's rows.
    pub(crate) fn own_rows(&self, columns: &[&str]) -> String {
        let Some(SourceColumn { name, source }) = &self.source_column else { return String::new() };
        let column = find_name(columns.iter().copied(), name).map_or(name.as_str(), |at| columns[at]);
        format!(" WHERE {} = {}", quote(column), literal(source))
    }

    pub(crate) fn capture(&self) -> Result<&SourceScope, Fault> {
        let captured = self.captured.as_ref().map(|captured| &captured.scope);
        captured.ok_or_else(|| Fault::definite("a peer's database is not captured"))
    }
}

#[derive(Debug)]
pub enum Presence {
    /// With the statements that would create it.
    Missing(Recipe),
    /// And able to take the source's rows.
    Present { has_rows: bool },
}

#[derive(Debug)]
pub struct WriteFault {
    /// The index of the first step that failed.
    pub step: usize,
    pub fault: Fault,
}

/// Foreign keys and the application's triggers are suspended for all that a target writes: their
/// effects arrive from the source as changes of their own.
pub trait Target: Ledger + Parking + Roster + ConflictLog + Versions + Send {
    /// Looks at settings and grants. Changes nothing.
    fn check(&mut self) -> Result<Findings, Fault>;
    /// Creates the ledger's tables, and ends any session that an earlier applier of this route left behind.
    fn set_up(&mut self) -> Result<(), Fault>;
    /// As [`crate::Source::identity`].
    fn identity(&mut self) -> Result<String, Fault>;
    /// How many connections can usefully load at once.
    fn load_lanes(&self) -> usize;
    /// The same for two source tables only if they would land in the same table here.
    fn destination(&self, table: &TableName) -> String;
    /// Changes nothing.
    fn inspect(&mut self, definition: &Definition) -> Result<Presence, Fault>;
    /// For the table as it is, or as it would be created. `None` if every value is sure to fit. Changes nothing.
    fn rehearse(&mut self, definition: &Definition) -> Result<Option<Rehearsal>, Fault>;
    /// The statements for those of `needs` that are missing. Changes nothing.
    fn missing(&mut self, needs: &[Need]) -> Result<Vec<String>, Fault>;
    /// Creates those of `needs` that are missing, outside any transaction.
    fn provide(&mut self, needs: &[Need]) -> Result<(), Fault>;

    fn begin(&mut self) -> Result<(), Fault>;
    /// Returns once the transaction is flushed to the target's disk.
    fn commit(&mut self) -> Result<(), Fault>;
    fn rollback(&mut self) -> Result<(), Fault>;

    /// Tells this database's capture that the changes which follow came through these databases. A mark
    /// lasts until the next, or to the end of the transaction.
    fn mark(&mut self, path: &[&str]) -> Result<(), Fault>;
    /// Has a table that this transaction created captured from its commit on, if capture wants it.
    fn capture_created(&mut self, table: &TableName) -> Result<(), Fault>;
    /// Deletes the route's rows from the table that `table` lands in, if there is one.
    fn empty(&mut self, table: &TableName) -> Result<(), Fault>;

    /// Runs statements of a recipe that [`Self::inspect`] gave.
    fn build(&mut self, statements: &[String]) -> Result<(), Fault>;
    fn bind(&mut self, table: &Table) -> Result<(Slot, Folding), Fault>;
    /// Returns once every step is known to have affected exactly the rows that it should.
    fn write(&mut self, steps: &[Step<'_>]) -> Result<(), WriteFault>;
    /// As [`Self::write`], but a fault in the data leaves the transaction as it was, and able to go on.
    fn attempt(&mut self, steps: &[Step<'_>]) -> Result<(), Fault>;
    /// Up to `limit` rows that equal one of `rows` in the columns `by`. Their cells are in this engine's own
    /// form, and absent but for the columns `wanted`.
    fn matching(
        &mut self,
        table: Slot,
        by: &[usize],
        rows: &[Row<'_>],
        wanted: &[usize],
        limit: usize,
    ) -> Result<Vec<RowBuf<'static>>, Fault>;
    /// The table's name and its columns', for [`Self::query`].
    fn quoted_names(&self, table: Slot) -> Result<(String, Vec<String>), Fault>;
    fn query(&mut self, sql: &str) -> Result<Vec<TextRow>, Fault>;

    /// Up to `limit` different values of the columns `shown`, from rows of `child` that refer to no row of `parent`.
    /// `pairs` has each referring column and the one that it refers to.
    fn strays(
        &mut self,
        [child, parent]: [Slot; 2],
        pairs: &[(usize, usize)],
        shown: &[usize],
        limit: usize,
    ) -> Result<Vec<TextRow>, Fault> {
        let ((child, own), (parent, theirs)) = (self.quoted_names(child)?, self.quoted_names(parent)?);
        self.query(&format!(
            "SELECT DISTINCT {} FROM {child} c WHERE {} AND NOT EXISTS (SELECT 1 FROM {parent} p WHERE {}) LIMIT {limit}",
            join(shown, ", ", |&column| format!("c.{}", own[column])),
            join(pairs, " AND ", |&(column, _)| format!("c.{} IS NOT NULL", own[column])),
            join(pairs, " AND ", |&(column, referred)| format!("p.{} = c.{}", theirs[referred], own[column]))
        ))
    }

    /// Updates the rows whose keys are there, and inserts the others.
    fn merge(&mut self, table: Slot, rows: &[RowBuf<'_>]) -> Result<(), Fault>;

    /// If the table can be filled with rows in the form of the source's engine.
    fn native_load(&mut self, _: Slot) -> Option<Box<dyn NativeLoad + '_>> {
        None
    }
}

pub trait NativeLoad {
    /// Inserts the rows of every chunk that `next` gives.
    fn insert(&mut self, next: &mut dyn FnMut() -> Result<Option<Chunk>, Fault>) -> Result<(), Fault>;
}

/// A row of `width` cells, with `cells` in the columns `wanted`.
pub(crate) fn spread<'c>(width: usize, wanted: &[usize], cells: impl IntoIterator<Item = Cell<'c>>) -> RowBuf<'static> {
    let mut row = vec![Cell::Absent; width];
    wanted.iter().zip(cells).for_each(|(&column, cell)| row[column] = cell);
    row.into_iter().collect()
}

pub(crate) fn wrong_count(table: &Table, change: Option<Change<'_>>, affected: u64, expected: u64) -> Fault {
    let fault = match affected < expected {
        true => Fault::definite(MISSING)
            .remedy("put the row back on the target, or copy the table again with `trailgate resync`"),
        false => Fault::definite(REPEATED).remedy("delete the extra rows"),
    };
    about(fault.cause(format!("the change affected {affected} rows instead of {expected}")), table, change)
}

/// Names the table, and the row where it is known.
pub(crate) fn about(fault: Fault, table: &Table, change: Option<Change<'_>>) -> Fault {
    match change {
        Some(change) => fault.key(name_row(table, change.subject())),
        None => fault,
    }
    .table(&table.name)
}

pub(crate) fn refused_row(cause: impl ToString) -> Fault {
    Fault::definite(REFUSED).cause(cause).remedy("change the target's table, its types or its rows so that it fits")
}

const MISSING: &str = "a changed row is missing from the target";
const REPEATED: &str = "a key matches more than one row of the target";
const REFUSED: &str = "the target refused a row";
pub(crate) const MISFIT: &str = "a value does not fit the target";
const CLASH: &str = "the target refused a row, because another has its key or one of its unique values";

pub(crate) fn clash(cause: impl ToString) -> Fault {
    Fault::definite(CLASH).cause(cause).remedy("change or delete the target's row that is in the way")
}

pub fn is_clash(fault: &Fault) -> bool {
    fault.details().what == CLASH
}

pub fn is_missing(fault: &Fault) -> bool {
    fault.details().what == MISSING
}

/// Whether other rows may well go where this one did not.
pub fn is_about_row(fault: &Fault) -> bool {
    [MISSING, REPEATED, REFUSED, MISFIT, CLASH].contains(&fault.details().what.as_str())
}

/// [`Target::attempt`], for an engine whose savepoints are the standard's. `undo` goes back to one.
pub(crate) fn attempt<T: Target + LedgerSql>(
    target: &mut T,
    steps: &[Step<'_>],
    undo: impl FnOnce(&mut T, &str) -> Result<(), Fault>,
) -> Result<(), Fault> {
    target.change("SAVEPOINT trailgate", &[])?;
    let outcome = target.write(steps).map_err(|failure| failure.fault);
    match &outcome {
        Err(fault) if fault.is_transient() => return outcome,
        Err(_) => undo(target, "ROLLBACK TO SAVEPOINT trailgate")?,
        Ok(()) => {}
    }
    target.change("RELEASE SAVEPOINT trailgate", &[]).and(outcome)
}

pub(crate) fn unbound_slot() -> Fault {
    Fault::transient("a table was written to before it was bound")
}

pub(crate) fn table_is_gone(table: &Table) -> Fault {
    Fault::new(Recovery::Resync, "a table is gone from the target").table(&table.name)
}
