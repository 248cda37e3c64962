//! Concurrent writes to one key: who wins under each rule, and what is put on record.

use crate::{T, for_each_engine, for_each_pair, new_peers, peers};
use anyhow::Result;
use serde_json::{Value, json};
use trailgate_chaos_tests::database::Engine::{self, Postgres, Sqlite};
use trailgate_chaos_tests::mesh::Mesh;
use trailgate_chaos_tests::until;
use trailgate_chaos_tests::workload::series;

for_each_pair!(the_later_write_wins_and_each_kind_is_recorded, each_rule_picks_its_winner, additions_add_up);
for_each_engine!(
    a_slow_clock_cannot_undo_a_later_write,
    the_record_is_bounded_and_the_totals_are_not,
    tombstones_go_only_when_every_peer_has_passed_them
);

fn kinds(mesh: &Mesh, peer: &str) -> Result<Vec<String>> {
    let line =
        |conflict: &Value| format!("{} {} {}", conflict["key"], conflict["kind"], conflict["winner"]).replace('"', "");
    let mut lines: Vec<String> = mesh.conflicts(peer)?.iter().map(line).collect();
    lines.sort();
    Ok(lines)
}

fn the_later_write_wins_and_each_kind_is_recorded(a: Engine, b: Engine) -> Result<()> {
    let mesh = peers(&[a, b], &format!("{T} INSERT INTO t VALUES (1, 0), (2, 0), (3, 0), (4, 0), (6, 0), (9, 0)"), "")?;
    for (peer, value) in [("a", 1), ("b", 2), ("a", 3), ("b", 4)] {
        mesh[peer].run(&format!("UPDATE t SET v = {value}"))?;
        mesh.wait()?;
    }
    assert_eq!((kinds(&mesh, "a")?, kinds(&mesh, "b")?), (vec![], vec![]), "a hand-off is no conflict");

    mesh.apart(&[
        ("a", "UPDATE t SET v = 10 WHERE id IN (1, 2); DELETE FROM t WHERE id IN (3, 4); INSERT INTO t VALUES (5, 10)"),
        ("a", "UPDATE t SET id = 7 WHERE id = 6"),
        (
            "b",
            "UPDATE t SET v = 20 WHERE id IN (1, 3, 6); DELETE FROM t WHERE id IN (2, 4); INSERT INTO t VALUES (5, 20)",
        ),
    ])?;
    mesh.converge()?;
    assert_eq!(mesh["a"].show("SELECT * FROM t")?, "1|20 3|20 5|20 6|20 7|4 9|4");
    let expected =
        |kinds: [&str; 6]| (1..).zip(kinds).map(|(id, kind)| format!("id = {id} {kind} b")).collect::<Vec<_>>();
    assert_eq!(
        kinds(&mesh, "a")?,
        expected([
            "update-exists",
            "delete-exists",
            "update-missing",
            "delete-missing",
            "insert-exists",
            "update-missing"
        ])
    );
    assert_eq!(
        kinds(&mesh, "b")?,
        expected([
            "update-exists",
            "update-missing",
            "delete-exists",
            "delete-missing",
            "insert-exists",
            "delete-exists"
        ])
    );

    let record =
        mesh.conflicts("b")?.into_iter().find(|conflict| conflict["key"] == "id = 1").expect("it is on record");
    assert_eq!(
        (&record["local_row"], &record["incoming_row"]),
        (&json!({"id": "1", "v": "20"}), &json!({"id": "1", "v": "10"}))
    );
    let version = |side: &str| record[side].as_str().unwrap_or_default();
    assert!(
        version("local_version").starts_with("b at 20") && version("incoming_version").starts_with("a at 20"),
        "{record}"
    );
    mesh.run(&["conflicts"])?
        .expect(0, &["flow main, at a: 1 delete-exists", "update-exists in", "b won", "(deleted)"])?;
    mesh.is_silent()
}

