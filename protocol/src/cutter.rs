//! Cuts a source's changes into batches, in bounded memory whatever the size of a transaction.

use crate::batch::{Batch, BatchId, Header};
use crate::encoding::{Compressor, FormatError, MAX_ROW_BYTES};
use crate::fault::Fault;
use crate::gate::Gate;
use crate::position::{Bookmark, Checkpoint, History, Position};
use crate::record::{Action, Path, Record, TableId};
use crate::schema::Table;

pub const FULL_BATCH_BYTES: usize = 512 << 10;

/// A stretch of records, and what its header must say.
#[derive(Default)]
struct Run {
    tables: Vec<TableId>,
    has_table: Vec<bool>,
    changes: u32,
}

impl Run {
    #[inline]
    fn uses(&mut self, table: TableId) {
        if let Some(unused @ false) = self.has_table.get_mut(table as usize) {
            *unused = true;
            self.tables.push(table);
        }
    }

    fn drain(&mut self) -> impl Iterator<Item = TableId> {
        self.changes = 0;
        self.tables.drain(..).inspect(|&table| self.has_table[table as usize] = false)
    }
}

pub struct Cutter {
    history: History,
    next: BatchId,
    full_bytes: usize,
    gate: Gate,
    tables: Vec<Table>,
    /// The boundary that the next batch follows.
    after: Bookmark,
    /// Whole transactions up to `whole_bytes`, and then the open one.
    records: Vec<u8>,
    whole_bytes: usize,
    whole: Run,
    open: Run,
    /// Parts of the open transaction that are already cut.
    parts: u32,
    /// The current `At` record, with which each part starts. Empty while changes are being dropped.
    at: Vec<u8>,
    compressor: Compressor,
    ready: Vec<Batch>,
}

impl Cutter {
    /// Continues a trail that has reached `head`.
    pub fn new(head: Checkpoint, first: BatchId, full_bytes: usize) -> Self {
        Self {
            history: head.history,
            next: first,
            full_bytes,
            gate: Gate::new(head.bookmark.clone()),
            tables: Vec::new(),
            after: head.bookmark,
            records: Vec::new(),
            whole_bytes: 0,
            whole: Run::default(),
            open: Run::default(),
            parts: 0,
            at: Vec::new(),
            compressor: Compressor::default(),
            ready: Vec::new(),
        }
    }

    /// The log is about to be read from just after `position`.
    pub fn start(&mut self, position: Position) -> Result<(), Fault> {
        Ok(self.gate.enter(&position.into())?)
    }

    /// The furthest boundary read, which may not be in a batch yet.
    pub fn reached(&self) -> &Bookmark {
        self.gate.passed()
    }

    /// Whether the log has yet to show that it continues from where the trail ends.
    pub fn is_replaying(&self) -> bool {
        self.gate.is_replaying()
    }

    pub fn describe(&mut self, table: Table) -> TableId {
        // Sources describe a table again whenever their caches are flushed, so repeats must not pile up.
        if let Some(known) = self.tables.iter().rposition(|known| *known == table) {
            return known as TableId;
        }
        self.tables.push(table);
        self.whole.has_table.push(false);
        self.open.has_table.push(false);
        (self.tables.len() - 1) as TableId
    }

    /// Says where the changes that follow lie. If the trail already has them, they are dropped.
    #[inline]
    pub fn at(&mut self, position: &str, unix_micros: i64, path: Path<'_>) -> Result<(), Fault> {
        self.at.clear();
        if self.gate.admit(position, unix_micros)? {
            Record::At { position, unix_micros, path }.put(&mut self.at);
            self.records.extend_from_slice(&self.at);
        }
        Ok(())
    }

