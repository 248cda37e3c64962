//! What is particular to capturing SQLite.

use crate::{T, database, replicating};
use anyhow::Result;
use trailgate_chaos_tests::cluster::Cluster;
use trailgate_chaos_tests::database::Engine::Sqlite;
use trailgate_chaos_tests::workload::series;

/// The target has no unique index that could give a missed delete away by accident.
#[test]
fn rows_that_replace_removes_are_deleted() -> Result<()> {
    for pragma in ["OFF", "ON"] {
        let source = database(
            Sqlite,
            "CREATE TABLE u (id INTEGER PRIMARY KEY, tag TEXT UNIQUE); INSERT INTO u VALUES (1, 'a'), (2, 'b'), (3, 'c'), (4, 'd');",
        )?;
        let cluster =
            Cluster::running(&source, &database(Sqlite, "CREATE TABLE u (id INTEGER PRIMARY KEY, tag TEXT)")?, "")?;
        let steps = [
            ("INSERT OR IGNORE INTO u VALUES (1, 'b')", "1|a 2|b 3|c 4|d"),
            ("INSERT OR REPLACE INTO u VALUES (1, 'b')", "1|b 3|c 4|d"),
            ("UPDATE OR REPLACE u SET tag = 'c' WHERE id = 1", "1|c 4|d"),
            ("INSERT INTO u VALUES (7, 'd') ON CONFLICT (tag) DO UPDATE SET tag = 'e'", "1|c 4|e"),
            ("UPDATE OR REPLACE u SET id = 4 WHERE id = 1", "4|c"),
        ];
        for (sql, rows) in steps {
            source.run(&format!("PRAGMA recursive_triggers = {pragma}; {sql}"))?;
            cluster.wait()?;
            assert_eq!(cluster.target.show("SELECT * FROM u")?, rows, "{sql}");
        }
    }
    Ok(())
}

#[test]
fn a_trigger_that_fires_before_ours_does_not_reorder_changes() -> Result<()> {
    let cluster = replicating(Sqlite, Sqlite, &format!("{T} CREATE TABLE e (x, y);"))?;
    cluster.source.run(
        "BEGIN; CREATE TRIGGER stamp AFTER INSERT ON t BEGIN UPDATE t SET v = 9 WHERE id = NEW.id; END;
         CREATE TRIGGER revive AFTER DELETE ON t WHEN OLD.v = 9 BEGIN INSERT INTO t VALUES (OLD.id, 1); END;
         CREATE TRIGGER fill AFTER INSERT ON e BEGIN UPDATE e SET y = 'filled' WHERE rowid = NEW.rowid; END;
         INSERT INTO t VALUES (1, 0), (2, 0); INSERT INTO e VALUES (1, NULL), (1, NULL); DELETE FROM t WHERE id = 1; COMMIT",
    )?;
    cluster.converge()?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "1|9 2|9");
    Ok(())
}

#[test]
fn rows_with_no_sound_key_are_told_apart_by_their_values() -> Result<()> {
    let cluster =
        replicating(Sqlite, Sqlite, "CREATE TABLE e (x COLLATE NOCASE); CREATE TABLE k (c TEXT PRIMARY KEY, v);")?;
    let changes = [
        "INSERT INTO e VALUES ('a'), ('b'), ('B'), (1), (1.0), ('1'), (x'31'); INSERT INTO k VALUES (NULL, 1), (NULL, 2)",
        "DELETE FROM e WHERE x = 'a'; DELETE FROM k WHERE v = 1",
        "VACUUM; UPDATE e SET x = 'c' WHERE x = 'B' COLLATE BINARY",
        "DELETE FROM e WHERE typeof(x) = 'real'",
        "UPDATE e SET x = 1.0 WHERE typeof(x) = 'integer'",
    ];
    for change in changes {
        cluster.source.run(change)?;
        cluster.converge()?;
    }
    assert_eq!(cluster.target.show("SELECT * FROM k")?, "NULL|2");
    Ok(())
}

