//! A one-way route's changes: folded, and written as they are.

use super::group::{Added, Changes};
use super::tables::{Mention, Tables};
use trailgate_config::{Route, TruncatePolicy};
use trailgate_databases::{Target, WriteFault};
use trailgate_protocol::batch::Contents;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::fold::{Fold, Folding, Slot};
use trailgate_protocol::record::{Record, TableId};

pub(super) struct Mirror<'a, 's> {
    route: &'s Route,
    tables: &'s mut Tables,
    is_ordered: bool,
    mentions: Vec<Mention<'a>>,
    fold: Fold<'a>,
}

impl<'s> Mirror<'_, 's> {
    pub fn new(route: &'s Route, tables: &'s mut Tables, is_ordered: bool) -> Self {
        Self { route, tables, is_ordered, mentions: Vec::new(), fold: Fold::default() }
    }

    fn truncated(&mut self, tables: &[TableId], at: &str, target: &mut dyn Target) -> Result<Vec<Slot>, Fault> {
        let mut slots = Vec::new();
        for &table in tables {
            let mention = &mut self.mentions[table as usize];
            let Some(&(slot, _)) = self.tables.destination(mention, at, target)? else { continue };
            let name = &mention.described.name;
            let what = match self.route.truncate {
                TruncatePolicy::Ignore => continue,
                TruncatePolicy::Stop => "a table was truncated, and the flow says to stop at that",
                TruncatePolicy::Apply if !crate::load::other_fillers(self.route, name, target)?.is_empty() => {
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
    fn enter(&mut self, batch: &'a Contents, _: &mut dyn Target) -> Result<(), Fault> {
        self.mentions = batch.tables.iter().map(|table| self.tables.mention(table)).collect();
        Ok(())
    }

    #[inline]
    fn add(&mut self, record: Record<'a>, at: &'a str, target: &mut dyn Target) -> Result<Added, Fault> {
        match &record {
            &Record::Row { table, change } => {
                if let Some((slot, folding)) =
                    self.tables.destination(&mut self.mentions[table as usize], at, target)?
                {
                    self.fold.push(*slot, if self.is_ordered { &Folding::Never } else { folding }, change);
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
        target.write(&std::mem::take(&mut self.fold).finish())
    }
}
