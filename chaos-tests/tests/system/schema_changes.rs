//! A schema change stops the route, and says what changed. A new table is loaded.

use crate::{T, for_each_engine, replicating};
use anyhow::Result;
use trailgate_chaos_tests::cluster::{EAST, WEST};
use trailgate_chaos_tests::database::Engine::{self, Postgres, Sqlite};

for_each_engine!(with_mysql: rows_before_a_change_arrive_and_those_after_it_wait, a_new_table_is_loaded);
for_each_engine!(a_table_that_was_left_out_for_a_time_is_not_trusted);

fn rows_before_a_change_arrive_and_those_after_it_wait(engine: Engine) -> Result<()> {
    let mut cluster = replicating(engine, engine, T)?;
    cluster.in_trail("INSERT INTO t VALUES (1, 10)")?;
    cluster.stop(EAST)?;
    cluster.source.run("ALTER TABLE t ADD w integer NOT NULL DEFAULT 7")?;
    cluster.source.run("INSERT INTO t VALUES (2, 20, 5)")?;
    cluster.start(EAST)?;
    cluster.stops(&["schema changed", "trailgate resync main --to target --table "])?;
    // A binlog has the statement, and not what it did.
    if !engine.is_mysql_family() {
        cluster.stops(&["column w was added"])?;
    }
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "1|10");

    cluster.target.run("ALTER TABLE t ADD w integer")?;
    cluster.command(&["resync", "main", "--table", "t", "--yes"])?.expect(0, &[])?;
    cluster.wait()?;
    cluster.source.run("INSERT INTO t VALUES (3, 30, 6)")?;
    assert_eq!(cluster.converge()?, 3);
    Ok(())
}

#[test]
fn a_change_that_logs_no_row_is_noticed_too() -> Result<()> {
    let partitioned = "CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE p2 (id int PRIMARY KEY); INSERT INTO p2 VALUES (15);";
    let swap =
        "BEGIN; CREATE TABLE t2 (id integer PRIMARY KEY, v integer); DROP TABLE t; ALTER TABLE t2 RENAME TO t; COMMIT";
    let attach = "ALTER TABLE p ATTACH PARTITION p2 FOR VALUES FROM (10) TO (20)";
    let (attached, reattach) = (
        &format!("{partitioned} {attach}"),
        &format!("ALTER TABLE p DETACH PARTITION p2; INSERT INTO p2 VALUES (16); {attach}"),
    );
    let typed = "CREATE TYPE m AS ENUM ('a'); CREATE TYPE c AS (ms m[]); CREATE TABLE typed (x c)";
    let cases = [
        (Postgres, "", "ALTER TABLE t ALTER v TYPE int USING v * 100", "rewritten"),
        (Postgres, "", "ALTER TABLE t DROP v, ADD v int", "dropped or added"),
        (Postgres, "", "ALTER TABLE t DROP CONSTRAINT t_pkey", "key was dropped"),
        (Postgres, "", swap, "another table took its name"),
        (Postgres, partitioned, attach, "partitions changed"),
        (
            Postgres,
            "",
            "ALTER TABLE t RENAME TO w; UPDATE w SET v = 4; ALTER TABLE w RENAME TO t",
            "under another name",
        ),
        (Postgres, attached, reattach, "partitions changed"),
        (Postgres, typed, "ALTER TYPE m RENAME VALUE 'a' TO 'z'", "the label 'a' of the type public.m was renamed"),
        (Postgres, typed, "ALTER TYPE c ADD ATTRIBUTE b int", "fields of the type public.c changed"),
        (
            Sqlite,
            "",
            "CREATE TRIGGER g AFTER UPDATE ON t BEGIN SELECT raise(IGNORE); END; UPDATE t SET v = 4",
            "not have been logged",
        ),
        (Sqlite, "", swap, "rebuilt"),
        (Sqlite, "", "ALTER TABLE t RENAME COLUMN v TO w", "column v was dropped or renamed"),
        (Sqlite, "", "CREATE UNIQUE INDEX u ON t (v)", "unique indexes changed"),
    ];
    for (engine, more, change, cause) in cases {
        let cluster = replicating(engine, Sqlite, &format!("{T} INSERT INTO t VALUES (1, 3); {more}"))?;
        cluster.source.run(change)?;
        cluster.stops(&["schema changed", cause])?;
        cluster.source.run("DELETE FROM t")?;
    }
    Ok(())
}

