//! The source's side of a load.

use super::chosen_tables;
use crate::link::Stream;
use crate::manager::{SourceSite, Worker, blocking};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use trailgate_config::{LoadMode, Route};
use trailgate_databases::{Cancel, Snapshot};
use trailgate_protocol::custody::Standing;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::{Catalog, Feed, SnapshotHandle};
use trailgate_protocol::position::Checkpoint;
use trailgate_protocol::schema::Table;
use trailgate_trail::TrailError;

const CHUNKS_AHEAD: usize = 2;

pub struct LoadServer {
    route: Route,
    site: Arc<SourceSite>,
    worker: Worker,
    snapshots: RefCell<HashMap<u64, Weak<dyn Snapshot>>>,
}

/// Where a route with no checkpoint starts. The trail is kept from there on.
fn fresh_start(site: &SourceSite, route: &Route) -> Result<Checkpoint, Fault> {
    let head = site.trail.standing().ok_or(TrailError::NotStarted)?.reached;
    // With no load to cover them, the changes since this node first ran the route must all be applied.
    let kept_from = site.trail.checkpoints().remove(&route.id.key()).flatten().filter(|_| route.load == LoadMode::None);
    let kept_from = kept_from.map(|position| Checkpoint { history: head.history.clone(), bookmark: position.into() });
    let is_held = |start: &Checkpoint| {
        start.position() <= head.position() && site.trail.reader(&Standing::at(start.clone())).is_ok()
    };
    let start = kept_from.filter(is_held).unwrap_or(head);
    site.trail.set_checkpoint(&route.id.key(), Some(start.position().clone()));
    site.trail.save_checkpoints()?;
    Ok(start)
}

fn catalog(site: &SourceSite, route: &Route, is_fresh: bool, cancel: &Cancel) -> Result<Catalog, Fault> {
    site.check_capturing()?;
    // First, so that the notice of any table that is missing below comes after it.
    let start =
        if is_fresh { fresh_start(site, route)? } else { site.trail.standing().ok_or(TrailError::NotStarted)?.reached };
    let mut source = site.connect(cancel)?;
    let captured: HashSet<_> = source.refresh()?.into_iter().collect();
    let survey = source.survey()?;
    let (mut tables, refusals) = chosen_tables(route, &survey);
    if let Some(refusal) = refusals.into_iter().next() {
        return Err(refusal);
    }
    // One that was created since the refresh is not being logged yet, and will be announced when it is.
    tables.retain(|definition| captured.contains(&definition.table.name));
    if is_fresh {
        route.selection.check_names(&survey.names)?;
    }
    Ok(Catalog { source_identity: source.identity()?, start, tables })
}

impl LoadServer {
    pub fn new(route: Route, site: Arc<SourceSite>, worker: Worker) -> Self {
        Self { route, site, worker, snapshots: RefCell::default() }
    }

    pub async fn catalog(&self, is_fresh: bool, stream: &mut Stream) -> Result<(), Fault> {
        let (site, route, cancel) = (self.site.clone(), self.route.clone(), self.worker.cancel.clone());
        stream.sender.reply(Ok(blocking(move || catalog(&site, &route, is_fresh, &cancel)).await?)).await
    }

    /// Holds a snapshot for as long as `stream` is open.
    pub async fn snapshot(&self, stream: &mut Stream) -> Result<(), Fault> {
        self.site.check_capturing()?;
        let (site, cancel) = (self.site.clone(), Cancel::default());
        let _ends_with_stream = cancel.on_drop();
        let snapshot = tokio::select! {
            taken = blocking(move || site.connect(&cancel)?.snapshot()) => taken?,
            () = stream.receiver.closed() => return Ok(()),
        };
        let handle = SnapshotHandle { id: fastrand::u64(..), position: snapshot.position() };
        self.snapshots.borrow_mut().retain(|_, held| held.strong_count() > 0);
        self.snapshots.borrow_mut().insert(handle.id, Arc::downgrade(&snapshot));
        stream.sender.reply(Ok(handle)).await?;
        stream.receiver.closed().await;
        Ok(())
    }

    pub async fn copy(&self, snapshot: u64, table: Table, stream: &mut Stream) -> Result<(), Fault> {
        if !self.route.selection.includes(&table.name) {
            return Err(Fault::definite("the flow does not take this table").table(&table.name));
        }
        let snapshot = self.snapshots.borrow().get(&snapshot).and_then(Weak::upgrade);
        let snapshot = snapshot.ok_or_else(|| Fault::transient("the load's snapshot is gone"))?;
        let (chunks, mut outbox) = tokio::sync::mpsc::channel(CHUNKS_AHEAD);
        let read = blocking(move || {
            let _span = tracing::debug_span!("read", table = %table.name).entered();
            snapshot.read(&table, &mut |chunk| {
                chunks.blocking_send(chunk).map_err(|_| Fault::transient("the load was given up"))
            })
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
