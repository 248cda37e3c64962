//! The records inside a batch: a tag byte and then packed fields.
//!
//! A transaction is one or more [`Record::At`], each followed by the changes that lie there, and then
//! a [`Record::Commit`]. A change is addressed by its `At` and its ordinal after it.

use crate::encoding::{FormatError, put_str, put_varint, take, take_array, take_str, take_varint};
use crate::fault::Fault;
use crate::row::{Cell, Row};
use crate::schema::{Column, Kind, Table};

const AT: u8 = 1;
const COMMIT: u8 = 2;
const TRUNCATE: u8 = 3;
const TABLE_ADDED: u8 = 4;
const TABLE_CHANGED: u8 = 5;
const VERSIONS: u8 = 6;
const UNCHECKED: u8 = 7;
const UNMAPPED: u8 = 8;

/// Names a table description within one batch.
pub type TableId = u32;

/// Which rows follow a row record's table. The values are the stored tags.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// The new row.
    Insert = 16,
    /// The new row, whose key did not change.
    Update = 17,
    /// The old row or its key, and then the new row.
    UpdateFrom = 18,
    /// The old row or its key.
    Delete = 19,
}

impl Action {
    #[inline]
    pub fn put(self, table: TableId, out: &mut Vec<u8>) {
        out.push(self as u8);
        put_varint(out, table.into());
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change<'a> {
    Insert { new: Row<'a> },
    Update { old: Option<Row<'a>>, new: Row<'a> },
    Delete { old: Row<'a> },
}

impl<'a> Change<'a> {
    /// The image that says which row is meant.
    #[inline]
    pub fn subject(self) -> Row<'a> {
        match self {
            Change::Insert { new } | Change::Update { old: None, new } => new,
            Change::Update { old: Some(old), .. } | Change::Delete { old } => old,
        }
    }
}

/// The databases that a transaction has passed through before this source, oldest first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Path<'a>(&'a [u8]);

impl<'a> Path<'a> {
    pub fn pack<'n>(databases: impl IntoIterator<Item = &'n str>, buffer: &'a mut Vec<u8>) -> Self {
        buffer.clear();
        databases.into_iter().for_each(|name| put_str(buffer, name));
        Self(buffer)
    }

    pub fn databases(self) -> impl Iterator<Item = &'a str> + Clone {
        let mut rest = self.0;
        std::iter::from_fn(move || take_str(&mut rest).ok())
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Record<'a> {
    /// The changes that follow lie after every boundary below `position` and before every other.
    At {
        position: &'a str,
        unix_micros: i64,
        path: Path<'a>,
    },
    Row {
        table: TableId,
        change: Change<'a>,
    },
    /// Goes with the row that comes next, in the form that [`crate::peers::Write::split`] reads.
    Versions {
        text: &'a str,
    },
    /// The row that comes next was written with foreign keys off, so it set off no cascade.
    Unchecked,
    /// A mapping could not make the row that comes next, which lacks some of its cells.
    Unmapped {
        why: &'a str,
    },
    /// These tables were emptied together.
    Truncate {
        tables: Vec<TableId>,
    },
    /// The source has a table that it did not have before.
    TableAdded {
        table: TableId,
    },
    /// A table's schema changed, in the way that `how` tells a person.
    TableChanged {
        table: TableId,
        how: &'a str,
    },
    /// The transaction ends, and `position` is the boundary after it.
    Commit {
        position: &'a str,
    },
}

impl<'a> Record<'a> {
    pub fn put(&self, out: &mut Vec<u8>) {
        match self {
            Record::At { position, unix_micros, path } => {
                out.push(AT);
                put_str(out, position);
                out.extend(unix_micros.to_be_bytes());
                put_varint(out, path.0.len() as u64);
                out.extend_from_slice(path.0);
            }
            Record::Row { table, change } => {
                let (action, old, new) = match *change {
                    Change::Insert { new } => (Action::Insert, None, Some(new)),
                    Change::Update { old: None, new } => (Action::Update, None, Some(new)),
                    Change::Update { old, new } => (Action::UpdateFrom, old, Some(new)),
                    Change::Delete { old } => (Action::Delete, Some(old), None),
                };
                action.put(*table, out);
                old.into_iter().chain(new).for_each(|row| row.put(out));
            }
            Record::Versions { text } => {
                out.push(VERSIONS);
                put_str(out, text);
            }
            Record::Unchecked => out.push(UNCHECKED),
            Record::Unmapped { why } => {
                out.push(UNMAPPED);
                put_str(out, why);
            }
            Record::Truncate { tables } => {
                out.push(TRUNCATE);
                put_varint(out, tables.len() as u64);
                tables.iter().for_each(|&table| put_varint(out, table.into()));
            }
            Record::TableAdded { table } => {
                out.push(TABLE_ADDED);
                put_varint(out, (*table).into());
            }
            Record::TableChanged { table, how } => {
                out.push(TABLE_CHANGED);
                put_varint(out, (*table).into());
                put_str(out, how);
            }
            Record::Commit { position } => {
                out.push(COMMIT);
                put_str(out, position);
            }
        }
    }

