//! The SQL text that engines have in common.

use trailgate_protocol::fault::Fault;
use trailgate_protocol::schema::{Definition, Kind};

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

/// The column clauses of a table that is created from a definition alone.
pub(crate) fn column_clauses(
    definition: &Definition,
    engine: &str,
    type_of: impl Fn(Kind) -> String,
) -> Result<String, Fault> {
    if let Some(column) = definition.unlogged_columns.first() {
        return Err(crate::binding::unlogged_column(&definition.table, column));
    }
    Ok(join(definition.table.columns.iter().enumerate(), ", ", |(index, column)| {
        let not_null = if definition.not_null.contains(&index) { " NOT NULL" } else { "" };
        let native = if definition.table.engine == engine { column.native_type.clone() } else { type_of(column.kind) };
        format!("{} {native}{not_null}", quote(&column.name))
    }))
}
