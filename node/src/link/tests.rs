//! What each certificate may ask of a running node, and how much.

use super::serve::MAX_CONNECTIONS;
use super::{Endpoint, Stream};
use crate::identity::{Authority, Holder};
use crate::node::{Node, Settings};
use std::path::Path;
use std::sync::Arc;
use trailgate_config::{Cluster, STARTER};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::{Command, Outcome, Request, RouteRequest};

async fn ask(authority: &Authority, holder: &Holder, address: &str, request: Request) -> Result<Stream, Fault> {
    let greeted = Endpoint::open(None, &authority.credentials(holder)?)?.dial("east", address).await?;
    Stream::request(&greeted.connection, &request).await
}

/// The node `east`, with no databases, and where it listens.
async fn east(authority: &Authority, folder: &Path) -> (Arc<Cluster>, String) {
    let more = "[nodes.north]\n[databases.other]\nnode = 'north'\nurl = 'sqlite:x'\n[flows.second]\nfrom = 'shop'\nto = 'other'";
    let cluster = Arc::new(Cluster::parse("test", &format!("{STARTER}{more}"), folder.into()).unwrap());
    let settings = Settings {
        cluster: cluster.clone(),
        cluster_id: "test".into(),
        name: "east".into(),
        data_dir: folder.into(),
        listen: Some("127.0.0.1:0".into()),
        addresses: Default::default(),
        databases: Default::default(),
        advise: |_, _, _| None,
    };
    let node = Node::start(settings, authority.credentials(&Holder::node("east")).unwrap()).await.unwrap();
    (cluster, node.local_address.unwrap().to_string())
}

#[actix::test]
async fn a_frame_or_a_connection_past_the_limit_is_refused() {
    let (folder, authority) = (tempfile::tempdir().unwrap(), Authority::generate().unwrap());
    let (_, address) = east(&authority, folder.path()).await;
    let endpoint = Endpoint::open(None, &authority.credentials(&Holder::Operator).unwrap()).unwrap();
    let mut held = vec![endpoint.dial("east", &address).await.unwrap()];

    let (mut send, receive) = held[0].connection.open_bi().await.unwrap();
    send.write_all(&u32::MAX.to_be_bytes()).await.unwrap();
    let refusal = Stream::from((send, receive)).receiver.reply::<Outcome>().await.unwrap_err().to_string();
    assert!(refusal.contains("past the limit"), "{refusal}");

    while held.len() < MAX_CONNECTIONS {
        held.push(endpoint.dial("east", &address).await.unwrap());
    }
    assert!(
        endpoint.dial("east", &address).await.is_err_and(|fault| fault.to_string().contains("too many connections"))
    );
}

#[actix::test]
async fn a_certificate_allows_only_its_holders_requests() {
    let (folder, authority) = (tempfile::tempdir().unwrap(), Authority::generate().unwrap());
    let (cluster, address) = east(&authority, folder.path()).await;
    let (operator, west, north) = (Holder::Operator, Holder::node("west"), Holder::node("north"));
    let reply = async |holder: &Holder, request| {
        ask(&authority, holder, &address, request).await?.receiver.reply::<Outcome>().await
    };
    let refusal = async |holder: &Holder, request| reply(holder, request).await.unwrap_err().to_string();

    assert!(matches!(reply(&operator, Request::Command(Command::Status)).await, Ok(Outcome::Status(_))));
    assert!(refusal(&west, Request::Command(Command::Teardown)).await.contains("does not allow"));
    assert!(refusal(&west, Request::Relay { node: "north".into() }).await.contains("does not allow"));
    assert!(reply(&Holder::node("stranger"), Request::Relayed).await.is_err());

    let route = &cluster.routes[0];
    let rows = || Request::Route { route: route.id.clone(), terms: route.terms(), request: RouteRequest::Snapshot };
    assert!(refusal(&west, rows()).await.contains("pump is not running"), "its own route gets as far as the pump");
    assert!(refusal(&north, rows()).await.contains("not that of the target's node"));
    assert!(refusal(&operator, rows()).await.contains("does not allow"));

    let other_cluster = Authority::generate().unwrap();
    let signers = [
        (&authority, &operator, "east", true),
        (&authority, &west, "east", false),
        (&other_cluster, &operator, "east", false),
        (&authority, &operator, "north", false),
    ];
    for (issuer, signer, meant_for, is_obeyed) in signers {
        let mut stream = ask(&authority, &west, &address, Request::Relayed).await.unwrap();
        let challenge: Vec<u8> = stream.receiver.reply().await.unwrap();
        let signed =
            issuer.credentials(signer).unwrap().sign(&Holder::node(meant_for), &challenge, Command::Status).unwrap();
        stream.sender.send(&signed).await.unwrap();
        assert_eq!(stream.receiver.reply::<Outcome>().await.is_ok(), is_obeyed, "{signer:?} for {meant_for}");
    }
}
