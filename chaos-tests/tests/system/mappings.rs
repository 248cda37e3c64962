//! Filters, mappings and history tables, in the load and in the stream.

use crate::{T, collected, database, flowing, for_each_engine, for_each_pair};
use anyhow::Result;
use trailgate_chaos_tests::cluster::{Cluster, EAST};
use trailgate_chaos_tests::compare;
use trailgate_chaos_tests::database::Engine::{self, Mariadb, Postgres, Sqlite};
use trailgate_chaos_tests::workload::series;
use trailgate_protocol::record::{Change, Record};

for_each_pair!(with_mysql: loading_at_the_end_equals_streaming_from_the_start);
for_each_engine!(with_mysql: what_is_left_out_never_reaches_the_targets_node, a_history_has_every_change_in_order);
for_each_engine!(an_archive_keeps_what_the_source_deletes, a_table_is_split_between_flows_by_a_hash_range);

const SHAPED: &str = r#"hash_key = "sixteen characters"
[[flows.main.table.orders]]
target = "open_orders"
where = "status <> 'draft' AND qty % 5 BETWEEN 1 AND 3"
exclude = ["card"]
rename = { qty = "quantity" }
set = { cents = "CAST(price * qty * 100 AS bigint)", status = "upper(status)", buyer = "hash(card)", tail = "mask(card, 2)" }
[[flows.main.table.orders]]
target = "sizes"
columns = ["id"]
set = { size = "coalesce(length(note), -1)" }
[flows.main.table.loose]
where = "n > 2 OR word IS NULL"
set = { twice = "n * 2" }
[flows.main.table.coded]
key = ["code"]
[flows.main.table."*"]
target = "copy_*"
"#;

fn loading_at_the_end_equals_streaming_from_the_start(from: Engine, to: Engine) -> Result<()> {
    let schema = "CREATE TABLE orders (id integer NOT NULL PRIMARY KEY, status varchar(9), qty integer, price decimal(9, 2), card varchar(20), note text);
         CREATE TABLE loose (n integer, word varchar(9)); CREATE TABLE coded (code integer NOT NULL, v integer)";
    let (streamed, mut random) =
        (flowing(from, to, schema, SHAPED)?, fastrand::Rng::with_seed(from as u64 * 4 + to as u64));
    let mut ids = 0..;
    for _ in 0..4 {
        let mut statement = || {
            let (id, n, some) = (ids.next().unwrap_or(0), random.u8(..10), format!("id % 7 = {}", random.u8(..7)));
            let (status, word) =
                (["'draft'", "'paid'", "'sent'", "NULL"][random.usize(..4)], ["'a'", "NULL"][random.usize(..2)]);
            // Large and random enough for PostgreSQL to leave it out of the log when it does not change.
            let note: String =
                std::iter::repeat_with(|| random.alphanumeric()).take(if n < 4 { 9000 } else { 3 }).collect();
            match random.u8(..16) {
                0..4 => format!("INSERT INTO orders VALUES ({id}, {status}, {n}, {n}.25, 'card{id}', '{note}')"),
                4..6 => format!("UPDATE orders SET status = {status} WHERE {some}"),
                6..8 => format!("UPDATE orders SET qty = qty + 1 WHERE {some}"),
                8 => format!("UPDATE orders SET id = id + 1001, price = price + 1 WHERE {some} AND id < 1000"),
                9 => format!("DELETE FROM orders WHERE {some} AND qty < 3"),
                10 | 11 => format!("INSERT INTO loose VALUES ({n}, {word}), ({n}, {word})"),
                12 => format!("UPDATE loose SET n = (n + 3) % 10 WHERE n = {n}"),
                13 => format!("DELETE FROM loose WHERE n = {n} AND word IS NULL"),
                14 => format!("INSERT INTO coded VALUES ({id}, 0)"),
                _ => "UPDATE coded SET v = v + 1, code = code + 1001 * (v % 2)".into(),
            }
        };
        let statements: Vec<String> = (0..50).map(|_| statement()).collect();
        streamed.in_one_group(&statements.iter().map(String::as_str).collect::<Vec<_>>())?;
    }
    streamed.wait()?;
    let loaded = Cluster::running(&streamed.source, &to.create()?, SHAPED)?;
    assert!(compare::equal(&streamed.target, &loaded.target)? > 50);
    let expected =
        "SELECT id, upper(status), qty, length(note) FROM orders WHERE status <> 'draft' AND qty % 5 BETWEEN 1 AND 3";
    assert_eq!(
        streamed.target.show("SELECT id, status, quantity, length(note) FROM open_orders")?,
        streamed.source.show(expected)?
    );
    assert_eq!(
        streamed.target.show("SELECT * FROM sizes")?,
        streamed.source.show("SELECT id, length(note) FROM orders")?
    );
    assert_eq!(streamed.target.show("SELECT * FROM copy_coded")?, streamed.source.show("SELECT * FROM coded")?);
    let expected = streamed.source.show("SELECT n, word, n * 2 FROM loose WHERE n > 2 OR word IS NULL")?;
    assert_eq!(streamed.target.show("SELECT * FROM copy_loose")?, expected);
    Ok(())
}

