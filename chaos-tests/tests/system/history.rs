//! No silent gap: a log that does not continue stops the route, and `resync` brings it back.

use crate::{T, for_each_engine, replicating};
use anyhow::Result;
use std::process::Command;
use trailgate_chaos_tests::cluster::{Cluster, EAST, WEST};
use trailgate_chaos_tests::database::Engine;
use trailgate_chaos_tests::process::run;
use trailgate_chaos_tests::workload::series;
use trailgate_chaos_tests::{eventually, until};

for_each_engine!(a_lost_trail_with_unapplied_changes_is_a_gap, applied_changes_are_purged_everywhere);

const BROKEN: &[&str] = &["history does not continue", "trailgate resync main"];

fn recovers_by_resync(cluster: &Cluster) -> Result<()> {
    cluster.stops(BROKEN)?;
    cluster.command(&["resync", "main", "--yes"])?.expect(0, &[])?;
    cluster.converge()?;
    cluster.source.run("INSERT INTO t VALUES (-1, 0)")?;
    cluster.converge().map(drop)
}

#[test]
fn a_slot_that_is_dropped_or_made_again_is_a_gap() -> Result<()> {
    for is_made_again in [false, true] {
        let mut cluster = replicating(Engine::Postgres, Engine::Postgres, T)?;
        let slot = cluster.source.show("SELECT pubname FROM pg_publication")?;
        cluster.stop(EAST)?;
        cluster.source.run("INSERT INTO t VALUES (1, 1)")?;
        cluster.source.drop_slots()?;
        if is_made_again {
            cluster.source.run(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"))?;
        }
        cluster.source.run("INSERT INTO t VALUES (2, 2)")?;
        cluster.start(EAST)?;
        cluster.stops(BROKEN)?;
        assert_eq!(cluster.target.show("SELECT * FROM t")?, "");
        recovers_by_resync(&cluster)?;
    }
    Ok(())
}

/// The restored file may be written past the old position before capture sees it, and the node's own
/// data may have been restored with it.
#[test]
fn an_older_sqlite_file_is_noticed() -> Result<()> {
    for (rows_since_restore, with_data_folder) in [(0, false), (3, false), (9, false), (1, true), (3, true), (9, true)]
    {
        let mut cluster = replicating(Engine::Sqlite, Engine::Sqlite, T)?;
        let (file, data) = (cluster.source.path()?.to_owned(), cluster.path("data/east"));
        cluster.stop(EAST)?;
        cluster.source.run(&format!("VACUUM INTO '{}'", cluster.path("backup.db").display()))?;
        run(Command::new("cp").arg("-R").arg(&data).arg(cluster.path("backup")))?;
        cluster.start(EAST)?;
        cluster.source.run("INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)")?;
        cluster.converge()?;

        cluster.stop(EAST)?;
        cluster.source.run("PRAGMA wal_checkpoint(TRUNCATE)")?;
        std::fs::copy(cluster.path("backup.db"), file)?;
        if with_data_folder {
            std::fs::remove_dir_all(&data)?;
            std::fs::rename(cluster.path("backup"), &data)?;
        }
        cluster
            .source
            .run(&format!("INSERT INTO t SELECT 100 + n, 0 FROM {} WHERE n <= {rows_since_restore}", series(9)))?;
        cluster.start(EAST)?;
        cluster
            .stops(BROKEN)
            .map_err(|error| error.context(format!("{rows_since_restore} rows, {with_data_folder}")))?;
        assert_eq!(cluster.target.show("SELECT id FROM t")?, "1 2 3");
        recovers_by_resync(&cluster)?;
    }
    Ok(())
}

fn a_lost_trail_with_unapplied_changes_is_a_gap(engine: Engine) -> Result<()> {
    let mut cluster = replicating(engine, engine, T)?;
    cluster.stop(WEST)?;
    cluster.source.run("INSERT INTO t VALUES (1, 1), (2, 2)")?;
    let lsn =
        if engine == Engine::Postgres { cluster.source.show("SELECT pg_current_wal_lsn()")? } else { String::new() };
    until("the source has forgotten them", || has_forgotten(&cluster, &lsn))?;
    cluster.kill(EAST)?;
    std::fs::remove_dir_all(cluster.path("data/east"))?;
    cluster.start_both()?;
    recovers_by_resync(&cluster)
}

/// Whether the source's log is purged: all of SQLite's, or PostgreSQL's up to `lsn`.
fn has_forgotten(cluster: &Cluster, lsn: &str) -> Result<bool> {
    let source = &cluster.source;
    Ok(match source.engine() {
        Engine::Postgres => {
            let sql = format!(
                "SELECT confirmed_flush_lsn >= '{lsn}' FROM pg_replication_slots WHERE database = current_database()"
            );
            source.show(&sql)? == "t"
        }
        _ => {
            let changes = source.own_table("changes")?;
            source.number(&format!("SELECT count(*) FROM {changes}"))? == 1
        }
    })
}

fn applied_changes_are_purged_everywhere(engine: Engine) -> Result<()> {
    let cluster = replicating(engine, engine, T)?;
    cluster.source.run(&format!("INSERT INTO t SELECT n, n * 7919 % 100003 FROM {}", series(100_000)))?;
    cluster.converge()?;
    let trail_bytes = |role: &str| Ok::<_, anyhow::Error>(cluster.actor(role)?["trail_bytes"].as_u64());
    assert!(trail_bytes("capture")? > Some(200_000));
    // Nothing more is written to the replicated table, and the log must still be let go.
    let lsn = match engine {
        Engine::Postgres => crate::database(engine, "CREATE TABLE noise AS SELECT generate_series(1, 10000)")?
            .show("SELECT pg_current_wal_lsn()")?,
        _ => String::new(),
    };
    until("the source's log is purged", || has_forgotten(&cluster, &lsn))?;
    for role in ["capture", "collector"] {
        eventually("the trail is purged", || Ok(trail_bytes(role)?.filter(|bytes| *bytes < 50_000)))?;
    }
    Ok(())
}

#[test]
fn a_full_trail_gives_up_its_slowest_route() -> Result<()> {
    let source = crate::database(Engine::Sqlite, T)?;
    let mut cluster = Cluster::new(&source, &Engine::Sqlite.create()?, "")?;
    cluster.edit("[databases.target]", "trail = { max_size = '50KB' }\n[databases.target]")?;
    cluster.start_both()?;
    cluster.wait()?;
    cluster.stop(WEST)?;
    source.run(&format!("INSERT INTO t SELECT n, random() FROM {}", series(30_000)))?;
    let pump = cluster.await_state("pump", "stopped")?;
    assert!(pump["fault"]["cause"].to_string().contains("size limit"), "{pump}");
    cluster.start(WEST)?;
    cluster.await_state("collector", "stopped")?;
    recovers_by_resync(&cluster)
}

#[test]
fn a_restored_target_catches_up_only_from_a_trail_that_is_retained() -> Result<()> {
    for retain in ["1h", "0s"] {
        let mut cluster = Cluster::new(&crate::database(Engine::Sqlite, T)?, &Engine::Sqlite.create()?, "")?;
        cluster.edit("[databases.target]", &format!("trail = {{ retain = '{retain}' }}\n[databases.target]"))?;
        cluster.set_failpoint(EAST, "seal_often", "")?;
        cluster.start_both().and_then(|()| cluster.wait())?;
        cluster.target.run(&format!("VACUUM INTO '{}'", cluster.path("backup.db").display()))?;
        // By the time that the last is forgotten by the source, the first has had its chance to be purged.
        for id in 1..=3 {
            cluster.source.run(&format!("INSERT INTO t VALUES ({id}, 0)")).and_then(|()| cluster.wait())?;
            until("the source has forgotten it", || has_forgotten(&cluster, ""))?;
        }
        cluster.stop(WEST)?;
        std::fs::remove_dir_all(cluster.path("data/west"))?;
        std::fs::copy(cluster.path("backup.db"), cluster.target.path()?)?;
        cluster.start(WEST)?;
        if retain == "1h" { cluster.converge().map(drop) } else { recovers_by_resync(&cluster) }?;
    }
    Ok(())
}
