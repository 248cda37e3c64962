//! The commands, as a newcomer meets them.

use crate::{T, database, for_each_engine, replicating};
use anyhow::Result;
use rustix::process::Signal;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use trailgate_chaos_tests::cluster::{Cluster, EAST, WEST};
use trailgate_chaos_tests::database::Engine::{self, Postgres, Sqlite};
use trailgate_chaos_tests::process::Process;
use trailgate_chaos_tests::servers::{PASSWORD, free_port};
use trailgate_chaos_tests::{compare, until};

for_each_engine!(
    a_database_is_never_its_own_target,
    replicate_needs_only_two_urls,
    check_changes_nothing_and_its_sql_runs
);

fn idle() -> Result<Cluster> {
    Cluster::new(&database(Sqlite, T)?, &Sqlite.create()?, "")
}

#[test]
fn the_demo_proves_its_copies_equal() -> Result<()> {
    idle()?.command(&["demo"])?.expect(0, &["SIGKILL", "accounts    10,000 rows, equal", "The copies match"]).map(drop)
}

#[test]
fn the_file_that_init_writes_runs_as_it_is() -> Result<()> {
    let cluster = idle()?;
    std::fs::remove_dir_all(cluster.path("certs"))?;
    cluster.command(&["init"])?.expect(2, &["already there"])?;
    std::fs::remove_file(cluster.path("cluster.toml"))?;
    cluster.command(&["status"])?.expect(2, &["trailgate init"])?;
    cluster.command(&["init"])?.expect(0, &[])?;
    cluster.edit(":7809", &format!(":{}", free_port()))?;
    cluster.command(&["check"])?.expect(2, &["there is no SQLite file at"])?;
    rusqlite::Connection::open(cluster.path("shop.db"))?.execute_batch(&format!("{T} INSERT INTO t VALUES (1, 7)"))?;
    cluster.command(&["check"])?.expect(0, &["1 will be created"])?;
    cluster.command(&["run", "--node", EAST])?.expect(2, &["trailgate certs"])?;
    cluster.command(&["run", "--node", "eats"])?.expect(2, &["did you mean `east`"])?;

    let mut both = Process::spawn(cluster.trailgate().arg("run").stderr(Stdio::null()))?;
    until("the certificates are written", || {
        Ok(cluster.path("certs/operator.crt").metadata().is_ok_and(|file| file.len() > 0))
    })?;
    cluster.wait()?;
    let copied: i64 =
        rusqlite::Connection::open(cluster.path("reports.db"))?.query_row("SELECT v FROM t", [], |row| row.get(0))?;
    assert_eq!(copied, 7);
    cluster.command(&["run", "--node", WEST])?.expect(2, &["another process is using the data folder"])?;
    for private in ["certs/ca.key", "certs/node-east.key", "data/east"] {
        assert_eq!(cluster.path(private).metadata()?.permissions().mode() & 0o077, 0, "{private}");
    }
    assert!(both.stop(Signal::TERM)?.success());
    Ok(())
}

fn replicate_needs_only_two_urls(engine: Engine) -> Result<()> {
    let cluster =
        Cluster::new(&database(engine, &format!("{T} INSERT INTO t VALUES (1, 1)"))?, &Postgres.create()?, "")?;
    let (source, target, urls) = (&cluster.source, &cluster.target, [cluster.source.url(), cluster.target.url()]);
    let replicate = |options: &[&str]| cluster.command(&[&["replicate", &urls[0], &urls[1]], options].concat());
    replicate(&["--once", "--tables", "tt"])?.expect(2, &["no such table"])?;
    assert_eq!(source.trailgate_objects()?, 0);
    replicate(&["--once"])?.expect(0, &["copied 1 rows in 1 tables", "--teardown"])?;
    source.run("INSERT INTO t VALUES (2, 2)")?;
    replicate(&["--once"])?.expect(0, &["copied 0 rows", "applied 1 changes"])?;

    let mut following =
        Process::spawn(cluster.trailgate().arg("replicate").args(&urls).stdout(Stdio::null()).stderr(Stdio::null()))?;
    source.run("INSERT INTO t VALUES (3, 3)")?;
    until("it follows", || Ok(compare::equal(source, target).is_ok()))?;
    assert!(following.stop(Signal::INT)?.success());

    target.run("DELETE FROM t")?;
    source.run("UPDATE t SET v = 0")?;
    replicate(&["--once"])?.expect(1, &["missing from the target"])?;
    replicate(&["--once", "--resync", "--yes"])?.expect(0, &["copied 3 rows"])?;
    compare::equal(source, target)?;
    replicate(&["--teardown", "--yes"])?.expect(0, &[])?;
    replicate(&["--teardown", "--yes"])?.expect(1, &["nothing was removed"])?;
    assert!(!replicate(&[&urls[1]])?.expect(2, &["unexpected"])?.text.contains(PASSWORD));
    assert_eq!((source.trailgate_objects()?, target.trailgate_objects()?), (0, 0));
    Ok(())
}

