//! What SQLite's pragmas say about tables.

use super::connection::{File, SqliteResult};
use super::types::{Affinity, classify};
use super::{ENGINE, OWN_PREFIX, table_name};
use crate::drift::{Capturing, Entry};
use crate::source::cannot_capture;
use crate::sql::{join, quote};
use std::collections::HashMap;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::schema::{self, Column, Definition, Recipe, Table, Traits};

/// The change table has an old and a new value for each, and SQLite allows 2,000 columns.
const MAX_COLUMNS: usize = 990;

pub(super) struct Relation {
    pub name: String,
    pub columns: Vec<Attribute>,
    pub indexes: Vec<Index>,
    /// In declared order.
    pub primary_key: Vec<usize>,
    /// A name for the rowid that no column hides. `None` for a table WITHOUT ROWID.
    pub rowid: Option<&'static str>,
    is_virtual: bool,
}

pub(super) struct Attribute {
    pub column: Column,
    pub affinity: Affinity,
    pub not_null: bool,
    pub default: Option<String>,
    pub is_generated: bool,
    /// An INTEGER PRIMARY KEY, which turns NULL into a new number.
    pub is_rowid: bool,
}

pub(super) struct Index {
    pub name: String,
    pub is_unique: bool,
    pub is_primary: bool,
    pub is_partial: bool,
    /// Each term's column, unless it is an expression, and its collation.
    pub terms: Vec<(Option<usize>, String)>,
}

/// A table as `PRAGMA table_list` has it.
pub(super) struct Listed {
    pub name: String,
    is_virtual: bool,
    is_without_rowid: bool,
    is_strict: bool,
}

fn list(file: &File, from: &str, parameters: &[&str]) -> SqliteResult<Vec<Listed>> {
    let sql = format!(
        "SELECT name, type = 'virtual', wr, strict FROM {from} WHERE schema = 'main' AND type IN ('table', 'virtual') ORDER BY name"
    );
    file.rows(&sql, rusqlite::params_from_iter(parameters), |row| {
        Ok(Listed { name: row.get(0)?, is_virtual: row.get(1)?, is_without_rowid: row.get(2)?, is_strict: row.get(3)? })
    })
}

pub(super) fn user_tables(file: &File) -> SqliteResult<Vec<Listed>> {
    let mut tables = list(file, "pragma_table_list", &[])?;
    tables.retain(|table| !table.name.starts_with("sqlite_") && !table.name.starts_with(OWN_PREFIX));
    Ok(tables)
}

/// Every table's, by its name in lower case. The schema has no index, so all are read in one pass.
pub(super) fn recipes(file: &File) -> SqliteResult<HashMap<String, Recipe>> {
    let sql = "SELECT lower(tbl_name), type = 'table', sql FROM main.sqlite_schema \
               WHERE type IN ('table', 'index') AND sql IS NOT NULL ORDER BY rowid";
    let mut recipes: HashMap<String, Recipe> = HashMap::new();
    for (table, is_table, sql) in file.rows(sql, [], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))? {
        let recipe = recipes.entry(table).or_default();
        if is_table { &mut recipe.before_rows } else { &mut recipe.after_rows }.push(sql);
    }
    Ok(recipes)
}

/// Names are the same in any letter case.
pub(super) fn find(file: &File, name: &str) -> SqliteResult<Option<Relation>> {
    list(file, "pragma_table_list(?1)", &[name])?.pop().map(|listed| describe(file, listed)).transpose()
}

pub(super) fn describe(file: &File, listed: Listed) -> SqliteResult<Relation> {
    let Listed { name, is_virtual, is_without_rowid, is_strict } = listed;
    let mut relation =
        Relation { name, columns: Vec::new(), indexes: Vec::new(), primary_key: Vec::new(), rowid: None, is_virtual };
    if is_virtual {
        // Its module may not be part of this program.
        return Ok(relation);
    }
    let name = [&relation.name];
    let sql = "SELECT name, type, \"notnull\", dflt_value, hidden > 1 FROM pragma_table_xinfo(?1, 'main') ORDER BY cid";
    relation.columns = file.rows(sql, name, |row| {
        let native_type = row.get::<_, String>(1)?.to_uppercase();
        let (kind, affinity) = classify(&native_type, is_strict);
        let column = Column { name: row.get(0)?, kind, native_type };
        Ok(Attribute {
            column,
            affinity,
            not_null: row.get(2)?,
            default: row.get(3)?,
            is_generated: row.get(4)?,
            is_rowid: false,
        })
    })?;
    let place = |cid: i64| usize::try_from(cid).ok();
    let sql = "SELECT cid FROM pragma_table_xinfo(?1, 'main') WHERE pk > 0 ORDER BY pk";
    relation.primary_key = file.rows(sql, name, |row| row.get(0))?.into_iter().filter_map(place).collect();
    let sql = "SELECT name, \"unique\", origin = 'pk', partial FROM pragma_index_list(?1, 'main') ORDER BY seq DESC";
    relation.indexes = file.rows(sql, name, |row| {
        Ok(Index {
            name: row.get(0)?,
            is_unique: row.get(1)?,
            is_primary: row.get(2)?,
            is_partial: row.get(3)?,
            terms: Vec::new(),
        })
    })?;
    for index in &mut relation.indexes {
        let sql = "SELECT cid, coll FROM pragma_index_xinfo(?1, 'main') WHERE key ORDER BY seqno";
        index.terms = file.rows(sql, [&index.name], |row| Ok((place(row.get(0)?), row.get(1)?)))?;
    }
    if let ([only], false) = (&relation.primary_key[..], relation.indexes.iter().any(|index| index.is_primary)) {
        (relation.columns[*only].is_rowid, relation.columns[*only].not_null) = (true, true);
    }
    let is_free =
        |alias: &&str| !relation.columns.iter().any(|attribute| attribute.column.name.eq_ignore_ascii_case(alias));
    relation.rowid = ["rowid", "_rowid_", "oid"].into_iter().find(is_free).filter(|_| !is_without_rowid);
    Ok(relation)
}

