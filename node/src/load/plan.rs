//! Decides what each table needs, before anything is written.

use std::collections::{BTreeSet, HashMap, HashSet};
use trailgate_config::{LoadMode, Route};
use trailgate_databases::{Presence, Progress, Target};
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::link::RouteId;
use trailgate_protocol::schema::{Definition, Recipe, Table, TableName};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fill {
    Insert,
    Replace,
    Merge,
    /// The table is taken as it is.
    Skip,
}

pub struct Job {
    pub definition: Definition,
    /// Set if the table must be created.
    pub recipe: Option<Recipe>,
    pub fill: Fill,
}

/// Marked for reload, this stands for all tables, those that the route has never loaded too.
pub fn every_table() -> TableName {
    TableName { schema: String::new(), name: String::new(), in_default_schema: false }
}

/// A route whose target is its source would apply its own changes for ever.
pub fn check_distinct(source_identity: &str, target: &mut dyn Target) -> Result<(), Fault> {
    match target.identity()? == source_identity {
        true => {
            Err(Fault::definite("the source and the target are the same database").remedy("correct one of the URLs"))
        }
        false => Ok(()),
    }
}

/// The loaded tables that must be loaded again with one of `tables` that is not loaded: that load will
/// cover their parent's changes so far, and so their cascades would be missed.
pub(super) fn stale_children<'p>(tables: &[Definition], progress: &'p Progress) -> Vec<&'p Table> {
    let mut loaded: Vec<&Table> =
        progress.tables.iter().filter(|loaded| loaded.position.is_some()).map(|loaded| &loaded.table).collect();
    let names: HashSet<&TableName> = loaded.iter().map(|table| &table.name).collect();
    let mut parents: Vec<&TableName> =
        tables.iter().map(|definition| &definition.table.name).filter(|name| !names.contains(name)).collect();
    let mut stale = Vec::new();
    loaded.retain(|table| !table.cascades.is_empty());
    while let Some(parent) = parents.pop() {
        for child in loaded.extract_if(.., |table| table.cascades.iter().any(|cascade| cascade.parent == *parent)) {
            parents.push(&child.name);
            stale.push(child);
        }
    }
    stale
}

/// In this order an interrupted load leaves no stale child, unless cascades form a ring.
pub(super) fn parents_first(mut jobs: Vec<Job>) -> Vec<Job> {
    let mut ordered = Vec::new();
    while !jobs.is_empty() {
        let waiting: HashSet<TableName> = jobs.iter().map(|job| job.definition.table.name.clone()).collect();
        let is_free = |Job { definition: Definition { table, .. }, .. }: &mut Job| {
            table.cascades.iter().all(|cascade| cascade.parent == table.name || !waiting.contains(&cascade.parent))
        };
        ordered.extend(jobs.extract_if(.., is_free));
        if jobs.len() == waiting.len() {
            ordered.push(jobs.remove(0));
        }
    }
    ordered
}

/// The target's progress, less the tables that the flow no longer takes. Those are forgotten for good:
/// should the flow take them again, their changes in between would be missing.
pub fn chosen_progress(target: &mut dyn Target, route: &Route) -> Result<Progress, Fault> {
    let Progress { checkpoint, tables } = target.progress()?;
    let is_taken =
        |table: &Table| route.selection.includes(table.source_name()) && route.mappings.behind(table).is_some();
    let (tables, left_out): (Vec<_>, Vec<_>) =
        tables.into_iter().partition(|loaded| is_taken(&loaded.table) || loaded.table.name == every_table());
    // Batches do not say which rules shaped them, so none may be collected under other rules than a table's own.
    let is_outdated =
        |table: &&Table| route.mappings.behind(table).is_some_and(|mapping| mapping.lineage() != table.lineage);
    if let Some(table) =
        tables.iter().filter(|loaded| loaded.position.is_some()).map(|loaded| &loaded.table).find(is_outdated)
    {
        return Err(Fault::new(Recovery::Resync, "a table's rules have changed since it was loaded")
            .table(&table.name)
            .remedy("change them back, or give the target's table its new columns or drop it there"));
    }
    left_out.iter().try_for_each(|loaded| target.forget_table(&loaded.table.name))?;
    Ok(Progress { checkpoint, tables })
}

/// Those of `others` that have filled the table which `table` lands in, if no `source_column` keeps their rows apart.
fn fillers(
    route: &Route,
    others: Vec<String>,
    table: &TableName,
    target: &mut dyn Target,
    most: usize,
) -> Result<Vec<String>, Fault> {
    let (destination, own, mut fillers) = (target.destination(table), route.id.key(), Vec::new());
    for other in others.into_iter().filter(|other| route.source_column.is_none() && *other != own) {
        let loaded = target.of_route(&other).progress()?.tables;
        fillers
            .extend(loaded.iter().any(|loaded| target.destination(&loaded.table.name) == destination).then_some(other));
        if fillers.len() >= most {
            break;
        }
    }
    Ok(fillers)
}

