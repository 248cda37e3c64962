//! Creates a table from a definition, where the source's own statements will not do.

use super::types::type_for;
use super::{DEFAULT_SCHEMA, ENGINE, qualified};
use crate::sql::{column_clauses, column_names, quote};
use postgres_protocol::escape::escape_literal;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::schema::{Definition, Need, Recipe, TableName};

/// The server cuts longer names short, without an error.
const MAX_NAME_BYTES: usize = 63;

pub(super) fn schema_for(table: &TableName) -> &str {
    if table.in_default_schema { DEFAULT_SCHEMA } else { &table.schema }
}

pub(super) fn recipe(definition: &Definition) -> Result<Recipe, Fault> {
    let table = &definition.table;
    if table.engine == ENGINE && !definition.recipe.before_rows.is_empty() {
        return Ok(definition.recipe.clone());
    }
    let mut names = table.columns.iter().map(|column| &column.name).chain([&table.name.name, &table.name.schema]);
    if let Some(long) = names.find(|name| name.len() > MAX_NAME_BYTES) {
        return Err(Fault::definite("a name is too long for PostgreSQL")
            .table(&table.name)
            .cause(format!("{long} has more than {MAX_NAME_BYTES} bytes"))
            .remedy("shorten it on the source, or leave the table out with `except`"));
    }
    let (schema, name) = (quote(schema_for(&table.name)), qualified(schema_for(&table.name), &table.name.name));
    let mut after_rows = Vec::new();
    if !definition.primary_key.is_empty() {
        after_rows.push(format!(
            "ALTER TABLE {name} ADD PRIMARY KEY ({})",
            column_names(definition, &definition.primary_key)
        ));
    }
    for index in &definition.indexes {
        let unique = if index.unique { "UNIQUE " } else { "" };
        let label =
            if (1..=MAX_NAME_BYTES).contains(&index.name.len()) { quote(&index.name) + " " } else { String::new() };
        after_rows
            .push(format!("CREATE {unique}INDEX {label}ON {name} ({})", column_names(definition, &index.columns)));
    }
    let exists = format!("SELECT to_regnamespace({}) IS NOT NULL", escape_literal(&schema));
    let types = definition.recipe.needs.iter().filter(|_| table.engine == ENGINE).cloned();
    Ok(Recipe {
        needs: [Need { exists, create: format!("CREATE SCHEMA {schema}") }].into_iter().chain(types).collect(),
        before_rows: vec![format!("CREATE TABLE {name} ({})", column_clauses(definition, ENGINE, type_for)?)],
        after_rows,
    })
}