impl Index {
    /// Its columns, if it has only plain ones and covers all rows.
    pub fn plain_columns(&self) -> Option<Vec<usize>> {
        self.terms.iter().map(|(column, _)| column.filter(|_| !self.is_partial)).collect()
    }

    /// Empty for an index that a constraint implies.
    pub fn sql(&self, file: &File) -> SqliteResult<String> {
        file.value(
            "SELECT coalesce(max(sql), '') FROM main.sqlite_schema WHERE type = 'index' AND name = ?1",
            [&self.name],
        )
    }
}

impl Relation {
    /// A declared key may hold NULL, any number of times, unless its columns say otherwise.
    fn is_sound(&self, key: &[usize]) -> bool {
        !key.is_empty() && key.iter().all(|&column| self.columns[column].not_null)
    }

    /// The columns by which rows are known, if any will do. An implicit rowid will not: VACUUM renumbers it.
    pub fn key(&self) -> Vec<usize> {
        let unique = self.indexes.iter().filter(|index| index.is_unique).filter_map(Index::plain_columns);
        let mut key =
            [self.primary_key.clone()].into_iter().chain(unique).find(|key| self.is_sound(key)).unwrap_or_default();
        key.sort_unstable();
        key.dedup();
        key
    }

    pub fn refusal(&self) -> Option<Fault> {
        let cause = if self.is_virtual {
            "it is a virtual table, which takes no triggers".into()
        } else if self.columns.len() > MAX_COLUMNS {
            format!("it has more than {MAX_COLUMNS} columns")
        } else if self.rowid.is_none() && !self.is_sound(&self.primary_key) {
            "its columns hide all three names of the rowid".into()
        } else {
            return None;
        };
        Some(cannot_capture(&table_name(&self.name), cause, ""))
    }

    pub fn table(&self) -> Table {
        let columns = self.columns.iter().map(|attribute| attribute.column.clone()).collect();
        Table {
            name: table_name(&self.name),
            engine: ENGINE.into(),
            columns,
            key: self.key(),
            cascades: Vec::new(),
            lineage: None,
        }
    }

    pub fn definition(&self, file: &File, recipe: Recipe) -> SqliteResult<Definition> {
        let primary_key = if self.is_sound(&self.primary_key) { self.primary_key.clone() } else { Vec::new() };
        let indexes =
            self.indexes.iter().filter(|index| !index.is_primary || primary_key.is_empty()).filter_map(|index| {
                let name = if index.name.starts_with("sqlite_") { String::new() } else { index.name.clone() };
                Some(schema::Index { name, unique: index.is_unique, columns: index.plain_columns()? })
            });
        // Counting would read the whole table, and this is only for a progress bar.
        let span = |rowid| {
            format!(
                "SELECT CAST(coalesce((SELECT max({rowid}) FROM {0}) + 1.0 - (SELECT min({rowid}) FROM {0}), 0) AS INT)",
                quote(&self.name)
            )
        };
        let traits = |column: usize| {
            let terms = self.indexes.iter().filter(|index| index.is_unique).flat_map(|index| &index.terms);
            let mut collations =
                terms.filter(|(at, _)| *at == Some(column)).map(|(_, collation)| collation.to_uppercase());
            let Attribute { default, is_rowid, .. } = &self.columns[column];
            Traits {
                equality: collations.find(|collation| collation != "BINARY"),
                preset: default.as_deref().and_then(crate::planning::read_preset),
                is_counter: *is_rowid,
            }
        };
        Ok(Definition {
            traits: (0..self.columns.len()).map(traits).collect(),
            table: self.table(),
            not_null: (0..self.columns.len()).filter(|&column| self.columns[column].not_null).collect(),
            indexes: indexes.collect(),
            primary_key,
            unlogged_columns: Vec::new(),
            recipe,
            estimated_rows: self.rowid.map_or(Ok(0), |rowid| file.value::<i64>(&span(rowid), []))?.unsigned_abs(),
        })
    }

    pub fn entry(&self) -> Entry {
        if self.refusal().is_some() {
            return Entry::new(Table::named(table_name(&self.name)), Capturing::Refused);
        }
        let mut entry = Entry::new(self.table(), Capturing::Yes);
        // The triggers know these, in order to catch the rows that REPLACE removes.
        let mut unique: Vec<_> = self.indexes.iter().filter(|index| index.is_unique).collect();
        unique.sort_by_key(|index| &index.name);
        let describe = |index: &Index| {
            let terms = join(&index.terms, ",", |(column, collation)| {
                format!("{}:{collation}", column.map_or(-1, |c| c as i64))
            });
            format!("{}({terms}){}", index.name, if index.is_partial { "?" } else { "" })
        };
        entry.marks.insert("its unique indexes changed".into(), join(unique, " ", describe));
        entry
    }
}
