//! What a peer keeps about its part in a group: its own row, its shared tables and their tombstones.

use crate::ledger::{LedgerSql, TextRow, unreadable_record};
use crate::versions::{SharedTable, key_columns};
use trailgate_protocol::fault::Fault;

const FORMAT_VERSION: &str = "1";
/// The application may have to wait for a step of a purge, so each is brief.
const PURGE_STEP_ROWS: u32 = 5000;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Member {
    pub peer: String,
    /// Its residue class of generated ids.
    pub number: u8,
    /// The peer that it is waiting to be loaded from.
    pub loading_from: Option<String>,
    /// The peers that the group began with, if this one began it.
    pub founders: Vec<String>,
    pub retired: Vec<String>,
    /// A write to a key with no version goes above this time. No purged tombstone is above it.
    pub floor: i64,
    /// Moves with every change to this row or to the shared tables.
    pub generation: i64,
}

/// Writes belong to the caller's transaction.
pub trait Roster {
    /// Changes nothing, and is `None` where nothing has been set up.
    fn member(&mut self) -> Result<Option<Member>, Fault>;
    fn save_member(&mut self, member: &Member) -> Result<(), Fault>;
    /// Makes this a transaction of the group's, which excludes every other and gives no versions to its
    /// writes. Returns the member's generation.
    fn enter_group(&mut self) -> Result<Option<i64>, Fault>;
    fn shared_tables(&mut self) -> Result<Vec<SharedTable>, Fault>;
    fn save_shared(&mut self, shared: &SharedTable) -> Result<(), Fault>;
    fn forget_shared(&mut self, shared: &SharedTable) -> Result<(), Fault>;
    /// Differs after any write that this peer's application commits to the table.
    fn own_writes(&mut self, shared: &SharedTable) -> Result<TextRow, Fault>;
    fn has_tombstones(&mut self, shared: &SharedTable) -> Result<bool, Fault>;
    /// Chooses some more tombstones for a purge, and raises the floor to them. Returns whether there may be more.
    fn choose_tombstones(&mut self, shared: &SharedTable) -> Result<bool, Fault>;
    /// Drops some of those that were chosen and have not been written since. Returns whether there may be more.
    fn drop_tombstones(&mut self, shared: &SharedTable) -> Result<bool, Fault>;
}

pub(crate) fn create_statements(target: &impl LedgerSql) -> [String; 2] {
    let [name, text] = target.text_types();
    [
        format!(
            "CREATE TABLE IF NOT EXISTS {} (cluster {name} NOT NULL, flow {name} NOT NULL, format {name} NOT NULL, \
             peer {name} NOT NULL, number integer NOT NULL, loading_from {name} NOT NULL, founders {text} NOT NULL, \
             retired {text} NOT NULL, floor bigint NOT NULL, generation bigint NOT NULL, \
             applying integer NOT NULL DEFAULT 0, PRIMARY KEY (cluster, flow))",
            target.own_table("peers")
        ),
        format!(
            "CREATE TABLE IF NOT EXISTS {} (id {name} PRIMARY KEY, cluster {name} NOT NULL, entry {text} NOT NULL, \
             schema_name {name} NOT NULL, table_name {name} NOT NULL, since {text})",
            target.own_table("shared_tables")
        ),
    ]
}

/// The cluster and the flow, which are the first two parameters of most statements.
pub(crate) fn group_of(target: &impl LedgerSql) -> [String; 2] {
    [target.scope().cluster.clone(), target.scope().group.clone().unwrap_or_default()]
}

pub(crate) const OF_GROUP: &str = "cluster = $1 AND flow = $2";

pub(crate) fn version_table(target: &impl LedgerSql, shared: &SharedTable) -> String {
    target.own_table(&format!("versions_{}", shared.id))
}

fn read_member(row: TextRow) -> Option<Member> {
    let row: Vec<String> = row.into_iter().collect::<Option<_>>()?;
    let [format, peer, number, loading_from, founders, retired, floor, generation] = &row[..] else { return None };
    let names = |list: &str| list.split_whitespace().map(String::from).collect::<Vec<_>>();
    let member = Member {
        peer: peer.clone(),
        number: number.parse().ok()?,
        loading_from: names(loading_from).pop(),
        founders: names(founders),
        retired: names(retired),
        floor: floor.parse().ok()?,
        generation: generation.parse().ok()?,
    };
    (format == FORMAT_VERSION).then_some(member)
}

/// Those of every flow of the cluster.
fn all_shared(target: &mut impl LedgerSql) -> Result<Vec<SharedTable>, Fault> {
    if !target.has_own_table("shared_tables")? {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT entry FROM {} WHERE cluster = $1 ORDER BY schema_name, table_name",
        target.own_table("shared_tables")
    );
    let rows = target.select(&sql, &[&target.scope().cluster.clone()])?;
    rows.iter().flatten().flatten().map(|json| SharedTable::from_json(json)).collect()
}

fn next_generation(target: &mut impl LedgerSql) -> Result<(), Fault> {
    let ([cluster, flow], peers) = (group_of(target), target.own_table("peers"));
    target
        .change(&format!("UPDATE {peers} SET generation = generation + 1 WHERE {OF_GROUP}"), &[&cluster, &flow])
        .map(drop)
}

/// Ends a statement about one step's worth of the rows that meet `condition`.
fn some_of(target: &impl LedgerSql, shared: &SharedTable, condition: &str) -> String {
    target.some_of(&version_table(target, shared), &key_columns(shared.key.len()), condition, PURGE_STEP_ROWS)
}

fn numbers(rows: Vec<TextRow>) -> impl Iterator<Item = i64> {
    rows.into_iter().flatten().flatten().filter_map(|text| text.parse().ok())
}

