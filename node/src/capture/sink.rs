//! Puts the batches that capture cuts into the trail.

use crate::manager::{SourceSite, Status};
use crate::telemetry::of_batch;
use std::time::{Duration, Instant};
use trailgate_databases::{LogSink, Origin};
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::Position;
use trailgate_protocol::status::State;
use trailgate_trail::Writer;
use trailgate_trail::failpoint::failpoint;

/// Progress through a log with nothing for us in it is recorded too, or quiet tables would pin that log.
const RECORD_PROGRESS_EVERY: Duration = Duration::from_secs(5);

pub(super) struct TrailSink<'a> {
    site: &'a SourceSite,
    /// Until the log has shown that it continues the trail.
    unproven: Option<Origin>,
    writer: Writer,
    status: &'a Status,
    stored_at: Instant,
}

impl<'a> TrailSink<'a> {
    pub fn new(site: &'a SourceSite, writer: Writer, status: &'a Status, origin: Origin) -> Self {
        Self { site, unproven: Some(origin), writer, status, stored_at: Instant::now() }
    }
}

impl LogSink for TrailSink<'_> {
    fn store(&mut self, cutter: &mut Cutter) -> Result<(), Fault> {
        if let Some(origin) = self.unproven.take_if(|_| !cutter.is_replaying()) {
            let start = self.site.trail.standing().map(|standing| standing.reached.bookmark);
            tracing::info!("capturing from {}", start.as_ref().map_or(&origin.oldest, |start| &start.position));
            self.status.advance(State::Running, &origin.history, start.as_ref(), 0);
            self.site.log_end.send_replace(Some(origin.newest));
        }
        for batch in cutter.take_ready() {
            let header = batch.header();
            let _span = of_batch(tracing::debug_span!("store", changes = header.changes), header.id).entered();
            // Should the trail be cut back, this is how the pumps know that their collectors are not ahead of the log.
            self.site.log_end.send_modify(|end| {
                end.iter_mut()
                    .zip(&header.end)
                    .for_each(|(end, reached)| *end = reached.position.clone().max(end.clone()));
            });
            self.writer.append(batch.clone())?;
            failpoint("capture.after_store");
            self.status.advance(State::Running, &header.history, header.end.as_ref(), header.changes.into());
            self.stored_at = Instant::now();
        }
        Ok(())
    }

    fn idle(&mut self, cutter: &mut Cutter) -> Result<(), Fault> {
        self.writer.check()?;
        if self.stored_at.elapsed() > RECORD_PROGRESS_EVERY { cutter.cut_progress() } else { cutter.cut_whole() }?;
        self.store(cutter)
    }

    fn settle(&mut self, cutter: &mut Cutter) -> Result<(), Fault> {
        cutter.cut_progress()?;
        self.store(cutter)?;
        Ok(self.site.trail.seal_if_older(Duration::ZERO)?)
    }

    fn released(&self) -> Option<Position> {
        failpoint("capture.before_release");
        self.site.trail.sealed()
    }
}
