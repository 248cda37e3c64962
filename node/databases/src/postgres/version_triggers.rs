//! The version table of a shared table, and the triggers that keep it.
//!
//! The work is done in each trigger's WHEN condition, which then says no. The server evaluates that
//! right after it writes the row, where a trigger's function would wait for the end of the statement.
//! So the row is locked before its version, the version follows the row in the log, and a statement
//! over millions of rows queues nothing. The condition also follows a column that is renamed.

use super::catalog::Relation;
use super::connection::Connection;
use super::error::PgResult;
use super::setup::full_identity_sql;
use super::types::Types;
use super::{EMPTIED_MARK, OWN_SCHEMA, qualified, sequences};
use crate::SharedTable;
use crate::sql::{join, literal, quote};
use crate::versions::{key_columns, place};
use trailgate_protocol::peers::Rule;
use trailgate_protocol::schema::{Kind, Table};

/// Holds a capture's name in the sessions whose writes get no versions from its triggers.
pub(super) const PEER_SETTING: &str = "trailgate.peer";
const EVENTS: [&str; 4] = ["insert", "update", "delete", "truncate"];
const DEFINER: &str = "LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp";
const NOW: &str = "(date_part('epoch', clock_timestamp()) * 1000000)::bigint";
/// Every engine must be able to hold a rank exactly, so it is a 64-bit integer or a double.
const GIVEN_RANK: &str = "CASE WHEN $2 IS NULL OR $2 = 'NaN' THEN NULL WHEN $2 = trunc($2) AND abs($2) < 9.2e18 THEN trunc($2) \
    ELSE greatest(least(round($2, 300), 1e300), -1e300)::float8::numeric END";

fn object(kind: &str, shared: &SharedTable) -> String {
    format!("{OWN_SCHEMA}.{kind}_{}", shared.id)
}

pub(super) fn version_table(shared: &SharedTable) -> String {
    object("versions", shared)
}

/// The triggers go with the functions.
fn drop_triggers(shared: &SharedTable) -> String {
    format!("DROP FUNCTION IF EXISTS {}, {} CASCADE", object("version", shared), object("truncate", shared))
}

pub(super) fn remove(connection: &mut Connection, shared: &SharedTable) -> PgResult<()> {
    connection.run(&format!("{}; DROP TABLE IF EXISTS {}", drop_triggers(shared), version_table(shared)))?;
    sequences::restore(connection, shared)
}

pub(super) fn are_in_place(connection: &mut Connection, relation: &Relation, shared: &SharedTable) -> PgResult<bool> {
    let sql = "SELECT count(*) FROM pg_trigger WHERE tgrelid = ANY ($1::oid[]) AND starts_with(tgname, $2) AND tgenabled IN ('A', 'O')";
    let leaves = super::catalog::oid_array(relation.leaves.iter().map(|leaf| leaf.oid));
    let count = connection.value(sql, &[&leaves, &format!("trailgate_{}_", shared.id)])?;
    Ok(count == Some((EVENTS.len() * relation.leaves.len()).to_string())
        && relation.leaves.iter().all(|leaf| leaf.identity == "f"))
}

pub(super) struct Triggers<'a> {
    pub relation: &'a Relation,
    pub table: &'a Table,
    pub shared: &'a SharedTable,
    pub cluster: &'a str,
    pub capture: &'a str,
}