fn what_is_left_out_never_reaches_the_targets_node(engine: Engine) -> Result<()> {
    let rules = "hash_key = 'sixteen characters'\n[flows.main.table.people]\nwhere = 'is_shared = 1'\nexclude = ['card']\n\
         set = { mail = 'hash(mail)', tail = 'mask(card, 2)' }";
    let schema = "CREATE TABLE people (id integer PRIMARY KEY, name varchar(20), card varchar(20), mail varchar(20), is_shared integer);
         INSERT INTO people VALUES (1, 'shown', 'secret-11', 'secret@a', 1), (2, 'secret', 'secret-22', NULL, 0)";
    let mut cluster = flowing(engine, Sqlite, schema, rules)?;
    for sql in [
        "INSERT INTO people VALUES (3, 'shown', 'secret-33', 'secret@a', 1), (4, 'secret', 'secret-44', NULL, 0)",
        "UPDATE people SET card = 'secret-55' WHERE id = 3",
        "UPDATE people SET name = 'secret', is_shared = 0 WHERE id = 1",
        "UPDATE people SET name = 'shown', is_shared = 1 WHERE id = 2",
        "DELETE FROM people WHERE id = 4",
    ] {
        cluster.source.run(sql)?;
    }
    cluster.wait()?;
    // The hash is HMAC-SHA-256, as `openssl dgst -sha256 -hmac` gives it.
    let expected =
        "2|shown|NULL|1|*******22 3|shown|9b89efae12720d2141dafbf128b688fd2c0dcd8d3d71f63253c791d21c4ce917|1|*******55";
    assert_eq!(cluster.target.show("SELECT * FROM people")?, expected);
    let mut seen = String::new();
    for batch in collected(&mut cluster)? {
        for record in batch.records() {
            let Record::Row { change, .. } = record? else { continue };
            let new = if let Change::Update { new, .. } = change { Some(new) } else { None };
            new.into_iter().chain([change.subject()]).for_each(|row| seen += &String::from_utf8_lossy(row.packed()));
        }
        assert!(batch.tables.iter().all(|table| table.column("card").is_none()));
    }
    assert!(seen.contains("shown") && !seen.contains("secret"), "{seen:?}");
    Ok(())
}

