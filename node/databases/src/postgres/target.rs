//! PostgreSQL as a target.

use super::binary_load::BinaryLoad;
use super::catalog::{self, Relation};
use super::connection::{Connection, Parameter, Purpose};
use super::create::{self, schema_for};
use super::error::{PgError, PgResult};
use super::setup::{CREATE_SCHEMA, Setup};
use super::statements::{BoundTable, Writing, encode};
use super::types::Types;
use super::version_triggers::PEER_SETTING;
use super::write::{Pipeline, Prepared, emptying};
use super::{ENGINE, OWN_SCHEMA, PEER_MARK, capture_name, qualified};
use crate::binding::{Binding, TargetColumn, find_name};
use crate::ledger::{self, LedgerSql, TextRow};
use crate::net::Endpoint;
use crate::planning::is_copied;
use crate::sql::{join, quote};
use crate::target::{spread, unbound_slot};
use crate::{Cancel, Findings, NativeLoad, Presence, Rehearsal, Target, TargetScope, WriteFault};
use postgres_protocol::escape::escape_literal;
use postgres_protocol::message::frontend;
use std::sync::Arc;
use std::time::{Duration, Instant};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::{Folding, Slot, Step};
use trailgate_protocol::row::{Cell, Row, RowBuf};
use trailgate_protocol::schema::{Definition, Need, Table, TableName};

/// The lock timeout is well below `deadlock_timeout`, so that Trailgate leaves a deadlock before it is found.
/// Sets come in key order, so probing an index is not random access, and beats hashing the whole table.
/// A commit must be flushed before the trail behind it is purged.
const SESSION: &str = "SET lock_timeout = '200ms'; SET check_function_bodies = off; SET random_page_cost = 1; \
    SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off'";
/// A plan made while a table was small must not outlive its growth.
const REPLAN_EVERY: Duration = Duration::from_secs(5);
const MAX_PREPARED: usize = 2000;

pub(super) struct PostgresTarget {
    pub connection: Connection,
    pub scope: TargetScope,
    is_replica: bool,
    pub types: Types,
    pub tables: Vec<BoundTable>,
    pub prepared: Prepared,
    planned_at: Instant,
    /// The open transaction's latest mark.
    path: String,
}

impl PostgresTarget {
    pub fn connect(endpoint: &Arc<Endpoint>, scope: &TargetScope, cancel: &Cancel) -> PgResult<Self> {
        let route_hash = ring::digest::digest(&ring::digest::SHA256, scope.route.as_bytes());
        let name = format!("trailgate applier {} {}", scope.cluster, hex::encode(&route_hash.as_ref()[..8]));
        let mut connection = Connection::open(endpoint, Purpose::Named(&name), cancel)?;
        connection.run(SESSION)?;
        let is_replica = match connection.run("SET session_replication_role = replica") {
            Err(error) if error.has_code("42501") => false,
            outcome => outcome.map(|_| true)?,
        };
        let (types, tables, prepared, path) = Default::default();
        let mut target = Self {
            connection,
            scope: scope.clone(),
            is_replica,
            types,
            tables,
            prepared,
            planned_at: Instant::now(),
            path,
        };
        if scope.group.is_some() {
            target.connection.run(&format!("SET {PEER_SETTING} = '{}'", target.capture_name()?))?;
        }
        Ok(target)
    }

    pub fn capture_name(&self) -> Result<String, Fault> {
        self.scope.capture().map(|capture| capture_name(&capture.cluster, &capture.database))
    }

