//! `check --data`: finds the values that would stop a route.

use crate::load::{Offer, shape_chunk};
use trailgate_config::{Route, Stamp};
use trailgate_databases::{Source, Target};
use trailgate_protocol::chunk::Chunk;
use trailgate_protocol::encoding::Decompressor;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::record::name_row;

/// For each column.
const SHOWN: u64 = 3;

/// Adds to `problems`, and returns how many rows were read.
pub(super) fn find(
    route: &Route,
    offer: &Offer,
    source: &mut dyn Source,
    target: &mut dyn Target,
    problems: &mut Vec<Fault>,
) -> Result<u64, Fault> {
    let (table, mut definition) = (&offer.definition.table, offer.definition.clone());
    route.source_column.iter().try_for_each(|column| column.add_to_definition(&mut definition))?;
    let rehearsal = target.rehearse(&definition)?;
    if rehearsal.is_none() && !table.is_shaped() {
        return Ok(0);
    }
    let (mut counts, mut rows, mut decompressor) = (vec![0u64; table.columns.len()], 0, Decompressor::default());
    let stamp = Stamp { unix_micros: crate::clock::unix_micros(), ..Stamp::default() };
    source.preview(&offer.source, &mut |packed| {
        shape_chunk(offer, &Chunk::unpack(&packed, &mut decompressor)?, stamp, &mut |row| {
            rows += 1;
            for (column, cell) in row.cells().enumerate() {
                let Some(Err(fault)) = rehearsal.as_ref().map(|rehearsal| rehearsal(column, cell)) else { continue };
                counts[column] += 1;
                problems.extend((counts[column] <= SHOWN).then(|| fault.table(&table.name).key(name_row(table, row))));
            }
            Ok(())
        })
    })?;
    let crowded = table.columns.iter().zip(counts).filter(|(_, count)| *count > SHOWN);
    problems.extend(crowded.map(|(column, count)| {
        Fault::definite(format!("{} more values do not fit", count - SHOWN)).table(&table.name).column(&column.name)
    }));
    Ok(rows)
}
