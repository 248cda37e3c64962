//! What capture keeps in a source file, and how it is kept in step with the file's tables.

use super::catalog::{self, Relation};
use super::connection::{File, SqliteResult};
use super::schema_sql::may_cut_short;
use super::triggers::{EVENTS, Triggers, trigger_name};
use super::version_triggers::Versioning;
use super::{OWN_PREFIX, capture_prefix, cluster_prefix, position, table_name};
use crate::drift::{self, Capturing, Entry, Notice};
use crate::source::{new_history, set_up_is_gone};
use crate::sql::literal;
use crate::{Origin, SharedTable, SourceScope};
use std::collections::{BTreeMap, HashMap};
use trailgate_protocol::position::History;
use trailgate_protocol::schema::{Table, TableName};

const SCHEMA_CACHE_KILOBYTES: u32 = 32_000;

pub(super) struct Setup<'a> {
    pub file: &'a File,
    pub scope: &'a SourceScope,
    pub prefix: String,
}

/// Whether the changes that are logged under this entry carry versions, in the slots after its columns.
pub(super) fn has_versions(entry: &Entry) -> bool {
    !entry.rewrite_signs[1].is_empty()
}

impl<'a> Setup<'a> {
    pub fn new(file: &'a File, scope: &'a SourceScope) -> Self {
        Self { file, scope, prefix: capture_prefix(scope) }
    }

    /// The tables of every flow of peers here.
    fn shared_tables(&self) -> SqliteResult<Vec<SharedTable>> {
        let table = format!("{}shared_tables", cluster_prefix(&self.scope.cluster));
        if !self.file.has(&table)? {
            return Ok(Vec::new());
        }
        let entries = self.file.rows(&format!("SELECT entry FROM {table}"), [], |row| row.get::<_, String>(0))?;
        Ok(entries.iter().map(|json| SharedTable::from_json(json)).collect::<Result<_, _>>()?)
    }

    /// Refreshes within the caller's transaction.
    pub fn refresh_here(&self) -> SqliteResult<()> {
        self.run_all(&self.refresh_sql()?.0)
    }

    /// Writes into the change table that a table is new or, with `how`, that it has changed.
    pub fn announce(&self, table: &TableName, how: Option<&str>) -> SqliteResult<()> {
        let found =
            self.recorded()?.into_iter().find(|(_, is_current, entry)| *is_current && entry.table.name == *table);
        found.map_or(Ok(()), |(number, ..)| self.file.run(&self.notice_sql(number, how)))
    }

    fn notice_sql(&self, number: i64, how: Option<&str>) -> String {
        let how = how.map_or("NULL".into(), literal);
        format!(
            "INSERT INTO {}changes (at, table_number, action, new0) VALUES (julianday('now'), {number}, 'n', {how})",
            self.prefix
        )
    }

    pub fn history(&self) -> SqliteResult<Option<History>> {
        let table = format!("{}capture", self.prefix);
        if !self.file.has(&table)? {
            return Ok(None);
        }
        Ok(self.file.value::<Option<String>>(&format!("SELECT max(history) FROM {table}"), [])?.map(History))
    }

    /// The change table is never emptied: its oldest row marks how far it has been purged, and keeps
    /// ids from being used twice. AUTOINCREMENT would leave a table behind that nobody can drop.
    fn foundation_sql(&self, journal_mode: &str) -> Vec<String> {
        let (prefix, history, journal_mode) = (&self.prefix, literal(&new_history().0), literal(journal_mode));
        vec![
            format!(
                "CREATE TABLE IF NOT EXISTS {prefix}capture (format INTEGER, history TEXT, original_journal_mode TEXT)"
            ),
            format!(
                "CREATE TABLE IF NOT EXISTS {prefix}tables (number INTEGER PRIMARY KEY, is_current INTEGER, entry TEXT)"
            ),
            format!("CREATE TABLE IF NOT EXISTS {prefix}displaced (at, table_number, action, row_id, old0)"),
            format!(
                "CREATE TABLE IF NOT EXISTS {prefix}changes (id INTEGER PRIMARY KEY, at, table_number, action, precedes, old0, new0)"
            ),
            format!(
                "CREATE INDEX IF NOT EXISTS {prefix}overtaken ON {prefix}changes (precedes) WHERE precedes IS NOT NULL"
            ),
            format!("INSERT INTO {prefix}changes (at, action) VALUES (julianday('now'), 's')"),
            format!("DELETE FROM {prefix}changes WHERE id < last_insert_rowid()"),
            format!(
                "INSERT INTO {prefix}capture SELECT 1, NULL, {journal_mode} WHERE NOT EXISTS (SELECT 1 FROM {prefix}capture)"
            ),
            format!("UPDATE {prefix}capture SET history = {history}"),
        ]
    }

