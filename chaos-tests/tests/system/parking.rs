//! A bad row: parked, skipped, or settled by a policy.

use crate::{T, database, flowing, for_each_engine};
use anyhow::Result;
use serde_json::Value;
use trailgate_chaos_tests::cluster::{Cluster, WEST};
use trailgate_chaos_tests::database::Engine::{self, Postgres, Sqlite};
use trailgate_chaos_tests::workload::series;

for_each_engine!(with_mysql:
    a_bad_row_waits_with_its_later_changes_while_others_flow,
    random_faults_end_equal_once_they_are_mended,
    skip_shows_a_transaction_and_records_that_it_passed_over_it,
    policies_settle_a_row_that_is_there_or_missing,
);

/// A target that refuses the values 13, 113 and so on.
fn picky(engine: Engine, more: &str) -> Result<Cluster> {
    let target =
        database(engine, "CREATE TABLE t (id integer PRIMARY KEY, v integer, CONSTRAINT picky CHECK (v % 100 <> 13))")?;
    Cluster::running(&database(engine, T)?, &target, more)
}

fn mend(cluster: &Cluster) -> Result<()> {
    cluster.target.run(match cluster.target.engine() {
        Sqlite => "BEGIN IMMEDIATE; CREATE TABLE u (id integer PRIMARY KEY, v integer); INSERT INTO u SELECT * FROM t; DROP TABLE t; ALTER TABLE u RENAME TO t; COMMIT",
        _ => "ALTER TABLE t DROP CONSTRAINT picky",
    })
}

fn errors(cluster: &Cluster) -> Result<Vec<Value>> {
    let mut report: Value = serde_json::from_str(&cluster.command(&["errors", "--json"])?.stdout)?;
    Ok(serde_json::from_value(report["routes"][0]["changes"].take())?)
}

fn brief(cluster: &Cluster) -> Result<Vec<String>> {
    let line =
        |change: &Value| ["state", "operation", "key"].map(|fact| change[fact].as_str().unwrap_or("?")).join(" ");
    Ok(errors(cluster)?.iter().map(line).collect())
}

fn a_bad_row_waits_with_its_later_changes_while_others_flow(engine: Engine) -> Result<()> {
    let mut cluster = picky(engine, "on_error = 'park'")?;
    cluster.source.run("INSERT INTO t VALUES (1, 1), (2, 13), (3, 3), (4, 113)")?;
    cluster.run_wait()?.expect(1, &["parked 2 changes", "trailgate errors main"])?;
    // What is held back is read from the target after a crash, and a new key is held back too.
    cluster.kill(WEST).and_then(|()| cluster.start(WEST))?;
    cluster
        .source
        .run("UPDATE t SET v = v + 100; UPDATE t SET id = 5 WHERE id = 2; UPDATE t SET v = 313 WHERE id = 5")?;
    cluster.run_wait()?.expect(1, &["parked 6 changes"])?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "1|101 3|103");
    let queued = ["queued update id = 2", "queued update id = 4", "queued update id = 2", "queued update id = 5"];
    assert_eq!(brief(&cluster)?, [&["failed insert id = 2", "failed insert id = 4"][..], &queued].concat());
    cluster.command(&["errors"])?.expect(1, &["\"v\": \"13\"", "picky"])?;
    cluster.command(&["status"])?.expect(1, &["running, 6 parked"])?;

    cluster.command(&["errors", "retry"])?.expect(1, &["6 parked"])?;
    let last = errors(&cluster)?[5]["id"].to_string();
    cluster.command(&["errors", "discard", "--id", &last])?.expect(2, &["--yes"])?;
    cluster.run(&["errors", "discard", "--id", &last, "--yes"])?;
    mend(&cluster)?;
    cluster.run(&["errors", "retry"])?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "1|101 3|103 4|213 5|113");
    cluster.source.run("UPDATE t SET v = 0")?;
    assert_eq!(cluster.converge()?, 4);
    cluster.run(&["teardown", "--yes"])?;
    assert_eq!(cluster.target.trailgate_objects()?, 0);
    Ok(())
}

fn random_faults_end_equal_once_they_are_mended(engine: Engine) -> Result<()> {
    let (mut cluster, mut random) = (picky(engine, "on_error = 'park'")?, fastrand::Rng::with_seed(7));
    for round in 0..4 {
        let mut statements = vec![format!("INSERT INTO t SELECT n + {}, n FROM {}", round * 1000, series(500))];
        statements.extend((0..30).map(|_| {
            let some = format!("id % 40 = {}", random.u8(..40));
            match random.u8(..4) {
                0 => format!("DELETE FROM t WHERE {some} AND v % 3 = 1"),
                1 => format!("UPDATE t SET id = -id WHERE {some} OR id % 40 = -13"),
                _ => format!("UPDATE t SET v = v + 1 WHERE {some}"),
            }
        }));
        cluster.in_one_group(&statements.iter().map(String::as_str).collect::<Vec<_>>())?;
        cluster.kill(WEST).and_then(|()| cluster.start(WEST))?;
        cluster.run_wait()?.expect(1, &["all else is caught up"])?;
        cluster.command(&["errors", "retry"])?.expect(1, &[])?;
    }
    assert!(cluster.target.number("SELECT count(*) FROM t")? > 1000);
    mend(&cluster).and_then(|()| cluster.run(&["errors", "retry"]))?;
    cluster.converge().map(drop)
}

