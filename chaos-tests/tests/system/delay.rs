//! A copy that is kept behind, and rolled forward to just before a mistake.

use crate::{T, flowing, for_each_engine};
use anyhow::Result;
use std::time::{Duration, Instant};
use trailgate_chaos_tests::cluster::{Cluster, WEST};
use trailgate_chaos_tests::database::Engine::{self, Postgres, Sqlite};
use trailgate_chaos_tests::until;
use trailgate_chaos_tests::workload::series;

for_each_engine!(with_mysql: a_delayed_copy_rolls_forward_to_just_before_a_mistake);

fn collect(cluster: &Cluster, sql: &str) -> Result<String> {
    let end = cluster.source.run(sql).and_then(|()| cluster.source.log_end())?;
    until("it is collected", || Ok(cluster.actor("collector")?["position"].as_str() >= Some(&end))).map(|()| end)
}

fn a_delayed_copy_rolls_forward_to_just_before_a_mistake(engine: Engine) -> Result<()> {
    let mut cluster = flowing(engine, engine, &format!("{T} INSERT INTO t VALUES (1, 1)"), "delay = '1h'")?;
    let clock = Postgres.create()?;
    collect(&cluster, "INSERT INTO t VALUES (2, 2)")?;
    // MySQL's family and SQLite keep coarse times, so the mistake is made in a later second.
    let time = clock.show("SELECT to_json(date_trunc('second', now()) + '1 s') #>> '{}'")?;
    until("the second has turned", || Ok(clock.show(&format!("SELECT now() > '{time}'"))? == "t"))?;
    collect(&cluster, "DELETE FROM t")?;
    collect(&cluster, "INSERT INTO t VALUES (3, 3)")?;
    cluster.kill(WEST).and_then(|()| cluster.start(WEST))?;
    cluster.command(&["wait", "--timeout", "1"])?.expect(1, &[])?;
    cluster.await_state("applier", "running")?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "1|1");

    cluster.command(&["start", "--until", "yesterday"])?.expect(2, &["neither a time"])?;
    cluster.run(&["start", "--until", &time])?;
    cluster.stops(&["told to stop"])?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "1|1 2|2");
    cluster.run(&["skip", "--yes"])?.expect(0, &["2 deletes"])?;

    let last = collect(&cluster, "INSERT INTO t VALUES (4, 4)").and_then(|_| cluster.actor("collector"))?;
    cluster.run(&["start", "--until", "2999-01-01T00:00:00Z"]).and_then(|_| cluster.wait())?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "1|1 2|2 3|3 4|4");
    cluster
        .command(&["start", "--until", last["position"].as_str().unwrap_or_default()])?
        .expect(2, &["past that point"])
        .map(drop)
}

#[test]
fn a_route_stops_before_a_position_also_after_a_crash() -> Result<()> {
    let mut cluster = flowing(Sqlite, Sqlite, T, "")?;
    cluster.run(&["stop", "--actor", "applier"])?;
    collect(&cluster, "INSERT INTO t VALUES (1, 1)")?;
    let mistake = collect(&cluster, "DELETE FROM t")?;
    cluster.run(&["start", "--until", &mistake])?;
    cluster.kill(WEST).and_then(|()| cluster.start(WEST))?;
    cluster.stops(&["told to stop", &mistake])?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "1|1");
    cluster.run(&["start"])?;
    assert_eq!(cluster.converge()?, 0);
    Ok(())
}

#[test]
fn changes_arrive_when_their_delay_is_over_and_no_sooner() -> Result<()> {
    let cluster = flowing(Postgres, Postgres, "CREATE TABLE w (id integer PRIMARY KEY, body text)", "delay = '2s'")?;
    // The second is of many batches.
    for (sql, rows) in
        [("VALUES (0, '')".into(), 1), (format!("SELECT n, repeat('x', 1000) FROM {}", series(5000)), 5001)]
    {
        let started = Instant::now();
        cluster.source.run(&format!("INSERT INTO w {sql}"))?;
        until("it arrives", || Ok(cluster.target.number("SELECT count(*) FROM w")? == rows))?;
        assert!(started.elapsed() >= Duration::from_secs(2));
    }
    Ok(())
}

#[test]
fn neither_a_new_table_nor_a_dropped_column_ends_the_delay() -> Result<()> {
    let mut cluster = flowing(
        Postgres,
        Sqlite,
        &format!("{T} INSERT INTO t VALUES (1, 1)"),
        "delay = '1h'\ntable.t.where = 'v > 0'",
    )?;
    collect(&cluster, "INSERT INTO t VALUES (2, 2); CREATE TABLE u AS SELECT 1 AS n")?;
    cluster.start(WEST)?;
    until("the new table is loaded", || Ok(cluster.target.number("SELECT n FROM u").is_ok()))?;
    cluster.command(&["wait", "--timeout", "1"])?.expect(1, &[])?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "1|1");
    let time = cluster.source.show("SELECT to_json(now()) #>> '{}'")?;
    collect(&cluster, "ALTER TABLE t DROP v; DELETE FROM t")?;
    cluster.run(&["start", "--until", &time])?;
    cluster.stops(&["told to stop"])?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "1|1 2|2");
    Ok(())
}
