//! A UDP socket that speaks QUIC, and the greeting with which each connection starts.

use super::congestion::Tolerance;
use super::{Stream, lost};
use crate::identity::{Credentials, Holder};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{Connection, ConnectionError, MtuDiscoveryConfig, TransportConfig, VarInt};
use rustls::pki_types::CertificateDer;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tokio::time::timeout;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::Hello;

const KEEP_ALIVE: Duration = Duration::from_secs(1);
const IDLE_TIMEOUT_MILLIS: u32 = 10_000;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const MAX_STREAMS: u32 = 1024;
/// For paths with jumbo frames. Ten datagrams go out in one write, which must stay under 64 KB.
const LARGEST_DATAGRAM_BYTES: u16 = 6400;
const SOCKET_BUFFER_BYTES: usize = 2 << 20;

#[derive(Clone)]
pub struct Endpoint {
    pub quic: quinn::Endpoint,
    hello: Hello,
    is_closed: Arc<AtomicBool>,
}

/// A connection whose other end is known.
pub struct Greeted {
    pub connection: Connection,
    pub holder: Holder,
    pub incarnation: u64,
}

fn transport() -> Arc<TransportConfig> {
    let (mut transport, mut discovery) = (TransportConfig::default(), MtuDiscoveryConfig::default());
    discovery.upper_bound(LARGEST_DATAGRAM_BYTES);
    transport
        .keep_alive_interval(Some(KEEP_ALIVE))
        .max_idle_timeout(Some(VarInt::from_u32(IDLE_TIMEOUT_MILLIS).into()))
        .initial_rtt(Duration::from_millis(50))
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .send_window(2 * u64::from(STREAM_WINDOW_BYTES))
        .max_concurrent_bidi_streams(MAX_STREAMS.into())
        .max_concurrent_uni_streams(0u32.into())
        .mtu_discovery_config(Some(discovery))
        .congestion_controller_factory(Arc::new(Tolerance))
        .datagram_receive_buffer_size(None);
    transport.into()
}

pub async fn resolve(address: &str) -> Result<Vec<SocketAddr>, Fault> {
    let found = tokio::net::lookup_host(address).await;
    let mut addresses: Vec<_> =
        found.map_err(|error| Fault::transient(format!("cannot resolve {address}")).cause(error))?.collect();
    // Both ends must pick alike where a name has both kinds.
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}

fn bind(listen: Option<SocketAddr>) -> std::io::Result<UdpSocket> {
    let any: [SocketAddr; 2] = [(Ipv6Addr::UNSPECIFIED, 0).into(), (Ipv4Addr::UNSPECIFIED, 0).into()];
    let socket = UdpSocket::bind(listen.as_ref().map_or(&any[..], std::slice::from_ref))?;
    socket2::SockRef::from(&socket).set_recv_buffer_size(SOCKET_BUFFER_BYTES)?;
    Ok(socket)
}

impl Endpoint {
    /// With no address to `listen` on, it only dials.
    pub fn open(listen: Option<SocketAddr>, credentials: &Credentials) -> Result<Self, Fault> {
        let failed = |error: &dyn ToString| {
            Fault::definite(
                listen.map_or("cannot open a UDP socket".into(), |address| format!("cannot listen on {address}")),
            )
            .cause(error.to_string())
            .remedy("stop whatever uses the port, or set the node's `listen` to an address of this host")
        };
        let mut client = quinn::ClientConfig::new(Arc::new(
            QuicClientConfig::try_from(credentials.client()?).map_err(|e| failed(&e))?,
        ));
        client.transport_config(transport());
        let mut server = None;
        if listen.is_some() {
            let crypto = QuicServerConfig::try_from(credentials.server()?).map_err(|error| failed(&error))?;
            server.insert(quinn::ServerConfig::with_crypto(Arc::new(crypto))).transport_config(transport());
        }
        // With these two, a restarted node can tell its peers at once that their old connections are dead.
        let mut config = quinn::EndpointConfig::new(Arc::new(credentials.derive_key("stateless reset")));
        config.cid_generator(|| Box::new(quinn_proto::RandomConnectionIdGenerator::new(8)));
        config.max_udp_payload_size(LARGEST_DATAGRAM_BYTES).map_err(|error| failed(&error))?;
        let quic =
            bind(listen).and_then(|socket| quinn::Endpoint::new(config, server, socket, Arc::new(quinn::TokioRuntime)));
        let mut quic = quic.map_err(|error| failed(&error))?;
        quic.set_default_client_config(client);
        Ok(Self { quic, hello: Hello::new(fastrand::u64(..)), is_closed: Arc::default() })
    }

