//! Writes steps to one table. SQLite runs in this process, so a prepared statement per row is the fast way.

use super::catalog::Relation;
use super::connection::{File, SqliteResult};
use super::types::{Affinity, cell, sql_value, store};
use crate::binding::Binding;
use crate::sql::{join, quote};
use crate::target::{about, wrong_count};
use foldhash::HashMap;
use rusqlite::CachedStatement;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::record::Change;
use trailgate_protocol::row::{Cell, RowBuf};
use trailgate_protocol::schema::Kind;
use trailgate_protocol::value::{Misfit, Value};

#[derive(Debug, Clone)]
pub(super) struct Writing {
    pub affinity: Affinity,
    pub is_rowid: bool,
}

pub(super) struct BoundTable {
    pub binding: Binding<Writing>,
    pub relation: Relation,
    identifying: Vec<usize>,
}

/// Writes changes to one table, keeping the last statement for as long as it fits.
pub(super) struct TableWriter<'a> {
    table: &'a BoundTable,
    file: &'a File,
    /// The kind of change and the columns that it sets.
    last: Option<(std::mem::Discriminant<Change<'a>>, Vec<usize>, CachedStatement<'a>)>,
    set: Vec<usize>,
    old: Vec<Cell<'a>>,
    new: Vec<Cell<'a>>,
}

#[inline]
pub(super) fn stored<'c>(binding: &Binding<Writing>, index: usize, cell: Cell<'c>) -> Result<Value<'c>, Fault> {
    let target = &binding.columns[index].engine;
    match cell {
        Cell::Absent => Err(binding.absent(index)),
        _ if binding.same_type[index] && !(target.is_rowid && cell == Cell::Null) => Ok(Value::read(cell, Kind::Any)),
        _ => binding.fit(index, cell, |value| match value {
            Value::Null if target.is_rowid => Err(Misfit("would be replaced by a new number")),
            value => store(value, target.affinity),
        }),
    }
}

impl BoundTable {
    pub fn new(binding: Binding<Writing>, relation: Relation) -> Self {
        Self { identifying: binding.identifying(), binding, relation }
    }

    pub fn writer<'a>(&'a self, file: &'a File) -> TableWriter<'a> {
        TableWriter { table: self, file, last: None, set: Vec::new(), old: Vec::new(), new: Vec::new() }
    }

    pub fn name(&self) -> String {
        format!("main.{}", quote(&self.relation.name))
    }

    pub fn column(&self, index: usize) -> String {
        quote(&self.binding.columns[index].column.name)
    }