    /// Works on the set-up of this database's capture, within the open transaction.
    pub fn with_capture(&mut self, work: impl FnOnce(&mut Setup<'_>) -> PgResult<()>) -> Result<(), Fault> {
        let name = self.capture_name()?;
        Ok(work(&mut Setup { connection: &mut self.connection, scope: self.scope.capture()?, name: &name })?)
    }

    fn own_rows(&self, relation: &Relation) -> String {
        self.scope.own_rows(&relation.columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>())
    }

    pub fn find(&mut self, name: &TableName) -> PgResult<Option<(Relation, Vec<TargetColumn<Writing>>)>> {
        let sql = "SELECT c.oid::int8, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
                   WHERE nspname = $1 AND relkind IN ('r', 'p') AND (relname = $2 OR ($3 AND lower(relname) = lower($2)))";
        // Between PostgreSQL databases, names that differ in case are different tables.
        let ignores_case = (name.in_default_schema && name.schema != super::DEFAULT_SCHEMA).to_string();
        let (rows, _) = self.connection.execute(sql, &[schema_for(name), &name.name, &ignores_case])?;
        let found = find_name(rows.iter().filter_map(|row| row.get(1)?.as_deref()), &name.name);
        let oid = found.and_then(|index| rows[index].first()?.as_ref()?.parse().ok());
        let Some(relation) = catalog::relations(&mut self.connection, oid)?.pop() else { return Ok(None) };
        let mut columns = Vec::new();
        for attribute in &relation.columns {
            let type_info = self.types.get(&mut self.connection, attribute.type_oid, attribute.modifier)?;
            columns.push(TargetColumn {
                column: type_info.column(&attribute.name),
                generated: !attribute.generated.is_empty(),
                required: attribute.not_null && !attribute.has_default && !type_info.is_domain,
                engine: Writing { type_info, is_always_identity: attribute.is_always_identity },
            });
        }
        Ok(Some((relation, columns)))
    }

    /// Goes with a DEALLOCATE ALL.
    fn forget_statements(&mut self) {
        self.prepared.forget();
        self.connection.kept.clear();
        self.planned_at = Instant::now();
    }

    fn undo(&mut self, rollback: &str) -> Result<(), Fault> {
        // The server skips all that follows an error, so some statements were never prepared.
        self.forget_statements();
        self.connection.output.clear();
        Ok(self.connection.run(&format!("{rollback}; DEALLOCATE ALL")).map(drop)?)
    }

    fn role(&self) -> String {
        quote(&self.connection.wire.endpoint.user)
    }
}

impl LedgerSql for PostgresTarget {
    fn scope(&self) -> &TargetScope {
        &self.scope
    }

    fn own_table(&self, name: &str) -> String {
        format!("{OWN_SCHEMA}.{name}")
    }

    fn has_own_table(&mut self, name: &str) -> Result<bool, Fault> {
        Ok(self.connection.is_true("SELECT to_regclass($1) IS NOT NULL", &[&self.own_table(name)])?)
    }

    fn select(&mut self, sql: &str, parameters: &[&str]) -> Result<Vec<TextRow>, Fault> {
        Ok(self.connection.execute(sql, parameters)?.0)
    }

    fn change(&mut self, sql: &str, parameters: &[&str]) -> Result<u64, Fault> {
        Ok(self.connection.execute(sql, parameters)?.1)
    }
}

impl Target for PostgresTarget {
    fn check(&mut self) -> Result<Findings, Fault> {
        let (mut findings, role) = (Findings::default(), self.role());
        if !self.is_replica {
            let remedy = format!("run GRANT SET ON PARAMETER session_replication_role TO {role}");
            findings
                .problems
                .push(Fault::definite("the role may not suspend triggers and foreign keys").remedy(remedy));
        }
        if self.connection.is_true("SELECT pg_is_in_recovery()", &[])? {
            findings.problems.push(Fault::transient("the target is a standby").remedy("point the URL at the primary"));
        }
        findings.sql = ledger::missing_tables(self)?;
        if !findings.sql.is_empty() {
            let may_create = "SELECT coalesce(has_schema_privilege(to_regnamespace('trailgate'), 'CREATE'), \
                              has_database_privilege(current_database(), 'CREATE'))";
            if !self.connection.is_true(may_create, &[])? {
                let remedy = format!(
                    "run GRANT CREATE ON DATABASE {} TO {role}",
                    quote(&self.connection.wire.endpoint.database)
                );
                findings.problems.push(Fault::definite("the role may not create the schema trailgate").remedy(remedy));
            }
            findings.sql.insert(0, CREATE_SCHEMA.into());
        }
        Ok(findings)
    }

    fn set_up(&mut self) -> Result<(), Fault> {
        let findings = self.check()?;
        if let Some(problem) = findings.problems.into_iter().next() {
            return Err(problem);
        }
        self.connection.run(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND xact_start IS NOT NULL \
             AND (application_name, usename, datname) = (current_setting('application_name'), session_user, current_database())",
        )?;
        Ok(self
            .connection
            .exclusively(|connection| findings.sql.iter().try_for_each(|sql| connection.run(sql).map(drop)))?)
    }

    fn identity(&mut self) -> Result<String, Fault> {
        Ok(self.connection.identity()?)
    }

    fn load_lanes(&self) -> usize {
        4
    }

    fn destination(&self, table: &TableName) -> String {
        qualified(schema_for(table), &table.name)
    }

