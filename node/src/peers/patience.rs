//! Tells a change that came too early from one that will never fit.
//!
//! With three peers, a row may arrive from one before the change from another that freed its unique
//! value. So a route stops only once the others have applied all that had been written when it first
//! failed, or can get no further themselves.

use super::Group;
use crate::manager::{TargetSite, Worker};
use std::time::Duration;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::peers::Positions;
use trailgate_protocol::status::State;

const LOOK_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Patience {
    /// Where the other peers' logs ended, for those that have said.
    goals: Positions,
    /// The group's count of commits when the latest attempt began.
    commits: u64,
    /// Nothing more could be hoped for by then.
    was_last_hope: bool,
}

impl Patience {
    /// An attempt begins. The caller has the turn.
    pub fn attempt(&mut self, group: &Group, site: &TargetSite) {
        self.was_last_hope = self.is_hopeless(group, site);
        let mut appliers = group.appliers.lock();
        appliers.stuck.remove(&site.route.id.from);
        self.commits = appliers.commits;
    }

    fn is_hopeless(&self, group: &Group, site: &TargetSite) -> bool {
        let appliers = group.appliers.lock();
        group.inbound().filter(|other| other.route.id != site.route.id).all(|other| {
            let peer = &other.route.id.from;
            let is_through =
                self.goals.get(peer).is_some_and(|goal| other.applied.borrow().as_ref() >= Some(goal.position()));
            is_through || appliers.stuck.get(peer).is_some_and(|at| at.is_none_or(|at| at == appliers.commits))
        })
    }

    /// Returns when another attempt may fare better, and otherwise fails with `fault`.
    pub fn wait_for_others(
        &mut self,
        group: &Group,
        site: &TargetSite,
        worker: &Worker,
        fault: Fault,
    ) -> Result<(), Fault> {
        if self.was_last_hope {
            return Err(fault);
        }
        group.appliers.lock().stuck.insert(site.route.id.from.clone(), Some(self.commits));
        let waiting = Fault::transient("a change does not fit yet, and waits for what the other peers wrote before it");
        worker.status.set(
            State::Waiting,
            Some(waiting.cause(fault.report(None).split_whitespace().collect::<Vec<_>>().join(" "))),
        );
        loop {
            for other in group.inbound().filter(|other| other.route.id != site.route.id) {
                if !self.goals.contains_key(&other.route.id.from) {
                    let now = Group::ask_standing(other, worker, true).ok().and_then(|standing| standing.now);
                    self.goals.extend(now.map(|now| (other.route.id.from.clone(), now)));
                }
            }
            worker.cancel.pause(LOOK_EVERY);
            worker.cancel.check()?;
            if group.appliers.lock().commits != self.commits {
                return Ok(());
            }
            // The count is read again, since a commit may be what ended the hope.
            if self.is_hopeless(group, site) {
                let _turn = group.turn(worker)?;
                return if group.appliers.lock().commits == self.commits { Err(fault) } else { Ok(()) };
            }
        }
    }
}
