//! What Trailgate stores and sends, and the state machines that keep it exactly once.
//!
//! Nothing here does I/O, reads a clock or is async, so every rule can be tested in memory.
//!
//! A row's way through: [`cutter`] packs [`record`]s of [`row`]s into a [`batch`]; [`custody`] moves
//! batches over the [`link`]; the [`gate`] drops what was seen before; [`fold`] turns the rest into
//! set-wise steps; [`value`] fits each cell to its target column. Between [`peers`], versions
//! first decide which changes stand.

pub mod batch;
pub mod chunk;
pub mod column_rule;
pub mod custody;
pub mod cutter;
mod decimal;
pub mod encoding;
pub mod fault;
pub mod fold;
pub mod gate;
pub mod link;
pub mod parked;
pub mod peers;
pub mod position;
pub mod record;
pub mod row;
pub mod schema;
pub mod source_column;
pub mod status;
pub mod temporal;
pub mod value;
