//! Shows the transaction that a stopped route would apply next, and passes over it.

use super::lot::show_change;
use crate::clock;
use crate::manager::TargetSite;
use std::collections::BTreeMap;
use trailgate_databases::{Cancel, Stowed, TargetScope};
use trailgate_protocol::batch::Contents;
use trailgate_protocol::encoding::Decompressor;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::SetAction;
use trailgate_protocol::gate::Gate;
use trailgate_protocol::parked::{Held, Parked, Upcoming};
use trailgate_protocol::position::{Checkpoint, Position};
use trailgate_protocol::record::Record;

const SHOWN_CHANGES: usize = 20;
const SHOWN_VALUE_BYTES: usize = 60;

#[derive(Default)]
struct Tally {
    upcoming: Upcoming,
    counts: BTreeMap<(String, &'static str), u64>,
}

impl Tally {
    fn add(
        &mut self,
        record: &Record<'_>,
        batch: &Contents,
        (position, unix_micros): (&str, i64),
    ) -> Result<(), Fault> {
        for table in record.tables().iter().map(|&table| &batch.tables[table as usize]) {
            let (verb, change) = match *record {
                Record::Row { change, .. } => (SetAction::of(change).name(), Some(change)),
                Record::Truncate { .. } => ("truncate", None),
                // Later rows would not fit, or would quietly be wrong.
                Record::TableChanged { how, .. } => return Err(Fault::schema_changed(&table.name, how)),
                _ => continue,
            };
            if self.counts.is_empty() {
                (self.upcoming.position, self.upcoming.committed_at) =
                    (Position::new(position), clock::show(unix_micros));
            }
            *self.counts.entry((table.name.to_string(), verb)).or_default() += 1;
            if let Some(change) = change.filter(|_| self.upcoming.first_changes.len() < SHOWN_CHANGES) {
                self.upcoming.first_changes.push(format!(
                    "{verb} {} {}",
                    table.name,
                    show_change(table, change, SHOWN_VALUE_BYTES)
                ));
            }
        }
        Ok(())
    }

    fn finish(self) -> Upcoming {
        let count = |((table, verb), count): ((String, &str), u64)| {
            format!("{count} {verb}{} in {table}", if count == 1 { "" } else { "s" })
        };
        Upcoming { counts: self.counts.into_iter().map(count).collect(), ..self.upcoming }
    }
}

/// The first transaction after `checkpoint` that changes anything, and the checkpoint after it.
fn find(site: &TargetSite, checkpoint: &Checkpoint) -> Result<(Upcoming, Checkpoint), Fault> {
    let (mut reader, mut decompressor) = (super::read_after(site, checkpoint)?, Decompressor::default());
    let (mut gate, mut tally) = (Gate::new(checkpoint.bookmark.clone()), Tally::default());
    while let Some(batch) = reader.read()? {
        let (contents, mut at) = (batch.unpack(&mut decompressor)?, None);
        if contents.header.part == 0 {
            (gate, tally) = (Gate::new(gate.passed().clone()), Tally::default());
            gate.enter(&contents.header.after)?;
        }
        for record in contents.records() {
            match record? {
                Record::At { position, unix_micros, .. } => {
                    at = gate.admit(position, unix_micros)?.then_some((position, unix_micros))
                }
                Record::Commit { position } => {
                    if gate.commit(position)? && !tally.counts.is_empty() {
                        return Ok((
                            tally.finish(),
                            Checkpoint { bookmark: gate.passed().clone(), ..checkpoint.clone() },
                        ));
                    }
                }
                change => at.iter().try_for_each(|at| tally.add(&change, &contents, *at))?,
            }
        }
        contents.header.end.iter().try_for_each(|end| gate.commit(end.position.as_str()).map(drop))?;
    }
    Err(Fault::definite("no whole transaction is waiting")
        .remedy("see with `trailgate status` that the route's collector is running"))
}

/// Passes over it only if it is the one at `confirmed`.
pub fn skip(site: &TargetSite, confirmed: Option<Position>) -> Result<Upcoming, Fault> {
    let mut target = site.database.target(&TargetScope { parks: true, ..site.scope.clone() }, &Cancel::default())?;
    let checkpoint = target
        .progress()?
        .checkpoint
        .ok_or_else(|| Fault::definite("the route has not started, so there is nothing to skip"))?;
    let (upcoming, after) = find(site, &checkpoint)?;
    let Some(confirmed) = confirmed else { return Ok(upcoming) };
    if confirmed != upcoming.position {
        return Err(
            Fault::definite("another transaction is next now, and nothing was skipped").remedy("run this again")
        );
    }
    target.set_up()?;
    target.begin()?;
    let shown = Parked {
        id: target.last_parked_id()? + 1,
        state: Held::Skipped,
        table: String::new(),
        key: String::new(),
        operation: "transaction".into(),
        position: upcoming.position.to_string(),
        committed_at: upcoming.committed_at.clone(),
        row: serde_json::json!({ "counts": upcoming.counts, "first_changes": upcoming.first_changes }).to_string(),
        error: format!("an operator skipped it at {}", clock::show(clock::unix_micros())),
    };
    target.park(&[Stowed { shown, table_id: String::new(), row_ids: String::new(), packed: Vec::new() }])?;
    target.move_checkpoint(Some(&checkpoint), &after)?;
    target.commit()?;
    tracing::warn!("{} has skipped the transaction at {}", site.route.id, upcoming.position);
    Ok(upcoming)
}
