//! Active-active: what a peer's node does besides capturing and applying.
//!
//! A peer [`join`]s its [`group`], and is loaded with rows, versions and the giver's checkpoints from one
//! snapshot ([`seed`], [`offer`]). The [`steward`] purges tombstones. A group that has lost a peer, or a
//! stretch of history, is [`mend`]ed on an operator's word.

mod group;
mod join;
mod mend;
mod offer;
mod patience;
mod seed;
mod steward;

pub use group::{Group, Turn};
pub use join::Joiner;
pub use mend::{catch_up, pass_over, record_retired, request_reseed};
pub use offer::{describe_snapshot, offer, serve};
pub use patience::Patience;
pub use seed::{own_number, plan};
pub use steward::run as steward;