    pub fn wanted(&self) -> SqliteResult<(Vec<TableName>, Vec<Relation>)> {
        let all = catalog::user_tables(self.file)?;
        let names = all.iter().map(|listed| table_name(&listed.name)).collect();
        let wanted = all.into_iter().filter(|listed| (self.scope.wants)(&table_name(&listed.name)));
        Ok((names, wanted.map(|listed| catalog::describe(self.file, listed)).collect::<SqliteResult<_>>()?))
    }

    /// Every version of every table by its number, and whether it is the current one.
    pub fn recorded(&self) -> SqliteResult<Vec<(i64, bool, Entry)>> {
        let table = format!("{}tables", self.prefix);
        if !self.file.has(&table)? {
            return Ok(Vec::new());
        }
        let read = |row: &rusqlite::Row<'_>| Ok((row.get(0)?, row.get(1)?, row.get::<_, String>(2)?));
        let rows =
            self.file.rows(&format!("SELECT number, is_current, entry FROM {table} ORDER BY number"), [], read)?;
        rows.into_iter().map(|(number, is_current, json)| Ok((number, is_current, Entry::from_json(&json)?))).collect()
    }

    /// The statements that bring triggers and the record of tables in line with the file, and the tables
    /// that are captured after them.
    fn refresh_sql(&self) -> SqliteResult<(Vec<String>, Vec<TableName>)> {
        let (prefix, relations, recorded) = (&self.prefix, self.wanted()?.1, self.recorded()?);
        let mut next_number = recorded.last().map_or(0, |(number, ..)| *number);
        let current = recorded.into_iter().filter(|(_, is_current, _)| *is_current);
        let (numbers, entries): (BTreeMap<_, _>, BTreeMap<_, _>) = current
            .map(|(number, _, entry)| ((entry.table.name.clone(), number), (entry.table.name.clone(), entry)))
            .unzip();
        let sql = "SELECT name, tbl_name, sql FROM sqlite_schema WHERE type = 'trigger' ORDER BY rowid";
        let mut triggers: HashMap<String, Vec<(String, String)>> = HashMap::new();
        for (name, table, sql) in
            self.file.rows(sql, [], |row| Ok((row.get(0)?, row.get::<_, String>(1)?, row.get(2)?)))?
        {
            triggers.entry(table.to_lowercase()).or_default().push((name, sql));
        }
        let shared: HashMap<String, SharedTable> =
            self.shared_tables()?.into_iter().map(|table| (table.name.name.clone(), table)).collect();
        let versioning =
            |relation: &Relation| Versioning::new(relation, shared.get(&relation.name)?, &self.scope.cluster);
        let present = relations.iter().map(|relation| {
            let (mut entry, all) =
                (relation.entry(), triggers.get(&relation.name.to_lowercase()).map_or(&[][..], Vec::as_slice));
            if let Some(Versioning { shared, .. }) = versioning(relation) {
                // This sign alone makes the triggers anew, and tells nobody.
                entry.rewrite_signs[1] = format!("{} {}", shared.id, shared.policy);
            }
            let place = |number: i64, event: &str| {
                all.iter().position(|(name, _)| *name == trigger_name(prefix, number, event))
            };
            let ours = numbers
                .get(&entry.table.name)
                .and_then(|&number| EVENTS.iter().map(|event| place(number, event)).min()?);
            // The newest trigger fires first. One of the application's can keep ours from firing at all, so
            // ours are made anew after it, and the time in between is not trusted if it may have.
            let newer: Vec<_> =
                all[ours.unwrap_or(all.len())..].iter().filter(|(name, _)| !name.starts_with(OWN_PREFIX)).collect();
            if let Some(recorded) = entries.get(&entry.table.name) {
                entry.rewrite_signs[0] =
                    if newer.is_empty() { recorded.rewrite_signs[0].clone() } else { next_number.to_string() };
            }
            (entry, ours.is_some() && !newer.iter().any(|(_, sql)| may_cut_short(sql)))
        });
        let present: Vec<(Entry, bool)> = present.collect();
        let captured = present.iter().map(|(entry, _)| entry).filter(|entry| entry.capturing == Capturing::Yes);
        let (widest, captured): (Vec<_>, Vec<_>) = captured
            .map(|entry| (entry.table.columns.len() + usize::from(has_versions(entry)), entry.table.name.clone()))
            .unzip();

        let mut sql = Vec::new();
        let width: i64 = self
            .file
            .value("SELECT count(*) FROM pragma_table_info(?1) WHERE name LIKE 'old%'", [format!("{prefix}changes")])?;
        for column in width.max(1) as usize..widest.into_iter().max().unwrap_or(0) {
            let additions = [("changes", "old"), ("changes", "new"), ("displaced", "old")];
            sql.extend(
                additions.map(|(table, image)| format!("ALTER TABLE {prefix}{table} ADD COLUMN {image}{column}")),
            );
        }
        for drift in drift::compare(entries, present, &*self.scope.wants) {
            if let Some(&number) = numbers.get(&drift.name) {
                sql.push(format!("UPDATE {prefix}tables SET is_current = 0 WHERE number = {number}"));
                sql.extend(
                    EVENTS.map(|event| format!("DROP TRIGGER IF EXISTS main.{}", trigger_name(prefix, number, event))),
                );
            }
            next_number += 1;
            let (number, is_current) = (next_number, u8::from(drift.entry.is_some()));
            let entry = drift.entry.unwrap_or_else(|| Entry::new(Table::named(drift.name.clone()), Capturing::LeftOut));
            sql.push(format!(
                "INSERT INTO {prefix}tables VALUES ({number}, {is_current}, {})",
                literal(&entry.to_json())
            ));
            let relation = relations.iter().find(|relation| relation.name == drift.name.name);
            if let Some(relation) = relation.filter(|_| entry.capturing == Capturing::Yes) {
                sql.extend(Triggers { relation, prefix, number, versioning: versioning(relation) }.sql(self.file)?);
            }
            for notice in drift.notices {
                let how = if let Notice::Changed(how) = notice { Some(how) } else { None };
                sql.push(self.notice_sql(number, how.as_deref()));
            }
        }
        Ok((sql, captured))
    }

