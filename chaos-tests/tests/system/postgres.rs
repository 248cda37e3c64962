//! What is particular to capturing PostgreSQL.

use crate::{T, database, replicating};
use anyhow::Result;
use rustix::process::Signal;
use trailgate_chaos_tests::cluster::{Cluster, EAST};
use trailgate_chaos_tests::database::Engine::{self, Postgres, Sqlite};
use trailgate_chaos_tests::servers::{self, PostgresServer};
use trailgate_chaos_tests::until;

const DOC: &str =
    "CREATE TABLE doc (id int PRIMARY KEY, n int, body text); ALTER TABLE doc ALTER body SET STORAGE EXTERNAL;";

#[test]
fn a_large_value_that_the_log_leaves_out_is_kept() -> Result<()> {
    for (to, identity) in [(Postgres, "DEFAULT"), (Postgres, "FULL"), (Sqlite, "DEFAULT")] {
        let keyless = "CREATE TABLE loose (LIKE doc INCLUDING STORAGE); INSERT INTO loose SELECT * FROM doc;";
        let rows = "INSERT INTO doc SELECT g, 0, repeat('z', 20000) FROM generate_series(1, 20) g;";
        let cluster =
            replicating(Postgres, to, &format!("{DOC} ALTER TABLE doc REPLICA IDENTITY {identity}; {rows} {keyless}"))?;
        let groups: [&[&str]; 4] = [
            &["UPDATE doc SET n = 1", "UPDATE loose SET n = 1"],
            &[
                "INSERT INTO doc VALUES (99, 0, repeat('y', 20000))",
                "UPDATE doc SET body = body || 'a' WHERE id < 10",
                "UPDATE doc SET n = 2",
            ],
            &["UPDATE doc SET id = -id WHERE id < 4"],
            &["UPDATE doc SET body = NULL WHERE id = 5"],
        ];
        for group in groups {
            cluster.in_one_group(group)?;
            cluster.converge()?;
        }
        assert_eq!(cluster.target.show("SELECT length(body) FROM doc WHERE id IN (-1, 5, 99)")?, "20000 20001 NULL");
    }
    Ok(())
}

#[test]
fn overlapping_transactions_arrive_once_across_a_restart() -> Result<()> {
    let mut cluster = replicating(Postgres, Postgres, "CREATE TABLE e (x int)")?;
    let mut first = cluster.source.session()?;
    first.run("BEGIN; INSERT INTO e VALUES (1)")?;
    cluster.in_trail("INSERT INTO e VALUES (2)")?;
    cluster.stop(EAST)?;
    cluster.start(EAST)?;
    first.run(
        "SAVEPOINT s; INSERT INTO e SELECT generate_series(10, 9000); ROLLBACK TO s; INSERT INTO e VALUES (3); COMMIT",
    )?;
    assert_eq!(cluster.converge()?, 3);
    Ok(())
}

#[test]
fn a_write_that_began_before_its_table_was_published_arrives() -> Result<()> {
    let cluster = replicating(Postgres, Postgres, T)?;
    let mut writer = cluster.source.session()?;
    cluster.command(&["stop", "--actor", "capture"])?.expect(0, &[])?;
    writer.run("CREATE TABLE late (id int PRIMARY KEY)")?;
    writer.run("BEGIN; INSERT INTO late VALUES (1)")?;
    cluster.command(&["start"])?.expect(0, &[])?;
    cluster.await_state("applier", "loading")?;
    writer.run("COMMIT")?;
    assert_eq!(cluster.converge()?, 1);
    Ok(())
}

fn truncates_in_order(to: Engine) -> Result<()> {
    let schema = format!(
        "{T} CREATE TABLE kid (p int REFERENCES t); CREATE TABLE heir () INHERITS (t); INSERT INTO heir VALUES (5, 5);"
    );
    let cluster = replicating(Postgres, to, &schema)?;
    cluster.in_one_group(&[
        "INSERT INTO t VALUES (1, 1); INSERT INTO kid VALUES (1)",
        "TRUNCATE ONLY t, kid",
        "INSERT INTO t VALUES (2, 2)",
    ])?;
    cluster.wait()?;
    let rows =
        ["t", "kid", "heir"].map(|table| cluster.target.show(&format!("SELECT * FROM {table}")).unwrap_or_default());
    assert_eq!(rows, ["2|2", "", "5|5"]);
    Ok(())
}

