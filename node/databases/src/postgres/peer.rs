//! PostgreSQL as a peer.

use super::catalog::Relation;
use super::error::{PgError, PgResult};
use super::statements::{BoundTable, Inputs};
use super::target::PostgresTarget;
use super::version_triggers::{self, Triggers};
use super::write::Pipeline;
use super::{ENGINE, OWN_SCHEMA, sequences, table_name};
use crate::ledger::TextRow;
use crate::target::unbound_slot;
use crate::versions::{Arithmetic, cannot_share, check_policy, second_unique_warning};
use crate::{Found, SharedTable, Versions};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::Slot;
use trailgate_protocol::peers::Policy;
use trailgate_protocol::row::Row;
use trailgate_protocol::schema::{Definition, Recipe, Table, TableName};

/// Bounds the size of one reply.
const ROWS_PER_LOOK: usize = 25_000;

impl PostgresTarget {
    fn relation(&mut self, name: &TableName) -> PgResult<Option<Relation>> {
        Ok(self.find(name)?.map(|(relation, _)| relation))
    }

    /// The first value of each row of the answer is the place in `rows` that it is about, from 1.
    fn ask_about<T: Default + Clone>(
        &mut self,
        slot: Slot,
        rows: &[Row<'_>],
        statements: impl Fn(&BoundTable, usize) -> Vec<(String, Inputs)>,
        read: impl Fn(&mut dyn Iterator<Item = Option<String>>) -> Option<T>,
    ) -> Result<Vec<T>, Fault> {
        let mut answers = vec![T::default(); rows.len()];
        for (rows, answers) in rows.chunks(ROWS_PER_LOOK).zip(answers.chunks_mut(ROWS_PER_LOOK)) {
            let statements = statements(self.tables.get(slot.0).ok_or_else(unbound_slot)?, rows.len());
            for reply in
                Pipeline::new(&mut self.connection, &self.tables, &mut self.prepared).select(slot, statements, rows)?
            {
                let mut values = reply.into_iter();
                let place = values.next().flatten().and_then(|nth| nth.parse::<usize>().ok()?.checked_sub(1));
                let answer = place.and_then(|place| answers.get_mut(place)).zip(read(&mut values));
                let (place, answer) = answer.ok_or_else(|| PgError::unexpected("an answer that was not asked for"))?;
                *place = answer;
            }
        }
        Ok(answers)
    }
}

fn is_true(value: Option<String>) -> bool {
    value.as_deref() == Some("t")
}

impl Versions for PostgresTarget {
    fn engine(&self) -> &'static str {
        ENGINE
    }

    fn describe(&mut self, table: &TableName) -> Result<Option<Definition>, Fault> {
        let Some(relation) = self.relation(table)? else { return Ok(None) };
        Ok(Some(relation.definition(&mut self.connection, &mut self.types, Recipe::default())?))
    }

    fn check_sharing(&mut self, definition: &Definition, policy: &Policy, _: u8) -> Result<Vec<String>, Fault> {
        check_policy(definition, policy, ENGINE, Arithmetic { adds_decimals: true, ranks_text: false })?;
        let Some(relation) = self.relation(&definition.table.name)? else { return Ok(Vec::new()) };
        if let Some(refusal) = relation.refusal(&self.connection) {
            return Err(refusal);
        }
        if let Some(column) = relation.columns.iter().find(|column| column.generated == "v") {
            let cause = "publishing whole rows with a virtual column would make updates fail";
            return Err(cannot_share(&relation.table_name(), cause, "make the column STORED").column(&column.name));
        }
        let mut warnings: Vec<String> = Vec::new();
        for sequence in sequences::find(&mut self.connection, &relation)? {
            warnings.extend(sequence.warning(&mut self.connection)?);
        }
        let sql = "SELECT conname, condeferrable FROM pg_constraint WHERE conrelid = $1::oid AND (contype = 'x' OR (contype IN ('p', 'u') AND condeferrable))";
        for constraint in self.connection.execute(sql, &[&relation.oid.to_string()])?.0 {
            let [Some(name), deferrable] = &constraint[..] else { continue };
            if is_true(deferrable.clone()) {
                let cause =
                    format!("the server does not check the deferrable constraint {name} for another peer's rows");
                return Err(cannot_share(&relation.table_name(), cause, "make it NOT DEFERRABLE"));
            }
            warnings.push(second_unique_warning(&relation.table_name(), name));
        }
        let key = relation.key(self.connection.version);
        let second =
            relation.indexes.iter().filter(|index| index.is_unique && !key.iter().all(|c| index.columns.contains(c)));
        warnings.extend(second.map(|index| second_unique_warning(&relation.table_name(), &index.name)));
        Ok(warnings)
    }

