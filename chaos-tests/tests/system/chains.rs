//! Broadcast, chains and rings.

use crate::{T, database, for_each_engine};
use anyhow::Result;
use trailgate_chaos_tests::compare;
use trailgate_chaos_tests::database::Engine::{self, Postgres, Sqlite};
use trailgate_chaos_tests::mesh::Mesh;
use trailgate_chaos_tests::workload::{Bank, series};

for_each_engine!(
    a_chain_forwards_loads_and_whole_transactions,
    a_ring_delivers_once_and_falls_silent,
    two_way_flows_forward_but_do_not_echo
);

const KEYLESS: &str = "CREATE TABLE e (x integer);";

#[test]
fn a_dead_a_stopped_and_a_blocked_target_delay_no_other() -> Result<()> {
    let source = database(Postgres, &format!("{T} INSERT INTO t VALUES (0, 0)"))?;
    let (dead, stopped, blocked, well) = (Sqlite.create()?, Sqlite.create()?, Postgres.create()?, Sqlite.create()?);
    let all =
        [("hub", &source), ("to-dead", &dead), ("to-stopped", &stopped), ("to-blocked", &blocked), ("to-well", &well)];
    let mut mesh = Mesh::running(&all, "[flows.main]\nfrom = 'hub'\nto = 'to-*'")?;
    mesh.kill("to-dead")?;
    mesh.run(&["stop", "main", "--to", "to-stopped"])?;
    let mut lock = blocked.session()?;
    lock.run("BEGIN; LOCK TABLE t")?;
    source.run(&format!("INSERT INTO t SELECT n, n FROM {}", series(20_000)))?;
    mesh.run(&["wait", "main", "--to", "to-well", "--timeout", "100"])?;
    assert_eq!((compare::equal(&source, &well)?, stopped.number("SELECT count(*) FROM t")?), (20_001, 1));
    assert_eq!(
        source.number(
            "SELECT count(*) FROM pg_replication_slots WHERE database = current_database() AND NOT temporary"
        )?,
        1
    );

    lock.run("COMMIT")?;
    mesh.add("to-late", &Sqlite.create()?).and_then(|()| mesh.start_all())?;
    trailgate_chaos_tests::until("every node is up", || Ok(mesh.command(&["start"])?.status == 0))?;
    assert_eq!(mesh.converge()?, 20_001);
    Ok(())
}

fn a_chain_forwards_loads_and_whole_transactions(middle: Engine) -> Result<()> {
    let (first, second, third, bank) =
        (Postgres.create()?, middle.create()?, Sqlite.create()?, Bank { accounts: 2000 });
    bank.found(&first)?;
    second.path().map_or(Ok(()), std::fs::remove_file)?;
    let teller = bank.teller(&first, 1)?;
    let flows =
        "[flows.ab]\nfrom = 'a'\nto = 'b'\n[flows.bc]\nfrom = 'b'\nto = 'c'\ntables = ['accounts', 'transfers']";
    let mut mesh = Mesh::new(&[("a", &first), ("b", &second), ("c", &third)], flows)?;
    mesh.run(&["check"])?;
    mesh.start_all()?;
    mesh.run(&["wait", "bc", "--timeout", "100"])?;
    let auditor = bank.auditor(&third)?;
    teller.let_run(50).and_then(|()| mesh.start("b"))?;
    teller.let_run(50).and_then(|()| mesh.wait())?;
    auditor.finish()?;
    mesh.run(&["resync", "ab", "--yes"])?;
    teller.let_run(50).and_then(|()| teller.finish())?;
    mesh.converge().map(drop)
}

fn a_ring_delivers_once_and_falls_silent(engine: Engine) -> Result<()> {
    let (a, b, c) = (
        database(engine, &format!("{KEYLESS} INSERT INTO e VALUES (0)"))?,
        database(Postgres, KEYLESS)?,
        engine.create()?,
    );
    let flows = "[flows.ab]\nfrom = 'a'\nto = 'b'\n[flows.bc]\nfrom = 'b'\nto = 'c'\n[flows.ca]\nfrom = 'c'\nto = 'a'";
    let mesh = Mesh::running(&[("a", &a), ("b", &b), ("c", &c)], flows)?;
    for round in 0..3 {
        let inserts = [1, 2, 3].map(|x| format!("INSERT INTO e VALUES ({})", 10 * round + x));
        mesh.apart(&[("a", &inserts[0]), ("b", &inserts[1]), ("c", &inserts[2])])?;
    }
    assert_eq!(mesh.converge()?, 10);
    mesh.is_silent()
}

fn two_way_flows_forward_but_do_not_echo(middle: Engine) -> Result<()> {
    let (a, b, c) = (database(Sqlite, KEYLESS)?, middle.create()?, Postgres.create()?);
    let flows = "[flows.ab]\nfrom = 'a'\nto = 'b'\n[flows.bc]\nfrom = 'b'\nto = 'c'\n[flows.cb]\nfrom = 'c'\nto = 'b'\n[flows.ba]\nfrom = 'b'\nto = 'a'";
    let mesh = Mesh::running(&[("a", &a), ("b", &b), ("c", &c)], flows)?;
    mesh.apart(&[
        ("c", "INSERT INTO e VALUES (1)"),
        ("a", "INSERT INTO e VALUES (2)"),
        ("b", "INSERT INTO e VALUES (3)"),
    ])?;
    assert_eq!(mesh.converge()?, 3);
    mesh.is_silent()
}
