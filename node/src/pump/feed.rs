//! Sends the trail from where the collector stands, at most a window ahead of what it has acknowledged.

use super::reshape::Reshaper;
use crate::link::{Receiver, Sender, Stream};
use crate::manager::{SourceSite, Status, blocking};
use crate::telemetry::of_batch;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tracing::Instrument;
use trailgate_config::Route;
use trailgate_protocol::batch::Batch;
use trailgate_protocol::custody::{Ack, Standing, Window};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::gate::Gate;
use trailgate_protocol::link::Feed;
use trailgate_protocol::position::{Checkpoint, History, Position};
use trailgate_protocol::status::State;
use trailgate_trail::failpoint::failpoint;
use trailgate_trail::{Reader, TrailError};

const WINDOW_BYTES: usize = 16 << 20;

pub(super) async fn run(
    route: &Arc<Route>,
    site: &SourceSite,
    status: &Status,
    standing: Standing,
    applied: Position,
    stream: &mut Stream,
) -> Result<(), Fault> {
    let (trail, reached) = (site.trail.clone(), standing.reached.clone());
    tokio::select! {
        outcome = catch_up_with(site, &reached) => outcome?,
        () = stream.receiver.closed() => return Ok(()),
    }
    let reader = blocking(move || Ok(trail.reader(&standing)?)).await?;
    site.trail.set_checkpoint(&route.id.key(), Some(applied));
    stream.sender.reply(Ok(Feed::Start)).await?;
    status.advance(State::Running, &reached.history, Some(&reached.bookmark), 0);

    let window = watch::Sender::new(Window::new(WINDOW_BYTES));
    tokio::select! {
        outcome = send(route, site, status, reader, &window, &mut stream.sender) => outcome,
        outcome = take_acknowledgements(route, site, status, &reached.history, &window, &mut stream.receiver) => outcome,
    }
}

/// A collector may be ahead of a trail that lost its open segment, but never ahead of the source's log.
/// Where the two end alike, no batch will come to show that they got there by different changes.
async fn catch_up_with(site: &SourceSite, theirs: &Checkpoint) -> Result<(), Fault> {
    let (position, mut appended) = (theirs.position(), site.trail.watch());
    loop {
        let own = site.trail.standing().ok_or(TrailError::NotStarted)?.reached;
        if own.history != theirs.history || own.position() > position {
            return Ok(());
        }
        if own.position() == position {
            return Ok(Gate::new(theirs.bookmark.clone()).enter(&own.bookmark)?);
        }
        site.check_capturing()?;
        if let Some(end) = site.log_end.borrow().as_ref().filter(|end| *end < position) {
            return Err(Fault::broken_history(format!(
                "the target has {position}, but the source's log ends at {end}"
            )));
        }
        // Capture may also stop, which appends nothing.
        drop(tokio::time::timeout(Duration::from_secs(1), appended.changed()).await);
    }
}

async fn send(
    route: &Arc<Route>,
    site: &SourceSite,
    status: &Status,
    mut reader: Reader,
    window: &watch::Sender<Window>,
    sender: &mut Sender,
) -> Result<(), Fault> {
    let (mut appended, mut acknowledged) = (site.trail.watch(), window.subscribe());
    let mut reshaper = Reshaper::new(route)?;
    loop {
        // Neither wait can fail, since both senders outlive this.
        drop(acknowledged.wait_for(Window::is_open).await);
        let mut batch = reader.next_in_memory();
        if batch.is_none() && reader.has_next()? {
            (batch, reader) = blocking(move || Ok((reader.read()?, reader))).await?;
        }
        let Some(batch) = batch else {
            reader.close_segment();
            drop(appended.changed().await);
            continue;
        };
        let mut batch = chosen_changes(route, batch).await?;
        if reshaper.has_work_in(&batch) {
            (batch, reshaper) = blocking(move || Ok((reshaper.reshape(&batch)?, reshaper))).await?;
        }
        let (header, bytes) = (batch.header(), batch.bytes().len());
        window.send_modify(|window| window.sent(bytes, header.end.clone()));
        sender.data(batch.bytes().clone()).instrument(of_batch(tracing::debug_span!("send", bytes), header.id)).await?;
        failpoint("pump.after_send");
        status.update(|status| status.changes += u64::from(header.changes));
    }
}

/// The trail holds what any route wants. What this one does not must never leave this host.
/// Nor may a change go back to where it has been.
async fn chosen_changes(route: &Arc<Route>, batch: Batch) -> Result<Batch, Fault> {
    let header = batch.header();
    let may_have_paths = header.changes > 0 && !route.place.fed_by.is_empty();
    if !may_have_paths && header.tables.iter().all(|table| route.selection.includes(table)) {
        return Ok(batch);
    }
    let route = route.clone();
    blocking(
        move || Ok(batch.retain(|table| route.selection.includes(table), |path| route.may_pass(path.databases()))?),
    )
    .await
}

async fn take_acknowledgements(
    route: &Route,
    site: &SourceSite,
    status: &Status,
    history: &History,
    window: &watch::Sender<Window>,
    receiver: &mut Receiver,
) -> Result<(), Fault> {
    let (key, same_trail) = (route.id.key(), site.trail.writer());
    loop {
        let ack: Ack = receiver.receive().await?;
        let mut durable = Ok(None);
        window.send_modify(|window| durable = window.handle(&ack));
        status.advance(State::Running, history, durable?.as_ref(), 0);
        // A position of one history must not purge the trail of the next.
        same_trail.check()?;
        site.trail.set_checkpoint(&key, Some(ack.applied));
        failpoint("pump.after_acknowledgement");
    }
}
