//! Decodes `pgoutput` messages, version 1, into records.
//!
//! Rows are described by the relation message before them, never by today's catalogue. Partitions are
//! published one by one, so that truncating one is seen, and their rows go under the root's name.

use super::copy::put_value;
use super::error::{PgError, PgResult};
use super::pairing::Pairing;
use super::setup::{HAS_SHARED_TABLES, Setup};
use super::types::Types;
use super::{EMPTIED_MARK, ENGINE, Lsn, OWN_SCHEMA, PEER_MARK, table_name};
use crate::source::marked_path;
use foldhash::HashMap;
use serde::Deserialize;
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::record::{Action, Path, Record, TableId};
use trailgate_protocol::row::{Cell, put_row};
use trailgate_protocol::schema::{Kind, Table, TableName};

/// PostgreSQL counts from 2000.
const EPOCH_UNIX_MICROS: i64 = 946_684_800_000_000;

/// The unread rest of a message.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    fn bytes(&mut self, count: usize) -> PgResult<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(|| PgError::unexpected("a message that ends too early"))
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> PgResult<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.bytes(N)?);
        Ok(array)
    }

    #[inline]
    pub fn byte(&mut self) -> PgResult<u8> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    fn u32(&mut self) -> PgResult<u32> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> PgResult<u64> {
        self.array().map(u64::from_be_bytes)
    }

    fn name(&mut self) -> PgResult<String> {
        let name = self.bytes(memchr::memchr(0, self.0).unwrap_or(usize::MAX))?;
        self.byte().map(|_| String::from_utf8_lossy(name).into_owned())
    }

    /// A row, with each value still in the server's text form.
    #[inline]
    fn tuple(&mut self, cells: &mut Vec<Cell<'a>>) -> PgResult<()> {
        cells.clear();
        for _ in 0..u16::from_be_bytes(self.array()?) {
            cells.push(match self.byte()? {
                b'n' => Cell::Null,
                b'u' => Cell::Absent,
                b't' => Cell::Text(self.u32().and_then(|length| self.bytes(length as usize))?),
                _ => return Err(PgError::unexpected("a value that is not text")),
            });
        }
        Ok(())
    }
}

struct Captured {
    table: TableId,
    /// In the description's order.
    columns: Vec<Placed>,
    /// For a partition: its root, and how many partitions hold the root's rows.
    partition_of: Option<(u32, usize)>,
    /// For a table that is shared between peers: each change after this has a version.
    shared_since: Option<Lsn>,
}

/// Who wrote the changes that are being read, as the transaction's latest mark has it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Writer {
    /// The application, or a one-way route.
    Versioned,
    /// Another peer's applier, whose changes go on only to one-way targets.
    Peer,
    /// An applier whose changes go nowhere from here.
    Unwanted,
}

struct Placed {
    /// Where the message has it.
    at: usize,
    is_bytes: bool,
    is_identity: bool,
}

enum Relation {
    Captured(Captured),
    Notices,
    Versions,
    Unwanted,
}

#[derive(Deserialize)]
struct Root {
    oid: u32,
    schema: String,
    name: String,
    columns: Vec<String>,
    leaves: usize,
}

/// The table that `$1` was part of at the position `$3`, or else `$1` itself, as the catalogue has it today.
const ROOT: &str = "
SELECT r.oid::int8, nspname AS schema, r.relname AS name,
       ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = r.oid AND attnum > 0 ORDER BY attnum) AS columns,
       (WITH RECURSIVE tree (oid) AS (SELECT r.oid UNION ALL SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid)
        SELECT count(*) FROM tree JOIN pg_class USING (oid) WHERE relkind <> 'p') AS leaves
FROM pg_class r JOIN pg_namespace n ON n.oid = r.relnamespace
WHERE r.oid = coalesce((SELECT root FROM trailgate.partitions WHERE (leaf, capture) = ($1, $2) AND left_at >= $3 ORDER BY left_at LIMIT 1),
                       pg_partition_root($1::oid), $1::oid)";

