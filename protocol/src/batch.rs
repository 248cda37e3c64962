//! The unit of the trail and of the link: a bincode header and a zstd payload, sealed with a checksum.
//!
//! A batch holds either whole transactions or one part of a large one, never both. So a reader that
//! must give up an unfinished transaction loses nothing else with it. Each batch describes its own
//! tables and so can be read alone.

use crate::encoding::{self, Compressor, Decompressor, FormatError};
use crate::position::{Bookmark, History, Position, Stamp};
use crate::record::{Path, Record, TableId};
use crate::schema::{Table, TableName};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

pub const FORMAT_VERSION: u16 = 1;

/// A batch's place in its source's trail.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchId {
    /// New whenever capture starts, because it may then cut the same changes differently.
    pub epoch: u64,
    pub sequence: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub id: BatchId,
    pub history: History,
    /// The boundary that this batch, or the transaction that it is part of, follows.
    pub after: Bookmark,
    /// Counts the parts of a large transaction. Part 0 voids any transaction left unfinished.
    pub part: u32,
    /// The boundary that this batch reaches, unless its transaction goes on.
    pub end: Option<Bookmark>,
    /// Lets a pump see whether it has anything to leave out, without unpacking.
    pub tables: Vec<TableName>,
    pub changes: u32,
    /// The unpacked payload is this many bytes of records, and then the table descriptions.
    pub record_bytes: u32,
}

/// Cheap to clone.
#[derive(Debug, Clone)]
pub struct Batch {
    header: Arc<Header>,
    sealed: Bytes,
    payload: Bytes,
}

impl Batch {
    /// `records` is used as scratch space, and left as it was.
    pub(crate) fn pack(
        mut header: Header,
        records: &mut Vec<u8>,
        mut tables: Vec<(TableId, &Table)>,
        compressor: &mut Compressor,
    ) -> Result<Self, FormatError> {
        tables.sort_unstable_by_key(|(id, _)| *id);
        let record_bytes = records.len();
        header.tables = tables.iter().map(|(_, table)| table.name.clone()).collect();
        header.record_bytes = u32::try_from(record_bytes).unwrap_or(u32::MAX);
        let described: Vec<_> =
            tables.iter().map(|(id, table)| (id, &table.name, &table.engine, &table.columns, &table.key)).collect();
        records.extend(encoding::encode(&described)?);
        let payload = compressor.compress(records);
        records.truncate(record_bytes);
        let (head, payload) = (encoding::encode(&header)?, payload?);
        let sealed = Bytes::from(encoding::seal(FORMAT_VERSION, &[&head, &payload]));
        let payload = sealed.slice(2 + head.len()..sealed.len() - 4);
        Ok(Self { header: Arc::new(header), sealed, payload })
    }

