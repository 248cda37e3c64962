//! MySQL and MariaDB as a target.

use super::catalog::{self, Relation};
use super::charset::Charsets;
use super::connection::Connection;
use super::create::{self, name_for};
use super::error::{DUPLICATE_KEY, MyResult, may_not_create_triggers};
use super::fields::Fields;
use super::handshake::SQL_MODE;
use super::literal::{Writing, encode, text, with_parameters};
use super::shape::{Shape, float_decimals};
use super::values::{Values, selection};
use super::write::{BoundTable, Pipeline};
use super::{OWN_PREFIX, grants, notice, own_name};
use crate::binding::{Binding, TargetColumn};
use crate::ledger::{self, LedgerSql, TextRow};
use crate::net::Endpoint;
use crate::planning::{Planned, is_copied};
use crate::sql::{join, quote};
use crate::target::{spread, table_is_gone, unbound_slot};
use crate::{Cancel, Findings, Presence, Rehearsal, Target, TargetScope, WriteFault};
use std::sync::Arc;
use std::time::Instant;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::{Folding, Slot, Step};
use trailgate_protocol::row::{Row, RowBuf, put_row};
use trailgate_protocol::schema::{Definition, Need, Table, TableName};

/// Triggers cannot be suspended, so each must look at this.
const GUARD: &str = "@trailgate";
/// The application may be queued behind a lock that Trailgate waits for, so no wait is longer than it must be.
pub(super) const LOCK_TIMEOUTS: &str = "innodb_lock_wait_timeout = 1, lock_wait_timeout = 1";
/// A route's open transactions each hold one of this many named locks, by which they can be found.
const SEATS: usize = 8;
const TABLE_EXISTS: u16 = 1050;
const NO_SUCH_SESSION: u16 = 1094;

pub(super) struct MysqlTarget {
    pub connection: Connection,
    pub scope: TargetScope,
    pub tables: Vec<BoundTable>,
    values: Values,
    seats: Vec<String>,
    /// The open transaction's latest mark.
    path: String,
    /// When triggers are next to be looked for.
    triggers_due: Instant,
}

impl MysqlTarget {
    pub fn connect(endpoint: &Arc<Endpoint>, scope: &TargetScope, cancel: &Cancel) -> MyResult<Self> {
        let mut connection = Connection::open(endpoint, cancel)?;
        let peer = scope.group.as_ref().map_or("NULL".into(), |_| text(&scope.cluster));
        connection
            .run(&format!("SET foreign_key_checks = 0, {LOCK_TIMEOUTS}, {GUARD} = 1, @trailgate_peer = {peer}"))?;
        let route = ring::digest::digest(
            &ring::digest::SHA256,
            format!("{} {} {}", scope.cluster, connection.database, scope.route).as_bytes(),
        );
        let seats =
            (0..SEATS).map(|seat| format!("'trailgate {} {seat}'", hex::encode(&route.as_ref()[..16]))).collect();
        let values = Values::new(Charsets::new(&connection));
        Ok(Self {
            connection,
            scope: scope.clone(),
            tables: Vec::new(),
            values,
            seats,
            path: String::new(),
            triggers_due: Instant::now(),
        })
    }

    pub fn relation(&mut self, name: &TableName) -> MyResult<Option<Relation>> {
        catalog::find(&mut self.connection, &name_for(name))
    }

    fn own_rows(&self, relation: &Relation) -> String {
        self.scope.own_rows(&relation.columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>())
    }

    fn column(&self, name: &str, shape: Shape, decimals: Option<usize>, not_null: bool) -> TargetColumn<Writing> {
        let (column, engine) =
            (shape.column(name), Writing { shape, not_null, decimals, max_packet: self.connection.max_packet });
        TargetColumn { column, generated: false, required: not_null, engine }
    }

