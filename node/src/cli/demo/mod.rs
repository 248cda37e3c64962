//! `demo`: two real nodes, a bank that never stops, two crashes, and a comparison of every row.

mod bank;

use super::{Failure, Host, Outcome, host, run, say, wait};
use bank::Bank;
use indicatif::HumanCount;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use trailgate_databases::Cancel;

const PATIENCE: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(500);

fn failed(error: impl ToString) -> Failure {
    Failure::Finding(format!("the demo failed: {}", error.to_string()))
}

/// Killed when dropped.
struct NodeProcess(Child);

impl NodeProcess {
    fn start(folder: &Path, name: &str) -> Outcome<Self> {
        let log = std::fs::File::options()
            .create(true)
            .append(true)
            .open(folder.join(format!("{name}.log")))
            .map_err(failed)?;
        let mut command = Command::new(std::env::current_exe().map_err(failed)?);
        let child = command
            .args(["run", "--node", name])
            .current_dir(folder)
            .stdin(Stdio::null())
            .stderr(log)
            .spawn()
            .map_err(failed)?;
        say(format_args!("   node {name} is process {}", child.id()));
        Ok(Self(child))
    }
}

impl Drop for NodeProcess {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub(super) async fn run() -> Outcome {
    let folder = tempfile::Builder::new().prefix("trailgate-demo-").tempdir().map_err(failed)?;
    let outcome = tokio::select! {
        outcome = show(folder.path()) => outcome,
        () = run::interrupted()? => return Err(Failure::Finding("interrupted".into())),
    };
    outcome.inspect_err(|_| eprintln!("The nodes' logs are kept in {}", folder.keep().display()))
}

async fn show(folder: &Path) -> Outcome {
    let (started, source_path, target_path) = (Instant::now(), folder.join("shop.db"), folder.join("reports.db"));
    let port = std::net::UdpSocket::bind("127.0.0.1:0").and_then(|socket| socket.local_addr()).map_err(failed)?.port();
    let config = folder.join("cluster.toml");
    std::fs::write(&config, trailgate_config::STARTER.replace(":7809", &format!(":{port}"))).map_err(failed)?;
    let host = Host::read(&config)?;
    crate::identity::write_missing(&host.cluster)?;
    let (client, routes) = (host.client()?, host.routes(&super::Routes { flow: None, from: None, to: None })?);

    say(format_args!(
        "1. A bank with {} accounts opens in shop.db, and starts moving money.",
        HumanCount(bank::ACCOUNTS as u64)
    ));
    let (source, teller, closing) =
        (Bank::found(&source_path).map_err(failed)?, Bank::open(&source_path).map_err(failed)?, Cancel::default());
    let closes = closing.on_drop();
    let teller = std::thread::spawn(move || teller.transfer_until(&closing));

    say(format_args!(
        "\n2. Two nodes start, linked by QUIC on port {port}. West copies the bank into reports.db, and follows it."
    ));
    let (mut east, mut west) = (NodeProcess::start(folder, "east")?, NodeProcess::start(folder, "west")?);
    wait::caught_up(&client, &routes, Some(PATIENCE), host::advise).await?;
    let target = Bank::open(&target_path).map_err(failed)?;
    watch(&source, &target, 4).await?;

    for (step, name, node) in [(3, "west", &mut west), (4, "east", &mut east)] {
        say(format_args!("\n{step}. Node {name} is killed with SIGKILL, while the bank goes on."));
        node.0.kill().and_then(|()| node.0.wait()).map_err(failed)?;
        watch(&source, &target, 2).await?;
        *node = NodeProcess::start(folder, name)?;
        wait::caught_up(&client, &routes, Some(PATIENCE), host::advise).await?;
        watch(&source, &target, 2).await?;
    }

    say("\n5. The bank closes, and every row is compared.");
    drop(closes);
    teller.join().map_err(|_| failed("the teller panicked"))?.map_err(failed)?;
    wait::caught_up(&client, &routes, Some(PATIENCE), host::advise).await?;
    for table in bank::TABLES {
        let (expected, found) = (source.rows(table).map_err(failed)?, target.rows(table).map_err(failed)?);
        if expected != found {
            return Err(failed(format!("the two copies of {table} differ")));
        }
        say(format_args!("   {table:<10} {:>7} rows, equal", HumanCount(found.len() as u64).to_string()));
    }
    say(format_args!("\nThe copies match: nothing lost, nothing twice. That took {:.1?}.", started.elapsed()));
    Ok(())
}

/// The target's total is right only if no transfer is ever half applied.
async fn watch(source: &Bank, target: &Bank, ticks: u32) -> Outcome {
    for _ in 0..ticks {
        tokio::time::sleep(TICK).await;
        let ((applied, total), (made, _)) = (target.summary().map_err(failed)?, source.summary().map_err(failed)?);
        if total != bank::TOTAL {
            return Err(failed(format!("the target's accounts add up to {total}")));
        }
        let count = |number: i64| HumanCount(number as u64).to_string();
        say(format_args!(
            "   transfers made {:>7}   replicated {:>7}   money in the copy {}",
            count(made),
            count(applied),
            count(total)
        ));
    }
    Ok(())
}
