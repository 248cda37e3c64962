//! The Collector: stores one route's batches in a trail on its target's node.
//!
//! It acknowledges a batch only once that is synced, and passes on as applied only what the target has
//! committed. The source's trail is purged on the second alone, so this one can always be fetched again.

use crate::link::{Receiver, Sender};
use crate::manager::{Halt, Shift, TargetSite, Worker, blocking};
use crate::telemetry::of_batch;
use actix::prelude::*;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tracing::Instrument;
use trailgate_protocol::batch::Batch;
use trailgate_protocol::custody::Ack;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::link::{Feed, RouteRequest};
use trailgate_protocol::position::Position;
use trailgate_protocol::status::State;
use trailgate_trail::failpoint::failpoint;
use trailgate_trail::{TrailError, Writer};

/// The applier does not wait for a sync, so one sync may as well cover many small batches.
const ACKNOWLEDGE_EVERY: Duration = Duration::from_millis(25);

pub struct Collector {
    site: Arc<TargetSite>,
    shift: Shift,
}

impl Collector {
    pub fn new(site: Arc<TargetSite>, shift: Shift) -> Self {
        Self { site, shift }
    }
}

impl AsMut<Shift> for Collector {
    fn as_mut(&mut self) -> &mut Shift {
        &mut self.shift
    }
}

impl Actor for Collector {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        let (site, worker) = (self.site.clone(), self.shift.worker.clone());
        Shift::run(self, context, async move {
            let same_trail = site.trail.writer();
            match collect(&site, &worker).await {
                Err(fault) if fault.details().recovery == Recovery::Resync => {
                    blocking(move || confirm_gap(&site, &worker, &same_trail, fault)).await
                }
                outcome => outcome,
            }
        });
    }
}

impl Handler<Halt> for Collector {
    type Result = ();

    fn handle(&mut self, _: Halt, context: &mut Context<Self>) {
        self.shift.end(Ok(()), context);
    }
}

fn applied(site: &TargetSite) -> Result<Position, TrailError> {
    site.applied.borrow().clone().ok_or(TrailError::Rewound)
}

async fn sync(writer: &Writer) -> Result<(), Fault> {
    let writer = writer.clone();
    blocking(move || Ok(writer.sync()?)).await
}

/// The source may have purged what this trail lacks because another process applied it. That is no gap:
/// the trail is given up, which makes the applier start again from the target's checkpoint.
fn confirm_gap(site: &TargetSite, worker: &Worker, same_trail: &Writer, gap: Fault) -> Result<(), Fault> {
    let checkpoint = site.connect(&worker.cancel)?.progress()?.checkpoint;
    let own = site.trail.standing().map(|own| own.reached);
    same_trail.check()?;
    if checkpoint
        .zip(own)
        .is_some_and(|(theirs, own)| theirs.history == own.history && theirs.position() <= own.position())
    {
        return Err(gap);
    }
    site.forget_trail()?;
    Err(Fault::transient("the target's checkpoint has moved past this node's trail"))
}

async fn collect(site: &TargetSite, worker: &Worker) -> Result<(), Fault> {
    let status = &worker.status;
    if site.applied.borrow().is_none() {
        status.set(State::Waiting, None);
        drop(site.applied.subscribe().wait_for(Option::is_some).await);
    }
    worker.peers.wait_for(&site.route.source_node, |fault| status.set(State::Waiting, Some(fault))).await?;

    let writer = site.trail.writer();
    let standing = site.trail.standing().ok_or(TrailError::NotStarted)?;
    if *standing.reached.position() < applied(site)? {
        return Err(Fault::transient("the trail was cut back, and the applier has yet to line it up again"));
    }
    // Saying where it stands acknowledges all that came before.
    sync(&writer).await?;
    let follow = RouteRequest::Follow { standing: standing.clone(), applied: applied(site)? };
    let mut stream = worker.peers.ask_source(&site.route, follow).await?;
    stream.receiver.reply::<Feed>().await?;
    status.advance(State::Running, &standing.reached.history, Some(&standing.reached.bookmark), 0);

    let stored = watch::Sender::new(0);
    tokio::select! {
        outcome = store(site, worker, &writer, &stored, &mut stream.receiver) => outcome,
        outcome = acknowledge(site, &writer, stored.subscribe(), &mut stream.sender) => outcome,
    }
}

async fn store(
    site: &TargetSite,
    worker: &Worker,
    writer: &Writer,
    stored: &watch::Sender<u64>,
    receiver: &mut Receiver,
) -> Result<(), Fault> {
    let mut is_full = site.is_full.subscribe();
    // With nothing whole left to apply, waiting would free no room.
    let has_work =
        || site.trail.standing().is_some_and(|own| Some(own.reached.position()) > site.applied.borrow().as_ref());
    while let Some(bytes) = receiver.data().await? {
        drop(is_full.wait_for(|is_full| !is_full || !has_work()).await);
        let batch = Batch::decode(bytes)?;
        let (header, (writer, copy)) = (batch.header(), (writer.clone(), batch.clone()));
        let span = of_batch(tracing::debug_span!("collect", bytes = batch.bytes().len()), header.id);
        blocking(move || Ok(writer.append(copy).inspect(|()| failpoint("collector.after_store"))?))
            .instrument(span)
            .await?;
        stored.send_modify(|count| *count += 1);
        worker.status.advance(State::Running, &header.history, header.end.as_ref(), header.changes.into());
    }
    Err(Fault::transient("the pump ended the stream"))
}

async fn acknowledge(
    site: &TargetSite,
    writer: &Writer,
    mut stored: watch::Receiver<u64>,
    sender: &mut Sender,
) -> Result<(), Fault> {
    let (mut progress, mut trail, mut durable) = (site.applied.subscribe(), site.trail.watch(), 0);
    loop {
        let count = *stored.borrow_and_update();
        if count > durable {
            failpoint("collector.before_sync");
            sync(writer).await?;
            failpoint("collector.after_sync");
            durable = count;
        }
        writer.check()?;
        sender.send(&Ack { durable, applied: applied(site)? }).await?;
        failpoint("collector.after_acknowledgement");
        tokio::select! {
            _ = stored.changed() => {}
            _ = progress.changed() => {}
            _ = trail.changed() => {}
        }
        tokio::time::sleep(ACKNOWLEDGE_EVERY).await;
    }
}