    fn check_triggers(&mut self, tables: &[TableName]) -> Result<(), Fault> {
        let only = if let [table] = tables {
            format!(" AND event_object_table = {}", text(&name_for(table)))
        } else {
            String::new()
        };
        let unguarded = self.connection.rows(&format!(
            "SELECT trigger_name, event_object_table FROM information_schema.triggers \
             WHERE event_object_schema = database(){only} AND locate('{GUARD}', lower(action_statement)) = 0"
        ))?;
        match unguarded.iter().find(|[trigger, on]| {
            !trigger.starts_with(OWN_PREFIX) && tables.iter().any(|table| self.destination(table) == *on)
        }) {
            Some([trigger, on]) => Err(Fault::definite(
                "a trigger on the target would repeat what the source's has done, and cannot be suspended",
            )
            .table(self.connection.table_name(on))
            .cause(format!("the trigger {trigger} has no guard"))
            .remedy(format!("drop it, or put its body between IF {GUARD} IS NULL THEN and END IF"))),
            None => Ok(()),
        }
    }

    /// Refuses a table that cannot be written to exactly once, and only as the source was.
    fn columns(&mut self, relation: &Relation) -> Result<Vec<TargetColumn<Writing>>, Fault> {
        if let Some((cause, remedy)) = &relation.obstacle {
            let remedy = format!("{remedy}leave the table out with `except`");
            return Err(Fault::definite("a table on the target cannot be written to safely")
                .table(&relation.name)
                .cause(cause)
                .remedy(remedy));
        }
        self.check_triggers(std::slice::from_ref(&relation.name))?;
        let column = |own: &catalog::Attribute| TargetColumn {
            generated: own.is_generated,
            required: own.not_null && !own.has_default && !own.is_counter,
            ..self.column(&own.name, own.shape.clone(), own.decimals, own.not_null)
        };
        Ok(relation.columns.iter().map(column).collect())
    }
}

impl LedgerSql for MysqlTarget {
    fn scope(&self) -> &TargetScope {
        &self.scope
    }

    fn own_table(&self, name: &str) -> String {
        quote(&own_name(&self.scope.cluster, name))
    }

    fn has_own_table(&mut self, name: &str) -> Result<bool, Fault> {
        Ok(self.connection.has_table(&own_name(&self.scope.cluster, name))?)
    }

    fn select(&mut self, sql: &str, parameters: &[&str]) -> Result<Vec<TextRow>, Fault> {
        Ok(self.connection.execute(with_parameters(sql, parameters))?.0)
    }

    fn change(&mut self, sql: &str, parameters: &[&str]) -> Result<u64, Fault> {
        Ok(self.connection.execute(with_parameters(sql, parameters))?.1)
    }

    fn insert_new(&mut self, sql: &str, parameters: &[&str]) -> Result<u64, Fault> {
        match self.connection.execute(with_parameters(sql, parameters)) {
            Err(error) if error.has_code(&[DUPLICATE_KEY]) => Ok(0),
            outcome => Ok(outcome?.1),
        }
    }

    fn text_types(&self) -> [&'static str; 2] {
        ["varbinary(500)", "longtext CHARACTER SET utf8mb4 COLLATE utf8mb4_bin"]
    }

    fn some_of(&self, _: &str, _: &str, condition: &str, count: u32) -> String {
        format!("{condition} LIMIT {count}")
    }

    fn floor_raised(&mut self) -> Result<(), Fault> {
        self.raise_gates()
    }
}

impl Target for MysqlTarget {
    fn check(&mut self) -> Result<Findings, Fault> {
        // Without TRIGGER, the catalogue hides the triggers that would fire.
        let mut needed = vec!["SELECT", "INSERT", "UPDATE", "DELETE", "CREATE", "DROP", "REFERENCES", "TRIGGER"];
        needed.extend(self.scope.group.as_ref().map(|_| "LOCK TABLES"));
        let mut problems = grants::lacking(&mut self.connection, &[], &needed)?;
        let is_closed = self
            .connection
            .rows("SHOW GLOBAL VARIABLES LIKE 'super_read_only'")?
            .iter()
            .any(|[_, value]| value == "ON");
        problems.extend(
            is_closed.then(|| Fault::transient("the target is read-only").remedy("point the URL at the primary")),
        );
        let is_guarded = self.scope.group.is_some()
            && self.connection.is_true("SELECT @@log_bin AND NOT @@log_bin_trust_function_creators")?;
        if is_guarded && !grants::lacking(&mut self.connection, &["SUPER"], &[])?.is_empty() {
            problems.push(may_not_create_triggers());
        }
        let settings =
            format!("SET sql_mode = '{SQL_MODE}', foreign_key_checks = 0; USE {}", quote(&self.connection.database));
        Ok(Findings { problems, sql: [vec![settings], ledger::missing_tables(self)?].concat() })
    }

