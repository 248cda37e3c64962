//! SQLite as a target.

use super::catalog::{self, Relation};
use super::connection::{File, SqliteError, SqliteResult, identity};
use super::create::{self, name_for};
use super::setup::Setup;
use super::types::{cell, classify, sql_value};
use super::write::{BoundTable, Writing};
use super::{ENGINE, OWN_PREFIX, capture_prefix, cluster_prefix};
use crate::Rehearsal;
use crate::binding::{Binding, TargetColumn};
use crate::ledger::{self, LedgerSql, TextRow};
use crate::planning::{Planned, is_copied};
use crate::sql::join;
use crate::sql::quote;
use crate::target::spread;
use crate::target::{table_is_gone, unbound_slot};
use crate::{Findings, Presence, Target, TargetScope, WriteFault};
use rusqlite::config::DbConfig;
use rusqlite::params_from_iter;
use std::path::{Path, PathBuf};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::{Folding, SetAction, Slot, Step};
use trailgate_protocol::row::RowBuf;
use trailgate_protocol::row::{Cell, Row};
use trailgate_protocol::schema::{Column, Definition, Need, Table, TableName};

const CACHE_KILOBYTES: u32 = 8000;

pub(super) struct SqliteTarget {
    path: PathBuf,
    /// `None` until the file exists.
    file: Option<File>,
    pub scope: TargetScope,
    tables: Vec<BoundTable>,
    /// The schema version for which other captures' triggers were last copied.
    copied_triggers_at: Option<i64>,
    /// The open transaction's latest mark.
    path_marked: String,
}

fn for_writing(file: File) -> SqliteResult<File> {
    file.sql.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)?;
    file.sql.set_prepared_statement_cache_capacity(256);
    file.run(&format!("PRAGMA cache_size = -{CACHE_KILOBYTES}"))?;
    Ok(file)
}

/// Switching triggers off spares only temporary ones. The file may be captured too, so capture's triggers
/// get temporary twins, except those that start with `unwanted`.
fn copy_capture_triggers(file: &File, unwanted: Option<String>) -> SqliteResult<()> {
    for name in
        file.rows("SELECT name FROM temp.sqlite_schema WHERE type = 'trigger'", [], |row| row.get::<_, String>(0))?
    {
        file.run(&format!("DROP TRIGGER temp.{}", quote(&name)))?;
    }
    let sql = "SELECT sql FROM main.sqlite_schema WHERE type = 'trigger' AND instr(name, ?1) = 1 AND instr(name, ?2) IS NOT 1";
    let triggers = file.rows(sql, (OWN_PREFIX, unwanted), |row| row.get::<_, String>(0))?;
    triggers.iter().try_for_each(|sql| file.run(&sql.replacen("CREATE TRIGGER", "CREATE TEMP TRIGGER", 1)))
}

impl SqliteTarget {
    pub fn open(path: &Path, scope: &TargetScope) -> SqliteResult<Self> {
        let file = path.exists().then(|| File::open(path).and_then(for_writing)).transpose()?;
        Ok(Self {
            path: path.into(),
            file,
            scope: scope.clone(),
            tables: Vec::new(),
            copied_triggers_at: None,
            path_marked: String::new(),
        })
    }

    pub fn file(&self) -> Result<&File, Fault> {
        self.file.as_ref().ok_or_else(|| Fault::transient("the SQLite file has not been created yet"))
    }

    pub fn table(&self, slot: Slot) -> Result<&BoundTable, Fault> {
        self.tables.get(slot.0).ok_or_else(unbound_slot)
    }

    pub fn find(&self, name: &TableName) -> SqliteResult<Option<(Relation, Vec<TargetColumn<Writing>>)>> {
        let found = self.file.as_ref().map(|file| catalog::find(file, &name_for(name))).transpose()?.flatten();
        Ok(found.map(|relation| {
            let columns = relation.columns.iter().map(|attribute| TargetColumn {
                column: attribute.column.clone(),
                generated: attribute.is_generated,
                required: attribute.not_null && attribute.default.is_none() && !attribute.is_rowid,
                engine: Writing { affinity: attribute.affinity, is_rowid: attribute.is_rowid },
            });
            let columns = columns.collect();
            (relation, columns)
        }))
    }

    /// The table, and the clause that picks the route's rows.
    fn own_rows(&self, relation: &Relation) -> String {
        let columns: Vec<&str> = relation.columns.iter().map(|attribute| attribute.column.name.as_str()).collect();
        format!("main.{}{}", quote(&relation.name), self.scope.own_rows(&columns))
    }

    fn write_step(&self, step: &Step<'_>) -> Result<(), Fault> {
        let file = self.file()?;
        match step {
            Step::Row { table, change } => self.table(*table)?.writer(file).write(*change),
            Step::Truncate { tables } => tables.iter().try_for_each(|slot| {
                Ok(file.run(&format!("DELETE FROM {}", self.own_rows(&self.table(*slot)?.relation)))?)
            }),
            Step::Set { table, action, rows } => {
                let table = self.table(*table)?;
                if *action == SetAction::Delete && rows.len() > 1 && table.must_scan() {
                    return Ok(table.delete_by_scan(file, rows)?);
                }
                let mut writer = table.writer(file);
                rows.iter().try_for_each(|row| writer.write(action.on(row.row())))
            }
        }
    }
}

