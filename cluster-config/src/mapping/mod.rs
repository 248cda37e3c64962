//! What a one-way flow makes of each table: which rows and columns it takes, and where they go.
//!
//! All of that happens on the source's node. The target's node is given tables that are already as it
//! is to have them, each with the [`Lineage`] that says where it came from.

mod define;
mod parse;
mod rows;
mod shape;

pub(crate) use parse::{KEYS, KEYS_UNFIT_FOR_PEERS};
pub use shape::Shaper;

use crate::expr::Expression;
use crate::selection::{Pattern, Selection};
use ring::{digest, hmac};
use secrecy::{ExposeSecret, SecretString};
use std::path::PathBuf;
use trailgate_protocol::column_rule::ColumnRule;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::SetAction;
use trailgate_protocol::schema::{Definition, Lineage, Table, TableName};

const LEAST_KEY_BYTES: usize = 16;

/// A flow's table sections. Those that name one table come first.
#[derive(Debug, Default)]
pub struct Mappings {
    /// A pattern has several where its table goes to several.
    sections: Vec<(Pattern, Vec<Rules>)>,
    /// As it is written, and the folder in which its `${file:}` is.
    hash_key: Option<(SecretString, PathBuf)>,
}

/// A column's name, which must be there unless its section has a wildcard.
#[derive(Debug, Clone)]
struct Named {
    name: String,
    is_required: bool,
}

#[derive(Debug, Clone, Default)]
struct Rules {
    /// A schema, if any, and a name. In each, `*` stands for the source's.
    target: Option<(Option<String>, String)>,
    filters: Vec<Expression>,
    /// Each is a list of the only columns to take.
    only: Vec<Vec<Named>>,
    exclude: Vec<Named>,
    rename: Vec<(Named, String)>,
    set: Vec<(String, Expression)>,
    key: Option<Vec<String>>,
    history: Option<bool>,
    old_values: Option<bool>,
    ignore: Option<Vec<SetAction>>,
    on_exists: Option<OnExists>,
    on_missing: Option<OnMissing>,
    columns: Vec<(Named, ColumnRule)>,
}

/// For an insert whose key the target has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum OnExists {
    #[default]
    Error,
    Overwrite,
    Keep,
}

/// For an update or a delete whose row the target lacks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum OnMissing {
    #[default]
    Error,
    Insert,
    Ignore,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Collisions {
    pub on_exists: OnExists,
    pub on_missing: OnMissing,
}

pub struct HashKey(hmac::Key);

/// One table of the source, to one of the target.
#[derive(Debug, Clone)]
pub struct Mapping {
    pub source: TableName,
    pub target: TableName,
    rules: Rules,
}

impl Named {
    fn is(&self, column: &str) -> bool {
        self.name.to_lowercase() == column.to_lowercase()
    }
}

impl Rules {
    fn takes(&self, column: &str) -> bool {
        let is_among = |names: &Vec<Named>| names.iter().any(|named| named.is(column));
        self.only.iter().all(is_among) && !is_among(&self.exclude)
    }

    /// Whatever leaves something out adds up. In all else these rules win over the `wider`.
    fn within(mut self, wider: &Rules) -> Self {
        let Rules {
            target,
            filters,
            only,
            exclude,
            rename,
            set,
            key,
            history,
            old_values,
            ignore,
            on_exists,
            on_missing,
            columns,
        } = wider.clone();
        self.filters.extend(filters);
        self.only.extend(only);
        self.exclude.extend(exclude);
        self.rename.extend(rename);
        self.columns.extend(columns);
        let is_new = |(name, _): &(String, _)| !self.set.iter().any(|(own, _)| own.eq_ignore_ascii_case(name));
        let set: Vec<_> = set.into_iter().filter(is_new).collect();
        self.set.extend(set);
        Self {
            target: self.target.or(target),
            key: self.key.or(key),
            history: self.history.or(history),
            old_values: self.old_values.or(old_values),
            ignore: self.ignore.or(ignore),
            on_exists: self.on_exists.or(on_exists),
            on_missing: self.on_missing.or(on_missing),
            ..self
        }
    }

    fn keeps_past_rows(&self) -> bool {
        self.history == Some(true) || self.ignore.iter().flatten().any(|action| *action == SetAction::Delete)
    }

