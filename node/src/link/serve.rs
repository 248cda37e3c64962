//! Accepts and dials connections, and lets each request through only from whom it may come.

use super::endpoint::Greeted;
use super::{Endpoint, Stream, lost};
use crate::identity::{Credentials, Holder};
use crate::manager::{Commands, Site};
use quinn::VarInt;
use ring::rand::{SecureRandom, SystemRandom};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tracing::Instrument;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::{Request, RouteId};

pub(super) const MAX_CONNECTIONS: usize = 1024;
const LINKS_UP_WITHIN: Duration = Duration::from_secs(3);
const REDIAL_AFTER: Duration = Duration::from_millis(250);

pub struct Server {
    pub site: Arc<Site>,
    pub endpoint: Endpoint,
    pub credentials: Credentials,
    pub commands: Commands,
    pub started: tokio::time::Instant,
}

impl Server {
    /// `addresses` are those of the peers that have one.
    pub fn start(self, addresses: Vec<(String, String)>) {
        let (span, server) = (self.site.span.clone(), Rc::new(self));
        for (node, address) in addresses {
            actix::spawn(server.clone().keep_dialling(node, address).instrument(span.clone()));
        }
        actix::spawn(server.accept().instrument(span));
    }

    async fn accept(self: Rc<Self>) {
        while let Some(incoming) = self.endpoint.quic.accept().await {
            if self.endpoint.quic.open_connections() >= MAX_CONNECTIONS {
                incoming.refuse();
                continue;
            }
            let (server, from) = (self.clone(), incoming.remote_address());
            let welcome = async move {
                if let Err(fault) = server.endpoint.welcome(incoming).await.and_then(|greeted| server.adopt(greeted)) {
                    tracing::warn!("turned away {from}: {fault}");
                }
            };
            actix::spawn(welcome.in_current_span());
        }
    }

    async fn keep_dialling(self: Rc<Self>, node: String, address: String) {
        while !self.endpoint.is_closed() {
            if let Ok(connection) = self.site.peers.connection(&node) {
                connection.closed().await;
            } else if let Err(fault) = self.endpoint.dial(&node, &address).await.and_then(|greeted| self.adopt(greeted))
                && self.site.peers.connection(&node).is_err()
                && self.site.peers.note_failure(&node, &fault)
            {
                tracing::warn!("{fault}");
            }
            tokio::time::sleep(REDIAL_AFTER).await;
        }
    }

    fn adopt(self: &Rc<Self>, greeted: Greeted) -> Result<(), Fault> {
        let added = self.site.peers.add(&greeted);
        added.inspect_err(|fault| greeted.connection.close(VarInt::from_u32(1), fault.details().what.as_bytes()))?;
        let (server, Greeted { connection, holder, .. }) = (self.clone(), greeted);
        let serve = async move {
            let report = |news: &dyn std::fmt::Display| match &holder {
                Holder::Node(name) if Holder::node(&server.site.name) != holder => {
                    tracing::info!("the link to node {name} is {news}")
                }
                _ => {}
            };
            report(&"up");
            let reason = loop {
                let stream = match connection.accept_bi().await {
                    Ok(stream) => Stream::from(stream),
                    Err(reason) => break reason,
                };
                let (server, holder) = (server.clone(), holder.clone());
                // A failure here is the loss of the stream, which its other end notices by itself.
                actix::spawn(async move { server.answer(&holder, stream).await.ok() }.in_current_span());
            };
            report(&format_args!("down: {reason}"));
        };
        actix::spawn(serve.in_current_span());
        Ok(())
    }

    async fn answer(&self, holder: &Holder, mut stream: Stream) -> Result<(), Fault> {
        let request = match stream.receiver.receive().await {
            Ok(request) => request,
            Err(fault) => return stream.sender.reply::<()>(Err(fault)).await,
        };
        let outcome = match (request, holder) {
            (Request::Route { route, terms, request }, Holder::Node(_)) => {
                match self.check_route(holder, &route, &terms) {
                    Ok(()) => return self.commands.hand_to_pump(route, request, stream).await,
                    Err(fault) => Err(fault),
                }
            }
            (Request::Command(command), Holder::Operator) => self.commands.run(command).await,
            (Request::Relay { node }, Holder::Operator) => match self.relay(&node, &mut stream).await {
                Ok(()) => return Ok(()),
                Err(fault) => Err(fault),
            },
            (Request::Relayed, Holder::Node(_)) => {
                let mut challenge = vec![0; 32];
                SystemRandom::new().fill(&mut challenge).map_err(lost)?;
                stream.sender.reply(Ok(&challenge)).await?;
                match self.credentials.authenticate(
                    &Holder::node(&self.site.name),
                    &challenge,
                    stream.receiver.receive().await?,
                ) {
                    Ok(command) => self.commands.run(command).await,
                    Err(fault) => Err(fault),
                }
            }
            _ => Err(Fault::definite("this certificate does not allow that request")),
        };
        stream.sender.reply(outcome).await
    }

    fn check_route(&self, holder: &Holder, id: &RouteId, terms: &str) -> Result<(), Fault> {
        let differ = |cause: String| {
            Fault::transient("the two nodes read different cluster files")
                .cause(cause)
                .remedy("give both the same file, and restart them")
        };
        let name = &self.site.name;
        match self.site.cluster.route(id).filter(|route| route.source_node == *name) {
            None => Err(differ(format!("node {name} is not the source of {id}"))),
            Some(route) if Holder::node(&route.target_node) != *holder => {
                Err(Fault::definite(format!("this certificate is not that of the target's node of {id}")))
            }
            Some(_) if self.site.retired.has(&id.to) => Err(crate::manager::was_retired(&id.to)),
            Some(route) if route.terms() != terms => {
                Err(differ(format!("they choose different tables or rules for {id}")))
            }
            Some(_) => Ok(()),
        }
    }

    async fn relay(&self, node: &str, operator: &mut Stream) -> Result<(), Fault> {
        // Just after a start, the other node has yet to dial in.
        drop(tokio::time::timeout_at(self.started + LINKS_UP_WITHIN, self.site.peers.wait_for(node, drop)).await);
        let mut far = Stream::request(&self.site.peers.connection(node)?, &Request::Relayed).await?;
        operator.sender.frame(far.receiver.frame().await?).await?;
        far.sender.frame(operator.receiver.frame().await?).await?;
        operator.sender.frame(far.receiver.frame().await?).await
    }
}
