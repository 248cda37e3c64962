//! What every engine must do, as a source and as a target.

use crate::{T, database, for_each_engine, for_each_pair, replicating};
use anyhow::Result;
use trailgate_chaos_tests::cluster::{Cluster, EAST, WEST};
use trailgate_chaos_tests::compare;
use trailgate_chaos_tests::database::Engine;
use trailgate_chaos_tests::workload::{Bank, series};

for_each_pair!(
    with_mysql: a_group_ends_as_its_changes_did,
    a_large_transaction_arrives_whole,
    odd_names_and_values_stay_text
);
for_each_engine!(
    with_mysql:
    a_missing_row_stops_the_route_just_before_its_transaction,
    the_targets_triggers_and_cascades_do_not_run,
    columns_that_only_the_target_has_are_kept,
    teardown_leaves_nothing_behind,
    the_comparison_notices_a_difference,
);

fn a_group_ends_as_its_changes_did(from: Engine, to: Engine) -> Result<()> {
    let cluster = replicating(
        from,
        to,
        "CREATE TABLE regrouped (id integer PRIMARY KEY, v integer); INSERT INTO regrouped VALUES (1, 0);
         CREATE TABLE moved (id integer PRIMARY KEY, v integer); INSERT INTO moved VALUES (1, 10), (2, 20);
         CREATE TABLE seats (id integer PRIMARY KEY, seat integer UNIQUE); INSERT INTO seats VALUES (1, 10), (2, 20);
         CREATE TABLE keyless (x integer, y text); INSERT INTO keyless VALUES (4, NULL), (4, NULL), (4, NULL), (5, 'a');
         CREATE TABLE pairs (a integer NOT NULL, v text, b varchar(9) NOT NULL, PRIMARY KEY (b, a));",
    )?;
    let one_twin = match from {
        Engine::Postgres => "ctid = (SELECT ctid FROM keyless WHERE x = 4 LIMIT 1)",
        Engine::Sqlite => "rowid = (SELECT rowid FROM keyless WHERE x = 4 LIMIT 1)",
        Engine::Mysql | Engine::Mariadb => "x = 4 LIMIT 1",
    };
    cluster.in_one_group(&[
        "DELETE FROM regrouped WHERE id = 1",
        "INSERT INTO regrouped VALUES (1, 5), (2, 6)",
        "DELETE FROM regrouped WHERE id = 2",
        "UPDATE moved SET id = 3 WHERE id = 2",
        "UPDATE moved SET id = 2 WHERE id = 1",
        &format!("DELETE FROM keyless WHERE {one_twin}"),
        "UPDATE keyless SET y = 'b' WHERE x = 5",
        &format!("INSERT INTO pairs SELECT (n - n % 10) / 10, 'v', (n % 10) || '' FROM {}", series(100)),
    ])?;
    cluster.converge()?;
    cluster.in_one_group(&[
        "UPDATE seats SET seat = 99 WHERE id = 1",
        "UPDATE seats SET seat = 10 WHERE id = 2",
        "UPDATE seats SET seat = 20 WHERE id = 1",
        "UPDATE pairs SET v = NULL WHERE a < 5",
        "DELETE FROM pairs WHERE b = '3'",
    ])?;
    cluster.converge()?;
    assert_eq!(cluster.target.show("SELECT * FROM regrouped")?, "1|5");
    assert_eq!(cluster.target.show("SELECT * FROM moved")?, "2|10 3|20");
    assert_eq!(cluster.target.show("SELECT * FROM seats")?, "1|20 2|10");
    assert_eq!(cluster.target.show("SELECT * FROM keyless")?, "4|NULL 4|NULL 5|b");
    Ok(())
}

fn a_large_transaction_arrives_whole(from: Engine, to: Engine) -> Result<()> {
    let (source, bank) = (from.create()?, Bank { accounts: 40_000 });
    bank.found(&source)?;
    let cluster = Cluster::running(&source, &to.create()?, "")?;
    let auditor = bank.auditor(&cluster.target)?;
    source.run(&format!(
        "BEGIN; UPDATE accounts SET balance = balance + 1, holder = holder || '{}';
         UPDATE accounts SET balance = balance - 1; COMMIT",
        "x".repeat(300)
    ))?;
    cluster.converge()?;
    auditor.finish()
}

