//! The trail: a durable, ordered queue of batches, with the checkpoints of those who read it.
//!
//! One sled database that holds a large backlog keeps it all in memory and never gives its disk back.
//! So a trail is a row of small ones. Only the last is written to; the others are sealed, which means
//! synced and closed, and are purged by removing their folders.
//!
//! Nothing may depend on the open segment, since sled does not always reopen after an abrupt stop.
//! What it held is read again from upstream, which forgets only what is [`Trail::sealed`] or applied.

mod disk;
mod error;
pub mod failpoint;
mod manifest;
mod reader;
mod recovery;
mod segment;
mod trail;
mod writer;

pub use error::TrailError;
pub use manifest::is_sealed;
pub use reader::Reader;
pub use trail::{Checkpoints, Trail};
pub use writer::Writer;

#[cfg(test)]
mod tests;
