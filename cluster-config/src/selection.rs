//! Which tables a flow takes.

use crate::error::{ConfigError, likely_spelling};
use std::fmt;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::schema::TableName;
use wildmatch::WildMatch;

#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// When unset, every table.
    pub tables: Option<Vec<Pattern>>,
    pub except: Vec<Pattern>,
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |patterns: &[Pattern]| patterns.iter().map(Pattern::as_str).collect::<Vec<_>>().join(", ");
        f.write_str(&self.tables.as_deref().map_or("every table".into(), list))?;
        if self.except.is_empty() { Ok(()) } else { write!(f, " except {}", list(&self.except)) }
    }
}

impl Selection {
    pub fn includes(&self, table: &TableName) -> bool {
        let any = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(table));
        self.tables.as_deref().is_none_or(any) && !any(&self.except)
    }

    /// Refuses a table that is asked for by name but is not among `existing`: most likely it is misspelt.
    pub fn check_names(&self, existing: &[TableName]) -> Result<(), Fault> {
        let named = self.tables.iter().flatten().filter(|pattern| !pattern.has_wildcard);
        let Some(missing) = named.into_iter().find(|pattern| !existing.iter().any(|table| pattern.matches(table)))
        else {
            return Ok(());
        };
        let spell = |table: &TableName| match missing.schema.is_none() && table.in_default_schema {
            true => table.name.clone(),
            false => table.to_string(),
        };
        let remedy = match likely_spelling(&missing.text, &existing.iter().map(spell).collect::<Vec<_>>()) {
            Some(likely) => format!("correct `tables`: did you mean {likely}?"),
            None => "create it, or take it out of `tables`".into(),
        };
        Err(Fault::definite("the source has no such table").table(&missing.text).remedy(remedy))
    }
}

/// `name` or `schema.name`. A part matches in any letter case and may hold `*` and `?`, unless it is in
/// double quotes. A bare name is in the default schema.
#[derive(Debug, Clone)]
pub struct Pattern {
    text: String,
    schema: Option<Part>,
    name: Part,
    has_wildcard: bool,
}

#[derive(Debug, Clone)]
enum Part {
    Exact(String),
    Loose(WildMatch),
}

impl Part {
    fn matches(&self, name: &str) -> bool {
        match self {
            Part::Exact(exact) => exact == name,
            Part::Loose(pattern) => pattern.matches(name),
        }
    }
}

impl Pattern {
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        let (mut in_quotes, mut has_wildcard) = (false, false);
        let is_separator = |c: char| {
            in_quotes ^= c == '"';
            c == '.' && !in_quotes
        };
        let part = |part: &str| match part.trim().strip_prefix('"') {
            Some(quoted) => Some(Part::Exact(quoted.strip_suffix('"')?.replace("\"\"", "\""))),
            None => {
                has_wildcard |= part.contains(['*', '?']);
                let is_name = !part.trim().is_empty() && !part.contains(['"', ',']);
                is_name.then(|| Part::Loose(WildMatch::new_case_insensitive(part.trim())))
            }
        };
        let mut parts = text.split(is_separator).map(part).collect::<Option<Vec<_>>>().unwrap_or_default();
        match (parts.pop(), parts.pop(), parts.is_empty()) {
            (Some(name), schema, true) => Ok(Self { text: text.into(), schema, name, has_wildcard }),
            _ => Err(ConfigError::new(
                "this does not name a table",
                "write `orders`, `sales.*` or `\"Odd.Name\"`, with each table in a string of its own",
            )),
        }
    }

    pub fn matches(&self, table: &TableName) -> bool {
        self.schema.as_ref().map_or(table.in_default_schema, |schema| schema.matches(&table.schema))
            && self.name.matches(&table.name)
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}