    fn version_table(&self, shared: &SharedTable) -> TableName {
        table_name(OWN_SCHEMA, &format!("versions_{}", shared.id))
    }

    fn is_versioned(&mut self, shared: &SharedTable) -> Result<bool, Fault> {
        let Some(relation) = self.relation(&shared.name)? else { return Ok(false) };
        Ok(version_triggers::are_in_place(&mut self.connection, &relation, shared)?)
    }

    fn start_versions(
        &mut self,
        shared: &SharedTable,
        keeps_versions: bool,
        change: Option<&str>,
    ) -> Result<(), Fault> {
        let gone = || crate::target::table_is_gone(&Table::named(shared.name.clone()));
        let relation = self.relation(&shared.name)?.ok_or_else(gone)?;
        let (table, capture) = (relation.table(&mut self.connection, &mut self.types)?, self.capture_name()?);
        self.connection.run(&format!("LOCK TABLE {} IN ACCESS EXCLUSIVE MODE", relation.only()))?;
        let triggers =
            Triggers { relation: &relation, table: &table, shared, cluster: &self.scope.cluster, capture: &capture };
        triggers.install(&mut self.connection, &mut self.types, keeps_versions)?;
        sequences::interleave(&mut self.connection, &relation, shared)?;
        // With the table locked, every write without a version has committed before this place in the log.
        let since = "UPDATE trailgate.shared_tables SET since = pg_current_wal_insert_lsn()::text WHERE id = $1 AND since IS NULL";
        self.connection.execute(since, &[&shared.id])?;
        self.with_capture(|setup| {
            setup.publish(&relation).and_then(|()| setup.announce(&shared.name, change.unwrap_or_default()))
        })
    }

    fn stop_versions(&mut self, shared: &SharedTable) -> Result<(), Fault> {
        Ok(version_triggers::remove(&mut self.connection, shared)?)
    }

    fn lock_table(&mut self, table: Slot) -> Result<(), Fault> {
        let name = self.tables.get(table.0).ok_or_else(unbound_slot)?.relation.only();
        Ok(self.connection.run(&format!("LOCK TABLE {name} IN ACCESS EXCLUSIVE MODE")).map(drop)?)
    }

    fn look_up(
        &mut self,
        table: Slot,
        shared: &SharedTable,
        rows: &[Row<'_>],
        locks: bool,
    ) -> Result<Vec<Found>, Fault> {
        let versions = version_triggers::version_table(shared);
        let delta = shared.delta_in(&self.tables.get(table.0).ok_or_else(unbound_slot)?.binding.table)?;
        let statements = |table: &BoundTable, count: usize| {
            let locking = [table.builder(true).lock_rows(), table.builder(true).lock_versions(&versions)];
            locking
                .into_iter()
                .filter(|_| locks)
                .chain([table.builder(true).look_up(&versions, &delta, count)])
                .collect()
        };
        self.ask_about(table, rows, statements, |values| {
            let (alike, versioned, totals) = (values.next()?, values.next()?, values.next()?);
            let entry = values.next()?.and_then(|writes| writes.parse().ok()).zip(values.next()?);
            Some(Found {
                exists: alike.is_some(),
                is_spelt_alike: is_true(alike),
                versioned: versioned.unwrap_or_default(),
                totals: totals.unwrap_or_default(),
                entry,
            })
        })
    }

    fn local_rows(
        &mut self,
        table: Slot,
        rows: &[Row<'_>],
        ignored: &[usize],
    ) -> Result<Vec<Option<(TextRow, bool)>>, Fault> {
        let statements = |table: &BoundTable, count: usize| vec![table.builder(true).local_rows(ignored, count)];
        self.ask_about(table, rows, statements, |values| {
            let is_equal = is_true(values.next()?);
            Some(Some((values.collect(), is_equal)))
        })
    }
}
