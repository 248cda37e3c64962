//! Keeps hearing how far the other peers have come, and purges the tombstones that none of them needs.

use super::Group;
use crate::manager::{Worker, blocking};
use std::sync::Arc;
use std::time::Duration;
use tracing::Instrument;
use trailgate_databases::{SharedTable, Target};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::peers::Purge;
use trailgate_trail::failpoint::is_forced;

/// The floor is raised a round before the tombstones under it go, so that no write in flight can miss both.
const EVERY: Duration = Duration::from_secs(15);
const OFTEN: Duration = Duration::from_millis(500);

/// A purge, and the generation of the roster that it began in.
type Round = Option<(Purge, i64)>;

pub async fn run(group: Arc<Group>, worker: Worker) {
    let (mut purge, _ends_with_node) = (None, worker.cancel.on_drop());
    loop {
        tokio::time::sleep(if is_forced("seal_often") { OFTEN } else { EVERY }).await;
        let (group, own) = (group.clone(), worker.clone());
        let round = blocking(move || {
            // An outage only delays a purge, and the routes report it.
            tend(&group, &own, &mut purge)
                .unwrap_or_else(|fault| tracing::debug!("no tombstones were purged: {fault}"));
            Ok(purge)
        });
        purge = round.instrument(worker.span.clone()).await.unwrap_or_default();
    }
}

fn tend(group: &Group, worker: &Worker, round: &mut Round) -> Result<(), Fault> {
    for site in group.inbound() {
        let Ok(standing) = Group::ask_standing(site, worker, round.is_some()) else { continue };
        if let (Some((purge, _)), Some(now), true) = (round.as_mut(), standing.now, standing.is_seeded) {
            purge.hear(&site.route.id.from, &standing.applied, now);
        }
        group.heard.lock().insert(site.route.id.from.clone(), standing.applied);
    }
    group.capture.check_capturing()?;
    let target = &mut *group.connect(&worker.cancel)?;
    let generation = group.check_seeded(target)?.generation;
    let mut tables = target.shared_tables()?;
    tables.retain(|shared| shared.policy.purges_tombstones());
    // A load or a resync may have brought tombstones that the round did not wait for.
    round.take_if(|(_, began_in)| *began_in != generation);

    if let Some((purge, _)) = round {
        if !purge.is_ready(group.inbound().map(|site| site.route.id.from.as_str()), &group.applied(target)?) {
            return Ok(());
        }
        for shared in &tables {
            in_steps(group, worker, target, generation, |target| target.drop_tombstones(shared))?;
        }
        *round = None;
    }
    let mut buried: Vec<&SharedTable> = Vec::new();
    for shared in &tables {
        if target.has_tombstones(shared)? {
            in_steps(group, worker, target, generation, |target| target.choose_tombstones(shared))?;
            buried.push(shared);
        }
    }
    let holding = group.holding(target, &buried.iter().map(|shared| &shared.name).collect::<Vec<_>>())?;
    let mut all: Vec<_> = holding.into_iter().flatten().collect();
    if !buried.is_empty() {
        // Of one peer's positions the furthest comes last, and so stays.
        all.sort_by(|a, b| a.1.position().cmp(b.1.position()));
        all.push((group.database.clone(), group.capture.now(&worker.cancel)?));
        *round = Some((Purge::new(all.into_iter().collect()), generation));
    }
    Ok(())
}

/// Repeats `step`, in a transaction each time, for as long as it says that there may be more.
fn in_steps(
    group: &Group,
    worker: &Worker,
    target: &mut dyn Target,
    generation: i64,
    step: impl Fn(&mut dyn Target) -> Result<bool, Fault>,
) -> Result<(), Fault> {
    loop {
        let _turn = group.turn(worker)?;
        let checked = |target: &mut dyn Target| match group.check_seeded(target)?.generation == generation {
            true => step(target),
            false => Err(Fault::transient("the peer's tables changed")),
        };
        if !Group::transact(target, checked)? {
            return Ok(());
        }
    }
}