#[test]
fn upkeep_is_no_schema_change() -> Result<()> {
    let cases = [
        (
            Postgres,
            &[
                "VACUUM FULL t",
                "CREATE INDEX ON t (v)",
                "ALTER TABLE t ALTER v SET DEFAULT 1",
                "TRUNCATE t",
                "CREATE TEMP TABLE x ()",
            ][..],
        ),
        (Sqlite, &["VACUUM", "CREATE INDEX i ON t (v)", "ANALYZE", "CREATE VIEW w AS SELECT * FROM t"]),
    ];
    for (engine, statements) in cases {
        let cluster = replicating(engine, Sqlite, T)?;
        for (nth, statement) in statements.iter().enumerate() {
            cluster.source.run(statement)?;
            cluster.source.run(&format!("INSERT INTO t VALUES ({nth}, 0)"))?;
            cluster.converge()?;
        }
    }
    Ok(())
}

fn a_new_table_is_loaded(engine: Engine) -> Result<()> {
    let cluster = replicating(engine, engine, T)?;
    for change in ["CREATE TABLE fresh AS SELECT 1 AS x UNION ALL SELECT 2", "UPDATE fresh SET x = x + 1"] {
        cluster.source.run(change)?;
        assert_eq!(cluster.converge()?, 2);
    }
    cluster.source.run("DROP TABLE fresh; INSERT INTO t VALUES (1, 1)")?;
    cluster.stops(&["dropped or renamed", "fresh"])?;
    cluster.command(&["resync", "main", "--table", "fresh", "--yes"])?.expect(0, &[])?;
    assert_eq!(cluster.converge()?, 1);
    Ok(())
}

fn a_table_that_was_left_out_for_a_time_is_not_trusted(engine: Engine) -> Result<()> {
    let mut cluster = replicating(engine, engine, T)?;
    cluster.stop(WEST)?;
    cluster.edit("to = 'target'", "to = 'target'\nexcept = ['t']")?;
    cluster.start(EAST)?;
    cluster.await_state("capture", "running")?;
    cluster.source.run("INSERT INTO t VALUES (1, 1)")?;
    cluster.edit("except = ['t']", "")?;
    cluster.start_both()?;
    cluster.stops(&["uncaptured for a time"])
}

#[test]
fn a_partition_that_is_dropped_later_does_not_tear_earlier_transactions() -> Result<()> {
    let partitioned =
        "CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE p1 PARTITION OF p DEFAULT";
    let mut cluster = replicating(Postgres, Sqlite, &format!("{T} {partitioned}"))?;
    cluster.stop(EAST)?;
    cluster.source.run("INSERT INTO t VALUES (1, 1); INSERT INTO p VALUES (1)")?;
    cluster.source.run("DROP TABLE p1")?;
    cluster.start(EAST)?;
    cluster.stops(&["partitions changed"])?;
    assert_eq!(cluster.target.show("SELECT * FROM t, p")?, "1|1|1");
    Ok(())
}

#[test]
fn a_table_that_cannot_be_locked_holds_up_neither_its_readers_nor_other_tables() -> Result<()> {
    let mut cluster = replicating(Postgres, Sqlite, T)?;
    cluster.stop(EAST)?;
    let mut dump = cluster.source.session()?;
    dump.run("CREATE TABLE keyless (x int)")?;
    dump.run("BEGIN; LOCK keyless IN ACCESS SHARE MODE")?;
    cluster.start(EAST)?;
    cluster.source.run("INSERT INTO t VALUES (1, 1); INSERT INTO keyless VALUES (1); UPDATE keyless SET x = 2")?;
    trailgate_chaos_tests::until(
        "the other table flows",
        || Ok(cluster.target.number("SELECT count(*) FROM t")? == 1),
    )?;
    dump.run("COMMIT")?;
    assert_eq!(cluster.converge()?, 2);
    Ok(())
}
