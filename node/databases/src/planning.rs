//! The columns of a table that is created from a definition alone, and the defaults that any engine can have.

use crate::TargetScope;
use crate::binding::{check_rules, unlogged_column};
use trailgate_protocol::column_rule::{ColumnRule, OnInvalid};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::row::Cell;
use trailgate_protocol::schema::{Column, Definition, Kind, Preset};
use trailgate_protocol::value::Value;

pub(crate) struct Planned<'d> {
    pub source: &'d Column,
    pub native_type: String,
    pub not_null: bool,
    pub preset: Option<Preset>,
    pub is_counter: bool,
}

fn shapes_column(rule: &ColumnRule) -> bool {
    rule.native_type.is_some() || rule.on_invalid == OnInvalid::Null
}

/// Whether `engine` can create the table with the source's own statements.
pub(crate) fn is_copied(definition: &Definition, engine: &str, scope: &TargetScope) -> bool {
    let has_rules = scope.rules(&definition.table).iter().any(shapes_column);
    definition.table.engine == engine && !definition.recipe.before_rows.is_empty() && !has_rules
}

/// `type_of` is asked for the columns, by index, that neither a rule nor the source's engine gives a type.
pub(crate) fn plan<'d>(
    definition: &'d Definition,
    engine: &str,
    scope: &TargetScope,
    mut type_of: impl FnMut(usize) -> String,
) -> Result<Vec<Planned<'d>>, Fault> {
    let (table, rules) = (&definition.table, scope.rules(&definition.table));
    if let Some(column) = definition.unlogged_columns.first() {
        return Err(unlogged_column(table, column));
    }
    check_rules(table, &rules)?;
    let planned = table.columns.iter().zip(rules).enumerate().map(|(index, (source, rule))| {
        let traits = definition.traits.get(index).filter(|_| rule.native_type.is_none()).cloned().unwrap_or_default();
        let own = || {
            if table.engine == engine && !source.is_computed() { source.native_type.clone() } else { type_of(index) }
        };
        Planned {
            source,
            not_null: definition.not_null.contains(&index) && rule.on_invalid != OnInvalid::Null,
            native_type: rule.native_type.unwrap_or_else(own),
            preset: traits.preset.and_then(|preset| portable(preset, source.kind)),
            is_counter: traits.is_counter && matches!(source.kind, Kind::Integer { .. }),
        }
    });
    Ok(planned.collect())
}

/// For an engine that takes names in any letter case for the same.
pub(crate) fn check_distinct_names(definition: &Definition) -> Result<(), Fault> {
    let mut seen = std::collections::HashSet::new();
    match definition.table.columns.iter().find(|column| !seen.insert(column.name.to_lowercase())) {
        Some(twin) => {
            Err(Fault::definite("two columns differ only in letter case, which the target does not tell apart")
                .table(&definition.table.name)
                .column(&twin.name)
                .remedy("rename one on the source, or leave the table out with `except`"))
        }
        None => Ok(()),
    }
}

fn portable(preset: Preset, kind: Kind) -> Option<Preset> {
    let Preset::Value(text) = &preset else {
        return matches!(kind, Kind::Timestamp { .. } | Kind::Instant { .. }).then_some(preset);
    };
    let value = Value::read(Cell::Text(text.as_bytes()), kind).fit(kind).ok()?;
    let is_special =
        matches!(text.trim_start_matches('-').to_lowercase().as_str(), "nan" | "infinity") || text.ends_with(" BC");
    match (kind, value) {
        (Kind::Boolean, Value::Integer(number)) => Some(Preset::Value(number.to_string())),
        (Kind::Bytes | Kind::Any, _) => None,
        (Kind::Text { .. }, _) => (!text.contains('\0')).then_some(preset),
        _ => (!is_special).then_some(preset),
    }
}

/// Reads a default as standard SQL writes it. Any cast after it is to the column's own type.
pub(crate) fn read_preset(sql: &str) -> Option<Preset> {
    let is_cast =
        |rest: &str| rest.is_empty() || (rest.starts_with("::") && !rest.contains(['\'', '|', '+', '-', '*', '/']));
    let sql = sql.strip_prefix('(').and_then(|inner| inner.strip_suffix(')')).unwrap_or(sql).trim();
    if let Some((text, rest)) = sql.strip_prefix('\'').and_then(|quoted| quoted.rsplit_once('\'')) {
        return (is_cast(rest) && !text.replace("''", "").contains('\''))
            .then(|| Preset::Value(text.replace("''", "'")));
    }
    let word = sql.to_lowercase();
    match word.trim_end_matches(|c: char| c.is_ascii_digit() || "()".contains(c)) {
        "now" | "current_timestamp" | "localtimestamp" | "datetime('now'" => Some(Preset::Now),
        "true" | "false" => Some(Preset::Value(word)),
        _ => word.parse::<f64>().is_ok_and(f64::is_finite).then_some(Preset::Value(word)),
    }
}
