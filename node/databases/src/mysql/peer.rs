//! MySQL and MariaDB as a peer.

use super::error::MyResult;
use super::fields::{Fields, lossy};
use super::look_up::LookUp;
use super::target::MysqlTarget;
use super::version_triggers::{self, Triggers, version_table};
use super::write::{BoundTable, Pipeline};
use super::{notice, own_name};
use crate::ledger::{LedgerSql, TextRow};
use crate::sql::{join, quote};
use crate::target::{table_is_gone, unbound_slot};
use crate::versions::{Arithmetic, cannot_share, check_policy, second_unique_warning, shared_id};
use crate::{Found, KEPT_VALUE_BYTES, Roster, SharedTable, Versions};
use std::io::Write;
use std::time::{Duration, Instant};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::Slot;
use trailgate_protocol::peers::{MAX_PEERS, Policy};
use trailgate_protocol::row::Row;
use trailgate_protocol::schema::{Definition, Kind, Recipe, Table, TableName};

pub(super) const ROW_IS_LOCKED: [u16; 2] = [1205, 3572];
/// A lock that is asked for again and again, and never waited for, cannot make the application a deadlock's victim.
const LOCK_PATIENCE: Duration = Duration::from_millis(200);
const PACKET_BYTES: usize = 256 << 10;

impl MysqlTarget {
    fn set_gates(&mut self, condition: impl FnOnce(i64) -> String) -> Result<(), Fault> {
        let floor = self.member()?.map_or(0, |member| member.floor);
        self.change(&format!("UPDATE {} SET floor = {floor} WHERE {}", self.own_table("gates"), condition(floor)), &[])
            .map(drop)
    }

    pub(super) fn raise_gates(&mut self) -> Result<(), Fault> {
        if self.has_own_table("gates")? { self.set_gates(|floor| format!("floor < {floor}")) } else { Ok(()) }
    }

    /// Runs the statement that `make` writes for each of `rows`, and returns all the rows that they give.
    pub(super) fn for_each(
        &mut self,
        slot: Slot,
        rows: &[Row<'_>],
        make: impl for<'p> Fn(&mut Pipeline<'p>, &'p BoundTable, Row<'_>) -> MyResult<()>,
    ) -> MyResult<Vec<TextRow>> {
        let (table, mut found, mut rest) = (self.tables.get(slot.0).ok_or_else(unbound_slot)?, Vec::new(), rows);
        let (mut stalled_since, mut stride) = (None::<Instant>, usize::MAX);
        while !rest.is_empty() {
            let mut pipeline = Pipeline::new(&mut self.connection, &self.tables);
            for row in rest.iter().take(stride) {
                make(&mut pipeline, table, *row)?;
                pipeline.sql.push(b';');
                if pipeline.sql.len() > PACKET_BYTES {
                    break;
                }
            }
            let (sql, before, mut written) = (pipeline.take()?, found.len(), 0);
            self.connection.send(&sql)?;
            let row =
                |values: Fields<'_>| values.all(|values| Ok(values.nullable()?.map(lossy))).map(|row| found.push(row));
            let outcome = self.connection.results(row, |_| written += 1);
            rest = rest.get(found.len() - before + written..).unwrap_or_default();
            stride = if outcome.is_ok() { stride.saturating_mul(4) } else { 1 };
            match outcome {
                Err(error)
                    if error.has_code(&ROW_IS_LOCKED)
                        && stalled_since.get_or_insert_with(Instant::now).elapsed() < LOCK_PATIENCE =>
                {
                    std::thread::sleep(Duration::from_micros(200));
                }
                outcome => stalled_since = outcome.map(|()| None)?,
            }
        }
        Ok(found)
    }
}

