//! `check --data`: finds the values that would stop a route.

use trailgate_config::Route;
use trailgate_databases::{Source, Target};
use trailgate_protocol::chunk::Chunk;
use trailgate_protocol::encoding::Decompressor;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::record::name_row;
use trailgate_protocol::schema::Definition;

/// For each column.
const SHOWN: u64 = 3;

/// Adds to `problems`, and returns how many rows were read.
pub(super) fn find(
    route: &Route,
    mut definition: Definition,
    source: &mut dyn Source,
    target: &mut dyn Target,
    problems: &mut Vec<Fault>,
) -> Result<u64, Fault> {
    let table = definition.table.clone();
    route.source_column.iter().try_for_each(|column| column.add_to_definition(&mut definition))?;
    let Some(rehearsal) = target.rehearse(&definition)? else { return Ok(0) };
    let (mut counts, mut rows, mut decompressor) = (vec![0u64; table.columns.len()], 0, Decompressor::default());
    source.preview(&table, &mut |packed| {
        for row in Chunk::unpack(&packed, &mut decompressor)?.rows(table.columns.len())? {
            rows += 1;
            for (column, cell) in row.cells().enumerate() {
                let Err(fault) = rehearsal(column, cell) else { continue };
                counts[column] += 1;
                problems.extend((counts[column] <= SHOWN).then(|| fault.table(&table.name).key(name_row(&table, row))));
            }
        }
        Ok(())
    })?;
    let crowded = table.columns.iter().zip(counts).filter(|(_, count)| *count > SHOWN);
    problems.extend(crowded.map(|(column, count)| {
        Fault::definite(format!("{} more values do not fit", count - SHOWN)).table(&table.name).column(&column.name)
    }));
    Ok(rows)
}