fn sharers(route: &Route) -> impl Iterator<Item = String> {
    route.place.shares_target_with.iter().map(RouteId::key)
}

/// The routes whose rows emptying the table would take too, also those that the cluster file no longer has.
pub fn other_fillers(route: &Route, table: &TableName, target: &mut dyn Target) -> Result<Vec<String>, Fault> {
    let others: BTreeSet<String> = target.routes()?.into_iter().chain(sharers(route)).collect();
    fillers(route, others.into_iter().collect(), table, target, usize::MAX)
}

/// A job, or the reason against it, for each table that is not loaded. Changes nothing.
pub fn plan(
    route: &Route,
    tables: Vec<Definition>,
    progress: &Progress,
    target: &mut dyn Target,
) -> Vec<Result<Job, Fault>> {
    let recorded: HashMap<_, _> =
        progress.tables.iter().map(|loaded| (&loaded.table.name, loaded.position.is_some())).collect();
    let (mut destinations, mut jobs) = (HashMap::new(), Vec::new());
    for mut definition in tables {
        let name = &definition.table.name;
        if let Some(twin) = destinations.insert(target.destination(name), definition.table.source_name().clone()) {
            jobs.push(Err(Fault::definite("two tables would land in one table of the target")
                .table(definition.table.source_name())
                .cause(format!("the target does not tell it from {twin}"))
                .remedy("give one another `target`, or leave it out with `except`")));
        } else if recorded.get(name) != Some(&true) {
            let is_reload = recorded.contains_key(name) || recorded.contains_key(&every_table());
            let keeps_past_rows =
                route.mappings.behind(&definition.table).is_some_and(|mapping| mapping.keeps_past_rows());
            let again = if keeps_past_rows { LoadMode::Merge } else { LoadMode::Replace };
            let (mode, is_first_start) =
                (if is_reload { again } else { route.load }, progress.checkpoint.is_none() && recorded.is_empty());
            let widened = route.source_column.iter().try_for_each(|column| column.add_to_definition(&mut definition));
            jobs.push(widened.and_then(|()| job(route, definition, mode, is_first_start, target)));
        }
    }
    jobs
}

pub fn job(
    route: &Route,
    definition: Definition,
    mode: LoadMode,
    is_first_start: bool,
    target: &mut dyn Target,
) -> Result<Job, Fault> {
    let table = &definition.table;
    let (recipe, has_rows) = match target.inspect(&definition).map_err(|fault| fault.table(&table.name))? {
        Presence::Missing(recipe) => (Some(recipe), false),
        Presence::Present { has_rows } => (None, has_rows),
    };
    let mapping = route.mappings.behind(table).filter(|mapping| mapping.keeps_past_rows());
    let fill = match (mode, has_rows) {
        // A table that appears later may have had rows before capture noticed it.
        (LoadMode::None, _) if is_first_start || has_rows => Fill::Skip,
        (LoadMode::None, _) if route.place.closes_ring && recipe.is_none() => Fill::Skip,
        (_, false) => Fill::Insert,
        (LoadMode::Merge, true) if mapping.as_ref().is_some_and(|mapping| mapping.is_history()) => Fill::Insert,
        (LoadMode::Merge, true) if mapping.is_some() && !table.key.is_empty() => Fill::Merge,
        // A key that another source has is then refused, and never overwritten.
        (_, true) if !fillers(route, sharers(route).collect(), &table.name, target, 1)?.is_empty() => Fill::Insert,
        (LoadMode::Replace, true) => Fill::Replace,
        (LoadMode::Merge, true) if !table.key.is_empty() => Fill::Merge,
        (LoadMode::Merge, true) => {
            return Err(Fault::definite("a table with no key cannot be merged into one that has rows")
                .table(&table.name)
                .remedy("empty it on the target, or give the source's table a primary key"));
        }
        (LoadMode::Empty | LoadMode::None, true) => {
            return Err(Fault::definite("a target table already has rows")
                .table(&table.name)
                .remedy(match route.peering {
                    None => "empty it, or set `load` to \"replace\", \"merge\" or \"none\"",
                    Some(_) => "empty it, or set `load` to \"replace\", or to \"none\" for peers that begin the flow with equal rows",
                }));
        }
    };
    Ok(Job { definition, recipe, fill })
}

/// A target's remedy for a value that is taken knows nothing of the other routes that write there.
pub fn explain_clash(route: &Route, fault: Fault) -> Fault {
    match (&route.peering, &route.source_column) {
        _ if !trailgate_databases::is_clash(&fault) => fault,
        (Some(_), _) => fault.instead("two peers gave this value to different rows: change or delete the one that this target has"),
        (None, None) if !route.place.shares_target_with.is_empty() => fault.instead(
            "if another source has this key too, change it on one of them and resync, or start over with `source_column`",
        ),
        _ => fault,
    }
}
