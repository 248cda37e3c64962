//! Seals, purges and bounds a node's trails, whichever actors are running.

use super::{Site, SourceSite, TargetSite, blocking};
use std::sync::Arc;
use std::time::Duration;
use tracing::Instrument;
use trailgate_config::TrailLimits;
use trailgate_protocol::fault::Fault;
use trailgate_trail::Trail;
use trailgate_trail::failpoint::is_forced;

const EVERY: Duration = Duration::from_secs(1);
/// The source keeps its log until a segment is sealed, so this bounds how long that is.
const SEAL_AFTER: Duration = Duration::from_secs(15);
/// A trail this small is not what fills a disk, however little is free.
const ALWAYS_ALLOWED_BYTES: u64 = 256 << 20;

pub(super) async fn run(site: Arc<Site>) {
    let mut last_fault = None;
    loop {
        tokio::time::sleep(EVERY).await;
        let (span, site) = (site.span.clone(), site.clone());
        let round = blocking(move || {
            let sources = site.sources.values().map(|source| keep_source(source));
            // Every trail gets its turn, even after one has failed.
            sources.chain(site.targets.values().map(|target| keep_target(&site, target))).fold(Ok(()), Result::and)
        });
        let fault = round.instrument(span.clone()).await.err();
        if let Some(fault) = fault.as_ref().filter(|_| fault != last_fault) {
            span.in_scope(|| tracing::warn!("{fault}"));
        }
        last_fault = fault;
    }
}

fn seal_after() -> Duration {
    if is_forced("seal_often") { Duration::ZERO } else { SEAL_AFTER }
}

fn is_over(trail: &Trail, limits: &TrailLimits) -> bool {
    let disk_is_low = || rustix::fs::statvfs(trail.folder()).is_ok_and(|disk| disk.f_bavail < disk.f_blocks / 10);
    match (limits.max_bytes, trail.disk_bytes()) {
        (Some(most), bytes) => bytes > most,
        (None, bytes) => bytes > ALWAYS_ALLOWED_BYTES && disk_is_low(),
    }
}

fn keep_source(source: &SourceSite) -> Result<(), Fault> {
    let (trail, limits) = (&source.trail, &source.limits);
    let Some(sealed) = trail.sealed() else { return Ok(()) };
    loop {
        let checkpoints = trail.checkpoints();
        // A route that is not known yet may need anything.
        let Some(known) =
            source.routes().iter().map(|route| checkpoints.get_key_value(route)).collect::<Option<Vec<_>>>()
        else {
            break;
        };
        let slowest = known.into_iter().filter_map(|(route, applied)| Some((applied.as_ref()?, route))).min();
        let applied = slowest.map_or(&sealed, |(applied, _)| applied);
        trail.purge(applied, limits.retain)?;
        if is_over(trail, limits) {
            trail.purge(applied, Duration::ZERO)?;
        }
        // What is left past the slowest route may be only an unfinished transaction, which must be let be.
        match slowest.filter(|(applied, _)| **applied < sealed && is_over(trail, limits)) {
            Some((_, route)) => {
                tracing::error!(
                    "the trail of {} is at its size limit, and is no longer kept for {route}",
                    source.scope.database
                );
                trail.set_checkpoint(route, None);
            }
            None => break,
        }
    }
    trail.seal_if_older(seal_after())?;
    Ok(trail.save_checkpoints()?)
}

/// This trail can be fetched again, so at its limit the collector just waits.
/// Below it, a peer also keeps what the others have yet to apply, in case its source is lost.
fn keep_target(site: &Site, target: &TargetSite) -> Result<(), Fault> {
    let (id, applied) = (&target.route.id, target.applied.borrow().clone());
    match (applied, site.group(&id.flow, &id.to)) {
        (None, _) => {}
        (Some(applied), _) if is_over(&target.trail, &target.limits) => target.trail.purge(&applied, Duration::ZERO)?,
        (Some(applied), None) => target.trail.purge(&applied, target.limits.retain)?,
        (Some(applied), Some(group)) => {
            target.trail.purge(&group.applied_by_all(&id.from, applied), target.limits.retain)?
        }
    }
    target.is_full.send_replace(is_over(&target.trail, &target.limits));
    Ok(target.trail.seal_if_older(seal_after())?)
}
