//! Loads a peer: rows, versions and the giver's checkpoints, from one snapshot.
//!
//! The giver must hold all that this peer has applied or passed over, and all that it has written itself.
//! Were it behind, the load would take changes away that no route will bring again. Each route into this
//! peer then skips what the giver had of it.
//!
//! A table gets its triggers in the transaction that loads it. Until then nothing that is done to it
//! reaches the other peers, so it can be emptied without harm.

use super::group::Sharing;
use super::{Group, Joiner};
use crate::load::{Fill, Job, Lane, Loader, every_table, fetch_catalog, job};
use crate::manager::pause_after;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use trailgate_config::{LoadMode, Route};
use trailgate_databases::{Presence, SharedTable, Target, TextRow};
use trailgate_protocol::custody::CustodyError;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::{Catalog, RouteRequest, Start};
use trailgate_protocol::peers::{Positions, check_keys, covers};
use trailgate_protocol::schema::{Definition, Table, TableName};
use trailgate_protocol::status::State;

/// The other routes into this peer stand still meanwhile.
const GIVER_PATIENCE: Duration = Duration::from_secs(5);

/// A job, or the reason against it, for each of the giver's tables that this peer does not share or that
/// is `marked` for a reload. `may_skip` says that the two are known to begin with equal rows. Changes nothing.
pub fn plan(
    route: &Route,
    tables: Vec<Definition>,
    marked: &[TableName],
    may_skip: bool,
    target: &mut dyn Target,
) -> Result<Vec<Result<Job, Fault>>, Fault> {
    let (shared, mut jobs) = (target.shared_tables()?, Vec::new());
    for definition in tables {
        let name = &definition.table.name;
        let mode = match (shared.iter().find(|shared| shared.name.is_like(name)), route.load) {
            _ if marked.iter().any(|marked| marked.is_like(name)) => LoadMode::Replace,
            (Some(_), _) => continue,
            (None, _) if marked.contains(&every_table()) => LoadMode::Replace,
            (None, LoadMode::None) if !may_skip => LoadMode::Empty,
            (None, mode) => mode,
        };
        let policy = route.peering.iter().map(|peering| peering.policy(name)).next().cloned().unwrap_or_default();
        let (own, number) = (target.describe(name)?, own_number(route, target)?);
        let checked = target
            .check_sharing(&definition, &policy, number)
            .and_then(|_| check_keys(&definition, own.as_ref(), target.engine()));
        jobs.push(checked.and_then(|()| job(route, definition, mode, false, target)));
    }
    Ok(jobs)
}

/// The residue class that the route's target has, or will have if the flow begins as the file has it.
pub fn own_number(route: &Route, target: &mut dyn Target) -> Result<u8, Fault> {
    let place =
        route.peering.iter().flat_map(|peering| &peering.peers).take_while(|peer| **peer != route.id.to).count();
    Ok(target.member()?.map_or(place as u8 + 1, |member| member.number))
}

fn written_meanwhile(table: &TableName) -> Fault {
    Fault::transient("a table is being written to on the peer that is to be loaded")
        .table(table)
        .remedy("pause the application's writes to it on this peer, until the load has begun")
}

/// What each table's load needs to know.
struct Seeding<'a> {
    group: &'a Group,
    giver: &'a str,
    /// The giver's version tables, by the names of their tables.
    versions: BTreeMap<TableName, Table>,
    /// The tables that are shared here already, each with the mark of this peer's own writes so far.
    own_writes: Vec<(SharedTable, TextRow)>,
}

impl Seeding<'_> {
    fn load(&self, lane: &mut Lane<'_>, job: &Job) -> Result<(), Fault> {
        let (name, snapshot) = (&job.definition.table.name, lane.snapshot);
        let moved = || Fault::transient("the giver's shared tables changed as the load began");
        let applied = snapshot.applied.iter().find(|(table, _)| table == name).map(|(_, applied)| applied);
        let (applied, versions) = applied.zip(self.versions.get(name)).ok_or_else(moved)?;
        if let Some((own, shared)) = self.group.to_share(lane.target, name)? {
            lane.target.check_sharing(&own, &shared.policy, shared.number)?;
            lane.target.prepare_versions(&shared)?;
        }
        lane.target.enter_group()?;
        lane.fill(job, |target, slot| {
            target.lock_table(slot)?;
            let is_undisturbed = match self.own_writes.iter().find(|(shared, _)| shared.name.is_like(name)) {
                Some((shared, before)) => target.own_writes(shared)? == *before,
                None if job.fill == Fill::Insert => {
                    matches!(target.inspect(&job.definition)?, Presence::Present { has_rows: false })
                }
                None => true,
            };
            if is_undisturbed { Ok(()) } else { Err(written_meanwhile(name)) }
        })?;
        let shared = self.group.share(lane.target, name, Sharing::Copy)?;
        if shared.key != SharedTable::key_of(&job.definition.table) {
            return Err(Fault::definite("a table has different keys on two peers")
                .remedy("give it the same primary key on every peer"));
        }
        let landing = lane.target.version_table(&shared);
        let (slot, _) = lane.target.bind(&Table { name: landing.clone(), ..versions.clone() })?;
        lane.copy_rows(versions, slot, Fill::Insert, Some(&landing))?;

        let mut member = lane.target.member()?.ok_or_else(moved)?;
        member.floor = snapshot.floor;
        lane.target.save_member(&member)?;
        for route in self.group.inbound().map(|site| &site.route.id) {
            let position = if route.from == self.giver {
                &snapshot.position
            } else {
                applied.get(&route.from).ok_or_else(moved)?.position()
            };
            let mut ledger = lane.target.of_route(&route.key());
            ledger.forget_table(&shared.name)?;
            ledger.record_load(&Table::named(shared.name.clone()), position)?;
        }
        Ok(())
    }
}