    fn journal_mode(&self) -> SqliteResult<String> {
        self.file.value("PRAGMA journal_mode", [])
    }

    /// What [`Self::run`] would do.
    pub fn sql(&self) -> SqliteResult<Vec<String>> {
        let mode = self.journal_mode()?;
        let mut sql: Vec<String> = (mode != "wal").then(|| "PRAGMA journal_mode = WAL".into()).into_iter().collect();
        if self.history()?.is_none() {
            sql.extend(self.foundation_sql(&mode));
        }
        sql.extend(self.refresh_sql()?.0);
        Ok(sql)
    }

    fn run_all(&self, statements: &[String]) -> SqliteResult<()> {
        // SQLite reads the whole schema for each trigger that it creates.
        let usual: i64 = self.file.value("PRAGMA cache_size", [])?;
        self.file.run(&format!("PRAGMA cache_size = -{SCHEMA_CACHE_KILOBYTES}"))?;
        let outcome = statements.iter().try_for_each(|sql| self.file.run(sql));
        outcome.and(self.file.run(&format!("PRAGMA cache_size = {usual}")))
    }

    pub fn run(&self) -> SqliteResult<Origin> {
        let original_mode = self.journal_mode()?;
        self.file.use_wal()?;
        if self.history()?.is_none() {
            self.file.within("BEGIN IMMEDIATE", || {
                self.run_all(&self.foundation_sql(&original_mode))?;
                self.refresh_here()
            })?;
        }
        self.refresh()?;
        let (oldest, newest) = self.span()?;
        Ok(Origin {
            history: self.history()?.ok_or_else(set_up_is_gone)?,
            oldest: position(oldest),
            newest: position(newest),
        })
    }

    /// The ids of the oldest and the newest change.
    pub fn span(&self) -> SqliteResult<(i64, i64)> {
        let sql = format!("SELECT (SELECT min(id) FROM {0}changes), (SELECT max(id) FROM {0}changes)", self.prefix);
        let span = self.file.rows(&sql, [], |row| Ok(row.get::<_, Option<i64>>(0)?.zip(row.get(1)?)))?.pop().flatten();
        Ok(span.ok_or_else(set_up_is_gone)?)
    }

    /// Returns the captured tables, and the schema version for which that holds.
    pub fn refresh(&self) -> SqliteResult<(Vec<TableName>, i64)> {
        let plan = || match self.history()? {
            Some(_) => self.refresh_sql(),
            None => Err(set_up_is_gone().into()),
        };
        // Usually there is nothing to do, and then no write lock is taken.
        let ((sql, captured), version) = self.file.within("BEGIN", || Ok((plan()?, self.file.schema_version()?)))?;
        if sql.is_empty() {
            return Ok((captured, version));
        }
        self.file.within("BEGIN IMMEDIATE", || {
            let (sql, captured) = plan()?;
            self.run_all(&sql)?;
            Ok((captured, self.file.schema_version()?))
        })
    }
}
