//! A short, fixed share of what `cargo xtask chaos` does at length.

use crate::{for_each_engine, on_engines};
use anyhow::Result;
use trailgate_chaos_tests::chaos::Phase::{CatchUp, Load, Stream};
use trailgate_chaos_tests::chaos::Side::{Source, Target};
use trailgate_chaos_tests::chaos::{Fault, Link, Phase, play, traffic};
use trailgate_chaos_tests::database::Engine::{self, Postgres, Sqlite};
use trailgate_chaos_tests::servers;

for_each_engine!(power_cuts_and_crashes_lose_nothing, damaged_trails_and_restored_databases_leave_no_silent_gap);
for_each_engine!(with_mysql: each_checker_fails_on_what_it_looks_for);
on_engines!(a_troubled_server_heals_and_a_purged_binlog_stops: mysql_to_mariadb(Mysql, Mariadb), mariadb_to_mysql(Mariadb, Mysql));

fn plays(engines: [Engine; 2], schedule: &[(Fault, Phase)]) -> Result<()> {
    assert_eq!(play(&servers::newest()?, engines, 1, schedule, || true)?, schedule.len());
    Ok(())
}

fn power_cuts_and_crashes_lose_nothing(engine: Engine) -> Result<()> {
    let schedule = [
        (Fault::PowerLoss(Target), Stream),
        (Fault::PowerLoss(Source), CatchUp),
        (Fault::CrashAt(Target, "applier.before_commit"), Stream),
        (Fault::CrashAt(Target, "applier.after_commit"), CatchUp),
        (Fault::CrashAt(Target, "load.after_commit"), Load),
        (Fault::CrashAt(Source, "capture.before_release"), Stream),
        (Fault::CrashAt(Source, "trail.after_seal"), Stream),
        (Fault::PowerLoss(Target), Stream),
        (Fault::SecondApplier, Stream),
    ];
    plays([engine; 2], &schedule)
}

fn damaged_trails_and_restored_databases_leave_no_silent_gap(engine: Engine) -> Result<()> {
    let schedule = [
        (Fault::RuinedOpenSegment(Source), Stream),
        (Fault::FlippedByte(Target), Stream),
        (Fault::FlippedByte(Source), Stream),
        (Fault::FullDisk(Source), Stream),
        (Fault::Restored(Source), Stream),
        (Fault::Restored(Target), CatchUp),
    ];
    plays([engine; 2], &schedule)
}

#[test]
fn a_panic_or_a_bad_link_heals() -> Result<()> {
    let schedule = [
        (Fault::Panic(Source, "capture.after_store"), Stream),
        (Fault::Panic(Source, "pump.after_send"), CatchUp),
        (Fault::Panic(Target, "collector.before_sync"), Stream),
        (Fault::Panic(Target, "applier.before_commit"), Stream),
        (Fault::Panic(Source, "manager.report"), Stream),
        (Fault::Link(Link::Loss), Load),
        (Fault::Link(Link::Reordering), CatchUp),
        (Fault::Link(Link::Flapping), Stream),
        (Fault::Link(Link::Partition), Stream),
        (Fault::Link(Link::NewAddress), Stream),
    ];
    plays([Sqlite, Postgres], &schedule)
}

#[test]
fn a_troubled_database_connection_heals() -> Result<()> {
    let schedule = [
        (Fault::LostCommitReply, Stream),
        (Fault::Deadlock, Stream),
        (Fault::HalfOpen(Source), Stream),
        (Fault::HalfOpen(Target), CatchUp),
        (Fault::DatabaseCrash(Target), Load),
    ];
    plays([Postgres; 2], &schedule)
}

fn a_troubled_server_heals_and_a_purged_binlog_stops(from: Engine, to: Engine) -> Result<()> {
    let schedule = [
        (Fault::DatabaseCrash(Source), Stream),
        (Fault::DatabaseCrash(Target), Load),
        (Fault::DatabaseRestart(Source), CatchUp),
        (Fault::LostCommitReply, Stream),
        (Fault::CrashAt(Target, "applier.before_commit"), CatchUp),
        (Fault::PowerLoss(Source), Stream),
        (Fault::LogLost, Stream),
        (Fault::Deadlock, Stream),
    ];
    plays([from, to], &schedule)
}

fn each_checker_fails_on_what_it_looks_for(engine: Engine) -> Result<()> {
    let database = engine.create()?;
    traffic::found(&database)?;
    let mut session = database.session()?;
    let harms = [
        ("UPDATE accounts SET balance = 0 WHERE id = 1", "add up to"),
        ("INSERT INTO journal VALUES (1)", "1|0"),
        ("INSERT INTO journal VALUES (3)", "0|1"),
        ("UPDATE seats SET seat = 0 WHERE id = 7", "torn"),
        ("DELETE FROM seats WHERE id = 7", "torn"),
    ];
    for (harm, complaint) in harms {
        traffic::check(&mut session)?;
        session.run(&format!("BEGIN; {harm}"))?;
        assert!(traffic::check(&mut session).is_err_and(|error| error.to_string().contains(complaint)), "{harm}");
        session.run("ROLLBACK")?;
    }
    Ok(())
}
