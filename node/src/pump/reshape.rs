//! Makes a batch of the source's tables into one of the target's.

use foldhash::HashMap;
use std::sync::Arc;
use trailgate_config::{HashKey, Mapping, Route, Shaper, Stamp};
use trailgate_protocol::batch::Batch;
use trailgate_protocol::encoding::{Compressor, Decompressor};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::SetAction;
use trailgate_protocol::record::{Record, TableId};
use trailgate_protocol::schema::{Table, TableName};

/// No batch has this many changes, so the parts of a transaction keep their order.
const ORDERS_PER_PART: i64 = 1 << 20;

/// One table of the target, from one of the source as a batch describes it.
struct Destination {
    mapping: Mapping,
    table: Table,
    way: Way,
}

type Destinations = Arc<[Destination]>;

enum Way {
    AsItIs,
    Shaped(Box<Shaper>),
    /// The rules do not fit the table as it was then, in the way that this tells a person.
    Unfit(String),
}

pub(super) struct Reshaper {
    route: Arc<Route>,
    hash_key: Option<HashKey>,
    is_touched: HashMap<TableName, bool>,
    /// For the latest description of each table that has columns, and for the one that has none.
    copies: HashMap<(TableName, bool), (Table, Destinations)>,
    decompressor: Decompressor,
    compressor: Compressor,
}

impl Reshaper {
    pub fn new(route: &Arc<Route>) -> Result<Self, Fault> {
        let (is_touched, copies, decompressor, compressor) = Default::default();
        Ok(Self {
            route: route.clone(),
            hash_key: route.mappings.hash_key()?,
            is_touched,
            copies,
            decompressor,
            compressor,
        })
    }

    pub fn has_work_in(&mut self, batch: &Batch) -> bool {
        let mappings = &self.route.mappings;
        mappings.patterns().next().is_some()
            && batch
                .header()
                .tables
                .iter()
                .any(|name| *self.is_touched.entry(name.clone()).or_insert_with(|| mappings.touch(name)))
    }

    fn copy(&self, mapping: Mapping, described: &Table) -> Destination {
        let renamed = Table { name: mapping.target.clone(), ..described.clone() };
        let is_shaped =
            mapping.lineage().is_some_and(|lineage| lineage.shaping.is_some()) && !described.columns.is_empty();
        let (table, way) =
            match is_shaped.then(|| mapping.compile(described, &self.route.id.from, self.hash_key.as_ref())) {
                None => (renamed, Way::AsItIs),
                Some(Ok(shaper)) => (shaper.table.clone(), Way::Shaped(shaper.into())),
                Some(Err(fault)) => {
                    let facts = fault.details();
                    let how =
                        [Some(&facts.what), facts.column.as_ref(), facts.cause.as_ref()].into_iter().flatten().cloned();
                    (Table::named(renamed.name), Way::Unfit(how.collect::<Vec<_>>().join(": ")))
                }
            };
        Destination { mapping, table, way }
    }

    fn copies_of(&mut self, described: &Table) -> Arc<[Destination]> {
        let key = (described.name.clone(), described.columns.is_empty());
        if let Some((_, copies)) = self.copies.get(&key).filter(|(known, _)| known == described) {
            return copies.clone();
        }
        let copies: Arc<[Destination]> =
            self.route.mappings.of(&described.name).into_iter().map(|mapping| self.copy(mapping, described)).collect();
        self.copies.insert(key, (described.clone(), copies.clone()));
        copies
    }

    pub fn reshape(&mut self, batch: &Batch) -> Result<Batch, Fault> {
        let contents = batch.unpack(&mut self.decompressor)?;
        let all: Vec<Arc<[Destination]>> = contents.tables.iter().map(|table| self.copies_of(table)).collect();
        let mut ids = 0..;
        let copies: Vec<Vec<(TableId, &Destination)>> =
            all.iter().map(|copies| copies.iter().zip(&mut ids).map(|(copy, id)| (id, copy)).collect()).collect();
        let first_order = i64::from(contents.header.part) * ORDERS_PER_PART;
        let (mut out, mut changes) = (Vec::with_capacity(contents.header.record_bytes as usize), 0);
        let (mut stamp, mut prefix) = (Stamp::default(), None);
        for record in contents.records() {
            let record = record?;
            match record {
                Record::At { position, unix_micros, .. } => {
                    stamp = Stamp {
                        position,
                        unix_micros,
                        order: if position == stamp.position { stamp.order } else { first_order },
                    };
                    record.put(&mut out);
                }
                Record::Commit { .. } => record.put(&mut out),
                Record::Versions { .. } | Record::Unchecked | Record::Unmapped { .. } => prefix = Some(record),
                _ => {
                    let (prefix, mut emptied) = (prefix.take(), Vec::new());
                    stamp.order += 1;
                    for &(id, copy) in record.tables().iter().flat_map(|&table| &copies[table as usize]) {
                        changes += u32::from(copy.put(&record, prefix.as_ref(), stamp, id, &mut emptied, &mut out));
                    }
                    if !emptied.is_empty() {
                        Record::Truncate { tables: emptied }.put(&mut out);
                    }
                }
            }
        }
        let tables = copies.iter().flatten().map(|(id, copy)| (*id, &copy.table)).collect();
        Ok(batch.refill(&mut out, tables, changes, &mut self.compressor)?)
    }
}

impl Destination {
    /// Puts what `record` means for this table, or adds the table to those that are `emptied` together. Returns whether it did.
    fn put(
        &self,
        record: &Record<'_>,
        prefix: Option<&Record<'_>>,
        stamp: Stamp<'_>,
        table: TableId,
        emptied: &mut Vec<TableId>,
        out: &mut Vec<u8>,
    ) -> bool {
        match (record, &self.way) {
            (&Record::TableChanged { how, .. }, _) => Record::TableChanged { table, how }.put(out),
            (Record::TableAdded { .. }, _) => Record::TableAdded { table }.put(out),
            (_, Way::Unfit(how)) => Record::TableChanged { table, how }.put(out),
            (&Record::Row { change, .. }, Way::Shaped(shaper)) => {
                return shaper.change(change, prefix, stamp, table, out);
            }
            (&Record::Row { change, .. }, Way::AsItIs) => {
                prefix.into_iter().chain([&Record::Row { table, change }]).for_each(|record| record.put(out))
            }
            _ if self.mapping.ignores(SetAction::Delete) => return false,
            (_, Way::Shaped(shaper)) if self.mapping.is_history() => shaper.truncated(stamp, table, out),
            _ => emptied.push(table),
        }
        true
    }
}
