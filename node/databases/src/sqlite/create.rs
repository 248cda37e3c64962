//! Creates a table from a definition, where the source's own statements will not do.

use super::ENGINE;
use super::types::type_for;
use crate::TargetScope;
use crate::planning::{Planned, check_distinct_names, is_copied, plan};
use crate::sql::{column_names, flat_name, join, literal, quote};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::schema::{Definition, Preset, Recipe, TableName};

pub(super) fn name_for(table: &TableName) -> String {
    flat_name(table, &table.name)
}

pub(super) fn columns<'d>(definition: &'d Definition, scope: &TargetScope) -> Result<Vec<Planned<'d>>, Fault> {
    check_distinct_names(definition)?;
    plan(definition, ENGINE, scope, |column| type_for(definition.table.columns[column].kind))
}

fn clause(column: Planned<'_>) -> String {
    let default = match column.preset {
        Some(Preset::Value(text)) => format!(" DEFAULT {}", literal(&text)),
        Some(Preset::Now) => " DEFAULT CURRENT_TIMESTAMP".into(),
        None => String::new(),
    };
    format!(
        "{} {}{default}{}",
        quote(&column.source.name),
        column.native_type,
        if column.not_null { " NOT NULL" } else { "" }
    )
}

pub(super) fn recipe(definition: &Definition, scope: &TargetScope) -> Result<Recipe, Fault> {
    let table = &definition.table;
    if is_copied(definition, ENGINE, scope) {
        return Ok(definition.recipe.clone());
    }
    let (name, mut clauses) = (quote(&name_for(&table.name)), join(columns(definition, scope)?, ", ", clause));
    if !definition.primary_key.is_empty() {
        clauses += &format!(", PRIMARY KEY ({})", column_names(definition, &definition.primary_key));
    }
    let indexes = definition.indexes.iter().map(|index| {
        let columns = column_names(definition, &index.columns);
        // An index that a constraint implied has no name.
        let label = if index.name.is_empty() {
            format!("{} {columns}", table.name.name).replace('"', "")
        } else {
            index.name.clone()
        };
        let (unique, label) = (if index.unique { "UNIQUE " } else { "" }, quote(&flat_name(&table.name, &label)));
        format!("CREATE {unique}INDEX {label} ON {name} ({columns})")
    });
    Ok(Recipe {
        needs: Vec::new(),
        before_rows: vec![format!("CREATE TABLE {name} ({clauses})")],
        after_rows: indexes.collect(),
    })
}