    /// Whether an update or a delete must come with the whole old row.
    fn needs_old_rows(&self) -> bool {
        !self.filters.is_empty() || !self.set.is_empty() || self.key.is_some() || self.history == Some(true)
    }

    /// All that decides which rows and values the target gets. Empty if that is all of them, as they are.
    fn terms(&self) -> String {
        let lower = |named: &Named| named.name.to_lowercase();
        let mut terms: Vec<String> = self.filters.iter().map(|filter| format!("where {filter}")).collect();
        terms.extend(self.only.iter().map(|only| format!("only {:?}", only.iter().map(lower).collect::<Vec<_>>())));
        terms.extend(self.exclude.iter().map(|named| format!("exclude {:?}", lower(named))));
        terms.extend(self.rename.iter().map(|(named, to)| format!("rename {:?} {to:?}", lower(named))));
        terms.extend(self.set.iter().map(|(name, expression)| format!("set {name:?} {expression}")));
        terms.extend(self.key.iter().map(|key| format!("key {key:?}")));
        terms.extend((self.history == Some(true)).then(|| format!("history {}", self.old_values == Some(true))));
        terms.extend(self.ignore.iter().flatten().map(|action| format!("ignore {}", action.name())));
        terms.sort();
        terms.join("; ")
    }
}

impl Mappings {
    fn rules(&self) -> impl Iterator<Item = &Rules> {
        self.sections.iter().flat_map(|(_, rules)| rules)
    }

    pub fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        self.sections.iter().map(|(pattern, _)| pattern)
    }

    /// One for each table of the target that `source` goes to.
    pub fn of(&self, source: &TableName) -> Vec<Mapping> {
        let matching = || self.sections.iter().filter(|(pattern, _)| pattern.matches(source)).map(|(_, rules)| rules);
        let copy = |nth: usize| {
            let rules =
                matching().filter_map(|rules| rules.get(nth).or(rules.first())).fold(Rules::default(), Rules::within);
            let target = rules.target.as_ref().map_or(source.clone(), |(schema, name)| {
                let keeps_schema = schema.as_deref() == Some("*");
                let schema = schema.as_deref().map_or("public".into(), |schema| schema.replace('*', &source.schema));
                let in_default_schema = if keeps_schema { source.in_default_schema } else { schema == "public" };
                TableName { schema, name: name.replace('*', &source.name), in_default_schema }
            });
            Mapping { source: source.clone(), target, rules }
        };
        (0..matching().map(Vec::len).max().unwrap_or(1)).map(copy).collect()
    }

    /// The one that makes a table which the target's node has been given, if the file still has it.
    pub fn behind(&self, table: &Table) -> Option<Mapping> {
        self.of(table.source_name()).into_iter().find(|mapping| mapping.target == table.name)
    }

    /// Whether the source's node has anything to do to the table.
    pub fn touch(&self, source: &TableName) -> bool {
        let changes = |rules: &Rules| rules.target.is_some() || !rules.terms().is_empty();
        self.sections.iter().any(|(pattern, rules)| pattern.matches(source) && rules.iter().any(changes))
    }

    pub fn need_old_rows(&self, source: &TableName) -> bool {
        self.sections.iter().any(|(pattern, rules)| rules.iter().any(Rules::needs_old_rows) && pattern.matches(source))
    }

    /// Refuses a section that keeps something back from a table which is not there: it may be there under another name.
    pub fn check_guarded(&self, existing: &[TableName]) -> Result<(), Fault> {
        let guards = |rules: &Rules| {
            !(rules.filters.is_empty() && rules.only.is_empty() && rules.exclude.is_empty() && rules.set.is_empty())
        };
        let guarded =
            self.sections.iter().filter(|(_, rules)| rules.iter().any(guards)).map(|(pattern, _)| pattern.clone());
        Selection { tables: Some(guarded.collect()), except: Vec::new() }.check_names(existing)
    }

    /// The names that a section with a wildcard excludes, and that none of its tables has.
    pub fn idle_exclusions<'a>(&'a self, tables: &'a [Definition]) -> impl Iterator<Item = &'a str> {
        self.sections.iter().filter(|(pattern, _)| pattern.has_wildcard()).flat_map(move |(pattern, rules)| {
            let columns = move || {
                tables.iter().filter(move |own| pattern.matches(&own.table.name)).flat_map(|own| &own.table.columns)
            };
            let excluded = rules.iter().flat_map(|rules| &rules.exclude);
            excluded
                .filter(move |named| !columns().any(|column| named.is(&column.name)))
                .map(|named| named.name.as_str())
        })
    }

    pub fn keep_past_rows(&self) -> bool {
        self.rules().any(Rules::keeps_past_rows)
    }

    pub fn rename_tables(&self) -> bool {
        self.rules().any(|rules| rules.target.is_some())
    }

    /// Whether some row may be there already, or missing, with no error.
    pub fn allow_collisions(&self) -> bool {
        self.rules().any(|rules| rules.ignore.is_some() || rules.on_exists.is_some() || rules.on_missing.is_some())
    }

    /// Patterns for every name that a table may be given.
    pub(crate) fn new_names(&self) -> impl Iterator<Item = Pattern> {
        let targets = self.rules().filter_map(|rules| rules.target.as_ref());
        targets.map(|(schema, name)| Pattern::of_parts(schema.as_deref(), name))
    }

    /// The hash range that is taken of the tables which `pattern` matches.
    pub(crate) fn range(&self, pattern: &Pattern) -> Option<(String, u64)> {
        let covering = self.sections.iter().filter(|(own, rules)| own.covers(pattern) && rules.len() == 1);
        covering
            .flat_map(|(_, rules)| &rules[0].filters)
            .flat_map(Expression::conditions)
            .find_map(|condition| condition.range())
    }

    /// What both ends of a route must agree on.
    pub(crate) fn terms(&self) -> String {
        let each = self.sections.iter().flat_map(|(pattern, rules)| rules.iter().map(move |rules| (pattern, rules)));
        let changing = each.filter(|(_, rules)| rules.target.is_some() || !rules.terms().is_empty());
        changing
            .map(|(pattern, rules)| format!("; {} to {:?}: {}", pattern.as_str(), rules.target, rules.terms()))
            .collect()
    }

    /// Expands its variables, so call it only on the source's host.
    pub fn hash_key(&self) -> Result<Option<HashKey>, Fault> {
        let Some((text, folder)) = &self.hash_key else { return Ok(None) };
        let unusable = |cause: String| {
            Fault::definite("the flow's `hash_key` cannot be used")
                .cause(cause)
                .remedy("mend that on the source's host")
        };
        let key = crate::expand::expand(text.expose_secret(), folder, false)
            .map_err(|error| unusable(error.message().into()))?;
        match key.len() < LEAST_KEY_BYTES {
            true => Err(unusable(format!("it has fewer than {LEAST_KEY_BYTES} characters, and could be guessed"))),
            false => Ok(Some(HashKey(hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes())))),
        }
    }
}

