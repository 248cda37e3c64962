//! More than one route, and who may dial whom.

use crate::{T, database};
use anyhow::Result;
use trailgate_chaos_tests::cluster::{Cluster, EAST, WEST};
use trailgate_chaos_tests::compare;
use trailgate_chaos_tests::database::Engine::{Postgres, Sqlite};
use trailgate_chaos_tests::servers::free_port;

#[test]
fn the_source_may_be_the_node_that_dials_out() -> Result<()> {
    let mut cluster = Cluster::new(&database(Sqlite, T)?, &Sqlite.create()?, "")?;
    cluster.edit("address =", "# address =")?;
    cluster.edit("[nodes.west]", &format!("[nodes.west]\naddress = 'localhost:{}'", free_port()))?;
    cluster.start_both()?;
    cluster.source.run("INSERT INTO t VALUES (1, 1)")?;
    cluster.converge()?;
    cluster.kill(WEST).and_then(|()| cluster.start(WEST))?;
    cluster.source.run("INSERT INTO t VALUES (2, 2)")?;
    assert_eq!(cluster.converge()?, 2);
    Ok(())
}

#[test]
fn a_second_flow_gets_only_its_own_tables_at_its_own_pace() -> Result<()> {
    let (source, archive) = (database(Postgres, &format!("{T} CREATE TABLE secret_table (x text)"))?, Sqlite.create()?);
    let more = format!(
        "tables = ['t']\n[databases.archive]\nnode = '{EAST}'\nurl = '{}'\n[flows.all]\nfrom = 'source'\nto = 'archive'",
        archive.url()
    );
    let mut cluster = Cluster::running(&source, &Sqlite.create()?, &more)?;
    source.run("INSERT INTO t VALUES (1, 1); INSERT INTO secret_table VALUES ('x'); TRUNCATE secret_table; INSERT INTO secret_table VALUES ('y')")?;
    cluster.wait()?;
    assert_eq!(cluster.target.tables()?, ["\"t\""]);

    cluster.stop(WEST)?;
    let trail = trailgate_trail::Trail::open(&cluster.path("data/west/trails/main.source.target"))?;
    let mut start = trail.standing().map(|standing| standing.reached).expect("the trail is started");
    start.bookmark = trailgate_protocol::position::Position::new(
        cluster.target.show(&format!("SELECT min(position) FROM {}", cluster.target.own_table("loaded_tables")?))?,
    )
    .into();
    let (mut reader, mut names) = (trail.reader(&trailgate_protocol::custody::Standing::at(start))?, Vec::new());
    while let Some(batch) = reader.read()? {
        names.extend(batch.unpack(&mut Default::default())?.tables.into_iter().map(|table| table.name.name));
    }
    assert_eq!(names, ["t"]);

    source.run("INSERT INTO t VALUES (2, 2)")?;
    cluster.command(&["wait", "all", "--timeout", "100"])?.expect(0, &[])?;
    assert_eq!(compare::equal(&source, &archive)?, 3);
    Ok(())
}

#[test]
fn nodes_whose_files_choose_different_tables_say_so() -> Result<()> {
    let mut cluster = Cluster::running(&database(Sqlite, T)?, &Sqlite.create()?, "#more")?;
    cluster.edit("#more", "except = ['t']")?;
    cluster.start(EAST)?;
    trailgate_chaos_tests::until("status says why", || {
        Ok(cluster.command(&["status"])?.text.contains("different cluster files"))
    })
}