/// Random statements with every conflict clause, on every shape of table, with and without triggers of
/// the application's. SQLite itself is the oracle.
#[test]
fn any_statement_on_any_table_is_captured() -> Result<()> {
    let shapes = [
        "(a INTEGER PRIMARY KEY, b UNIQUE, c, n)",
        "(a INT NOT NULL, b TEXT NOT NULL COLLATE NOCASE, c, n, PRIMARY KEY (b, a), UNIQUE (c)) WITHOUT ROWID",
        "(a TEXT PRIMARY KEY, b, c, n, UNIQUE (b, c) ON CONFLICT REPLACE)",
        "(a INTEGER PRIMARY KEY, b, c, n); CREATE UNIQUE INDEX @_i ON @ (lower(b) DESC) WHERE c > 1",
        "(a, b, c, n)",
        "(a INTEGER PRIMARY KEY, b NOT NULL DEFAULT x UNIQUE, c NOT NULL DEFAULT (1 + 1), n)",
    ];
    let tables: Vec<String> = (0..2 * shapes.len()).map(|nth| format!("t{nth}")).collect();
    let schema: String = tables
        .iter()
        .zip(shapes.iter().cycle())
        .map(|(name, shape)| format!("CREATE TABLE @ {shape};").replace('@', name))
        .collect();
    let cluster = replicating(Sqlite, Sqlite, &schema)?;
    let (mut session, mut random) = (cluster.source.session()?, fastrand::Rng::with_seed(7));
    let mut accepted = 0;
    for round in 0..12 {
        session.run(&format!("PRAGMA recursive_triggers = {}", round % 2))?;
        // Triggers that are newer than Trailgate's fire first, until capture has seen them.
        if round % 4 < 2 {
            cluster.command(&["stop", "--actor", "capture"])?.expect(0, &[])?;
            for name in &tables[shapes.len()..] {
                let bump =
                    format!("ON {name} BEGIN UPDATE {name} SET n = random() WHERE a IS NEW.a AND b IS NEW.b; END;");
                session
                    .run(&format!("DROP TRIGGER IF EXISTS {name}_a; CREATE TRIGGER {name}_a AFTER INSERT {bump}"))?;
                session.run(&format!(
                    "DROP TRIGGER IF EXISTS {name}_b; CREATE TRIGGER {name}_b AFTER UPDATE OF a, b, c {bump}"
                ))?;
            }
        }
        for _ in 0..400 {
            let (table, clause) = (
                &tables[random.usize(..tables.len())],
                ["", "OR REPLACE", "OR REPLACE", "OR IGNORE", "OR FAIL"][random.usize(..5)],
            );
            let (a, other, c) = (random.u8(..8), random.u8(..8), random.u8(..6));
            let b = ["'x'", "'X'", "'y'", "'z'", "NULL", "3"][random.usize(..6)];
            let sql = match random.u8(..9) {
                0..3 => format!("INSERT {clause} INTO {table} VALUES ({a}, {b}, {c}, 0)"),
                3 => format!("INSERT {clause} INTO {table} SELECT (n + {a}) % 8, {b}, n, 0 FROM {}", series(3)),
                4 => format!("INSERT INTO {table} VALUES ({a}, {b}, {c}, 0) ON CONFLICT DO UPDATE SET c = excluded.c"),
                5 => format!("UPDATE {clause} {table} SET b = {b} WHERE a = {a}"),
                6 => format!("UPDATE {clause} {table} SET a = {other} WHERE a = {a}"),
                7 => format!("UPDATE {clause} {table} SET c = (c + {c}) % 6 WHERE a >= {a}"),
                _ => format!("DELETE FROM {table} WHERE a = {a}"),
            };
            // A constraint may refuse it, which must then leave no trace.
            accepted += u32::from(session.run(&sql).is_ok());
        }
        cluster.command(&["start"])?.expect(0, &[])?;
        cluster.converge().map_err(|error| error.context(format!("round {round}")))?;
    }
    assert!(accepted > 3500, "{accepted}");
    Ok(())
}

#[test]
fn the_application_sees_its_own_counts_and_ids() -> Result<()> {
    let cluster = replicating(Sqlite, Sqlite, T)?;
    let mut session = cluster.source.session()?;
    session.run("INSERT INTO t VALUES (500, 0), (501, 0)")?;
    assert_eq!(session.show("SELECT last_insert_rowid(), changes()")?, "501|2");
    Ok(())
}

#[test]
fn a_target_that_another_cluster_captures_passes_its_changes_on() -> Result<()> {
    let first = replicating(Sqlite, Sqlite, T)?;
    let second = Cluster::running(&first.target, &Sqlite.create()?, "")?;
    first.source.run("INSERT INTO t VALUES (1, 1), (2, 2)")?;
    first.wait()?;
    first.source.run("UPDATE t SET v = 5 WHERE id = 1; DELETE FROM t WHERE id = 2")?;
    first.wait().and_then(|()| second.wait())?;
    assert_eq!(second.target.show("SELECT * FROM t")?, "1|5");
    Ok(())
}

#[test]
fn a_trigger_that_cuts_its_statement_short_fires_after_ours() -> Result<()> {
    let cluster = replicating(Sqlite, Sqlite, &format!("{T} INSERT INTO t VALUES (1, 1)"))?;
    cluster.source.run("CREATE TRIGGER g AFTER UPDATE ON t BEGIN SELECT raise(IGNORE); END")?;
    cluster.stops(&["schema changed"])?;
    cluster.command(&["resync", "main", "--table", "t", "--yes"])?.expect(0, &[])?;
    cluster.wait()?;
    cluster.source.run("UPDATE t SET v = 2")?;
    cluster.converge().map(drop)
}

/// Steps of SQLite's virtual machine are counted, so this is no timing.
#[test]
fn no_trigger_reads_a_whole_table() -> Result<()> {
    let sql = format!(
        "CREATE TABLE r (id bigint NOT NULL PRIMARY KEY, tag text COLLATE NOCASE UNIQUE, n integer NOT NULL);
         CREATE UNIQUE INDEX partial ON r (n + 1) WHERE n > 0; INSERT INTO r SELECT n, 't' || n, n FROM {0};
         CREATE TABLE w (a text, b integer, n integer NOT NULL UNIQUE, PRIMARY KEY (a, b)) WITHOUT ROWID; INSERT INTO w SELECT 'a', n, n FROM {0}",
        trailgate_chaos_tests::workload::series(5000)
    );
    let mesh = crate::peers(&[Sqlite; 2], &sql, "table.r.delta = ['n']")?;
    mesh["a"].run("UPDATE r SET tag = tag || 'x'; UPDATE w SET n = -n")?;
    let connection = rusqlite::Connection::open(mesh["a"].path()?)?;
    let statements = [
        "REPLACE INTO r VALUES (9000, 't1x', 9000)",
        "UPDATE r SET id = 9001, n = 9001 WHERE id = 2",
        "DELETE FROM r WHERE id = 3",
        "REPLACE INTO w VALUES ('b', 1, -1)",
        "UPDATE w SET a = 'c' WHERE a = 'a' AND b = 2",
        "DELETE FROM w WHERE n = -3",
    ];
    for sql in statements {
        let mut statement = connection.prepare(sql)?;
        assert_eq!(statement.execute([])?, 1);
        assert!(statement.get_status(rusqlite::StatementStatus::VmStep) < 3000, "{sql}");
    }
    mesh.converge().map(drop)
}
