//! The way to a database server: its URL, a socket, and TLS.

mod endpoint;
pub(crate) mod tls;
mod wire;

pub(crate) use endpoint::{ChannelBinding, Endpoint, Roots, SslMode, Url};
pub(crate) use wire::{POLL, READ_BYTES, Wire, explain, shrink};
