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

/// What engines call their default schemas.
const DEFAULT_SCHEMAS: [&str; 2] = ["public", "main"];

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

    /// False only if no table can be in both.
    pub(crate) fn may_overlap(&self, other: &Selection) -> bool {
        let every = [Pattern::every()];
        let is_left_out = |pattern: &Pattern| self.except.iter().chain(&other.except).any(|out| out.covers(pattern));
        let [ours, theirs] = [self, other].map(|selection| selection.tables.as_deref().unwrap_or(&every));
        let theirs: Vec<&Pattern> = theirs.iter().filter(|pattern| !is_left_out(pattern)).collect();
        ours.iter().filter(|pattern| !is_left_out(pattern)).any(|a| theirs.iter().any(|b| a.may_overlap(b)))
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
            Some(likely) => format!("correct the cluster file: did you mean {likely}?"),
            None => "create it, or take it out of the cluster file".into(),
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
    /// `public` stands for any engine's default schema.
    is_portable: bool,
}

const WILDCARDS: [char; 2] = ['*', '?'];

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

    /// Two wildcards are taken to overlap unless their fixed starts or ends rule it out.
    fn may_overlap(&self, other: &Part) -> bool {
        let (a, b) = match (self, other) {
            (Part::Exact(name), part) | (part, Part::Exact(name)) => return part.matches(name),
            (Part::Loose(a), Part::Loose(b)) => (a.pattern().to_lowercase(), b.pattern().to_lowercase()),
        };
        if !a.contains(WILDCARDS) || !b.contains(WILDCARDS) {
            return self.matches(&b) || other.matches(&a);
        }
        let ends = |text: &str| {
            let start: String = text.split(WILDCARDS).take(1).collect();
            (start, text.rsplit(WILDCARDS).take(1).collect::<String>())
        };
        let ((a_start, a_end), (b_start, b_end)) = (ends(&a), ends(&b));
        (a_start.starts_with(&b_start) || b_start.starts_with(&a_start))
            && (a_end.ends_with(&b_end) || b_end.ends_with(&a_end))
    }

    /// Whether this is sure to match every name that `other` does.
    fn covers(&self, other: &Part) -> bool {
        match (self, other) {
            (_, Part::Exact(name)) => self.matches(name),
            (Part::Exact(_), Part::Loose(_)) => false,
            (Part::Loose(own), Part::Loose(theirs)) => {
                own.matches(&theirs.pattern()) && !(own.pattern().contains('?') && theirs.pattern().contains('*'))
            }
        }
    }
}

/// The parts of a name with dots between them, and whether each is in double quotes.
pub(crate) fn name_parts(text: &str) -> Option<Vec<(String, bool)>> {
    let mut in_quotes = false;
    let is_separator = |c: char| {
        in_quotes ^= c == '"';
        c == '.' && !in_quotes
    };
    let part = |part: &str| match part.trim().strip_prefix('"') {
        Some(quoted) => Some((quoted.strip_suffix('"')?.replace("\"\"", "\""), true)),
        None => (!part.trim().is_empty() && !part.contains(['"', ','])).then(|| (part.trim().into(), false)),
    };
    text.split(is_separator).map(part).collect()
}

impl Pattern {
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        let parts = name_parts(text).unwrap_or_default();
        let has_wildcard = parts.iter().any(|(part, is_quoted)| !is_quoted && part.contains(WILDCARDS));
        let part = |(part, is_quoted): (String, bool)| {
            if is_quoted { Part::Exact(part) } else { Part::Loose(WildMatch::new_case_insensitive(&part)) }
        };
        let mut parts: Vec<Part> = parts.into_iter().map(part).collect();
        match (parts.pop(), parts.pop(), parts.is_empty()) {
            (Some(name), schema, true) => {
                Ok(Self { text: text.into(), schema, name, has_wildcard, is_portable: false })
            }
            _ => Err(ConfigError::new(
                "this does not name a table",
                "write `orders`, `sales.*` or `\"Odd.Name\"`, with each table in a string of its own",
            )),
        }
    }

    pub(crate) fn of_parts(schema: Option<&str>, name: &str) -> Self {
        let loose = |part: &str| Part::Loose(WildMatch::new_case_insensitive(part));
        Self { text: name.into(), schema: schema.map(loose), name: loose(name), has_wildcard: true, is_portable: false }
    }

    pub fn matches(&self, table: &TableName) -> bool {
        let schema = if self.is_portable && table.in_default_schema { DEFAULT_SCHEMAS[0] } else { &table.schema };
        self.schema.as_ref().map_or(table.in_default_schema, |part| part.matches(schema))
            && self.name.matches(&table.name)
    }

    /// For peers, where one pattern must find the same table on every engine.
    pub fn portable(mut self) -> Self {
        self.schema.take_if(|schema| matches!(schema, Part::Loose(name) if name.pattern() == DEFAULT_SCHEMAS[1]));
        Self { is_portable: true, ..self }
    }

    pub(crate) fn every() -> Self {
        Self::of_parts(Some("*"), "*")
    }

    fn may_be_in_default_schema(&self) -> bool {
        self.schema.as_ref().is_none_or(|schema| DEFAULT_SCHEMAS.iter().any(|default| schema.matches(default)))
    }

    pub(crate) fn may_overlap(&self, other: &Pattern) -> bool {
        let same_schema = self.schema.as_ref().zip(other.schema.as_ref()).is_some_and(|(a, b)| a.may_overlap(b));
        (same_schema || (self.may_be_in_default_schema() && other.may_be_in_default_schema()))
            && self.name.may_overlap(&other.name)
    }

    pub(crate) fn covers(&self, other: &Pattern) -> bool {
        let is_default = |schema: &Part| {
            DEFAULT_SCHEMAS.iter().any(|default| matches!(schema, Part::Loose(name) if name.pattern() == *default))
        };
        let covers_schema = match (&self.schema, &other.schema) {
            (Some(own), Some(theirs)) => own.covers(theirs),
            (_, None) => self.may_be_in_default_schema(),
            (None, Some(theirs)) => is_default(theirs),
        };
        covers_schema && self.name.covers(&other.name)
    }

    /// The same name in any schema, if this has a wildcard and names none.
    pub(crate) fn in_every_schema(&self) -> Option<Self> {
        (self.has_wildcard && self.schema.is_none()).then(|| Self { schema: Self::every().schema, ..self.clone() })
    }

    pub(crate) fn has_wildcard(&self) -> bool {
        self.has_wildcard
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}
