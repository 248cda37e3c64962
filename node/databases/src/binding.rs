//! Matches a source table's columns to a target's, by name, and says which values need fitting.

use crate::TargetScope;
use std::sync::Once;
use trailgate_protocol::column_rule::{ColumnRule, OnInvalid};
use trailgate_protocol::fault::{Fault, printable};
use trailgate_protocol::fold::Folding;
use trailgate_protocol::row::Cell;
use trailgate_protocol::schema::{Column, Definition, Kind, Table};
use trailgate_protocol::value::{Misfit, Value};

/// `E` is what the engine needs to know to write the column.
#[derive(Debug, Clone)]
pub(crate) struct TargetColumn<E> {
    pub column: Column,
    /// The target computes it, so it is never written.
    pub generated: bool,
    /// An insert must give it a value.
    pub required: bool,
    pub engine: E,
}

#[derive(Debug)]
pub(crate) struct Binding<E> {
    pub table: Table,
    /// One for each of the source's columns, in the source's order.
    pub columns: Vec<TargetColumn<E>>,
    /// The column has the same type on both sides, so its cells pass as they are.
    pub same_type: Vec<bool>,
    has_own_columns: bool,
    rules: Vec<ColumnRule>,
    /// For each column: says once that its rule has been used.
    replaced: Vec<Once>,
}

/// The one of `names` that is `wanted`, or else the only one that is but for letter case.
pub(crate) fn find_name<'n>(names: impl Iterator<Item = &'n str> + Clone, wanted: &str) -> Option<usize> {
    names.clone().position(|name| name == wanted).or_else(|| {
        let mut alike = names.enumerate().filter(|(_, name)| name.eq_ignore_ascii_case(wanted));
        alike.next().filter(|_| alike.next().is_none()).map(|(index, _)| index)
    })
}

pub(crate) fn unlogged_column(table: &Table, column: &str) -> Fault {
    Fault::definite("the source's log does not carry a generated column")
        .table(&table.name)
        .column(column)
        .remedy("create the target table yourself, with the column generated there too or without it; or list the others in `columns`")
}

pub(crate) fn check_rules(table: &Table, rules: &[ColumnRule]) -> Result<(), Fault> {
    match table.key.iter().find(|&&column| rules[column].on_invalid != OnInvalid::Stop) {
        Some(&column) => Err(Fault::definite("`on_invalid` on a key column could make two rows into one")
            .table(&table.name)
            .column(&table.columns[column].name)
            .remedy("remove it, and give the column a `type` that holds every value")),
        None => Ok(()),
    }
}

impl<E: Clone> Binding<E> {
    pub fn new(table: &Table, engine: &str, target: &[TargetColumn<E>], scope: &TargetScope) -> Result<Self, Fault> {
        let mismatch = |column: &str, cause: String, remedy: &str| {
            Fault::definite("the target table does not match the source's")
                .table(&table.name)
                .column(column)
                .cause(cause)
                .remedy(remedy)
        };
        let (mut columns, mut same_type, mut used) = (Vec::new(), Vec::new(), vec![false; target.len()]);
        let rules = scope.rules(table);
        check_rules(table, &rules)?;
        for (source, rule) in table.columns.iter().zip(&rules) {
            let found = find_name(target.iter().map(|target| target.column.name.as_str()), &source.name);
            let Some(index) = found.filter(|&index| !std::mem::replace(&mut used[index], true)) else {
                return Err(mismatch(&source.name, "the target has no such column".into(), "add it on the target"));
            };
            let found = &target[index].column;
            let same = table.engine == engine && found.native_type == source.native_type && found.kind == source.kind;
            // Another engine's peer holds such values as the text that this engine gave it.
            let is_sent_back =
                scope.group.is_some() && table.engine != engine && matches!(source.kind, Kind::Text { .. });
            let is_interval = matches!(source.kind, Kind::Duration { .. }) && found.native_type == "interval";
            if !same && found.kind == Kind::Opaque && !is_sent_back && !is_interval && rule.native_type.is_none() {
                let cause = format!("{} may not be stored exactly as {}", source.native_type, found.native_type);
                return Err(mismatch(
                    &source.name,
                    cause,
                    "give the target's column the source's type, or a text type",
                ));
            }
            columns.push(target[index].clone());
            same_type.push(same);
        }
        let own: Vec<_> = target.iter().zip(used).filter(|(column, used)| !used && !column.generated).collect();
        if let Some((unfilled, _)) = own.iter().find(|(column, _)| column.required) {
            let cause = "the source has no such column, and the target's is NOT NULL with no default".into();
            return Err(mismatch(&unfilled.column.name, cause, "give it a default, or let it be NULL"));
        }
        // A winning row replaces the other whole, so peers must have the same columns.
        if let Some((own, _)) = own.first().filter(|_| scope.group.is_some()) {
            return Err(mismatch(
                &own.column.name,
                "the other peer has no such column".into(),
                "give the table the same columns on every peer",
            ));
        }
        Ok(Self {
            table: table.clone(),
            columns,
            same_type,
            has_own_columns: !own.is_empty(),
            replaced: rules.iter().map(|_| Once::new()).collect(),
            rules,
        })
    }

