//! The tables that a route has loaded, and whether a change to one of them is to be applied.

use super::cascade::Link;
use super::group::Hand;
use foldhash::HashMap;
use trailgate_config::{Collisions, OnExists, Route, Selection};
use trailgate_databases::{LoadedTable, Target};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::{Folding, SetAction, Slot};
use trailgate_protocol::position::Position;
use trailgate_protocol::schema::{Table, TableName};

pub(super) struct Known {
    pub table: Table,
    /// Stands for its name among parked changes.
    pub id: String,
    pub collisions: Collisions,
    /// An insert and a later delete of one row may be folded into nothing.
    cancels: bool,
    pub loaded_at: Position,
    bound: Option<(Slot, Folding)>,
    /// For rows that were read from the target.
    own_form: Option<Slot>,
    /// The cascades that its changes set off.
    pub links: Vec<Link>,
}

pub(super) struct Tables {
    /// Of those that the route takes, unless it gives some other names.
    selection: Option<Selection>,
    pub known: Vec<Known>,
    by_name: HashMap<TableName, usize>,
    by_slot: HashMap<Slot, usize>,
    /// A load is over once the applier has passed this.
    pub last_load: Position,
}

/// A table as one batch describes it.
pub(super) struct Mention<'a> {
    pub described: &'a Table,
    pub known: Option<usize>,
    is_checked: bool,
}

impl Known {
    fn new(route: &Route, table: Table, loaded_at: Position) -> Self {
        let mapping = route.mappings.behind(&table);
        let collisions = mapping.as_ref().map(|mapping| mapping.collisions()).unwrap_or_default();
        let cancels = collisions.on_exists == OnExists::Error
            || mapping.is_some_and(|mapping| mapping.ignores(SetAction::Delete));
        let id = super::table_id(&table.name);
        Self { table, id, collisions, cancels, loaded_at, bound: None, own_form: None, links: Vec::new() }
    }

    pub fn folding(&self) -> &Folding {
        self.bound.as_ref().map_or(&Folding::Never, |(_, folding)| folding)
    }

    /// Binds the table once more, with the source's columns but the target's types.
    pub fn own_form(&mut self, target: &mut dyn Target) -> Result<Slot, Fault> {
        if let Some(slot) = self.own_form {
            return Ok(slot);
        }
        let own = target.describe(&self.table.name)?.map(|own| own.table.columns).unwrap_or_default();
        let mut table = Table { engine: target.engine().into(), ..self.table.clone() };
        for column in &mut table.columns {
            if let Some(own) = own.iter().find(|own| own.name.eq_ignore_ascii_case(&column.name)) {
                column.clone_from(own);
            }
        }
        Ok(*self.own_form.insert(target.bind(&table)?.0))
    }
}

impl Tables {
    pub fn new(route: &Route, loaded: Vec<LoadedTable>) -> Self {
        let known = |loaded: LoadedTable| Some(Known::new(route, loaded.table, loaded.position?));
        let mut known: Vec<Known> = loaded.into_iter().filter_map(known).collect();
        let by_name: HashMap<_, _> =
            known.iter().enumerate().map(|(index, known)| (known.table.name.clone(), index)).collect();
        for child in 0..known.len() {
            for cascade in known[child].table.cascades.clone() {
                let Some(&parent) = by_name.get(&cascade.parent) else { continue };
                let link = Link::new(&cascade, child, &known[child].table, &known[parent].table);
                known[parent].links.push(link);
            }
        }
        Self {
            by_name,
            by_slot: HashMap::default(),
            last_load: known.iter().map(|known| &known.loaded_at).max().cloned().unwrap_or_default(),
            known,
            selection: (!route.mappings.rename_tables()).then(|| route.selection.clone()),
        }
    }

    /// No table lacks anything from before here.
    pub fn first_load(&self) -> Position {
        self.known.iter().map(|known| &known.loaded_at).min().cloned().unwrap_or_default()
    }

    /// Whether each cascade that a delete from `table` may set off, at any depth, refers to a key that has one spelling.
    pub fn cascades_by_key(&self, table: usize) -> bool {
        let (mut reached, mut next) = (vec![table], 0);
        while let Some(known) = reached.get(next).map(|&table| &self.known[table]) {
            for link in &known.links {
                if !link.refers_to(&known.table.key) {
                    return false;
                }
                reached.extend(Some(link.child).filter(|child| !reached.contains(child)));
            }
            next += 1;
        }
        true
    }

    pub fn mention<'a>(&self, described: &'a Table) -> Mention<'a> {
        Mention { described, known: self.by_name.get(&described.name).copied(), is_checked: false }
    }

    /// Whether the route takes this table, and has not loaded it.
    pub fn is_new(&self, mention: &Mention<'_>) -> bool {
        mention.known.is_none()
            && self.selection.as_ref().is_none_or(|selection| selection.includes(&mention.described.name))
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
        target: &mut Hand<'_>,
    ) -> Result<Option<&(Slot, Folding)>, Fault> {
        let Some(index) = mention.known.filter(|_| self.lacks(mention, position)) else { return Ok(None) };
        let known = &self.known[index];
        if !mention.is_checked {
            if !known.table.reads(mention.described) {
                return Err(Fault::schema_changed(
                    &known.table.name,
                    known.table.difference(mention.described).unwrap_or_default(),
                ));
            }
            self.bind(index, target)?;
            mention.is_checked = true;
        }
        Ok(self.known[index].bound.as_ref())
    }

    pub fn bind(&mut self, index: usize, target: &mut Hand<'_>) -> Result<&(Slot, Folding), Fault> {
        let known = &mut self.known[index];
        Ok(match &mut known.bound {
            Some(bound) => bound,
            unbound => {
                let (slot, folding) = target.get()?.bind(&known.table)?;
                self.by_slot.insert(slot, index);
                unbound
                    .insert((slot, if known.cancels || folding == Folding::Never { folding } else { Folding::Inserts }))
            }
        })
    }

    pub fn bound_at(&self, slot: Slot) -> Result<&Known, Fault> {
        let index =
            self.by_slot.get(&slot).ok_or_else(|| Fault::transient("a table was written to before it was bound"))?;
        Ok(&self.known[*index])
    }
}
