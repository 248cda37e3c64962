//! The load: a table's first copy, joined exactly to the stream.
//!
//! The source's node reads a snapshot that is tied to a position, and sends it with no trail in between.
//! A table's rows and the record of that position commit together, so after a crash a table is either
//! untouched or finished for good. The applier then skips that table's changes up to there.

mod offer;
mod plan;
mod receive;
mod resync;
mod serve;

pub use offer::{Offer, chosen_tables, offers, shape_chunk};
pub use plan::{Fill, Job, check_distinct, chosen_progress, every_table, explain_clash, job, other_fillers, plan};
pub use receive::{Lane, Loader, fetch_catalog};
pub use resync::{no_such_table, request_resync};
pub use serve::LoadServer;
