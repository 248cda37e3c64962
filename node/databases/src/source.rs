//! What an engine provides in order to be captured.

use crate::Findings;
use std::sync::Arc;
use trailgate_protocol::chunk::Form;
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::{History, Position};
use trailgate_protocol::record::Path;
use trailgate_protocol::schema::{Definition, Table, TableName};

/// One capture: which cluster's, and of which tables.
#[derive(Clone)]
pub struct SourceScope {
    pub cluster: String,
    /// The cluster's name for the database.
    pub database: String,
    pub wants: Arc<dyn Fn(&TableName) -> bool + Send + Sync>,
    /// Whether some route needs the whole old row of each update and delete.
    pub needs_old_rows: Arc<dyn Fn(&TableName) -> bool + Send + Sync>,
    /// Whether any route passes on the changes that came by a path.
    pub forwards: Arc<dyn Fn(Path<'_>) -> bool + Send + Sync>,
}

impl SourceScope {
    /// For work that reads no changes.
    pub(crate) fn of_no_tables(cluster: &str, database: &str) -> Self {
        Self {
            cluster: cluster.into(),
            database: database.into(),
            wants: Arc::new(|_| false),
            needs_old_rows: Arc::new(|_| false),
            forwards: Arc::new(|_| true),
        }
    }
}

/// Reads the path in a mark: names with commas between.
pub(crate) fn marked_path<'b>(mark: &str, buffer: &'b mut Vec<u8>) -> Path<'b> {
    Path::pack(mark.split(',').filter(|name| !name.is_empty()), buffer)
}

#[derive(Debug, Default)]
pub struct Survey {
    /// Every user table, wanted or not.
    pub names: Vec<TableName>,
    pub tables: Vec<Definition>,
    /// Wanted tables whose changes cannot be captured.
    pub refused: Vec<(TableName, Fault)>,
}

/// The stretch of log that a source can still give.
#[derive(Debug, Clone)]
pub struct Origin {
    pub history: History,
    pub oldest: Position,
    pub newest: Position,
}

pub trait Source: Send {
    /// Looks at settings and grants. Changes nothing.
    fn check(&mut self) -> Result<Findings, Fault>;
    /// The same for two connections only if they reach the same database, however their URLs spell it.
    fn identity(&mut self) -> Result<String, Fault>;
    /// Describes the wanted tables as they are now. Changes nothing.
    fn survey(&mut self) -> Result<Survey, Fault>;
    /// The history that capture was set up with, if it has been.
    fn history(&mut self) -> Result<Option<History>, Fault>;
    /// Makes the database keep a log of the wanted tables. A log that was lost is never made again here.
    fn set_up(&mut self) -> Result<Origin, Fault>;
    /// Gives up the log, so that the next [`Self::set_up`] starts a new history.
    fn abandon_history(&mut self) -> Result<(), Fault>;
    /// Starts capturing new tables, and writes a notice into the log for each that is new or changed.
    /// Returns the tables that are captured.
    fn refresh(&mut self) -> Result<Vec<TableName>, Fault>;
    /// A position that capture will soon reach, and that is past all that has been committed.
    fn now(&mut self) -> Result<Position, Fault>;
    fn snapshot(&mut self) -> Result<Arc<dyn Snapshot>, Fault>;
    /// As [`Snapshot::read`], at no position in particular. Changes nothing, and needs no set-up.
    fn preview(&mut self, table: &Table, emit: &mut dyn FnMut(Vec<u8>) -> Result<(), Fault>) -> Result<(), Fault>;
    /// Feeds `cutter` from where it has reached, until cancelled.
    fn read_log(&mut self, cutter: &mut Cutter, sink: &mut dyn LogSink) -> Result<(), Fault>;
}

pub trait LogSink {
    /// Takes the batches that `cutter` has ready.
    fn store(&mut self, cutter: &mut Cutter) -> Result<(), Fault>;
    /// The log has nothing more for now.
    fn idle(&mut self, cutter: &mut Cutter) -> Result<(), Fault>;
    /// Reading is about to end: makes all that was read safe.
    fn settle(&mut self, cutter: &mut Cutter) -> Result<(), Fault>;
    /// The source may forget its log up to here, and no further.
    fn released(&self) -> Option<Position>;
}

/// The tables as they were at one position. Several may be read at once.
pub trait Snapshot: Send + Sync {
    fn position(&self) -> Position;
    /// Gives `emit` the rows as packed chunks. The fault is transient if the table has changed since.
    fn read(&self, table: &Table, form: Form, emit: &mut dyn FnMut(Vec<u8>) -> Result<(), Fault>) -> Result<(), Fault>;
}

pub(crate) fn only_cells(form: Form) -> Result<(), Fault> {
    (form == Form::Cells)
        .then_some(())
        .ok_or_else(|| Fault::transient("rows were asked for in a form that this engine lacks"))
}

pub(crate) fn changed_during_load(table: &Table) -> Fault {
    Fault::transient("a table was altered or rewritten as its load began").table(&table.name)
}

pub(crate) fn cannot_capture(table: &TableName, cause: impl ToString, remedy: &str) -> Fault {
    Fault::definite("a table's changes cannot be captured")
        .table(table)
        .cause(cause)
        .remedy(format!("{remedy}leave the table out with `except`"))
}

pub(crate) fn set_up_is_gone() -> Fault {
    Fault::broken_history("Trailgate's objects are gone from the source: it was torn down, replaced or restored")
}

pub(crate) fn new_history() -> History {
    History(format!("{:016x}", fastrand::u64(..)))
}
