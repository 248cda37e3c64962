//! Compiles a mapping for a table as the source describes it.

use super::{HashKey, Mapping};
use crate::error::likely_spelling;
use crate::expr::{Compiled, Expression, Fact, Scope};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::schema::{Column, Kind, Table};

const HISTORY_COLUMNS: [(&str, Fact); 4] = [
    ("change_operation", Fact::Operation),
    ("change_position", Fact::Position),
    ("change_order", Fact::Order),
    ("change_time", Fact::Time),
];

/// Where a column of the target gets its values.
pub(super) enum Output {
    Copied(usize),
    Computed(Compiled),
    /// In a history: what another output was before the change.
    Before(usize),
}

/// Makes a source's rows into a target's.
pub struct Shaper {
    /// As the target is to have it, but for its cascades.
    pub table: Table,
    pub mapping: Mapping,
    pub(super) filters: Vec<Compiled>,
    /// The columns of the source that choose its hash range.
    pub(super) hashed: Vec<usize>,
    pub(super) outputs: Vec<Output>,
    /// The rules read more of the old row than the log would hold unasked.
    pub(super) needs_old_rows: bool,
}

pub(super) fn unfit(source: &Table, what: &str, column: &str, remedy: &str) -> Fault {
    let fault = Fault::definite(what).table(&source.name).remedy(format!("{remedy}, and restart the nodes"));
    if column.is_empty() { fault } else { fault.column(column) }
}

pub(super) fn no_such_column(source: &Table, among: &Table, name: &str, whose: &str) -> Fault {
    let names: Vec<String> = among.columns.iter().map(|column| column.name.clone()).collect();
    let likely = likely_spelling(name, &names).map(|likely| format!(" (did you mean {likely}?)")).unwrap_or_default();
    unfit(source, &format!("the {whose} has no such column"), name, &format!("correct the cluster file{likely}"))
}

impl Mapping {
    /// An excluded column that is misspelt, or has been renamed on the source, would go through.
    fn check_names(&self, source: &Table) -> Result<(), Fault> {
        let rules = &self.rules;
        let mut all =
            rules.only.iter().flatten().chain(&rules.exclude).chain(rules.rename.iter().map(|(from, _)| from));
        let missing =
            all.find(|named| named.is_required && !source.columns.iter().any(|column| named.is(&column.name)));
        missing.map_or(Ok(()), |named| Err(no_such_column(source, source, &named.name, "source")))
    }

    /// The columns that go as they are, in the source's order.
    fn copied(&self, source: &Table) -> Vec<(Column, Output)> {
        let renamed = |(index, column): (usize, &Column)| {
            let name =
                self.rules.rename.iter().find(|(from, _)| from.is(&column.name)).map_or(&column.name, |(_, to)| to);
            (Column { name: name.clone(), ..column.clone() }, Output::Copied(index))
        };
        source.columns.iter().enumerate().filter(|(_, column)| self.rules.takes(&column.name)).map(renamed).collect()
    }

    /// `set` replaces the column that has its name, under either of that one's names, or else adds one.
    fn add_computed(
        &self,
        scope: &Scope<'_>,
        key: Option<&HashKey>,
        outputs: &mut Vec<(Column, Output)>,
    ) -> Result<(), Fault> {
        for (name, expression) in &self.rules.set {
            let (compiled, source) = (expression.compile(scope, false)?, scope.table);
            let by_old_name = || {
                outputs.iter().position(
                    |(_, output)| matches!(output, Output::Copied(index) if source.column(name) == Some(*index)),
                )
            };
            let replaced =
                outputs.iter().position(|(column, _)| column.name.eq_ignore_ascii_case(name)).or_else(by_old_name);
            let name = replaced.map_or(name, |at| &outputs[at].0.name).clone();
            let made = match (compiled.column(), compiled.kind, replaced) {
                (Some((index, false)), ..) => (Column { name, ..source.columns[index].clone() }, Output::Copied(index)),
                (_, Some(kind), _) => {
                    // With another key the column reads as changed, so old hashes are never mixed with new.
                    let tag = key.filter(|_| compiled.uses.hash_key).map(|key| ring::hmac::sign(&key.0, b"\0tag"));
                    let note = tag.map(|tag| format!(" with the hash key {}", hex::encode(&tag.as_ref()[..3])));
                    (Column::computed(name, kind, &note.unwrap_or_default()), Output::Computed(compiled))
                }
                (_, None, Some(at)) => (outputs[at].0.clone(), Output::Computed(compiled)),
                (_, None, None) => {
                    return Err(expression.refuse(
                        &source.name,
                        "NULL",
                        "a new column needs a type; write CAST(NULL AS text)",
                    ));
                }
            };
            match replaced {
                Some(at) => outputs[at] = made,
                None => outputs.push(made),
            }
        }
        Ok(())
    }

