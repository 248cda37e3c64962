//! Puts conflicts on record, with both rows, before either is changed.

use super::peer_tables::Bound;
use crate::clock;
use trailgate_databases::{KEPT_VALUE_BYTES, Target};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::SetAction;
use trailgate_protocol::peers::{Conflict, ConflictKind, ConflictRecord, Rank, Version, Write};
use trailgate_protocol::record::{name_row, show_row};
use trailgate_protocol::row::Cell;

/// Bounds the memory that the local rows take.
const VALUES_AT_ONCE: usize = 2000;

pub(super) struct Met<'w> {
    pub conflict: Conflict<'w>,
    pub write: &'w Write<'w>,
}

fn show_version(version: Version<'_>) -> String {
    let rank = if version.rank == Rank::Lowest { String::new() } else { format!(", rank {}", version.rank) };
    format!("{} at {}{rank}", version.origin, clock::show(version.unix_micros))
}

pub(super) fn record(bound: &Bound, conflicts: &[Met<'_>], target: &mut dyn Target) -> Result<(), Fault> {
    let (table, detected_at) = (&bound.table, || clock::show(clock::unix_micros()));
    for some in conflicts.chunks(VALUES_AT_ONCE.div_ceil(table.columns.len().max(1))) {
        // A delete's row is not compared, and may have more than its key only by chance.
        let rows: Vec<_> = some.iter().map(|met| met.write.row.row()).collect();
        let ignored = if rows.iter().all(|row| row.is_complete()) { &bound.delta[..] } else { &[] };
        let records = some.iter().zip(target.local_rows(bound.slot, &rows, ignored)?).filter_map(
            |(Met { conflict, write }, local)| {
                // Additions that both count, to rows that are otherwise equal, have discarded nothing.
                let only_adds = !ignored.is_empty() && local.as_ref().is_some_and(|(_, is_equal)| *is_equal);
                (!only_adds || conflict.kind != ConflictKind::UpdateExists).then(|| ConflictRecord {
                    detected_at: detected_at(),
                    table: table.name.to_string(),
                    key: name_row(table, write.row.row()),
                    kind: conflict.kind.name().into(),
                    winner: conflict.winner().into(),
                    local_version: show_version(conflict.local),
                    local_row: local.map(|(values, _)| show_row(table, values.into_iter(), KEPT_VALUE_BYTES)),
                    incoming_version: show_version(conflict.incoming),
                    incoming_row: (write.action != SetAction::Delete)
                        .then(|| show_row(table, write.row.row().cells().map(Cell::to_text), KEPT_VALUE_BYTES)),
                })
            },
        );
        let records: Vec<ConflictRecord> = records.collect();
        if !records.is_empty() {
            target.record_conflicts(&records)?;
        }
    }
    Ok(())
}
