//! The SQL text that engines have in common.

use trailgate_protocol::schema::{Definition, TableName};

pub(crate) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Standard SQL, in which a backslash is no escape.
pub(crate) fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub(crate) fn join<T>(items: impl IntoIterator<Item = T>, separator: &str, each: impl FnMut(T) -> String) -> String {
    items.into_iter().map(each).collect::<Vec<_>>().join(separator)
}

pub(crate) fn column_names(definition: &Definition, columns: &[usize]) -> String {
    join(columns.iter().filter_map(|&index| definition.table.columns.get(index)), ", ", |column| quote(&column.name))
}

/// For an engine with one schema to a database, any other becomes part of the name.
pub(crate) fn flat_name(table: &TableName, name: &str) -> String {
    if table.in_default_schema { name.into() } else { format!("{}_{name}", table.schema) }
}
