//! The link between nodes, and between an operator and a node: QUIC, with a certificate at each end.

mod client;
mod congestion;
mod endpoint;
mod peers;
mod serve;
mod stream;

pub use client::Client;
pub use endpoint::{Endpoint, resolve};
pub use peers::Peers;
pub use serve::Server;
pub use stream::{Receiver, Sender, Stream};

use trailgate_protocol::fault::Fault;

fn lost(error: impl ToString) -> Fault {
    Fault::transient("the link was lost").cause(error)
}

#[cfg(test)]
mod tests;
