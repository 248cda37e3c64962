//! What a peer tells and gives the others.
//!
//! A table must be shared first by one peer alone, and loaded from there by the rest: two that each
//! shared their own would never exchange the rows that they began with. So the seed decides, with its
//! turn held and after asking everyone. It shares its own table, or has another peer share one that it lacks.

use super::group::{Group, Sharing};
use crate::link::Stream;
use crate::manager::{Worker, blocking};
use std::sync::Arc;
use trailgate_config::Route;
use trailgate_databases::Target;
use trailgate_protocol::custody::Standing;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::{Catalog, Feed, PeerStanding, RouteRequest, SnapshotHandle};
use trailgate_protocol::schema::TableName;

/// Shares what is due to be, and leaves in `catalog` only the tables that are shared.
pub fn offer(group: &Group, worker: &Worker, catalog: &mut Catalog) -> Result<(), Fault> {
    let target = &mut *group.connect(&worker.cancel)?;
    let names: Vec<TableName> = catalog.tables.iter().map(|definition| definition.table.name.clone()).collect();
    if !due(group, target, &names)?.is_empty() {
        let _turn = group.turn_soon(worker)?;
        let mut due = due(group, target, &names)?;
        if due.iter().any(|(_, was_shared)| !was_shared) {
            let elsewhere: Vec<TableName> =
                group.standings(worker)?.into_values().flat_map(|other| other.tables).collect();
            due.retain(|(name, was_shared)| *was_shared || !elsewhere.iter().any(|other| other.is_like(name)));
        }
        for (name, was_shared) in due {
            let sharing = if was_shared { Sharing::Mended } else { Sharing::First };
            Group::transact(target, |target| group.share(target, name, sharing))?;
        }
    }
    let shared = target.shared_tables()?;
    for definition in std::mem::take(&mut catalog.tables) {
        let versions = shared
            .iter()
            .find(|shared| shared.name == definition.table.name)
            .map(|shared| target.version_table(shared));
        match versions.map(|name| target.describe(&name)).transpose()?.flatten() {
            Some(versions) => {
                catalog.tables.push(definition);
                catalog.versions.push(versions.table);
            }
            None => catalog.unshared.push(definition.table.name),
        }
    }
    Ok(())
}

/// The tables that this peer is to start versions on, and whether each has had them before.
fn due<'n>(
    group: &Group,
    target: &mut dyn Target,
    names: &'n [TableName],
) -> Result<Vec<(&'n TableName, bool)>, Fault> {
    let (shared, mut due) = (target.shared_tables()?, Vec::new());
    for name in names {
        match shared.iter().find(|shared| shared.name == *name) {
            Some(shared) if !target.is_versioned(shared)? => due.push((name, true)),
            None if group.seed() == group.database => due.push((name, false)),
            _ => {}
        }
    }
    Ok(due)
}

/// Adds what a peer's load needs to `handle`, and returns the version tables. The caller has the turn.
pub fn describe_snapshot(group: &Group, worker: &Worker, handle: &mut SnapshotHandle) -> Result<Vec<TableName>, Fault> {
    let target = &mut *group.connect(&worker.cancel)?;
    handle.floor = group.check_seeded(target)?.floor;
    let shared = target.shared_tables()?;
    let names: Vec<&TableName> = shared.iter().map(|shared| &shared.name).collect();
    handle.applied = names.iter().map(|&name| name.clone()).zip(group.holding(target, &names)?).collect();
    Ok(shared.iter().map(|shared| target.version_table(shared)).collect())
}

fn standing(group: &Group, worker: &Worker, with_now: bool) -> Result<PeerStanding, Fault> {
    let mut standing = PeerStanding::default();
    let target = &mut *group.connect(&worker.cancel)?;
    if let Some(member) = target.member()?.filter(|member| member.peer == group.database) {
        (standing.number, standing.is_seeded, standing.founders) =
            (Some(member.number), member.loading_from.is_none(), member.founders);
        standing.tables = target.shared_tables()?.into_iter().map(|shared| shared.name).collect();
        standing.applied = group.applied(target)?;
    }
    standing.now = with_now.then(|| group.capture.now(&worker.cancel)).transpose()?;
    Ok(standing)
}

fn share(group: &Group, worker: &Worker, tables: &[TableName]) -> Result<(), Fault> {
    let (target, _turn) = (&mut *group.connect(&worker.cancel)?, group.turn_soon(worker)?);
    group.check_seeded(target)?;
    let shared = target.shared_tables()?;
    let mut new = tables
        .iter()
        .filter(|name| group.route().selection.includes(name) && !shared.iter().any(|shared| shared.name == **name));
    new.try_for_each(|name| Group::transact(target, |target| group.share(target, name, Sharing::First).map(drop)))
}

/// Sends the whole transactions of `lost` that this node has collected beyond `standing`.
async fn relay(group: &Group, lost: &str, standing: Standing, stream: &mut Stream) -> Result<(), Fault> {
    let trail = group.route_from(lost)?.trail.clone();
    let end = trail.standing().map(|own| own.reached.bookmark.position).unwrap_or_default();
    if end > *standing.reached.position() {
        let mut reader = blocking(move || Ok(trail.reader(&standing)?)).await?;
        loop {
            let batch;
            (batch, reader) = blocking(move || Ok((reader.read()?, reader))).await?;
            let Some(batch) = batch else { break };
            stream.sender.data(batch.bytes().clone()).await?;
            if batch.header().end.as_ref().is_some_and(|reached| reached.position >= end) {
                break;
            }
        }
    }
    stream.sender.reply(Ok(Feed::End)).await
}

/// Answers the requests that only a peer makes.
pub async fn serve(
    group: Option<Arc<Group>>,
    route: &Route,
    worker: Worker,
    request: RouteRequest,
    stream: &mut Stream,
) -> Result<(), Fault> {
    match (group, request) {
        (Some(group), RouteRequest::Standing { with_now }) => {
            stream.sender.reply(Ok(blocking(move || standing(&group, &worker, with_now)).await?)).await
        }
        (Some(group), RouteRequest::Share { tables }) => {
            blocking(move || share(&group, &worker, &tables)).await?;
            stream.sender.reply(Ok(())).await
        }
        (Some(group), RouteRequest::Relay { lost, standing }) => relay(&group, &lost, standing, stream).await,
        _ => Err(Fault::definite(format!("{} is not between peers", route.id))),
    }
}