impl LedgerSql for SqliteTarget {
    fn scope(&self) -> &TargetScope {
        &self.scope
    }

    fn own_table(&self, name: &str) -> String {
        cluster_prefix(&self.scope.cluster) + name
    }

    fn has_own_table(&mut self, name: &str) -> Result<bool, Fault> {
        Ok(self.file.as_ref().map_or(Ok(false), |file| file.has(&self.own_table(name)))?)
    }

    fn select(&mut self, sql: &str, parameters: &[&str]) -> Result<Vec<TextRow>, Fault> {
        let read = |row: &rusqlite::Row<'_>| {
            (0..row.as_ref().column_count()).map(|at| Ok(cell(row.get_ref(at)?).to_text())).collect()
        };
        Ok(self.file()?.rows(sql, params_from_iter(parameters), read)?)
    }

    fn change(&mut self, sql: &str, parameters: &[&str]) -> Result<u64, Fault> {
        let changed =
            self.file()?.sql.prepare_cached(sql).and_then(|mut sql| sql.execute(params_from_iter(parameters)));
        Ok(changed.map_err(SqliteError::from)? as u64)
    }
}

impl Target for SqliteTarget {
    fn check(&mut self) -> Result<Findings, Fault> {
        let problem = match (&self.file, self.path.parent()) {
            (Some(file), _) => file.check_writable().err(),
            (None, Some(folder)) if !folder.is_dir() => Some(
                Fault::definite(format!("there is no folder {}", folder.display()))
                    .remedy("create it, or correct the URL"),
            ),
            (None, _) => None,
        };
        let sql = ledger::missing_tables(self)?;
        Ok(Findings { problems: problem.into_iter().collect(), sql })
    }

    fn set_up(&mut self) -> Result<(), Fault> {
        let findings = self.check()?;
        if let Some(problem) = findings.problems.into_iter().next() {
            return Err(problem);
        }
        if self.file.is_none() {
            self.file = Some(File::create(&self.path).and_then(for_writing)?);
        }
        self.build(&findings.sql)
    }

    fn identity(&mut self) -> Result<String, Fault> {
        Ok(identity(&self.path))
    }

    fn load_lanes(&self) -> usize {
        1
    }

    fn destination(&self, table: &TableName) -> String {
        name_for(table).to_ascii_lowercase()
    }

    fn inspect(&mut self, definition: &Definition) -> Result<Presence, Fault> {
        let Some((relation, columns)) = self.find(&definition.table.name)? else {
            return create::recipe(definition, &self.scope).map(Presence::Missing);
        };
        Binding::check(definition, ENGINE, &columns, &self.scope)?;
        let has_rows =
            self.file()?.value(&format!("SELECT EXISTS (SELECT 1 FROM {})", self.own_rows(&relation)), [])?;
        Ok(Presence::Present { has_rows })
    }

