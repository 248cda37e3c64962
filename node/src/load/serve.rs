//! The source's side of a load.

use super::{Offer, offers, shape_chunk};
use crate::link::Stream;
use crate::manager::{SourceSite, Worker, blocking};
use crate::peers::Group;
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use trailgate_config::{Route, Stamp};
use trailgate_databases::{Cancel, Snapshot};
use trailgate_protocol::chunk::{Chunk, ChunkWriter, Form};
use trailgate_protocol::custody::Standing;
use trailgate_protocol::encoding::Decompressor;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::{Catalog, Feed, SnapshotHandle, Start};
use trailgate_protocol::position::Checkpoint;
use trailgate_protocol::schema::{Table, TableName};
use trailgate_trail::TrailError;

const CHUNKS_AHEAD: usize = 2;

pub struct LoadServer {
    route: Route,
    site: Arc<SourceSite>,
    group: Option<Arc<Group>>,
    worker: Worker,
    snapshots: RefCell<HashMap<u64, Weak<Held>>>,
    /// The mapped tables of the latest catalogue, by their names there.
    mapped: RefCell<HashMap<TableName, Arc<Offer>>>,
}

struct Held {
    snapshot: Arc<dyn Snapshot>,
    unix_micros: i64,
    /// Those of the route's tables, between peers.
    version_tables: Vec<TableName>,
}

/// Where a route with no checkpoint starts. The trail is kept from there on.
fn fresh_start(site: &SourceSite, route: &Route, start: Start) -> Result<Checkpoint, Fault> {
    let head = site.trail.standing().ok_or(TrailError::NotStarted)?.reached;
    // With no load to cover them, the changes since this node first ran the route must all be applied.
    let kept_from = site.trail.checkpoints().remove(&route.id.key()).flatten().filter(|_| start == Start::Kept);
    let kept_from = kept_from.map(|position| Checkpoint { history: head.history.clone(), bookmark: position.into() });
    let is_held = |start: &Checkpoint| {
        start.position() <= head.position() && site.trail.reader(&Standing::at(start.clone())).is_ok()
    };
    let start = kept_from.filter(is_held).unwrap_or(head);
    site.trail.set_checkpoint(&route.id.key(), Some(start.position().clone()));
    site.trail.save_checkpoints()?;
    Ok(start)
}

fn catalog(
    site: &SourceSite,
    group: Option<&Group>,
    route: &Route,
    asked: Start,
    worker: &Worker,
) -> Result<(Catalog, Vec<Offer>), Fault> {
    site.check_capturing()?;
    // First, so that the notice of any table that is missing below comes after it.
    let start = match asked {
        Start::Known => site.trail.standing().ok_or(TrailError::NotStarted)?.reached,
        _ => fresh_start(site, route, asked)?,
    };
    let mut source = site.connect(&worker.cancel)?;
    let (tables, versions, unshared) = Default::default();
    let mut catalog = Catalog { source_identity: source.identity()?, start, tables, versions, unshared };
    // A peer's new route needs only its start, which is given also by one that is itself waiting for a load.
    match group {
        Some(_) if asked != Start::Known => return Ok((catalog, Vec::new())),
        Some(group) => group.check_seeded(&mut *group.connect(&worker.cancel)?).map(drop)?,
        None => {}
    }
    let captured: HashSet<_> = source.refresh()?.into_iter().collect();
    let survey = source.survey()?;
    let (mut offers, refusals) = offers(route, &survey);
    if let Some(refusal) = refusals.into_iter().next() {
        return Err(refusal);
    }
    // One that was created since the refresh is not being logged yet, and will be announced when it is.
    offers.retain(|offer| captured.contains(&offer.source.name));
    let is_first = asked != Start::Known;
    catalog.tables = offers.iter().map(|offer| offer.definition.clone()).collect();
    offers.retain(|offer| offer.shaper.is_some());
    if !route.place.awaits_tables {
        route.mappings.check_guarded(&survey.names)?;
    }
    if group.map_or(Ok(is_first), |group| group.is_founding(&worker.cancel))? && !route.place.awaits_tables {
        route.check_names(&survey.names)?;
    }
    group.map_or(Ok(()), |group| crate::peers::offer(group, worker, &mut catalog)).map(|()| (catalog, offers))
}

fn read_shaped(held: &Held, offer: &Offer, emit: &mut dyn FnMut(Vec<u8>) -> Result<(), Fault>) -> Result<(), Fault> {
    let (position, mut chunks, mut decompressor) =
        (held.snapshot.position(), ChunkWriter::default(), Decompressor::default());
    // The copy comes after every change at its position.
    let stamp = Stamp { position: position.as_str(), unix_micros: held.unix_micros, order: i64::MAX };
    held.snapshot.read(&offer.source, Form::Cells, &mut |packed| {
        shape_chunk(offer, &Chunk::unpack(&packed, &mut decompressor)?, stamp, &mut |row| {
            let put = |out: &mut Vec<u8>| {
                out.extend_from_slice(row.packed());
                Ok::<_, Fault>(())
            };
            chunks.push(put)?.map_or(Ok(()), &mut *emit)
        })
    })?;
    chunks.flush()?.map_or(Ok(()), emit)
}

