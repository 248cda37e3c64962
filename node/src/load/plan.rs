//! Decides what each table needs, before anything is written.

use std::collections::HashMap;
use trailgate_config::{LoadMode, Pattern, Route};
use trailgate_databases::{Presence, Progress, Survey, Target};
use trailgate_protocol::fault::Fault;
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
fn every_table() -> TableName {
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

/// The route's share of a survey, and every reason why it cannot have all that it asks for.
pub fn chosen_tables(route: &Route, survey: &Survey) -> (Vec<Definition>, Vec<Fault>) {
    let refused =
        survey.refused.iter().filter(|(name, _)| route.selection.includes(name)).map(|(_, fault)| fault.clone());
    let tables = survey.tables.iter().filter(|definition| route.selection.includes(&definition.table.name));
    (tables.cloned().collect(), refused.collect())
}

/// The target's progress, less the tables that the flow no longer takes. Those are forgotten for good:
/// should the flow take them again, their changes in between would be missing.
pub fn chosen_progress(target: &mut dyn Target, route: &Route) -> Result<Progress, Fault> {
    let Progress { checkpoint, tables } = target.progress()?;
    let (tables, left_out): (Vec<_>, Vec<_>) = tables
        .into_iter()
        .partition(|loaded| route.selection.includes(&loaded.table.name) || loaded.table.name == every_table());
    left_out.iter().try_for_each(|loaded| target.forget_table(&loaded.table.name))?;
    Ok(Progress { checkpoint, tables })
}

/// Records on the target that the tables which match `patterns` are to be copied again. With no
/// patterns that is all of them, and the route starts afresh.
pub fn request_resync(target: &mut dyn Target, patterns: &[Pattern]) -> Result<(), Fault> {
    target.set_up()?;
    let tables = target.progress()?.tables;
    if let Some(unknown) =
        patterns.iter().find(|pattern| !tables.iter().any(|loaded| pattern.matches(&loaded.table.name)))
    {
        return Err(Fault::definite("the route has loaded no such table")
            .table(unknown.as_str())
            .remedy("name it as the source does, or leave out --table to copy every table"));
    }
    target.begin()?;
    for table in tables.iter().map(|loaded| &loaded.table) {
        if patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(&table.name)) {
            target.mark_for_reload(table)?;
        }
    }
    if patterns.is_empty() {
        target.mark_for_reload(&Table::named(every_table()))?;
        target.drop_checkpoint()?;
    }
    target.commit()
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
    for definition in tables {
        let name = &definition.table.name;
        if let Some(twin) = destinations.insert(target.destination(name), name.clone()) {
            jobs.push(Err(Fault::definite("two tables would land in one table of the target")
                .table(name)
                .cause(format!("the target does not tell it from {twin}"))
                .remedy("rename one, or leave it out with `except`")));
        } else if recorded.get(name) != Some(&true) {
            let mode = if recorded.contains_key(name) || recorded.contains_key(&every_table()) {
                LoadMode::Replace
            } else {
                route.load
            };
            jobs.push(job(definition, mode, progress.checkpoint.is_none() && recorded.is_empty(), target));
        }
    }
    jobs
}

fn job(definition: Definition, mode: LoadMode, is_first_start: bool, target: &mut dyn Target) -> Result<Job, Fault> {
    let table = &definition.table;
    let (recipe, has_rows) = match target.inspect(&definition).map_err(|fault| fault.table(&table.name))? {
        Presence::Missing(recipe) => (Some(recipe), false),
        Presence::Present { has_rows } => (None, has_rows),
    };
    let fill = match (mode, has_rows) {
        // A table that appears later may have had rows before capture noticed it.
        (LoadMode::None, _) if is_first_start || has_rows => Fill::Skip,
        (_, false) => Fill::Insert,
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
                .remedy("empty it, or set `load` to \"replace\", \"merge\" or \"none\""));
        }
    };
    Ok(Job { definition, recipe, fill })
}