impl Mapping {
    /// `None` for a table that goes as it is.
    pub fn lineage(&self) -> Option<Lineage> {
        let terms = self.rules.terms();
        let digest =
            (!terms.is_empty()).then(|| hex::encode(&digest::digest(&digest::SHA256, terms.as_bytes()).as_ref()[..16]));
        (digest.is_some() || self.target != self.source)
            .then(|| Lineage { source: self.source.clone(), shaping: digest })
    }

    pub fn is_history(&self) -> bool {
        self.rules.history == Some(true)
    }

    pub fn ignores(&self, action: SetAction) -> bool {
        self.rules.ignore.as_ref().is_some_and(|ignored| ignored.contains(&action))
    }

    /// The target has rows that the source no longer does, so no load may empty it.
    pub fn keeps_past_rows(&self) -> bool {
        self.rules.keeps_past_rows()
    }

    /// Leaving operations out makes some collisions ordinary.
    pub fn collisions(&self) -> Collisions {
        let ignores_any = |actions: [SetAction; 2]| actions.into_iter().any(|action| self.ignores(action));
        let exists =
            if ignores_any([SetAction::Update, SetAction::Delete]) { OnExists::Overwrite } else { OnExists::Error };
        let missing =
            if ignores_any([SetAction::Update, SetAction::Insert]) { OnMissing::Ignore } else { OnMissing::Error };
        match self.is_history() {
            true => Collisions::default(),
            false => Collisions {
                on_exists: self.rules.on_exists.unwrap_or(exists),
                on_missing: self.rules.on_missing.unwrap_or(missing),
            },
        }
    }

    /// They go by the target's names for its columns.
    pub fn column_rules(&self) -> Vec<ColumnRule> {
        self.rules.columns.iter().map(|(_, rule)| rule.clone()).collect()
    }
}
