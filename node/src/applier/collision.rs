//! What is done about a row that the target has already, or lacks.

use super::sieve::Entry;
use trailgate_config::{Collisions, OnExists, OnMissing};
use trailgate_databases::{Target, is_clash, is_missing};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::Step;
use trailgate_protocol::record::Change;

/// Does what the table's policies say in place of a change that has failed with `fault`, or else gives that back.
pub(super) fn settle(entry: &Entry<'_>, fault: Fault, target: &mut dyn Target) -> Result<(), Fault> {
    let (Collisions { on_exists, on_missing }, key) = (entry.known.collisions, &entry.known.table.key);
    fn row<'a>(entry: &Entry<'_>, change: Change<'a>) -> Step<'a> {
        Step::Row { table: entry.slot, change }
    }
    let is_taken = is_clash(&fault) && !key.is_empty();
    // With no row under that key, the clash was over another unique value.
    let unless_missing =
        |outcome: Result<(), Fault>| outcome.map_err(|own| if is_missing(&own) { fault.clone() } else { own });
    match (entry.change, on_exists, on_missing) {
        (Change::Insert { new }, OnExists::Overwrite, _) if is_taken => {
            unless_missing(target.attempt(&[row(entry, Change::Update { old: None, new })]))
        }
        (Change::Update { old: Some(old), new }, OnExists::Overwrite, _)
            if is_taken && old.key(key) != new.key(key) =>
        {
            unless_missing(target.attempt(&[row(entry, Change::Delete { old: new }), row(entry, entry.change)]))
        }
        (Change::Insert { new }, OnExists::Keep, _)
            if is_taken && !target.matching(entry.slot, key, &[new], key, 1)?.is_empty() =>
        {
            Ok(())
        }
        (Change::Update { old, new }, _, OnMissing::Insert) if is_missing(&fault) => {
            let whole = new.over(old.unwrap_or(new));
            if !whole.row().is_complete() {
                return Err(fault.instead(
                    "put the row back on the target: the log leaves out its large values, so it cannot be inserted",
                ));
            }
            let insert = Entry { change: Change::Insert { new: whole.row() }, ..*entry };
            target.attempt(&[row(entry, insert.change)]).or_else(|fault| settle(&insert, fault, target))
        }
        (Change::Update { .. } | Change::Delete { .. }, _, OnMissing::Insert | OnMissing::Ignore)
            if is_missing(&fault) =>
        {
            Ok(())
        }
        _ => Err(fault),
    }
}
