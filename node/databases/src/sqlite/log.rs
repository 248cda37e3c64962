//! Reads the change table.
//!
//! Triggers see no commits. What is known is that a read snapshot holds only whole transactions, so
//! all that one snapshot finds new becomes one transaction of the trail.

use super::connection::{SqliteError, SqliteResult};
use super::setup::{Setup, has_versions};
use super::types::cell;
use super::{change_id, position, with_position};
use crate::source::marked_path;
use crate::{Cancel, LogSink};
use foldhash::HashMap;
use rusqlite::Row;
use std::time::{Duration, Instant};
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::peers::UNVERSIONED;
use trailgate_protocol::record::{Action, Record, TableId};
use trailgate_protocol::row::{Cell, put_row};

const BUSY_POLL: Duration = Duration::from_millis(1);
const IDLE_POLL: Duration = Duration::from_millis(50);
/// A purge is a write that the application may have to wait for, so it is brief, and held back until the
/// file is quiet unless much has piled up.
const PURGE_ROWS: i64 = 20_000;
const QUIET: Duration = Duration::from_secs(1);

const ID: usize = 0;
const AT: usize = 1;
const TABLE_NUMBER: usize = 2;
const ACTION: usize = 3;
const PRECEDES: usize = 4;
/// Old and new values alternate from here.
const OLD: usize = 5;
const NEW: usize = 6;

struct Described {
    table: TableId,
    columns: usize,
    key: Vec<usize>,
    has_versions: bool,
    keeps_old: bool,
}

struct Log<'a> {
    setup: &'a Setup<'a>,
    tables: HashMap<i64, Described>,
    cutter: &'a mut Cutter,
    sink: &'a mut dyn LogSink,
    cancel: &'a Cancel,
    /// The latest mark, and whether any route takes the changes under it.
    mark: (String, bool),
}

pub(super) fn read(
    setup: &Setup<'_>,
    cancel: &Cancel,
    cutter: &mut Cutter,
    sink: &mut dyn LogSink,
) -> SqliteResult<()> {
    let mut read_to = change_id(&cutter.reached().position)?;
    let mut log = Log { setup, tables: HashMap::default(), cutter, sink, cancel, mark: (String::new(), true) };
    let (mut schema_version, mut data_version, mut active_at, mut purged_to) = (None, None, Instant::now(), 0);
    loop {
        setup.file.check_in_place()?;
        let version = Some(setup.file.value::<i64>("PRAGMA data_version", [])?);
        while version != data_version {
            // A notice of a schema change must be in the same transaction as any change that follows it.
            let reached =
                setup.file.within("BEGIN", || match Some(setup.file.schema_version()?) == schema_version {
                    true => log.read_after(read_to).map(Some),
                    false => Ok(None),
                })?;
            match reached {
                Some(reached) => (read_to, data_version, active_at) = (reached, version, Instant::now()),
                None => schema_version = Some(setup.refresh()?.1),
            }
        }
        log.sink.idle(log.cutter)?;
        let released = log.sink.released().as_ref().map_or(Ok(0), change_id)?;
        if released > purged_to && (active_at.elapsed() > QUIET || released - purged_to > PURGE_ROWS) {
            purged_to = log.purge(released)?;
        }
        if !cancel.pause((active_at.elapsed() / 8).clamp(BUSY_POLL, IDLE_POLL)) {
            return Ok(log.sink.settle(log.cutter)?);
        }
    }
}

fn unix_micros(julian_day: f64) -> i64 {
    (((julian_day - 2_440_587.5) * 86_400_000.0).round() as i64).saturating_mul(1000)
}