fn odd_names_and_values_stay_text(from: Engine, to: Engine) -> Result<()> {
    let table = "\"it's a \"\"t\"\"; DROP TABLE x; -- $1 é\"";
    let key = if from.is_mysql_family() { "varchar(99) COLLATE utf8mb4_bin" } else { "text" };
    let cluster = replicating(
        from,
        to,
        &format!(
            "CREATE TABLE {table} (\"select\" {key} NOT NULL PRIMARY KEY, \"a\"\"b ?\" text); INSERT INTO {table} VALUES ('\\N', '\\.');"
        ),
    )?;
    let values =
        ["''); DROP TABLE x; --", "a\tb\nc\rd\\e", "", "NULL", "{\"a\",b}", "日本語 🦀", " padded ", "\u{8}\u{b}\u{c}"];
    let rows = values.map(|value| format!("('{value}', '{value}')")).join(", ");
    for change in
        [format!("INSERT INTO {table} VALUES {rows}"), format!("UPDATE {table} SET \"a\"\"b ?\" = \"select\" || '\\'")]
    {
        cluster.source.run(&change)?;
        assert_eq!(cluster.converge()?, 9);
    }
    cluster.command(&["resync", "main", "--yes"])?.expect(0, &[])?;
    assert_eq!(cluster.converge()?, 9);
    Ok(())
}

fn a_missing_row_stops_the_route_just_before_its_transaction(engine: Engine) -> Result<()> {
    let cluster = replicating(engine, engine, &format!("{T} INSERT INTO t SELECT n, 0 FROM {}", series(20)))?;
    cluster.target.run("DELETE FROM t WHERE id = 12")?;
    cluster.command(&["stop", "--actor", "applier"])?.expect(0, &[])?;
    for change in ["INSERT INTO t VALUES (21, 7)", "UPDATE t SET v = 1 WHERE id <= 20", "INSERT INTO t VALUES (22, 7)"]
    {
        cluster.in_trail(change)?;
    }
    cluster.command(&["start"])?.expect(0, &[])?;
    cluster.stops(&["missing from the target", "id = 12", "position", "trailgate start main --to target"])?;
    assert_eq!(cluster.target.show("SELECT * FROM t WHERE v > 0")?, "21|7");
    cluster.command(&["status"])?.expect(1, &["stopped", "id = 12"])?;

    cluster.target.run("INSERT INTO t VALUES (12, 0)")?;
    cluster.command(&["start", "main", "--to", "target"])?.expect(0, &[])?;
    cluster.converge().map(drop)
}

fn the_targets_triggers_and_cascades_do_not_run(engine: Engine) -> Result<()> {
    let trigger = match engine {
        Engine::Postgres => {
            "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.audit VALUES (NEW.id); RETURN NEW; END';
             CREATE TRIGGER noted AFTER INSERT ON parent FOR EACH ROW EXECUTE FUNCTION note();"
        }
        Engine::Sqlite => "CREATE TRIGGER noted AFTER INSERT ON parent BEGIN INSERT INTO audit VALUES (NEW.id); END;",
        // These cannot suspend a trigger, so it has to ask.
        Engine::Mysql | Engine::Mariadb => {
            "CREATE TRIGGER noted AFTER INSERT ON parent FOR EACH ROW
             IF @trailgate IS NULL THEN INSERT INTO audit VALUES (NEW.id); END IF;"
        }
    };
    let schema = format!(
        "CREATE TABLE parent (id integer PRIMARY KEY, v integer); CREATE TABLE audit (id integer); {trigger}
         CREATE TABLE kid (id integer PRIMARY KEY, p integer,
                           FOREIGN KEY (p) REFERENCES parent (id) ON DELETE CASCADE ON UPDATE CASCADE);"
    );
    let source = database(
        engine,
        &format!("{schema} INSERT INTO parent VALUES (1, 0), (5, 0); INSERT INTO kid VALUES (7, 1), (8, 5);"),
    )?;
    let cluster = Cluster::running(&source, &database(engine, &schema)?, "")?;
    let enforce = if engine == Engine::Sqlite { "PRAGMA foreign_keys = ON" } else { "" };
    let changes = [
        "INSERT INTO parent VALUES (2, 0)",
        "UPDATE kid SET p = 2 WHERE id = 7",
        "DELETE FROM parent WHERE id <> 2",
        "UPDATE parent SET id = 3",
    ];
    cluster.in_one_group(&[&[enforce], &changes[..]].concat())?;
    cluster.converge()?;
    assert_eq!(
        (cluster.target.show("SELECT * FROM audit")?.as_str(), cluster.target.show("SELECT * FROM kid")?.as_str()),
        ("1 2 5", "7|3")
    );
    Ok(())
}

