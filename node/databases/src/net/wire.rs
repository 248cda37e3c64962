//! The socket under a connection. Every wait on it can be cancelled, and none outlasts a dead peer.
//!
//! A statement may rightly run for hours, so silence alone proves nothing. After some of it, a second
//! connection asks the server what this one's backend is doing. If that is waiting for us while we
//! wait for it, the path between is dead.

use super::Endpoint;
use crate::Cancel;
use bytes::BytesMut;
use rustls::ClientConnection;
use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};
use std::io::{self, ErrorKind, Read, Write};
use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::{Duration, Instant};
use trailgate_protocol::fault::Fault;

pub(crate) const POLL: Duration = Duration::from_millis(200);
pub(crate) const READ_BYTES: usize = 256 << 10;
const PROBE_AFTER: Duration = Duration::from_secs(5);

/// Asks whether the server is at work for this connection.
type Probe = Box<dyn Fn(&Arc<Endpoint>, &Cancel) -> bool + Send>;

trait Duplex: Read + Write {}
impl<T: Read + Write> Duplex for T {}

pub(crate) struct Wire {
    pub socket: Socket,
    pub tls: Option<ClientConnection>,
    pub endpoint: Arc<Endpoint>,
    pub cancel: Cancel,
    /// With none, silence for the connect timeout is the end.
    pub probe: Option<Probe>,
    /// The message that ends the session. Set once logged in, and empty while another may be half sent.
    pub goodbye: &'static [u8],
    scratch: Box<[u8]>,
    read_timeout: Duration,
    quiet_since: Instant,
    suspicions: u32,
}

fn dial(endpoint: &Endpoint) -> io::Result<Socket> {
    if let Some(path) = &endpoint.socket {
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

/// Gives back the room that one very large message took.
pub(crate) fn shrink(buffer: &mut BytesMut) {
    if buffer.len() < READ_BYTES && buffer.try_reclaim(16 * READ_BYTES) {
        *buffer = BytesMut::from(&buffer[..]);
    }
}

/// What an error on a wire to a `server` means.
pub(crate) fn explain(server: &str, error: io::Error) -> Fault {
    error.downcast::<Fault>().unwrap_or_else(|error| {
        Fault::transient(format!("{server} cannot be reached"))
            .cause(error)
            .remedy("check that the server is up, and the URL's host and port")
    })
}

impl Wire {
    pub fn connect(endpoint: &Arc<Endpoint>, cancel: &Cancel) -> io::Result<Self> {
        let socket = dial(endpoint).map_err(|error| io::Error::new(error.kind(), format!("{endpoint}: {error}")))?;
        socket.set_read_timeout(Some(POLL))?;
        socket.set_write_timeout(Some(POLL))?;
        Ok(Self {
            socket,
            tls: None,
            endpoint: endpoint.clone(),
            cancel: cancel.clone(),
            probe: None,
            goodbye: &[],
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
    pub fn read_within(&mut self, input: &mut BytesMut, patience: Duration) -> io::Result<usize> {
        if patience != self.read_timeout {
            self.socket.set_read_timeout(Some(patience))?;
            self.read_timeout = patience;
        }
        match self.with_stream(|stream, scratch| stream.read(scratch)) {
            Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the server closed the connection")),
            Ok(count) => {
                self.heard();
                input.extend_from_slice(&self.scratch[..count]);
                Ok(count)
            }
            Err(error) if is_timeout(&error) => self.check_alive().map(|()| 0),
            Err(error) => Err(error),
        }
    }

    pub fn read(&mut self, input: &mut BytesMut) -> io::Result<()> {
        self.heard();
        while self.read_within(input, POLL)? == 0 {
            self.cancel.check().map_err(io::Error::other)?;
        }
        Ok(())
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let (mut has_stalled, goodbye) = (false, std::mem::take(&mut self.goodbye));
        loop {
            let outcome = match bytes {
                [] => self.with_stream(|stream, _| stream.flush()).map(|()| None),
                _ => self.with_stream(|stream, _| stream.write(bytes)).map(Some),
            };
            match outcome {
                Ok(None) => {
                    self.goodbye = goodbye;
                    return Ok(());
                }
                Ok(Some(0)) => return Err(ErrorKind::WriteZero.into()),
                Ok(Some(count)) => (bytes, has_stalled) = (&bytes[count..], false),
                Err(error) if is_timeout(&error) => {
                    if !std::mem::replace(&mut has_stalled, true) {
                        self.heard();
                    }
                    self.cancel.check().map_err(io::Error::other)?;
                    self.check_alive()?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn heard(&mut self) {
        (self.quiet_since, self.suspicions) = (Instant::now(), 0);
    }

    fn check_alive(&mut self) -> io::Result<()> {
        let dead = || Err(io::Error::new(ErrorKind::TimedOut, "the connection has gone silent"));
        let Some(probe) = &self.probe else {
            return if self.quiet_since.elapsed() > self.endpoint.connect_timeout { dead() } else { Ok(()) };
        };
        if self.quiet_since.elapsed() < PROBE_AFTER {
            return Ok(());
        }
        self.suspicions = if probe(&self.endpoint, &self.cancel) { 0 } else { self.suspicions + 1 };
        self.quiet_since = Instant::now();
        // The first time, the reply may have been on its way.
        if self.suspicions >= 2 { dead() } else { Ok(()) }
    }
}

/// Ends the session politely, so that the server does not log a lost client.
impl Drop for Wire {
    fn drop(&mut self) {
        let goodbye = self.goodbye;
        if !goodbye.is_empty() && self.socket.set_nonblocking(true).is_ok() {
            // The socket may be full or broken, and is about to be closed in any case.
            let _ = self.with_stream(|stream, _| stream.write(goodbye));
        }
    }
}