impl Triggers<'_> {
    fn column(&self, row: &str, name: &str) -> PgResult<String> {
        Ok(format!("{row}.{}", quote(&self.table.columns[place(self.table, name)?].name)))
    }

    fn columns(&self, row: &str, names: &[String]) -> PgResult<Vec<String>> {
        names.iter().map(|name| self.column(row, name)).collect()
    }

    /// Made from a query, the key's columns have the types and collations of the table's.
    fn create_table(&self) -> PgResult<String> {
        let (versions, key) = (version_table(self.shared), self.columns("t", &self.shared.key)?);
        Ok(format!(
            "DROP TABLE IF EXISTS {versions}; \
             CREATE TABLE {versions} WITH (fillfactor = 80) AS SELECT NULL::numeric AS rank, 0::bigint AS micros, '' AS origin, \
             '' AS seen, '' AS totals, 0::smallint AS deleted, 0::bigint AS writes, {} FROM {} t WITH NO DATA; \
             ALTER TABLE {versions} ADD PRIMARY KEY ({}); CREATE INDEX ON {versions} (deleted) WHERE deleted > 0; \
             ALTER PUBLICATION {} ADD TABLE {versions}",
            join(key.iter().enumerate(), ", ", |(nth, column)| format!("{column} AS k{nth}")),
            self.relation.only(),
            key_columns(key.len()),
            self.capture
        ))
    }

    /// Its parameters say whether the row is gone, and give its rank, its totals and its key. No role
    /// needs the use of Trailgate's schema to fire it, and without that none can call it.
    fn version_function(&self) -> String {
        let (shared, versions) = (self.shared, version_table(self.shared));
        let (first_rank, next_rank) = match &shared.policy.rule {
            Rule::Prefer(peer) if *peer == shared.peer => ("1", "coalesce(v.rank, 0) + 1"),
            Rule::Latest | Rule::Prefer(_) => ("NULL", "v.rank"),
            Rule::Max(_) | Rule::Min(_) => (GIVEN_RANK, "greatest(v.rank, excluded.rank)"),
        };
        let (count, peer, function) = (shared.key.len(), literal(&shared.peer), object("version", shared));
        let floor = format!(
            "SELECT floor + 1 FROM {OWN_SCHEMA}.peers WHERE cluster = {} AND flow = {}",
            literal(self.cluster),
            literal(&shared.flow)
        );
        format!(
            "CREATE FUNCTION {function}(integer, numeric, text, {}) RETURNS boolean {DEFINER} AS $$ BEGIN\n\
             INSERT INTO {versions} AS v VALUES ({first_rank}, greatest({NOW}, ({floor})), {peer}, '', coalesce($3, ''), $1, 1, {})\n\
             ON CONFLICT ({}) DO UPDATE SET rank = {next_rank}, micros = greatest(excluded.micros, v.micros + 1), origin = {peer},\n\
             totals = coalesce($3, v.totals), deleted = $1, writes = v.writes + 1;\n\
             RETURN false; END $$; GRANT EXECUTE ON FUNCTION {function} TO PUBLIC",
            join(0..count, ", ", |nth| format!("{versions}.k{nth}%TYPE")),
            join(0..count, ", ", |nth| format!("${}", nth + 4)),
            key_columns(count)
        )
    }

    /// Deleting the rows first gives each a tombstone, and a notice then vouches for the truncate. An old
    /// snapshot would not see them all, so there the truncate is left to stop the peers.
    fn truncate_function(&self) -> String {
        let (function, capture) = (object("truncate", self.shared), literal(self.capture));
        format!(
            "CREATE FUNCTION {function}() RETURNS trigger {DEFINER} SET session_replication_role = replica AS $$ BEGIN\n\
             IF current_setting('{PEER_SETTING}', true) = {capture} THEN RETURN NULL; END IF;\n\
             IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN RETURN NULL; END IF;\n\
             EXECUTE format('DELETE FROM ONLY %s', TG_RELID::regclass);\n\
             INSERT INTO {OWN_SCHEMA}.notices VALUES ({capture}, NULL, '{EMPTIED_MARK}', TG_RELID::text);\n\
             DELETE FROM {OWN_SCHEMA}.notices WHERE capture = {capture};\n\
             RETURN NULL; END $$; REVOKE ALL ON FUNCTION {function} FROM PUBLIC"
        )
    }

    fn rank(&self) -> PgResult<String> {
        let (name, sign) = match &self.shared.policy.rule {
            Rule::Max(name) => (name, ""),
            Rule::Min(name) => (name, "-"),
            Rule::Latest | Rule::Prefer(_) => return Ok("NULL".into()),
        };
        Ok(match (self.table.columns[place(self.table, name)?].kind, self.column("NEW", name)?) {
            (Kind::Date | Kind::Timestamp { .. } | Kind::Instant { .. }, value) => {
                format!("{sign}extract(epoch FROM {value}) * 1000000")
            }
            (_, value) => format!("{sign}{value}::numeric"),
        })
    }

    /// In the order of [`EVENTS`].
    fn conditions(&self, connection: &mut Connection, types: &mut Types) -> PgResult<[String; 3]> {
        let (shared, function) = (self.shared, object("version", self.shared));
        let (old, new) = (self.columns("OLD", &shared.key)?, self.columns("NEW", &shared.key)?);
        let totals = ["NULL".into()].into_iter().chain(self.columns("OLD", &shared.policy.delta)?).collect::<Vec<_>>();
        let bury = format!("{function}(1, NULL, concat_ws(',', {}), {})", totals.join(", "), old.join(", "));
        let write = format!("{function}(0, {}, NULL, {})", self.rank()?, new.join(", "));
        let mut same_key = Vec::new();
        for ((name, old), new) in shared.key.iter().zip(&old).zip(&new) {
            let name = &self.table.columns[place(self.table, name)?].name;
            for attribute in self.relation.columns.iter().filter(|attribute| attribute.name == *name) {
                let info = types.get(connection, attribute.type_oid, attribute.modifier)?;
                same_key.push(format!("{old}::{0} {1} {new}::{0}", info.base, info.equals));
            }
        }
        let update =
            format!("CASE WHEN {} THEN {write} WHEN {bury} THEN false ELSE {write} END", same_key.join(" AND "));
        let is_peer = format!("current_setting('{PEER_SETTING}', true) = {}", literal(self.capture));
        Ok([write, update, bury].map(|work| format!("CASE WHEN {is_peer} THEN false ELSE {work} END")))
    }

    /// Whole old rows give a delta its difference, and a winner the large values that its update left alone.
    /// The triggers fire always, since a one-way route's writes need versions too.
    pub fn install(&self, connection: &mut Connection, types: &mut Types, keeps_versions: bool) -> PgResult<()> {
        let mut statements: Vec<String> =
            self.relation.leaves.iter().filter(|leaf| leaf.identity != "f").map(full_identity_sql).collect();
        statements.push(drop_triggers(self.shared));
        if !keeps_versions {
            statements.push(self.create_table()?);
        }
        statements.extend([self.version_function(), self.truncate_function()]);
        let [insert, update, delete] = self.conditions(connection, types)?.map(|when| format!("ROW WHEN ({when})"));
        for leaf in &self.relation.leaves {
            let table = qualified(&leaf.schema, &leaf.name);
            let kinds = [("AFTER", insert.as_str()), ("AFTER", &update), ("AFTER", &delete), ("BEFORE", "STATEMENT")];
            for (event, (timing, each)) in EVENTS.iter().zip(kinds) {
                let name = format!("trailgate_{}_{event}", self.shared.id);
                statements.push(format!(
                    "CREATE TRIGGER {name} {timing} {event} ON {table} FOR EACH {each} EXECUTE FUNCTION {}(); \
                     ALTER TABLE {table} ENABLE ALWAYS TRIGGER {name}",
                    object("truncate", self.shared)
                ));
            }
        }
        statements.iter().try_for_each(|sql| connection.run(sql).map(drop))
    }
}