#[test]
fn a_truncate_keeps_its_place() -> Result<()> {
    Engine::ALL.into_iter().try_for_each(truncates_in_order)
}

#[test]
fn a_truncate_can_be_ignored_or_stopped_at() -> Result<()> {
    for policy in ["ignore", "stop"] {
        let source = database(Postgres, &format!("{T} INSERT INTO t VALUES (1, 1)"))?;
        let cluster = Cluster::running(&source, &Sqlite.create()?, &format!("truncate = '{policy}'"))?;
        source.run("TRUNCATE t")?;
        if policy == "stop" { cluster.stops(&["truncated", "public.t"]) } else { cluster.wait() }?;
        assert_eq!(cluster.target.show("SELECT * FROM t")?, "1|1");
    }
    Ok(())
}

/// One partition has its columns in another order, and one is partitioned itself.
const PARTITIONED: &str = "
    CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
    CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10);
    CREATE TABLE p2 (v text, id int PRIMARY KEY); ALTER TABLE p ATTACH PARTITION p2 FOR VALUES FROM (10) TO (20);
    CREATE TABLE p3 PARTITION OF p DEFAULT PARTITION BY HASH (id);
    CREATE TABLE p3a PARTITION OF p3 FOR VALUES WITH (MODULUS 1, REMAINDER 0); CREATE INDEX ON p (v);
    CREATE TABLE loose (x int) PARTITION BY LIST (x);
    CREATE TABLE l1 PARTITION OF loose FOR VALUES IN (1); CREATE TABLE l2 PARTITION OF loose DEFAULT;
    INSERT INTO p SELECT g, 'row ' || g FROM generate_series(1, 25, 2) g; INSERT INTO loose VALUES (1), (2), (3);";

#[test]
fn a_partitioned_table_is_one_table() -> Result<()> {
    for to in Engine::ALL {
        let cluster = replicating(Postgres, to, PARTITIONED)?;
        assert_eq!(cluster.target.tables()?, ["\"loose\"", "\"p\""]);
        let changes = [
            "UPDATE p SET v = v || '!'",
            "UPDATE p SET id = id + 11 WHERE id < 12; DELETE FROM loose WHERE x = 1",
            "TRUNCATE p; INSERT INTO p VALUES (15, 'x'), (1, 'y')",
        ];
        for change in changes {
            cluster.source.run(change)?;
            cluster.converge()?;
        }
        cluster.source.run("TRUNCATE p1")?;
        cluster.stops(&["some of its partitions were truncated", "--table public.p"])?;
        cluster.command(&["resync", "main", "--table", "public.p", "--yes"])?.expect(0, &[])?;
        cluster.converge()?;
    }
    Ok(())
}

#[test]
fn the_applications_updates_keep_working_whatever_the_replica_identity() -> Result<()> {
    let tables = ["none", "nothing", "by_index", "deferred", "unique_only"];
    let cluster = replicating(
        Postgres,
        Postgres,
        "CREATE TABLE none (id int, v json);
         CREATE TABLE nothing (id int PRIMARY KEY, v json); ALTER TABLE nothing REPLICA IDENTITY NOTHING;
         CREATE TABLE by_index (id int NOT NULL CONSTRAINT u UNIQUE, v json); ALTER TABLE by_index REPLICA IDENTITY USING INDEX u;
         CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE, v json);
         CREATE TABLE unique_only (id int NOT NULL UNIQUE, v json);",
    )?;
    for change in [
        "INSERT INTO @ SELECT g, to_json(g) FROM generate_series(1, 20) g",
        "UPDATE @ SET id = -id, v = '{}'",
        "DELETE FROM @ WHERE id % 2 = 0",
    ] {
        tables.iter().try_for_each(|table| cluster.source.run(&change.replace('@', table)))?;
        cluster.converge()?;
    }
    cluster.source.run("UPDATE deferred SET id = id - 2")?;
    cluster.converge().map(drop)
}

