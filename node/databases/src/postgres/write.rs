//! Sends steps down one pipeline, and checks each statement's count of rows.

use super::catalog::Relation;
use super::connection::{Connection, Parameter, affected_rows};
use super::copy::{BINARY_HEADER, BINARY_TRAILER};
use super::error::{PgError, PgResult};
use super::sets::{self, Array, put_line, put_tuple};
use super::statements::{BoundTable, Image, Inputs};
use crate::WriteFault;
use crate::ledger::TextRow;
use crate::sql::join;
use crate::target::{about, unbound_slot, wrong_count};
use foldhash::HashMap;
use postgres_protocol::message::{backend::Message, frontend};
use std::sync::Arc;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::{SetAction, Slot, Step};
use trailgate_protocol::record::Change;
use trailgate_protocol::row::{Cell, Row, RowBuf};

/// The replies to this many statements fit the socket's buffer, so neither end can block the other.
const MAX_IN_FLIGHT: usize = 500;
const SEND_BYTES: usize = 64 << 10;
/// Below this, prepared statements beat planning a set-wise one.
const MIN_SET_ROWS: usize = 6;
/// The server starts on one part of a set while the next is being made.
const MAX_SET_ROWS: usize = 25_000;

struct Statement {
    name: String,
    inputs: Inputs,
}

/// The one-row statements that the server has prepared, by table and shape.
#[derive(Default)]
pub(super) struct Prepared {
    by_shape: HashMap<Vec<u8>, Arc<Statement>>,
    named: u64,
}

impl Prepared {
    pub fn len(&self) -> usize {
        self.by_shape.len()
    }

    pub fn forget(&mut self) {
        self.by_shape.clear();
    }
}

struct Awaited<'a> {
    step: usize,
    table: &'a BoundTable,
    rows: Option<u64>,
    row: Option<(Change<'a>, Arc<Statement>)>,
}

pub(super) struct Pipeline<'a> {
    connection: &'a mut Connection,
    tables: &'a [BoundTable],
    prepared: &'a mut Prepared,
    awaited: Vec<Awaited<'a>>,
    step: usize,
    old: Vec<Cell<'a>>,
    new: Vec<Cell<'a>>,
    shape: Vec<u8>,
}

fn load<'a>(cells: &mut Vec<Cell<'a>>, row: Row<'a>) {
    cells.clear();
    cells.extend(row.cells());
}

impl<'a> Pipeline<'a> {
    pub fn new(connection: &'a mut Connection, tables: &'a [BoundTable], prepared: &'a mut Prepared) -> Self {
        let (awaited, old, new, shape) = Default::default();
        Self { connection, tables, prepared, awaited, step: 0, old, new, shape }
    }