pub(super) struct Decoder<'a> {
    pub setup: Setup<'a>,
    types: Types,
    relations: HashMap<u32, Relation>,
    pub in_transaction: bool,
    /// Where the latest transaction lies.
    at: Lsn,
    /// Of the latest transaction, on the server's own scale.
    pub commit_micros: i64,
    writer: Writer,
    pairing: Pairing,
    /// The shared tables and partitions whose next truncate finds them empty.
    emptied: Vec<u32>,
    /// Kept only for its allocation.
    spare_cells: Vec<Cell<'static>>,
}

/// Lets one allocation serve messages of different lifetimes.
fn recycle<'b>(mut cells: Vec<Cell<'_>>) -> Vec<Cell<'b>> {
    cells.clear();
    cells.into_iter().map(|_| Cell::Null).collect()
}

fn known(relations: &HashMap<u32, Relation>, oid: u32) -> PgResult<&Relation> {
    relations.get(&oid).ok_or_else(|| PgError::unexpected("a change to a table that it never described"))
}

impl<'a> Decoder<'a> {
    pub fn new(setup: Setup<'a>) -> Self {
        let (types, relations, at, pairing, emptied, spare_cells) = Default::default();
        let writer = Writer::Versioned;
        Self {
            setup,
            types,
            relations,
            in_transaction: false,
            at,
            commit_micros: 0,
            writer,
            pairing,
            emptied,
            spare_cells,
        }
    }

    /// The server has sent all that was committed before `lsn`.
    pub fn keepalive(&mut self, lsn: Lsn, cutter: &mut Cutter) -> PgResult<()> {
        if !self.in_transaction {
            lsn.with_text(|position| cutter.commit(position))?;
        }
        Ok(())
    }

    #[inline]
    pub fn decode(&mut self, mut fields: Fields<'_>, cutter: &mut Cutter) -> PgResult<()> {
        match fields.byte()? {
            b'B' => {
                // Just inside the commit record: after every earlier boundary, and before this one's.
                self.at = Lsn(fields.u64()?.saturating_add(1));
                (self.commit_micros, self.in_transaction) = (fields.u64()? as i64, true);
                (self.writer, self.pairing) = (Writer::Versioned, Pairing::default());
                self.stamp(Path::default(), cutter)
            }
            b'C' => {
                let (_flags, _start, end) = (fields.byte()?, fields.u64()?, Lsn(fields.u64()?));
                self.pairing.give_up(cutter)?;
                self.in_transaction = false;
                Ok(end.with_text(|position| cutter.commit(position))?)
            }
            tag @ (b'I' | b'U' | b'D') => self.change(tag, fields, cutter),
            b'R' => self.relation(fields, cutter),
            b'T' if self.writer == Writer::Unwanted => Ok(()),
            b'T' => self.pairing.give_up(cutter).and_then(|()| self.truncate(fields, cutter)),
            // Origins and type names say nothing that is needed, and old servers send stray stream aborts.
            b'O' | b'Y' | b'A' => Ok(()),
            _ => Err(PgError::unexpected("a kind of change that is not known")),
        }
    }

    #[inline]
    fn stamp(&self, path: Path<'_>, cutter: &mut Cutter) -> PgResult<()> {
        let unix_micros = self.commit_micros.saturating_add(EPOCH_UNIX_MICROS);
        Ok(self.at.with_text(|position| cutter.at(position, unix_micros, path))?)
    }

