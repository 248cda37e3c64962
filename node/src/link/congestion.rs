//! How fast to send. Cubic takes every lost packet for a full queue, and so crawls on a long path that loses
//! one in a hundred. Here a loss counts only if the round trip has grown, or if losses are many.

use quinn::congestion::{Controller, ControllerFactory, CubicConfig};
use quinn_proto::RttEstimator;
use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

const TOLERATED_LOSS_PERCENT: u64 = 3;
/// Losses are counted over about this many packets.
const REMEMBERED_PACKETS: u64 = 1000;

pub(super) struct Tolerance;

struct Tolerant {
    cubic: Box<dyn Controller>,
    mtu: u64,
    is_queueing: bool,
    acknowledged_bytes: u64,
    lost_bytes: u64,
}

impl ControllerFactory for Tolerance {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        let cubic = Arc::new(CubicConfig::default()).build(now, mtu);
        // With some credit, so that one early loss is not taken for many.
        let acknowledged_bytes = REMEMBERED_PACKETS / 2 * u64::from(mtu);
        Box::new(Tolerant { cubic, mtu: mtu.into(), is_queueing: false, acknowledged_bytes, lost_bytes: 0 })
    }
}

impl Controller for Tolerant {
    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, app_limited: bool, rtt: &RttEstimator) {
        self.is_queueing = rtt.get() > rtt.min() * 5 / 4;
        self.acknowledged_bytes += bytes;
        if self.acknowledged_bytes > REMEMBERED_PACKETS * self.mtu {
            (self.acknowledged_bytes, self.lost_bytes) = (self.acknowledged_bytes / 2, self.lost_bytes / 2);
        }
        self.cubic.on_ack(now, sent, bytes, app_limited, rtt);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, is_persistent: bool, lost_bytes: u64) {
        self.lost_bytes += lost_bytes;
        let are_many = 100 * self.lost_bytes > TOLERATED_LOSS_PERCENT * self.acknowledged_bytes;
        // With nothing lost, a router has said that it is full.
        if is_persistent || lost_bytes == 0 || self.is_queueing || are_many {
            self.cubic.on_congestion_event(now, sent, is_persistent, lost_bytes);
        }
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.mtu = mtu.into();
        self.cubic.on_mtu_update(mtu);
    }

    fn window(&self) -> u64 {
        self.cubic.window()
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self { cubic: self.cubic.clone_box(), ..*self })
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_losses_leave_the_window_alone_and_many_shrink_it() {
        let now = Instant::now();
        let mut controller = Arc::new(Tolerance).build(now, 1200);
        let window = controller.window();
        (0..10).for_each(|_| controller.on_congestion_event(now, now, false, 1200));
        assert_eq!(controller.window(), window);
        (0..10).for_each(|_| controller.on_congestion_event(now, now, false, 1200));
        assert!(controller.window() < window);
    }
}