fn skip_shows_a_transaction_and_records_that_it_passed_over_it(engine: Engine) -> Result<()> {
    let cluster = picky(engine, "")?;
    cluster.command(&["skip", "--yes"])?.expect(2, &["not stopped"])?;
    cluster.source.run("INSERT INTO t VALUES (1, 1), (2, 13)")?;
    cluster.stops(&["id = 2"])?;
    cluster.source.run("INSERT INTO t VALUES (3, 3)")?;
    cluster.command(&["skip"])?.expect(2, &["2 inserts in", "\"v\": \"13\"", "--yes"])?;
    cluster.run(&["skip", "--yes"]).and_then(|_| cluster.wait())?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "3|3");
    cluster.run(&["errors"])?.expect(0, &["skipped transaction", "2 inserts in"]).map(drop)
}

fn policies_settle_a_row_that_is_there_or_missing(engine: Engine) -> Result<()> {
    let create = |name| {
        format!("CREATE TABLE {name} (id integer PRIMARY KEY, v integer); INSERT INTO {name} VALUES (1, 1), (2, 2)")
    };
    let rules = "table.a = { on_exists = 'overwrite', on_missing = 'insert' }\ntable.b = { on_exists = 'keep', on_missing = 'ignore' }";
    let cluster = flowing(engine, engine, &["a", "b"].map(create).join(";"), rules)?;
    for table in ["a", "b"] {
        cluster.target.run(&format!("DELETE FROM {table}; INSERT INTO {table} VALUES (3, 0), (4, 0)"))?;
        cluster.in_one_group(&[
            &format!("UPDATE {table} SET v = 11 WHERE id = 1; DELETE FROM {table} WHERE id = 2"),
            &format!("INSERT INTO {table} VALUES (3, 3), (4, 4), (5, 5); DELETE FROM {table} WHERE id = 4"),
        ])?;
    }
    cluster.wait()?;
    assert_eq!(cluster.target.show("SELECT * FROM a")?, "1|11 3|3 5|5");
    assert_eq!(cluster.target.show("SELECT * FROM b")?, "3|0 5|5");
    Ok(())
}

#[test]
fn an_outage_is_never_parked() -> Result<()> {
    let cluster = flowing(Sqlite, Postgres, &format!("{T} INSERT INTO t VALUES (1, 1)"), "on_error = 'park'")?;
    let mut holder = cluster.target.session()?;
    holder.run("BEGIN; SELECT FROM t FOR UPDATE")?;
    cluster.source.run("UPDATE t SET v = 2")?;
    cluster.await_state("applier", "retrying")?;
    holder.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid(); COMMIT")?;
    assert_eq!(cluster.converge()?, 1);
    assert!(errors(&cluster)?.is_empty());
    // Nor is a fault of the whole table.
    cluster.target.run("DROP TABLE t").and_then(|()| cluster.source.run("UPDATE t SET v = 3"))?;
    cluster.stops(&["t"])?;
    assert!(errors(&cluster)?.is_empty());
    Ok(())
}

#[test]
fn an_expression_that_fails_stops_the_route_or_is_parked() -> Result<()> {
    let rule = "table.t.set.share = '100 / v'";
    let stopping = flowing(Sqlite, Sqlite, T, rule)?;
    stopping.source.run("INSERT INTO t VALUES (1, 0)")?;
    stopping.stops(&["id = 1", "share", "divided by zero"])?;
    let parking = flowing(Sqlite, Sqlite, T, &format!("on_error = 'park'\n{rule}"))?;
    parking.source.run("INSERT INTO t VALUES (1, 0), (2, 5); UPDATE t SET v = 4 WHERE id = 1")?;
    parking.run_wait()?.expect(1, &["parked 2"])?;
    assert_eq!(brief(&parking)?, ["unmapped insert id = 1", "queued update id = 1"]);
    parking.run(&["resync", "main", "--table", "t", "--yes"]).and_then(|_| parking.wait())?;
    assert_eq!(parking.target.show("SELECT * FROM t")?, "1|4|25 2|5|20");
    Ok(())
}

#[test]
fn a_row_that_an_expression_has_failed_on_is_known_again() -> Result<()> {
    let schema = format!("{T} INSERT INTO t VALUES (1, 1); CREATE TABLE u (v integer)");
    let cluster = flowing(
        Postgres,
        Sqlite,
        &schema,
        "on_error = 'park'\ntable.t.where = '100 / v > 1'\ntable.u.set.share = '100 / v'",
    )?;
    cluster.source.run("UPDATE t SET v = 0; UPDATE t SET v = 2; INSERT INTO u VALUES (0); UPDATE u SET v = 1; INSERT INTO u VALUES (5)")?;
    cluster.run_wait()?.expect(1, &["parked 4"])?;
    assert_eq!(brief(&cluster)?[..2], ["unmapped update id = 1", "queued insert id = 1"]);
    assert_eq!(cluster.target.show("SELECT * FROM u")?, "5|20");
    Ok(())
}
