//! Sends steps as packets of statements, and checks each statement's count of rows.
//!
//! One packet is made while the server works on the one before.

use super::catalog::Relation;
use super::connection::{Connection, Done};
use super::error::{MyError, MyResult};
use super::literal::{Stored, Writing, encode};
use super::shape::Form;
use crate::WriteFault;
use crate::binding::Binding;
use crate::ledger::TextRow;
use crate::sql::{join, quote};
use crate::target::{about, unbound_slot, wrong_count};
use std::io::Write;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::{SetAction, Slot, Step};
use trailgate_protocol::record::Change;
use trailgate_protocol::row::{Cell, Row, RowBuf};

const PACKET_BYTES: usize = 256 << 10;
/// Beyond this, the optimiser may give up on a list's ranges, and scan the table.
const MAX_LISTED: usize = 1000;

pub(super) struct BoundTable {
    pub binding: Binding<Writing>,
    /// Quoted, as are `columns`.
    pub name: String,
    pub columns: Vec<String>,
    pub own_rows: String,
    /// Starts a statement that gives a value to each written column.
    insert: String,
    /// Ends one so that it updates the rows that are there, if the primary key is the source's key.
    upsert: Option<String>,
    /// Finding one row takes a pass over the whole table.
    must_scan: bool,
}

impl BoundTable {
    pub fn new(binding: Binding<Writing>, relation: &Relation, own_rows: String) -> Self {
        let (name, key) = (quote(&relation.name.name), &binding.table.key);
        let columns: Vec<String> = binding.columns.iter().map(|target| quote(&target.column.name)).collect();
        let primary: Vec<String> =
            relation.columns.iter().filter(|column| column.is_key).map(|column| quote(&column.name)).collect();
        let is_primary = !key.is_empty()
            && primary.len() == key.len()
            && key.iter().all(|&column| primary.contains(&columns[column]));
        let assign = |column: usize| match key.contains(&column) {
            // A missing row must fail, and not update another that has one of its unique values.
            true => format!("{0} = IF({0} = VALUES({0}), {0}, NULL)", columns[column]),
            false => format!("{0} = VALUES({0})", columns[column]),
        };
        let has_other_unique = relation.indexes.iter().filter(|index| index.is_unique).count() > 1;
        let assigned: Vec<usize> =
            binding.written().filter(|column| has_other_unique || !key.contains(column)).collect();
        Self {
            insert: format!(
                "INSERT INTO {name} ({}) ",
                join(binding.written(), ", ", |column| columns[column].clone())
            ),
            upsert: (is_primary && !assigned.is_empty())
                .then(|| format!(" ON DUPLICATE KEY UPDATE {}", join(assigned, ", ", assign))),
            must_scan: key.is_empty() && relation.indexes.is_empty(),
            binding,
            name,
            columns,
            own_rows,
        }
    }
}

/// Where `=` would not tell all values apart: what to compare of the column, and what goes around the value.
pub(super) fn exact_form(form: &Form, name: &str) -> Option<(String, [&'static str; 2])> {
    let text = || format!("CAST(CONVERT({name} USING utf8mb4) AS BINARY)");
    Some(match form {
        Form::Json => (format!("CAST({name} AS BINARY)"), ["CAST(CAST(", " AS JSON) AS BINARY)"]),
        Form::Geometry(_) => (format!("hex({name})"), ["hex(", ")"]),
        Form::Char(_) => (text(), ["CAST(rtrim(", ") AS BINARY)"]),
        Form::Varchar(_) | Form::Text(_) | Form::JsonText => (text(), ["CAST(", " AS BINARY)"]),
        _ => return None,
    })
}

#[derive(Clone, Copy)]
enum Expected {
    Anything,
    Affected(u64),
    /// Each of this many rows found its key.
    Found(u64),
}

struct Awaited<'a> {
    step: usize,
    table: &'a BoundTable,
    expected: Expected,
    change: Option<Change<'a>>,
}

pub(super) struct Pipeline<'a> {
    connection: &'a mut Connection,
    tables: &'a [BoundTable],
    step: usize,
    /// The statement that is being made, and how many of its values went ahead of it.
    pub sql: Vec<u8>,
    variables: usize,
    packet: Vec<u8>,
    queued: Vec<Awaited<'a>>,
    sent: Vec<Awaited<'a>>,
}

impl<'a> Pipeline<'a> {
    pub fn new(connection: &'a mut Connection, tables: &'a [BoundTable]) -> Self {
        let (step, sql, variables, packet, queued, sent) = Default::default();
        Self { connection, tables, step, sql, variables, packet, queued, sent }
    }

