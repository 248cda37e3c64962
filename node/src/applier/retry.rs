//! Tries a route's parked changes again, in order, while its applier is stopped.

use super::group::Hand;
use super::lot::{Ground, Note};
use super::sieve::Sieve;
use super::tables::Tables;
use crate::manager::TargetSite;
use trailgate_config::parse_instant;
use trailgate_databases::{Stowed, Target};
use trailgate_protocol::encoding::FormatError;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::Step;
use trailgate_protocol::record::{Change, Record};

fn unpack(Stowed { shown, packed, .. }: &Stowed, columns: usize) -> Result<(Change<'_>, Note<'_>), FormatError> {
    let unix_micros = parse_instant(&shown.committed_at).unwrap_or_default();
    let (mut rest, mut note) =
        (&packed[..], Note { position: &shown.position, unix_micros, unmapped: None, id: Some(shown.id) });
    loop {
        match Record::take(&mut rest, |_| Some((0, columns)))? {
            Record::Unmapped { why } => note.unmapped = Some(why),
            Record::Row { change, .. } => return Ok((change, note)),
            _ => return Err(FormatError::Truncated),
        }
    }
}

/// What fails again is parked again, under the id that it had.
pub fn retry(site: &TargetSite, target: &mut dyn Target) -> Result<(), Fault> {
    let mut tables = Tables::new(&site.route, crate::load::chosen_progress(target, &site.route)?.tables);
    let (mut sieve, mut after) = (Sieve::new(Ground::default(), true), 0);
    loop {
        target.begin()?;
        let page = target.take_parked(after)?;
        let Some(last) = page.last() else { return target.rollback() };
        let (mut steps, mut notes) = (Vec::new(), Vec::new());
        for stowed in &page {
            // A table that awaits a load, or that the flow no longer takes, has nowhere to put them.
            let Some(known) = tables.known.iter().position(|known| known.id == stowed.table_id) else {
                target.park(std::slice::from_ref(stowed))?;
                continue;
            };
            let (change, note) = unpack(stowed, tables.known[known].table.columns.len())?;
            steps.push(Step::Row { table: tables.bind(known, &mut Hand(Some(target)))?.0, change });
            notes.push(note);
        }
        target.mark(&site.route.place.load_path.iter().map(String::as_str).collect::<Vec<_>>())?;
        sieve.write(&tables, &steps, &notes, target).map_err(|failure| failure.fault)?;
        target.commit()?;
        after = last.shown.id;
    }
}