    pub fn write(mut self, steps: &'a [Step<'a>]) -> Result<(), WriteFault> {
        let queued = steps.iter().enumerate().try_for_each(|(index, step)| {
            self.step = index;
            self.queue_step(step)
        });
        self.finish(queued)
    }

    pub fn merge(mut self, slot: Slot, rows: &'a [RowBuf<'a>]) -> Result<(), Fault> {
        let queued =
            self.table(slot).and_then(|table| self.queue_set(table, table.builder(true).merge(), rows.iter(), false));
        self.finish(queued).map_err(|failure| failure.fault)
    }

    /// Runs set-wise statements over `rows`, and returns all the rows that they give.
    pub fn select(mut self, slot: Slot, statements: Vec<(String, Inputs)>, rows: &[Row<'a>]) -> PgResult<Vec<TextRow>> {
        let table = self.table(slot)?;
        statements.into_iter().try_for_each(|statement| self.send_set(table, statement, rows.iter().copied()))?;
        frontend::sync(&mut self.connection.output);
        Ok(self.connection.collect()?.0)
    }

    /// A statement that was already on its way may have failed first, and then that is the one to report.
    fn finish(mut self, queued: PgResult<()>) -> Result<(), WriteFault> {
        let outcome = match queued {
            Err(PgError::Io(error)) => Err(error.into()),
            Err(error) if self.awaited.is_empty() => Err(error),
            queued => self.settle().and(queued),
        };
        outcome.map_err(|error| WriteFault { step: self.step, fault: error.into() })
    }

    fn table(&self, slot: Slot) -> PgResult<&'a BoundTable> {
        Ok(self.tables.get(slot.0).ok_or_else(unbound_slot)?)
    }

    fn queue_step(&mut self, step: &'a Step<'a>) -> PgResult<()> {
        match step {
            Step::Row { table, change } => self.queue_row(*table, *change),
            Step::Truncate { tables } => self.queue_truncate(tables),
            Step::Set { table: slot, action, rows } => {
                let table = self.table(*slot)?;
                match action {
                    _ if rows.len() < MIN_SET_ROWS
                        && (*action != SetAction::Delete || rows.len() == 1 || !table.is_keyless()) => {}
                    SetAction::Insert => return self.queue_inserts(table, rows),
                    SetAction::Update => return self.queue_updates(*slot, rows),
                    SetAction::Delete if table.is_keyless() && !table.narrowing.is_empty() => {}
                    SetAction::Delete if table.is_keyless() => {
                        return self.queue_set(table, table.builder(true).delete(false), rows.iter(), true);
                    }
                    SetAction::Delete => {
                        let delete = |rows: &'a [RowBuf<'a>]| {
                            self.queue_set(table, table.builder(true).delete(false), rows.iter(), true)
                        };
                        return rows.chunks(MAX_SET_ROWS).try_for_each(delete);
                    }
                }
                rows.iter().try_for_each(|row| self.queue_row(*slot, action.on(row.row())))
            }
        }
    }

    /// Rows that leave out different columns need different statements.
    fn queue_updates(&mut self, slot: Slot, rows: &'a [RowBuf<'a>]) -> PgResult<()> {
        let table = self.table(slot)?;
        let mut by_absent: HashMap<Vec<usize>, Vec<&'a RowBuf<'a>>> = HashMap::default();
        for row in rows {
            let absent = row.row().cells().enumerate().filter(|(_, cell)| cell.is_absent()).map(|(column, _)| column);
            by_absent.entry(absent.collect()).or_default().push(row);
        }
        for (absent, rows) in by_absent {
            let is_changed = |column: &usize| !absent.contains(column) && !table.identifying.contains(column);
            let changed: Vec<usize> = table.binding.written().filter(is_changed).collect();
            if changed.iter().all(|&column| table.binding.columns[column].engine.is_always_identity) {
                rows.iter().try_for_each(|row| self.queue_row(slot, SetAction::Update.on(row.row())))?;
                continue;
            }
            for rows in rows.chunks(MAX_SET_ROWS) {
                self.queue_set(
                    table,
                    table.builder(true).update(&changed, Image::New, false),
                    rows.iter().copied(),
                    true,
                )?;
            }
        }
        Ok(())
    }

    fn queue_set(
        &mut self,
        table: &'a BoundTable,
        statement: (String, Inputs),
        rows: impl ExactSizeIterator<Item = &'a RowBuf<'a>> + Clone,
        is_counted: bool,
    ) -> PgResult<()> {
        let count = rows.len();
        self.send_set(table, statement, rows.map(RowBuf::row))?;
        self.expect(table, is_counted.then_some(count as u64), None)
    }

    /// The statement is planned anew, for the table's present size.
    fn send_set(
        &mut self,
        table: &BoundTable,
        (sql, inputs): (String, Inputs),
        rows: impl ExactSizeIterator<Item = Row<'a>> + Clone,
    ) -> PgResult<()> {
        let arrays = sets::arrays(table, &inputs.iter().map(|(_, column)| *column).collect::<Vec<_>>(), rows)?;
        frontend::parse("", &sql, arrays.iter().map(|array| array.oid), &mut self.connection.output)?;
        let parameter = |array: Array| Parameter { is_binary: true, value: Some(array.bytes) };
        self.connection.queue("", &arrays.into_iter().map(parameter).collect::<Vec<_>>())
    }

    /// In binary for as long as the rows allow it, and the rest in text.
    fn queue_inserts(&mut self, table: &'a BoundTable, rows: &'a [RowBuf<'a>]) -> PgResult<()> {
        let has_form = table.binding.written().all(|column| table.binary[column].is_some());
        let done = if has_form { self.queue_copy(table, rows, true)? } else { 0 };
        if done < rows.len() { self.queue_copy(table, &rows[done..], false).map(drop) } else { Ok(()) }
    }

    /// Returns how many of `rows` it took.
    fn queue_copy(&mut self, table: &'a BoundTable, rows: &'a [RowBuf<'a>], is_binary: bool) -> PgResult<usize> {
        frontend::parse("", &table.copy(is_binary), None, &mut self.connection.output)?;
        self.connection.queue::<&[u8]>("", &[])?;
        let (mut data, mut count) = (Vec::from(if is_binary { BINARY_HEADER } else { b"" }), 0);
        for row in rows.iter().map(RowBuf::row) {
            match if is_binary {
                put_tuple(table, row, &mut data)
            } else {
                put_line(table, row, &mut data).map(|()| true)
            } {
                Ok(true) => count += 1,
                Ok(false) => break,
                Err(fault) => {
                    // The caller rolls back what was sent so far. A binary COPY must have had its header.
                    self.end_copy(if is_binary && data.starts_with(BINARY_HEADER) { BINARY_HEADER } else { b"" })?;
                    return self.expect(table, None, None).and(Err(fault.into()));
                }
            }
            if data.len() >= SEND_BYTES {
                frontend::CopyData::new(&data[..])?.write(&mut self.connection.output);
                data.clear();
                self.connection.flush()?;
            }
        }
        data.extend_from_slice(if is_binary { BINARY_TRAILER } else { b"" });
        self.end_copy(&data)?;
        self.expect(table, Some(count as u64), None).map(|()| count)
    }

    fn end_copy(&mut self, data: &[u8]) -> PgResult<()> {
        frontend::CopyData::new(data)?.write(&mut self.connection.output);
        frontend::copy_done(&mut self.connection.output);
        Ok(())
    }

    fn queue_row(&mut self, slot: Slot, change: Change<'a>) -> PgResult<()> {
        let table = self.table(slot)?;
        load(&mut self.old, change.subject());
        if let Change::Insert { new } | Change::Update { new, .. } = change {
            load(&mut self.new, new);
        }
        let (old, new) = (&self.old, &self.new);
        let can_narrow = !table.narrowing.is_empty() && table.narrowing.iter().all(|&column| old[column] != Cell::Null);
        let is_changed = |column: &usize| {
            !new[*column].is_absent() && (!table.binding.table.key.contains(column) || !new[*column].is(old[*column]))
        };
        let verb = match change {
            Change::Insert { .. } => 0,
            Change::Update { .. } => 1,
            Change::Delete { .. } => 2,
        };
        self.shape.clear();
        self.shape.extend(slot.0.to_le_bytes().into_iter().chain([verb, u8::from(can_narrow)]));
        if let Change::Update { .. } = change {
            self.shape.extend(table.binding.written().map(|column| u8::from(is_changed(&column))));
        }

        let statement = match self.prepared.by_shape.get(&self.shape) {
            Some(known) => known.clone(),
            None => {
                let builder = table.builder(false);
                let (sql, inputs) = match change {
                    Change::Insert { .. } => builder.insert(),
                    Change::Update { .. } => builder.update(
                        &table.binding.written().filter(is_changed).collect::<Vec<_>>(),
                        Image::Old,
                        can_narrow,
                    ),
                    Change::Delete { .. } => builder.delete(can_narrow),
                };
                self.prepared.named += 1;
                let name = format!("s{}", self.prepared.named);
                frontend::parse(&name, &sql, None, &mut self.connection.output)?;
                self.prepared.by_shape.entry(self.shape.clone()).or_insert(Arc::new(Statement { name, inputs })).clone()
            }
        };
        let parameters = statement.inputs.iter().map(|&(image, column)| {
            let value = table.encode(column, if image == Image::Old { old[column] } else { new[column] })?;
            Ok(Parameter { is_binary: table.is_bytes(column), value })
        });
        let parameters: Vec<_> =
            parameters.collect::<Result<_, _>>().map_err(|fault| about(fault, &table.binding.table, Some(change)))?;
        self.connection.queue(&statement.name, &parameters)?;
        self.expect(table, Some(1), Some((change, statement)))
    }

    fn queue_truncate(&mut self, slots: &[Slot]) -> PgResult<()> {
        let tables = slots.iter().map(|slot| self.table(*slot)).collect::<PgResult<Vec<_>>>()?;
        let statements =
            emptying(&tables.iter().map(|table| (&table.relation, table.own_rows.as_str())).collect::<Vec<_>>());
        for (sql, table) in statements.iter().zip(tables) {
            frontend::parse("", sql, None, &mut self.connection.output)?;
            self.connection.queue::<&[u8]>("", &[])?;
            self.expect(table, None, None)?;
        }
        Ok(())
    }

    fn send_if_full(&mut self) -> PgResult<()> {
        if self.connection.output.len() >= SEND_BYTES { self.connection.flush() } else { Ok(()) }
    }

    fn expect(
        &mut self,
        table: &'a BoundTable,
        rows: Option<u64>,
        row: Option<(Change<'a>, Arc<Statement>)>,
    ) -> PgResult<()> {
        self.awaited.push(Awaited { step: self.step, table, rows, row });
        if self.awaited.len() >= MAX_IN_FLIGHT { self.settle() } else { self.send_if_full() }
    }

    /// Reads every outstanding result. On a failure, `self.step` is the step that it belongs to.
    fn settle(&mut self) -> PgResult<()> {
        frontend::sync(&mut self.connection.output);
        let mut counts = Vec::with_capacity(self.awaited.len());
        let outcome = self.connection.drain(|message| {
            if let Message::CommandComplete(body) = message {
                counts.push(affected_rows(&body));
            }
            Ok(())
        });
        let awaited = std::mem::take(&mut self.awaited);
        for (awaited, &count) in awaited.iter().zip(&counts) {
            if let Some(expected) = awaited.rows.filter(|expected| *expected != count) {
                self.step = awaited.step;
                let change = awaited.row.as_ref().map(|(change, _)| *change);
                return Err(wrong_count(&awaited.table.binding.table, change, count, expected).into());
            }
        }
        match (outcome, awaited.get(counts.len())) {
            (Err(error), Some(failed)) => {
                self.step = failed.step;
                Err(explain(error, failed).into())
            }
            (Ok(()), Some(_)) => Err(PgError::unexpected("too few results")),
            (outcome, None) => outcome,
        }
    }
}

/// Each table comes with the clause that picks the route's rows. TRUNCATE is refused while a table that
/// is not emptied has a foreign key to one that is.
pub(super) fn emptying(tables: &[(&Relation, &str)]) -> Vec<String> {
    let is_emptied = |oid: &u32| tables.iter().any(|(table, _)| table.oid == *oid);
    match tables.iter().all(|(table, own_rows)| own_rows.is_empty() && table.referenced_by.iter().all(is_emptied)) {
        true => vec![format!("TRUNCATE {}", join(tables, ", ", |(table, _)| table.only()))],
        false => tables.iter().map(|(table, own_rows)| format!("DELETE FROM {}{own_rows}", table.only())).collect(),
    }
}

/// The server names a parameter that it cannot read by number, which gives the column.
fn explain(error: PgError, failed: &Awaited<'_>) -> Fault {
    let table = &failed.table.binding.table;
    let column = || {
        let PgError::Server(error) = &error else { return None };
        let (_, rest) = error.context.as_ref()?.split_once("parameter $")?;
        let number: usize = rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
        failed.row.as_ref()?.1.inputs.get(number.checked_sub(1)?).map(|(_, column)| &table.columns[*column].name)
    };
    let fault = match column() {
        Some(column) => Fault::from(error).column(column),
        None => error.into(),
    };
    about(fault, table, failed.row.as_ref().map(|(change, _)| *change))
}