    #[inline]
    fn change(&mut self, tag: u8, mut fields: Fields<'_>, cutter: &mut Cutter) -> PgResult<()> {
        let mut cells = recycle(std::mem::take(&mut self.spare_cells));
        let captured = match known(&self.relations, fields.u32()?)? {
            Relation::Notices if tag == b'I' => return self.notice(fields, cutter),
            Relation::Captured(captured) if self.writer != Writer::Unwanted => captured,
            Relation::Versions if self.writer == Writer::Versioned && fields.0.first() == Some(&b'N') => {
                fields.byte().and_then(|_new| fields.tuple(&mut cells))?;
                self.pairing.version(&cells, cutter)?;
                self.spare_cells = recycle(cells);
                return Ok(());
            }
            _ => {
                self.spare_cells = recycle(cells);
                return Ok(());
            }
        };
        let (action, images) = match (tag, fields.0.first()) {
            (b'I', _) => (Action::Insert, 1),
            (b'U', Some(b'N')) => (Action::Update, 1),
            (b'U', _) => (Action::UpdateFrom, 2),
            _ => (Action::Delete, 1),
        };
        let size = fields.0.len();
        let mut put_image = |out: &mut Vec<u8>| -> PgResult<()> {
            // A key-only image shows the other columns as NULL, which they are not.
            let is_key_only = fields.byte()? == b'K';
            fields.tuple(&mut cells)?;
            if cells.len() != captured.columns.len() {
                return Err(PgError::unexpected("a row that does not match its table"));
            }
            for column in &captured.columns {
                match cells[column.at] {
                    _ if is_key_only && !column.is_identity => Cell::Absent.put(out),
                    Cell::Text(text) => put_value(text, column.is_bytes, out)?,
                    cell => cell.put(out),
                }
            }
            Ok(())
        };
        let mut put_images = |out: &mut Vec<u8>| (0..images).try_for_each(|_| put_row(out, &mut put_image));
        if self.writer == Writer::Versioned && captured.shared_since.is_some_and(|since| self.at > since) {
            let mut rows = Vec::with_capacity(size + 8);
            put_images(&mut rows)?;
            self.pairing.change(captured.table, action, rows, cutter)?;
        } else {
            self.pairing.give_up(cutter)?;
            cutter.row(captured.table, action, |out| Ok(put_images(out)?))?;
        }
        self.spare_cells = recycle(cells);
        Ok(())
    }

    fn notice(&mut self, mut fields: Fields<'_>, cutter: &mut Cutter) -> PgResult<()> {
        let mut cells = Vec::new();
        fields.byte().and_then(|_new| fields.tuple(&mut cells))?;
        let text =
            |at: usize| if let Some(Cell::Text(text)) = cells.get(at) { str::from_utf8(text).ok() } else { None };
        if text(0) != Some(self.setup.name) {
            return Ok(());
        }
        self.pairing.give_up(cutter)?;
        match (text(1), text(2), text(3)) {
            (Some(schema), Some(name), how) => {
                let table = cutter.describe(Table::named(table_name(schema, name)));
                Ok(cutter
                    .event(&how.map_or(Record::TableAdded { table }, |how| Record::TableChanged { table, how }))?)
            }
            (None, Some(EMPTIED_MARK), Some(oid)) => {
                self.emptied.extend(oid.parse::<u32>());
                Ok(())
            }
            (None, kind, Some(mark)) => {
                let mut buffer = Vec::new();
                let path = marked_path(mark, &mut buffer);
                self.writer = match (self.setup.scope.forwards)(path) {
                    false => Writer::Unwanted,
                    true if kind == Some(PEER_MARK) => Writer::Peer,
                    true => Writer::Versioned,
                };
                self.stamp(path, cutter)
            }
            _ => Ok(()),
        }
    }

    fn shared_since(&mut self, table: &TableName) -> PgResult<Option<Lsn>> {
        if !self.setup.connection.is_true(HAS_SHARED_TABLES, &[])? {
            return Ok(None);
        }
        let sql = "SELECT since FROM trailgate.shared_tables WHERE (cluster, schema_name, table_name) = ($1, $2, $3)";
        let since = self.setup.connection.value(sql, &[&self.setup.scope.cluster, &table.schema, &table.name])?;
        since.as_deref().map(Lsn::parse).transpose()
    }