    fn set_up(&mut self) -> Result<(), Fault> {
        let findings = self.check()?;
        if let Some(problem) = findings.problems.into_iter().next() {
            return Err(problem);
        }
        let holders =
            self.connection.column(&join(&self.seats, "; ", |seat| format!("SELECT is_used_lock({seat})")))?;
        for holder in holders.iter().filter_map(|id| id.parse::<u32>().ok()) {
            self.connection
                .run(&format!("KILL {holder}"))
                .or_else(|error| if error.has_code(&[NO_SUCH_SESSION]) { Ok(()) } else { Err(error) })?;
        }
        self.build(&findings.sql)
    }

    fn identity(&mut self) -> Result<String, Fault> {
        Ok(self.connection.identity()?)
    }

    fn load_lanes(&self) -> usize {
        4
    }

    fn destination(&self, table: &TableName) -> String {
        if self.connection.folds_names { name_for(table).to_lowercase() } else { name_for(table) }
    }

    fn inspect(&mut self, definition: &Definition) -> Result<Presence, Fault> {
        let flavour = self.connection.flavour;
        let Some(relation) = self.relation(&definition.table.name)? else {
            return create::recipe(definition, flavour, &self.scope).map(Presence::Missing);
        };
        Binding::check(definition, flavour.engine(), &self.columns(&relation)?, &self.scope)?;
        let has_rows = format!("SELECT 1 FROM {}{} LIMIT 1", quote(&relation.name.name), self.own_rows(&relation));
        Ok(Presence::Present { has_rows: self.connection.is_true(&has_rows)? })
    }

