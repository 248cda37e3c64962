//! The life of a group of peers: how it begins, grows, loses a member, and is mended.

use crate::{T, database, for_each_engine, for_each_pair, new_peers, peers};
use anyhow::Result;
use trailgate_chaos_tests::chaos::peers::{Bank, RULES};
use trailgate_chaos_tests::compare;
use trailgate_chaos_tests::database::Engine::{self, Postgres, Sqlite};
use trailgate_chaos_tests::mesh::Mesh;
use trailgate_chaos_tests::until;

for_each_pair!(a_table_that_any_peer_creates_reaches_the_other);
for_each_engine!(
    rows_on_a_new_peer_are_refused_and_can_be_deleted_without_harm,
    equal_copies_begin_with_no_load,
    a_schema_change_stops_the_peers_until_a_resync,
    a_peer_whose_log_is_lost_is_copied_again,
    a_peer_joins_and_another_is_retired_while_the_rest_write,
);

fn a_table_that_any_peer_creates_reaches_the_other(a: Engine, b: Engine) -> Result<()> {
    let mut mesh = peers(&[a, b], T, "tables = ['public.*']\nexcept = ['own']")?;
    mesh["a"].run("CREATE TABLE from_a (id integer PRIMARY KEY, v text); INSERT INTO from_a VALUES (1, 'a')")?;
    mesh["b"].run("CREATE TABLE from_b (id integer PRIMARY KEY, v text); INSERT INTO from_b VALUES (1, 'b')")?;
    until("both have both", || Ok(mesh.wait().and_then(|()| mesh["a"].tables())?.len() == 3))?;
    mesh["a"].run("INSERT INTO from_b VALUES (2, 'a')")?;
    mesh["b"].run("INSERT INTO from_a VALUES (2, 'b')")?;
    assert_eq!(mesh.converge()?, 4);
    mesh.is_silent()?;

    mesh.edit("except = ['own']", "except = ['own', 'from_a']").and_then(|()| mesh.start_all())?;
    mesh.wait()?;
    mesh["a"].run("DELETE FROM from_a; CREATE TABLE own (x integer)")?;
    mesh.wait()?;
    assert_eq!(mesh["b"].show("SELECT v FROM from_a")?, "a b");
    mesh.run(&["teardown", "--yes"])?;
    assert_eq!((mesh["a"].trailgate_objects()?, mesh["b"].trailgate_objects()?), (0, 0));
    Ok(())
}

fn rows_on_a_new_peer_are_refused_and_can_be_deleted_without_harm(engine: Engine) -> Result<()> {
    let sql = format!("{T} INSERT INTO t VALUES (1, 1), (2, 2)");
    let mut mesh = new_peers(&[engine; 2], &sql, "")?;
    mesh["b"].run(&sql)?;
    mesh.command(&["check"])?.expect(2, &["already has rows"])?;
    mesh.start_all()?;
    mesh.stops(&["already has rows", "\"none\" for peers"])?;
    mesh["b"].run("DELETE FROM t")?;
    mesh.run(&["start"])?;
    assert_eq!(mesh.converge()?, 2);
    Ok(())
}

fn equal_copies_begin_with_no_load(engine: Engine) -> Result<()> {
    let sql = format!("{T} INSERT INTO t VALUES (1, 1), (2, 2)");
    let mut mesh = new_peers(&[engine; 2], &sql, "load = 'none'")?;
    mesh["b"].run(&sql)?;
    mesh.start_all().and_then(|()| mesh.wait())?;
    assert!(!mesh.logs().contains("loading"));
    mesh.apart(&[("a", "UPDATE t SET v = 3"), ("b", "DELETE FROM t WHERE id = 1")])?;
    assert_eq!(mesh.converge()?, 1);

    // A copy from before the flow began has neither the rows nor the versions that came since.
    mesh.add("c", &database(engine, &sql)?)?;
    mesh.edit("\"b\"]", "\"b\", \"c\"]").and_then(|()| mesh.start_all())?;
    mesh.stops(&["already has rows"])?;
    mesh.run(&["resync", "main", "--from", "a", "--to", "c", "--yes"])?;
    mesh.converge().map(drop)
}

