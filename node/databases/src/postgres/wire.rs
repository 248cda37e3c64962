//! The socket under a connection. Every wait on it can be cancelled, and none outlasts a dead peer.
//!
//! A statement may rightly run for hours, so silence alone proves nothing. After some of it, a second
//! connection asks the server what this one's backend is doing. If that is waiting for us while we
//! wait for it, the path between is dead.

use super::connection::{Connection, Purpose};
use super::endpoint::Endpoint;
use super::error::{PgError, PgResult};
use crate::Cancel;
use bytes::BytesMut;
use rustls::ClientConnection;
use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};
use std::io::{self, ErrorKind, Read, Write};
use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) const POLL: Duration = Duration::from_millis(200);
pub(super) const READ_BYTES: usize = 256 << 10;
const PROBE_AFTER: Duration = Duration::from_secs(5);

trait Duplex: Read + Write {}
impl<T: Read + Write> Duplex for T {}

pub(super) struct Wire {
    pub socket: Socket,
    pub tls: Option<ClientConnection>,
    pub endpoint: Arc<Endpoint>,
    pub cancel: Cancel,
    /// The backend to ask about. With none, silence for the connect timeout is the end.
    pub backend: Option<i32>,
    /// Set once logged in, and cleared while a message may be half sent.
    pub may_say_goodbye: bool,
    scratch: Box<[u8]>,
    read_timeout: Duration,
    quiet_since: Instant,
    suspicions: u32,
}

fn dial(endpoint: &Endpoint) -> io::Result<Socket> {
    if let Some(path) = endpoint.unix_socket() {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        return socket.connect(&SockAddr::unix(path)?).map(|()| socket);
    }
    let mut outcome = Err(ErrorKind::HostUnreachable.into());
    for address in (endpoint.host.as_str(), endpoint.port).to_socket_addrs()? {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(30)))?;
        outcome = socket.connect_timeout(&address.into(), endpoint.connect_timeout).map(|()| socket);
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

impl Wire {
    pub fn connect(endpoint: &Arc<Endpoint>, cancel: &Cancel) -> PgResult<Self> {
        let socket = dial(endpoint).map_err(|error| io::Error::new(error.kind(), format!("{endpoint}: {error}")))?;
        socket.set_read_timeout(Some(POLL))?;
        socket.set_write_timeout(Some(POLL))?;
        Ok(Self {
            socket,
            tls: None,
            endpoint: endpoint.clone(),
            cancel: cancel.clone(),
            backend: None,
            may_say_goodbye: false,
            scratch: vec![0; READ_BYTES].into(),
            read_timeout: POLL,
            quiet_since: Instant::now(),
            suspicions: 0,
        })
    }

    fn with_stream<T>(&mut self, action: impl FnOnce(&mut dyn Duplex, &mut [u8]) -> T) -> T {
        match &mut self.tls {
            Some(session) => action(&mut rustls::Stream::new(session, &mut self.socket), &mut self.scratch),
            None => action(&mut self.socket, &mut self.scratch),
        }
    }

    /// Appends what arrives within `patience`, and returns how much that was.
    pub fn read_within(&mut self, input: &mut BytesMut, patience: Duration) -> PgResult<usize> {
        if patience != self.read_timeout {
            self.socket.set_read_timeout(Some(patience))?;
            self.read_timeout = patience;
        }
        match self.with_stream(|stream, scratch| stream.read(scratch)) {
            Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the server closed the connection").into()),
            Ok(count) => {
                self.heard();
                input.extend_from_slice(&self.scratch[..count]);
                Ok(count)
            }
            Err(error) if is_timeout(&error) => self.check_alive().map(|()| 0),
            Err(error) => Err(error.into()),
        }
    }

    pub fn read(&mut self, input: &mut BytesMut) -> PgResult<()> {
        self.heard();
        while self.read_within(input, POLL)? == 0 {
            self.cancel.check()?;
        }
        Ok(())
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> PgResult<()> {
        let (mut has_stalled, may_say_goodbye) = (false, std::mem::take(&mut self.may_say_goodbye));
        loop {
            let outcome = match bytes {
                [] => self.with_stream(|stream, _| stream.flush()).map(|()| None),
                _ => self.with_stream(|stream, _| stream.write(bytes)).map(Some),
            };
            match outcome {
                Ok(None) => {
                    self.may_say_goodbye = may_say_goodbye;
                    return Ok(());
                }
                Ok(Some(0)) => return Err(io::Error::from(ErrorKind::WriteZero).into()),
                Ok(Some(count)) => (bytes, has_stalled) = (&bytes[count..], false),
                Err(error) if is_timeout(&error) => {
                    if !std::mem::replace(&mut has_stalled, true) {
                        self.heard();
                    }
                    self.cancel.check()?;
                    self.check_alive()?;
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn heard(&mut self) {
        (self.quiet_since, self.suspicions) = (Instant::now(), 0);
    }

    fn check_alive(&mut self) -> PgResult<()> {
        let dead = || Err(io::Error::new(ErrorKind::TimedOut, "the connection has gone silent").into());
        let Some(backend) = self.backend else {
            return if self.quiet_since.elapsed() > self.endpoint.connect_timeout { dead() } else { Ok(()) };
        };
        if self.quiet_since.elapsed() < PROBE_AFTER {
            return Ok(());
        }
        let is_working = Connection::open(&self.endpoint, Purpose::Probe, &self.cancel).and_then(|mut probe| {
            let sql = "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE pid = $1 AND wait_event_type IS DISTINCT FROM 'Client')";
            probe.is_true(sql, &[&backend.to_string()])
        });
        self.quiet_since = Instant::now();
        // A server that answers with a refusal is there, and may just be out of connections.
        self.suspicions =
            if matches!(is_working, Ok(true) | Err(PgError::Server(_))) { 0 } else { self.suspicions + 1 };
        // The first time, the reply may have been on its way.
        if self.suspicions >= 2 { dead() } else { Ok(()) }
    }
}

/// Ends the session politely, so that the server does not log a lost client.
impl Drop for Wire {
    fn drop(&mut self) {
        if self.may_say_goodbye && self.socket.set_nonblocking(true).is_ok() {
            let mut goodbye = BytesMut::new();
            postgres_protocol::message::frontend::terminate(&mut goodbye);
            // The socket may be full or broken, and is about to be closed in any case.
            let _ = self.with_stream(|stream, _| stream.write(&goodbye));
        }
    }
}
