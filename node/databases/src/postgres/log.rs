//! The replication stream: where it starts, how fast it is read, and what the server is told.
//!
//! The server is told to forget only what the trail has sealed. Status goes out from a thread of its
//! own: were it sent between batches, a slow disk would make the server hang up, and a large
//! transaction would start over for ever.

use super::Lsn;
use super::connection::{Connection, Purpose, shrink};
use super::error::{PgError, PgResult};
use super::pgoutput::{Decoder, Fields};
use super::setup::Setup;
use super::wire::{POLL, READ_BYTES, Wire};
use crate::{Cancel, LogSink};
use bytes::{Buf, BufMut, BytesMut};
use parking_lot::Mutex;
use postgres_protocol::message::backend::{Header, Message};
use postgres_protocol::message::frontend;
use std::time::{Duration, Instant};
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::fault::Fault;

const STATUS_EVERY: Duration = Duration::from_secs(1);
/// The server sends each message on its own, and a reader that keeps up makes it pay for a wake-up each
/// time. So a reader with a backlog pauses between reads, and lets the messages pile up.
const BACKLOG_PAUSE: Duration = Duration::from_millis(2);
const BACKLOG_RECEIVE_BYTES: usize = 64 << 10;
/// A transaction that is this old when it is sent is part of a backlog.
const BACKLOG_AGE_MICROS: i64 = 20_000;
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

pub(super) fn read(mut setup: Setup<'_>, cutter: &mut Cutter, sink: &mut dyn LogSink) -> PgResult<()> {
    setup.free_slot()?;
    let confirmed = setup.confirmed()?;
    // Starting just before the last transaction captured makes the server send it again, which proves
    // that this is still the log that it came from.
    let resume = match &cutter.reached().last {
        Some(stamp) => Lsn(Lsn::parse(stamp.at.as_str())?.0.saturating_sub(1)),
        None => Lsn::parse(cutter.reached().position.as_str())?,
    };
    let start = resume.max(confirmed);
    cutter.start(start.position())?;

    let (wire, input) = start_stream(&setup, start)?;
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
        follow(&feedback, input, Decoder::new(setup), cutter, sink)
    })
    .map_err(|error| match error {
        PgError::Server(error) if error.code == "58P01" || error.code == "42704" => {
            Fault::broken_history(error.message).into()
        }
        other => other,
    })
}

fn start_stream(setup: &Setup<'_>, start: Lsn) -> PgResult<(Wire, BytesMut)> {
    let wire = &setup.connection.wire;
    let mut stream = Connection::open(&wire.endpoint, Purpose::Replication, &wire.cancel)?;
    stream.wire.socket.set_recv_buffer_size(BACKLOG_RECEIVE_BYTES)?;
    let (name, lsn) = (setup.name, format!("{:X}/{:X}", start.0 >> 32, start.0 as u32));
    let command =
        format!("START_REPLICATION SLOT {name} LOGICAL {lsn} (proto_version '1', publication_names '{name}')");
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

fn follow(
    feedback: &Mutex<Feedback>,
    mut input: BytesMut,
    mut decoder: Decoder<'_>,
    cutter: &mut Cutter,
    sink: &mut dyn LogSink,
) -> PgResult<()> {
    let released = |sink: &dyn LogSink| sink.released().map(|position| Lsn::parse(position.as_str())).transpose();
    let cancel = feedback.lock().wire.cancel.clone();
    let (mut received, mut has_backlog, mut cut_at) = (Lsn::default(), false, Instant::now());
    let mut read_bytes = 0;
    while !cancel.is_cancelled() {
        let mut wants_reply = false;
        while let Some(message) = Message::parse(&mut input)? {
            let data = match &message {
                Message::CopyData(data) => data.data(),
                Message::NoticeResponse(_) | Message::ParameterStatus(_) => continue,
                _ => {
                    let ended = Fault::transient("PostgreSQL ended the replication stream").into();
                    return Err(if let Message::ErrorResponse(body) = message { body.into() } else { ended });
                }
            };
            let mut fields = Fields(data);
            if fields.byte()? == b'w' {
                let (_start, _end, sent_micros) = (fields.u64()?, fields.u64()?, fields.u64()? as i64);
                decoder.decode(fields, cutter)?;
                has_backlog = sent_micros.saturating_sub(decoder.commit_micros) > BACKLOG_AGE_MICROS;
                if cutter.has_ready() {
                    sink.store(cutter)?;
                    cut_at = Instant::now();
                }
            } else {
                received = Lsn(fields.u64()?);
                wants_reply |= fields.u64().and_then(|_sent| fields.byte())? == 1;
                decoder.keepalive(received, cutter)?;
            }
            if data.len() > READ_BYTES {
                drop(message);
                shrink(&mut input);
            }
        }
        has_backlog &= read_bytes > 0;
        if !has_backlog || cut_at.elapsed() > BACKLOG_CUT_EVERY {
            sink.idle(cutter)?;
            cut_at = Instant::now();
        }
        if has_backlog && read_bytes < READ_BYTES && input.len() < READ_BYTES {
            std::thread::sleep(BACKLOG_PAUSE);
        }
        let mut feedback = feedback.lock();
        feedback.received = feedback.received.max(received);
        if wants_reply || feedback.sent_at.elapsed() >= STATUS_EVERY {
            feedback.send(released(sink)?)?;
        }
        read_bytes = feedback.wire.read_within(&mut input, if has_backlog { 2 * BACKLOG_PAUSE } else { POLL })?;
    }
    sink.settle(cutter)?;
    feedback.lock().send(released(sink)?)
}
