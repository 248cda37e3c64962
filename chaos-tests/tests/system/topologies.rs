//! More than one route, who may dial whom, and the example files.

use crate::{T, database};
use anyhow::Result;
use std::process::{Command, Stdio};
use trailgate_chaos_tests::cluster::{Cluster, EAST, WEST};
use trailgate_chaos_tests::database::Engine::{Postgres, Sqlite};
use trailgate_chaos_tests::nodes::{Nodes, Ran};
use trailgate_chaos_tests::process::Process;
use trailgate_chaos_tests::servers::free_port;
use trailgate_chaos_tests::{compare, trailgate_binary, workspace};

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

    let tables = crate::collected(&mut cluster)?.into_iter().flat_map(|batch| batch.tables);
    let names: Vec<String> = tables.map(|table| table.name.name).collect();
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

/// Each example runs as it stands, but for its port, with all its nodes in one process.
#[test]
fn every_example_file_replicates() -> Result<()> {
    let examples: [(&str, &[&str], &[&str]); 6] = [
        ("active-active", &["london"], &["london", "tokyo"]),
        ("broadcast", &["shop"], &["copy-north", "copy-south"]),
        ("chain", &["shop"], &["relay", "reports"]),
        ("consolidation", &["till-north", "till-south"], &["hub"]),
        ("one-way", &["shop"], &["reports"]),
        ("ring", &["first"], &["first", "second", "third"]),
    ];
    let folder = workspace().join("cluster-config/topologies");
    assert_eq!(std::fs::read_dir(&folder)?.count(), examples.len(), "an example has no test");
    for (name, sources, targets) in examples {
        let file = std::fs::read_to_string(folder.join(format!("{name}.toml")))?
            .replace(":7809", &format!(":{}", free_port()));
        let nodes = Nodes::new(trailgate_binary("debug")?, &file)?;
        let open = |name: &str| rusqlite::Connection::open(nodes.path(format!("{name}.db")));
        for source in sources {
            open(source)?.execute_batch("CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance INTEGER NOT NULL); INSERT INTO accounts VALUES (1, 1)")?;
        }
        nodes.run(&["check"])?;
        let _all = Process::spawn(nodes.trailgate().arg("run").stderr(Stdio::null()))?;
        nodes.wait()?;
        // Where a target is written to as well, its change must come round.
        let is_two_way = targets.contains(&sources[0]);
        let writers = if is_two_way { &targets[targets.len() - 1..] } else { sources };
        writers.iter().try_for_each(|writer| open(writer)?.execute_batch("INSERT INTO accounts VALUES (2, 10)"))?;
        nodes.wait()?;
        for target in targets {
            let total: i64 = open(target)?.query_row("SELECT sum(balance) FROM accounts", [], |row| row.get(0))?;
            assert_eq!(total, 11 * sources.len() as i64, "{name}: {target}");
        }
    }
    Ok(())
}

#[test]
fn each_topology_has_a_demo() -> Result<()> {
    let demos =
        [("broadcast", "shop > copy-south"), ("consolidation", "till-south > hub"), ("active-active", "update-exists")];
    for (topology, words) in demos {
        Ran::of(Command::new(trailgate_binary("debug")?).args(["demo", "--topology", topology]))?
            .expect(0, &[words, "The copies match"])?;
    }
    Ok(())
}