impl LoadServer {
    pub fn new(route: Route, site: Arc<SourceSite>, group: Option<Arc<Group>>, worker: Worker) -> Self {
        Self { route, site, group, worker, snapshots: RefCell::default(), mapped: RefCell::default() }
    }

    pub async fn catalog(&self, start: Start, stream: &mut Stream) -> Result<(), Fault> {
        let (site, group, route, worker) =
            (self.site.clone(), self.group.clone(), self.route.clone(), self.worker.clone());
        let (catalog, mapped) = blocking(move || catalog(&site, group.as_deref(), &route, start, &worker)).await?;
        self.mapped
            .replace(mapped.into_iter().map(|offer| (offer.definition.table.name.clone(), offer.into())).collect());
        stream.sender.reply(Ok(catalog)).await
    }

    /// Holds a snapshot for as long as `stream` is open.
    pub async fn snapshot(&self, stream: &mut Stream) -> Result<(), Fault> {
        self.site.check_capturing()?;
        let (site, group, mut worker) = (self.site.clone(), self.group.clone(), self.worker.clone());
        worker.cancel = Cancel::default();
        let _ends_with_stream = worker.cancel.on_drop();
        let take = move || {
            let _slot = worker.wait(async { Ok(site.snapshots.acquire().await) })?;
            // While no other peer's changes are being applied, the checkpoints are those of the snapshot.
            let _turn = group.as_ref().map(|group| group.turn_soon(&worker)).transpose()?;
            let snapshot = site.connect(&worker.cancel)?.snapshot()?;
            let mut handle =
                SnapshotHandle { id: fastrand::u64(..), position: snapshot.position(), applied: Vec::new(), floor: 0 };
            let version_tables =
                group.map(|group| crate::peers::describe_snapshot(&group, &worker, &mut handle)).transpose()?;
            Ok((
                Arc::new(Held {
                    snapshot,
                    unix_micros: crate::clock::unix_micros(),
                    version_tables: version_tables.unwrap_or_default(),
                }),
                handle,
            ))
        };
        let (snapshot, handle) = tokio::select! {
            taken = blocking(take) => taken?,
            () = stream.receiver.closed() => return Ok(()),
        };
        self.snapshots.borrow_mut().retain(|_, held| held.strong_count() > 0);
        self.snapshots.borrow_mut().insert(handle.id, Arc::downgrade(&snapshot));
        stream.sender.reply(Ok(handle)).await?;
        stream.receiver.closed().await;
        Ok(())
    }

    pub async fn copy(&self, snapshot: u64, table: Table, form: Form, stream: &mut Stream) -> Result<(), Fault> {
        let held = self.snapshots.borrow().get(&snapshot).and_then(Weak::upgrade);
        let held = held.ok_or_else(|| Fault::transient("the load's snapshot is gone"))?;
        let offer = self
            .mapped
            .borrow()
            .get(&table.name)
            .filter(|offer| offer.definition.table.columns == table.columns)
            .cloned();
        let goes_as_it_is = self.route.selection.includes(&table.name)
            && self.route.mappings.of(&table.name).iter().any(|mapping| mapping.lineage().is_none());
        if offer.is_none() && table.lineage.is_some() {
            return Err(Fault::transient("the source's tables must be asked for again").table(&table.name));
        } else if offer.is_none() && !goes_as_it_is && !held.version_tables.contains(&table.name) {
            return Err(Fault::definite("the flow does not take this table as it is").table(&table.name));
        }
        let (chunks, mut outbox) = tokio::sync::mpsc::channel(CHUNKS_AHEAD);
        let read = blocking(move || {
            let _span = tracing::debug_span!("read", table = %table.name).entered();
            let emit = &mut |chunk| chunks.blocking_send(chunk).map_err(|_| Fault::transient("the load was given up"));
            match offer {
                Some(offer) if offer.definition.table.is_shaped() => read_shaped(&held, &offer, emit),
                Some(renamed) => held.snapshot.read(&renamed.source, form, emit),
                None => held.snapshot.read(&table, form, emit),
            }
        });
        let sender = &mut stream.sender;
        // This owns the outbox, so a lost link ends the reader too.
        let send = async move {
            while let Some(chunk) = outbox.recv().await {
                sender.data(Vec::into(chunk)).await?;
            }
            Ok(())
        };
        let (read, sent) = tokio::join!(read, send);
        sent.and(read)?;
        stream.sender.reply(Ok(Feed::End)).await
    }
}
