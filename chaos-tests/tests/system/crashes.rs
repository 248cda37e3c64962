//! Nothing lost, nothing twice and nothing torn, whichever node is killed and whenever.

use crate::{for_each_engine, for_each_pair, on_engines};
use anyhow::Result;
use rustix::process::Signal;
use std::time::Duration;
use trailgate_chaos_tests::cluster::{Cluster, EAST, WEST};
use trailgate_chaos_tests::database::Engine;
use trailgate_chaos_tests::servers::{self, PostgresServer};
use trailgate_chaos_tests::workload::{Bank, series};

for_each_pair!(either_node_is_killed_during_the_load_and_the_stream);
for_each_engine!(with_mysql: a_deleted_data_folder_loses_nothing);
on_engines!(a_node_is_killed_inside_a_large_transaction: postgres(Postgres), sqlite(Sqlite), mysql(Mysql));

/// The pause is the point: it picks the moment of the kill.
pub fn kill_at_random(cluster: &mut Cluster, random: &mut fastrand::Rng, longest_pause_millis: u64) -> Result<()> {
    std::thread::sleep(Duration::from_millis(random.u64(..longest_pause_millis)));
    let node = [EAST, WEST][random.usize(..2)];
    cluster.kill(node).and_then(|()| cluster.start(node))
}

/// Starts both nodes, and kills each once while a table is half copied.
pub fn start_and_kill_during_load(cluster: &mut Cluster) -> Result<()> {
    let hold = cluster.set_failpoint(WEST, "load.after_chunk", "hold")?;
    cluster.start_both()?;
    for node in [WEST, EAST] {
        let reached = hold.with_added_extension("reached");
        trailgate_chaos_tests::until("a table is half copied", || Ok(reached.exists()))?;
        cluster.kill(node)?;
        std::fs::remove_file(reached)?;
        cluster.start(node)?;
    }
    Ok(std::fs::remove_file(hold)?)
}

fn either_node_is_killed_during_the_load_and_the_stream(from: Engine, to: Engine) -> Result<()> {
    let (source, bank, mut random) = (from.create()?, Bank { accounts: 300_000 }, fastrand::Rng::with_seed(1));
    bank.found(&source)?;
    let tellers = [bank.teller(&source, 1)?, bank.teller(&source, 2)?];
    let mut cluster = Cluster::new(&source, &to.create()?, "")?;
    start_and_kill_during_load(&mut cluster)?;
    (0..3).try_for_each(|_| kill_at_random(&mut cluster, &mut random, 800))?;
    cluster.wait()?;

    let auditor = bank.auditor(&cluster.target)?;
    (0..8).try_for_each(|_| kill_at_random(&mut cluster, &mut random, 800))?;
    tellers.into_iter().try_for_each(|teller| teller.finish())?;
    assert!(cluster.converge()? > 300_100);
    auditor.finish()
}

fn a_node_is_killed_inside_a_large_transaction(engine: Engine) -> Result<()> {
    let mut cluster = crate::replicating(engine, engine, "CREATE TABLE e (x integer, y text)")?;
    for (round, node) in [(1, EAST), (2, WEST)] {
        let before = cluster.actor("collector")?["changes"].clone();
        cluster.source.run(&format!("INSERT INTO e SELECT n, 'round {round}' FROM {}", series(250_000)))?;
        trailgate_chaos_tests::until("its first parts are collected", || {
            Ok(cluster.actor("collector")?["changes"] != before)
        })?;
        cluster.kill(node)?;
        assert_eq!(cluster.target.number("SELECT count(*) FROM e")? % 250_000, 0);
        cluster.start(node)?;
        cluster.wait()?;
    }
    assert_eq!(cluster.converge()?, 500_000);
    Ok(())
}

fn a_deleted_data_folder_loses_nothing(engine: Engine) -> Result<()> {
    let (source, bank) = (engine.create()?, Bank { accounts: 100 });
    bank.found(&source)?;
    let mut cluster = Cluster::running(&source, &engine.create()?, "")?;
    let teller = bank.teller(&source, 1)?;
    for node in [WEST, EAST] {
        teller.let_run(100)?;
        // The source's trail is the only copy of what the source has been told to forget, until that is applied.
        cluster.wait()?;
        cluster.kill(node)?;
        std::fs::remove_dir_all(cluster.path("data").join(node))?;
        teller.let_run(100)?;
        cluster.start(node)?;
    }
    teller.finish()?;
    cluster.converge().map(drop)
}

#[test]
fn a_database_that_crashes_or_restarts_is_waited_for() -> Result<()> {
    let mut server = PostgresServer::for_tests(&servers::newest()?, "")?;
    let (source, bank) = (server.reach.create_database()?, Bank { accounts: 100 });
    bank.found(&source)?;
    let cluster = Cluster::running(&source, &server.reach.create_database()?, "")?;
    for signal in [Signal::QUIT, Signal::INT] {
        let teller = bank.teller(&source, 1)?;
        teller.let_run(200)?;
        teller.finish()?;
        server.stop(signal)?;
        cluster.await_state("capture", "retrying")?;
        server.resume()?;
        cluster.converge()?;
    }
    Ok(())
}
