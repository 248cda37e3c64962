//! What a node does when an operator deals with a route's errors, or sets where it is to stop.

use super::{Commands, TargetSite, blocking};
use crate::applier;
use std::sync::Arc;
use trailgate_databases::{Cancel, Target};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::RouteId;
use trailgate_protocol::parked::{Lot, Until, Upcoming};
use trailgate_protocol::position::Position;
use trailgate_protocol::status::{ActorId, ActorStatus, State};

/// Runs `work` if anything has ever been parked, and returns what is parked afterwards.
fn with_lot(
    site: &TargetSite,
    limit: u32,
    work: impl FnOnce(&mut dyn Target) -> Result<(), Fault>,
) -> Result<Lot, Fault> {
    let mut target = site.connect(&Cancel::default())?;
    if target.has_parking()? { work(&mut *target).and_then(|()| target.lot(limit)) } else { Ok(Lot::default()) }
}

/// Positions are compared as text, which is right only for two that are written alike.
fn is_written_like(given: &str, own: &str) -> bool {
    const FIXED_CHARS: usize = 25;
    let class = |c: char| if c.is_ascii_digit() || ('A'..='F').contains(&c) { '0' } else { c };
    given.chars().take(FIXED_CHARS).map(class).eq(own.chars().take(FIXED_CHARS).map(class))
}

fn check_ahead(until: &Until, applier: &ActorStatus) -> Result<(), Fault> {
    let (Some(position), committed) = (&applier.position, applier.commit_unix_micros) else { return Ok(()) };
    match until {
        Until::Position(given) if !is_written_like(given.as_str(), position.as_str()) => {
            Err(Fault::definite("this is neither a time with its zone nor a position of the route's source")
                .remedy(format!("write it like 2030-01-31T14:05:00Z, or like {position}")))
        }
        Until::Position(given) if position >= given => {
            Err(Fault::definite("the route is past that point already").position(position))
        }
        Until::UnixMicros(given) if committed >= Some(*given) => {
            Err(Fault::definite("the route is past that time already").position(position))
        }
        _ => Ok(()),
    }
}

impl Commands {
    fn one_way(&self, route: &RouteId) -> Result<Arc<TargetSite>, Fault> {
        let site = Some(self.target(route)?).filter(|site| site.route.peering.is_none());
        site.ok_or_else(|| Fault::definite("between peers, this would leave them with different rows"))
    }

    /// Runs `work` while the route's applier is stopped. One that an operator has stopped stays so.
    async fn aside<T: Send + 'static>(
        &self,
        route: &RouteId,
        work: impl FnOnce(&TargetSite) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let (site, applier) = (self.one_way(route)?, ActorId::Applier(route.clone()));
        let before = self.status_of(&applier).await?;
        self.hold(vec![applier.clone()], false).await?;
        let outcome = blocking(move || work(&site)).await;
        if before.state != State::Stopped || before.fault.is_some() {
            self.release(vec![applier]).await?;
        }
        outcome
    }

    pub(super) async fn parked(&self, route: &RouteId, limit: u32) -> Result<Lot, Fault> {
        let site = self.target(route)?;
        blocking(move || with_lot(&site, limit, |_| Ok(()))).await
    }

    pub(super) async fn retry(&self, route: &RouteId) -> Result<Lot, Fault> {
        self.aside(route, |site| with_lot(site, 0, |target| applier::retry(site, target))).await
    }

    pub(super) async fn discard(&self, route: &RouteId, ids: Vec<i64>) -> Result<Lot, Fault> {
        let discard = move |site: &TargetSite| {
            with_lot(site, 0, |target| {
                let count = target.begin().and_then(|()| target.discard(&ids))?;
                if count < ids.len() as u64 {
                    return Err(Fault::definite(
                        "some of those ids are not of parked changes, and nothing was discarded",
                    )
                    .remedy("`trailgate errors` lists them"));
                }
                target.commit().map(|()| tracing::warn!("{} has discarded {count} parked changes", site.route.id))
            })
        };
        self.aside(route, discard).await
    }

    pub(super) async fn skip(&self, route: &RouteId, confirmed: Option<Position>) -> Result<Upcoming, Fault> {
        let site = self.one_way(route)?;
        if self.status_of(&ActorId::Applier(route.clone())).await?.state != State::Stopped {
            return Err(Fault::definite("the route is not stopped")
                .remedy("stop its applier first, with `trailgate stop --actor applier`"));
        }
        match confirmed {
            Some(_) => self.aside(route, |site| applier::skip(site, confirmed)).await,
            None => blocking(move || applier::skip(&site, None)).await,
        }
    }

    fn set_until(&self, site: &TargetSite, until: Option<Until>) -> Result<(), Fault> {
        self.site.data_dir.save_until(&site.route.id, until.clone())?;
        *site.until.lock() = until;
        Ok(())
    }

    pub(super) async fn start_until(&self, route: &RouteId, until: Option<Until>) -> Result<(), Fault> {
        let (site, applier) = (self.one_way(route)?, ActorId::Applier(route.clone()));
        let status = self.status_of(&applier).await?;
        until.iter().try_for_each(|until| check_ahead(until, &status))?;
        self.hold(vec![applier.clone()], false).await?;
        let saved = self.set_until(&site, until);
        if saved.is_ok() { self.release(vec![applier]).await } else { saved }
    }

    /// A point to stop at outlasts every other stop, and is lifted only by a start once it has been reached.
    pub(super) async fn start(&self, actors: Vec<ActorId>) -> Result<(), Fault> {
        for actor in &actors {
            if let ActorId::Applier(route) = actor
                && self.status_of(actor).await?.fault.as_ref().is_some_and(applier::has_reached_until)
            {
                self.set_until(&*self.target(route)?, None)?;
            }
        }
        self.release(actors).await
    }
}
