//! Between the nodes: loses, delays, repeats and reorders datagrams, by a seed.

use super::{POLL, lock};
use anyhow::Result;
use std::collections::{BTreeMap, HashMap};
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Weather {
    /// The share of datagrams lost on the way to the listening node, and on the way back.
    pub loss: [f64; 2],
    pub duplication: f64,
    pub delay: Duration,
    /// A further delay of up to this much, which reorders.
    pub jitter: Duration,
    /// Each way, behind a queue that drops what would wait longer than [`QUEUE`]. Zero is no limit.
    pub bytes_per_second: f64,
}

const QUEUE: Duration = Duration::from_millis(50);
/// What fits an Ethernet frame.
const LARGEST_DATAGRAM: usize = 1472;

/// Where it goes out, where to, and its bytes.
type Datagram = (Arc<UdpSocket>, SocketAddr, Vec<u8>);

struct State {
    weather: Weather,
    random: fastrand::Rng,
    /// The socket from which each client appears to the node.
    outlets: HashMap<SocketAddr, Arc<UdpSocket>>,
    /// By when they are due, and then by arrival.
    queue: BTreeMap<(Instant, u64), Datagram>,
    arrivals: u64,
    /// When each direction will have sent all that it has.
    free_at: [Instant; 2],
    /// The ports of the clients that are cut off.
    barred: Vec<u16>,
}

type Shared = (Mutex<State>, Condvar);

pub struct UdpProxy {
    pub port: u16,
    shared: Arc<Shared>,
}

fn bind(port: u16) -> std::io::Result<Arc<UdpSocket>> {
    let socket = UdpSocket::bind(("127.0.0.1", port))?;
    socket.set_read_timeout(Some(POLL)).map(|()| socket.into())
}

fn forward(shared: &Shared, direction: usize, socket: &Arc<UdpSocket>, to: SocketAddr, datagram: &[u8]) {
    let state = &mut *lock(&shared.0);
    let weather = state.weather;
    let sent_at = state.free_at[direction].max(Instant::now());
    let copies = if state.random.f64() < weather.loss[direction]
        || datagram.len() > LARGEST_DATAGRAM
        || sent_at > Instant::now() + QUEUE
    {
        0
    } else {
        1 + u8::from(state.random.f64() < weather.duplication)
    };
    for _ in 0..copies {
        state.arrivals += 1;
        state.free_at[direction] =
            sent_at + Duration::try_from_secs_f64(datagram.len() as f64 / weather.bytes_per_second).unwrap_or_default();
        let due = state.free_at[direction] + weather.delay + weather.jitter.mul_f64(state.random.f64());
        state.queue.insert((due, state.arrivals), (socket.clone(), to, datagram.into()));
    }
    shared.1.notify_one();
}

/// Hands each datagram to `each`, for as long as both the proxy and the socket are wanted.
fn listen(
    shared: Weak<Shared>,
    socket: Weak<UdpSocket>,
    mut each: impl FnMut(&Arc<Shared>, SocketAddr, &[u8]) + Send + 'static,
) {
    std::thread::spawn(move || {
        let mut buffer = vec![0; 65_536];
        while let (Some(shared), Some(socket)) = (shared.upgrade(), socket.upgrade()) {
            if let Ok((length, from)) = socket.recv_from(&mut buffer) {
                each(&shared, from, &buffer[..length]);
            }
        }
    });
}

fn deliver(shared: &Weak<Shared>) {
    while let Some(shared) = shared.upgrade() {
        let mut state = lock(&shared.0);
        while let Some(due) = state.queue.first_entry().filter(|first| first.key().0 <= Instant::now()) {
            let (socket, to, datagram) = due.remove();
            // Nobody may be listening, which is one more way to lose it.
            let _ = socket.send_to(&datagram, to);
        }
        let pause = state.queue.keys().next().map_or(POLL, |(due, _)| due.saturating_duration_since(Instant::now()));
        drop(shared.1.wait_timeout(state, pause).unwrap_or_else(PoisonError::into_inner));
    }
}

impl UdpProxy {
    pub fn start(node_port: u16, seed: u64) -> Result<Self> {
        let (port, node) = (crate::servers::free_port(), SocketAddr::from(([127, 0, 0, 1], node_port)));
        let (weather, outlets, queue, arrivals, barred) = Default::default();
        let shared = Arc::new((
            Mutex::new(State {
                weather,
                random: fastrand::Rng::with_seed(seed),
                outlets,
                queue,
                arrivals,
                free_at: [Instant::now(); 2],
                barred,
            }),
            Condvar::new(),
        ));
        let (front, weak) = (bind(port)?, Arc::downgrade(&shared));
        listen(weak.clone(), Arc::downgrade(&front), move |shared, client, datagram| {
            if lock(&shared.0).barred.contains(&client.port()) {
                return;
            }
            let known = lock(&shared.0).outlets.get(&client).cloned();
            let Ok(outlet) = known.clone().map_or_else(|| bind(0), Ok) else { return };
            if known.is_none() {
                lock(&shared.0).outlets.insert(client, outlet.clone());
                let front = front.clone();
                listen(Arc::downgrade(shared), Arc::downgrade(&outlet), move |shared, _, reply| {
                    if !lock(&shared.0).barred.contains(&client.port()) {
                        forward(shared, 1, &front, client, reply);
                    }
                });
            }
            forward(shared, 0, &outlet, node, datagram);
        });
        std::thread::spawn(move || deliver(&weak));
        Ok(Self { port, shared })
    }

    pub fn set(&self, weather: Weather) {
        lock(&self.shared.0).weather = weather;
    }

    /// Cuts off the clients that send from these ports, and no others.
    pub fn bar(&self, ports: Vec<u16>) {
        lock(&self.shared.0).barred = ports;
    }

    /// Every client appears from a new port, as when a NAT forgets its mappings.
    pub fn change_addresses(&self) {
        lock(&self.shared.0).outlets.clear();
    }
}
