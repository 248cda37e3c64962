use parking_lot::{Condvar, Mutex};
use std::sync::Arc;
use std::time::Duration;
use trailgate_protocol::fault::Fault;

/// Tells blocking work to stop. Clones share one flag.
#[derive(Clone, Default)]
pub struct Cancel(Arc<(Mutex<bool>, Condvar)>);

struct CancelOnDrop(Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl Cancel {
    /// Cancels when the returned guard goes, by a panic too.
    pub fn on_drop(&self) -> impl Send + use<> {
        CancelOnDrop(self.clone())
    }

    pub fn cancel(&self) {
        *self.0.0.lock() = true;
        self.0.1.notify_all();
    }

    pub fn is_cancelled(&self) -> bool {
        *self.0.0.lock()
    }

    pub fn check(&self) -> Result<(), Fault> {
        if self.is_cancelled() { Err(Fault::transient("asked to stop")) } else { Ok(()) }
    }

    /// Waits for `time`, unless cancelled first. Returns whether to go on.
    pub fn pause(&self, time: Duration) -> bool {
        let mut cancelled = self.0.0.lock();
        self.0.1.wait_while_for(&mut cancelled, |cancelled| !*cancelled, time);
        !*cancelled
    }
}
