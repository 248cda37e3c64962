//! Records on a target that tables are to be copied again.

use super::plan::{every_table, other_fillers};
use crate::manager::{Retired, TargetSite};
use std::collections::BTreeSet;
use std::sync::Arc;
use trailgate_config::{Mapping, Pattern, Route};
use trailgate_databases::{Cancel, Presence, Target};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::schema::{Table, TableName};

pub fn no_such_table(pattern: &Pattern) -> Fault {
    Fault::definite("the route has loaded no such table")
        .table(pattern.as_str())
        .remedy("name it as the source does, or leave out --table to copy every table")
}

/// By the target's name or by the source's. A history or an archive would lose the changes that wait for it, so the
/// source's name means one only if the table has no plain copy.
fn names(route: &Route, pattern: &Pattern, table: &Table) -> bool {
    let copies = || route.mappings.of(table.source_name());
    let is_meant = || {
        copies().iter().all(Mapping::keeps_past_rows)
            || !route.mappings.behind(table).is_some_and(|own| own.keeps_past_rows())
    };
    pattern.matches(&table.name) || (pattern.matches(table.source_name()) && is_meant())
}

/// A source that is gone can never give its rows again, so only an operator may delete them.
fn give_up_rows(target: &mut dyn Target, table: &TableName, filler: &str, is_live: bool) -> Result<(), Fault> {
    let own = target.describe(table)?.filter(|_| !is_live);
    let has_rows = own
        .map(|own| target.inspect(&own))
        .transpose()?
        .is_some_and(|own| matches!(own, Presence::Present { has_rows: true }));
    if is_live || has_rows {
        return Err(Fault::definite("a table also holds another source's rows, which cannot be told apart")
            .table(table)
            .cause(format!("the route {filler} has filled it too"))
            .remedy(match is_live {
                true => "resync all of its sources at once, from one flow and without --from",
                false => "that source is gone: save its rows elsewhere, empty the table, and run this again",
            }));
    }
    let (destination, loaded) = (target.destination(table), target.of_route(filler).progress()?.tables);
    let theirs = loaded.iter().map(|loaded| &loaded.table.name).find(|name| target.destination(name) == destination);
    theirs.map_or(Ok(()), |name| target.of_route(filler).forget_table(name))
}

/// `sites` are routes into one database. With no `patterns` all their tables are meant, and they start afresh.
///
/// Where several sources fill one table with nothing to tell their rows apart, no load may empty it. So
/// it is emptied here, and only together with marking it for all of them.
pub fn request_resync(sites: &[Arc<TargetSite>], patterns: &[Pattern], retired: &Retired) -> Result<(), Fault> {
    let Some(first) = sites.first() else { return Ok(()) };
    let mut target = first.connect(&Cancel::default())?;
    target.set_up()?;
    let (mut chosen, mut emptied) = (Vec::new(), BTreeSet::new());
    for route in sites.iter().map(|site| &site.route) {
        let loaded = target.of_route(&route.id.key()).progress()?.tables.into_iter().map(|loaded| loaded.table);
        for table in
            loaded.filter(|table| patterns.is_empty() || patterns.iter().any(|pattern| names(route, pattern, table)))
        {
            let is_kept = route.mappings.behind(&table).is_some_and(|mapping| mapping.keeps_past_rows());
            let fillers = if table.name == every_table() || is_kept {
                Vec::new()
            } else {
                other_fillers(route, &table.name, &mut *target)?
            };
            for spared in fillers.iter().filter(|other| !sites.iter().any(|site| site.route.id.key() == **other)) {
                let is_live = route
                    .place
                    .shares_target_with
                    .iter()
                    .any(|other| other.key() == *spared && !retired.has(&other.from));
                give_up_rows(&mut *target, &table.name, spared, is_live)?;
            }
            emptied.extend((!fillers.is_empty()).then(|| table.name.clone()));
            chosen.push((route, table));
        }
    }
    if let Some(unknown) =
        patterns.iter().find(|pattern| !chosen.iter().any(|(route, table)| names(route, pattern, table)))
    {
        return Err(no_such_table(unknown));
    }

    target.begin()?;
    target.mark(&first.route.place.load_path.iter().map(String::as_str).collect::<Vec<_>>())?;
    emptied.iter().try_for_each(|table| target.empty(table))?;
    chosen.iter().try_for_each(|(route, table)| target.of_route(&route.id.key()).mark_for_reload(table))?;
    let afresh = || sites.iter().filter(|_| patterns.is_empty());
    for site in afresh() {
        let mut ledger = target.of_route(&site.route.id.key());
        ledger.mark_for_reload(&Table::named(every_table()))?;
        ledger.drop_checkpoint()?;
    }
    target.commit()?;
    afresh().try_for_each(|site| site.forget_trail())
}
