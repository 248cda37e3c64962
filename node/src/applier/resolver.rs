//! A peer's changes: each is weighed against the version that the target holds, and only then folded.
//!
//! The target's rows are looked at once for a whole group, and without locks. That is safe because the
//! versions are written last, each only if its count of local writes has not moved. When one has, the
//! group is tried again with its keys locked.

use super::conflicts::{self, Met};
use super::group::{Added, Changes, Hand};
use super::peer_tables::{Bound, PeerTables, changed};
use foldhash::HashMap;
use trailgate_config::{LoadMode, Route};
use trailgate_databases::{Found, Target, WriteFault, version_row};
use trailgate_protocol::batch::Contents;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::fold::{Fold, Folding, SetAction, Step};
use trailgate_protocol::peers::{Effect, Held, Versioned, Write};
use trailgate_protocol::record::{Record, name_row};
use trailgate_protocol::row::{Row, RowBuf};

pub(super) struct Resolver<'a, 's> {
    route: &'s Route,
    tables: &'s mut PeerTables,
    is_ordered: bool,
    locks: bool,
    batch: Option<&'a Contents>,
    /// For each of the batch's tables: which shared one it is, and whether that is bound for it.
    mentions: Vec<(Option<usize>, bool)>,
    /// Of the row that comes next.
    versions: &'a str,
    /// For each shared table, its writes, each with the number of the change that it came from.
    writes: Vec<Vec<(usize, Write<'a>)>>,
    changes: usize,
}

/// One key of one table, however it is spelt.
struct Key<'w> {
    held: Held<'w>,
    row: Row<'w>,
    /// The version table's count of local writes, if it has the key.
    writes: Option<i64>,
    /// Which of the looked-up spellings the stored row has.
    spelling: Option<usize>,
}

/// The keys that a table's writes touch.
#[derive(Default)]
struct Asked<'w> {
    /// A row for each spelling, in key order.
    rows: Vec<Row<'w>>,
    /// For each write, an index into `rows`.
    spellings: Vec<usize>,
}

impl<'w> Asked<'w> {
    fn new(writes: &'w [(usize, Write<'_>)], bound: &Bound) -> Result<Self, Fault> {
        let key =
            |(nth, (_, write)): (usize, &'w (usize, Write<'_>))| Some((write.row.row().key(&bound.table.key)?, nth));
        let keys: Option<Vec<_>> = writes.iter().enumerate().map(key).collect();
        let mut keys = keys.ok_or_else(|| changed(&bound.table.name, "the log no longer holds its key"))?;
        // Key order walks the indexes from end to end, and takes locks in one order.
        keys.sort_unstable();
        let mut asked = Self { rows: Vec::new(), spellings: vec![0; writes.len()] };
        for same in keys.chunk_by(|a, b| a.0 == b.0) {
            same.iter().for_each(|(_, nth)| asked.spellings[*nth] = asked.rows.len());
            asked.rows.push(writes[same[0].1].1.row.row());
        }
        Ok(asked)
    }

    /// The keys, and for each spelling which of them it is.
    fn keys(&self, found: &'w [Found]) -> (Vec<Key<'w>>, Vec<usize>) {
        let (mut keys, mut by_entry, mut places) =
            (Vec::<Key<'w>>::new(), HashMap::<&str, usize>::default(), Vec::new());
        for (spelling, (found, &row)) in found.iter().zip(&self.rows).enumerate() {
            let place =
                found.entry.as_ref().map_or(keys.len(), |(_, entry)| *by_entry.entry(entry).or_insert(keys.len()));
            if place == keys.len() {
                let (versioned, totals) = (Versioned::parse(&found.versioned), found.totals.clone());
                let held = Held { versioned, exists: found.exists, totals, is_dirty: false };
                keys.push(Key { held, row, writes: found.entry.as_ref().map(|(writes, _)| *writes), spelling: None });
            }
            keys[place].spelling = keys[place].spelling.or(found.is_spelt_alike.then_some(spelling));
            places.push(place);
        }
        (keys, places)
    }
}

/// What is to be written to one table.
#[derive(Default)]
struct Settled<'w> {
    rows: Vec<(usize, SetAction, RowBuf<'w>)>,
    versions: Vec<Step<'static>>,
    conflicts: Vec<Met<'w>>,
}

fn settle<'w>(
    bound: &Bound,
    writes: &'w [(usize, Write<'w>)],
    asked: &Asked<'w>,
    found: &'w [Found],
) -> Result<Settled<'w>, WriteFault> {
    let ((mut keys, places), mut settled) = (asked.keys(found), Settled::default());
    for ((change, write), &spelling) in writes.iter().zip(&asked.spellings) {
        let key = &mut keys[places[spelling]];
        let resolution = key.held.receive(write, &bound.table.key, &bound.delta).map_err(|fault| WriteFault {
            step: *change,
            fault: fault.table(&bound.table.name).key(name_row(&bound.table, write.row.row())),
        })?;
        settled.conflicts.extend(resolution.conflict.map(|conflict| Met { conflict, write }));
        let Effect::Write(mut action, row) = resolution.effect else { continue };
        if row.row().is_complete() && key.spelling.replace(spelling) != Some(spelling) && action == SetAction::Update {
            // An update leaves the key alone, and the winner's spelling of it must stand too.
            settled.rows.push((*change, SetAction::Delete, row.clone()));
            action = SetAction::Insert;
        }
        settled.rows.push((*change, action, row));
    }
    let (mut updates, mut inserts) = (Vec::new(), Vec::new());
    for Key { held, row, writes, .. } in keys.iter().filter(|key| key.held.is_dirty) {
        let (totals, set) = (
            (!held.exists).then_some(held.totals.as_str()),
            if writes.is_some() { &mut updates } else { &mut inserts },
        );
        set.extend(
            held.versioned
                .iter()
                .map(|versioned| version_row(versioned, totals, writes.unwrap_or(0), *row, &bound.version_key)),
        );
    }
    let sets =
        [(SetAction::Update, updates), (SetAction::Insert, inserts)].into_iter().filter(|(_, rows)| !rows.is_empty());
    settled.versions = sets.map(|(action, rows)| Step::Set { table: bound.versions, action, rows }).collect();
    Ok(settled)
}

