//! What applications trip on between peers: generated ids, unique values, odd keys and odd statements.

use crate::{T, for_each_engine, for_each_pair, new_peers, peers};
use anyhow::Result;
use std::io::Write;
use trailgate_chaos_tests::database::Engine::{self, Postgres, Sqlite};
use trailgate_chaos_tests::database::Session;
use trailgate_chaos_tests::workload::series;

for_each_pair!(a_clash_on_a_second_unique_index_stops_until_it_is_mended);
for_each_engine!(
    what_cannot_be_shared_is_refused_with_its_remedy,
    keys_that_are_equal_but_spelt_apart_end_alike,
    a_truncate_deletes_what_its_peer_had
);

#[test]
fn sequences_are_interleaved_and_restored() -> Result<()> {
    let sql = "CREATE TABLE s (id serial PRIMARY KEY, ticket bigint GENERATED ALWAYS AS IDENTITY (INCREMENT -1) UNIQUE, who text); \
               INSERT INTO s (who) SELECT 'before' FROM generate_series(1, 100)";
    let mut mesh = peers(&[Postgres; 3], sql, "")?;
    let insert = "INSERT INTO s (who) SELECT 'after' FROM generate_series(1, 50)";
    mesh.apart(&[("a", insert), ("b", insert), ("c", insert)])?;
    assert_eq!(mesh.converge()?, 250);
    mesh["b"].run("TRUNCATE s RESTART IDENTITY")?;
    mesh.wait()?;
    mesh.apart(&[("a", insert), ("b", insert), ("c", insert)])?;
    assert_eq!(mesh.converge()?, 150);

    mesh.run(&["teardown", "--yes"])?;
    mesh.kill_all();
    for peer in ["a", "b"] {
        mesh[peer].run(insert)?;
        assert_eq!(mesh[peer].show("SELECT increment_by FROM pg_sequences")?, "-1 1");
        assert_eq!(
            mesh[peer]
                .show("SELECT relreplident, (SELECT count(*) FROM pg_trigger) FROM pg_class WHERE relname = 's'")?,
            "d|0"
        );
        assert_eq!(mesh[peer].trailgate_objects()?, 0);
    }
    Ok(())
}

#[test]
fn a_key_that_sqlite_chose_twice_stops_the_routes_and_loses_no_row() -> Result<()> {
    let mesh = peers(&[Sqlite; 2], T, "")?;
    mesh.run(&["check"])?.expect(0, &["give id a value in every insert"])?;
    for peer in ["a", "b"] {
        mesh[peer].run("INSERT INTO t (v) VALUES (0)").and_then(|()| mesh.wait())?;
    }
    mesh.apart(&[("a", "INSERT INTO t (v) VALUES (1)"), ("b", "INSERT INTO t VALUES (3, 2)")])?;
    for from in ["a", "b"] {
        mesh.command(&["wait", "main", "--from", from])?
            .expect(1, &["two peers gave one key to different rows", "id = 3"])?;
    }
    mesh["a"].run("UPDATE t SET id = 31 WHERE id = 3")?;
    mesh["b"].run("UPDATE t SET id = 32 WHERE id = 3")?;
    mesh.run(&["start"])?;
    mesh.converge()?;
    assert_eq!(mesh["a"].show("SELECT * FROM t WHERE v > 0")?, "31|1 32|2");
    Ok(())
}

fn what_cannot_be_shared_is_refused_with_its_remedy(engine: Engine) -> Result<()> {
    let (generated, complaint) = match engine {
        Postgres => {
            ("CREATE SEQUENCE q CYCLE; CREATE TABLE g (id integer PRIMARY KEY DEFAULT nextval('q'))", "NO CYCLE")
        }
        _ => ("CREATE TABLE g (id INTEGER PRIMARY KEY AUTOINCREMENT)", "AUTOINCREMENT cannot be interleaved"),
    };
    let sql = format!(
        "{T} CREATE TABLE e (x integer); CREATE TABLE f (id integer PRIMARY KEY, x real NOT NULL); CREATE TABLE m (id integer PRIMARY KEY); {generated}"
    );
    let mut mesh =
        new_peers(&[engine; 2], &sql, "table.t.delta = ['v']\ntable.f.delta = ['x']\ntable.m.conflict = 'max:absent'")?;
    let complaints =
        [complaint, "it has no key", "give it a primary key", "must be NOT NULL", "adds exactly", "absent"];
    mesh.command(&["check"])?.expect(2, &complaints)?;
    mesh.start_all()?;
    mesh.stops(&["cannot be shared between peers"])?;
    mesh["a"].run("INSERT INTO e VALUES (1); UPDATE e SET x = 2; INSERT INTO t VALUES (1, NULL)")
}