    /// Adds a change. `fill` puts the rows that `action` calls for, each with [`crate::row::put_row`].
    #[inline]
    pub fn row(
        &mut self,
        table: TableId,
        action: Action,
        fill: impl FnOnce(&mut Vec<u8>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.prefixed_row(None, table, action, fill)
    }

    /// As [`Self::row`], with the versions that a peer gave the row, if any.
    #[inline]
    pub fn versioned_row(
        &mut self,
        versions: &str,
        table: TableId,
        action: Action,
        fill: impl FnOnce(&mut Vec<u8>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.prefixed_row((!versions.is_empty()).then_some(Record::Versions { text: versions }), table, action, fill)
    }

    /// As [`Self::row`], after a record that says more about the row. The two stay in one batch.
    #[inline]
    pub fn prefixed_row(
        &mut self,
        prefix: Option<Record<'_>>,
        table: TableId,
        action: Action,
        fill: impl FnOnce(&mut Vec<u8>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        if self.at.is_empty() {
            return Ok(());
        }
        prefix.iter().for_each(|prefix| prefix.put(&mut self.records));
        let start = self.records.len();
        action.put(table, &mut self.records);
        let filled = fill(&mut self.records)
            .and_then(|()| Ok(FormatError::check_size(self.records.len() - start, MAX_ROW_BYTES)?));
        match (filled, self.tables.get(table as usize)) {
            (Err(fault), Some(table)) => Err(fault.table(&table.name)),
            (filled, _) => filled.and_then(|()| self.added(&[table])),
        }
    }

    /// Adds a truncate or a notice about a table.
    pub fn event(&mut self, record: &Record<'_>) -> Result<(), Fault> {
        if self.at.is_empty() {
            return Ok(());
        }
        record.put(&mut self.records);
        self.added(record.tables())
    }

    #[inline]
    fn added(&mut self, tables: &[TableId]) -> Result<(), Fault> {
        tables.iter().for_each(|&table| self.open.uses(table));
        self.open.changes += 1;
        if self.records.len() >= self.full_bytes {
            self.cut_whole()?;
        }
        if self.records.len() >= self.full_bytes {
            self.cut_part(None)?;
            self.records.extend_from_slice(&self.at);
        }
        Ok(())
    }

    /// Reaches a boundary: the end of a transaction, or progress through a log with nothing for us in it.
    #[inline]
    pub fn commit(&mut self, position: &str) -> Result<(), Fault> {
        self.at.clear();
        self.gate.commit(position)?;
        if self.records.len() == self.whole_bytes {
            return Ok(());
        }
        Record::Commit { position }.put(&mut self.records);
        if self.parts > 0 {
            return self.cut_part(Some(self.gate.passed().clone()));
        }
        self.whole_bytes = self.records.len();
        self.whole.changes += self.open.changes;
        self.open.drain().for_each(|table| self.whole.uses(table));
        if self.whole_bytes >= self.full_bytes { self.cut_whole() } else { Ok(()) }
    }

    /// Cuts the whole transactions so far into a batch, if there are any.
    pub fn cut_whole(&mut self) -> Result<(), Fault> {
        if self.whole_bytes > 0 { self.cut_progress() } else { Ok(()) }
    }

    /// As [`Self::cut_whole`], but also cuts an empty batch to record that the log has moved on.
    pub fn cut_progress(&mut self) -> Result<(), Fault> {
        if self.parts > 0 || self.gate.passed().position == self.after.position {
            return Ok(());
        }
        let open = self.records.split_off(self.whole_bytes);
        let (changes, tables) = (self.whole.changes, self.whole.drain().collect());
        self.cut(changes, tables, Some(self.gate.passed().clone()))?;
        self.records.extend(open);
        Ok(())
    }

    fn cut_part(&mut self, end: Option<Bookmark>) -> Result<(), Fault> {
        let (changes, tables) = (self.open.changes, self.open.drain().collect());
        self.cut(changes, tables, end)
    }

    fn cut(&mut self, changes: u32, tables: Vec<TableId>, end: Option<Bookmark>) -> Result<(), Fault> {
        let header = Header {
            id: self.next,
            history: self.history.clone(),
            after: self.after.clone(),
            part: self.parts,
            end: end.clone(),
            tables: Vec::new(),
            changes,
            record_bytes: 0,
        };
        let tables = tables.into_iter().map(|id| (id, &self.tables[id as usize])).collect();
        self.ready.push(Batch::pack(header, &mut self.records, tables, &mut self.compressor)?);
        self.records.clear();
        self.records.shrink_to(2 * self.full_bytes);
        self.whole_bytes = 0;
        self.next.sequence += 1;
        match end {
            Some(end) => (self.after, self.parts) = (end, 0),
            None => self.parts += 1,
        }
        Ok(())
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The batches cut since the last call. One change cuts at most two.
    pub fn take_ready(&mut self) -> Vec<Batch> {
        std::mem::take(&mut self.ready)
    }
}
