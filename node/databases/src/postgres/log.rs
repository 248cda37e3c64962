//! Reads the log: by streaming while caught up, and in bulk when far behind.

use super::error::{PgError, PgResult};
use super::pgoutput::Decoder;
use super::setup::Setup;
use super::{Lsn, backlog, stream};
use crate::LogSink;
use std::time::{Duration, Instant};
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::fault::Fault;

const RETRY_BULK_AFTER: Duration = Duration::from_secs(60);

/// What both ways of reading feed.
pub(super) struct Reading<'a> {
    pub decoder: Decoder<'a>,
    pub cutter: &'a mut Cutter,
    pub sink: &'a mut dyn LogSink,
    bulk_refused_at: Option<Instant>,
}

impl Reading<'_> {
    /// How far the server may forget.
    pub fn released(&self) -> PgResult<Option<Lsn>> {
        self.sink.released().map(|position| Lsn::parse(position.as_str())).transpose()
    }

    /// Whether it is worth reading in bulk from here.
    pub fn is_far_behind(&mut self) -> PgResult<bool> {
        if self.bulk_refused_at.is_some_and(|at| at.elapsed() < RETRY_BULK_AFTER) {
            return Ok(false);
        }
        backlog::is_large(self.decoder.setup.connection, Lsn::parse(self.cutter.reached().position.as_str())?)
    }

    /// Returns where to read from, and how far the server has been told that it may forget.
    fn start(&mut self, is_proven: bool) -> PgResult<(Lsn, Lsn)> {
        self.decoder.setup.free_slot()?;
        let (confirmed, reached) = (self.decoder.setup.confirmed()?, self.cutter.reached());
        // Starting just before the last transaction captured makes the server send it again, which proves
        // that this is still the log that it came from.
        let resume = match reached.last.as_ref().filter(|_| !is_proven) {
            Some(stamp) => Lsn(Lsn::parse(stamp.at.as_str())?.0.saturating_sub(1)),
            None => Lsn::parse(reached.position.as_str())?,
        };
        self.cutter.start(resume.max(confirmed).position())?;
        Ok((resume.max(confirmed), confirmed))
    }

    fn run(&mut self) -> PgResult<()> {
        let mut is_proven = false;
        while !self.decoder.setup.connection.wire.cancel.is_cancelled() {
            let (start, confirmed) = self.start(is_proven)?;
            if !self.is_far_behind()? {
                stream::read(self, start, confirmed)?;
            } else if !backlog::read(self, start)? {
                self.bulk_refused_at = Some(Instant::now());
            }
            is_proven = !self.cutter.is_replaying();
        }
        Ok(())
    }
}

pub(super) fn read<'a>(setup: Setup<'a>, cutter: &'a mut Cutter, sink: &'a mut dyn LogSink) -> PgResult<()> {
    Reading { decoder: Decoder::new(setup), cutter, sink, bulk_refused_at: None }.run().map_err(|error| match error {
        // A log file, or the publication, is gone.
        PgError::Server(error) if error.code == "58P01" || error.code == "42704" => {
            Fault::broken_history(error.message).into()
        }
        other => other,
    })
}
