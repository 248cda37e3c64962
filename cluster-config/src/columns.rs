//! The `column` keys of a one-way flow's tables.

use crate::error::ConfigError;
use crate::section::Section;
use crate::selection::Pattern;
use trailgate_protocol::column_rule::{ColumnRule, OnInvalid};
use trailgate_protocol::schema::TableName;

/// Those that name one table come first.
#[derive(Debug, Default)]
pub struct ColumnRules(Vec<(Pattern, Vec<ColumnRule>)>);

impl ColumnRules {
    pub fn of(&self, table: &TableName) -> Vec<ColumnRule> {
        let sections = self.0.iter().filter(|(pattern, _)| pattern.matches(table));
        sections.flat_map(|(_, rules)| rules.iter().cloned()).collect()
    }

    pub fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        self.0.iter().map(|(pattern, _)| pattern)
    }

    /// The columns that sections without a wildcard name for `table`, which it must therefore have.
    pub fn named_for(&self, table: &TableName) -> impl Iterator<Item = &str> {
        let sections = self.0.iter().filter(|(pattern, _)| !pattern.has_wildcard() && pattern.matches(table));
        sections.flat_map(|(_, rules)| rules).map(|rule| rule.column.as_str())
    }

    pub(crate) fn parse(flow: &Section<'_>) -> Result<Self, ConfigError> {
        let mut tables = Vec::new();
        for (name, table) in flow.named_sections("table")? {
            table.refuse(&["conflict", "delta"], "has no use without `peers`")?;
            table.allow(&["column"], crate::plan::MAPPING_KEYS)?;
            let pattern = Pattern::parse(&name).map_err(|error| flow.source.locate(error, &table.span))?;
            let rules = table.named_sections("column")?.into_iter().map(|(column, section)| rule(column, &section));
            tables.push((pattern, rules.collect::<Result<_, _>>()?));
        }
        tables.sort_by_key(|(pattern, _)| pattern.has_wildcard());
        Ok(Self(tables))
    }
}

fn rule(column: String, section: &Section<'_>) -> Result<ColumnRule, ConfigError> {
    section.allow(&["type", "on_invalid"], &[])?;
    let native_type = section.text("type")?;
    let is_plain = |c: char| c.is_alphanumeric() || " _.,()[]".contains(c);
    if let Some(odd) = native_type.as_ref().filter(|text| text.value.is_empty() || !text.value.chars().all(is_plain)) {
        return Err(section.source.error(&odd.span, "this is not the name of a type", "write it like \"varchar(40)\""));
    }
    let words = [("stop", &OnInvalid::Stop), ("null", &OnInvalid::Null), ("cut", &OnInvalid::Cut)];
    let on_invalid = match section.section("on_invalid") {
        Ok(Some(given)) => {
            given.allow(&["value"], &[])?;
            OnInvalid::Value(given.text("value")?.ok_or_else(|| given.missing("value", "\"1970-01-01\""))?.value)
        }
        _ => section.choice("on_invalid", &words, &[])?.cloned().unwrap_or_default(),
    };
    Ok(ColumnRule { column, native_type: native_type.map(|text| text.value), on_invalid })
}
