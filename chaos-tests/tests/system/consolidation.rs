//! Many sources into one table.

use crate::{database, for_each_engine, for_each_pair};
use anyhow::Result;
use trailgate_chaos_tests::database::Engine::{self, Postgres, Sqlite};
use trailgate_chaos_tests::hub;
use trailgate_chaos_tests::mesh::Mesh;

for_each_pair!(the_source_column_scopes_keys_truncates_and_resyncs);
for_each_engine!(without_it_a_clash_is_reported_and_nothing_is_overwritten);

const TABLES: &str = "CREATE TABLE t (id integer PRIMARY KEY, v integer UNIQUE); CREATE TABLE e (x integer);";

fn the_source_column_scopes_keys_truncates_and_resyncs(from: Engine, to: Engine) -> Result<()> {
    let sql = format!("{TABLES} INSERT INTO t VALUES (1, 1); INSERT INTO e VALUES (5)");
    let (a, b, hub) = (database(from, &sql)?, database(from, &sql)?, to.create()?);
    let mesh = Mesh::running(
        &[("shop-a", &a), ("shop-b", &b), ("hub", &hub)],
        "[flows.main]\nfrom = 'shop-*'\nto = 'hub'\nsource_column = 'site'",
    )?;
    mesh.run(&["check"])?;
    a.run("UPDATE t SET id = 2; INSERT INTO t VALUES (3, 3); UPDATE e SET x = 6")?;
    b.run("INSERT INTO t VALUES (2, 2), (3, 3); DELETE FROM t WHERE id = 3")?;
    mesh.wait()?;
    assert_eq!(hub.show("SELECT site, id, v FROM t")?, "shop-a|2|1 shop-a|3|3 shop-b|1|1 shop-b|2|2");
    assert_eq!(hub.show("SELECT site, x FROM e")?, "shop-a|6 shop-b|5");

    a.run(if from == Postgres {
        "TRUNCATE t; INSERT INTO t VALUES (9, 9)"
    } else {
        "DELETE FROM t; INSERT INTO t VALUES (9, 9)"
    })?;
    mesh.wait()?;
    hub.run("UPDATE t SET v = -v")?;
    mesh.run(&["resync", "main", "--from", "shop-a", "--yes"])?;
    mesh.wait()?;
    assert_eq!(hub.show("SELECT site, id, v FROM t")?, "shop-a|9|9 shop-b|1|-1 shop-b|2|-2");

    a.run("ALTER TABLE e ADD y integer")?;
    mesh.stops(&["schema changed", "trailgate resync main --from shop-a --to hub"])?;
    b.run("INSERT INTO e VALUES (7)")?;
    mesh.run(&["wait", "main", "--from", "shop-b"])?;
    mesh.run(&["retire", "shop-a", "--yes"])?;
    mesh.wait()?;
    assert_eq!(hub.show("SELECT site, x FROM e")?, "shop-a|6 shop-b|5 shop-b|7");
    Ok(())
}

fn without_it_a_clash_is_reported_and_nothing_is_overwritten(engine: Engine) -> Result<()> {
    let (a, b) = (
        database(Postgres, &format!("{TABLES} INSERT INTO t VALUES (1, 1)"))?,
        database(Sqlite, &format!("{TABLES} INSERT INTO t VALUES (2, 2)"))?,
    );
    let hub = engine.create()?;
    let mesh = Mesh::running(&[("a", &a), ("b", &b), ("hub", &hub)], "[flows.main]\nfrom = ['a', 'b']\nto = 'hub'")?;
    b.run("INSERT INTO t VALUES (1, 100)")?;
    mesh.stops(&["id = 1", "another source has this key", "source_column"])?;
    assert_eq!(hub.show("SELECT * FROM t")?, "1|1 2|2");

    a.run("TRUNCATE t")?;
    mesh.command(&["wait", "main", "--from", "a"])?.expect(1, &["cannot be told from other sources"])?;
    mesh.command(&["resync", "main", "--from", "a", "--yes"])?.expect(2, &["another source's rows"])?;
    assert_eq!(hub.show("SELECT * FROM t")?, "1|1 2|2");
    a.run("INSERT INTO t VALUES (3, 3)")?;
    mesh.run(&["resync", "main", "--yes"])?;
    mesh.wait()?;
    assert_eq!(hub.show("SELECT * FROM t")?, "1|100 2|2 3|3");

    mesh.run(&["retire", "b", "--yes"])?;
    mesh.command(&["resync", "main", "--yes"])?.expect(2, &["that source is gone"])?;
    hub.run("DELETE FROM t")?;
    mesh.run(&["resync", "main", "--yes"]).and_then(|_| mesh.wait())?;
    assert_eq!(hub.show("SELECT * FROM t")?, "3|3");
    Ok(())
}

#[test]
fn thirty_tills_with_no_address_feed_one_hub_and_get_its_prices() -> Result<()> {
    let server =
        trailgate_chaos_tests::servers::PostgresServer::for_tests(&trailgate_chaos_tests::servers::newest()?, "")?;
    hub::play(trailgate_chaos_tests::trailgate_binary("debug")?, &server.reach.create_database()?, 30, 20).map(drop)
}
