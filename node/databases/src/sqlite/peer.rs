//! SQLite as a peer. A transaction has the whole file locked, so no lock is finer than that.

use super::catalog::Relation;
use super::connection::SqliteResult;
use super::setup::Setup;
use super::target::SqliteTarget;
use super::types::{cell, sql_value};
use super::version_triggers::{Versioning, version_table};
use super::write::BoundTable;
use super::{ENGINE, schema_sql, table_name};
use crate::ledger::TextRow;
use crate::sql::join;
use crate::target::{about, table_is_gone};
use crate::versions::{Arithmetic, cannot_share, check_policy, key_columns, second_unique_warning};
use crate::{Found, KEPT_VALUE_BYTES, SharedTable, Versions};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::{SetAction, Slot};
use trailgate_protocol::peers::{MAX_PEERS, Policy};
use trailgate_protocol::row::{Cell, Row};
use trailgate_protocol::schema::{Definition, Table, TableName};

impl SqliteTarget {
    fn relation(&self, name: &TableName) -> SqliteResult<Option<Relation>> {
        Ok(self.find(name)?.map(|(relation, _)| relation))
    }

    /// Runs `sql` for each of `rows`, with the cells of `columns` as its parameters.
    fn for_each<T>(
        &self,
        table: &BoundTable,
        (sql, columns): (&str, &[usize]),
        rows: &[Row<'_>],
        read: impl Fn(Option<&rusqlite::Row<'_>>) -> rusqlite::Result<T>,
    ) -> SqliteResult<Vec<T>> {
        let mut statement = self.file()?.sql.prepare_cached(sql)?;
        let answer = |row: &Row<'_>| {
            for (parameter, &column) in (1usize..).zip(columns) {
                let stored = table.stored(column, row.cells().nth(column).unwrap_or(Cell::Absent));
                let stored =
                    stored.map_err(|fault| about(fault, &table.binding.table, Some(SetAction::Insert.on(*row))))?;
                statement.raw_bind_parameter(parameter, sql_value(&stored))?;
            }
            Ok(read(statement.raw_query().next()?)?)
        };
        rows.iter().map(answer).collect()
    }
}

/// Whether the columns, which are parameters from 1, hold those very values.
fn is_exactly(table: &BoundTable, columns: &[usize]) -> String {
    join(columns.iter().zip(1..), " AND ", |(&column, n)| format!("t.{} IS ?{n} COLLATE BINARY", table.column(column)))
}

fn finds_row(table: &BoundTable, key: &[usize]) -> String {
    join(key.iter().zip(1..), " AND ", |(&column, n)| format!("t.{} = ?{n}", table.column(column)))
}

impl Versions for SqliteTarget {
    fn engine(&self) -> &'static str {
        ENGINE
    }

    fn describe(&mut self, table: &TableName) -> Result<Option<Definition>, Fault> {
        let Some(relation) = self.relation(table)? else { return Ok(None) };
        Ok(Some(relation.definition(self.file()?, Default::default())?))
    }

    fn check_sharing(&mut self, definition: &Definition, policy: &Policy, number: u8) -> Result<Vec<String>, Fault> {
        check_policy(definition, policy, ENGINE, Arithmetic { adds_decimals: false, ranks_text: true })?;
        let Some(relation) = self.relation(&definition.table.name)? else { return Ok(Vec::new()) };
        let (name, key) = (table_name(&relation.name), relation.key());
        if let Some(refusal) = relation.refusal() {
            return Err(refusal);
        }
        let recipe = super::catalog::recipes(self.file()?)?.remove(&relation.name.to_ascii_lowercase());
        let statements = recipe.unwrap_or_default().before_rows;
        if statements.iter().any(|sql| schema_sql::has_word(sql, "AUTOINCREMENT")) {
            let cause = "AUTOINCREMENT cannot be interleaved, so two peers would give one id to different rows";
            return Err(cannot_share(&name, cause, "key it by a UUID, or by ids that the application chooses"));
        }
        let rowid = relation.columns.iter().find(|attribute| attribute.is_rowid).map(|attribute| {
            format!(
                "{name}: give {} a value in every insert, such as one that leaves {} when divided by {MAX_PEERS}; \
                 should SQLite choose one that another peer has taken, their routes will stop",
                attribute.column.name,
                usize::from(number) % MAX_PEERS
            )
        });
        let is_second = |index: &&super::catalog::Index| {
            index.is_unique && !key.iter().all(|column| index.terms.iter().any(|(at, _)| *at == Some(*column)))
        };
        let second = relation.indexes.iter().filter(is_second).map(|index| second_unique_warning(&name, &index.name));
        Ok(rowid.into_iter().chain(second).collect())
    }

    fn version_table(&self, shared: &SharedTable) -> TableName {
        table_name(&version_table(&self.scope.cluster, shared))
    }

