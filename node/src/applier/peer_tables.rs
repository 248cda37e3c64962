//! The tables that a peer shares, as one route into it knows them.
//!
//! Another route may load a table at any time between two of this one's transactions. So what is known
//! holds for one generation of the roster, which each transaction checks.

use crate::peers::Group;
use foldhash::HashMap;
use trailgate_databases::{SharedTable, Target};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::{Folding, Slot};
use trailgate_protocol::peers::Spellings;
use trailgate_protocol::position::Position;
use trailgate_protocol::schema::{Table, TableName};

pub(super) struct PeerTable {
    pub shared: SharedTable,
    /// A load holds the route's changes up to here.
    pub loaded_at: Position,
    bound: Option<Bound>,
}

pub(super) struct Bound {
    /// As the other peer describes it, with the key that is shared.
    pub table: Table,
    pub slot: Slot,
    pub folding: Folding,
    pub versions: Slot,
    /// In the version table's order.
    pub version_key: Vec<usize>,
    pub delta: Vec<usize>,
    pub spellings: Spellings,
}

#[derive(Default)]
pub(super) struct PeerTables {
    generation: Option<i64>,
    pub tables: Vec<PeerTable>,
    /// By the other peer's names.
    found: HashMap<TableName, Option<usize>>,
}

impl PeerTables {
    /// Comes first in each transaction.
    pub fn enter(&mut self, group: &Group, target: &mut dyn Target) -> Result<(), Fault> {
        let generation = target.enter_group()?;
        if generation.is_some() && generation == self.generation {
            return Ok(());
        }
        group.check_seeded(target)?;
        let loaded: HashMap<_, _> =
            target.progress()?.tables.into_iter().map(|loaded| (loaded.table.name, loaded.position)).collect();
        let table = |shared: SharedTable| PeerTable {
            loaded_at: loaded.get(&shared.name).cloned().flatten().unwrap_or_default(),
            shared,
            bound: None,
        };
        *self = Self {
            generation,
            tables: target.shared_tables()?.into_iter().map(table).collect(),
            found: HashMap::default(),
        };
        Ok(())
    }

    pub fn find(&mut self, name: &TableName) -> Option<usize> {
        if let Some(&known) = self.found.get(name) {
            return known;
        }
        let named = |is_it: &dyn Fn(&TableName) -> bool| self.tables.iter().position(|table| is_it(&table.shared.name));
        let found =
            named(&|own| own.is_like(name) && own.name == name.name).or_else(|| named(&|own| own.is_like(name)));
        self.found.insert(name.clone(), found);
        found
    }
}

impl PeerTable {
    pub fn bound(&self) -> Option<&Bound> {
        self.bound.as_ref()
    }

    /// Makes ready for rows that are `described` so.
    pub fn bind(&mut self, described: &Table, target: &mut dyn Target) -> Result<(), Fault> {
        if let Some(bound) = &self.bound {
            return bound.table.difference(described).map_or(Ok(()), |how| Err(changed(&described.name, &how)));
        }
        let (own, is_versioned) = (target.describe(&self.shared.name)?, target.is_versioned(&self.shared)?);
        let Some(own) = own.filter(|_| is_versioned) else {
            return Err(changed(&self.shared.name, "this peer's table was dropped, rebuilt or given another key"));
        };
        let columns = self.shared.key_in(described).and_then(|key| Ok((key, self.shared.delta_in(described)?)));
        let (version_key, delta) =
            columns.map_err(|_| changed(&described.name, "a key or delta column was dropped or renamed"))?;
        let mut table = Table { key: version_key.clone(), ..described.clone() };
        table.key.sort_unstable();
        let (slot, folding) = target.bind(&table)?;
        let (versions, _) = target.bind(&self.shared.version_rows(target.version_table(&self.shared), &table)?)?;
        self.bound = Some(Bound {
            delta,
            spellings: Spellings::new(&table, &own.table),
            table,
            slot,
            folding,
            versions,
            version_key,
        });
        Ok(())
    }
}

pub(super) fn changed(table: &TableName, how: &str) -> Fault {
    Fault::schema_changed(table, how).instead("make the same change on every peer")
}