    /// Takes one record. `describe` maps a stored id to the id to hand out and the table's width.
    #[inline]
    pub fn take(input: &mut &'a [u8], describe: impl Fn(u64) -> Option<(TableId, usize)>) -> Result<Self, FormatError> {
        let table = |input: &mut &[u8]| {
            describe(take_varint(input)?).ok_or_else(|| FormatError::malformed("a table has no description"))
        };
        let [tag] = take_array(input)?;
        Ok(match tag {
            AT => {
                let (position, unix_micros) = (take_str(input)?, i64::from_be_bytes(take_array(input)?));
                let path_bytes = take_varint(input)?;
                Record::At { position, unix_micros, path: Path(take(input, path_bytes)?) }
            }
            COMMIT => Record::Commit { position: take_str(input)? },
            VERSIONS => Record::Versions { text: take_str(input)? },
            UNCHECKED => Record::Unchecked,
            UNMAPPED => Record::Unmapped { why: take_str(input)? },
            TRUNCATE => {
                let tables = (0..take_varint(input)?).map(|_| table(input).map(|(id, _)| id));
                Record::Truncate { tables: tables.collect::<Result<_, _>>()? }
            }
            TABLE_ADDED => Record::TableAdded { table: table(input)?.0 },
            TABLE_CHANGED => Record::TableChanged { table: table(input)?.0, how: take_str(input)? },
            _ => {
                let (table, columns) = table(input)?;
                let mut row = || Row::take(input, columns);
                let change = match tag {
                    _ if tag == Action::Insert as u8 => Change::Insert { new: row()? },
                    _ if tag == Action::Update as u8 => Change::Update { old: None, new: row()? },
                    _ if tag == Action::UpdateFrom as u8 => Change::Update { old: Some(row()?), new: row()? },
                    _ if tag == Action::Delete as u8 => Change::Delete { old: row()? },
                    _ => return Err(FormatError::malformed("unknown kind of record")),
                };
                Record::Row { table, change }
            }
        })
    }

    pub fn tables(&self) -> &[TableId] {
        match self {
            Record::At { .. }
            | Record::Commit { .. }
            | Record::Versions { .. }
            | Record::Unchecked
            | Record::Unmapped { .. } => &[],
            Record::Truncate { tables } => tables,
            Record::Row { table, .. } | Record::TableAdded { table } | Record::TableChanged { table, .. } => {
                std::slice::from_ref(table)
            }
        }
    }
}

/// Names a row in a message, as `id = '8812'`. A row with no key is named by its first columns.
pub fn name_row(table: &Table, row: Row<'_>) -> String {
    const KEYLESS_COLUMNS: usize = 6;
    let wanted = |index: usize| if table.key.is_empty() { index < KEYLESS_COLUMNS } else { table.key.contains(&index) };
    let show = |column: &Column, cell: Cell<'_>| match (column.kind, cell) {
        (Kind::Integer { .. }, Cell::Text(digits)) if digits.iter().all(u8::is_ascii_digit) => {
            format!("{} = {}", column.name, digits.escape_ascii())
        }
        _ => format!("{} = {cell}", column.name),
    };
    let pairs = table
        .columns
        .iter()
        .zip(row.cells())
        .enumerate()
        .filter(|(index, (_, cell))| wanted(*index) && !cell.is_absent());
    pairs.map(|(_, (column, cell))| show(column, cell)).collect::<Vec<_>>().join(", ")
}

/// A JSON object, with the columns in the table's order. Values longer than `most_bytes` are cut.
pub fn show_row(table: &Table, values: impl Iterator<Item = Option<String>>, most_bytes: usize) -> String {
    let pairs = table.columns.iter().zip(values).map(|(column, mut value)| {
        if let Some(long) = value.as_mut().filter(|text| text.len() > most_bytes) {
            long.replace_range(long.floor_char_boundary(most_bytes).., "...");
        }
        format!("{}: {}", serde_json::json!(column.name), serde_json::json!(value))
    });
    format!("{{{}}}", pairs.collect::<Vec<_>>().join(", "))
}

/// What [`Record::Unmapped`] stands for.
pub fn unmapped(why: &str) -> Fault {
    Fault::definite("an expression has no value for a row").cause(why).remedy(
        "pass over the transaction with `trailgate skip`, or correct the row or the expression and `resync --table`",
    )
}