    fn is_versioned(&mut self, shared: &SharedTable) -> Result<bool, Fault> {
        let relation = self.relation(&shared.name)?;
        Ok(relation.is_some_and(|relation| Versioning::new(&relation, shared, &self.scope.cluster).is_some()))
    }

    fn start_versions(
        &mut self,
        shared: &SharedTable,
        keeps_versions: bool,
        change: Option<&str>,
    ) -> Result<(), Fault> {
        let gone = || table_is_gone(&Table::named(shared.name.clone()));
        let (relation, file) = (self.relation(&shared.name)?.ok_or_else(gone)?, self.file()?);
        if !keeps_versions {
            file.run(
                &Versioning::new(&relation, shared, &self.scope.cluster).ok_or_else(gone)?.create_table(&relation),
            )?;
        }
        let setup = Setup::new(file, self.scope.capture()?);
        Ok(setup.refresh_here().and_then(|()| setup.announce(&shared.name, change))?)
    }

    fn stop_versions(&mut self, shared: &SharedTable) -> Result<(), Fault> {
        Setup::new(self.file()?, self.scope.capture()?).refresh_here()?;
        Ok(self.file()?.run(&format!("DROP TABLE IF EXISTS {}", version_table(&self.scope.cluster, shared)))?)
    }

    fn lock_table(&mut self, table: Slot) -> Result<(), Fault> {
        self.table(table).map(drop)
    }

    fn look_up(
        &mut self,
        table: Slot,
        shared: &SharedTable,
        rows: &[Row<'_>],
        locks: bool,
    ) -> Result<Vec<Found>, Fault> {
        let (table, versions) = (self.table(table)?, version_table(&self.scope.cluster, shared));
        let (key, delta) = (table.binding.version_key(), shared.delta_in(&table.binding.table)?);
        let (columns, numbers) = (key_columns(key.len()), join(1..=key.len(), ", ", |n| format!("?{n}")));
        if locks {
            let sql = format!("INSERT OR IGNORE INTO {versions} (micros, writes, {columns}) VALUES (0, 0, {numbers})");
            self.for_each(table, (&sql, &key), rows, |_| Ok(()))?;
        }
        let exists = format!("t.{} IS NOT NULL", table.column(key[0]));
        let totals: String = delta.iter().map(|&column| format!(", t.{}", table.column(column))).collect();
        let sql = format!(
            "SELECT {exists}, {}, CASE WHEN v.micros > 0 THEN quote(v.rank) || ' ' || v.micros || ' ' || v.origin || ' ' || v.seen || ' ' END, \
             CASE WHEN {exists} THEN concat_ws(',', NULL{totals}) ELSE v.totals END, v.writes, {} \
             FROM (SELECT 1) LEFT JOIN {} AS t ON {} LEFT JOIN {versions} AS v ON ({}) = ({numbers})",
            is_exactly(table, &key),
            join(0..key.len(), " || ", |nth| format!("quote(v.k{nth})")),
            table.name(),
            finds_row(table, &key),
            join(0..key.len(), ", ", |nth| format!("v.k{nth}"))
        );
        Ok(self.for_each(table, (&sql, &key), rows, |row| {
            let row = row.ok_or(rusqlite::Error::QueryReturnedNoRows)?;
            let text = |at: usize| row.get_ref(at).map(|value| cell(value).to_text().unwrap_or_default());
            let entry = row.get::<_, Option<i64>>(4)?.zip(Some(text(5)?));
            Ok(Found { exists: row.get(0)?, is_spelt_alike: row.get(1)?, versioned: text(2)?, totals: text(3)?, entry })
        })?)
    }

    fn local_rows(
        &mut self,
        table: Slot,
        rows: &[Row<'_>],
        ignored: &[usize],
    ) -> Result<Vec<Option<(TextRow, bool)>>, Fault> {
        let table = self.table(table)?;
        let (key, count) = (table.binding.version_key(), table.binding.columns.len());
        let others = table
            .binding
            .written()
            .filter(|column| !ignored.is_empty() && !ignored.contains(column) && !key.contains(column));
        let compared: Vec<usize> = key.iter().copied().chain(others).collect();
        let values = join(0..count, ", ", |column| {
            format!(
                "CASE WHEN length(t.{0}) > {1} THEN substr(t.{0}, 1, {1}) ELSE t.{0} END",
                table.column(column),
                KEPT_VALUE_BYTES + 1
            )
        });
        let sql = format!(
            "SELECT {}, {values} FROM {} AS t WHERE {}",
            is_exactly(table, &compared),
            table.name(),
            finds_row(table, &key)
        );
        let read = |row: &rusqlite::Row<'_>| {
            let values = (1..=count).map(|at| row.get_ref(at).map(|value| cell(value).to_text()));
            Ok((values.collect::<Result<_, _>>()?, row.get(0)?))
        };
        Ok(self.for_each(table, (&sql, &compared), rows, |row| row.map(read).transpose())?)
    }
}
