//! One database's part in one flow of peers, shared by all the routes that end at it.

use crate::load::every_table;
use crate::manager::{Retired, SourceSite, TargetSite, Worker};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use trailgate_config::{Peering, Route};
use trailgate_databases::{Cancel, Member, SharedTable, Target};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::{PeerStanding, RouteRequest};
use trailgate_protocol::peers::Positions;
use trailgate_protocol::position::{Checkpoint, Position};
use trailgate_protocol::schema::{Definition, TableName};

/// Two peers that load from each other each hold the turn that the other needs, so one must give up.
const TURN_PATIENCE: Duration = Duration::from_secs(5);

/// While it is held, no other route writes to this peer.
pub type Turn = tokio::sync::OwnedMutexGuard<()>;

/// Why a table is being given its triggers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sharing {
    First,
    /// Another peer shares it already.
    Copy,
    Mended,
    NewRule,
    NewDelta,
}

pub struct Group {
    pub flow: String,
    pub database: String,
    pub peering: Arc<Peering>,
    pub capture: Arc<SourceSite>,
    inbound: Vec<Arc<TargetSite>>,
    retired: Retired,
    turn: Arc<tokio::sync::Mutex<()>>,
    pub(super) appliers: Mutex<Appliers>,
    /// How far each other peer has said that it has applied.
    pub(super) heard: Mutex<BTreeMap<String, Positions>>,
}

#[derive(Default)]
pub(super) struct Appliers {
    /// Counts their transactions that changed something.
    pub commits: u64,
    /// By source: the count at which its applier last failed, or `None` if it has stopped.
    pub stuck: BTreeMap<String, Option<u64>>,
}

impl Group {
    /// `inbound` are the routes of one flow into one database. `None` if that is no flow of peers.
    pub fn new(inbound: &[Arc<TargetSite>], retired: Retired) -> Option<Self> {
        let first = inbound.first()?;
        let (turn, appliers, heard) = Default::default();
        Some(Self {
            flow: first.route.id.flow.clone(),
            database: first.route.id.to.clone(),
            peering: first.route.peering.clone()?,
            capture: first.capture.clone()?,
            inbound: inbound.into(),
            retired,
            turn,
            appliers,
            heard,
        })
    }

    /// The routes from the peers that are not retired.
    pub fn inbound(&self) -> impl Iterator<Item = &Arc<TargetSite>> {
        self.inbound.iter().filter(|site| !self.retired.has(&site.route.id.from))
    }

    /// The keys of the routes into this peer, those from retired peers too.
    pub(super) fn every_route(&self) -> impl Iterator<Item = String> {
        self.inbound.iter().map(|site| site.route.id.key())
    }

    pub(super) fn route_from(&self, peer: &str) -> Result<&TargetSite, Fault> {
        let found = self.inbound.iter().find(|site| site.route.id.from == peer);
        found
            .map(|site| &**site)
            .ok_or_else(|| Fault::definite(format!("{peer} is no other peer of flow {}", self.flow)))
    }

    /// Any of the routes: they all have the flow's settings.
    pub(super) fn route(&self) -> &Route {
        &self.inbound[0].route
    }

    /// The peer that decides which tables are shared.
    pub(super) fn seed(&self) -> &str {
        let mut peers = [&self.peering.seed].into_iter().chain(&self.peering.peers);
        peers.find(|peer| !self.retired.has(peer)).unwrap_or(&self.database)
    }

    /// Its ledger is that of some route. [`Target::set_up`] would end that route's sessions.
    pub fn connect(&self, cancel: &Cancel) -> Result<Box<dyn Target>, Fault> {
        self.inbound[0].connect(cancel)
    }

    pub fn turn(&self, worker: &Worker) -> Result<Turn, Fault> {
        worker.wait(async { Ok(self.turn.clone().lock_owned().await) })
    }

    /// For work that another peer is waiting on.
    pub fn turn_soon(&self, worker: &Worker) -> Result<Turn, Fault> {
        let busy = |_| Fault::transient(format!("{} is busy with a load or a large transaction", self.database));
        worker.wait(async { tokio::time::timeout(TURN_PATIENCE, self.turn.clone().lock_owned()).await.map_err(busy) })
    }

    /// Runs `work` in one transaction of the group's. The caller has the turn.
    pub(super) fn transact<T>(
        target: &mut dyn Target,
        work: impl FnOnce(&mut dyn Target) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        target.begin()?;
        match target.enter_group().and_then(|_| work(target)) {
            Ok(value) => target.commit().map(|()| value),
            // If this fails too, the connection is gone, and the transaction with it.
            Err(fault) => Err((target.rollback(), fault).1),
        }
    }

    pub fn committed(&self, changes: u64) {
        self.appliers.lock().commits += u64::from(changes > 0);
    }

    /// Runs the applier of `site`, and lets the others know if it has stopped.
    pub fn while_applying(&self, site: &TargetSite, apply: impl FnOnce() -> Result<(), Fault>) -> Result<(), Fault> {
        self.appliers.lock().stuck.remove(&site.route.id.from);
        apply().inspect_err(|fault| {
            self.appliers.lock().stuck.extend((!fault.is_transient()).then(|| (site.route.id.from.clone(), None)))
        })
    }