#[test]
fn a_table_that_cannot_be_captured_is_refused_until_it_is_left_out() -> Result<()> {
    let source = database(Postgres, &format!("{T} CREATE UNLOGGED TABLE scratch (x int)"))?;
    let mut cluster = Cluster::new(&source, &Sqlite.create()?, "#more")?;
    cluster.command(&["check"])?.expect(2, &["public.scratch", "unlogged", "`except`"])?;
    cluster.start_both()?;
    cluster.stops(&["public.scratch", "unlogged"])?;
    cluster.edit("#more", "except = ['Scr*']")?;
    cluster.start_both()?;
    cluster.wait()?;
    assert_eq!(cluster.target.tables()?, ["\"t\""]);
    Ok(())
}

#[test]
fn every_supported_version_is_a_source_and_a_target() -> Result<()> {
    let generated = "CREATE TABLE g (id int PRIMARY KEY, d int GENERATED ALWAYS AS (a * 2) STORED, a int);
                     CREATE TABLE loose_g (LIKE g INCLUDING GENERATED); INSERT INTO g (id, a) VALUES (1, 1); INSERT INTO loose_g (id, a) VALUES (1, 1);";
    let changes = "UPDATE g SET a = 4; UPDATE loose_g SET a = 4; UPDATE p SET v = 'x'; DELETE FROM loose WHERE x = 2";
    for installation in servers::installations()? {
        let server = PostgresServer::for_tests(&installation, "")?;
        for (source, target) in [
            (server.reach.create_database()?, Postgres.create()?),
            (Postgres.create()?, server.reach.create_database()?),
        ] {
            source.run(&format!("{PARTITIONED} {generated}"))?;
            crate::types::create_every_postgres_type(&source)?;
            let cluster = Cluster::running(&source, &target, "")?;
            source.run(changes)?;
            crate::types::change_every_postgres_type(&cluster)
                .map_err(|error| error.context(format!("version {}", installation.version)))?;
            assert_eq!(target.show("SELECT d FROM g")?, "8");
            cluster.command(&["teardown", "--yes"])?.expect(0, &[])?;
        }
    }
    Ok(())
}

#[test]
fn a_quiet_or_paused_reader_is_not_left_hung_up() -> Result<()> {
    let server = PostgresServer::for_tests(&servers::newest()?, "wal_sender_timeout = 3s")?;
    let source = server.reach.create_database()?;
    source.run(T)?;
    let mut cluster = Cluster::running(&source, &Sqlite.create()?, "")?;
    let has_lasted = "SELECT count(*) FROM pg_stat_replication WHERE backend_start < now() - interval '7 s'";
    until("the stream has outlasted the server's timeout", || Ok(source.number(has_lasted)? == 1))?;
    cluster.node(EAST)?.signal(Signal::STOP)?;
    until("the server hangs up", || Ok(source.number(has_lasted)? == 0))?;
    source.run("INSERT INTO t VALUES (1, 1)")?;
    cluster.node(EAST)?.signal(Signal::CONT)?;
    cluster.converge().map(drop)
}

#[test]
fn a_backlog_arrives_whether_or_not_it_can_be_read_in_bulk() -> Result<()> {
    let server = PostgresServer::for_tests(&servers::newest()?, "max_replication_slots = 2\nlog_statement = all")?;
    let source = server.reach.create_database()?;
    source.run("CREATE TABLE e (x int, y text)")?;
    let mut cluster = Cluster::running(&source, &Sqlite.create()?, "")?;
    let bulk_reads = || {
        Ok::<_, anyhow::Error>(
            std::fs::read_to_string(server.folder().join("log"))?.matches("get_binary_changes").count(),
        )
    };
    for has_free_slot in [false, true] {
        cluster.stop(EAST)?;
        source.run(if has_free_slot {
            "SELECT pg_drop_replication_slot('x')"
        } else {
            "SELECT pg_create_physical_replication_slot('x')"
        })?;
        (0..40).try_for_each(|_| {
            source.run("INSERT INTO e SELECT g, repeat('y', 1000) FROM generate_series(1, 1000) g")
        })?;
        cluster.start(EAST)?;
        cluster.converge()?;
        assert_eq!(bulk_reads()? > 1, has_free_slot);
    }
    source.run("INSERT INTO e VALUES (0, 'streamed')")?;
    assert_eq!(cluster.converge()?, 80_001);
    Ok(())
}