fn each_rule_picks_its_winner(a: Engine, b: Engine) -> Result<()> {
    let tables = ["preferred", "highest", "lowest"].map(|name| {
        format!("CREATE TABLE {name} (id integer PRIMARY KEY, v bigint, who text); INSERT INTO {name} VALUES (1, 0, ''), (2, 0, '');")
    });
    let sql = tables.concat()
        + "CREATE TABLE newest (id integer PRIMARY KEY, at timestamp); INSERT INTO newest VALUES (1, NULL)";
    let rules = "conflict = 'prefer:a'\ntable.highest.conflict = 'max:V'\ntable.lowest.conflict = 'min:v'\ntable.newest.conflict = 'max:at'";
    let mesh = peers(&[a, b], &sql, rules)?;
    // The two values are one double.
    let write = |who: &str, first: i64, second: i64| {
        let update =
            |name: &str| format!("UPDATE {name} SET who = '{who}', v = CASE id WHEN 1 THEN {first} ELSE {second} END;");
        ["preferred", "highest", "lowest"].map(update).concat()
    };
    mesh.apart(&[
        ("a", &(write("a", 9007199254740993, -5) + "UPDATE newest SET at = '2031-05-06 07:08:09.5'")),
        ("b", &(write("b", 9007199254740992, 3) + "UPDATE newest SET at = '2031-05-06 07:08:09.25'")),
    ])?;
    mesh.converge()?;
    let winners = |name: &str| mesh["b"].show(&format!("SELECT id, who FROM {name}"));
    assert_eq!([winners("preferred")?, winners("highest")?, winners("lowest")?], ["1|a 2|a", "1|a 2|b", "1|b 2|a"]);
    assert_eq!(mesh["b"].show("SELECT at FROM newest")?, "2031-05-06 07:08:09.5");

    mesh["b"].run(&write("later", 1, 1))?;
    mesh.converge()?;
    assert_eq!(
        [winners("preferred")?, winners("highest")?],
        ["1|later 2|later"; 2],
        "a write that follows wins under any rule"
    );
    Ok(())
}

fn additions_add_up(a: Engine, b: Engine) -> Result<()> {
    let sql = "CREATE TABLE t (id integer PRIMARY KEY, v bigint NOT NULL, note text); INSERT INTO t VALUES (1, 100, ''), (2, 100, ''), (3, 100, '')";
    let mut mesh = peers(&[a, b], sql, "table.t.delta = ['v']")?;
    mesh.set_failpoint("b", "applier.after_commit", "crash")?;
    mesh.run(&["stop", "--actor", "applier"])?;
    mesh["a"].run("UPDATE t SET v = v + 5; UPDATE t SET note = 'a' WHERE id = 2; DELETE FROM t WHERE id = 3")?;
    mesh["b"].run("UPDATE t SET v = v + 3; UPDATE t SET v = v + 4")?;
    mesh.command(&["start"])?;
    until("the applier has crashed", || Ok(mesh.node("b")?.exit()?.is_some()))?;
    mesh.start("b")?;
    mesh.converge()?;
    assert_eq!(mesh["a"].show("SELECT id, v FROM t WHERE id < 3")?, "1|112 2|112");
    let recorded: Vec<String> = [kinds(&mesh, "a")?, kinds(&mesh, "b")?].concat();
    assert!(
        recorded.iter().any(|line| line.starts_with("id = 2"))
            && !recorded.iter().any(|line| line.starts_with("id = 1")),
        "{recorded:?}"
    );

    mesh["a"].run("DELETE FROM t WHERE id = 1")?;
    mesh.wait()?;
    mesh["b"].run("INSERT INTO t VALUES (1, 7, 'again'); UPDATE t SET id = 4 WHERE id = 2")?;
    mesh.converge()?;
    assert_eq!(mesh["a"].show("SELECT id, v FROM t WHERE id <> 3")?, "1|7 4|112");
    Ok(())
}

#[test]
fn decimals_add_up_exactly_and_a_winner_brings_its_large_values() -> Result<()> {
    let sql = "CREATE TABLE doc (id integer PRIMARY KEY, n integer, total numeric(40, 20) NOT NULL, body text); \
               ALTER TABLE doc ALTER body SET STORAGE EXTERNAL; INSERT INTO doc VALUES (1, 0, 0.1, repeat('z', 20000))";
    let mesh = peers(&[Postgres; 2], sql, "table.doc.delta = 'total'")?;
    mesh.apart(&[
        ("a", "UPDATE doc SET body = body || 'a', total = total + 1e-20"),
        ("b", "UPDATE doc SET n = 1, total = total + 1e19"),
    ])?;
    mesh.converge()?;
    assert_eq!(
        mesh["a"].show("SELECT n, length(body), total FROM doc")?,
        "1|20000|10000000000000000000.10000000000000000001"
    );
    assert!(
        mesh.conflicts("a")?[0]["local_row"]["body"]
            .as_str()
            .is_some_and(|body| body.len() < 5000 && body.ends_with("..."))
    );
    Ok(())
}

fn version_table(mesh: &Mesh, peer: &str) -> Result<String> {
    mesh[peer].show(match mesh[peer].engine() {
        Postgres => "SELECT 'trailgate.versions_' || id FROM trailgate.shared_tables WHERE table_name = 't'",
        _ => "SELECT name FROM sqlite_schema WHERE type = 'table' AND name GLOB '_trailgate_*_versions_*'",
    })
}

