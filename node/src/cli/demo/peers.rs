//! The active-active demo: two peers take writes, lose their link, disagree, and converge.

use super::bank::Bank;
use super::failed;
use super::stage::{Stage, free_port};
use crate::cli::{Outcome, conflicts, say};
use std::cell::Cell;
use std::collections::hash_map::{Entry, HashMap};
use std::net::SocketAddr;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;
use tokio::net::UdpSocket;
use trailgate_protocol::link::{self, Command};

const PEERS: [&str; 2] = ["london", "tokyo"];
const COLUMNS: &str = "id, holder, balance";
const SCHEMA: &str = "CREATE TABLE accounts (id INT NOT NULL PRIMARY KEY, holder TEXT, balance INTEGER NOT NULL);
                      INSERT INTO accounts VALUES (1, 'bakery', 100), (2, 'garage', 100)";

/// Passes datagrams between the node on `port` and those that dial it, unless `is_cut`.
async fn relay(front: UdpSocket, port: u16, is_cut: Rc<Cell<bool>>) -> std::io::Result<()> {
    let (front, mut outlets, mut buffer) =
        (Rc::new(front), HashMap::<SocketAddr, Rc<UdpSocket>>::new(), vec![0; 65_536]);
    loop {
        let (length, client) = front.recv_from(&mut buffer).await?;
        if let Entry::Vacant(unknown) = outlets.entry(client) {
            let (outlet, front, is_cut) =
                (Rc::new(UdpSocket::bind("127.0.0.1:0").await?), front.clone(), is_cut.clone());
            unknown.insert(outlet.clone());
            actix::spawn(async move {
                let mut buffer = vec![0; 65_536];
                while let Ok(length) = outlet.recv(&mut buffer).await {
                    if !is_cut.get() && front.send_to(&buffer[..length], client).await.is_err() {
                        break;
                    }
                }
            });
        }
        if let Some(outlet) = outlets.get(&client).filter(|_| !is_cut.get()) {
            outlet.send_to(&buffer[..length], ("127.0.0.1", port)).await?;
        }
    }
}

async fn write(peers: &[Bank], at: usize, sql: &str) -> Outcome {
    say(format_args!("   {:<7} {sql}", PEERS[at]));
    // Long enough to cross the link, if there is one.
    tokio::time::sleep(Duration::from_millis(300)).await;
    peers[at].run(sql).map_err(failed)
}

/// Returns whether the peers are equal.
fn compare(peers: &[Bank]) -> Outcome<bool> {
    let shown = peers
        .iter()
        .map(|peer| peer.show("accounts", "id || ' ' || holder || ' ' || balance"))
        .collect::<Result<Vec<_>, _>>()
        .map_err(failed)?;
    PEERS.iter().zip(shown).for_each(|(name, rows)| say(format_args!("   {name:<7} has  {rows}")));
    Ok(peers[0].rows("accounts", COLUMNS).map_err(failed)? == peers[1].rows("accounts", COLUMNS).map_err(failed)?)
}

pub(super) async fn show(folder: &Path) -> Outcome {
    let (port, is_cut, front) =
        (free_port()?, Rc::new(Cell::new(false)), UdpSocket::bind("127.0.0.1:0").await.map_err(failed)?);
    let mut stage =
        Stage::new(folder, trailgate_config::ACTIVE_ACTIVE, port, Some(front.local_addr().map_err(failed)?.port()))?;
    actix::spawn(relay(front, port, is_cut.clone()));
    let open = |name: &str| Bank::open(&folder.join(format!("{name}.db"))).map_err(failed);

    say("1. London has two accounts. Both nodes start, and Tokyo is loaded from London.");
    open("london")?.run(SCHEMA).map_err(failed)?;
    stage.start_all().await?;
    let peers = [open("london")?, open("tokyo")?];
    compare(&peers)?;

    say("\n2. Each peer takes a write, which reaches the other and does not come back.");
    write(&peers, 0, "UPDATE accounts SET balance = balance + 20 WHERE id = 2").await?;
    write(&peers, 1, "INSERT INTO accounts VALUES (3, 'florist', 50)").await?;
    stage.wait().await?;
    compare(&peers)?;

    say("\n3. The link is cut, and both write to account 1.");
    is_cut.set(true);
    write(&peers, 0, "UPDATE accounts SET holder = 'bistro', balance = balance + 5 WHERE id = 1").await?;
    write(&peers, 1, "UPDATE accounts SET holder = 'cafe', balance = balance + 7 WHERE id = 1").await?;
    if compare(&peers)? {
        return Err(failed("a change crossed the cut link"));
    }

    say("\n4. The link heals. The later name wins, and both additions count.");
    is_cut.set(false);
    stage.wait().await?;
    if !compare(&peers)? || peers[0].show("accounts", "CASE id WHEN 1 THEN balance END").map_err(failed)? != "112" {
        return Err(failed("the peers did not converge"));
    }

    say("\n5. The name that lost is on record, as `trailgate conflicts` shows it.");
    let command = Command::Conflicts { flow: "ledger".into(), database: "london".into(), limit: 1 };
    match stage.client.ask("london", command).await? {
        link::Outcome::Conflicts(record) if !record.latest.is_empty() => {
            record
                .latest
                .iter()
                .for_each(|conflict| say(format_args!("   {}", conflicts::describe(conflict).replace('\n', "\n   "))));
            Ok(())
        }
        _ => Err(failed("the conflict is not on record")),
    }
}