    fn inspect(&mut self, definition: &Definition) -> Result<Presence, Fault> {
        let name = &definition.table.name;
        let lacks = |what: &str, remedy: String| Err(Fault::definite(what).table(name).remedy(remedy));
        let Some((relation, columns)) = self.find(name)? else {
            let may_create = "SELECT coalesce(has_schema_privilege(to_regnamespace(quote_ident($1)), 'CREATE'), true)";
            if !self.connection.is_true(may_create, &[schema_for(name)])? {
                let remedy = format!("run GRANT CREATE ON SCHEMA {} TO {}", quote(schema_for(name)), self.role());
                return lacks("the role may not create a missing table on the target", remedy);
            }
            return create::recipe(definition, &self.scope).map(Presence::Missing);
        };
        if !relation.is_writable {
            let remedy = format!("run GRANT ALL ON {} TO {}", qualified(&relation.schema, &relation.name), self.role());
            return lacks("the role may not write to a table on the target", remedy);
        }
        Binding::check(definition, ENGINE, &columns, &self.scope)?;
        let has_rows = format!("SELECT EXISTS (SELECT FROM {}{})", relation.only(), self.own_rows(&relation));
        let has_rows = self.connection.is_true(&has_rows, &[])?;
        Ok(Presence::Present { has_rows })
    }

    fn rehearse(&mut self, definition: &Definition) -> Result<Option<Rehearsal>, Fault> {
        let mut columns = Vec::new();
        match self.find(&definition.table.name)? {
            Some((_, found)) => columns = found,
            None if is_copied(definition, ENGINE, &self.scope) => return Ok(None),
            None => {
                for planned in create::columns(definition, &self.scope)? {
                    let type_info = self.types.named(&mut self.connection, &planned.native_type)?;
                    let column = type_info.column(&planned.source.name);
                    let engine = Writing { type_info, is_always_identity: false };
                    columns.push(TargetColumn { column, generated: false, required: planned.not_null, engine });
                }
            }
        }
        let binding = Binding::new(&definition.table, ENGINE, &columns, &self.scope)?;
        Ok(Some(Box::new(move |column, cell| encode(&binding, column, cell).map(drop))))
    }

    fn missing(&mut self, needs: &[Need]) -> Result<Vec<String>, Fault> {
        let mut missing = Vec::new();
        for need in needs {
            // A function's signature cannot even be looked up while one of its types is missing.
            match self.connection.is_true(&need.exists, &[]) {
                Ok(true) => {}
                Err(error) if !error.has_code("42704") && !error.has_code("3F000") => return Err(error.into()),
                _ => missing.push(need.create.clone()),
            }
        }
        Ok(missing)
    }

    fn provide(&mut self, needs: &[Need]) -> Result<(), Fault> {
        Ok(self.connection.exclusively(|connection| {
            needs.iter().try_for_each(|need| match connection.is_true(&need.exists, &[])? {
                true => Ok(()),
                false => connection.run(&need.create).map(drop),
            })
        })?)
    }

    fn begin(&mut self) -> Result<(), Fault> {
        self.path.clear();
        let is_stale = self.planned_at.elapsed() > REPLAN_EVERY || self.prepared.len() > MAX_PREPARED;
        if is_stale {
            self.forget_statements();
        }
        Ok(self.connection.run(if is_stale { "DEALLOCATE ALL; BEGIN" } else { "BEGIN" }).map(drop)?)
    }

    fn commit(&mut self) -> Result<(), Fault> {
        Ok(self.connection.run("COMMIT").map(drop)?)
    }

    fn rollback(&mut self) -> Result<(), Fault> {
        self.undo("ROLLBACK")
    }

    fn mark(&mut self, path: &[&str]) -> Result<(), Fault> {
        let path = path.join(",");
        if self.scope.captured.is_none() || path == self.path {
            return Ok(());
        }
        let kind = if self.scope.group.is_some() { PEER_MARK } else { "" };
        let (capture, id) = (self.capture_name()?, format!("{:032x}", fastrand::u128(..)));
        self.connection.run(&format!(
            "INSERT INTO trailgate.notices VALUES ('{capture}', NULL, '{kind}', {}, '{id}'); \
             DELETE FROM trailgate.notices WHERE id = '{id}'",
            escape_literal(&path)
        ))?;
        self.path = path;
        Ok(())
    }

