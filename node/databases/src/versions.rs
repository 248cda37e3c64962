//! What an engine provides in order to be a peer.
//!
//! A shared table has a version table beside it, with a row for each key that has been written. Triggers
//! keep that in the writer's own transaction, and capture sends each version along with its change.

use crate::binding::find_name;
use crate::ledger::TextRow;
use serde::{Deserialize, Serialize};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::Slot;
use trailgate_protocol::peers::{Policy, Rule, Versioned};
use trailgate_protocol::row::{Cell, Row, RowBuf};
use trailgate_protocol::schema::{Column, Definition, Kind, Table, TableName};

const FORMAT_VERSION: u16 = 1;

/// A version table's first columns. The key's follow, as `k0`, `k1` and so on.
///
/// `deleted` is 0, 1 for a tombstone, or 2 for one that a purge has chosen. `writes` counts local writes,
/// which lets an applier notice one that came between its look and its write.
const COLUMNS: [&str; 7] = ["rank", "micros", "origin", "seen", "totals", "deleted", "writes"];
const WRITES: usize = 6;

/// A table that this peer gives versions to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedTable {
    format: u16,
    /// Part of the names of its version table and triggers.
    pub(crate) id: String,
    pub(crate) flow: String,
    /// The origin of its versions.
    pub(crate) peer: String,
    /// This peer's residue class of generated ids.
    pub number: u8,
    /// It was loaded from a peer that shared it already.
    pub is_copy: bool,
    /// This database's name for it.
    pub name: TableName,
    /// Lower case, and sorted.
    pub key: Vec<String>,
    pub policy: Policy,
}

/// What a peer has under one key.
#[derive(Debug, Clone, Default)]
pub struct Found {
    pub exists: bool,
    /// The row's key is not only equal to the one asked for, but written alike.
    pub is_spelt_alike: bool,
    /// In the form of [`Versioned::parse`], or empty.
    pub versioned: String,
    pub totals: String,
    /// If the key has a row in the version table: its count of writes, and what tells it from other rows.
    pub entry: Option<(i64, String)>,
}