fn a_history_has_every_change_in_order(engine: Engine) -> Result<()> {
    let rules = "[[flows.main.table.t]]\n[[flows.main.table.t]]\ntarget = 'past'\nhistory = true\nold_values = true\n\
         set = { rise = 'v - old.v', site = 'change.source' }";
    let mut cluster = flowing(engine, engine, &format!("{T} INSERT INTO t VALUES (1, 10)"), rules)?;
    cluster.in_one_group(&[
        "BEGIN; INSERT INTO t VALUES (2, 20); UPDATE t SET v = 25 WHERE id = 2; UPDATE t SET id = 3 WHERE id = 2; DELETE FROM t WHERE id = 3; COMMIT",
    ])?;
    cluster.kill(EAST).and_then(|()| cluster.start_both())?;
    cluster.source.run("UPDATE t SET v = 11")?;
    cluster.wait()?;
    let select = "SELECT change_operation, id, v, old_id, old_v, rise, site FROM past WHERE change_time > '2020-01-01' ORDER BY change_position, change_order";
    let rows = || -> Result<Vec<String>> {
        let line = |row: Vec<Option<String>>| {
            row.iter().map(|value| value.as_deref().unwrap_or("-")).collect::<Vec<_>>().join(" ")
        };
        Ok(cluster.target.session()?.rows(select)?.into_iter().map(line).collect())
    };
    let mut expected = vec![
        "load 1 10 - - - source",
        "insert 2 20 - - - source",
        "update 2 25 2 20 5 source",
        "update 3 25 2 25 0 source",
        "delete 3 25 3 25 0 source",
        "update 1 11 1 10 1 source",
    ];
    assert_eq!(rows()?, expected);
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "1|11");
    cluster.run(&["resync", "main", "--yes"]).and_then(|_| cluster.wait())?;
    expected.push("load 1 11 - - - source");
    if engine != Sqlite {
        cluster.source.run("TRUNCATE t").and_then(|()| cluster.wait())?;
        expected.push("truncate - - - - - source");
    }
    assert_eq!(rows()?, expected);
    Ok(())
}

fn an_archive_keeps_what_the_source_deletes(engine: Engine) -> Result<()> {
    let cluster =
        flowing(engine, engine, &format!("{T} INSERT INTO t VALUES (1, 1), (2, 2)"), "table.t.ignore = ['delete']")?;
    cluster.in_one_group(&["INSERT INTO t VALUES (3, 3)", "DELETE FROM t", "INSERT INTO t VALUES (2, 22)"])?;
    cluster.wait()?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "1|1 2|22 3|3");
    cluster.run(&["resync", "main", "--yes"]).and_then(|_| cluster.wait())?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "1|1 2|22 3|3");
    Ok(())
}

fn a_table_is_split_between_flows_by_a_hash_range(engine: Engine) -> Result<()> {
    let rules = "tables = ['t']\ntable.t.where = 'hash_range(id, 2) = 1'\n[flows.other]\ntables = ['t']\nfrom = 'source'\nto = 'target'\ntable.t.where = 'hash_range(id, 2) = 2'";
    let cluster = flowing(engine, engine, &format!("{T} INSERT INTO t SELECT n, n FROM {}", series(100)), rules)?;
    cluster.source.run("UPDATE t SET id = id + 100 WHERE id > 50; DELETE FROM t WHERE id <= 10")?;
    assert_eq!(cluster.converge()?, 90);
    cluster.target.run("DELETE FROM t WHERE id % 3 = 0")?;
    cluster.run(&["resync", "main", "--yes"])?;
    assert_eq!(cluster.converge()?, 90);
    let racing = Cluster::new(&cluster.source, &engine.create()?, &rules.replace("(id,", "(v,"))?;
    racing.command(&["check"])?.expect(2, &["not in its key"]).map(drop)
}

#[test]
fn schemas_are_renamed_and_a_target_may_have_columns_of_its_own() -> Result<()> {
    let source = database(
        Postgres,
        "CREATE SCHEMA sales; CREATE TABLE sales.a (id int PRIMARY KEY, v int); CREATE TABLE sales.b (id int, x int)",
    )?;
    let target = database(Postgres, "CREATE SCHEMA past; CREATE TABLE past.b (own text DEFAULT 'own', id int)")?;
    let cluster = Cluster::running(&source, &target, "table.'sales.*'.target = 'past.*'\ntable.'*'.exclude = ['x']")?;
    source.run(
        "INSERT INTO sales.a VALUES (1, 2); INSERT INTO sales.b VALUES (3, 4), (5, 6); DELETE FROM sales.b WHERE x = 6",
    )?;
    cluster.wait()?;
    assert_eq!(target.show("SELECT * FROM past.a, past.b")?, "1|2|own|3");
    Ok(())
}