    fn relation(&mut self, mut fields: Fields<'_>, cutter: &mut Cutter) -> PgResult<()> {
        let (oid, schema, name, identity) = (fields.u32()?, fields.name()?, fields.name()?, fields.byte()?);
        let mut root: Option<Root> =
            self.setup.connection.structs(ROOT, &[&oid.to_string(), self.setup.name, &self.at.to_string()])?.pop();
        if let Some(today) = root.take_if(|root| root.oid == oid).map(|own| table_name(&own.schema, &own.name))
            && today != table_name(&schema, &name)
        {
            // If the table had today's name before as well, no look at the catalogue would ever show this.
            let table = cutter.describe(Table::named(today));
            cutter.event(&Record::TableChanged { table, how: "it was written to under another name" })?;
        }
        let name =
            root.as_ref().map_or_else(|| table_name(&schema, &name), |root| table_name(&root.schema, &root.name));
        if name.schema == OWN_SCHEMA || !(self.setup.scope.wants)(&name) {
            let relation = match (name.schema.as_str(), name.name.as_str()) {
                (OWN_SCHEMA, "notices") => Relation::Notices,
                (OWN_SCHEMA, _) => Relation::Versions,
                _ => Relation::Unwanted,
            };
            self.relations.insert(oid, relation);
            return Ok(());
        }
        let mut columns = Vec::new();
        for at in 0..u16::from_be_bytes(fields.array()?).into() {
            let (flags, name, type_oid, modifier) =
                (fields.byte()?, fields.name()?, fields.u32()?, fields.u32()? as i32);
            let column = self.types.get(self.setup.connection, type_oid, modifier)?.column(&name);
            columns.push((Placed { at, is_bytes: column.kind == Kind::Bytes, is_identity: flags & 1 == 1 }, column));
        }
        if let Some(root) = &root {
            columns.sort_by_key(|(_, column)| root.columns.iter().position(|name| *name == column.name));
        }
        // The log names no key where it has whole rows, and a mapping needs one to say which row it has failed on.
        let asked = (identity == b'f' && (self.setup.scope.needs_old_rows)(&name))
            .then(|| root.as_ref().map_or(oid, |root| root.oid));
        let today = super::catalog::relations(self.setup.connection, asked)?.pop();
        let named = today.as_ref().map_or(&[][..], |relation| relation.key(self.setup.connection.version));
        let named =
            if named.iter().all(|name| columns.iter().any(|(_, column)| column.name == *name)) { named } else { &[] };
        let is_key = |(placed, column): &(Placed, trailgate_protocol::schema::Column)| {
            if identity == b'f' { named.contains(&column.name) } else { placed.is_identity }
        };
        let key = (0..columns.len()).filter(|&index| is_key(&columns[index])).collect();
        let (placed, columns) = columns.into_iter().unzip();
        let shared_since = self.shared_since(&name)?;
        let table =
            cutter.describe(Table { name, engine: ENGINE.into(), columns, key, cascades: Vec::new(), lineage: None });
        let partition_of = root.map(|root| (root.oid, root.leaves));
        self.relations.insert(oid, Relation::Captured(Captured { table, columns: placed, partition_of, shared_since }));
        Ok(())
    }

    fn truncate(&mut self, mut fields: Fields<'_>, cutter: &mut Cutter) -> PgResult<()> {
        let (count, _options) = (fields.u32()?, fields.byte()?);
        // For each table, how many of its partitions are not emptied.
        let (mut spared, emptied) = (std::collections::BTreeMap::new(), std::mem::take(&mut self.emptied));
        for _ in 0..count {
            let oid = fields.u32()?;
            if let Relation::Captured(captured) = known(&self.relations, oid)? {
                let (root, leaves) = captured.partition_of.unwrap_or((oid, 1));
                let is_shared = captured.shared_since.is_some_and(|since| self.at > since);
                if is_shared && self.writer == Writer::Versioned && !emptied.contains(&oid) {
                    let how = "it was truncated with its triggers off, or in a transaction that may not have seen all its rows";
                    cutter.event(&Record::TableChanged { table: captured.table, how })?;
                }
                let (_, left, _) = spared.entry(root).or_insert((captured.table, leaves, is_shared));
                *left = left.saturating_sub(1);
            }
        }
        let (whole, partly): (Vec<_>, Vec<_>) = spared.into_values().partition(|(_, left, _)| *left == 0);
        // A shared table's deletes have said all that there is to say.
        for (table, ..) in partly.into_iter().filter(|(.., is_shared)| !is_shared) {
            cutter.event(&Record::TableChanged { table, how: "some of its partitions were truncated" })?;
        }
        if !whole.is_empty() {
            cutter.event(&Record::Truncate { tables: whole.into_iter().map(|(table, ..)| table).collect() })?;
        }
        Ok(())
    }
}
