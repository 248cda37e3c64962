//! Proxies on loopback that stand in for a bad network.

mod tcp;
mod udp;

pub use tcp::TcpProxy;
pub use udp::{UdpProxy, Weather};

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// How often a proxy's threads look at whether it is still wanted.
const POLL: Duration = Duration::from_millis(100);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