impl Joiner<'_> {
    /// Loads the tables that the route's source shares and this peer does not. The seed first has it share
    /// those that only it has.
    pub fn take_new_tables(&mut self, mut catalog: Catalog) -> Result<(), Fault> {
        let (site, group, mut wanted) = (self.site, self.group, Vec::new());
        if group.seed() == group.database && !catalog.unshared.is_empty() {
            let _turn = group.turn(self.worker)?;
            let shared: Vec<TableName> =
                group.standings(self.worker)?.into_values().flat_map(|other| other.tables).collect();
            for name in catalog.unshared.iter().filter(|name| !shared.iter().any(|shared| shared.is_like(name))) {
                wanted.extend(self.target.describe(name)?.is_none().then(|| name.clone()));
            }
            if !wanted.is_empty() {
                self.worker.ask::<()>(&site.route, RouteRequest::Share { tables: wanted })?;
                catalog = fetch_catalog(site, self.worker, Start::Known)?;
            }
        }
        self.load(catalog)
    }

    pub(super) fn load(&mut self, catalog: Catalog) -> Result<(), Fault> {
        let (site, group, worker, giver) = (self.site, self.group, self.worker, self.site.route.id.from.as_str());
        if self.target.progress()?.checkpoint.is_some_and(|checkpoint| checkpoint.history != catalog.start.history) {
            return Err(CustodyError::OtherHistory.into());
        }
        let _turn = group.turn(worker)?;
        let mut member = self.target.member()?.ok_or_else(|| Fault::transient("the peer's set-up is gone"))?;
        let (marks, is_seeding) = (self.marks()?, member.loading_from.is_some());
        if member.loading_from.as_ref().is_some_and(|from| from != giver) {
            return Err(Fault::transient("the peer is to be loaded from another"));
        }
        let marked: Vec<TableName> = marks.iter().map(|(_, name)| name.clone()).collect();
        let may_skip = is_seeding && Group::ask_standing(site, worker, false)?.founders.contains(&group.database);
        let names = catalog.tables.iter().map(|definition| definition.table.name.clone());
        let versions: BTreeMap<_, _> = names.zip(catalog.versions).collect();
        let offered: Vec<TableName> = versions.keys().cloned().collect();
        let mut jobs = plan(&site.route, catalog.tables, &marked, may_skip, self.target)?
            .into_iter()
            .collect::<Result<Vec<_>, _>>()?;
        for skipped in jobs.extract_if(.., |job| job.fill == Fill::Skip).collect::<Vec<_>>() {
            Group::transact(self.target, |target| group.share(target, &skipped.definition.table.name, Sharing::First))?;
        }

        if !jobs.is_empty() {
            let mut own_writes = Vec::new();
            for shared in self.target.shared_tables()? {
                if jobs.iter().any(|job| shared.name.is_like(&job.definition.table.name)) {
                    let mark = self.target.own_writes(&shared)?;
                    own_writes.push((shared, mark));
                }
            }
            self.await_giver(!own_writes.is_empty())?;
            let (seeding, mut loader) =
                (Seeding { group, giver, versions, own_writes }, Loader { site, worker, target: self.target });
            loader.provide(&jobs)?;
            // One at a time: each takes the roster's row.
            loader.copy_with(jobs, 1, |lane, job| seeding.load(lane, job))?;
        }
        if !is_seeding {
            return Ok(());
        }
        member.loading_from = None;
        let marks = self.marks()?;
        // What the giver no longer has is no longer shared.
        let mut dropped = self.target.shared_tables()?;
        dropped
            .retain(|shared| marked.contains(&shared.name) && !offered.iter().any(|name| name.is_like(&shared.name)));
        Group::transact(self.target, |target| {
            dropped
                .iter()
                .try_for_each(|shared| target.forget_shared(shared).and_then(|()| target.stop_versions(shared)))?;
            marks.iter().try_for_each(|(route, name)| target.of_route(route).forget_table(name))?;
            target.save_member(&member)
        })
    }

    /// The tables that are marked for a reload, each with the route that has the mark.
    fn marks(&mut self) -> Result<Vec<(String, TableName)>, Fault> {
        let mut marks = Vec::new();
        for route in self.group.every_route() {
            let tables = self.target.of_route(&route).progress()?.tables;
            marks.extend(
                tables
                    .into_iter()
                    .filter(|loaded| loaded.position.is_none())
                    .map(|loaded| (route.clone(), loaded.table.name)),
            );
        }
        Ok(marks)
    }

    fn await_giver(&mut self, has_written: bool) -> Result<(), Fault> {
        let (site, group, worker, started) = (self.site, self.group, self.worker, Instant::now());
        let mut needed: Positions = group.applied(self.target)?;
        if let Some(other) = group.inbound().find(|other| !needed.contains_key(&other.route.id.from)) {
            return Err(Fault::transient(format!("{} has yet to find its start", other.route.id)));
        }
        needed.remove(&site.route.id.from);
        if has_written {
            needed.insert(group.database.clone(), group.capture.now(&worker.cancel)?);
        }
        loop {
            let applied = Group::ask_standing(site, worker, false)?.applied;
            let Some((peer, _)) = needed.iter().find(|(peer, wanted)| !covers(&applied, peer, wanted)) else {
                return Ok(());
            };
            let behind = Fault::transient(format!(
                "{} has yet to apply what {peer} wrote, before it can give its rows",
                site.route.id.from
            ));
            if started.elapsed() > GIVER_PATIENCE || !worker.cancel.pause(pause_after(started)) {
                return Err(behind);
            }
            worker.status.set(State::Waiting, Some(behind));
        }
    }
}