fn a_clash_on_a_second_unique_index_stops_until_it_is_mended(a: Engine, b: Engine) -> Result<()> {
    let mesh = peers(
        &[a, b],
        "CREATE TABLE u (id integer PRIMARY KEY, seat integer UNIQUE); INSERT INTO u VALUES (8, 1), (9, 2)",
        "",
    )?;
    mesh.run(&["check"])?.expect(0, &["clash in the index"])?;
    mesh["b"].run("BEGIN; UPDATE u SET seat = 0 WHERE id = 8; UPDATE u SET seat = 1 WHERE id = 9; UPDATE u SET seat = 2 WHERE id = 8; COMMIT")?;
    mesh.converge()?;
    mesh.apart(&[("a", "INSERT INTO u VALUES (1, 10)"), ("b", "INSERT INTO u VALUES (2, 10)")])?;
    for (from, key) in [("a", "id = 1"), ("b", "id = 2")] {
        mesh.command(&["wait", "main", "--from", from])?
            .expect(1, &["stopped", key, "two peers gave this value to different rows"])?;
    }
    mesh["b"].run("UPDATE u SET seat = 20 WHERE id = 2")?;
    trailgate_chaos_tests::until("the route from b has the mending change too", || {
        Ok(mesh.run(&["start"]).and_then(|_| mesh.run_wait())?.status == 0)
    })?;
    mesh.converge()?;
    assert_eq!(mesh["a"].show("SELECT * FROM u")?, "1|10 2|20 8|2 9|1");
    Ok(())
}

fn keys_that_are_equal_but_spelt_apart_end_alike(engine: Engine) -> Result<()> {
    let (key, spellings) = match engine {
        Postgres => ("numeric", ["1.0", "1.00", "1.000"]),
        _ => ("text COLLATE NOCASE", ["'ox'", "'OX'", "'Ox'"]),
    };
    let mesh = peers(
        &[engine; 2],
        &format!("CREATE TABLE k (\"Z z\" text NOT NULL, v integer, c {key} NOT NULL, PRIMARY KEY (c, \"Z z\"))"),
        "",
    )?;
    let [first, second, third] = spellings;
    mesh.apart(&[
        ("a", &format!("INSERT INTO k VALUES ('y', 1, {first})")),
        ("b", &format!("INSERT INTO k VALUES ('y', 2, {second})")),
    ])?;
    mesh.converge()?;
    assert_eq!(mesh["a"].show("SELECT c, v FROM k")?, format!("{}|2", second.replace('\'', "")));
    mesh.apart(&[("a", &format!("UPDATE k SET c = {third}; DELETE FROM k; INSERT INTO k VALUES ('y', 3, {first}), ('x', 4, {first}); UPDATE k SET c = {third}"))])?;
    assert_eq!(mesh.converge()?, 2);
    Ok(())
}

fn a_truncate_deletes_what_its_peer_had(engine: Engine) -> Result<()> {
    let sql = format!(
        "{T} CREATE TABLE kid (id integer PRIMARY KEY, p integer REFERENCES t); INSERT INTO t VALUES (1, 0), (2, 0); INSERT INTO kid VALUES (7, 1)"
    );
    let mesh = peers(&[engine, Postgres], &sql, "")?;
    let empty = if engine == Postgres { "TRUNCATE t, kid" } else { "DELETE FROM kid; DELETE FROM t" };
    mesh.apart(&[
        ("b", "UPDATE t SET v = 1 WHERE id = 1; INSERT INTO t VALUES (3, 0)"),
        ("a", empty),
        ("b", "UPDATE t SET v = 2 WHERE id = 2"),
    ])?;
    mesh.converge()?;
    assert_eq!(
        (mesh["a"].show("SELECT * FROM t")?, mesh["b"].show("SELECT * FROM kid")?),
        ("2|2 3|0".into(), String::new())
    );
    if engine == Postgres {
        mesh["a"].run("BEGIN ISOLATION LEVEL REPEATABLE READ; TRUNCATE t, kid; COMMIT")?;
        mesh.stops(&["may not have seen all its rows"])?;
    }
    Ok(())
}

