//! What capture needs in a source: a publication, replica identities and a slot, in that order.
//!
//! The identities come before a table is published, or the application's updates would fail. The
//! publication comes before the slot, because decoding reads the catalogue of the past. And a history is
//! recorded only once the slot exists, so a recorded history with no slot always means a lost one.

use super::catalog::{self, Leaf, Relation};
use super::connection::Connection;
use super::error::{PgError, PgResult};
use super::types::Types;
use super::{Lsn, qualified};
use crate::drift::{self, Capturing, Entry, Notice};
use crate::source::{new_history, set_up_is_gone};
use crate::sql::join;
use crate::{Origin, SharedTable, SourceScope};
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::time::Duration;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::History;
use trailgate_protocol::schema::TableName;

/// Above `deadlock_timeout`, which is when autovacuum gives way to a waiting lock.
const LOCK_TIMEOUT: &str = "SET lock_timeout = '1500ms'";

/// While a request for an exclusive lock waits, so does the application. So it waits little, and seldom.
const EXCLUSIVE_LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '100ms'";
const PAUSE_AFTER_LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// The catalogue forgets whose partition a table was, while its rows may still be in the log.
const RECORD_PARTITIONS: &str = "
WITH present AS (SELECT relid::oid AS leaf, root FROM unnest($2::oid[]) root, pg_partition_tree(root) WHERE isleaf),
gone AS (UPDATE trailgate.partitions SET left_at = pg_current_wal_insert_lsn()
         WHERE capture = $1 AND left_at IS NULL AND (leaf, root) NOT IN (TABLE present))
INSERT INTO trailgate.partitions AS known SELECT $1, * FROM present
ON CONFLICT (capture, leaf, root) DO UPDATE SET left_at = NULL WHERE known.left_at IS NOT NULL";

pub(super) const CREATE_SCHEMA: &str =
    "DO $$ BEGIN IF to_regnamespace('trailgate') IS NULL THEN CREATE SCHEMA trailgate; END IF; END $$";

/// `notices` is how Trailgate writes into the log. Its rows are deleted as soon as they are inserted.
const CREATE_TABLES: &[&str] = &[
    "CREATE TABLE IF NOT EXISTS trailgate.captures (name text PRIMARY KEY, format int NOT NULL DEFAULT 1, history text)",
    "CREATE TABLE IF NOT EXISTS trailgate.captured_tables (capture text, schema_name text, table_name text, \
     entry text NOT NULL, PRIMARY KEY (capture, schema_name, table_name))",
    "CREATE TABLE IF NOT EXISTS trailgate.partitions (capture text, leaf oid, root oid, left_at pg_lsn, \
     PRIMARY KEY (capture, leaf, root))",
    "CREATE TABLE IF NOT EXISTS trailgate.replica_identities (table_oid oid PRIMARY KEY, original text NOT NULL)",
    "CREATE TABLE IF NOT EXISTS trailgate.notices (capture text NOT NULL, schema_name text, table_name text, change text, \
     id uuid PRIMARY KEY DEFAULT gen_random_uuid())",
];

pub(super) const HAS_SHARED_TABLES: &str = "SELECT to_regclass('trailgate.shared_tables') IS NOT NULL";

/// Has the log hold whole old rows, and remembers what to go back to.
pub(super) fn full_identity_sql(leaf: &Leaf) -> String {
    let original = match leaf.identity.as_str() {
        "n" => "'NOTHING'".into(),
        "i" => format!(
            "coalesce((SELECT format('USING INDEX %I', relname) FROM pg_index JOIN pg_class ON oid = indexrelid \
             WHERE indrelid = {} AND indisreplident), 'DEFAULT')",
            leaf.oid
        ),
        _ => "'DEFAULT'".to_owned(),
    };
    format!(
        "INSERT INTO trailgate.replica_identities VALUES ({}, {original}) ON CONFLICT DO NOTHING; \
         ALTER TABLE {} REPLICA IDENTITY FULL",
        leaf.oid,
        qualified(&leaf.schema, &leaf.name)
    )
}

pub(super) struct Setup<'a> {
    pub connection: &'a mut Connection,
    pub scope: &'a SourceScope,
    /// Of the slot and the publication.
    pub name: &'a str,
}

#[derive(Deserialize)]
pub(super) struct Slot {
    confirmed: Option<String>,
    is_lost: bool,
    is_here: bool,
}