fn columns_that_only_the_target_has_are_kept(engine: Engine) -> Result<()> {
    let source = database(
        engine,
        &format!("{T} CREATE TABLE e (x integer); INSERT INTO t VALUES (1, 0), (2, 0); INSERT INTO e VALUES (1);"),
    )?;
    let target = database(
        engine,
        "CREATE TABLE t (note text, v bigint, id integer PRIMARY KEY); CREATE TABLE e (x integer, note text);",
    )?;
    let cluster = Cluster::running(&source, &target, "")?;
    target.run("UPDATE t SET note = 'mine'; UPDATE e SET note = 'mine'")?;
    cluster.in_one_group(&[
        "UPDATE t SET id = 9 WHERE id = 1",
        "DELETE FROM t WHERE id = 2",
        "INSERT INTO t VALUES (2, 3)",
        "UPDATE e SET x = 2",
    ])?;
    cluster.wait()?;
    assert_eq!(target.show("SELECT id, v, note FROM t")?, "2|3|NULL 9|0|mine");
    assert_eq!(target.show("SELECT * FROM e")?, "2|mine");
    Ok(())
}

fn teardown_leaves_nothing_behind(engine: Engine) -> Result<()> {
    let state = match engine {
        Engine::Postgres => "SELECT relname, relreplident FROM pg_class WHERE oid > 16383",
        Engine::Sqlite => "SELECT name FROM sqlite_schema UNION SELECT * FROM pragma_journal_mode",
        Engine::Mysql | Engine::Mariadb => {
            "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = database()"
        }
    };
    for are_nodes_running in [true, false] {
        let source = database(engine, "CREATE TABLE e (x integer); INSERT INTO e VALUES (1);")?;
        let before = source.show(state)?;
        let mut cluster = Cluster::running(&source, &engine.create()?, "")?;
        assert!(source.trailgate_objects()? > 0 && cluster.target.trailgate_objects()? > 0);
        source.run("UPDATE e SET x = 2")?;
        cluster.converge()?;
        if !are_nodes_running {
            [EAST, WEST].iter().try_for_each(|node| cluster.kill(node))?;
        }
        cluster.command(&["teardown"])?.expect(2, &["--yes"])?;
        cluster.command(&["teardown", "--yes"])?.expect(0, &[])?;
        assert_eq!((source.trailgate_objects()?, cluster.target.trailgate_objects()?), (0, 0));
        assert_eq!(source.show(state)?, before);
        assert_eq!(cluster.path("data/east").exists(), are_nodes_running);
        source.run("UPDATE e SET x = 3")?;
        assert_eq!(cluster.target.show("SELECT * FROM e")?, "2");
    }
    Ok(())
}

#[test]
fn the_comparison_forgives_only_the_spelling_of_a_type() -> Result<()> {
    let with_row = |engine: Engine, values: &[&str]| {
        let (instant, double) = match engine {
            Engine::Postgres => ("timestamptz", "float8"),
            _ => ("timestamp(6)", "double"),
        };
        let scale = engine as usize + 2;
        let columns = format!("a boolean, b numeric(9, {scale}), c {instant}, d float4, e {double}, f text, g text");
        database(engine, &format!("CREATE TABLE e ({columns}); INSERT INTO e VALUES ({})", values.join(", ")))
    };
    let values = ["true", "10.5", "'2020-01-02 03:04:50.5'", "1.2345678", "1e30", "'1.50'", "'t'"];
    let others = ["false", "105", "'2020-01-02 03:04:05.5'", "1.234569", "1e3", "'1.5'", "'1'"];
    for from in Engine::ALL {
        let source = with_row(from, &values)?;
        for to in Engine::ALL.into_iter().filter(|to| *to != from) {
            assert_eq!(compare::equal(&source, &with_row(to, &values)?)?, 1);
            for (at, other) in others.into_iter().enumerate() {
                let mut changed = values;
                changed[at] = other;
                let outcome = compare::equal(&source, &with_row(to, &changed)?);
                assert!(outcome.is_err_and(|error| error.to_string().contains("differs")), "{from:?}, {to:?}: {other}");
            }
        }
    }
    Ok(())
}

fn the_comparison_notices_a_difference(engine: Engine) -> Result<()> {
    let with_rows =
        |rows: &str| database(engine, &format!("CREATE TABLE e (x integer, y text); INSERT INTO e VALUES {rows}"));
    let source = with_rows("(1, 'a'), (1, 'a'), (2, NULL)")?;
    assert_eq!(compare::equal(&source, &with_rows("(2, NULL), (1, 'a'), (1, 'a')")?)?, 3);
    for rows in ["(1, 'a'), (2, NULL)", "(1, 'a'), (2, NULL), (2, NULL)", "(1, 'a'), (1, 'a'), (2, '')"] {
        assert!(compare::equal(&source, &with_rows(rows)?).is_err(), "{rows}");
    }
    let (torn, bank) = (engine.create()?, Bank { accounts: 5 });
    bank.found(&torn)?;
    torn.run("UPDATE accounts SET balance = balance - 1 WHERE id = 1")?;
    assert!(Bank::audit(bank.accounts, &mut torn.session()?).is_err());
    Ok(())
}
