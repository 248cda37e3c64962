//! PostgreSQL as a target.

use super::catalog::{self, Relation};
use super::connection::{Connection, Purpose};
use super::create::{self, schema_for};
use super::endpoint::Endpoint;
use super::error::PgResult;
use super::setup::CREATE_SCHEMA;
use super::statements::{BoundTable, Writing};
use super::types::Types;
use super::write::{Pipeline, Prepared};
use super::{ENGINE, OWN_SCHEMA, qualified};
use crate::binding::{Binding, TargetColumn, find_name};
use crate::ledger::{self, LedgerSql, TextRow};
use crate::sql::quote;
use crate::{Cancel, Findings, Presence, Target, TargetScope, WriteFault};
use std::sync::Arc;
use std::time::{Duration, Instant};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::{Folding, Slot, Step};
use trailgate_protocol::row::RowBuf;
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
    connection: Connection,
    scope: TargetScope,
    is_replica: bool,
    types: Types,
    tables: Vec<BoundTable>,
    prepared: Prepared,
    planned_at: Instant,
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
        let (types, tables, prepared) = Default::default();
        Ok(Self { connection, scope: scope.clone(), is_replica, types, tables, prepared, planned_at: Instant::now() })
    }

    fn find(&mut self, name: &TableName) -> PgResult<Option<(Relation, Vec<TargetColumn<Writing>>)>> {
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

    fn role(&self) -> String {
        quote(&self.connection.wire.endpoint.user)
    }

    fn ledger_sql(&self) -> Vec<String> {
        [CREATE_SCHEMA.into()].into_iter().chain(ledger::create_statements(self)).collect()
    }
}

impl LedgerSql for PostgresTarget {
    fn scope(&self) -> &TargetScope {
        &self.scope
    }

    fn own_table(&self, name: &str) -> String {
        format!("{OWN_SCHEMA}.{name}")
    }

    fn has_ledger(&mut self) -> Result<bool, Fault> {
        Ok(self.connection.is_true("SELECT to_regclass('trailgate.loaded_tables') IS NOT NULL", &[])?)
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
        if !self.has_ledger()? {
            let may_create = "SELECT coalesce(has_schema_privilege(to_regnamespace('trailgate'), 'CREATE'), \
                              has_database_privilege(current_database(), 'CREATE'))";
            if !self.connection.is_true(may_create, &[])? {
                let remedy = format!(
                    "run GRANT CREATE ON DATABASE {} TO {role}",
                    quote(&self.connection.wire.endpoint.database)
                );
                findings.problems.push(Fault::definite("the role may not create the schema trailgate").remedy(remedy));
            }
            findings.sql = self.ledger_sql();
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
            return create::recipe(definition).map(Presence::Missing);
        };
        if !relation.is_writable {
            let remedy = format!("run GRANT ALL ON {} TO {}", qualified(&relation.schema, &relation.name), self.role());
            return lacks("the role may not write to a table on the target", remedy);
        }
        Binding::check(definition, ENGINE, &columns)?;
        let has_rows = self.connection.is_true(&format!("SELECT EXISTS (SELECT FROM {})", relation.only()), &[])?;
        Ok(Presence::Present { has_rows })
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
        let is_stale = self.planned_at.elapsed() > REPLAN_EVERY || self.prepared.len() > MAX_PREPARED;
        if is_stale {
            self.prepared.forget();
            self.planned_at = Instant::now();
        }
        Ok(self.connection.run(if is_stale { "DEALLOCATE ALL; BEGIN" } else { "BEGIN" }).map(drop)?)
    }

    fn commit(&mut self) -> Result<(), Fault> {
        Ok(self.connection.run("COMMIT").map(drop)?)
    }

    fn rollback(&mut self) -> Result<(), Fault> {
        // The server skips all that follows an error, so some statements were never prepared.
        self.prepared.forget();
        self.connection.output.clear();
        Ok(self.connection.run("ROLLBACK; DEALLOCATE ALL").map(drop)?)
    }

    fn build(&mut self, statements: &[String]) -> Result<(), Fault> {
        Ok(statements.iter().try_for_each(|sql| self.connection.execute(sql, &[]).map(drop))?)
    }

    fn bind(&mut self, table: &Table) -> Result<(Slot, Folding), Fault> {
        let (relation, columns) = self.find(&table.name)?.ok_or_else(|| crate::target::table_is_gone(table))?;
        let binding = Binding::new(table, ENGINE, &columns)?;
        let folding = if relation.reacts { Folding::Never } else { binding.folding() };
        self.tables.push(BoundTable::new(binding, relation));
        Ok((Slot(self.tables.len() - 1), folding))
    }

    fn write(&mut self, steps: &[Step<'_>]) -> Result<(), WriteFault> {
        Pipeline::new(&mut self.connection, &self.tables, &mut self.prepared).write(steps)
    }

    fn merge(&mut self, table: Slot, rows: &[RowBuf<'_>]) -> Result<(), Fault> {
        Pipeline::new(&mut self.connection, &self.tables, &mut self.prepared).merge(table, rows)
    }
}
