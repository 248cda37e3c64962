//! Folds a group with no help from the target, so that this can go on while the target writes the one before.

use super::group::{Group, Hand, Mode, Written};
use super::mirror::Mirror;
use super::tables::Tables;
use trailgate_config::Route;
use trailgate_protocol::batch::Contents;
use trailgate_protocol::fold::Step;
use trailgate_protocol::gate::Gate;
use trailgate_protocol::record::Path;

pub(super) struct Ahead<'a> {
    pub batches: &'a [Contents],
    /// `None` if folding takes the target, as for a table's first change or a cascade, or if it meets a fault.
    pub folded: Option<Folded<'a>>,
}

pub(super) struct Folded<'a> {
    pub steps: Vec<Step<'a>>,
    /// By which the changes came.
    pub path: Path<'a>,
    pub written: Written,
    /// As it is after the group.
    pub gate: Gate,
}

impl<'a> Ahead<'a> {
    /// `gate` is as the group before has left it.
    pub fn fold(route: &Route, tables: &mut Tables, gate: &Gate, batches: &'a [Contents]) -> Self {
        let starts = batches.first().is_some_and(|first| first.header.part == 0);
        let mut gate = if starts { Gate::new(gate.passed().clone()) } else { gate.clone() };
        let mut mirror = Mirror::new(route, tables, false);
        let read =
            Group { route, target: Hand(None), gate: &mut gate, mode: &Mode::Folded }.read_only(batches, &mut mirror);
        let folded =
            read.zip(mirror.into_steps()).map(|((written, path), steps)| Folded { steps, path, written, gate });
        Self { batches, folded }
    }
}