impl Setup<'_> {
    pub fn history(&mut self) -> PgResult<Option<History>> {
        if !self.connection.is_true("SELECT to_regclass('trailgate.captures') IS NOT NULL", &[])? {
            return Ok(None);
        }
        Ok(self.connection.value("SELECT history FROM trailgate.captures WHERE name = $1", &[self.name])?.map(History))
    }

    pub fn slot(&mut self) -> PgResult<Option<Slot>> {
        let sql = "SELECT confirmed_flush_lsn AS confirmed, wal_status IS NOT DISTINCT FROM 'lost' AS is_lost, \
                   database IS NOT DISTINCT FROM current_database() AS is_here FROM pg_replication_slots WHERE slot_name = $1";
        match self.connection.structs::<Slot>(sql, &[self.name])?.pop() {
            Some(slot) if !slot.is_here => {
                Err(Fault::definite(format!("the slot {} belongs to another database", self.name))
                    .remedy("tear down the cluster that uses it, or give this cluster another `id`")
                    .into())
            }
            slot => Ok(slot),
        }
    }

    /// How far the server has been told that it may forget.
    pub fn confirmed(&mut self) -> PgResult<Lsn> {
        match self.slot()? {
            Some(Slot { confirmed: Some(lsn), is_lost: false, .. }) => Lsn::parse(&lsn),
            Some(_) => {
                Err(Fault::broken_history(format!("the server has removed log that the slot {} needs", self.name))
                    .into())
            }
            None => Err(Fault::broken_history(format!("the replication slot {} is gone", self.name)).into()),
        }
    }

    /// The tables in the publication, if there is one.
    fn published(&mut self) -> PgResult<Option<BTreeMap<u32, String>>> {
        let sql = "SELECT (SELECT coalesce(json_object_agg(prrelid, prrelid::regclass), '{}') FROM pg_publication_rel \
                   JOIN pg_class c ON c.oid = prrelid WHERE prpubid = p.oid AND relnamespace IS DISTINCT FROM to_regnamespace('trailgate')) AS tables \
                   FROM pg_publication p WHERE pubname = $1 AND pubinsert AND pubupdate AND pubdelete AND pubtruncate";
        #[derive(Deserialize)]
        struct Found {
            tables: BTreeMap<u32, String>,
        }
        Ok(self.connection.structs::<Found>(sql, &[self.name])?.pop().map(|found| found.tables))
    }

    pub fn wanted(&mut self) -> PgResult<(Vec<TableName>, Vec<Relation>)> {
        let all = catalog::user_tables(self.connection)?;
        let wanted = all.iter().filter(|(_, name)| (self.scope.wants)(name)).map(|(oid, _)| *oid);
        let relations = catalog::relations(self.connection, wanted)?;
        Ok((all.into_iter().map(|(_, name)| name).collect(), relations))
    }

    fn foundation_sql(&mut self) -> PgResult<Vec<String>> {
        let mut sql: Vec<String> = [CREATE_SCHEMA].iter().chain(CREATE_TABLES).map(|text| text.to_string()).collect();
        if self.published()?.is_none() {
            let options = if self.connection.version >= 18 { " WITH (publish_generated_columns = stored)" } else { "" };
            sql.push(format!("CREATE PUBLICATION {} FOR TABLE trailgate.notices{options}", self.name));
        }
        sql.push(format!(
            "INSERT INTO trailgate.captures (name) VALUES ({}) ON CONFLICT DO NOTHING",
            escape_literal(self.name)
        ));
        Ok(sql)
    }

    fn identity_sql(&self, relations: &[&Relation]) -> Vec<String> {
        let statements = |table: &&Relation| {
            let is_asked = (self.scope.needs_old_rows)(&table.table_name()) && table.bars_whole_rows().is_none();
            let key = if is_asked { &[] } else { table.key(self.connection.version) };
            table.leaves.iter().filter(|leaf| !leaf.logs(key)).map(full_identity_sql).collect::<Vec<_>>()
        };
        relations.iter().flat_map(statements).collect()
    }

    /// Publishes one table within the caller's transaction, which has it locked. The next refresh announces it.
    pub fn publish(&mut self, relation: &Relation) -> PgResult<()> {
        let published = self.published()?.ok_or_else(set_up_is_gone)?;
        let mut statements = self.identity_sql(&[relation]);
        if !published.contains_key(&relation.oid) {
            statements.push(format!("ALTER PUBLICATION {} ADD TABLE {}", self.name, relation.only()));
        }
        statements.iter().try_for_each(|sql| self.connection.run(sql).map(drop))
    }

    /// The tables of every flow of peers here.
    pub fn shared_tables(&mut self) -> PgResult<Vec<SharedTable>> {
        if !self.connection.is_true(HAS_SHARED_TABLES, &[])? {
            return Ok(Vec::new());
        }
        let sql = "SELECT entry FROM trailgate.shared_tables WHERE cluster = $1";
        let (rows, _) = self.connection.execute(sql, &[&self.scope.cluster])?;
        Ok(rows.iter().flatten().flatten().map(|json| SharedTable::from_json(json)).collect::<Result<_, _>>()?)
    }

    /// Writes into the log that a table is new or, with `how`, that it has changed.
    pub fn announce(&mut self, table: &TableName, how: &str) -> PgResult<()> {
        let values = [self.name, &table.schema, &table.name, how];
        self.connection.execute("INSERT INTO trailgate.notices VALUES ($1, $2, $3, nullif($4, ''))", &values)?;
        let sql = "DELETE FROM trailgate.notices WHERE (capture, schema_name, table_name) = ($1, $2, $3)";
        self.connection.execute(sql, &values[..3]).map(drop)
    }

    fn publication_sql(&self, relations: &[&Relation], published: &BTreeMap<u32, String>) -> Vec<String> {
        let wanted: BTreeMap<u32, &Relation> = relations.iter().map(|table| (table.oid, *table)).collect();
        let add =
            join(relations.iter().filter(|table| !published.contains_key(&table.oid)), ", ", |table| table.only());
        let drop = join(published.iter().filter(|(oid, _)| !wanted.contains_key(oid)), ", ", |(_, name)| {
            format!("ONLY {name}")
        });
        let changes = [("ADD", add), ("DROP", drop)].into_iter().filter(|(_, tables)| !tables.is_empty());
        changes.map(|(verb, tables)| format!("ALTER PUBLICATION {} {verb} TABLE {tables}", self.name)).collect()
    }

    fn slot_sql(&self) -> String {
        format!("SELECT pg_create_logical_replication_slot({}, 'pgoutput')", escape_literal(self.name))
    }

    fn capturable<'r>(&self, relations: &'r [Relation]) -> Vec<&'r Relation> {
        relations.iter().filter(|table| table.refusal(self.connection).is_none()).collect()
    }

    /// What [`Self::run`] would do.
    pub fn sql(&mut self) -> PgResult<Vec<String>> {
        let is_new = self.history()?.is_none();
        let (relations, published) = (self.wanted()?.1, self.published()?.unwrap_or_default());
        let mut sql = if is_new { self.foundation_sql()? } else { Vec::new() };
        let capturable = self.capturable(&relations);
        sql.extend(self.identity_sql(&capturable));
        sql.extend(self.publication_sql(&capturable, &published));
        sql.extend(is_new.then(|| self.slot_sql()));
        Ok(sql)
    }

    fn exclusively<T>(&mut self, body: impl FnOnce(&mut Setup<'_>) -> PgResult<T>) -> PgResult<T> {
        let (scope, name) = (self.scope, self.name);
        self.connection.exclusively(|connection| body(&mut Setup { connection, scope, name }))
    }

    pub fn run(&mut self) -> PgResult<Origin> {
        if self.history()?.is_none() {
            self.exclusively(|setup| {
                setup.foundation_sql()?.iter().try_for_each(|sql| setup.connection.run(sql).map(drop))
            })?;
            self.refresh()?;
            // One left by an interrupted set-up may be older than the publication.
            self.drop_slot()?;
            // This waits for the transactions that are open, however long they take, and blocks nobody.
            self.connection.run("SET lock_timeout = 0")?;
            self.connection.run(&self.slot_sql())?;
            let record = "UPDATE trailgate.captures SET history = $1 WHERE name = $2";
            self.connection.execute(record, &[&new_history().0, self.name])?;
        } else {
            self.confirmed()?;
            // A table that cannot be locked just now must not hold up the log of all the others.
            match self.refresh().map_err(Fault::from) {
                Err(fault) if !fault.is_transient() => return Err(fault.into()),
                _ => {}
            }
        }
        let newest = self.connection.value("SELECT pg_current_wal_insert_lsn()", &[])?.unwrap_or_default();
        Ok(Origin {
            history: self.history()?.ok_or_else(set_up_is_gone)?,
            oldest: self.confirmed()?.position(),
            newest: Lsn::parse(&newest)?.position(),
        })
    }

    /// Ends whatever session holds the slot: the server may not have noticed that its client is gone.
    pub fn free_slot(&mut self) -> PgResult<()> {
        let sql =
            "SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots WHERE slot_name = $1 AND active";
        self.connection.execute(sql, &[self.name]).map(drop)
    }

    pub fn drop_slot(&mut self) -> PgResult<()> {
        if self.slot()?.is_some() {
            self.free_slot()?;
            self.connection.execute("SELECT pg_drop_replication_slot($1)", &[self.name])?;
        }
        Ok(())
    }

    /// Brings identities, the publication and the record of tables in line with the catalogue.
    pub fn refresh(&mut self) -> PgResult<Vec<TableName>> {
        self.connection.run(LOCK_TIMEOUT)?;
        let relations = self.wanted().map_err(PgError::or_dropped)?.1;
        let mut refusal = None;
        // An identity takes an exclusive lock, so each is set in a brief transaction of its own.
        for sql in self.identity_sql(&self.capturable(&relations)) {
            match self.connection.run(&format!("{EXCLUSIVE_LOCK_TIMEOUT}; {sql}")) {
                Err(error) if error.has_code("55P03") => {
                    refusal = Some(
                        Fault::transient("a table is in use, so its replica identity cannot be set yet").cause(sql),
                    );
                    self.connection.wire.cancel.pause(PAUSE_AFTER_LOCK_TIMEOUT);
                }
                outcome => drop(outcome.map_err(PgError::or_dropped)?),
            }
        }
        let captured = self.exclusively(|setup| setup.reconcile()).map_err(PgError::or_dropped)?;
        let not_yet =
            || refusal.unwrap_or_else(|| Fault::transient("a new table's replica identity is not set yet")).into();
        captured.ok_or_else(not_yet)
    }

    /// The captured tables, unless one that is wanted has to wait for its identity.
    fn reconcile(&mut self) -> PgResult<Option<Vec<TableName>>> {
        let Some(published) = self.published()? else { return Err(set_up_is_gone().into()) };
        let (mut relations, mut types) = (self.wanted()?.1, Types::default());
        let lacks_identity =
            |table: &Relation| table.refusal(self.connection).is_none() && !self.identity_sql(&[table]).is_empty();
        let is_complete = !relations.iter().any(lacks_identity);
        relations.retain(|table| published.contains_key(&table.oid) || !lacks_identity(table));
        let capturable = self.capturable(&relations);
        let roots = catalog::oid_array(capturable.iter().filter(|table| table.is_partitioned).map(|table| table.oid));
        self.connection.execute(RECORD_PARTITIONS, &[self.name, &roots])?;
        self.publication_sql(&capturable, &published).iter().try_for_each(|sql| self.connection.run(sql).map(drop))?;

        let (rows, _) =
            self.connection.execute("SELECT entry FROM trailgate.captured_tables WHERE capture = $1", &[self.name])?;
        let recorded =
            rows.iter().flatten().flatten().map(|json| Entry::from_json(json).map(|e| (e.table.name.clone(), e)));
        let present = relations
            .iter()
            .map(|table| Ok((table.entry(self.connection, &mut types)?, published.contains_key(&table.oid))));
        let present: Vec<(Entry, bool)> = present.collect::<PgResult<_>>()?;
        let captured = present.iter().filter(|(entry, _)| entry.capturing == Capturing::Yes);
        let captured = captured.map(|(entry, _)| entry.table.name.clone()).collect();
        for drift in drift::compare(recorded.collect::<Result<_, _>>()?, present, &*self.scope.wants) {
            self.record(drift)?;
        }
        Ok(is_complete.then_some(captured))
    }

    fn record(&mut self, drift: drift::Drift) -> PgResult<()> {
        let table = [self.name, &drift.name.schema, &drift.name.name];
        let mut run =
            |sql: &str, last: Option<&str>| self.connection.execute(sql, &[&table[..], last.as_slice()].concat());
        run("DELETE FROM trailgate.captured_tables WHERE (capture, schema_name, table_name) = ($1, $2, $3)", None)?;
        if let Some(entry) = &drift.entry {
            run("INSERT INTO trailgate.captured_tables VALUES ($1, $2, $3, $4)", Some(&entry.to_json()))?;
        }
        for notice in &drift.notices {
            self.announce(&drift.name, if let Notice::Changed(how) = notice { how } else { "" })?;
        }
        Ok(())
    }
}