    fn key(&self, source: &Table, shaped: &Table, outputs: &[Output]) -> Result<Vec<usize>, Fault> {
        let carrying = |index: usize| {
            let renamed = self.rules.rename.iter().find(|(from, _)| source.column(&from.name) == Some(index));
            let is_kept = |at: &usize| match &outputs[*at] {
                Output::Copied(own) => *own == index,
                // Any other function may give two keys one value.
                Output::Computed(compiled) => compiled.hashed_column() == Some(index),
                Output::Before(_) => false,
            };
            shaped.column(renamed.map_or(&source.columns[index].name, |(_, to)| to)).filter(is_kept).ok_or_else(|| {
                unfit(
                    source,
                    "a column of the key is left out or replaced",
                    &source.columns[index].name,
                    "keep it, or name the target's `key`",
                )
            })
        };
        let named = |name: &String| {
            let by_old_name = || source.column(name).and_then(|index| carrying(index).ok());
            shaped.column(name).or_else(by_old_name).ok_or_else(|| no_such_column(source, shaped, name, "target"))
        };
        match &self.rules.key {
            Some(_) if self.is_history() => Err(unfit(source, "a history has no key", "", "remove `key`")),
            None if self.is_history() => Ok(Vec::new()),
            Some(names) => names.iter().map(named).collect(),
            None => source.key.iter().map(|&index| carrying(index)).collect(),
        }
    }

    /// `database` is the cluster's name for the source.
    pub fn compile(&self, source: &Table, database: &str, hash_key: Option<&HashKey>) -> Result<Shaper, Fault> {
        let (rules, scope) =
            (&self.rules, Scope { table: source, source: database, hash_key: hash_key.map(|key| &key.0) });
        self.check_names(source)?;
        let (mut filters, mut hashed) = (Vec::new(), Vec::new());
        for filter in rules.filters.iter().flat_map(Expression::conditions) {
            let compiled = filter.compile(&scope, true)?;
            if compiled.uses.change && !self.is_history() {
                let how = "only a history may choose by old values or by the change, since a copy would lose track of its rows";
                return Err(filter.refuse(&source.name, &filter.to_string(), how));
            }
            hashed.extend(compiled.uses.columns.iter().filter(|_| filter.range().is_some()));
            filters.push(compiled);
        }
        let mut outputs = self.copied(source);
        self.add_computed(&scope, hash_key, &mut outputs)?;
        if outputs.is_empty() {
            return Err(unfit(source, "no column is left", "", "keep one, or leave the table out with `except`"));
        }
        if self.is_history() {
            let before = |(at, (column, _)): (usize, &(Column, _))| {
                (Column { name: format!("old_{}", column.name), ..column.clone() }, Output::Before(at))
            };
            let befores: Vec<_> =
                outputs.iter().enumerate().filter(|_| rules.old_values == Some(true)).map(before).collect();
            let facts = HISTORY_COLUMNS.map(|(name, fact)| (name, Compiled::fact(fact)));
            let facts = facts.map(|(name, fact)| {
                (Column::computed(name.into(), fact.kind.unwrap_or(Kind::Any), ""), Output::Computed(fact))
            });
            outputs.extend(befores.into_iter().chain(facts));
        } else if rules.old_values == Some(true) && rules.history.is_none() {
            return Err(unfit(source, "`old_values` has no use without `history`", "", "add history = true"));
        }
        let (columns, outputs): (Vec<Column>, Vec<Output>) = outputs.into_iter().unzip();
        if let Some((_, twin)) =
            columns.iter().enumerate().find(|(nth, own)| columns[..*nth].iter().any(|other| other.name == own.name))
        {
            return Err(unfit(source, "two columns would have one name", &twin.name, "give one another with `rename`"));
        }
        let mut table = Table {
            engine: source.engine.clone(),
            columns,
            lineage: self.lineage(),
            ..Table::named(self.target.clone())
        };
        table.key = self.key(source, &table, &outputs)?;
        table.key.sort_unstable();
        table.key.dedup();
        Ok(Shaper { table, mapping: self.clone(), filters, hashed, outputs, needs_old_rows: rules.needs_old_rows() })
    }
}

impl Shaper {
    /// The first of the target's columns that holds the source's column as it is.
    pub(super) fn place_of(&self, index: usize) -> Option<usize> {
        self.outputs.iter().position(|output| matches!(output, Output::Copied(own) if *own == index))
    }

    /// The target's name for a column that it has as it is.
    pub fn name_of(&self, source: &Table, name: &str) -> Option<&str> {
        Some(&self.table.columns[self.place_of(source.column(name)?)?].name)
    }

    /// Whether one key of the target could be in one hash range now and in another later.
    pub fn may_change_range(&self) -> bool {
        let is_in_key = |index: &usize| self.place_of(*index).is_some_and(|at| self.table.key.contains(&at));
        !self.table.key.is_empty() && !self.hashed.iter().all(is_in_key)
    }

    pub fn filters_rows(&self) -> bool {
        !self.filters.is_empty()
    }

    /// Whether an expression reads the source's column.
    pub fn reads(&self, index: usize) -> bool {
        let computed = self
            .outputs
            .iter()
            .filter_map(|output| if let Output::Computed(compiled) = output { Some(compiled) } else { None });
        computed.chain(&self.filters).any(|compiled| compiled.uses.columns.contains(&index))
    }
}