    pub fn check_seeded(&self, target: &mut dyn Target) -> Result<Member, Fault> {
        let member = target.member()?.filter(|member| member.loading_from.is_none());
        member.ok_or_else(|| Fault::transient(format!("{} has yet to be loaded", self.database)))
    }

    /// Whether the group shares nothing yet, and this peer is to begin it.
    pub fn is_founding(&self, cancel: &Cancel) -> Result<bool, Fault> {
        Ok(self.seed() == self.database && self.connect(cancel)?.shared_tables()?.is_empty())
    }

    /// Each route's checkpoint.
    pub(super) fn applied(&self, target: &mut dyn Target) -> Result<Positions, Fault> {
        Ok(self.holding(target, &[&every_table()])?.pop().unwrap_or_default())
    }

    /// For each of `tables`: the same, or further where its load has brought more.
    pub(super) fn holding(&self, target: &mut dyn Target, tables: &[&TableName]) -> Result<Vec<Positions>, Fault> {
        let mut holding = vec![Positions::new(); tables.len()];
        for site in self.inbound() {
            let progress = target.of_route(&site.route.id.key()).progress()?;
            let Some(checkpoint) = progress.checkpoint else { continue };
            let loads: BTreeMap<_, _> =
                progress.tables.iter().map(|loaded| (&loaded.table.name, &loaded.position)).collect();
            for (table, positions) in tables.iter().zip(&mut holding) {
                let furthest = loads.get(table).copied().into_iter().flatten().fold(checkpoint.position(), Ord::max);
                positions.insert(
                    site.route.id.from.clone(),
                    Checkpoint { bookmark: furthest.clone().into(), ..checkpoint.clone() },
                );
            }
        }
        Ok(holding)
    }

    pub(super) fn ask_standing(site: &TargetSite, worker: &Worker, with_now: bool) -> Result<PeerStanding, Fault> {
        worker.ask(&site.route, RouteRequest::Standing { with_now })
    }

    /// Fails unless every other peer answers.
    pub(super) fn standings(&self, worker: &Worker) -> Result<BTreeMap<&str, PeerStanding>, Fault> {
        self.inbound().map(|site| Ok((site.route.id.from.as_str(), Self::ask_standing(site, worker, false)?))).collect()
    }

    /// How far this peer, which is at `own`, and all the others are known to have applied what `source` wrote.
    pub fn applied_by_all(&self, source: &str, own: Position) -> Position {
        let heard = self.heard.lock();
        let others =
            self.inbound().map(|site| &site.route.id.from).filter(|peer| *peer != source && !self.retired.has(source));
        let position =
            |peer: &String| heard.get(peer).and_then(|applied| applied.get(source)).map(|at| at.position().clone());
        others.map(|peer| position(peer).unwrap_or_default()).fold(own, Position::min)
    }

    /// Starts giving versions to the table that `name` lands in, within the caller's transaction of the group's.
    pub(super) fn share(
        &self,
        target: &mut dyn Target,
        name: &TableName,
        sharing: Sharing,
    ) -> Result<SharedTable, Fault> {
        let gone = || Fault::transient("a table was dropped as it was about to be shared").table(name);
        let (definition, mut shared) = self.to_share(target, name)?.ok_or_else(gone)?;
        let (table, policy) = (&definition.table, &shared.policy);
        if !self.route().selection.includes(&table.name) {
            return Err(Fault::definite("the flow's `tables` take a table on one peer and not on another")
                .table(&table.name)
                .remedy("name it without quotes and without a schema"));
        }
        target
            .check_sharing(&definition, policy, shared.number)?
            .iter()
            .for_each(|warning| tracing::warn!("{}", trailgate_protocol::fault::printable(warning)));
        shared.is_copy = sharing == Sharing::Copy;
        let (keeps_versions, change) = match sharing {
            Sharing::First | Sharing::Copy => (false, None),
            Sharing::Mended => (false, Some("it lost its versions, as when it is rebuilt or given another key")),
            Sharing::NewRule => (true, None),
            Sharing::NewDelta => (true, Some("its delta columns changed")),
        };
        target.save_shared(&shared)?;
        target
            .start_versions(&shared, keeps_versions, change)
            .map_err(|fault| fault.table(&table.name))
            .map(|()| shared)
    }

    /// The table here that `name` lands in, if there is one, and how it would be shared.
    pub(super) fn to_share(
        &self,
        target: &mut dyn Target,
        name: &TableName,
    ) -> Result<Option<(Definition, SharedTable)>, Fault> {
        let Some((definition, member)) = target.describe(name)?.zip(target.member()?) else { return Ok(None) };
        let (names, table) =
            ([&self.capture.scope.cluster, &self.flow, &self.database].map(String::as_str), &definition.table);
        let shared = SharedTable::new(names, member.number, table, self.peering.policy(&table.name));
        Ok(Some((definition, shared)))
    }
}