fn a_slow_clock_cannot_undo_a_later_write(engine: Engine) -> Result<()> {
    let mesh = peers(&[engine; 2], &format!("{T} INSERT INTO t VALUES (1, 0)"), "")?;
    mesh["a"].run("UPDATE t SET v = 1")?;
    // As if a's clock were an hour ahead of b's.
    mesh["a"]
        .run(&format!("UPDATE {} SET micros = micros + 3600000000; UPDATE t SET v = 2", version_table(&mesh, "a")?))?;
    mesh.wait()?;
    mesh["b"].run("BEGIN; UPDATE t SET v = 3; UPDATE t SET v = 4; COMMIT")?;
    mesh.converge()?;
    assert_eq!((mesh["a"].show("SELECT v FROM t")?, kinds(&mesh, "a")?), ("4".into(), vec![]));

    // Both now count on from that version, so the two writes tie.
    mesh.apart(&[("b", "UPDATE t SET v = 6"), ("a", "UPDATE t SET v = 5")])?;
    mesh.converge()?;
    assert_eq!(mesh["a"].show("SELECT v FROM t")?, "6");
    Ok(())
}

fn the_record_is_bounded_and_the_totals_are_not(engine: Engine) -> Result<()> {
    let mesh = peers(&[engine; 2], &format!("{T} INSERT INTO t SELECT n, 0 FROM {}", series(10_500)), "")?;
    mesh.apart(&[("a", "UPDATE t SET v = 1"), ("b", "UPDATE t SET v = 2")])?;
    mesh.converge()?;
    let table = if engine == Postgres { "trailgate.conflicts".into() } else { mesh["a"].own_table("conflicts")? };
    assert_eq!(mesh["a"].number(&format!("SELECT count(*) FROM {table}"))?, 10_000);
    mesh.run(&["conflicts", "--limit", "0"])?
        .expect(0, &["at a: 10500 update-exists", "at b: 10500 update-exists"])
        .map(drop)
}

fn tombstones_go_only_when_every_peer_has_passed_them(engine: Engine) -> Result<()> {
    let mut mesh = new_peers(&[engine, Sqlite], &format!("{T} INSERT INTO t VALUES (1, 0), (2, 0)"), "")?;
    ["a", "b"].iter().try_for_each(|node| mesh.set_failpoint(node, "seal_often", "").map(drop))?;
    mesh.start_all().and_then(|()| mesh.wait())?;
    let count = |peer: &str, condition: &str| {
        mesh[peer].number(&format!("SELECT count(*) FROM {} WHERE {condition}", version_table(&mesh, peer)?))
    };
    mesh.run(&["stop", "main", "--from", "b"])?;
    mesh["b"].run("UPDATE t SET v = 1 WHERE id = 1")?;
    mesh.run(&["wait", "main", "--from", "a"])?;
    mesh["a"].run("DELETE FROM t")?;
    until("both peers have begun a purge", || Ok(count("a", "deleted = 2")? + count("b", "deleted = 2")? == 4))?;
    // b has passed the deletes, but a has yet to apply the update that b made before. Two more rounds must not matter.
    let begun = std::time::Instant::now();
    until("the stewards have had time", || Ok(count("a", "deleted > 0")? < 2 || begun.elapsed().as_secs() >= 2))?;
    assert_eq!(count("a", "deleted > 0")?, 2);

    mesh.run(&["start"])?;
    until("both have purged them", || Ok(count("a", "deleted > 0")? + count("b", "deleted > 0")? == 0))?;
    mesh["b"].run("INSERT INTO t VALUES (2, 5)")?;
    mesh.converge()?;
    assert_eq!(mesh["a"].show("SELECT * FROM t")?, "2|5");
    Ok(())
}

#[test]
fn an_update_that_overtakes_its_insert_is_no_conflict() -> Result<()> {
    let sql = "CREATE TABLE t (id integer PRIMARY KEY, v integer, n integer NOT NULL); CREATE TABLE u (id integer PRIMARY KEY, seat integer UNIQUE); \
               INSERT INTO u VALUES (1, 10)";
    let mesh = peers(&[Postgres, Sqlite, Postgres], sql, "table.t.delta = ['n']")?;
    mesh.run(&["stop", "main", "--from", "a", "--to", "c"])?;
    mesh["a"].run("INSERT INTO t VALUES (1, 0, 100); UPDATE u SET seat = 11")?;
    mesh.run(&["wait", "main", "--from", "a", "--to", "b"])?;
    mesh["b"].run("UPDATE t SET v = 1, n = n + 1")?;
    mesh.run(&["wait", "main", "--from", "b", "--to", "c"])?;
    // The seat is free on b, and not yet on c.
    mesh["b"].run("INSERT INTO u VALUES (2, 10)")?;
    until("c waits", || Ok(mesh.command(&["status"])?.text.contains("waits for what the other peers wrote")))?;
    mesh.run(&["start"])?;
    mesh.converge()?;
    assert_eq!(
        (mesh["c"].show("SELECT * FROM t")?, mesh["c"].show("SELECT * FROM u")?),
        ("1|1|101".into(), "1|11 2|10".into())
    );
    assert_eq!(kinds(&mesh, "c")?, [""; 0]);
    Ok(())
}
