//! What a peer's node does for `resync` and `retire`.

use super::Group;
use crate::load::{every_table, fetch_catalog, no_such_table};
use crate::manager::{TargetSite, Worker};
use trailgate_config::Pattern;
use trailgate_databases::{Cancel, Progress, Target};
use trailgate_protocol::batch::Batch;
use trailgate_protocol::custody::Standing;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::link::{RouteRequest, Start};
use trailgate_protocol::position::Position;
use trailgate_protocol::schema::{Table, TableName};

pub(super) fn forget_route(target: &mut dyn Target, route: &str) -> Result<(), Fault> {
    let mut ledger = target.of_route(route);
    ledger.progress()?.tables.iter().try_for_each(|loaded| ledger.forget_table(&loaded.table.name))?;
    ledger.drop_checkpoint()
}

/// The shared tables that match `patterns`, or all of them if there is none.
fn chosen(target: &mut dyn Target, patterns: &[Pattern]) -> Result<Vec<TableName>, Fault> {
    let patterns: Vec<Pattern> = patterns.iter().cloned().map(Pattern::portable).collect();
    let mut names: Vec<TableName> = target.shared_tables()?.into_iter().map(|shared| shared.name).collect();
    names.retain(|name| patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(name)));
    let unknown = patterns.iter().find(|pattern| !names.iter().any(|name| pattern.matches(name)));
    unknown.map_or(Ok(names), |pattern| Err(no_such_table(pattern)))
}

/// Has this peer's tables copied again from `giver`. With no `patterns`, every route into it starts afresh.
/// Its appliers are stopped.
pub fn request_reseed(group: &Group, giver: &str, patterns: &[Pattern]) -> Result<(), Fault> {
    let (site, is_whole) = (group.route_from(giver)?, patterns.is_empty());
    let target = &mut *site.connect(&Cancel::default())?;
    target.set_up()?;
    let names = chosen(target, patterns)?;
    Group::transact(target, |target| {
        group.inbound().filter(|_| is_whole).try_for_each(|site| forget_route(target, &site.route.id.key()))?;
        names
            .into_iter()
            .chain(is_whole.then(every_table))
            .try_for_each(|name| target.mark_for_reload(&Table::named(name)))?;
        let Some(mut member) = target.member()? else { return Ok(()) };
        (member.loading_from, member.founders) = (Some(giver.into()), Vec::new());
        target.save_member(&member)
    })?;
    group.inbound().filter(|_| is_whole).try_for_each(|site| site.forget_trail())
}

/// Gives up what the source of `site` has written so far, since that peer is about to be loaded from this
/// one. With no `patterns`, the route starts afresh. Its applier is stopped.
pub fn pass_over(group: &Group, site: &TargetSite, worker: &Worker, patterns: &[Pattern]) -> Result<(), Fault> {
    // Being asked for its tables makes the other peer announce any that it has had to mend. That must come before `now`.
    drop(fetch_catalog(site, worker, Start::Known));
    let start =
        patterns.is_empty().then(|| fetch_catalog(site, worker, Start::Head)).transpose()?.map(|catalog| catalog.start);
    let now = Group::ask_standing(site, worker, true)?
        .now
        .ok_or_else(|| Fault::transient("the other peer did not say where it is"))?;
    let (target, _turn) = (&mut *site.connect(&worker.cancel)?, group.turn_soon(worker)?);
    let (names, member) = (chosen(target, patterns)?, group.check_seeded(target)?);
    Group::transact(target, |target| {
        if let Some(start) = &start {
            forget_route(target, &site.route.id.key())?;
            target.move_checkpoint(None, start)?;
        }
        for name in names {
            target.forget_table(&name)?;
            target.record_load(&Table::named(name), now.position())?;
        }
        target.save_member(&member)
    })?;
    start.map_or(Ok(()), |_| site.forget_trail())
}

/// Adds to the trail of `site`, whose source is lost, all that the peers `via` collected beyond it.
/// Returns where the trail then ends and how far loads have gone, unless this peer is waiting for one.
pub fn catch_up(
    group: &Group,
    site: &TargetSite,
    worker: &Worker,
    via: &[String],
) -> Result<Option<[Position; 2]>, Fault> {
    let target = &mut *site.connect(&worker.cancel)?;
    if target.member()?.is_none_or(|member| member.loading_from.is_some()) {
        return Ok(None);
    }
    let Progress { checkpoint: Some(_), tables } = target.progress()? else { return Ok(Some(Default::default())) };
    let reached = || {
        let standing = site.trail.standing().filter(|_| site.applied.borrow().is_some());
        standing
            .map(|standing| standing.reached)
            .ok_or_else(|| Fault::transient(format!("the applier of {} is not running", site.route.id)))
    };
    for peer in via {
        let request = RouteRequest::Relay { lost: site.route.id.from.clone(), standing: Standing::at(reached()?) };
        let (mut stream, writer) =
            (worker.wait(worker.peers.ask_source(&group.route_from(peer)?.route, request))?, site.trail.writer());
        let relayed = std::iter::from_fn(|| worker.wait(stream.receiver.data()).transpose())
            .try_for_each(|bytes| -> Result<(), Fault> { Ok(writer.append(Batch::decode(bytes?)?)?) });
        match relayed {
            // Another peer may have it. If none has, this one is seen to be behind, and is loaded again.
            Err(fault) if fault.details().recovery == Recovery::Resync => {
                tracing::warn!("{peer} cannot pass on what this peer lacks: {fault}")
            }
            outcome => outcome?,
        }
        writer.sync()?;
    }
    Ok(Some([
        reached()?.bookmark.position,
        tables.into_iter().filter_map(|loaded| loaded.position).max().unwrap_or_default(),
    ]))
}

/// Its routes are stopped.
pub fn record_retired(group: &Group, worker: &Worker, lost: &str) -> Result<(), Fault> {
    let (target, _turn) = (&mut *group.connect(&worker.cancel)?, group.turn(worker)?);
    let Some(mut member) = target.member()?.filter(|member| !member.retired.iter().any(|peer| peer == lost)) else {
        return Ok(());
    };
    member.retired.push(lost.into());
    member.founders.retain(|peer| peer != lost);
    if member.loading_from.as_deref() == Some(lost) {
        member.loading_from = group.inbound().map(|site| site.route.id.from.clone()).find(|peer| peer != lost);
    }
    // What a load has brought so far may lack the lost peer's last changes, which no route will bring now.
    let stale = if member.loading_from.is_some() { chosen(target, &[])? } else { Vec::new() };
    Group::transact(target, |target| {
        stale.into_iter().try_for_each(|name| target.mark_for_reload(&Table::named(name)))?;
        target.save_member(&member)
    })
}