impl<'s> Resolver<'_, 's> {
    pub fn new(route: &'s Route, tables: &'s mut PeerTables, is_ordered: bool, locks: bool) -> Self {
        let (batch, mentions, versions, changes) = Default::default();
        let writes = tables.tables.iter().map(|_| Vec::new()).collect();
        Self { route, tables, is_ordered, locks: locks || is_ordered, batch, mentions, versions, writes, changes }
    }
}

impl<'a> Changes<'a> for Resolver<'a, '_> {
    fn enter(&mut self, batch: &'a Contents) {
        self.mentions = batch.tables.iter().map(|table| (self.tables.find(&table.name), false)).collect();
        self.batch = Some(batch);
    }

    #[inline]
    fn add(&mut self, record: Record<'a>, at: &'a str, target: &mut Hand<'_>) -> Result<Added, Fault> {
        let versions = std::mem::take(&mut self.versions);
        let (Some(&id), Some(batch)) = (record.tables().first(), self.batch) else {
            self.versions = if let Record::Versions { text } = record { text } else { "" };
            return Ok(Added::Nothing);
        };
        let (described, (index, is_bound)) = (&batch.tables[id as usize], &mut self.mentions[id as usize]);
        let Some(index) = *index else {
            let is_news = matches!(record, Record::TableAdded { .. }) || !versions.is_empty();
            return Ok(if is_news && self.route.selection.includes(&described.name) {
                Added::NewTable
            } else {
                Added::Nothing
            });
        };
        let table = &mut self.tables.tables[index];
        match record {
            _ if at <= table.loaded_at.as_str() => Ok(Added::Nothing),
            Record::Row { change, .. } if !versions.is_empty() => {
                if !std::mem::replace(is_bound, true) {
                    table.bind(described, target.get()?)?;
                }
                let named = |fault: Fault| fault.table(&described.name).key(name_row(described, change.subject()));
                let (gone, write) = Write::split(change, versions).map_err(named)?;
                table.bound().map_or(Ok(()), |bound| bound.spellings.check(&bound.table, write.row.row()))?;
                self.writes[index].extend(gone.into_iter().chain([write]).map(|write| (self.changes, write)));
                self.changes += 1;
                Ok(Added::Change)
            }
            Record::Row { .. } if self.route.load == LoadMode::None && table.loaded_at.as_str().is_empty() => {
                Err(Fault::new(Recovery::Resync, "a table was written to before the peers had begun to share it")
                    .table(&described.name)
                    .cause("with load = \"none\", no copy makes up for that"))
            }
            Record::TableChanged { how, .. } => Err(changed(&described.name, how)),
            // Any other row with no version was written before a load, which has undone it or brought it.
            // A truncate comes after the deletes that it was turned into.
            _ => Ok(Added::Nothing),
        }
    }

    fn write(&mut self, target: &mut dyn Target) -> Result<(), WriteFault> {
        let (anywhere, mut touched) = (|fault: Fault| WriteFault { step: usize::MAX, fault }, Vec::new());
        self.changes = 0;
        let all: Vec<_> = self.writes.iter_mut().map(std::mem::take).collect();
        for (table, writes) in self.tables.tables.iter().zip(&all).filter(|(_, writes)| !writes.is_empty()) {
            let Some(bound) = table.bound() else { continue };
            let asked = Asked::new(writes, bound).map_err(anywhere)?;
            let found = target
                .look_up(bound.slot, &table.shared, &asked.rows, self.locks)
                .map_err(|fault| anywhere(fault.table(&bound.table.name)))?;
            touched.push((bound, writes, asked, found));
        }
        let (mut rows, mut versions) = (Vec::new(), Vec::new());
        for (bound, writes, asked, found) in &touched {
            let settled = settle(bound, writes, asked, found)?;
            conflicts::record(bound, &settled.conflicts, target).map_err(anywhere)?;
            rows.extend(settled.rows.into_iter().map(|(change, action, row)| (change, *bound, action, row)));
            versions.extend(settled.versions);
        }
        if self.is_ordered {
            rows.sort_by_key(|(change, ..)| *change);
        }
        let mut fold = Fold::default();
        for (_, bound, action, row) in &rows {
            fold.push(bound.slot, if self.is_ordered { &Folding::Never } else { &bound.folding }, action.on(row.row()));
        }
        // Rows before versions, which is the order in which the application's writes lock them.
        let steps: Vec<Step<'_>> = fold.finish().into_iter().chain(versions).collect();
        target
            .write(&steps)
            .map_err(|failure| WriteFault { step: rows.get(failure.step).map_or(usize::MAX, |row| row.0), ..failure })
    }
}
