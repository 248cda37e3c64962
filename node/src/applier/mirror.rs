//! A one-way route's changes: folded, and written as they are.

use super::cascade::{Cascader, Origin, STRIDE};
use super::group::{Added, Changes, Hand};
use super::tables::{Mention, Tables};
use trailgate_config::{Route, TruncatePolicy};
use trailgate_databases::{Target, WriteFault};
use trailgate_protocol::batch::Contents;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::fold::{Fold, Folding, Slot, Step};
use trailgate_protocol::record::{Change, Record, TableId};

pub(super) struct Mirror<'a, 's> {
    route: &'s Route,
    tables: &'s mut Tables,
    is_ordered: bool,
    mentions: Vec<Mention<'a>>,
    /// Changes that cascade, each with the steps that come before it. Then comes `fold`.
    cascades: Vec<(Vec<Step<'a>>, Origin<'a>)>,
    fold: Fold<'a>,
    /// Of the row that comes next.
    is_unchecked: bool,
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
            is_unchecked: false,
        }
    }

    /// `None` if more than steps is waiting.
    pub fn into_steps(self) -> Option<Vec<Step<'a>>> {
        self.cascades.is_empty().then(|| self.fold.finish())
    }

    /// A run of deletes cascades together, if the same children lack them all.
    fn cascade(&mut self, origin: Origin<'a>) {
        let before = std::mem::take(&mut self.fold).finish();
        let are_deletes = |origin: &Origin<'_>| matches!(origin.changes.first(), Some(Change::Delete { .. }));
        let may_join = before.is_empty() && !self.is_ordered && are_deletes(&origin);
        match self.cascades.last_mut() {
            Some((_, last))
                if may_join
                    && are_deletes(last)
                    && last.table == origin.table
                    && last.changes.len() < STRIDE
                    && (last.at == origin.at || last.at > self.tables.last_load.as_str()) =>
            {
                last.changes.extend(origin.changes)
            }
            _ => self.cascades.push((before, origin)),
        }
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

    #[inline]
    fn add(&mut self, record: Record<'a>, at: &'a str, target: &mut Hand<'_>) -> Result<Added, Fault> {
        let is_unchecked = std::mem::replace(&mut self.is_unchecked, matches!(record, Record::Unchecked));
        match &record {
            &Record::Row { table, change } => {
                let mention = &mut self.mentions[table as usize];
                let cascades = |&index: &usize| {
                    let known = &self.tables.known[index];
                    !is_unchecked && known.links.iter().any(|link| link.may_follow(change, &known.table.key))
                };
                let parent = mention.known.filter(cascades);
                if let Some(&(slot, ref folding)) = self.tables.destination(mention, at, target)? {
                    match parent {
                        Some(table) => self.cascade(Origin { table, slot, at, changes: vec![change] }),
                        None => self.fold.push(slot, if self.is_ordered { &Folding::Never } else { folding }, change),
                    }
                    return Ok(Added::Change);
                }
            }
            Record::Truncate { tables } => {
                let slots = self.truncated(tables, at, target)?;
                if !slots.is_empty() {
                    self.fold.truncate(slots);
                    return Ok(Added::Change);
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
        let (mut done, has_source_column) = (0, self.route.source_column.is_some());
        let after = |done: usize| move |failure: WriteFault| WriteFault { step: done + failure.step, ..failure };
        for (before, origin) in std::mem::take(&mut self.cascades) {
            if !before.is_empty() {
                target.write(&before).map_err(after(done))?;
            }
            done += before.len() + 1;
            let mut cascader = Cascader { tables: self.tables, target, at: origin.at, has_source_column };
            cascader.apply(&origin).map_err(|fault| WriteFault { step: done - 1, fault })?;
        }
        target.write(&std::mem::take(&mut self.fold).finish()).map_err(after(done))
    }
}