    fn rehearse(&mut self, definition: &Definition) -> Result<Option<Rehearsal>, Fault> {
        let flavour = self.connection.flavour;
        let columns = match self.relation(&definition.table.name)? {
            Some(relation) => self.columns(&relation)?,
            None if is_copied(definition, flavour.engine(), &self.scope) => return Ok(None),
            None => {
                let column = |Planned { source, native_type, not_null, .. }: Planned<'_>| {
                    let unknown = || {
                        Fault::definite(format!("the type {native_type} is not supported"))
                            .table(&definition.table.name)
                            .column(&source.name)
                    };
                    Ok(self.column(
                        &source.name,
                        Shape::parse(&native_type, "utf8mb4", flavour).ok_or_else(unknown)?,
                        float_decimals(&native_type),
                        not_null,
                    ))
                };
                create::columns(definition, flavour, &self.scope)?
                    .into_iter()
                    .map(column)
                    .collect::<Result<_, Fault>>()?
            }
        };
        let binding = Binding::new(&definition.table, flavour.engine(), &columns, &self.scope)?;
        Ok(Some(Box::new(move |column, cell| encode(&binding, column, cell).map(drop))))
    }

    fn missing(&mut self, needs: &[Need]) -> Result<Vec<String>, Fault> {
        let mut missing = Vec::new();
        for need in needs {
            missing.extend((!self.connection.is_true(&need.exists)?).then(|| need.create.clone()));
        }
        Ok(missing)
    }

    fn provide(&mut self, needs: &[Need]) -> Result<(), Fault> {
        for create in self.missing(needs)? {
            self.connection
                .run(&create)
                .or_else(|error| if error.has_code(&[TABLE_EXISTS]) { Ok(()) } else { Err(error) })?;
        }
        Ok(())
    }

    fn begin(&mut self) -> Result<(), Fault> {
        self.path.clear();
        Ok(self
            .connection
            .run(&format!("BEGIN; DO {}", join(&self.seats, " OR ", |seat| format!("get_lock({seat}, 0)"))))?)
    }

    fn commit(&mut self) -> Result<(), Fault> {
        // A trigger may be added at any time. The search is made as often as it can be for a tenth of the time.
        let started = Instant::now();
        if started >= self.triggers_due && !self.tables.is_empty() {
            let bound: Vec<TableName> = self.tables.iter().map(|table| table.binding.table.name.clone()).collect();
            self.check_triggers(&bound)?;
            self.triggers_due = started + 10 * started.elapsed();
        }
        Ok(self.connection.run("DO release_all_locks(); COMMIT")?)
    }

    fn rollback(&mut self) -> Result<(), Fault> {
        Ok(self.connection.run("ROLLBACK; DO release_all_locks()")?)
    }

    fn mark(&mut self, path: &[&str]) -> Result<(), Fault> {
        let path = path.join(",");
        if self.scope.captured.is_some() && path != self.path {
            let kind = if self.scope.group.is_some() { notice::PEER_MARK } else { notice::MARK };
            self.connection.run(&notice::sql(&self.scope.cluster, kind, "", &path))?;
            self.path = path;
        }
        Ok(())
    }

    fn capture_created(&mut self, _: &TableName) -> Result<(), Fault> {
        Ok(())
    }

    fn empty(&mut self, table: &TableName) -> Result<(), Fault> {
        let Some(relation) = self.relation(table)? else { return Ok(()) };
        self.build(&[format!("DELETE FROM {}{}", quote(&relation.name.name), self.own_rows(&relation))])
    }

    fn build(&mut self, statements: &[String]) -> Result<(), Fault> {
        Ok(statements.iter().try_for_each(|sql| self.connection.run(sql))?)
    }

    fn bind(&mut self, table: &Table) -> Result<(Slot, Folding), Fault> {
        let relation = self.relation(&table.name)?.ok_or_else(|| table_is_gone(table))?;
        let binding = Binding::new(table, self.connection.flavour.engine(), &self.columns(&relation)?, &self.scope)?;
        let (folding, own_rows) = (binding.folding(), self.own_rows(&relation));
        self.tables.push(BoundTable::new(binding, &relation, own_rows));
        Ok((Slot(self.tables.len() - 1), folding))
    }

    fn write(&mut self, steps: &[Step<'_>]) -> Result<(), WriteFault> {
        Pipeline::new(&mut self.connection, &self.tables).write(steps)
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
        let table = self.tables.get(table.0).ok_or_else(unbound_slot)?;
        let (targets, mut pipeline) = (&table.binding.columns, Pipeline::new(&mut self.connection, &self.tables));
        let list = join(wanted, ", ", |&column| selection(&targets[column].column.name, &targets[column].engine.shape));
        pipeline.sql.extend(format!("SELECT {list} FROM {} WHERE ", table.name).bytes());
        pipeline.is_among(table, by, rows.iter().copied())?;
        let (sql, mut found) = ([pipeline.take()?, format!(" LIMIT {limit}").into()].concat(), Vec::new());
        let row = |mut fields: Fields<'_>| {
            let mut packed = Vec::new();
            put_row(&mut packed, |out| {
                wanted.iter().try_for_each(|&column| {
                    self.values.selected(&targets[column].engine.shape.form, "", fields.nullable()?, out)
                })
            })?;
            found.push(spread(targets.len(), wanted, Row::take(&mut &packed[..], wanted.len())?.cells()));
            Ok(())
        };
        self.connection.send(&sql)?;
        self.connection.results(row, drop)?;
        Ok(found)
    }

    fn quoted_names(&self, table: Slot) -> Result<(String, Vec<String>), Fault> {
        self.tables.get(table.0).map(|table| (table.name.clone(), table.columns.clone())).ok_or_else(unbound_slot)
    }

    fn query(&mut self, sql: &str) -> Result<Vec<TextRow>, Fault> {
        Ok(self.connection.execute(sql)?.0)
    }

    fn merge(&mut self, table: Slot, rows: &[RowBuf<'_>]) -> Result<(), Fault> {
        Pipeline::new(&mut self.connection, &self.tables).merge(table, rows)
    }
}