    fn capture_created(&mut self, table: &TableName) -> Result<(), Fault> {
        let Some((relation, _)) = self.find(table)? else { return Ok(()) };
        let is_wanted = self.scope.capture().is_ok_and(|capture| (capture.wants)(&relation.table_name()));
        if !is_wanted || relation.refusal(&self.connection).is_some() {
            return Ok(());
        }
        self.with_capture(|setup| setup.publish(&relation))
    }

    fn empty(&mut self, table: &TableName) -> Result<(), Fault> {
        let Some((relation, _)) = self.find(table)? else { return Ok(()) };
        self.build(&emptying(&[(&relation, &self.own_rows(&relation))]))
    }

    fn build(&mut self, statements: &[String]) -> Result<(), Fault> {
        Ok(statements.iter().try_for_each(|sql| self.connection.execute(sql, &[]).map(drop))?)
    }

    fn bind(&mut self, table: &Table) -> Result<(Slot, Folding), Fault> {
        let (relation, columns) = self.find(&table.name)?.ok_or_else(|| crate::target::table_is_gone(table))?;
        let binding = Binding::new(table, ENGINE, &columns, &self.scope)?;
        let (folding, own_rows) =
            (if relation.reacts { Folding::Never } else { binding.folding() }, self.own_rows(&relation));
        self.tables.push(BoundTable::new(binding, relation, own_rows));
        Ok((Slot(self.tables.len() - 1), folding))
    }

    fn write(&mut self, steps: &[Step<'_>]) -> Result<(), WriteFault> {
        Pipeline::new(&mut self.connection, &self.tables, &mut self.prepared).write(steps)
    }

    fn attempt(&mut self, steps: &[Step<'_>]) -> Result<(), Fault> {
        crate::target::attempt(self, steps, Self::undo)
    }

    fn matching(
        &mut self,
        table: Slot,
        by: &[usize],
        rows: &[Row<'_>],
        wanted: &[usize],
        limit: usize,
    ) -> Result<Vec<RowBuf<'static>>, Fault> {
        let (table, mut parameters) = (self.tables.get(table.0).ok_or_else(unbound_slot)?, Vec::new());
        for (row, &column) in rows.iter().flat_map(|row| by.iter().map(move |column| (row, column))) {
            let value = table.encode(column, row.cells().nth(column).unwrap_or(Cell::Absent))?;
            parameters.push(Parameter { is_binary: table.is_bytes(column), value });
        }
        let parameter = |row: usize, nth: usize| {
            format!("${}::{}", row * by.len() + nth + 1, table.binding.columns[by[nth]].engine.type_info.base)
        };
        let list = join(0..rows.len(), ", ", |row| format!("({})", join(0..by.len(), ", ", |nth| parameter(row, nth))));
        let sql = format!("{} IN (VALUES {list}) LIMIT {limit}", table.select_where(wanted, by));
        frontend::parse("", &sql, None, &mut self.connection.output).map_err(PgError::from)?;
        self.connection.queue("", &parameters)?;
        frontend::sync(&mut self.connection.output);
        let read = |row: TextRow| {
            let decode = |(text, &column): (Option<String>, &usize)| match table.is_bytes(column) {
                true => text.and_then(|text| hex::decode(text.trim_start_matches("\\x")).ok()),
                false => text.map(String::into_bytes),
            };
            let values: Vec<Option<Vec<u8>>> = row.into_iter().zip(wanted).map(decode).collect();
            let cells = values.iter().zip(wanted).map(|(value, &column)| {
                value.as_deref().map_or(Cell::Null, if table.is_bytes(column) { Cell::Bytes } else { Cell::Text })
            });
            spread(table.binding.columns.len(), wanted, cells)
        };
        Ok(self.connection.collect()?.0.into_iter().map(read).collect())
    }

    fn quoted_names(&self, table: Slot) -> Result<(String, Vec<String>), Fault> {
        let table = self.tables.get(table.0).ok_or_else(unbound_slot)?;
        Ok((table.relation.only(), table.binding.columns.iter().map(|target| quote(&target.column.name)).collect()))
    }

    fn query(&mut self, sql: &str) -> Result<Vec<TextRow>, Fault> {
        self.select(sql, &[])
    }

    fn merge(&mut self, table: Slot, rows: &[RowBuf<'_>]) -> Result<(), Fault> {
        Pipeline::new(&mut self.connection, &self.tables, &mut self.prepared).merge(table, rows)
    }

    fn native_load(&mut self, table: Slot) -> Option<Box<dyn NativeLoad + '_>> {
        Some(Box::new(BinaryLoad::new(&mut self.connection, self.tables.get(table.0)?)?))
    }
}