    /// Refuses a target that could not take `definition`'s rows.
    pub fn check(
        definition: &Definition,
        engine: &str,
        target: &[TargetColumn<E>],
        scope: &TargetScope,
    ) -> Result<Self, Fault> {
        let is_stored =
            |name: &&String| target.iter().any(|t| !t.generated && t.column.name.eq_ignore_ascii_case(name));
        match definition.unlogged_columns.iter().find(is_stored) {
            Some(column) => Err(unlogged_column(&definition.table, column)),
            None => Self::new(&definition.table, engine, target, scope),
        }
    }

    pub fn folding(&self) -> Folding {
        match (self.table.key.is_empty(), self.has_own_columns) {
            (false, _) => Folding::ByKey(self.table.key.clone()),
            (true, false) => Folding::Multiset,
            // As a delete and an insert, an update would lose the columns that only the target has.
            (true, true) => Folding::Inserts,
        }
    }

    /// Whether every cell is written, and as it is.
    pub fn is_verbatim(&self) -> bool {
        !self.same_type.contains(&false) && self.written().count() == self.columns.len()
    }

    /// The key's columns in the order in which a version table has them.
    pub fn version_key(&self) -> Vec<usize> {
        crate::versions::key_order(&self.table)
    }

    /// The columns that an insert gives values to.
    pub fn written(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.columns.len()).filter(|&index| !self.columns[index].generated)
    }

    /// The columns that tell which row a change means.
    pub fn identifying(&self) -> Vec<usize> {
        if self.table.key.is_empty() { self.written().collect() } else { self.table.key.clone() }
    }

    /// What `store` makes of the cell's value, or else of what the column's rule puts in its place.
    #[inline]
    pub fn fit<'c, T>(
        &self,
        index: usize,
        cell: Cell<'c>,
        mut store: impl FnMut(Value<'c>) -> Result<T, Misfit>,
    ) -> Result<T, Fault> {
        let (source, target) = (&self.table.columns[index], &self.columns[index].column);
        let why = match store(Value::read(cell, source.kind)) {
            Ok(stored) => return Ok(stored),
            Err(why) => why,
        };
        let instead = match &self.rules[index].on_invalid {
            OnInvalid::Stop => None,
            OnInvalid::Null => Some(Value::Null),
            OnInvalid::Cut => Some(Value::read(cell, source.kind).cut(target.kind)),
            OnInvalid::Value(text) => Some(Value::Text(text.clone().into_bytes().into())),
        };
        let cause = format!("{cell} {why}, and the target's column is {}", target.native_type);
        let cause = match instead.map(store) {
            Some(Ok(stored)) => {
                let column = || printable(&format!("{}.{}", self.table.name, source.name));
                self.replaced[index].call_once(|| {
                    tracing::warn!("a value of {} {why}, so `on_invalid` replaces it, and any more such", column())
                });
                return Ok(stored);
            }
            Some(Err(why)) => format!("{cause}; what `on_invalid` puts in its place {why}"),
            None => cause,
        };
        Err(Fault::definite(crate::target::MISFIT).column(&source.name).cause(cause).remedy(format!(
            "change the target's column to a type that holds the value, or say what to store instead with \
             column.{} = {{ on_invalid = ... }} under [flows.FLOW.table.{}]",
            source.name,
            self.table.source_name().name
        )))
    }

    /// The log left out a value without which the row cannot be written or found.
    pub fn absent(&self, index: usize) -> Fault {
        Fault::schema_changed(&self.table.name, "the log no longer holds the values that identify a row")
            .column(&self.table.columns[index].name)
    }
}