impl Log<'_> {
    /// Returns how far it purged.
    fn purge(&self, released: i64) -> SqliteResult<i64> {
        let (oldest, _) = self.setup.span()?;
        let up_to = released.min(oldest.saturating_add(PURGE_ROWS));
        if up_to <= oldest {
            return Ok(released);
        }
        match self.setup.file.run(&format!("DELETE FROM {}changes WHERE id < {up_to}", self.setup.prefix)) {
            Err(SqliteError(fault)) if fault.is_transient() => Ok(oldest),
            outcome => outcome.map(|()| up_to),
        }
    }

    fn stamp(&mut self, id: i64, julian_day: f64) -> Result<(), Fault> {
        let mut buffer = Vec::new();
        let path = marked_path(&self.mark.0, &mut buffer);
        with_position(id, |position| self.cutter.at(position, unix_micros(julian_day), path))
    }

    /// Ends a transaction at the change `id`, with that change's time as the proof of where it was.
    fn commit_at(&mut self, id: i64) -> SqliteResult<()> {
        let sql = format!("SELECT max(at) FROM {}changes WHERE id = ?1", self.setup.prefix);
        let gone = || Fault::broken_history(format!("the file's change table does not hold {}", position(id)));
        self.stamp(id, self.setup.file.value::<Option<f64>>(&sql, [id])?.ok_or_else(gone)?)?;
        Ok(with_position(id, |position| self.cutter.commit(position))?)
    }

    /// Reads all that follows the change `from`, and returns the id of the last.
    fn read_after(&mut self, from: i64) -> SqliteResult<i64> {
        // An older file may have been put back at any moment, so each read passes over the last change again.
        self.cutter.start(position(from - 1))?;
        self.commit_at(from)?;
        let (setup, (_, to)) = (self.setup, self.setup.span()?);
        if to == from {
            return Ok(to);
        }
        let next_overtaking = format!("SELECT min(precedes) FROM {}changes WHERE precedes > ?1", setup.prefix);
        let mut overtaking: Option<i64> = setup.file.value(&next_overtaking, [from])?;
        let mut changes = setup
            .file
            .sql
            .prepare_cached(&format!("SELECT * FROM {}changes WHERE id > ?1 ORDER BY id", setup.prefix))?;
        let mut rows = changes.query([from])?;
        while let Some(row) = rows.next()? {
            let id: i64 = row.get(ID)?;
            // Any change may have ended a transaction in an earlier reading, so each is stamped in its turn.
            self.stamp(id, row.get(AT)?)?;
            if cell(row.get_ref(ACTION)?) == Cell::Text(b"m") {
                let mark: String = row.get(NEW)?;
                self.mark.1 = (setup.scope.forwards)(marked_path(&mark, &mut Vec::new()));
                self.mark.0 = mark;
            } else if self.mark.1 && row.get::<_, Option<i64>>(PRECEDES)?.is_none_or(|precedes| precedes <= from) {
                if overtaking == Some(id) {
                    self.put_overtaken(id)?;
                }
                self.put(row)?;
            }
            if overtaking == Some(id) {
                overtaking = setup.file.value(&next_overtaking, [id])?;
            }
        }
        self.commit_at(to)?;
        Ok(to)
    }

    /// Puts the changes that happened before the change `id`, but were logged after it.
    fn put_overtaken(&mut self, id: i64) -> SqliteResult<()> {
        let setup = self.setup;
        let sql = format!("SELECT * FROM {}changes WHERE precedes = ?1 AND id > ?1 ORDER BY id", setup.prefix);
        let mut changes = setup.file.sql.prepare_cached(&sql)?;
        let mut rows = changes.query([id])?;
        while let Some(row) = rows.next()? {
            self.put_overtaken(row.get(ID)?)?;
            self.put(row)?;
        }
        Ok(())
    }

    fn put(&mut self, row: &Row<'_>) -> SqliteResult<()> {
        let number: i64 = row.get(TABLE_NUMBER)?;
        if !self.tables.contains_key(&number) {
            for (number, _, entry) in self.setup.recorded()? {
                let (columns, key) = (entry.table.columns.len(), entry.table.key.clone());
                self.tables.entry(number).or_insert_with(|| Described {
                    has_versions: has_versions(&entry),
                    keeps_old: has_versions(&entry) || (self.setup.scope.needs_old_rows)(&entry.table.name),
                    table: self.cutter.describe(entry.table),
                    columns,
                    key,
                });
            }
        }
        let unreadable = || Fault::broken_history("the file's change table holds a row that Trailgate did not write");
        let &Described { table, columns, ref key, has_versions, keeps_old } =
            self.tables.get(&number).ok_or_else(unreadable)?;
        let value = |image: usize, column: usize| row.get_ref(image + 2 * column).map(cell).map_err(|_| unreadable());
        let keeps_key = || {
            !key.is_empty()
                && key.iter().all(|&c| value(OLD, c).is_ok_and(|old| value(NEW, c).is_ok_and(|new| old.is(new))))
        };
        let (action, images): (Action, &[usize]) = match cell(row.get_ref(ACTION)?) {
            Cell::Text(b"i") => (Action::Insert, &[NEW]),
            Cell::Text(b"u") if !keeps_old && keeps_key() => (Action::Update, &[NEW]),
            Cell::Text(b"u") => (Action::UpdateFrom, &[OLD, NEW]),
            Cell::Text(b"d") => (Action::Delete, &[OLD]),
            _ => {
                let how: Option<String> = row.get(NEW)?;
                let notice =
                    how.as_deref().map_or(Record::TableAdded { table }, |how| Record::TableChanged { table, how });
                return Ok(self.cutter.event(&notice)?);
            }
        };
        let put_image = |image: usize, out: &mut Vec<u8>| {
            (0..columns).try_for_each(|column| {
                let is_needed = image == NEW || keeps_old || key.is_empty() || key.contains(&column);
                if is_needed { value(image, column) } else { Ok(Cell::Absent) }.map(|cell| cell.put(out))
            })
        };
        let versions = match has_versions.then(|| value(NEW, columns)).transpose()? {
            None => "",
            Some(Cell::Text(text)) => str::from_utf8(text).unwrap_or(UNVERSIONED),
            Some(_) => UNVERSIONED,
        };
        self.cutter.versioned_row(versions, table, action, |out| {
            images.iter().try_for_each(|&image| put_row(out, |out| put_image(image, out)))
        })?;
        if self.cutter.has_ready() {
            self.sink.store(self.cutter)?;
            self.cancel.check()?;
        }
        Ok(())
    }
}