    /// Tells the other ends that we are going, so that they need not wait for a timeout.
    pub async fn close(&self, reason: &str, patience: Duration) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.quic.close(VarInt::from_u32(0), reason.as_bytes());
        // An unanswered close is not worth waiting for.
        let _ = timeout(patience, self.quic.wait_idle()).await;
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    pub async fn dial(&self, node: &str, address: &str) -> Result<Greeted, Fault> {
        let unreachable = |cause: &dyn ToString| {
            Fault::transient(format!("node {node} cannot be reached at {address}"))
                .cause(cause.to_string())
                .remedy("check that it is running, and that UDP gets through to that port")
        };
        let mut outcome = Err(unreachable(&"its name has no address"));
        for resolved in resolve(address).await? {
            let attempt = async {
                let connecting =
                    self.quic.connect(resolved, &Holder::node(node).dns_name()).map_err(|error| unreachable(&error))?;
                let connection = connecting.await.map_err(refused)?;
                self.greet(Stream::open(&connection).await?, connection).await
            };
            outcome = timeout(HANDSHAKE_TIMEOUT, attempt).await.unwrap_or_else(|_| Err(unreachable(&"no answer")));
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    pub async fn welcome(&self, incoming: quinn::Incoming) -> Result<Greeted, Fault> {
        let attempt = async {
            let connection = incoming.await.map_err(refused)?;
            self.greet(connection.accept_bi().await.map_err(lost)?.into(), connection).await
        };
        timeout(HANDSHAKE_TIMEOUT, attempt).await.unwrap_or_else(|_| Err(lost("the handshake took too long")))
    }

    async fn greet(&self, mut stream: Stream, connection: Connection) -> Result<Greeted, Fault> {
        stream.sender.send(&self.hello).await?;
        let theirs: Hello =
            stream.receiver.receive().await.map_err(|fault| connection.close_reason().map_or(fault, refused))?;
        if let Err(fault) = self.hello.negotiate(&theirs) {
            // Our own greeting may not have left yet, and the other end should also learn why.
            connection.close(VarInt::from_u32(1), fault.details().what.as_bytes());
            return Err(fault);
        }
        let chain =
            connection.peer_identity().and_then(|identity| identity.downcast::<Vec<CertificateDer<'static>>>().ok());
        let holder =
            chain.and_then(|chain| Holder::of(chain.first()?)).ok_or_else(|| lost("the certificate names nobody"))?;
        Ok(Greeted { connection, holder, incarnation: theirs.incarnation })
    }
}

fn refused(error: ConnectionError) -> Fault {
    let code = match &error {
        ConnectionError::TransportError(error) => u64::from(error.code),
        ConnectionError::ConnectionClosed(close) => u64::from(close.error_code),
        _ => 0,
    };
    if code == u64::from(quinn::TransportErrorCode::CONNECTION_REFUSED) {
        return Fault::transient("the node has too many connections, or is stopping");
    }
    // QUIC keeps this range for TLS alerts.
    if !(0x100..0x200).contains(&code) {
        return lost(error);
    }
    Fault::transient("a certificate was refused")
        .cause(error)
        .remedy("give every host the same certs/ca.crt and its own certificate from that authority, and check the node's address")
}
