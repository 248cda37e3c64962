//! Each way of going faster gives what the plain way would.

use crate::mysql::on_both_servers;
use crate::{T, database, replicating};
use anyhow::Result;
use trailgate_chaos_tests::cluster::{Cluster, EAST};
use trailgate_chaos_tests::database::Engine::{self, Mariadb, Postgres, Sqlite};
use trailgate_chaos_tests::servers::{self, PostgresServer};
use trailgate_chaos_tests::workload::series;

on_both_servers!(a_table_with_no_index_loses_exactly_the_deleted_copies);

#[test]
fn stretches_of_a_backlog_meet_with_no_gap_and_no_repeat() -> Result<()> {
    let installations = servers::installations()?;
    for installation in [installations.first(), installations.last()].into_iter().flatten() {
        let server = PostgresServer::for_tests(installation, "log_statement = all")?;
        let source = server.reach.create_database()?;
        source.run("CREATE TABLE e (x int, y text)")?;
        let mut cluster = Cluster::running(&source, &Sqlite.create()?, "")?;
        cluster.stop(EAST)?;
        let (mut spanning, mut session) = (source.session()?, source.session()?);
        // Each commit record is followed at once by the next, and some stay open across the stretches' ends.
        for round in 0..6 {
            spanning.run(&format!("BEGIN; INSERT INTO e VALUES ({round}, 'spans')"))?;
            session.run(
                "DO $$ BEGIN FOR n IN 1..5000 LOOP INSERT INTO e VALUES (n, repeat('y', 1500 + n % 300)); COMMIT; END LOOP; END $$",
            )?;
            session.run(if round % 2 == 0 { "CHECKPOINT" } else { "" })?;
            spanning.run("COMMIT")?;
        }
        cluster.start(EAST)?;
        assert_eq!(cluster.converge()?, 30_006);
        let log = std::fs::read_to_string(server.folder().join("log"))?;
        let slots: std::collections::HashSet<_> =
            log.split("get_binary_changes('").skip(1).filter_map(|call| call.split('\'').next()).collect();
        assert!(slots.len() >= 2, "only {slots:?} were read");
        // A retry would hide a fault at a stretch's end.
        assert!(!cluster.logs().contains("capture of"), "{}", cluster.logs());
    }
    Ok(())
}

#[test]
fn a_fault_in_a_group_that_was_folded_ahead_stops_at_its_transaction() -> Result<()> {
    let cluster = replicating(Sqlite, Postgres, "CREATE TABLE w (id integer PRIMARY KEY, body text)")?;
    cluster.target.run("ALTER TABLE w ADD CHECK (id <> 7500)")?;
    cluster.run(&["stop", "--actor", "applier"])?;
    // Five groups' worth, in transactions that each span two.
    for first in (0..9000).step_by(3000) {
        let body = format!("printf('%10000d', n + {first})");
        cluster.in_trail(&format!("INSERT INTO w SELECT n + {first}, {body} FROM {}", series(3000)))?;
        let end = cluster.source.log_end()?;
        trailgate_chaos_tests::until("it is collected", || {
            Ok(cluster.actor("collector")?["position"].as_str() >= Some(&end))
        })?;
    }
    cluster.run(&["start"])?;
    cluster.stops(&["id = 7500"])?;
    assert_eq!(cluster.target.show("SELECT count(*), max(id) FROM w")?, "6000|6000");
    cluster.target.run("ALTER TABLE w DROP CONSTRAINT w_id_check")?;
    cluster.run(&["start"]).and_then(|_| cluster.wait())?;
    assert_eq!(cluster.target.show("SELECT count(*), sum(body::int) FROM w")?, "9000|40504500");
    Ok(())
}

#[test]
fn values_with_no_binary_form_go_among_those_that_have_one() -> Result<()> {
    let table = "CREATE TABLE m (id int PRIMARY KEY, at timestamptz, day date, n numeric, f float8, r real, j jsonb, u uuid, b bool)";
    let cluster = replicating(Postgres, Postgres, table)?;
    let plain = "now() - g * interval '1000 hours 0.25 s', current_date - g * 999, (g - 20) / 7.0 ^ (g - 9), g / 3.0, g / 3.0, to_jsonb(g), gen_random_uuid(), g % 2 = 0";
    let odd = "at = 'infinity', day = '0044-03-15 BC', n = 'NaN', f = '-0', r = '1e-45'";
    cluster.in_one_group(&[
        &format!("INSERT INTO m SELECT g, {plain} FROM generate_series(1, 40) g"),
        &format!("UPDATE m SET {odd} WHERE id = 17"),
    ])?;
    cluster.converge()?;
    cluster.in_one_group(&["UPDATE m SET n = -n, at = at + '1 us'", &format!("UPDATE m SET {odd} WHERE id = 33")])?;
    assert_eq!(cluster.converge()?, 40);
    Ok(())
}

