//! A one-way route's changes: folded, and written as they are.

use super::cascade::{Cascader, Origin, STRIDE};
use super::group::{Added, Changes, Hand};
use super::lot::Note;
use super::sieve::Sieve;
use super::tables::{Mention, Tables};
use foldhash::HashSet;
use std::borrow::Cow;
use trailgate_config::{Route, TruncatePolicy};
use trailgate_databases::{Target, WriteFault};
use trailgate_protocol::batch::Contents;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::fold::{Fold, Folding, Slot, Step};
use trailgate_protocol::record::{Change, Record, TableId, name_row, unmapped};

pub(super) struct Mirror<'a, 's> {
    route: &'s Route,
    tables: &'s mut Tables,
    is_ordered: bool,
    mentions: Vec<Mention<'a>>,
    /// Changes that cascade, each with the steps that come before it. Then comes `fold`.
    cascades: Vec<(Vec<Step<'a>>, Origin<'a>)>,
    fold: Fold<'a>,
    /// These come last.
    put_off: Option<PutOff<'a>>,
    /// Of the row that comes next.
    is_unchecked: bool,
    unmapped: Option<&'a str>,
    unix_micros: i64,
    /// In order only, for a route that may go on after a change fails. There is a note for each change.
    sieve: Option<(&'s mut Sieve, Vec<Note<'a>>)>,
}

/// Deletes that cascade. They wait for more, since looking for children takes round trips.
struct PutOff<'a> {
    origin: Origin<'a>,
    /// Of the deleted rows, if other changes may overtake them.
    keys: Option<HashSet<Cow<'a, [u8]>>>,
}

impl<'a, 's> Mirror<'a, 's> {
    pub fn new(route: &'s Route, tables: &'s mut Tables, is_ordered: bool) -> Self {
        Self {
            route,
            tables,
            is_ordered,
            mentions: Vec::new(),
            cascades: Vec::new(),
            fold: Fold::default(),
            put_off: None,
            is_unchecked: false,
            unmapped: None,
            unix_micros: 0,
            sieve: None,
        }
    }

    pub fn sifting(route: &'s Route, tables: &'s mut Tables, sieve: &'s mut Sieve) -> Self {
        Self { sieve: Some((sieve, Vec::new())), ..Self::new(route, tables, true) }
    }

    fn noted(&mut self, position: &'a str, unmapped: Option<&'a str>) -> Added {
        if let Some((_, notes)) = &mut self.sieve {
            notes.push(Note { position, unix_micros: self.unix_micros, unmapped, id: None });
        }
        Added::Change
    }

    /// A row that its mapping could not make can only be parked.
    fn check_parkable(&self, known: usize, change: Change<'_>, why: &str) -> Result<(), Fault> {
        let known = &self.tables.known[known];
        if self.sieve.as_ref().is_some_and(|(sieve, _)| sieve.may_park(known)) {
            return Ok(());
        }
        let key = Some(name_row(&known.table, change.subject())).filter(|key| !key.is_empty());
        Err(key.into_iter().fold(unmapped(why).table(&known.table.name), Fault::key))
    }

    /// `done` counts the changes before these steps.
    fn put(&mut self, steps: &[Step<'a>], done: usize, target: &mut dyn Target) -> Result<(), WriteFault> {
        match &mut self.sieve {
            _ if steps.is_empty() => Ok(()),
            Some((sieve, notes)) => sieve.write(self.tables, steps, &notes[done..], target),
            None => target.write(steps),
        }
        .map_err(|failure| WriteFault { step: done.saturating_add(failure.step), ..failure })
    }

    /// `None` if more than steps is waiting.
    pub fn into_steps(self) -> Option<Vec<Step<'a>>> {
        (self.cascades.is_empty() && self.put_off.is_none()).then(|| self.fold.finish())
    }