#[test]
fn every_way_of_writing_to_postgres_gets_versions() -> Result<()> {
    let role = format!("app_{}", fastrand::u32(..));
    let sql = format!(
        "{T} CREATE TABLE p (id integer PRIMARY KEY, v integer) PARTITION BY RANGE (id); \
         CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (3000); CREATE TABLE p2 PARTITION OF p DEFAULT; \
         CREATE TABLE kid (id integer PRIMARY KEY, p integer REFERENCES p ON UPDATE CASCADE ON DELETE CASCADE); \
         CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN UPDATE t SET v = 9 WHERE id = NEW.id; RETURN NULL; END'; \
         CREATE TRIGGER bump AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id < 0) EXECUTE FUNCTION bump(); \
         CREATE ROLE {role}; GRANT ALL ON t, p, kid TO {role}"
    );
    let mesh = peers(&[Postgres, Sqlite], &sql, "")?;
    let Session::Postgres(mut client) = mesh["a"].session()? else { unreachable!() };
    client.batch_execute(&format!("SET ROLE {role}"))?;
    for table in ["t", "p"] {
        let mut copy = client.copy_in(&format!("COPY {table} FROM STDIN"))?;
        (1..=5000).try_for_each(|id| writeln!(copy, "{}\t0", id * 7919 % 5003))?;
        copy.finish()?;
    }
    client.batch_execute(
        "INSERT INTO t VALUES (-1, 0); INSERT INTO t VALUES (1, 1), (6000, 1) ON CONFLICT DO NOTHING; \
         INSERT INTO t VALUES (2, 2) ON CONFLICT (id) DO UPDATE SET v = 2; INSERT INTO kid VALUES (1, 1), (2, 2); \
         UPDATE p SET id = 9000 WHERE id = 1; DELETE FROM p WHERE id = 2; \
         BEGIN; UPDATE t SET v = 3 WHERE id = 3; SAVEPOINT s; DELETE FROM t; ROLLBACK TO s; COMMIT; \
         MERGE INTO t USING (VALUES (4), (7000)) m (id) ON m.id = t.id WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (m.id, 4); \
         RESET ROLE; SET session_replication_role = replica; UPDATE t SET v = 5 WHERE id = 5",
    )?;
    mesh.converge()?;
    let call = mesh["a"].show("SELECT min(proname) FROM pg_proc WHERE proname LIKE 'version\\_%'")?;
    assert!(mesh["a"].run(&format!("SET ROLE {role}; SELECT trailgate.{call}(1, NULL, NULL, 1)")).is_err());

    mesh["a"]
        .run("ALTER TABLE t DISABLE TRIGGER ALL; UPDATE t SET v = 6 WHERE id = 6; ALTER TABLE t ENABLE TRIGGER ALL")?;
    mesh.stops(&["without giving it a version", "id = 6", "trailgate resync main --from"])?;
    mesh.run(&["resync", "main", "--from", "a", "--table", "public.t", "--yes"])?;
    mesh.converge().map(drop)
}

#[test]
fn every_way_of_writing_to_sqlite_gets_versions() -> Result<()> {
    let sql = format!(
        "CREATE TABLE u (id INTEGER PRIMARY KEY, tag TEXT UNIQUE, n INTEGER NOT NULL); INSERT INTO u SELECT n, 't' || n, 10 FROM {}; \
         CREATE TABLE w (k TEXT PRIMARY KEY, v) WITHOUT ROWID",
        series(9)
    );
    let mesh = peers(&[Sqlite; 2], &sql, "table.u.delta = ['n']")?;
    mesh["a"].run(
        "INSERT OR REPLACE INTO u VALUES (1, 't2', 15); UPDATE OR REPLACE u SET id = 4 WHERE id = 3; INSERT OR IGNORE INTO u VALUES (5, 'x', 0), (20, 'y', 1); \
         UPDATE OR IGNORE u SET n = n + 1; INSERT INTO u VALUES (6, 'z', 1) ON CONFLICT (id) DO UPDATE SET n = n + 100; \
         INSERT INTO w VALUES ('a', 1), ('b', x'00'); REPLACE INTO w VALUES ('a', 1.0); \
         CREATE TEMP TRIGGER nested AFTER INSERT ON u BEGIN UPDATE u SET n = n + 9, tag = 'n' || id WHERE id = NEW.id; END; \
         INSERT INTO u VALUES (30, 'q', 1); \
         CREATE TEMP TRIGGER again AFTER INSERT ON w BEGIN UPDATE w SET v = 'again' WHERE k = NEW.k; END; REPLACE INTO w VALUES ('b', 2)",
    )?;
    mesh.converge()?;
    assert_eq!(
        mesh["b"].show("SELECT * FROM u WHERE id IN (1, 2, 3, 4, 6, 30)")?,
        "1|t2|16 30|n30|10 4|t3|11 6|t6|111"
    );
    assert!(mesh.conflicts("b")?.is_empty());
    Ok(())
}

