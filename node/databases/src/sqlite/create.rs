//! Creates a table from a definition, where the source's own statements will not do.

use super::ENGINE;
use super::types::type_for;
use crate::sql::{column_clauses, column_names, quote};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::schema::{Definition, Recipe, TableName};

/// A file has one schema, so any other becomes part of the name.
fn in_file(table: &TableName, name: &str) -> String {
    if table.in_default_schema { name.into() } else { format!("{}_{name}", table.schema) }
}

pub(super) fn name_for(table: &TableName) -> String {
    in_file(table, &table.name)
}

pub(super) fn recipe(definition: &Definition) -> Result<Recipe, Fault> {
    let table = &definition.table;
    if table.engine == ENGINE && !definition.recipe.before_rows.is_empty() {
        return Ok(definition.recipe.clone());
    }
    let (name, mut clauses) = (quote(&name_for(&table.name)), column_clauses(definition, ENGINE, type_for)?);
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
        let (unique, label) = (if index.unique { "UNIQUE " } else { "" }, quote(&in_file(&table.name, &label)));
        format!("CREATE {unique}INDEX {label} ON {name} ({columns})")
    });
    Ok(Recipe {
        needs: Vec::new(),
        before_rows: vec![format!("CREATE TABLE {name} ({clauses})")],
        after_rows: indexes.collect(),
    })
}