fn a_schema_change_stops_the_peers_until_a_resync(engine: Engine) -> Result<()> {
    let sql = format!("{T} CREATE TABLE other (id integer PRIMARY KEY); INSERT INTO t VALUES (1, 1)");
    let mesh = peers(&[engine, Sqlite, Postgres], &sql, "")?;
    mesh.names().iter().try_for_each(|peer| mesh[peer].run("ALTER TABLE t ADD w integer DEFAULT 7"))?;
    mesh["c"].run("INSERT INTO other VALUES (1)")?;
    until("every route has stopped", || {
        Ok(mesh.command(&["wait", "--timeout", "1"])?.status == 1
            && mesh.actors()?.iter().filter(|actor| actor["state"] == "stopped").count() == 6)
    })?;
    mesh.command(&["resync", "main", "--yes"])?.expect(2, &["--from"])?;
    mesh.command(&["resync", "main", "--from", "b", "--to", "a", "--yes"])?.expect(2, &["Leave out --to"])?;
    mesh.run(&["resync", "main", "--from", "b", "--table", "t", "--yes"])?;
    mesh.wait()?;
    mesh.apart(&[("a", "UPDATE t SET w = 8"), ("c", "INSERT INTO t VALUES (2, 2, 2)")])?;
    assert_eq!(mesh.converge()?, 3);
    Ok(())
}

fn a_peer_whose_log_is_lost_is_copied_again(engine: Engine) -> Result<()> {
    let mut mesh = peers(&[Sqlite, engine], &format!("{T} INSERT INTO t VALUES (1, 1)"), "")?;
    mesh.stop("b")?;
    mesh["b"].run("INSERT INTO t VALUES (2, 2)")?;
    match engine {
        Postgres => mesh["b"].drop_slots()?,
        _ => mesh["b"].run(&format!("DELETE FROM {}", mesh["b"].own_table("changes")?))?,
    }
    mesh.start("b")?;
    mesh.stops(&["history does not continue", "trailgate resync main --from"])?;
    mesh.run(&["resync", "main", "--from", "b", "--yes"])?;
    assert_eq!(mesh.converge()?, 2);
    mesh.apart(&[("a", "INSERT INTO t VALUES (3, 3)"), ("b", "DELETE FROM t WHERE id = 1")])?;
    assert_eq!(mesh.converge()?, 2);

    // With both routes running, a resync keeps what the taker wrote.
    mesh["a"].run("INSERT INTO t VALUES (4, 4)")?;
    mesh.run(&["resync", "main", "--from", "b", "--yes"])?;
    assert_eq!(mesh.converge()?, 3);
    Ok(())
}

fn a_peer_joins_and_another_is_retired_while_the_rest_write(joiner: Engine) -> Result<()> {
    let mut mesh = peers(&[Postgres, Sqlite, Postgres], &Bank::schema(), RULES)?;
    let bank = Bank::default();
    let mut tellers = vec![bank.teller(&mesh["b"], 1), bank.teller(&mesh["c"], 2)];
    let lost_teller = bank.teller(&mesh["a"], 3);
    lost_teller.let_run(30)?;

    // It comes first in the list, which must not make it the seed of a group that has begun.
    mesh.add("d", &joiner.create()?)?;
    mesh.edit("[\"a\"", "[\"d\", \"a\"").and_then(|()| mesh.start_all())?;
    mesh.wait()?;
    tellers.push(bank.teller(&mesh["d"], 4));

    // Its last changes reach only b.
    mesh.run(&["stop", "main", "--from", "a", "--to", "c"])?;
    mesh.run(&["stop", "main", "--from", "a", "--to", "d"])?;
    lost_teller.let_run(30).and_then(|()| lost_teller.finish())?;
    mesh.run(&["wait", "main", "--from", "a", "--to", "b"])?;
    mesh.lose("a")?;
    mesh.run(&["retire", "a", "--yes"])?;
    mesh.run(&["status"])?.expect(0, &["a is retired"])?;
    tellers[0].let_run(30)?;

    mesh.edit("\"a\", ", "").and_then(|()| mesh.start_all())?;
    tellers[0].let_run(30)?;
    tellers.into_iter().try_for_each(|teller| teller.finish())?;
    mesh.converge()?;
    bank.audit(&mesh["d"])?;
    mesh.is_silent()
}

