//! The tables that a route has loaded, and whether a change to one of them is to be applied.

use foldhash::HashMap;
use trailgate_config::Selection;
use trailgate_databases::{LoadedTable, Target};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::{Folding, Slot};
use trailgate_protocol::position::Position;
use trailgate_protocol::schema::{Table, TableName};

struct Known {
    table: Table,
    loaded_at: Position,
    bound: Option<(Slot, Folding)>,
}

pub(super) struct Tables {
    selection: Selection,
    known: Vec<Known>,
    by_name: HashMap<TableName, usize>,
    /// A load is over once the applier has passed this.
    pub last_load: Position,
}

/// A table as one batch describes it.
pub(super) struct Mention<'a> {
    pub described: &'a Table,
    known: Option<usize>,
    is_checked: bool,
}

impl Tables {
    pub fn new(selection: &Selection, loaded: Vec<LoadedTable>) -> Self {
        let known = |loaded: LoadedTable| Some(Known { loaded_at: loaded.position?, table: loaded.table, bound: None });
        let known: Vec<Known> = loaded.into_iter().filter_map(known).collect();
        Self {
            by_name: known.iter().enumerate().map(|(index, known)| (known.table.name.clone(), index)).collect(),
            last_load: known.iter().map(|known| &known.loaded_at).max().cloned().unwrap_or_default(),
            known,
            selection: selection.clone(),
        }
    }

    pub fn mention<'a>(&self, described: &'a Table) -> Mention<'a> {
        Mention { described, known: self.by_name.get(&described.name).copied(), is_checked: false }
    }

    /// Whether the route takes this table, and has not loaded it.
    pub fn is_new(&self, mention: &Mention<'_>) -> bool {
        mention.known.is_none() && self.selection.includes(&mention.described.name)
    }

    /// Whether the target lacks what happened to this table at `position`. A load holds all that came
    /// before it, and one that is yet to come will hold all of this.
    #[inline]
    pub fn lacks(&self, mention: &Mention<'_>, position: &str) -> bool {
        mention.known.is_some_and(|index| position > self.known[index].loaded_at.as_str())
    }

    /// Where to write a change at `position`, unless a load covers it.
    #[inline]
    pub fn destination(
        &mut self,
        mention: &mut Mention<'_>,
        position: &str,
        target: &mut dyn Target,
    ) -> Result<Option<&(Slot, Folding)>, Fault> {
        let Some(index) = mention.known.filter(|_| self.lacks(mention, position)) else { return Ok(None) };
        let known = &mut self.known[index];
        if !mention.is_checked {
            if !known.table.reads(mention.described) {
                return Err(Fault::schema_changed(
                    &known.table.name,
                    known.table.difference(mention.described).unwrap_or_default(),
                ));
            }
            if known.bound.is_none() {
                known.bound = Some(target.bind(&known.table)?);
            }
            mention.is_checked = true;
        }
        Ok(known.bound.as_ref())
    }
}