#[test]
fn check_points_at_the_mistake() -> Result<()> {
    let (source, target) =
        (database(Sqlite, "CREATE TABLE t (id integer PRIMARY KEY, status text)")?, Sqlite.create()?);
    for (rule, words) in [
        ("where = \"id > 0 AND staus = 'x'\"", &["cluster.toml:13", "`staus`", "did you mean status?"][..]),
        ("where = 'id > 0 AND status + 1 > 2'", &["`status + 1`", "text and a whole number"]),
        ("where = 'status = \"paid\"'", &["single quotes"]),
        ("where = 'id'", &["must be true or false"]),
        ("where = 'old.id = 1'", &["only a history"]),
        ("set.at = 'now()'", &["change.time"]),
        ("set.who = 'hash(status)'", &["hash_key"]),
        ("exclude = ['statos']", &["statos", "did you mean status?"]),
        ("exclude = ['id']", &["a column of the key"]),
        ("set.id = 'mask(id, 1)'", &["a column of the key"]),
        ("rename.status = 'id'", &["one name"]),
    ] {
        Cluster::new(&source, &target, &format!("table.t.{rule}"))?.command(&["check"])?.expect(2, words)?;
    }
    Ok(())
}

#[test]
fn changed_rules_ask_for_a_resync() -> Result<()> {
    let mut cluster =
        flowing(Sqlite, Sqlite, &format!("{T} INSERT INTO t VALUES (1, 1), (2, 2)"), "table.t.where = 'v = 1'")?;
    cluster.edit("v = 1", "v = 2").and_then(|()| cluster.start_both())?;
    cluster.stops(&["rules have changed", "resync"])?;
    // Nothing is collected under the new rule meanwhile, so the old one can be put back.
    cluster.in_trail("INSERT INTO t VALUES (3, 1)")?;
    cluster.edit("v = 2", "v = 1").and_then(|()| cluster.start_both()).and_then(|()| cluster.wait())?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "1|1 3|1");
    cluster.edit("v = 1", "v = 2").and_then(|()| cluster.start_both())?;
    cluster.stops(&["rules have changed"])?;
    cluster.run(&["resync", "main", "--table", "t", "--yes"]).and_then(|_| cluster.wait())?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "2|2");
    Ok(())
}

#[test]
fn an_excluded_column_that_is_renamed_stays_out() -> Result<()> {
    let mut cluster = flowing(Postgres, Sqlite, T, "table.t.exclude = ['v']")?;
    cluster.source.run("INSERT INTO t VALUES (1, 1); ALTER TABLE t RENAME v TO w; INSERT INTO t VALUES (2, 2)")?;
    cluster.stops(&["no such column"])?;
    assert!(collected(&mut cluster)?.iter().flat_map(|batch| &batch.tables).all(|table| table.columns.len() < 2));
    Ok(())
}