#[test]
fn a_load_in_binary_is_refused_as_one_in_text_would_be() -> Result<()> {
    let source = database(Postgres, &format!("{T} INSERT INTO t SELECT n, n FROM {}", series(100_000)))?;
    let target = database(
        Postgres,
        "CREATE TABLE t (v integer CHECK (v <> 90000), id integer PRIMARY KEY, own text DEFAULT 'x')",
    )?;
    let mut cluster = Cluster::new(&source, &target, "")?;
    cluster.start_both()?;
    cluster.stops(&["refused a row", "public.t", "90000"])?;
    assert_eq!(target.number("SELECT count(*) FROM t")?, 0);
    target.run("ALTER TABLE t DROP CONSTRAINT t_v_check")?;
    cluster.run(&["start"]).and_then(|_| cluster.wait())?;
    assert_eq!(target.number("SELECT count(*) FROM t WHERE id = v AND own = 'x'")?, 100_000);
    Ok(())
}

fn a_table_with_no_index_loses_exactly_the_deleted_copies(engine: Engine) -> Result<()> {
    // Rows differ in letter case or a trailing space alone, hold NULLs, and come in one to three copies.
    let rows = format!(
        "SELECT nullif(n % 50, 7), elt(1 + n % 4, 'a', 'A', 'a ', NULL), n % 3 / 10, n % 3 / 10, \
         '2024-01-01' + INTERVAL n % 2 MICROSECOND, unhex(hex(n % 5)), json_array(n % 2) FROM {}",
        series(700)
    );
    let table = "CREATE TABLE k (n bigint, word varchar(9), d decimal(9, 2), f float, at datetime(6), b blob, j json)";
    let cluster = replicating(engine, engine, &format!("{table}; INSERT INTO k {rows}"))?;
    for group in [
        &["DELETE FROM k WHERE CAST(word AS BINARY) = 'A' AND n < 30"][..],
        &["DELETE FROM k WHERE word IS NULL LIMIT 100", "UPDATE k SET d = d + 1 WHERE n IS NULL OR n > 40"],
        &["DELETE FROM k LIMIT 320"],
    ] {
        cluster.in_one_group(group)?;
        cluster.converge()?;
    }
    // One row is missing and another is there twice, so the sum alone would be right.
    cluster.source.run(&format!("DELETE FROM k; INSERT INTO k (n) SELECT n FROM {}", series(20)))?;
    cluster.wait()?;
    cluster.target.run("UPDATE k SET n = 5 WHERE n = 6")?;
    cluster.source.run("DELETE FROM k")?;
    cluster.stops(&["missing from the target", "n = 6"])
}

#[test]
fn deletes_that_cascade_may_wait_for_each_other() -> Result<()> {
    let schema = "CREATE TABLE a (id int PRIMARY KEY, v int);
         CREATE TABLE b (id int PRIMARY KEY, up int, FOREIGN KEY (up) REFERENCES a (id) ON DELETE CASCADE ON UPDATE CASCADE);
         CREATE TABLE c (id int PRIMARY KEY, up int, FOREIGN KEY (up) REFERENCES b (id) ON DELETE CASCADE);
         CREATE TABLE loose (id int, up int, FOREIGN KEY (up) REFERENCES a (id) ON DELETE SET NULL ON UPDATE CASCADE)";
    let (cluster, mut random) = (replicating(Mariadb, Sqlite, schema)?, fastrand::Rng::with_seed(1));
    for round in 0..12 {
        // With few keys they are taken again all the time, and with many they never are.
        let keys = if round % 2 == 0 { 8 } else { 100_000 };
        let mut statement = || {
            let (id, other, child) = (random.u32(..keys), random.u32(..), ["b", "c", "loose"][random.usize(..3)]);
            let any = |table: &str| {
                format!("(SELECT id FROM (SELECT id FROM {table} ORDER BY crc32(id + {other}) LIMIT 1) AS one)")
            };
            let parent = any(if child == "c" { "b" } else { "a" });
            match random.u8(..16) {
                0..3 => format!("INSERT IGNORE INTO a VALUES ({id}, 0)"),
                3..9 => format!("INSERT IGNORE INTO {child} VALUES ({id}, {parent})"),
                9..11 => format!("DELETE FROM a WHERE id = {}", any("a")),
                11 => format!("DELETE FROM {child} WHERE id = {}", any(child)),
                12 => format!("UPDATE IGNORE a SET id = {id} WHERE id = {}", any("a")),
                13 => format!("UPDATE a SET v = v + 1 WHERE id = {}", any("a")),
                _ => format!("UPDATE IGNORE {child} SET up = {parent} WHERE id = {}", any(child)),
            }
        };
        let statements: Vec<String> = (0..60).map(|_| statement()).collect();
        cluster.in_one_group(&statements.iter().map(String::as_str).collect::<Vec<_>>())?;
        cluster.converge().map_err(|error| error.context(statements.join(";\n")))?;
    }
    Ok(())
}