#[test]
fn keys_that_two_engines_would_not_hold_alike_are_refused_or_stop() -> Result<()> {
    let sql =
        "CREATE TABLE k (name TEXT COLLATE NOCASE NOT NULL PRIMARY KEY); CREATE TABLE f (x REAL NOT NULL PRIMARY KEY)";
    new_peers(&[Sqlite, Postgres], sql, "")?
        .command(&["check"])?
        .expect(2, &["as NOCASE", "compare values of type REAL differently"])?;

    let mesh = peers(
        &[Postgres, Sqlite],
        "CREATE TABLE u (id uuid, at timestamptz, list integer[], PRIMARY KEY (id, at))",
        "",
    )?;
    mesh["a"].run("INSERT INTO u VALUES (gen_random_uuid(), '2030-01-01 10:00:00.5+02', '{1,2}')")?;
    mesh.wait()?;
    mesh["b"].run("UPDATE u SET list = '{3}'; INSERT INTO u SELECT id, '2030-01-02 10:00:00+00:00', NULL FROM u")?;
    assert_eq!(mesh.converge()?, 2);
    mesh["b"]
        .run("INSERT INTO u VALUES ('BBBBBBBB-0000-0000-0000-000000000001', '2030-01-02 10:00:00+00:00', NULL)")?;
    mesh.stops(&["spelt in a way", "BBBBBBBB"])?;
    mesh.run(&["resync", "main", "--from", "b", "--yes"])?;
    mesh.stops(&["spelt in a way"])?;
    mesh["b"].run("UPDATE u SET id = lower(id)")?;
    mesh.run(&["resync", "main", "--from", "b", "--yes"])?;
    assert_eq!(mesh.converge()?, 3);
    Ok(())
}

#[test]
fn a_truncate_counts_only_if_its_trigger_ran() -> Result<()> {
    let sql = "CREATE TABLE p (id integer PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (5); \
               CREATE TABLE p2 PARTITION OF p DEFAULT; INSERT INTO p VALUES (1), (7)";
    let mesh = peers(&[Postgres; 2], sql, "")?;
    mesh["a"].run("TRUNCATE p1")?;
    assert_eq!(mesh.converge()?, 1);
    mesh["a"].run("ALTER TABLE p2 DISABLE TRIGGER ALL; TRUNCATE p; ALTER TABLE p2 ENABLE TRIGGER ALL")?;
    mesh.stops(&["truncated with its triggers off"])
}

#[test]
fn blocks_of_ids_stay_apart_and_unchecked_constraints_are_refused() -> Result<()> {
    let sql = "CREATE SEQUENCE q INCREMENT 32; CREATE TABLE s (id bigint PRIMARY KEY DEFAULT nextval('q')); CREATE TABLE tiny (id smallserial PRIMARY KEY)";
    let mesh = peers(&[Postgres; 2], sql, "")?;
    let (a, b) = (mesh["a"].number("SELECT nextval('q')")?, mesh["b"].number("SELECT nextval('q')")?);
    assert!(a.abs_diff(b) >= 32, "{a} and {b}");
    mesh["a"].run("CREATE TABLE d (id integer PRIMARY KEY, s integer UNIQUE DEFERRABLE)")?;
    mesh.command(&["check"])?.expect(2, &["NOT DEFERRABLE", "only about 2047 values"])?;
    mesh.run(&["teardown", "--yes"])?;
    assert_eq!(mesh["a"].show("SELECT increment_by FROM pg_sequences")?, "1 32");
    Ok(())
}
