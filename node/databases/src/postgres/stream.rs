//! The replication stream: how fast it is read, and what the server is told.
//!
//! The server is told to forget only what the trail has sealed. Status goes out from a thread of its
//! own: were it sent between batches, a slow disk would make the server hang up, and a large
//! transaction would start over for ever.

use super::Lsn;
use super::connection::{Connection, Purpose};
use super::error::PgResult;
use super::log::Reading;
use super::pgoutput::Fields;
use super::setup::Setup;
use crate::Cancel;
use crate::net::shrink;
use crate::net::{POLL, READ_BYTES, Wire};
use bytes::{Buf, BufMut, BytesMut};
use parking_lot::Mutex;
use postgres_protocol::message::backend::{Header, Message};
use postgres_protocol::message::frontend;
use std::time::{Duration, Instant};
use trailgate_protocol::fault::Fault;

const STATUS_EVERY: Duration = Duration::from_secs(1);
/// The server sends each message on its own, and a reader that keeps up makes it pay for a wake-up each
/// time. So a reader with a backlog pauses between reads, and lets the messages pile up.
const BACKLOG_PAUSE: Duration = Duration::from_millis(2);
const BACKLOG_RECEIVE_BYTES: usize = 64 << 10;
/// A transaction that is this old when it is sent is part of a backlog.
const BACKLOG_AGE_MICROS: i64 = 20_000;
const MEASURE_BACKLOG_EVERY: Duration = Duration::from_secs(1);
const BACKLOG_CUT_EVERY: Duration = Duration::from_millis(50);

struct Feedback {
    wire: Wire,
    received: Lsn,
    confirmed: Lsn,
    sent_at: Instant,
}

impl Feedback {
    /// With nothing new to confirm, the flush position is left out. A server that is shutting down then
    /// settles for what was received, instead of waiting for the next segment to be sealed.
    fn send(&mut self, released: Option<Lsn>) -> PgResult<()> {
        let confirm = released.filter(|released| *released > self.confirmed);
        let mut status = BytesMut::from(&b"r"[..]);
        [self.received.0, confirm.unwrap_or_default().0, 0, 0].into_iter().for_each(|field| status.put_u64(field));
        // Asking for a reply is what makes silence a sign of a dead connection.
        status.put_u8(u8::from(self.sent_at.elapsed() >= STATUS_EVERY));
        let mut message = BytesMut::new();
        frontend::CopyData::new(status.freeze())?.write(&mut message);
        self.wire.write(&message)?;
        (self.confirmed, self.sent_at) = (confirm.unwrap_or(self.confirmed), Instant::now());
        Ok(())
    }
}

/// Returns once cancelled, or between two transactions when far behind.
pub(super) fn read(reading: &mut Reading<'_>, start: Lsn, confirmed: Lsn) -> PgResult<()> {
    let (wire, input) = start_stream(&reading.decoder.setup, start)?;
    let feedback = Mutex::new(Feedback { wire, received: start, confirmed, sent_at: Instant::now() });
    let finished = Cancel::default();
    std::thread::scope(|threads| {
        threads.spawn(|| {
            while finished.pause(STATUS_EVERY) {
                if let Some(mut feedback) =
                    feedback.try_lock().filter(|feedback| feedback.sent_at.elapsed() > STATUS_EVERY)
                {
                    // The reader meets the same error, and reports it.
                    let _ = feedback.send(None);
                }
            }
        });
        let _stop_status = finished.on_drop();
        follow(&feedback, input, reading)
    })
}

fn start_stream(setup: &Setup<'_>, start: Lsn) -> PgResult<(Wire, BytesMut)> {
    let wire = &setup.connection.wire;
    let mut stream = Connection::open(&wire.endpoint, Purpose::Replication, &wire.cancel)?;
    stream.wire.socket.set_recv_buffer_size(BACKLOG_RECEIVE_BYTES)?;
    let name = setup.name;
    let command =
        format!("START_REPLICATION SLOT {name} LOGICAL {start} (proto_version '1', publication_names '{name}')");
    frontend::query(&command, &mut stream.output)?;
    stream.flush()?;
    loop {
        match Header::parse(&stream.input)? {
            // CopyBothResponse, which the message parser does not know.
            Some(header) if header.tag() == b'W' && stream.input.len() > header.len() as usize => {
                stream.input.advance(1 + header.len() as usize);
                return Ok((stream.wire, stream.input));
            }
            Some(header) if header.tag() != b'W' => {
                if let Message::ErrorResponse(body) = stream.receive()? {
                    return Err(body.into());
                }
            }
            _ => stream.wire.read(&mut stream.input)?,
        }
    }
}

fn follow(feedback: &Mutex<Feedback>, mut input: BytesMut, reading: &mut Reading<'_>) -> PgResult<()> {
    let cancel = feedback.lock().wire.cancel.clone();
    let (mut received, mut has_backlog, mut read_bytes) = (Lsn::default(), false, 0);
    let (mut cut_at, mut measured_at, mut may_leave) = (Instant::now(), Instant::now(), false);
    while !cancel.is_cancelled() {
        let mut wants_reply = false;
        while let Some(message) = Message::parse(&mut input)? {
            let data = match message {
                Message::CopyData(data) => data.into_bytes(),
                Message::NoticeResponse(_) | Message::ParameterStatus(_) => continue,
                Message::ErrorResponse(body) => return Err(body.into()),
                _ => return Err(Fault::transient("PostgreSQL ended the replication stream").into()),
            };
            let mut fields = Fields(&data);
            if fields.byte()? == b'w' {
                let (_start, _end, sent_micros) = (fields.u64()?, fields.u64()?, fields.u64()? as i64);
                reading.decoder.decode(fields, reading.cutter)?;
                has_backlog = sent_micros.saturating_sub(reading.decoder.commit_micros) > BACKLOG_AGE_MICROS;
            } else {
                received = Lsn(fields.u64()?);
                wants_reply |= fields.u64().and_then(|_sent| fields.byte())? == 1;
                reading.decoder.keepalive(received, reading.cutter)?;
            }
            if data.len() > READ_BYTES {
                drop(data);
                shrink(&mut input);
            }
            if reading.cutter.has_ready() {
                reading.sink.store(reading.cutter)?;
                cut_at = Instant::now();
            }
            if may_leave && !reading.decoder.in_transaction {
                match reading.is_far_behind()? {
                    true => return feedback.lock().send(reading.released()?),
                    false => (measured_at, may_leave) = (Instant::now(), false),
                }
            }
        }
        has_backlog &= read_bytes > 0;
        if !has_backlog || cut_at.elapsed() > BACKLOG_CUT_EVERY {
            reading.sink.idle(reading.cutter)?;
            cut_at = Instant::now();
        }
        may_leave = has_backlog && measured_at.elapsed() > MEASURE_BACKLOG_EVERY;
        if has_backlog && read_bytes < READ_BYTES && input.len() < READ_BYTES {
            std::thread::sleep(BACKLOG_PAUSE);
        }
        let mut feedback = feedback.lock();
        feedback.received = feedback.received.max(received);
        if wants_reply || feedback.sent_at.elapsed() >= STATUS_EVERY {
            feedback.send(reading.released()?)?;
        }
        read_bytes = feedback.wire.read_within(&mut input, if has_backlog { 2 * BACKLOG_PAUSE } else { POLL })?;
    }
    reading.sink.settle(reading.cutter)?;
    feedback.lock().send(reading.released()?)
}