pub trait Versions {
    /// As its tables' descriptions name it.
    fn engine(&self) -> &'static str;
    /// The table here that `table` would land in. Changes nothing.
    fn describe(&mut self, table: &TableName) -> Result<Option<Definition>, Fault>;
    /// Refuses a table that cannot be shared from here, and returns warnings. Changes nothing.
    /// `number` is this peer's residue class of generated ids.
    fn check_sharing(&mut self, definition: &Definition, policy: &Policy, number: u8) -> Result<Vec<String>, Fault>;
    fn version_table(&self, shared: &SharedTable) -> TableName;
    /// Whether every write to the table gets a version.
    fn is_versioned(&mut self, shared: &SharedTable) -> Result<bool, Fault>;
    /// Comes before a transaction touches a table that it will share, for an engine whose triggers cannot
    /// be made within one. No write gets a version yet.
    fn prepare_versions(&mut self, _: &SharedTable) -> Result<(), Fault> {
        Ok(())
    }
    /// Versions and captures the table from this transaction's commit on. The roster must have it already.
    /// The log announces it as new or, with `change`, as changed in that way.
    fn start_versions(&mut self, shared: &SharedTable, keeps_versions: bool, change: Option<&str>)
    -> Result<(), Fault>;
    /// The roster must have forgotten it already.
    fn stop_versions(&mut self, shared: &SharedTable) -> Result<(), Fault>;
    /// Keeps other writers out until the transaction ends.
    fn lock_table(&mut self, table: Slot) -> Result<(), Fault>;
    /// One answer for each of `rows`, whose keys differ. With `locks`, nobody else can write to those
    /// keys until the transaction ends, and each has an entry.
    fn look_up(
        &mut self,
        table: Slot,
        shared: &SharedTable,
        rows: &[Row<'_>],
        locks: bool,
    ) -> Result<Vec<Found>, Fault>;
    /// For each of `rows`, the row that has its key here, and whether the two are equal but for `ignored`.
    fn local_rows(
        &mut self,
        table: Slot,
        rows: &[Row<'_>],
        ignored: &[usize],
    ) -> Result<Vec<Option<(TextRow, bool)>>, Fault>;
}

/// Peers may order their columns differently, but all sort the key's names alike.
pub(crate) fn key_order(table: &Table) -> Vec<usize> {
    let mut key = table.key.clone();
    key.sort_by_key(|&column| table.columns[column].name.to_lowercase());
    key
}

pub(crate) fn key_columns(count: usize) -> String {
    crate::sql::join(0..count, ", ", |nth| format!("k{nth}"))
}

pub(crate) fn place(table: &Table, column: &str) -> Result<usize, Fault> {
    find_name(table.columns.iter().map(|column| column.name.as_str()), column).ok_or_else(|| {
        Fault::definite("a table lacks a column that its key or its conflict rule names")
            .table(&table.name)
            .column(column)
            .remedy("correct `conflict` or `delta`, or give this table a rule of its own under [flows.FLOW.table.NAME]")
    })
}

pub(crate) fn shared_id(cluster: &str, table: &TableName) -> String {
    let name = format!("{cluster}\0{}\0{}", table.schema, table.name);
    hex::encode(&ring::digest::digest(&ring::digest::SHA256, name.as_bytes()).as_ref()[..8])
}

impl SharedTable {
    pub fn new([cluster, flow, peer]: [&str; 3], number: u8, table: &Table, policy: &Policy) -> Self {
        Self {
            format: FORMAT_VERSION,
            id: shared_id(cluster, &table.name),
            flow: flow.into(),
            peer: peer.into(),
            number,
            is_copy: false,
            name: table.name.clone(),
            key: Self::key_of(table),
            policy: policy.clone(),
        }
    }

    pub fn key_of(table: &Table) -> Vec<String> {
        key_order(table).into_iter().map(|column| table.columns[column].name.to_lowercase()).collect()
    }

    pub(crate) fn from_json(json: &str) -> Result<Self, Fault> {
        let shared = serde_json::from_str::<Self>(json).ok().filter(|shared| shared.format == FORMAT_VERSION);
        shared.ok_or_else(crate::ledger::unreadable_record)
    }

    /// Where `table`, which is any peer's description of this one, has the key's columns.
    pub fn key_in(&self, table: &Table) -> Result<Vec<usize>, Fault> {
        self.key.iter().map(|column| place(table, column)).collect()
    }

    pub fn delta_in(&self, table: &Table) -> Result<Vec<usize>, Fault> {
        self.policy.delta.iter().map(|column| place(table, column)).collect()
    }

    /// Describes the rows that [`version_row`] makes from rows of `table`. An update finds its row only
    /// if no local write has come in between.
    pub fn version_rows(&self, name: TableName, table: &Table) -> Result<Table, Fault> {
        let own = COLUMNS.map(|name| Column { name: name.into(), kind: Kind::Any, native_type: "any value".into() });
        let key = self.key_in(table)?.into_iter().enumerate();
        let key = key.map(|(nth, column)| Column { name: format!("k{nth}"), ..table.columns[column].clone() });
        let columns: Vec<Column> = own.into_iter().chain(key).collect();
        Ok(Table {
            name,
            engine: table.engine.clone(),
            key: (WRITES..columns.len()).collect(),
            columns,
            cascades: Vec::new(),
            lineage: None,
        })
    }
}

/// `key` is as [`SharedTable::key_in`] gives it, and `totals` is `None` for a row that exists.
pub fn version_row(
    versioned: &Versioned<'_>,
    totals: Option<&str>,
    writes: i64,
    row: Row<'_>,
    key: &[usize],
) -> RowBuf<'static> {
    use trailgate_protocol::peers::Rank;
    let (version, seen) = (versioned.version, versioned.lineage());
    let own = [
        match version.rank {
            Rank::Lowest => Cell::Null,
            Rank::Integer(rank) => Cell::Integer(rank),
            Rank::Real(rank) => Cell::Real(rank),
        },
        Cell::Integer(version.unix_micros),
        Cell::Text(version.origin.as_bytes()),
        Cell::Text(seen.as_bytes()),
        Cell::Text(totals.unwrap_or_default().as_bytes()),
        Cell::Integer(totals.is_some().into()),
        Cell::Integer(writes),
    ];
    own.into_iter().chain(key.iter().map(|&column| row.cells().nth(column).unwrap_or(Cell::Absent))).collect()
}

pub(crate) fn cannot_share(table: &TableName, cause: impl ToString, remedy: &str) -> Fault {
    Fault::definite("a table cannot be shared between peers")
        .table(table)
        .cause(cause)
        .remedy(format!("{remedy}, or leave the table out with `except`"))
}

/// What an engine's triggers can compute with, beyond integers, dates and timestamps.
pub(crate) struct Arithmetic {
    pub adds_decimals: bool,
    pub ranks_text: bool,
}

/// The checks that every engine makes.
pub(crate) fn check_policy(
    definition: &Definition,
    policy: &Policy,
    engine: &str,
    can: Arithmetic,
) -> Result<(), Fault> {
    let table = &definition.table;
    let refuse = |cause: &str, remedy: &str| cannot_share(&table.name, cause, remedy);
    if table.key.is_empty() {
        return Err(refuse(
            "it has no key, so peers cannot tell which rows are the same",
            "give it a primary key on NOT NULL columns",
        ));
    }
    if let Some(cascade) = table.cascades.first() {
        let cause = format!("a cascade from {} changes its rows without firing triggers", cascade.parent);
        return Err(refuse(&cause, "make that foreign key RESTRICT"));
    }
    if table.engine != engine && !table.name.in_default_schema {
        return Err(refuse("peers of different engines share only their default schemas", "move it there"));
    }
    if let Rule::Max(name) | Rule::Min(name) = &policy.rule {
        match table.columns[place(table, name)?].kind {
            Kind::Integer { .. } | Kind::Decimal { .. } | Kind::Float { .. } => {}
            Kind::Date | Kind::Timestamp { .. } | Kind::Instant { .. } => {}
            Kind::Text { .. } | Kind::Any if can.ranks_text => {}
            _ => {
                return Err(refuse("`max` and `min` need a number, a date or a timestamp", "choose another column")
                    .column(name));
            }
        }
    }
    for name in &policy.delta {
        let at = place(table, name)?;
        let (cause, remedy) = match table.columns[at].kind {
            _ if table.key.contains(&at) => ("a delta column cannot be part of the key", "take it out of `delta`"),
            _ if !definition.not_null.contains(&at) => ("a delta column must be NOT NULL", "declare it so"),
            Kind::Integer { .. } => continue,
            Kind::Decimal { .. } if can.adds_decimals => continue,
            _ => {
                ("a delta column must be a number that every peer adds exactly", "keep it as an integer, such as cents")
            }
        };
        return Err(refuse(cause, remedy).column(name));
    }
    Ok(())
}

/// A clash on such an index cannot be settled by a rule about keys.
pub(crate) fn second_unique_warning(table: &TableName, index: &str) -> String {
    format!(
        "{table}: should two peers give different rows values that clash in the index {index}, their routes will stop"
    )
}