#[test]
fn a_survivor_that_no_trail_can_catch_up_is_copied_again() -> Result<()> {
    let mut mesh = peers(&[Sqlite; 3], T, "")?;
    mesh.run(&["stop", "main", "--from", "a", "--to", "c"])?;
    mesh["a"].run("INSERT INTO t VALUES (1, 1)")?;
    mesh.run(&["wait", "main", "--from", "a", "--to", "b"])?;
    mesh.lose("a").and_then(|()| mesh.stop("b"))?;
    std::fs::remove_dir_all(mesh.path("data/b/trails/main.a.b"))?;

    mesh.edit("\"a\", ", "").and_then(|()| mesh.start_all())?;
    mesh.stops(&["a was taken out of `peers` without being retired", "trailgate retire a"])?;
    mesh.edit("[\"b\"", "[\"a\", \"b\"").and_then(|()| mesh.start_all())?;
    until("both are up", || {
        Ok(mesh.actors()?.iter().all(|actor| actor["node"] == "a" || actor["state"] != "unreachable"))
    })?;
    mesh.run(&["retire", "a", "--yes"])?.expect(0, &["c lacks changes"])?;
    assert_eq!(mesh.converge()?, 1);
    Ok(())
}

#[test]
fn one_way_flows_feed_peers_and_are_fed_by_them() -> Result<()> {
    for (first, second) in [(Postgres, Sqlite), (Sqlite, Postgres)] {
        let (feed, a, b, copy) = (
            database(Sqlite, &format!("{T} INSERT INTO t VALUES (1, 1)"))?,
            first.create()?,
            second.create()?,
            Sqlite.create()?,
        );
        let flows = "[flows.in]\nfrom = 'feed'\nto = 'a'\n[flows.main]\npeers = ['a', 'b']\n[flows.out]\nfrom = 'b'\nto = 'copy'";
        let mesh = Mesh::running(&[("feed", &feed), ("a", &a), ("b", &b), ("copy", &copy)], flows)?;
        feed.run("INSERT INTO t VALUES (2, 2); UPDATE t SET v = 5 WHERE id = 1")?;
        mesh.apart(&[("a", "INSERT INTO t VALUES (3, 3)"), ("b", "INSERT INTO t VALUES (3, 4)")])?;
        mesh.is_silent()?;
        assert_eq!((compare::equal(&a, &b)?, copy.show("SELECT * FROM t")?), (3, "1|5 2|2 3|4".into()));
    }
    Ok(())
}

#[test]
fn three_peers_converge_through_kills_and_partitions() -> Result<()> {
    trailgate_chaos_tests::chaos::peers::play(&trailgate_chaos_tests::servers::newest()?, Sqlite, 1, |round| round < 8)
        .map(drop)
}

#[test]
fn postgres_and_mysql_peers_converge_through_kills_and_partitions() -> Result<()> {
    trailgate_chaos_tests::chaos::peers::play(&trailgate_chaos_tests::servers::newest()?, Engine::Mysql, 1, |round| {
        round < 6
    })
    .map(drop)
}

#[test]
fn a_write_that_no_load_covers_stops_the_route() -> Result<()> {
    let sql = format!("{T} INSERT INTO t VALUES (1, 1)");
    let mut mesh = new_peers(&[Sqlite; 2], &sql, "load = 'none'")?;
    mesh["b"].run(&sql)?;
    mesh.start("a").and_then(|()| mesh.await_state("capture", "running"))?;
    mesh["a"].run("INSERT INTO t VALUES (2, 2)")?;
    mesh.start("b")?;
    mesh.stops(&["before the peers had begun"])
}

#[test]
fn one_resync_forgets_a_table_that_every_peer_dropped() -> Result<()> {
    let mesh = peers(&[Postgres, Sqlite], &format!("{T} CREATE TABLE gone (id integer PRIMARY KEY)"), "")?;
    ["a", "b"].iter().try_for_each(|peer| mesh[peer].run("DROP TABLE gone"))?;
    mesh.stops(&["dropped or renamed"])?;
    mesh.run(&["resync", "main", "--from", "a", "--table", "gone", "--yes"])?;
    mesh["b"].run("INSERT INTO t VALUES (1, 1)")?;
    assert_eq!(mesh.converge()?, 1);
    Ok(())
}