fn check_changes_nothing_and_its_sql_runs(engine: Engine) -> Result<()> {
    let mut cluster =
        Cluster::new(&database(engine, &format!("{T} CREATE TABLE e (x integer)"))?, &engine.create()?, "")?;
    let script = cluster.command(&["check", "--sql"])?.expect(0, &[])?.stdout;
    assert_eq!(
        (cluster.source.trailgate_objects()?, cluster.target.trailgate_objects()?, cluster.target.tables()?.len()),
        (0, 0, 0)
    );
    let (for_source, for_target) =
        script.split_at(script.find("-- target").expect("the script has a part for the target"));
    for (database, part) in [(&cluster.source, for_source), (&cluster.target, for_target)] {
        std::fs::write(cluster.path("part.sql"), part)?;
        database.run_script(&cluster.path("part.sql"))?;
    }
    assert_eq!(cluster.target.tables()?.len(), 2);
    cluster.start_both()?;
    cluster.source.run("INSERT INTO e VALUES (1); UPDATE e SET x = 2")?;
    cluster.converge().map(drop)
}

#[test]
fn a_stop_is_remembered_across_restarts() -> Result<()> {
    let mut cluster = replicating(Sqlite, Sqlite, T)?;
    cluster.command(&["stop", "mian"])?.expect(2, &["did you mean `main`"])?;
    cluster.command(&["stop", "main", "--to", "target"])?.expect(0, &["stopped the applier"])?;
    cluster.start_both()?;
    cluster.source.run("INSERT INTO t VALUES (1, 1)")?;
    cluster.await_state("applier", "stopped")?;
    cluster.await_state("capture", "running")?;
    cluster.stops(&["an operator stopped it", "trailgate start main"])?;
    assert_eq!(cluster.target.number("SELECT count(*) FROM t")?, 0);
    cluster.command(&["start", "main"])?.expect(0, &[])?;
    cluster.converge()?;
    cluster.command(&["status"])?.expect(0, &["running"]).map(drop)
}

#[test]
fn a_node_that_is_down_is_shown_and_waited_for() -> Result<()> {
    let mut cluster = replicating(Sqlite, Sqlite, T)?;
    cluster.stop(WEST)?;
    cluster.command(&["status"])?.expect(1, &["unreachable", "no link to node west"])?;
    cluster
        .command(&["wait", "--timeout", "2", "--json"])?
        .expect(1, &["\"caught_up\":false", "time ran out"])
        .map(drop)
}

#[test]
fn a_node_from_another_cluster_is_turned_away() -> Result<()> {
    let (mut ours, mut theirs) = (replicating(Sqlite, Sqlite, T)?, idle()?);
    ours.stop(WEST)?;
    std::fs::copy(ours.path("cluster.toml"), theirs.path("cluster.toml"))?;
    theirs.start(WEST)?;
    until("it is refused", || Ok(theirs.logs().contains("a certificate was refused")))?;
    theirs.command(&["stop"])?.expect(1, &["a certificate was refused"])?;
    assert_eq!(ours.actor("pump")?["state"], "waiting");
    Ok(())
}

#[test]
fn new_certificates_do_not_silently_make_a_new_cluster() -> Result<()> {
    let mut cluster = replicating(Sqlite, Sqlite, T)?;
    [EAST, WEST].iter().try_for_each(|node| cluster.stop(node))?;
    std::fs::remove_dir_all(cluster.path("certs"))?;
    let refusal = cluster.command(&["run"])?.expect(2, &["belongs to another cluster"])?.text;
    let id = refusal.split('"').nth(1).expect("the remedy has the id");
    cluster.edit("[nodes.east]", &format!("id = '{id}'\n[nodes.east]"))?;
    cluster.start_both()?;
    cluster.source.run("INSERT INTO t VALUES (1, 1)")?;
    cluster.converge().map(drop)
}

#[test]
fn spans_are_exported_to_an_otlp_receiver() -> Result<()> {
    let receiver = std::net::TcpListener::bind("127.0.0.1:0")?;
    let endpoint = format!("http://{}", receiver.local_addr()?);
    let (bodies, received) = std::sync::mpsc::channel();
    std::thread::spawn(move || -> Result<()> {
        loop {
            let (mut request, mut length) = (BufReader::new(receiver.accept()?.0), 0);
            for line in request.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()) {
                length = line.to_lowercase().strip_prefix("content-length: ").map_or(Ok(length), str::parse)?;
            }
            let mut body = vec![0; length];
            request.read_exact(&mut body)?;
            request.get_mut().write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")?;
            bodies.send(String::from_utf8_lossy(&body).into_owned())?;
        }
    });
    let mut cluster = idle()?;
    [EAST, WEST].iter().try_for_each(|node| cluster.start_with(node, &[("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint)]))?;
    cluster.wait()?;
    cluster.source.run("INSERT INTO t VALUES (1, 1)")?;
    cluster.wait()?;
    let mut exported = String::new();
    // Each name follows its length in the encoding.
    until("every stage has sent a span", || {
        exported.extend(received.try_iter());
        Ok(["\u{5}store", "\u{4}send", "\u{7}collect", "\u{5}apply"].iter().all(|name| exported.contains(name)))
    })
}

fn a_database_is_never_its_own_target(engine: Engine) -> Result<()> {
    let source = database(engine, "CREATE TABLE e (x integer)")?;
    let mut cluster = Cluster::new(&source, &source, "load = 'none'")?;
    cluster.edit(&source.url(), &source.url().replace("127.0.0.1", "localhost").replace("sqlite:/", "sqlite:/../"))?;
    cluster.command(&["check"])?.expect(2, &["the same database"])?;
    cluster.start_both()?;
    cluster.stops(&["the same database"])
}
