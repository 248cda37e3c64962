//! Follows the binlog from where the trail ends.

use super::binlog::{Binlog, Ending, Transaction};
use super::connection::Connection;
use super::decoder::Decoder;
use super::error::{CANNOT_SEND_LOG, MyResult};
use super::gtid::Executed;
use super::spool::Spool;
use crate::net::POLL;
use crate::{LogSink, SourceScope};
use std::collections::HashMap;
use std::time::{Duration, Instant};
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::fault::Fault;

const CUT_EVERY: Duration = Duration::from_millis(20);
/// Transactions that are not ours prove just as well that the log continues. The newer the last one
/// that is noted, the less is read again after a restart.
const STAMP_EVERY: Duration = Duration::from_secs(5);
const MAX_PREPARED: usize = 256;

/// XA transactions that await their fate. One that is not here is looked for in the binlog again.
#[derive(Default)]
struct Prepared(HashMap<String, Spool>);

impl Prepared {
    /// Returns the events that `transaction` commits, or else the name of the unknown one that it does.
    fn settle(&mut self, transaction: Transaction, wanted: Option<&str>) -> Result<Spool, String> {
        match transaction.ending {
            Ending::Commit => return Ok(transaction.events),
            Ending::Prepare(name) if self.0.len() < MAX_PREPARED || Some(name.as_str()) == wanted => {
                self.0.extend(transaction.events.put_aside().ok().map(|events| (name, events)))
            }
            Ending::Prepare(_) => {}
            Ending::Settle(name, true) => return self.0.remove(&name).ok_or(name),
            Ending::Settle(name, false) => drop(self.0.remove(&name)),
        }
        Ok(Spool::default())
    }

    /// Reads all that the server has up to `end`, to find what was prepared by then.
    fn recall(&mut self, connection: &mut Connection, name: &str, end: u64) -> MyResult<Spool> {
        let mut executed = Executed::purged(connection)?;
        let mut binlog = Binlog::open(connection, &executed)?;
        self.0.clear();
        while executed.count() < end {
            connection.wire.cancel.check()?;
            let Some(transaction) = binlog.buffered()? else {
                binlog.wait(POLL)?;
                continue;
            };
            executed.add(&transaction.gtid)?;
            if executed.count() < end {
                drop(self.settle(transaction, Some(name)));
            }
        }
        Ok(self.0.remove(name).ok_or_else(|| {
            Fault::broken_history(format!("the XA transaction {name} was prepared in a binlog that is gone"))
        })?)
    }
}

/// Starts at the last transaction that was noted, so that it can be seen to be the same one, if the server still has it.
fn open(connection: &Connection, cutter: &mut Cutter) -> MyResult<(Binlog, Executed)> {
    let reached = cutter.reached().clone();
    for start in reached.last.iter().map(|last| &last.at).chain([&reached.position]) {
        let executed = Executed::parse(start.as_str())?;
        match Binlog::open(connection, &executed) {
            Err(error) if error.has_code(&[CANNOT_SEND_LOG]) && *start != reached.position => {}
            opened => return Ok((opened?, cutter.start(executed.position()).map(|()| executed)?)),
        }
    }
    Err(Fault::broken_history("the binlog cannot be opened").into())
}

pub(super) fn read(
    connection: &mut Connection,
    scope: &SourceScope,
    cutter: &mut Cutter,
    sink: &mut dyn LogSink,
) -> MyResult<()> {
    let (mut binlog, mut executed) = open(connection, cutter)?;
    let (mut decoder, mut prepared, cancel) =
        (Decoder::new(connection, scope), Prepared::default(), connection.wire.cancel.clone());
    let (mut boundary, mut cut_at, mut stamped_at) = (executed.position(), Instant::now(), None::<Instant>);
    while !cancel.is_cancelled() {
        while let Some(transaction) = binlog.buffered()? {
            executed.add(&transaction.gtid)?;
            let (at, unix_micros) = (executed.changes_after(&boundary), transaction.unix_micros);
            let (events, is_new) = (prepared.settle(transaction, None), *at > *cutter.reached().position.as_str());
            decoder.begin(at, unix_micros);
            if stamped_at.is_none_or(|stamped| is_new && stamped.elapsed() > STAMP_EVERY) {
                decoder.stamp(cutter)?;
                stamped_at = Some(Instant::now());
            }
            boundary = executed.position();
            if is_new {
                let events = events.or_else(|name| prepared.recall(connection, &name, executed.count()))?;
                decoder.decode(events, cutter, sink).map_err(|error| Fault::from(error).position(&boundary))?;
            }
            cutter.commit(boundary.as_str())?;
            if cutter.has_ready() {
                sink.store(cutter)?;
                cut_at = Instant::now();
            }
        }
        if cut_at.elapsed() > CUT_EVERY || !binlog.wait(Duration::from_millis(1))? {
            sink.idle(cutter)?;
            cut_at = Instant::now();
            binlog.wait(POLL)?;
        }
    }
    Ok(sink.settle(cutter)?)
}
