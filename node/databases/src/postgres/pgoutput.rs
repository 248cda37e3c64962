//! Decodes `pgoutput` messages, version 1, into records.
//!
//! Rows are described by the relation message before them, never by today's catalogue. Partitions are
//! published one by one, so that truncating one is seen, and their rows go under the root's name.

use super::copy::put_value;
use super::error::{PgError, PgResult};
use super::setup::Setup;
use super::types::Types;
use super::{ENGINE, Lsn, OWN_SCHEMA, table_name};
use foldhash::HashMap;
use serde::Deserialize;
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::record::{Action, Path, Record, TableId};
use trailgate_protocol::row::{Cell, put_row};
use trailgate_protocol::schema::{Kind, Table};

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
    /// Kept only for its allocation.
    spare_cells: Vec<Cell<'static>>,
}

/// Lets one allocation serve messages of different lifetimes.
fn recycle<'b>(mut cells: Vec<Cell<'_>>) -> Vec<Cell<'b>> {
    cells.clear();
    cells.into_iter().map(|_| Cell::Null).collect()
}

impl<'a> Decoder<'a> {
    pub fn new(setup: Setup<'a>) -> Self {
        let (types, relations, spare_cells) = Default::default();
        Self { setup, types, relations, in_transaction: false, at: Lsn::default(), commit_micros: 0, spare_cells }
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
                let unix_micros = self.commit_micros.saturating_add(EPOCH_UNIX_MICROS);
                Ok(self.at.with_text(|position| cutter.at(position, unix_micros, Path::default()))?)
            }
            b'C' => {
                let (_flags, _start, end) = (fields.byte()?, fields.u64()?, Lsn(fields.u64()?));
                self.in_transaction = false;
                Ok(end.with_text(|position| cutter.commit(position))?)
            }
            tag @ (b'I' | b'U' | b'D') => self.change(tag, fields, cutter),
            b'R' => self.relation(fields, cutter),
            b'T' => self.truncate(fields, cutter),
            // Origins and type names say nothing that is needed, and old servers send stray stream aborts.
            b'O' | b'Y' | b'A' => Ok(()),
            _ => Err(PgError::unexpected("a kind of change that is not known")),
        }
    }

    fn known(&self, oid: u32) -> PgResult<&Relation> {
        self.relations.get(&oid).ok_or_else(|| PgError::unexpected("a change to a table that it never described"))
    }

    #[inline]
    fn change(&mut self, tag: u8, mut fields: Fields<'_>, cutter: &mut Cutter) -> PgResult<()> {
        let mut cells = recycle(std::mem::take(&mut self.spare_cells));
        let captured = match self.known(fields.u32()?)? {
            Relation::Captured(captured) => captured,
            Relation::Notices if tag == b'I' => return self.notice(fields, cutter),
            Relation::Notices | Relation::Unwanted => return Ok(()),
        };
        let (action, images) = match (tag, fields.0.first()) {
            (b'I', _) => (Action::Insert, 1),
            (b'U', Some(b'N')) => (Action::Update, 1),
            (b'U', _) => (Action::UpdateFrom, 2),
            _ => (Action::Delete, 1),
        };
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
        cutter.row(captured.table, action, |out| Ok((0..images).try_for_each(|_| put_row(out, &mut put_image))?))?;
        self.spare_cells = recycle(cells);
        Ok(())
    }

    fn notice(&self, mut fields: Fields<'_>, cutter: &mut Cutter) -> PgResult<()> {
        let mut cells = Vec::new();
        fields.byte().and_then(|_new| fields.tuple(&mut cells))?;
        let text =
            |at: usize| if let Some(Cell::Text(text)) = cells.get(at) { str::from_utf8(text).ok() } else { None };
        if let (true, Some(schema), Some(name)) = (text(0) == Some(self.setup.name), text(1), text(2)) {
            let table = cutter.describe(Table::named(table_name(schema, name)));
            cutter.event(&text(3).map_or(Record::TableAdded { table }, |how| Record::TableChanged { table, how }))?;
        }
        Ok(())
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
            let is_notices = name.schema == OWN_SCHEMA && name.name == "notices";
            self.relations.insert(oid, if is_notices { Relation::Notices } else { Relation::Unwanted });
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
        let key = (0..columns.len()).filter(|&index| identity != b'f' && columns[index].0.is_identity).collect();
        let (placed, columns) = columns.into_iter().unzip();
        let table = cutter.describe(Table { name, engine: ENGINE.into(), columns, key });
        let partition_of = root.map(|root| (root.oid, root.leaves));
        self.relations.insert(oid, Relation::Captured(Captured { table, columns: placed, partition_of }));
        Ok(())
    }

    fn truncate(&self, mut fields: Fields<'_>, cutter: &mut Cutter) -> PgResult<()> {
        let (count, _options) = (fields.u32()?, fields.byte()?);
        // For each table, how many of its partitions are not emptied.
        let mut spared = std::collections::BTreeMap::new();
        for _ in 0..count {
            let oid = fields.u32()?;
            if let Relation::Captured(captured) = self.known(oid)? {
                let (root, leaves) = captured.partition_of.unwrap_or((oid, 1));
                let (_, left) = spared.entry(root).or_insert((captured.table, leaves));
                *left = left.saturating_sub(1);
            }
        }
        let (whole, partly): (Vec<_>, Vec<_>) = spared.into_values().partition(|(_, left)| *left == 0);
        for (table, _) in partly {
            cutter.event(&Record::TableChanged { table, how: "some of its partitions were truncated" })?;
        }
        if !whole.is_empty() {
            cutter.event(&Record::Truncate { tables: whole.into_iter().map(|(table, _)| table).collect() })?;
        }
        Ok(())
    }
}
