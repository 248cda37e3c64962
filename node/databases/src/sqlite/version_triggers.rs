//! The statements by which a shared table's capture triggers also keep its version table.
//!
//! They use `ON CONFLICT DO UPDATE`, because the writer's `OR IGNORE` would override `OR REPLACE`.

use super::catalog::Relation;
use super::cluster_prefix;
use super::types::Affinity;
use crate::SharedTable;
use crate::sql::{join, literal, quote};
use crate::versions::{key_columns, place};
use trailgate_protocol::peers::{GENERATED, Rule};

/// Gives the text for one column of the row that a statement is about.
pub(super) type Columns<'c> = &'c dyn Fn(usize) -> String;

fn unix_micros(time: &str) -> String {
    format!("CAST(round((julianday({time}) - 2440587.5) * 86400000) AS INTEGER) * 1000")
}

pub(super) fn version_table(cluster: &str, shared: &SharedTable) -> String {
    format!("{}versions_{}", cluster_prefix(cluster), shared.id)
}

pub(super) struct Versioning<'a> {
    pub shared: &'a SharedTable,
    table: String,
    /// The member's row, as the end of a query.
    member: String,
    pub key: Vec<usize>,
    /// Quoted, for each column of the key.
    collations: Vec<String>,
    delta: Vec<usize>,
    /// The column that ranks a version, and the sign to give it.
    ranked_by: Option<(usize, &'static str)>,
}

impl<'a> Versioning<'a> {
    /// `None` if the table is no longer the one that was shared.
    pub fn new(relation: &Relation, shared: &'a SharedTable, cluster: &str) -> Option<Self> {
        let table = Some(relation.table()).filter(|table| SharedTable::key_of(table) == shared.key)?;
        let ranked_by = match &shared.policy.rule {
            Rule::Max(column) => Some((place(&table, column).ok()?, "")),
            Rule::Min(column) => Some((place(&table, column).ok()?, "-")),
            Rule::Latest | Rule::Prefer(_) => None,
        };
        let key = shared.key_in(&table).ok()?;
        let is_key =
            |columns: Vec<usize>| columns.len() == key.len() && columns.iter().all(|column| key.contains(column));
        let index = relation.indexes.iter().find(|index| index.is_unique && index.plain_columns().is_some_and(is_key));
        let collation = |column: &usize| {
            let term = index.and_then(|index| index.terms.iter().find(|(at, _)| *at == Some(*column)));
            quote(term.map_or("BINARY", |(_, collation)| collation))
        };
        Some(Self {
            collations: key.iter().map(collation).collect(),
            table: version_table(cluster, shared),
            member: format!("FROM {}peers WHERE flow = {}", cluster_prefix(cluster), literal(&shared.flow)),
            key,
            delta: shared.delta_in(&table).ok()?,
            ranked_by,
            shared,
        })
    }

    /// Its key compares as the table's does.
    pub fn create_table(&self, relation: &Relation) -> String {
        let key = join(self.key.iter().enumerate(), ", ", |(nth, &column)| {
            let attribute = &relation.columns[column];
            let declared = if attribute.affinity == Affinity::None { "" } else { &attribute.column.native_type };
            format!("k{nth} {declared} NOT NULL COLLATE {}", self.collations[nth])
        });
        format!(
            "DROP TABLE IF EXISTS {0}; CREATE TABLE {0} (rank NUMERIC, micros INTEGER, origin TEXT, seen TEXT, totals TEXT, \
             deleted INTEGER, writes INTEGER, {key}, PRIMARY KEY ({1})) WITHOUT ROWID; \
             CREATE INDEX {0}_deleted ON {0} (deleted) WHERE deleted > 0",
            self.table,
            key_columns(self.key.len())
        )
    }

    /// Text counts as a time if it starts with a year, and otherwise as a numeral.
    fn rank(&self, row: Columns<'_>) -> String {
        let Some((column, sign)) = self.ranked_by else { return "NULL".into() };
        let value = row(column);
        format!(
            "{sign}(CASE WHEN {value} GLOB '[0-9][0-9][0-9][0-9]-*' THEN {} ELSE {value} + 0 END)",
            unix_micros(&value)
        )
    }

    pub fn has_delta(&self) -> bool {
        !self.delta.is_empty()
    }

    fn totals(&self, row: Columns<'_>) -> String {
        join(&self.delta, " || ',' || ", |&column| format!("CAST({} AS TEXT)", row(column)))
    }

    /// Gives a new version to each row of `from` that meets `condition`, unless a peer's applier is writing.
    pub fn write(&self, row: Columns<'_>, is_gone: bool, from: &str, condition: &str) -> String {
        self.upsert(row, is_gone, (from, condition), ("''", "seen"))
    }

    /// The same for a new row. `flag` says whether SQLite chose its key.
    pub fn insert(&self, row: Columns<'_>, condition: &str, flag: &str) -> String {
        self.upsert(row, false, ("", condition), (flag, &format!("replace(seen, '{GENERATED}', '') || excluded.seen")))
    }

    fn upsert(
        &self,
        row: Columns<'_>,
        is_gone: bool,
        (from, condition): (&str, &str),
        (first_seen, next_seen): (&str, &str),
    ) -> String {
        let (table, member, peer) = (&self.table, &self.member, literal(&self.shared.peer));
        let (first_rank, next_rank) = match &self.shared.policy.rule {
            Rule::Prefer(preferred) if *preferred == self.shared.peer => ("1".into(), "coalesce(rank, 0) + 1"),
            _ if is_gone => ("NULL".into(), "rank"),
            _ => (self.rank(row), "coalesce(max(rank, excluded.rank), rank, excluded.rank)"),
        };
        let (totals, keep_totals) =
            if is_gone && self.has_delta() { (self.totals(row), "excluded.") } else { ("''".into(), "") };
        format!(
            "INSERT INTO {table} SELECT {first_rank}, max({}, (SELECT floor + 1 {member})), {peer}, {first_seen}, {totals}, {}, 1, {} {from} \
             WHERE {condition} AND NOT (SELECT applying {member}) ON CONFLICT ({}) DO UPDATE SET rank = {next_rank}, \
             micros = max(excluded.micros, micros + 1), origin = excluded.origin, seen = {next_seen}, totals = {keep_totals}totals, \
             deleted = excluded.deleted, writes = writes + 1;",
            unix_micros("'now'"),
            u8::from(is_gone),
            join(&self.key, ", ", |&column| row(column)),
            key_columns(self.key.len())
        )
    }

    fn is_for(&self, row: Columns<'_>) -> String {
        join(self.key.iter().enumerate(), " AND ", |(nth, &column)| format!("v.k{nth} = +{}", row(column)))
    }

    /// The version that the row's key has now, in the form in which it travels.
    pub fn text(&self, row: Columns<'_>) -> String {
        let (table, is_for) = (&self.table, self.is_for(row));
        format!(
            "(SELECT quote(v.rank) || ' ' || v.micros || ' ' || v.origin || ' ' || v.seen || ' ' || v.totals FROM {table} AS v WHERE {is_for})"
        )
    }

    pub fn same_key(&self, a: Columns<'_>, b: Columns<'_>) -> String {
        let each =
            |(&column, collation): (&usize, &String)| format!("{} = {} COLLATE {collation}", a(column), b(column));
        format!("({})", join(self.key.iter().zip(&self.collations), " AND ", each))
    }
}