    pub fn write(mut self, steps: &'a [Step<'a>]) -> Result<(), WriteFault> {
        let queued = steps.iter().enumerate().try_for_each(|(index, step)| {
            self.step = index;
            self.queue_step(step)
        });
        self.finish(queued)
    }

    pub fn merge(mut self, slot: Slot, rows: &'a [RowBuf<'a>]) -> Result<(), Fault> {
        let queued = self.table(slot).and_then(|table| match &table.upsert {
            Some(upsert) => self.queue_inserts(table, rows, upsert, |_| Expected::Anything),
            None => rows.iter().try_for_each(|row| {
                self.change(table, SetAction::Update.on(row.row()))?;
                self.queue(table, Expected::Anything, None)?;
                write!(self.sql, "{}SELECT ", table.insert)?;
                self.values(table, row.row(), |column| !table.binding.columns[column].generated)?;
                self.sql.extend(b" FROM DUAL WHERE ROW_COUNT() = 0");
                self.queue(table, Expected::Anything, None)
            }),
        });
        self.finish(queued).map_err(|failure| failure.fault)
    }

    /// Returns the statement that has been made, for the caller to send.
    pub fn take(&mut self) -> MyResult<Vec<u8>> {
        self.send().and_then(|()| self.collect())?;
        Ok(std::mem::take(&mut self.sql))
    }

    /// An earlier statement may fail too, and then that is the one to report.
    fn finish(mut self, queued: MyResult<()>) -> Result<(), WriteFault> {
        let outcome = match queued {
            Err(MyError::Io(error)) => Err(error.into()),
            queued => self.send().and_then(|()| self.collect()).and(queued),
        };
        outcome.map_err(|error| WriteFault { step: self.step, fault: error.into() })
    }

    fn table(&self, slot: Slot) -> MyResult<&'a BoundTable> {
        Ok(self.tables.get(slot.0).ok_or_else(unbound_slot)?)
    }

    fn queue_step(&mut self, step: &'a Step<'a>) -> MyResult<()> {
        match step {
            Step::Row { table, change } => self.queue_row(self.table(*table)?, *change),
            // TRUNCATE would commit.
            Step::Truncate { tables } => tables.iter().try_for_each(|slot| {
                let table = self.table(*slot)?;
                write!(self.sql, "DELETE FROM {}{}", table.name, table.own_rows)?;
                self.queue(table, Expected::Anything, None)
            }),
            Step::Set { table, action, rows } => match (self.table(*table)?, action) {
                (table, SetAction::Insert) if rows.len() > 1 => self.queue_inserts(table, rows, "", Expected::Affected),
                (table @ BoundTable { upsert: Some(upsert), .. }, SetAction::Update) if rows.len() > 1 => rows
                    .chunk_by(|a, b| a.row().is_complete() && b.row().is_complete())
                    .try_for_each(|rows| match rows {
                        [row] => self.queue_row(table, action.on(row.row())),
                        _ => self.queue_inserts(table, rows, upsert, Expected::Found),
                    }),
                (table, SetAction::Delete) if rows.len() > 1 && !table.binding.table.key.is_empty() => {
                    let listed = (PACKET_BYTES
                        / (1 + rows[0].row().key(&table.binding.table.key).map_or(0, |key| key.len())))
                    .clamp(1, MAX_LISTED);
                    rows.chunks(listed).try_for_each(|rows| {
                        write!(self.sql, "DELETE FROM {} WHERE ", table.name)?;
                        self.is_among(table, &table.binding.table.key, rows.iter().map(RowBuf::row))?;
                        self.queue(table, Expected::Affected(rows.len() as u64), None)
                    })
                }
                (table, SetAction::Delete) if table.must_scan => super::scan::delete(self, table, rows),
                (table, _) => rows.iter().try_for_each(|row| self.queue_row(table, action.on(row.row()))),
            },
        }
    }

    fn queue_inserts(
        &mut self,
        table: &'a BoundTable,
        rows: &[RowBuf<'_>],
        ending: &str,
        expected: fn(u64) -> Expected,
    ) -> MyResult<()> {
        let mut count = 0;
        for (nth, row) in rows.iter().enumerate() {
            if count == 0 {
                write!(self.sql, "{}VALUES (", table.insert)?
            } else {
                self.sql.extend(b",(")
            }
            self.values(table, row.row(), |column| !table.binding.columns[column].generated)?;
            self.sql.push(b')');
            count += 1;
            if self.sql.len() > PACKET_BYTES || self.variables > 0 || nth + 1 == rows.len() {
                self.sql.extend(ending.bytes());
                match expected(std::mem::take(&mut count)) {
                    // The server counts duplicates only where there are several rows.
                    Expected::Found(1) => {
                        self.sql.clear();
                        self.change(table, SetAction::Update.on(row.row()))?;
                        self.queue(table, Expected::Affected(1), None)?;
                    }
                    expected => self.queue(table, expected, None)?,
                }
            }
        }
        Ok(())
    }

    fn queue_row(&mut self, table: &'a BoundTable, change: Change<'a>) -> MyResult<()> {
        self.change(table, change)?;
        self.queue(table, Expected::Affected(1), Some(change))
    }

    fn change(&mut self, table: &'a BoundTable, change: Change<'_>) -> MyResult<()> {
        match change {
            Change::Insert { new } => {
                write!(self.sql, "{}VALUES (", table.insert)?;
                self.values(table, new, |column| !table.binding.columns[column].generated)?;
                return Ok(self.sql.write_all(b")")?);
            }
            Change::Delete { .. } => write!(self.sql, "DELETE FROM {}", table.name)?,
            Change::Update { old, new } => {
                write!(self.sql, "UPDATE {} SET ", table.name)?;
                let written = new
                    .cells()
                    .zip(old.unwrap_or(new).cells())
                    .enumerate()
                    .filter(|(column, _)| !table.binding.columns[*column].generated);
                for (nth, (column, (cell, old))) in written.enumerate() {
                    write!(self.sql, "{}{} = ", if nth > 0 { ", " } else { "" }, table.columns[column])?;
                    // Left out, a column that is ON UPDATE CURRENT_TIMESTAMP would change.
                    match cell.is_absent() || (table.binding.table.key.contains(&column) && cell.is(old)) {
                        true => self.sql.extend(table.columns[column].bytes()),
                        false => self.value(table, column, cell, change.subject())?,
                    }
                }
            }
        }
        self.sql.extend(b" WHERE ");
        if table.binding.table.key.is_empty() {
            self.is_exactly(table, "", &table.binding.identifying(), change.subject())?;
            Ok(self.sql.write_all(b" LIMIT 1")?)
        } else {
            self.equals(table, |column, _| table.columns[column].clone(), &table.binding.table.key, change.subject())
        }
    }

    #[inline]
    fn value(&mut self, table: &'a BoundTable, column: usize, cell: Cell<'_>, row: Row<'_>) -> MyResult<()> {
        self.stored(table, column, cell, row).map(|stored| stored.put(&mut self.sql))
    }

    /// A value that could take its statement past the packet limit goes ahead of it in pieces, into a variable.
    #[inline]
    fn stored<'c>(
        &mut self,
        table: &'a BoundTable,
        column: usize,
        cell: Cell<'c>,
        row: Row<'_>,
    ) -> MyResult<Stored<'c>> {
        let stored = encode(&table.binding, column, cell)
            .map_err(|fault| about(fault, &table.binding.table, Some(SetAction::Insert.on(row))))?;
        let is_large =
            |bytes: &[u8]| bytes.len() > 4096 && bytes.len() > self.connection.max_packet / (8 * table.columns.len());
        let (Stored::Text(bytes) | Stored::Bytes(bytes)) = &stored else { return Ok(stored) };
        if !is_large(bytes) {
            return Ok(stored);
        }
        self.variables += 1;
        let (statement, variables) = (std::mem::take(&mut self.sql), self.variables);
        for (nth, piece) in bytes.chunks(self.connection.max_packet / 4).enumerate() {
            if nth == 0 {
                write!(self.sql, "SET @v{variables} = (")?
            } else {
                write!(self.sql, "SET @v{variables} = CONCAT(@v{variables}, ")?
            }
            Stored::Bytes(piece.into()).put(&mut self.sql);
            self.sql.push(b')');
            self.queue(table, Expected::Anything, None)?;
        }
        (self.sql, self.variables) = (statement, variables);
        let is_text = matches!(stored, Stored::Text(_));
        Ok(Stored::Sql(
            if is_text { format!("CONVERT(@v{variables} USING utf8mb4)") } else { format!("@v{variables}") }.into(),
        ))
    }

    #[inline]
    fn values(&mut self, table: &'a BoundTable, row: Row<'_>, is_wanted: impl Fn(usize) -> bool) -> MyResult<()> {
        for (column, cell) in row.cells().enumerate().filter(|(column, _)| is_wanted(*column)) {
            self.value(table, column, cell, row)?;
            self.sql.push(b',');
        }
        self.sql.pop_if(|last| *last == b',');
        Ok(())
    }

    pub fn is_among<'r>(
        &mut self,
        table: &'a BoundTable,
        columns: &[usize],
        rows: impl Iterator<Item = Row<'r>>,
    ) -> MyResult<()> {
        let ascending = (0..table.columns.len()).filter(|column| columns.contains(column));
        write!(self.sql, "({}) IN (", join(ascending, ", ", |column| table.columns[column].clone()))?;
        for row in rows {
            self.sql.push(b'(');
            self.values(table, row, |column| columns.contains(&column))?;
            self.sql.extend(b"),");
        }
        self.sql.pop();
        Ok(self.sql.write_all(b")")?)
    }

    /// `name` is given each column and its place among `columns`.
    pub fn equals(
        &mut self,
        table: &'a BoundTable,
        name: impl Fn(usize, usize) -> String,
        columns: &[usize],
        row: Row<'_>,
    ) -> MyResult<()> {
        for (nth, &column) in columns.iter().enumerate() {
            write!(self.sql, "{}{} = ", if nth > 0 { " AND " } else { "" }, name(column, nth))?;
            self.value(table, column, row.cells().nth(column).unwrap_or(Cell::Absent), row)?;
        }
        Ok(())
    }

    /// The plain comparison can use an index, and that of bytes tells apart what a collation does not.
    pub fn is_exactly(&mut self, table: &'a BoundTable, alias: &str, columns: &[usize], row: Row<'_>) -> MyResult<()> {
        self.sql.extend(b"TRUE");
        for (column, cell) in row.cells().enumerate().filter(|(column, _)| columns.contains(column)) {
            let (name, stored) = (format!("{alias}{}", table.columns[column]), self.stored(table, column, cell, row)?);
            let form = &table.binding.columns[column].engine.shape.form;
            let exact = exact_form(form, &name);
            let is_indexable = matches!((form, &stored), (Form::Varchar(_), Stored::Text(_)));
            let plain = (exact.is_none() || is_indexable).then(|| (name.clone(), ["", ""]));
            for (held, [before, after]) in plain.into_iter().chain(exact) {
                write!(self.sql, " AND {held} <=> {before}")?;
                stored.put(&mut self.sql);
                self.sql.extend(after.bytes());
            }
        }
        Ok(())
    }

    /// Deletes up to `copies` rows that are exactly `row`.
    pub fn queue_copies(&mut self, table: &'a BoundTable, row: Row<'a>, copies: u64) -> MyResult<()> {
        write!(self.sql, "DELETE FROM {} WHERE ", table.name)?;
        self.is_exactly(table, "", &table.binding.identifying(), row)?;
        write!(self.sql, " LIMIT {copies}")?;
        self.queue(table, Expected::Affected(copies), Some(Change::Delete { old: row }))
    }

    /// Runs a statement now, after all that is queued. Returns its first row, and how many it affected.
    pub fn run(&mut self, sql: &[u8]) -> MyResult<(Option<TextRow>, u64)> {
        self.send().and_then(|()| self.collect())?;
        self.connection.execute(sql).map(|(mut rows, affected)| (rows.pop(), affected))
    }

    pub fn max_packet(&self) -> usize {
        self.connection.max_packet
    }

    fn queue(&mut self, table: &'a BoundTable, expected: Expected, change: Option<Change<'a>>) -> MyResult<()> {
        if self.packet.len() + self.sql.len() > PACKET_BYTES {
            self.send()?;
        }
        self.packet.extend(self.queued.first().map(|_| b';'));
        self.packet.append(&mut self.sql);
        self.variables = 0;
        self.queued.push(Awaited { step: self.step, table, expected, change });
        Ok(())
    }

    fn send(&mut self) -> MyResult<()> {
        let (packet, queued) = (std::mem::take(&mut self.packet), std::mem::take(&mut self.queued));
        if queued.is_empty() {
            return Ok(());
        }
        self.collect()?;
        self.sent = queued;
        self.connection.send(&packet)
    }

    /// Reads the results of the packet that was sent. On a failure, `self.step` is the step that it belongs to.
    fn collect(&mut self) -> MyResult<()> {
        let (sent, mut results) = (std::mem::take(&mut self.sent), Vec::<Done>::new());
        if sent.is_empty() {
            return Ok(());
        }
        let outcome = self.connection.results(|_| Ok(()), |done| results.push(done));
        for (awaited, done) in sent.iter().zip(&results) {
            let (count, expected) = match awaited.expected {
                Expected::Anything => continue,
                Expected::Affected(expected) => (done.affected, expected),
                Expected::Found(expected) => (done.duplicates.unwrap_or(0), expected),
            };
            if count != expected {
                self.step = awaited.step;
                return Err(wrong_count(&awaited.table.binding.table, awaited.change, count, expected).into());
            }
        }
        match (outcome, sent.get(results.len())) {
            (Err(error), Some(failed)) => {
                self.step = failed.step;
                Err(about(error.into(), &failed.table.binding.table, failed.change).into())
            }
            (Ok(()), Some(_)) => Err(MyError::unreadable("too few results")),
            (outcome, None) => outcome,
        }
    }
}