fn raise_floor(target: &mut impl LedgerSql, floor: i64) -> Result<(), Fault> {
    let ([cluster, flow], peers) = (group_of(target), target.own_table("peers"));
    let sql = format!("UPDATE {peers} SET floor = {floor} WHERE {OF_GROUP} AND floor < {floor}");
    if target.change(&sql, &[&cluster, &flow])? > 0 { target.floor_raised() } else { Ok(()) }
}

const UNCHOSEN: &str = "deleted > 0 AND deleted = 1 AND \"rank\" IS NULL";
const CHOSEN: &str = "deleted > 0 AND deleted = 2";

impl<T: LedgerSql> Roster for T {
    fn member(&mut self) -> Result<Option<Member>, Fault> {
        if !self.has_own_table("peers")? {
            return Ok(None);
        }
        let ([cluster, flow], peers) = (group_of(self), self.own_table("peers"));
        let sql = format!(
            "SELECT format, peer, number, loading_from, founders, retired, floor, \
             generation FROM {peers} WHERE {OF_GROUP}"
        );
        self.select(&sql, &[&cluster, &flow])?
            .pop()
            .map(|row| read_member(row).ok_or_else(unreadable_record))
            .transpose()
    }

    fn save_member(&mut self, member: &Member) -> Result<(), Fault> {
        let ([cluster, flow], peers) = (group_of(self), self.own_table("peers"));
        let sql = format!(
            "INSERT INTO {peers} (cluster, flow, format, peer, number, loading_from, founders, retired, floor, generation) \
             VALUES ($1, $2, $3, $4, $5, '', '', '', 0, -1)"
        );
        self.insert_new(&sql, &[&cluster, &flow, FORMAT_VERSION, &member.peer, &member.number.to_string()])?;
        let sql = format!(
            "UPDATE {peers} SET loading_from = $1, founders = $2, retired = $3, generation = generation + 1 \
             WHERE cluster = $4 AND flow = $5"
        );
        let (founders, retired) = (member.founders.join(" "), member.retired.join(" "));
        self.change(&sql, &[member.loading_from.as_deref().unwrap_or_default(), &founders, &retired, &cluster, &flow])?;
        raise_floor(self, member.floor)
    }

    fn enter_group(&mut self) -> Result<Option<i64>, Fault> {
        let ([cluster, flow], peers) = (group_of(self), self.own_table("peers"));
        self.change(&format!("UPDATE {peers} SET applying = 1 WHERE {OF_GROUP}"), &[&cluster, &flow])?;
        Ok(numbers(self.select(&format!("SELECT generation FROM {peers} WHERE {OF_GROUP}"), &[&cluster, &flow])?)
            .next())
    }

    fn shared_tables(&mut self) -> Result<Vec<SharedTable>, Fault> {
        let [_, flow] = group_of(self);
        Ok(all_shared(self)?.into_iter().filter(|shared| shared.flow == flow).collect())
    }

    fn save_shared(&mut self, shared: &SharedTable) -> Result<(), Fault> {
        let (table, entry) = (self.own_table("shared_tables"), serde_json::to_string(&shared).unwrap_or_default());
        if self.change(&format!("UPDATE {table} SET entry = $1 WHERE id = $2"), &[&entry, &shared.id])? == 0 {
            let sql = format!(
                "INSERT INTO {table} (id, cluster, entry, schema_name, table_name) VALUES ($1, $2, $3, $4, $5)"
            );
            let [cluster, _] = group_of(self);
            self.change(&sql, &[&shared.id, &cluster, &entry, &shared.name.schema, &shared.name.name])?;
        }
        next_generation(self)
    }

    fn forget_shared(&mut self, shared: &SharedTable) -> Result<(), Fault> {
        self.change(&format!("DELETE FROM {} WHERE id = $1", self.own_table("shared_tables")), &[&shared.id])?;
        next_generation(self)
    }

    fn own_writes(&mut self, shared: &SharedTable) -> Result<TextRow, Fault> {
        let sql = format!("SELECT sum(writes) FROM {}", version_table(self, shared));
        Ok(self.select(&sql, &[])?.pop().unwrap_or_default())
    }

    fn has_tombstones(&mut self, shared: &SharedTable) -> Result<bool, Fault> {
        let sql = format!(
            "SELECT origin FROM {} WHERE deleted > 0 AND \"rank\" IS NULL LIMIT 1",
            version_table(self, shared)
        );
        Ok(!self.select(&sql, &[])?.is_empty())
    }

    fn choose_tombstones(&mut self, shared: &SharedTable) -> Result<bool, Fault> {
        let table = version_table(self, shared);
        let times =
            self.select(&format!("SELECT micros FROM {table} WHERE {UNCHOSEN} LIMIT {PURGE_STEP_ROWS}"), &[])?;
        let times: Vec<i64> = numbers(times).collect();
        let highest = times.iter().max().copied().unwrap_or(0);
        raise_floor(self, highest)?;
        let chosen = some_of(self, shared, &format!("{UNCHOSEN} AND micros <= {highest}"));
        self.change(&format!("UPDATE {table} SET deleted = 2 WHERE {chosen}"), &[])?;
        Ok(times.len() >= PURGE_STEP_ROWS as usize)
    }

    fn drop_tombstones(&mut self, shared: &SharedTable) -> Result<bool, Fault> {
        let table = version_table(self, shared);
        let dropped = self.change(&format!("DELETE FROM {table} WHERE {}", some_of(self, shared, CHOSEN)), &[])?;
        Ok(dropped >= PURGE_STEP_ROWS.into())
    }
}