    /// Deletes cascade together, if the same children lack them all.
    fn cascade(&mut self, table: usize, slot: Slot, at: &'a str, change: Change<'a>) {
        let is_put_off = matches!(change, Change::Delete { .. }) && !self.is_ordered;
        let may_join = |PutOff { origin, .. }: &PutOff<'_>| {
            origin.table == table
                && origin.changes.len() < STRIDE
                && (origin.at == at || origin.at > self.tables.last_load.as_str())
        };
        if !is_put_off || !self.put_off.as_ref().is_some_and(may_join) {
            self.settle();
        }
        let put_off = self.put_off.get_or_insert_with(|| PutOff {
            origin: Origin { table, slot, at, changes: Vec::new() },
            keys: self.tables.cascades_by_key(table).then(HashSet::default),
        });
        put_off.origin.changes.push(change);
        put_off.keys.iter_mut().for_each(|keys| keys.extend(change.subject().key(&self.tables.known[table].table.key)));
        if !is_put_off {
            self.settle();
        }
    }

    /// Gives the deletes that were put off their place, after all that has been folded.
    fn settle(&mut self) {
        if let Some(PutOff { origin, .. }) = self.put_off.take() {
            self.cascades.push((std::mem::take(&mut self.fold).finish(), origin));
        }
    }

    /// Whether `change` may be written ahead of the deletes that were put off. It can meet their rows only
    /// by taking a key again. For a parent that is seen here. For a child the target refuses it, and then
    /// the group is replayed in order.
    fn may_overtake(&self, table: Option<usize>, change: Change<'_>) -> bool {
        let Some(PutOff { origin, keys: Some(keys) }) = &self.put_off else { return false };
        let (Change::Insert { new } | Change::Update { new, .. }) = change else { return true };
        let key = &self.tables.known[origin.table].table.key;
        table != Some(origin.table) || new.key(key).is_some_and(|key| !keys.contains(&key))
    }

    fn truncated(&mut self, tables: &[TableId], at: &str, target: &mut Hand<'_>) -> Result<Vec<Slot>, Fault> {
        let mut slots = Vec::new();
        for &table in tables {
            let mention = &mut self.mentions[table as usize];
            let Some(&(slot, _)) = self.tables.destination(mention, at, target)? else { continue };
            let name = &mention.described.name;
            let what = match self.route.truncate {
                TruncatePolicy::Ignore => continue,
                TruncatePolicy::Stop => "a table was truncated, and the flow says to stop at that",
                TruncatePolicy::Apply if !crate::load::other_fillers(self.route, name, target.get()?)?.is_empty() => {
                    "a table was truncated, and without `source_column` its rows cannot be told from other sources'"
                }
                TruncatePolicy::Apply => {
                    slots.push(slot);
                    continue;
                }
            };
            return Err(Fault::new(Recovery::Resync, what).table(name).remedy(
                "to keep the target's rows, set truncate = \"ignore\" and restart its node; \
                 to follow the source, copy the table again",
            ));
        }
        Ok(slots)
    }

    fn passed_over(&self, tables: &[TableId]) -> Added {
        let is_new = |&table: &TableId| self.tables.is_new(&self.mentions[table as usize]);
        if tables.iter().any(is_new) { Added::NewTable } else { Added::Nothing }
    }
}

impl<'a> Changes<'a> for Mirror<'a, '_> {
    fn enter(&mut self, batch: &'a Contents) {
        self.mentions = batch.tables.iter().map(|table| self.tables.mention(table)).collect();
    }

    fn stamp(&mut self, unix_micros: i64) {
        self.unix_micros = unix_micros;
    }

    #[inline]
    fn add(&mut self, record: Record<'a>, at: &'a str, target: &mut Hand<'_>) -> Result<Added, Fault> {
        let is_unchecked = std::mem::replace(&mut self.is_unchecked, matches!(record, Record::Unchecked));
        match &record {
            &Record::Unmapped { why } => self.unmapped = Some(why),
            &Record::Row { table, change } => {
                let why = self.unmapped.take();
                if let Some((known, why)) = self.mentions[table as usize].known.zip(why)
                    && self.tables.lacks(&self.mentions[table as usize], at)
                {
                    self.check_parkable(known, change, why)?;
                }
                let known = self.mentions[table as usize].known;
                let cascades = |&index: &usize| {
                    let known = &self.tables.known[index];
                    !is_unchecked && known.links.iter().any(|link| link.may_follow(change, &known.table.key))
                };
                let parent = known.filter(cascades);
                if self.put_off.is_some() && parent.is_none() && (is_unchecked || !self.may_overtake(known, change)) {
                    self.settle();
                }
                let mention = &mut self.mentions[table as usize];
                if let Some(&(slot, ref folding)) = self.tables.destination(mention, at, target)? {
                    match parent {
                        Some(table) => self.cascade(table, slot, at, change),
                        None => self.fold.push(slot, if self.is_ordered { &Folding::Never } else { folding }, change),
                    }
                    return Ok(self.noted(at, why));
                }
            }
            Record::Truncate { tables } => {
                let slots = self.truncated(tables, at, target)?;
                if !slots.is_empty() {
                    self.settle();
                    self.fold.truncate(slots);
                    return Ok(self.noted(at, None));
                }
            }
            &Record::TableChanged { table, how } if self.tables.lacks(&self.mentions[table as usize], at) => {
                return Err(Fault::schema_changed(&self.mentions[table as usize].described.name, how));
            }
            _ => {}
        }
        Ok(self.passed_over(record.tables()))
    }

    fn write(&mut self, target: &mut dyn Target) -> Result<(), WriteFault> {
        self.settle();
        let (mut done, has_source_column) = (0, self.route.source_column.is_some());
        for (before, origin) in std::mem::take(&mut self.cascades) {
            self.put(&before, done, target)?;
            done += before.len() + 1;
            let mut cascader = Cascader { tables: self.tables, target, at: origin.at, has_source_column };
            cascader.apply(&origin).map_err(|fault| WriteFault { step: done - 1, fault })?;
        }
        let steps = std::mem::take(&mut self.fold).finish();
        self.put(&steps, done, target)?;
        self.sieve.iter_mut().for_each(|(_, notes)| notes.clear());
        Ok(())
    }
}