    #[inline]
    pub fn stored<'c>(&self, index: usize, cell: Cell<'c>) -> Result<Value<'c>, Fault> {
        stored(&self.binding, index, cell)
    }

    /// The identifying values are parameters `first`, `first + 1`, and so on.
    fn finds_row(&self, first: usize) -> String {
        let columns =
            || self.identifying.iter().zip(first..).map(|(&index, parameter)| (self.column(index), parameter));
        if !self.binding.table.key.is_empty() {
            return join(columns(), " AND ", |(column, parameter)| format!("{column} = ?{parameter}"));
        }
        // The plain comparison can use an index, and the strict one tells apart what a collation does not.
        let given = |each: fn(String) -> String| join(columns(), ", ", |(_, parameter)| each(format!("?{parameter}")));
        let held = |each: fn(String) -> String| join(columns(), ", ", |(column, _)| each(column));
        let strictly = |value| format!("{value} COLLATE BINARY, typeof({value})");
        let is_equal =
            format!("({}) IS ({}) AND ({}) IS ({})", held(|c| c), given(|p| p), held(strictly), given(strictly));
        match self.relation.rowid {
            Some(rowid) => format!("{rowid} = (SELECT {rowid} FROM {} WHERE {is_equal} LIMIT 1)", self.name()),
            None => is_equal,
        }
    }

    /// OR ABORT overrides any conflict clause of the table's, which would drop or displace a row.
    fn sql(&self, change: Change<'_>, set: &[usize]) -> String {
        let (name, numbered) = (self.name(), || set.iter().zip(1..));
        match change {
            Change::Insert { .. } => {
                let (columns, values) =
                    (join(set, ", ", |&index| self.column(index)), join(numbered(), ", ", |(_, n)| format!("?{n}")));
                format!("INSERT OR ABORT INTO {name} ({columns}) VALUES ({values})")
            }
            Change::Update { .. } => {
                let assignments = join(numbered(), ", ", |(&index, n)| format!("{} = ?{n}", self.column(index)));
                format!("UPDATE OR ABORT {name} SET {assignments} WHERE {}", self.finds_row(set.len() + 1))
            }
            Change::Delete { .. } => format!("DELETE FROM {name} WHERE {}", self.finds_row(1)),
        }
    }

    /// Whether finding one row takes a pass over the whole table.
    pub fn must_scan(&self) -> bool {
        let has_index = !self.relation.primary_key.is_empty()
            || self.relation.indexes.iter().any(|index| index.plain_columns().is_some());
        self.binding.table.key.is_empty() && !has_index
    }

    /// Deletes one copy of each of `rows` in a single pass.
    pub fn delete_by_scan(&self, file: &File, rows: &[RowBuf<'_>]) -> SqliteResult<()> {
        let mut unfound: HashMap<Vec<u8>, usize> = HashMap::default();
        for row in rows {
            let mut image = Vec::new();
            for (index, given) in row.row().cells().enumerate().filter(|(index, _)| self.identifying.contains(index)) {
                cell(sql_value(&self.stored(index, given)?)).put(&mut image);
            }
            *unfound.entry(image).or_default() += 1;
        }
        let (rowid, columns) =
            (self.relation.rowid.unwrap_or("rowid"), join(&self.identifying, ", ", |&index| self.column(index)));
        let mut select = file.sql.prepare(&format!("SELECT {rowid}, {columns} FROM {}", self.name()))?;
        let (mut held, mut found, mut image) = (select.query([])?, Vec::new(), Vec::new());
        while found.len() < rows.len() {
            let Some(row) = held.next()? else {
                return Err(wrong_count(&self.binding.table, None, found.len() as u64, rows.len() as u64).into());
            };
            image.clear();
            (1..=self.identifying.len()).try_for_each(|at| row.get_ref(at).map(|value| cell(value).put(&mut image)))?;
            if let Some(left) = unfound.get_mut(&image).filter(|left| **left > 0) {
                *left -= 1;
                found.push(row.get::<_, i64>(0)?);
            }
        }
        drop(held);
        let mut delete = file.sql.prepare(&format!("DELETE FROM {} WHERE {rowid} = ?1", self.name()))?;
        Ok(found.into_iter().try_for_each(|id| delete.execute([id]).map(drop))?)
    }
}

impl<'a> TableWriter<'a> {
    pub fn write(&mut self, change: Change<'a>) -> Result<(), Fault> {
        match self.try_write(change)? {
            1 => Ok(()),
            affected => Err(wrong_count(&self.table.binding.table, Some(change), affected, 1)),
        }
    }

    /// Returns how many rows it affected.
    pub fn try_write(&mut self, change: Change<'a>) -> Result<u64, Fault> {
        self.execute(change).map_err(|error| about(error.0, &self.table.binding.table, Some(change)))
    }

    fn execute(&mut self, change: Change<'a>) -> SqliteResult<u64> {
        let (table, is_insert) = (self.table, matches!(change, Change::Insert { .. }));
        self.old.clear();
        self.new.clear();
        self.set.clear();
        if !is_insert {
            self.old.extend(change.subject().cells());
        }
        if let Change::Insert { new } | Change::Update { new, .. } = change {
            self.new.extend(new.cells());
            let (old, new) = (&self.old, &self.new);
            let is_kept_key = |index: usize| table.binding.table.key.contains(&index) && new[index].is(old[index]);
            self.set.extend(
                table.binding.written().filter(|&index| is_insert || !(new[index].is_absent() || is_kept_key(index))),
            );
            if self.set.is_empty() {
                // Nothing changes, but the row must still be there.
                self.set.extend(table.binding.written().find(|&index| !new[index].is_absent()));
            }
        }
        let kind = std::mem::discriminant(&change);
        let (_, _, statement) = match &mut self.last {
            Some(last) if last.0 == kind && last.1 == self.set => last,
            last => last.insert((kind, self.set.clone(), self.file.sql.prepare_cached(&table.sql(change, &self.set))?)),
        };
        let identifying = table.identifying.iter().filter(|_| !is_insert).map(|&index| (index, self.old[index]));
        for (parameter, (index, cell)) in
            (1..).zip(self.set.iter().map(|&index| (index, self.new[index])).chain(identifying))
        {
            statement.raw_bind_parameter(parameter as usize, sql_value(&table.stored(index, cell)?))?;
        }
        Ok(statement.raw_execute()? as u64)
    }
}