impl Versions for MysqlTarget {
    fn engine(&self) -> &'static str {
        self.connection.flavour.engine()
    }

    fn describe(&mut self, table: &TableName) -> Result<Option<Definition>, Fault> {
        Ok(self.relation(table)?.map(|relation| relation.definition(Recipe::default())))
    }

    fn check_sharing(&mut self, definition: &Definition, policy: &Policy, number: u8) -> Result<Vec<String>, Fault> {
        let own = self.relation(&definition.table.name)?;
        let described = own.as_ref().map(|own| own.definition(Recipe::default()));
        check_policy(definition, policy, self.engine(), Arithmetic { adds_decimals: true, ranks_text: false })?;
        let name = &definition.table.name;
        if self.connection.folds_names
            && name.schema == self.connection.database
            && name.name != name.name.to_lowercase()
        {
            return Err(cannot_share(
                name,
                "this peer would keep its name in lower case, and another takes that for a different table",
                "rename it in lower case",
            ));
        }
        let [increment, offset, image] = self.connection.row(
            "SELECT @@global.auto_increment_increment, @@global.auto_increment_offset, @@global.binlog_row_image",
        )?;
        let has_counter = described.as_ref().unwrap_or(definition).traits.iter().any(|traits| traits.is_counter);
        let keep = "keep it so in the option file, and have the application reconnect";
        if has_counter && [increment, offset] != [MAX_PEERS.to_string(), number.to_string()] {
            let remedy = format!(
                "run SET GLOBAL auto_increment_increment = {MAX_PEERS}, GLOBAL auto_increment_offset = {number}, {keep}"
            );
            return Err(cannot_share(name, "AUTO_INCREMENT would give one id to different rows on two peers", &remedy));
        }
        if image != "FULL" {
            return Err(cannot_share(
                name,
                "a winning row must be logged whole",
                &format!("run SET GLOBAL binlog_row_image = FULL, {keep}"),
            ));
        }
        let Some((own, described)) = own.zip(described) else { return Ok(Vec::new()) };
        own.refusal().map_or(Ok(()), Err)?;
        check_policy(&described, policy, self.engine(), Arithmetic { adds_decimals: true, ranks_text: false })?;
        if let Some(column) = own.columns.iter().find(|column| {
            column.is_key && matches!(column.shape.form, super::shape::Form::Text(_) | super::shape::Form::Blob(_))
        }) {
            return Err(cannot_share(
                name,
                "its key is only the start of a value",
                "make the column a VARCHAR, and key it whole",
            )
            .column(&column.name));
        }
        let second = own
            .indexes
            .iter()
            .filter(|index| index.is_unique && index.name != "PRIMARY")
            .skip(usize::from(described.primary_key.is_empty()));
        Ok(second.map(|index| second_unique_warning(name, &index.name)).collect())
    }

    fn version_table(&self, shared: &SharedTable) -> TableName {
        self.connection.table_name(&version_table(&self.scope.cluster, &shared.id))
    }

    fn is_versioned(&mut self, shared: &SharedTable) -> Result<bool, Fault> {
        let relation =
            self.relation(&shared.name)?.filter(|relation| SharedTable::key_of(&relation.table()) == shared.key);
        let Some(relation) = &relation else { return Ok(false) };
        Ok(Triggers { relation, shared, cluster: &self.scope.cluster }.are_in_place(&mut self.connection)?)
    }

    fn prepare_versions(&mut self, shared: &SharedTable) -> Result<(), Fault> {
        let relation =
            &self.relation(&shared.name)?.ok_or_else(|| table_is_gone(&Table::named(shared.name.clone())))?;
        Ok(Triggers { relation, shared, cluster: &self.scope.cluster }.install(&mut self.connection)?)
    }

    fn start_versions(
        &mut self,
        shared: &SharedTable,
        keeps_versions: bool,
        change: Option<&str>,
    ) -> Result<(), Fault> {
        self.prepare_versions(shared)?;
        self.set_gates(|_| format!("id = '{}'", shared.id))?;
        if !keeps_versions {
            self.connection.run(&format!("DELETE FROM {}", quote(&self.version_table(shared).name)))?;
        }
        let kind = if change.is_some() { notice::CHANGED } else { notice::ADDED };
        Ok(self.connection.run(&notice::sql(
            &self.scope.cluster,
            kind,
            &shared.name.name,
            change.unwrap_or_default(),
        ))?)
    }

    fn stop_versions(&mut self, shared: &SharedTable) -> Result<(), Fault> {
        Ok(version_triggers::remove(&mut self.connection, &self.scope.cluster, shared)?)
    }

    fn lock_table(&mut self, table: Slot) -> Result<(), Fault> {
        let name = self.tables.get(table.0).ok_or_else(unbound_slot)?.binding.table.name.clone();
        let own = self.relation(&name)?.map_or(name, |relation| relation.name);
        let gates = quote(&own_name(&self.scope.cluster, "gates"));
        Ok(self
            .connection
            .run(&format!("SELECT 1 FROM {gates} WHERE id = '{}' FOR UPDATE", shared_id(&self.scope.cluster, &own)))?)
    }

    fn look_up(
        &mut self,
        slot: Slot,
        shared: &SharedTable,
        rows: &[Row<'_>],
        locks: bool,
    ) -> Result<Vec<Found>, Fault> {
        let (table, versions) =
            (self.tables.get(slot.0).ok_or_else(unbound_slot)?, quote(&self.version_table(shared).name));
        let (key, delta) = (table.binding.version_key(), shared.delta_in(&table.binding.table)?);
        let found = LookUp { slot, versions: &versions, delta: &delta }.run(self, rows)?;
        let unversioned: Vec<Row<'_>> =
            rows.iter().zip(&found).filter(|(_, found)| locks && found.entry.is_none()).map(|(row, _)| *row).collect();
        if unversioned.is_empty() {
            return Ok(found);
        }
        self.for_each(slot, &unversioned, |pipeline, table, row| {
            write!(pipeline.sql, "INSERT IGNORE INTO {versions} SET micros = 0, writes = 0")?;
            key.iter()
                .enumerate()
                .try_for_each(|(nth, &column)| pipeline.equals(table, |_, _| format!(", k{nth}"), &[column], row))
        })?;
        self.look_up(slot, shared, rows, false)
    }

    fn local_rows(
        &mut self,
        slot: Slot,
        rows: &[Row<'_>],
        ignored: &[usize],
    ) -> Result<Vec<Option<(TextRow, bool)>>, Fault> {
        let table = self.tables.get(slot.0).ok_or_else(unbound_slot)?;
        let key = table.binding.version_key();
        let compared: Vec<usize> =
            table.binding.written().filter(|column| !ignored.is_empty() && !ignored.contains(column)).collect();
        let values =
            join(table.binding.columns.iter().zip(&table.columns), ", ", |(target, name)| match target.column.kind {
                Kind::Bytes => format!("concat('\\\\x', lower(hex(left(t.{name}, {}))))", KEPT_VALUE_BYTES + 1),
                Kind::Integer { .. } | Kind::Boolean => format!("t.{name} + 0"),
                _ => format!("left(t.{name}, {})", KEPT_VALUE_BYTES + 1),
            });
        let found = self.for_each(slot, rows, |pipeline, table, row| {
            write!(pipeline.sql, "SELECT {values}, t.{} IS NOT NULL, ", table.columns[key[0]])?;
            pipeline.is_exactly(table, "t.", &compared, row)?;
            write!(pipeline.sql, " FROM (SELECT 1) AS one LEFT JOIN {} AS t ON ", table.name)?;
            pipeline.equals(table, |column, _| format!("t.{}", table.columns[column]), &key, row)
        })?;
        let read = |mut row: TextRow| {
            let [is_equal, exists] = [row.pop(), row.pop()].map(|flag| flag.flatten().as_deref() == Some("1"));
            exists.then_some((row, is_equal))
        };
        Ok(found.into_iter().map(read).collect())
    }
}
