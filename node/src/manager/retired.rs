//! The databases that an operator has said are gone, while the cluster file still names them.

use parking_lot::Mutex;
use std::collections::BTreeSet;
use std::sync::Arc;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::status::ActorId;

/// Clones share one set.
#[derive(Clone)]
pub struct Retired(Arc<Mutex<BTreeSet<String>>>);

impl Retired {
    pub fn new(databases: BTreeSet<String>) -> Self {
        Self(Arc::new(Mutex::new(databases)))
    }

    pub fn all(&self) -> BTreeSet<String> {
        self.0.lock().clone()
    }

    pub fn has(&self, database: &str) -> bool {
        self.0.lock().contains(database)
    }

    pub fn covers(&self, actor: &ActorId) -> bool {
        self.0.lock().iter().any(|database| actor.touches(database))
    }

    pub fn add(&self, database: &str) {
        self.0.lock().insert(database.into());
    }
}

pub fn was_retired(database: &str) -> Fault {
    Fault::definite(format!("the database {database} was retired"))
        .remedy("tear its node down, and take it out of the cluster file; it can then be added as a new one")
}