    fn rehearse(&mut self, definition: &Definition) -> Result<Option<Rehearsal>, Fault> {
        let column = |Planned { source, native_type, not_null, .. }: Planned<'_>| {
            let (kind, affinity) = classify(&native_type, false);
            let column = Column { name: source.name.clone(), kind, native_type };
            TargetColumn { column, generated: false, required: not_null, engine: Writing { affinity, is_rowid: false } }
        };
        let columns = match self.find(&definition.table.name)? {
            Some((_, columns)) => columns,
            None if is_copied(definition, ENGINE, &self.scope) => return Ok(None),
            None => create::columns(definition, &self.scope)?.into_iter().map(column).collect(),
        };
        let binding = Binding::new(&definition.table, ENGINE, &columns, &self.scope)?;
        Ok(Some(Box::new(move |column, cell| super::write::stored(&binding, column, cell).map(drop))))
    }

    fn missing(&mut self, needs: &[Need]) -> Result<Vec<String>, Fault> {
        let mut missing = Vec::new();
        for need in needs {
            if !self.file.as_ref().map_or(Ok(false), |file| file.value(&need.exists, []))? {
                missing.push(need.create.clone());
            }
        }
        Ok(missing)
    }

    fn provide(&mut self, needs: &[Need]) -> Result<(), Fault> {
        self.missing(needs).and_then(|statements| self.build(&statements))
    }

    fn begin(&mut self) -> Result<(), Fault> {
        self.path_marked.clear();
        let file = self.file()?;
        file.check_in_place()?;
        file.run("BEGIN IMMEDIATE")?;
        let version = Some(file.schema_version()?);
        if version != self.copied_triggers_at {
            let dead_end = self.scope.captured.as_ref().filter(|captured| !captured.is_forwarded);
            copy_capture_triggers(file, dead_end.map(|captured| capture_prefix(&captured.scope)))?;
            self.copied_triggers_at = version;
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<(), Fault> {
        self.mark(&[])?;
        if self.scope.group.is_some() {
            self.file()?.run(&format!("UPDATE {} SET applying = 0 WHERE applying", self.own_table("peers")))?;
        }
        Ok(self.file()?.run("COMMIT")?)
    }

    fn rollback(&mut self) -> Result<(), Fault> {
        self.copied_triggers_at = None;
        Ok(self.file()?.rollback()?)
    }

    fn mark(&mut self, path: &[&str]) -> Result<(), Fault> {
        let path = path.join(",");
        let forwarded =
            self.scope.captured.as_ref().filter(|captured| captured.is_forwarded && path != self.path_marked);
        let Some(prefix) = forwarded.map(|captured| capture_prefix(&captured.scope)) else { return Ok(()) };
        self.change(
            &format!("INSERT INTO {prefix}changes (at, action, new0) VALUES (julianday('now'), 'm', $1)"),
            &[&path],
        )?;
        self.path_marked = path;
        Ok(())
    }

    fn capture_created(&mut self, _: &TableName) -> Result<(), Fault> {
        let Ok(capture) = self.scope.capture() else { return Ok(()) };
        Ok(Setup::new(self.file()?, capture).refresh_here()?)
    }

    fn empty(&mut self, table: &TableName) -> Result<(), Fault> {
        let Some((relation, _)) = self.find(table)? else { return Ok(()) };
        Ok(self.file()?.run(&format!("DELETE FROM {}", self.own_rows(&relation)))?)
    }

    fn build(&mut self, statements: &[String]) -> Result<(), Fault> {
        let file = self.file()?;
        Ok(statements.iter().try_for_each(|sql| file.sql.execute(sql, []).map(drop)).map_err(SqliteError::from)?)
    }

    fn bind(&mut self, table: &Table) -> Result<(Slot, Folding), Fault> {
        let (relation, columns) = self.find(&table.name)?.ok_or_else(|| table_is_gone(table))?;
        let binding = Binding::new(table, ENGINE, &columns, &self.scope)?;
        let folding = binding.folding();
        self.tables.push(BoundTable::new(binding, relation));
        Ok((Slot(self.tables.len() - 1), folding))
    }

    fn write(&mut self, steps: &[Step<'_>]) -> Result<(), WriteFault> {
        steps
            .iter()
            .enumerate()
            .try_for_each(|(step, work)| self.write_step(work).map_err(|fault| WriteFault { step, fault }))
    }

    fn attempt(&mut self, steps: &[Step<'_>]) -> Result<(), Fault> {
        crate::target::attempt(self, steps, |target, undo| target.change(undo, &[]).map(drop))
    }

    fn matching(
        &mut self,
        table: Slot,
        by: &[usize],
        rows: &[Row<'_>],
        wanted: &[usize],
        limit: usize,
    ) -> Result<Vec<RowBuf<'static>>, Fault> {
        let (table, mut values) = (self.table(table)?, Vec::new());
        for (row, &column) in rows.iter().flat_map(|row| by.iter().map(move |column| (row, column))) {
            values.push(table.stored(column, row.cells().nth(column).unwrap_or(Cell::Absent))?);
        }
        let [columns, key] = [wanted, by].map(|columns| join(columns, ", ", |&column| table.column(column)));
        let list = join(rows, ", ", |_| format!("({})", join(by, ", ", |_| "?".into())));
        let sql = format!(
            "SELECT {columns} FROM {} WHERE ({key}) IN (SELECT * FROM (VALUES {list})) LIMIT {limit}",
            table.name()
        );
        let parameters = params_from_iter(values.iter().map(sql_value));
        Ok(self.file()?.rows(&sql, parameters, |row| {
            let cells: Vec<Cell<'_>> =
                (0..wanted.len()).map(|at| row.get_ref(at).map(cell)).collect::<Result<_, _>>()?;
            Ok(spread(table.binding.columns.len(), wanted, cells))
        })?)
    }

    fn quoted_names(&self, table: Slot) -> Result<(String, Vec<String>), Fault> {
        let table = self.tables.get(table.0).ok_or_else(unbound_slot)?;
        Ok((table.name(), table.binding.columns.iter().map(|target| quote(&target.column.name)).collect()))
    }

    fn query(&mut self, sql: &str) -> Result<Vec<TextRow>, Fault> {
        self.select(sql, &[])
    }

    fn merge(&mut self, table: Slot, rows: &[RowBuf<'_>]) -> Result<(), Fault> {
        let (table, file) = (self.table(table)?, self.file()?);
        let (mut updater, mut inserter) = (table.writer(file), table.writer(file));
        rows.iter().try_for_each(|row| match updater.try_write(SetAction::Update.on(row.row()))? {
            0 => inserter.write(SetAction::Insert.on(row.row())),
            _ => Ok(()),
        })
    }
}
