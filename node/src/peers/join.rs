//! How a route between peers gets going: the peer enrols once, and each route finds its start.
//!
//! Enrolling takes an answer from every other peer. So a peer that is new to a live group never takes
//! itself for the founder, and no tombstone is purged by a peer that has not heard of it.

use super::group::{Group, Sharing};
use crate::load::{check_distinct, fetch_catalog};
use crate::manager::{TargetSite, Worker, was_retired};
use trailgate_config::LoadMode;
use trailgate_databases::{Member, Target};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::Start;
use trailgate_protocol::peers::MAX_PEERS;
use trailgate_protocol::position::Checkpoint;

pub struct Joiner<'a> {
    pub site: &'a TargetSite,
    pub group: &'a Group,
    pub worker: &'a Worker,
    pub target: &'a mut dyn Target,
}

impl Joiner<'_> {
    /// Returns the route's checkpoint.
    pub fn start(&mut self) -> Result<Checkpoint, Fault> {
        let (site, worker) = (self.site, self.worker);
        let member = worker.insist(|| self.enrol())?;
        {
            let _turn = self.group.turn(worker)?;
            self.check_roster()?;
            self.follow_file()?;
        }
        if let Some(checkpoint) = self.target.progress()?.checkpoint {
            return Ok(checkpoint);
        }
        let start =
            if member.loading_from.is_some() && site.route.load != LoadMode::None { Start::Head } else { Start::Kept };
        let catalog = worker.insist(|| fetch_catalog(site, worker, start))?;
        check_distinct(&catalog.source_identity, self.target)?;
        let _turn = self.group.turn(worker)?;
        Group::transact(self.target, |target| target.move_checkpoint(None, &catalog.start)).map(|()| catalog.start)
    }

    fn enrol(&mut self) -> Result<Member, Fault> {
        let group = self.group;
        if let Some(member) = self.target.member()? {
            return Ok(member);
        }
        let standings = group.standings(self.worker)?;
        let _turn = group.turn(self.worker)?;
        if let Some(member) = self.target.member()? {
            return Ok(member);
        }
        // Peers that enrol at the same time take the free numbers in the file's order, and so different ones.
        let before = group.peering.peers.iter().take_while(|peer| **peer != group.database);
        let waiting =
            before.filter(|peer| standings.get(peer.as_str()).is_some_and(|other| other.number.is_none())).count();
        let is_free = |number: &u8| standings.values().all(|other| other.number != Some(*number));
        let number = (1..=MAX_PEERS as u8)
            .filter(is_free)
            .nth(waiting)
            .ok_or_else(|| Fault::definite("the flow has too many peers"))?;

        let mut givers = [group.seed()].into_iter().chain(standings.keys().copied());
        let giver =
            givers.find(|peer| standings.get(peer).is_some_and(|other| other.is_seeded)).unwrap_or(group.seed());
        let loading_from = (giver != group.database).then(|| giver.to_owned());
        let founders = if loading_from.is_none() { group.peering.peers.clone() } else { Vec::new() };
        let member = Member { peer: group.database.clone(), number, loading_from, founders, ..Member::default() };
        Group::transact(self.target, |target| target.save_member(&member)).map(|()| member)
    }

    /// Survivors may each have applied a different share of a lost peer's changes, until it is retired.
    fn check_roster(&mut self) -> Result<(), Fault> {
        let (id, peers) = (&self.site.route.id, &self.group.peering.peers);
        let Some(mut member) = self.target.member()? else { return Ok(()) };
        if member.peer != id.to {
            return Err(Fault::definite(format!(
                "this database holds the set-up of the peer {}, as a copy of it would",
                member.peer
            ))
            .remedy(format!(
                "run `trailgate teardown --node {}`, and start the node again",
                self.site.route.target_node
            )));
        }
        if member.retired.contains(&id.from) {
            return Err(was_retired(&id.from));
        }
        let routes = self.target.routes()?;
        let source = |key: &'_ String| {
            Some(key.strip_prefix(&format!("{}.", id.flow))?.strip_suffix(&format!(".{}", id.to))?.to_owned())
        };
        let gone: Vec<(&String, String)> =
            routes.iter().filter_map(|key| Some((key, source(key).filter(|peer| !peers.contains(peer))?))).collect();
        if let Some((_, peer)) = gone.iter().find(|(_, peer)| !member.retired.contains(peer)) {
            return Err(Fault::definite(format!("{peer} was taken out of `peers` without being retired"))
                .cause("the others may each have a different share of its last changes")
                .remedy(format!("put it back, restart the nodes, and run `trailgate retire {peer}`")));
        }
        if member.retired.extract_if(.., |peer| !peers.contains(peer)).count() == 0 {
            return Ok(());
        }
        Group::transact(self.target, |target| {
            gone.iter().try_for_each(|(key, _)| super::mend::forget_route(target, key))?;
            target.save_member(&member)
        })
    }

    /// Takes up the cluster file's tables and rules, where they differ from those that the triggers have.
    fn follow_file(&mut self) -> Result<(), Fault> {
        let group = self.group;
        for shared in self.target.shared_tables()? {
            if !self.site.route.selection.includes(&shared.name) {
                Group::transact(self.target, |target| {
                    target.forget_shared(&shared).and_then(|()| target.stop_versions(&shared))
                })?;
            } else if shared.policy != *group.peering.policy(&shared.name) && self.target.is_versioned(&shared)? {
                let is_alike = shared.policy.delta == group.peering.policy(&shared.name).delta;
                let sharing = if is_alike { Sharing::NewRule } else { Sharing::NewDelta };
                Group::transact(self.target, |target| group.share(target, &shared.name, sharing))?;
            }
        }
        Ok(())
    }

    /// Returns when the peer is loaded, by this route or by another.
    pub fn await_seeding(&mut self) -> Result<(), Fault> {
        let (site, worker) = (self.site, self.worker);
        loop {
            let is_ours = worker.insist(|| match self.target.member()?.and_then(|member| member.loading_from) {
                None => Ok(false),
                Some(giver) if giver == site.route.id.from => Ok(true),
                Some(giver) => {
                    Err(Fault::transient(format!("{} is to be loaded from {giver} first", site.route.id.to)))
                }
            })?;
            if !is_ours {
                return Ok(());
            }
            worker.insist(|| match self.group.applied(self.target)? {
                starts if starts.len() < self.group.inbound().count() => {
                    Err(Fault::transient("another peer's route has yet to find its start"))
                }
                _ => Ok(()),
            })?;
            self.load(worker.insist(|| fetch_catalog(site, worker, Start::Known))?)?;
        }
    }
}