    pub fn decode(sealed: Bytes) -> Result<Self, FormatError> {
        let (header, payload) = encoding::decode_prefix(encoding::unseal(FORMAT_VERSION, &sealed)?)?;
        Ok(Self { header: Arc::new(header), payload: sealed.slice_ref(payload), sealed })
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The stored and sent form.
    pub fn bytes(&self) -> &Bytes {
        &self.sealed
    }

    pub fn unpack(&self, decompressor: &mut Decompressor) -> Result<Contents, FormatError> {
        let mut records = decompressor.decompress(&self.payload)?;
        let record_bytes = self.header.record_bytes as usize;
        let described: Vec<(TableId, _, _, _, _)> =
            encoding::decode(records.get(record_bytes..).ok_or(FormatError::Truncated)?)?;
        records.truncate(record_bytes);
        let table = |(id, name, engine, columns, key)| {
            (id, Table { name, engine, columns, key, cascades: Vec::new(), lineage: None })
        };
        let (stored_ids, tables): (Vec<_>, Vec<Table>) = described.into_iter().map(table).unzip();
        if tables.iter().any(|table| table.key.iter().any(|&column| column >= table.columns.len())) {
            return Err(FormatError::malformed("a key names a column that its table lacks"));
        }
        Ok(Contents { header: self.header.clone(), stored_ids, tables, records })
    }

    /// This batch with nothing of the tables that `keep` rejects, not even their names, and none of the
    /// changes that came by a path that `may_pass` rejects.
    pub fn retain(
        &self,
        keep: impl Fn(&TableName) -> bool,
        may_pass: impl Fn(Path<'_>) -> bool,
    ) -> Result<Self, FormatError> {
        let contents = self.unpack(&mut Decompressor::default())?;
        let kept: Vec<bool> = contents.tables.iter().map(|table| keep(&table.name)).collect();
        let (mut records, mut changes, mut is_barred, mut prefix) = (Vec::new(), 0, false, None);
        for record in contents.records() {
            let mut record = record?;
            match &mut record {
                Record::At { path, .. } => is_barred = !may_pass(*path),
                Record::Truncate { tables } => tables.retain(|&table| kept[table as usize]),
                _ => {}
            }
            match record {
                // Stamps stay, even with nothing under them: they are the proof that history continues.
                Record::At { .. } | Record::Commit { .. } => record.put(&mut records),
                Record::Versions { .. } | Record::Unchecked => prefix = Some(record),
                _ if !is_barred && record.tables().iter().any(|&table| kept[table as usize]) => {
                    changes += 1;
                    prefix.take().into_iter().chain([record]).for_each(|record| record.put(&mut records));
                }
                _ => prefix = None,
            }
        }
        if changes == self.header.changes && !kept.contains(&false) {
            return Ok(self.clone());
        }
        let tables = (0..).zip(&contents.tables).filter(|(id, _)| kept[*id as usize]).collect();
        self.refill(&mut records, tables, changes, &mut Compressor::default())
    }

    /// A batch in this one's place, with other records.
    pub fn refill(
        &self,
        records: &mut Vec<u8>,
        tables: Vec<(TableId, &Table)>,
        changes: u32,
        compressor: &mut Compressor,
    ) -> Result<Self, FormatError> {
        Self::pack(Header { changes, ..self.header().clone() }, records, tables, compressor)
    }
}

/// An unpacked batch.
pub struct Contents {
    pub header: Arc<Header>,
    /// The ids in [`Self::records`] index this.
    pub tables: Vec<Table>,
    pub(crate) stored_ids: Vec<TableId>,
    pub(crate) records: Vec<u8>,
}

impl Contents {
    /// Ends after the first error.
    #[inline]
    pub fn records(&self) -> impl Iterator<Item = Result<Record<'_>, FormatError>> {
        let mut rest = self.records.as_slice();
        std::iter::from_fn(move || (!rest.is_empty()).then(|| self.take(&mut rest).inspect_err(|_| rest = &[])))
    }

    #[inline]
    fn take<'a>(&self, rest: &mut &'a [u8]) -> Result<Record<'a>, FormatError> {
        Record::take(rest, |stored: u64| {
            let index = self.stored_ids.binary_search(&TableId::try_from(stored).ok()?).ok()?;
            Some((index as TableId, self.tables[index].columns.len()))
        })
    }

    /// Returns where the first change lies that `is_held`, if any does, and keeps only the whole transactions before it.
    pub fn cut_before(&mut self, is_held: impl Fn(&str, i64) -> bool) -> Result<Option<Stamp>, FormatError> {
        let (mut rest, mut at, mut whole) = (self.records.as_slice(), None, None);
        while !rest.is_empty() {
            match (self.take(&mut rest)?, at) {
                (Record::At { position, unix_micros, .. }, _) => at = Some((position, unix_micros)),
                (Record::Commit { position }, _) => whole = Some((position, self.records.len() - rest.len())),
                (_, Some((position, unix_micros))) if is_held(position, unix_micros) => {
                    let (held, length) =
                        (Stamp { at: Position::new(position), unix_micros }, whole.map_or(0, |(_, length)| length));
                    Arc::make_mut(&mut self.header).end = whole.map(|(end, _)| Position::new(end).into());
                    self.records.truncate(length);
                    return Ok(Some(held));
                }
                _ => {}
            }
        }
        Ok(None)
    }
}
