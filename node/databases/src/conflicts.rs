//! The record of conflicts, which is written in the transaction that settles them.

use crate::ledger::{LedgerSql, TextRow, unreadable_record};
use crate::roster::{OF_GROUP, group_of};
use crate::sql::join;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::peers::{ConflictRecord, Conflicts};

/// For each flow, on each peer.
pub const KEPT_CONFLICTS: usize = 10_000;
/// Of each value of a recorded row.
pub const KEPT_VALUE_BYTES: usize = 4096;
const ROWS_PER_INSERT: usize = 100;
const COLUMNS: &str =
    "detected_at, table_name, row_key, kind, winner, local_version, local_row, incoming_version, incoming_row";

pub trait ConflictLog {
    /// Belongs to the caller's transaction, which must have entered the group.
    fn record_conflicts(&mut self, conflicts: &[ConflictRecord]) -> Result<(), Fault>;
    /// Changes nothing.
    fn conflicts(&mut self, limit: u32) -> Result<Conflicts, Fault>;
}

pub(crate) fn create_statements(target: &impl LedgerSql) -> [String; 2] {
    let [name, text] = target.text_types();
    [
        format!(
            "CREATE TABLE IF NOT EXISTS {} (cluster {name} NOT NULL, flow {name} NOT NULL, id bigint NOT NULL, \
             format integer NOT NULL DEFAULT 1, {} {text}, PRIMARY KEY (cluster, flow, id))",
            target.own_table("conflicts"),
            COLUMNS.replace(',', &format!(" {text},"))
        ),
        format!(
            "CREATE TABLE IF NOT EXISTS {} (cluster {name} NOT NULL, flow {name} NOT NULL, kind {name} NOT NULL, \
             total bigint NOT NULL, PRIMARY KEY (cluster, flow, kind))",
            target.own_table("conflict_totals")
        ),
    ]
}

fn values(conflict: &ConflictRecord) -> [&str; 9] {
    let ConflictRecord {
        detected_at,
        table,
        key,
        kind,
        winner,
        local_version,
        local_row,
        incoming_version,
        incoming_row,
    } = conflict;
    let [local_row, incoming_row] = [local_row, incoming_row].map(|row| row.as_deref().unwrap_or_default());
    [detected_at, table, key, kind, winner, local_version, local_row, incoming_version, incoming_row]
}

fn read_conflict(row: TextRow) -> Option<ConflictRecord> {
    let [detected_at, table, key, kind, winner, local_version, local_row, incoming_version, incoming_row] =
        <[Option<String>; 9]>::try_from(row).ok()?;
    Some(ConflictRecord {
        detected_at: detected_at?,
        table: table?,
        key: key?,
        kind: kind?,
        winner: winner?,
        local_version: local_version?,
        local_row,
        incoming_version: incoming_version?,
        incoming_row,
    })
}

impl<T: LedgerSql> ConflictLog for T {
    fn record_conflicts(&mut self, conflicts: &[ConflictRecord]) -> Result<(), Fault> {
        let ([cluster, flow], table, totals) =
            (group_of(self), self.own_table("conflicts"), self.own_table("conflict_totals"));
        let newest = self.select(&format!("SELECT max(id) FROM {table} WHERE {OF_GROUP}"), &[&cluster, &flow])?;
        let mut id: i64 = newest.iter().flatten().flatten().find_map(|id| id.parse().ok()).unwrap_or(0);
        let expired_before = (id - KEPT_CONFLICTS as i64).to_string();
        for some in conflicts.chunks(ROWS_PER_INSERT) {
            let ids: Vec<String> = (id + 1..).take(some.len()).map(|id| id.to_string()).collect();
            let rows = join(0..some.len(), ", ", |nth| {
                let first = 3 + 10 * nth;
                format!(
                    "($1, $2, ${first}, {})",
                    join(first + 1..first + 10, ", ", |number| format!("nullif(${number}, '')"))
                )
            });
            let each =
                some.iter().zip(&ids).flat_map(|(conflict, id)| [id.as_str()].into_iter().chain(values(conflict)));
            let parameters: Vec<&str> = [cluster.as_str(), &flow].into_iter().chain(each).collect();
            id += self
                .change(&format!("INSERT INTO {table} (cluster, flow, id, {COLUMNS}) VALUES {rows}"), &parameters)?
                as i64;
        }
        let expired = (id - KEPT_CONFLICTS as i64).to_string();
        // With no lower bound, each call would pass over all that earlier ones have deleted.
        let expire = format!("DELETE FROM {table} WHERE {OF_GROUP} AND id > $3 AND id <= $4");
        self.change(&expire, &[&cluster, &flow, &expired_before, &expired])?;

        let mut kinds: Vec<&str> = conflicts.iter().map(|conflict| conflict.kind.as_str()).collect();
        kinds.sort_unstable();
        for same in kinds.chunk_by(|a, b| a == b) {
            let (count, key) = (same.len(), [&cluster, &flow, same[0]]);
            if self
                .change(&format!("UPDATE {totals} SET total = total + {count} WHERE {OF_GROUP} AND kind = $3"), &key)?
                == 0
            {
                self.change(&format!("INSERT INTO {totals} VALUES ($1, $2, $3, {count})"), &key)?;
            }
        }
        Ok(())
    }

    fn conflicts(&mut self, limit: u32) -> Result<Conflicts, Fault> {
        if !self.has_own_table("conflict_totals")? {
            return Ok(Conflicts::default());
        }
        let ([cluster, flow], table, totals) =
            (group_of(self), self.own_table("conflicts"), self.own_table("conflict_totals"));
        let sql = format!("SELECT {COLUMNS} FROM {table} WHERE {OF_GROUP} ORDER BY id DESC LIMIT {limit}");
        let latest: Option<_> = self.select(&sql, &[&cluster, &flow])?.into_iter().map(read_conflict).collect();
        let sql = format!("SELECT kind, total FROM {totals} WHERE {OF_GROUP} ORDER BY kind");
        let total = |row: TextRow| Some((row.first()?.clone()?, row.get(1)?.as_ref()?.parse().ok()?));
        let totals: Option<_> = self.select(&sql, &[&cluster, &flow])?.into_iter().map(total).collect();
        totals.zip(latest).map(|(totals, latest)| Conflicts { totals, latest }).ok_or_else(unreadable_record)
    }
}