#[test]
fn an_unlogged_cascade_follows_new_names_and_refuses_a_filtered_parent() -> Result<()> {
    let schema = "CREATE TABLE a (id int PRIMARY KEY); INSERT INTO a VALUES (1), (2), (3);
         CREATE TABLE b (id int PRIMARY KEY, up int, FOREIGN KEY (up) REFERENCES a (id) ON DELETE CASCADE ON UPDATE CASCADE);
         INSERT INTO b VALUES (1, 1), (2, 2), (3, 3)";
    let rules = "table.a = { target = 'x', rename.id = 'code' }\ntable.b = { target = 'y', rename.up = 'x_code', where = 'id < 3' }";
    let cluster = flowing(Mariadb, Sqlite, schema, rules)?;
    cluster.source.run("DELETE FROM a WHERE id = 1; UPDATE a SET id = id + 10").and_then(|()| cluster.wait())?;
    assert_eq!(cluster.target.show("SELECT id, x_code FROM y")?, "2|12");
    let refused = Cluster::new(&cluster.source, &Sqlite.create()?, "table.a.where = 'id > 1'")?;
    refused.command(&["check"])?.expect(2, &["cascade that cannot be followed"]).map(drop)
}

#[test]
fn a_history_has_no_values_from_outside_its_filter_and_outlasts_a_resync_of_the_copy() -> Result<()> {
    let rules = "[[flows.main.table.t]]\n[[flows.main.table.t]]\ntarget = 'past'\nhistory = true\nold_values = true\n\
         where = 'v < 100 AND (old.v IS NULL OR old.v <> 2 OR v = 2)'";
    let cluster = flowing(Sqlite, Sqlite, &format!("{T} INSERT INTO t VALUES (1, 100)"), rules)?;
    cluster.run(&["stop", "--actor", "applier"])?;
    cluster.in_trail("UPDATE t SET v = 1; UPDATE t SET v = 2; UPDATE t SET v = 3; UPDATE t SET v = 200")?;
    cluster.run(&["resync", "main", "--table", "t", "--yes"]).and_then(|_| cluster.run(&["start"]))?;
    cluster.wait()?;
    assert_eq!(
        cluster.target.show("SELECT change_operation, v, old_v FROM past")?,
        "delete|3|3 insert|1|NULL update|2|1"
    );
    Ok(())
}

#[test]
fn an_archive_of_two_ranges_is_merged_by_a_resync() -> Result<()> {
    let flow =
        |range| format!("tables = ['t']\ntable.t = {{ where = 'hash_range(id, 2) = {range}', ignore = 'delete' }}\n");
    let rules = format!("{}[flows.other]\nfrom = 'source'\nto = 'target'\n{}", flow(1), flow(2));
    let cluster = flowing(Sqlite, Sqlite, &format!("{T} INSERT INTO t SELECT n, n FROM {}", series(20)), &rules)?;
    cluster.source.run("DELETE FROM t WHERE id > 10")?;
    cluster.run(&["resync", "main", "--yes"]).and_then(|_| cluster.wait())?;
    assert_eq!(cluster.target.number("SELECT count(*) FROM t")?, 20);
    Ok(())
}

#[test]
fn a_renamed_table_is_not_loaded_without_its_rules() -> Result<()> {
    let cluster = flowing(Postgres, Sqlite, &format!("{T} INSERT INTO t VALUES (1, 1)"), "table.t.exclude = ['v']")?;
    cluster.source.run("ALTER TABLE t RENAME TO u")?;
    cluster.stops(&[])?;
    cluster.run(&["resync", "main", "--table", "t", "--yes"])?;
    cluster.stops(&["no such table"])?;
    assert_eq!(cluster.target.tables()?, ["\"t\""]);
    Ok(())
}

#[test]
fn a_key_may_be_hashed_and_a_null_is_in_a_range() -> Result<()> {
    let rules = "hash_key = 'sixteen characters'\ntable.t = { set.id = 'hash(id)', where = 'hash_range(v, 1) = 1' }";
    let cluster = flowing(Sqlite, Postgres, &format!("{T} INSERT INTO t VALUES (1, NULL), (2, 2), (3, 3)"), rules)?;
    cluster
        .source
        .run("UPDATE t SET id = 4, v = 4 WHERE id = 2; DELETE FROM t WHERE id = 3")
        .and_then(|()| cluster.wait())?;
    assert_eq!(cluster.target.show("SELECT length(id), v FROM t")?, "64|4 64|NULL");
    Ok(())
}
