//! What a target needs in order to create a mapped table.

use super::shape::{Output, Shaper, no_such_column, unfit};
use super::{HashKey, Mapping};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::SetAction;
use trailgate_protocol::schema::{Definition, Index, Recipe, Traits};

impl Mapping {
    /// Refuses a rule for a column that the target will not have.
    pub fn check_column_rules(&self, source: &Definition, shaped: &Definition) -> Result<(), Fault> {
        let mut named = self.rules.columns.iter().map(|(named, _)| named);
        let whose = if self.lineage().is_some() { "target" } else { "source" };
        let missing = named.find(|named| named.is_required && shaped.table.column(&named.name).is_none());
        missing.map_or(Ok(()), |named| Err(no_such_column(&source.table, &shaped.table, &named.name, whose)))
    }

    /// As [`Self::compile`], for a table whose key is known for sure.
    pub fn define(
        &self,
        source: &Definition,
        database: &str,
        hash_key: Option<&HashKey>,
    ) -> Result<(Definition, Shaper), Fault> {
        if let Some(name) = source
            .unlogged_columns
            .iter()
            .find(|name| self.rules.exclude.iter().any(|named| named.is_required && named.is(name)))
        {
            return Err(unfit(
                &source.table,
                "`exclude` names a generated column, which the source's log does not carry",
                name,
                "list the other columns in `columns` instead",
            ));
        }
        let shaper = self.compile(&source.table, database, hash_key)?;
        let (table, is_history) = (shaper.table.clone(), self.is_history());
        let identifies = |at: &usize| !is_history && (table.key.is_empty() || table.key.contains(at));
        let varies = |at: &usize| matches!(&shaper.outputs[*at], Output::Computed(compiled) if compiled.uses.change);
        if let Some(at) = (0..table.columns.len()).filter(identifies).find(varies) {
            let what = "a column that tells rows apart depends on more than its row";
            return Err(unfit(
                &source.table,
                what,
                &table.columns[at].name,
                "name a `key` without it, or set history = true",
            ));
        }
        let copied = |at: usize| if let Output::Copied(index) = shaper.outputs[at] { Some(index) } else { None };
        let places =
            |columns: &[usize]| columns.iter().map(|&index| shaper.place_of(index)).collect::<Option<Vec<_>>>();
        // Rows that the source has lost, or changed unseen, may have the values of its later ones, and so may
        // those of a hash range that is behind another.
        let stays_unique = !self.keeps_past_rows() && !self.ignores(SetAction::Update) && shaper.hashed.is_empty();
        let is_key =
            |columns: &Vec<usize>| columns.len() == table.key.len() && table.key.iter().all(|at| columns.contains(at));
        let own_key = places(&source.primary_key).filter(|columns| !columns.is_empty());
        let primary_key = own_key.clone().filter(is_key).unwrap_or_else(|| table.key.clone());
        let index = |index: &Index| {
            // In most engines an index's name is the whole schema's.
            let name = if self.target == self.source { index.name.clone() } else { String::new() };
            Some(Index { name, unique: index.unique && stays_unique, columns: places(&index.columns)? })
        };
        let lookup = own_key.filter(|columns| *columns != primary_key).map(|columns| Index {
            name: String::new(),
            unique: false,
            columns,
        });
        let traits = |at: usize| match copied(at).and_then(|index| source.traits.get(index)) {
            Some(traits) if !is_history => {
                Traits { is_counter: traits.is_counter && primary_key.contains(&at), ..traits.clone() }
            }
            _ => Traits::default(),
        };
        let is_filled = |at: &usize| {
            table.key.contains(at) || (!is_history && copied(*at).is_some_and(|index| source.not_null.contains(&index)))
        };
        let is_as_it_was = (&table.name, &table.columns, &table.key)
            == (&source.table.name, &source.table.columns, &source.table.key)
            && stays_unique
            && (0..table.columns.len()).all(|at| copied(at) == Some(at));
        let definition = Definition {
            not_null: (0..table.columns.len()).filter(is_filled).collect(),
            indexes: source
                .indexes
                .iter()
                .filter(|_| !is_history)
                .filter_map(index)
                .filter(|index| index.columns != primary_key)
                .chain(lookup)
                .collect(),
            unlogged_columns: source.unlogged_columns.iter().filter(|name| self.rules.takes(name)).cloned().collect(),
            traits: (0..table.columns.len()).map(traits).collect(),
            recipe: if is_as_it_was {
                source.recipe.clone()
            } else {
                Recipe { needs: source.recipe.needs.clone(), ..Recipe::default() }
            },
            estimated_rows: source.estimated_rows,
            primary_key,
            table,
        };
        Ok((definition, shaper))
    }
}
