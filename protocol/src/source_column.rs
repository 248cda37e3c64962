//! Consolidation: gives a source's tables and rows one more column, which holds the source's name and
//! joins every key. From there on, one source's rows cannot be mistaken for another's.

use crate::batch::Contents;
use crate::encoding::FormatError;
use crate::fault::Fault;
use crate::record::{Change, Record};
use crate::row::{Cell, Row, RowBuf};
use crate::schema::{Column, Definition, Kind, Table};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceColumn {
    pub name: String,
    pub source: String,
}

impl SourceColumn {
    fn add_to_table(&self, table: &mut Table) {
        if !table.key.is_empty() {
            table.key.push(table.columns.len());
        }
        table.cascades.iter_mut().for_each(|cascade| cascade.columns.push((self.name.clone(), self.name.clone())));
        let kind = Kind::Text { max_chars: None };
        table.columns.push(Column { name: self.name.clone(), kind, native_type: "text".into() });
    }

    /// The source's own table, from one that has this column.
    pub fn remove_from(table: &Table) -> Table {
        let mut table = table.clone();
        table.columns.pop();
        table.key.pop();
        table.cascades.iter_mut().for_each(|cascade| drop(cascade.columns.pop()));
        table
    }

    /// The source's statements for its table no longer apply, so the target writes its own.
    pub fn add_to_definition(&self, definition: &mut Definition) -> Result<(), Fault> {
        let (at, table) = (definition.table.columns.len(), &mut definition.table);
        if table.columns.iter().any(|column| column.name.eq_ignore_ascii_case(&self.name)) {
            return Err(Fault::definite("a table already has the column that is to hold its source's name")
                .table(&table.name)
                .column(&self.name)
                .remedy("give `source_column` another name"));
        }
        self.add_to_table(table);
        definition.not_null.push(at);
        definition.traits.iter_mut().for_each(|traits| traits.is_counter = false);
        definition.traits.push(Default::default());
        let unique = definition.indexes.iter_mut().filter(|index| index.unique).map(|index| &mut index.columns);
        unique.chain([&mut definition.primary_key]).filter(|key| !key.is_empty()).for_each(|key| key.insert(0, at));
        definition.recipe.before_rows.clear();
        definition.recipe.after_rows.clear();
        Ok(())
    }

    #[inline]
    pub fn add_to_row(&self, row: Row<'_>) -> RowBuf<'static> {
        row.with(Cell::Text(self.source.as_bytes()))
    }

    pub fn add_to_batch(&self, contents: &mut Contents) -> Result<(), FormatError> {
        let mut records = Vec::with_capacity(contents.records.len() * 5 / 4);
        for record in contents.records() {
            match record? {
                Record::Row { table, change } => {
                    let mut put = |change: Change<'_>| Record::Row { table, change }.put(&mut records);
                    match change {
                        Change::Insert { new } => put(Change::Insert { new: self.add_to_row(new).row() }),
                        Change::Delete { old } => put(Change::Delete { old: self.add_to_row(old).row() }),
                        Change::Update { old, new } => {
                            let (old, new) = (old.map(|old| self.add_to_row(old)), self.add_to_row(new));
                            put(Change::Update { old: old.as_ref().map(RowBuf::row), new: new.row() })
                        }
                    }
                }
                other => other.put(&mut records),
            }
        }
        contents.records = records;
        contents.stored_ids = (0..).take(contents.tables.len()).collect();
        contents.tables.iter_mut().for_each(|table| self.add_to_table(table));
        Ok(())
    }
}
