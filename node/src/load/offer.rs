//! The tables that a route takes of its source, as its target is to have them.

use trailgate_config::{Route, Shaper, Stamp};
use trailgate_databases::Survey;
use trailgate_protocol::chunk::Chunk;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::SetAction;
use trailgate_protocol::row::Row;
use trailgate_protocol::schema::{Cascade, Definition, Reaction, Table};

pub struct Offer {
    pub definition: Definition,
    pub source: Table,
    /// `None` for a table that goes as it is.
    pub shaper: Option<Shaper>,
}

impl Offer {
    fn ignores(&self, action: SetAction) -> bool {
        self.shaper.as_ref().is_some_and(|shaper| shaper.mapping.ignores(action))
    }

    /// The target's name for a column that it has as it is.
    fn name_of(&self, column: &str) -> Option<String> {
        self.shaper.as_ref().map_or(Some(column), |shaper| shaper.name_of(&self.source, column)).map(String::from)
    }

    /// Whether its target sees every change that sets `cascade` off.
    fn sets_off(&self, cascade: &Cascade) -> bool {
        let misses =
            |action: SetAction| self.ignores(action) && (action != SetAction::Delete || cascade.on_delete.is_some());
        self.source.name == cascade.parent
            && !self.definition.table.key.is_empty()
            && !self.shaper.as_ref().is_some_and(Shaper::filters_rows)
            && ![SetAction::Insert, SetAction::Update, SetAction::Delete].into_iter().any(misses)
            && cascade.columns.iter().all(|(_, theirs)| self.name_of(theirs).is_some())
    }

    /// One of its cascades in the target's names, unless all that it does is left out.
    fn follow(&self, cascade: &Cascade, all: &[Offer]) -> Result<Option<Cascade>, Fault> {
        let refuse = |cause: String, remedy: &str| {
            Fault::definite("a table's rows change by a cascade that cannot be followed")
                .table(&self.source.name)
                .cause(cause)
                .remedy(format!("{remedy}, or leave this table out with `except`"))
        };
        let as_child =
            |reaction: &Reaction| if *reaction == Reaction::Follow { SetAction::Delete } else { SetAction::Update };
        let on_delete = cascade.on_delete.filter(|reaction| !self.ignores(as_child(reaction)));
        let kept = Cascade {
            on_delete,
            on_update: cascade.on_update.filter(|_| !self.ignores(SetAction::Update)),
            ..cascade.clone()
        };
        if kept.on_delete.or(kept.on_update).is_none() {
            return Ok(None);
        }
        let parent = all.iter().find(|other| other.sets_off(&kept)).ok_or_else(|| {
            let cause = format!("the log has only the changes of its parent {}, which the flow leaves out or filters, or which has no key", kept.parent);
            refuse(cause, "take all of the parent too and give it a primary key")
        })?;
        let sets_columns = kept.on_update.is_some() || kept.on_delete == Some(Reaction::SetNull);
        let is_read = |(own, _): &(String, String)| {
            self.source.column(own).zip(self.shaper.as_ref()).is_some_and(|(at, shaper)| shaper.reads(at))
        };
        let is_history = self.shaper.as_ref().is_some_and(|shaper| shaper.mapping.is_history());
        let columns = kept
            .columns
            .iter()
            .map(|(own, theirs)| self.name_of(own).zip(parent.name_of(theirs)))
            .collect::<Option<_>>();
        let columns = columns
            .filter(|_| !(is_history || (sets_columns && kept.columns.iter().any(is_read))))
            .ok_or_else(|| {
                refuse(
                    format!("the log does not show what {} does to it", kept.parent),
                    "keep its foreign key's columns as they are, out of `where` and `set`, and keep no history",
                )
            })?;
        let loose =
            kept.loose.iter().filter_map(|(name, ignores_case)| Some((self.name_of(name)?, *ignores_case))).collect();
        Ok(Some(Cascade { parent: parent.definition.table.name.clone(), columns, loose, ..kept }))
    }
}

/// The route's share of a survey, and every reason why it cannot have all that it asks for.
pub fn offers(route: &Route, survey: &Survey) -> (Vec<Offer>, Vec<Fault>) {
    let is_taken = |name: &_| route.selection.includes(name);
    let mut refused: Vec<Fault> =
        survey.refused.iter().filter(|(name, _)| is_taken(name)).map(|(_, fault)| fault.clone()).collect();
    let (hash_key, mut offers) = (route.mappings.hash_key(), Vec::new());
    let Ok(hash_key) = hash_key else { return (offers, hash_key.err().into_iter().collect()) };
    for source in survey.tables.iter().filter(|definition| is_taken(&definition.table.name)) {
        for mapping in route.mappings.of(&source.table.name) {
            let made = match mapping.lineage() {
                Some(_) => mapping
                    .define(source, &route.id.from, hash_key.as_ref())
                    .map(|(definition, shaper)| (definition, Some(shaper))),
                None => Ok((source.clone(), None)),
            };
            match made.and_then(|made| mapping.check_column_rules(source, &made.0).map(|()| made)) {
                // Two routes would race, the one to delete the row and the other to insert it.
                Ok((_, Some(shaper))) if !route.place.split_with.is_empty() && shaper.may_change_range() => refused
                    .push(
                        Fault::definite("a table is split between flows by a column that is not in its key")
                            .table(&source.table.name)
                            .remedy("give hash_range a column of the key"),
                    ),
                Ok((definition, shaper)) => offers.push(Offer { definition, source: source.table.clone(), shaper }),
                Err(fault) => refused.push(fault),
            }
        }
    }
    for nth in 0..offers.len() {
        let followed = offers[nth].source.cascades.iter().map(|cascade| offers[nth].follow(cascade, &offers));
        offers[nth].definition.table.cascades =
            followed.filter_map(|cascade| cascade.map_err(|fault| refused.push(fault)).ok().flatten()).collect();
    }
    (offers, refused)
}

/// As [`offers`], for the target's side.
pub fn chosen_tables(route: &Route, survey: &Survey) -> (Vec<Definition>, Vec<Fault>) {
    let (offers, refused) = offers(route, survey);
    (offers.into_iter().map(|offer| offer.definition).collect(), refused)
}

/// Gives `emit` the target's rows for a chunk of the source's.
pub fn shape_chunk(
    offer: &Offer,
    chunk: &Chunk,
    stamp: Stamp<'_>,
    emit: &mut dyn FnMut(Row<'_>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut packed = Vec::new();
    for row in chunk.rows(offer.source.columns.len())? {
        packed.clear();
        match &offer.shaper {
            None => emit(row)?,
            Some(shaper) if shaper.load(row, stamp, &mut packed)? => {
                emit(Row::take(&mut &packed[..], shaper.table.columns.len())?)?
            }
            Some(_) => {}
        }
    }
    Ok(())
}
