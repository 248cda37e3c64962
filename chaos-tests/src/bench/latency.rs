//! From commit to visible under a steady 1,000 transactions a second, and what a node costs when nothing happens.

use super::course::{Course, MARKER, mark, time_until};
use super::native::Native;
use super::stand::Side;
use super::{Bench, median, quantile};
use crate::compare;
use crate::database::{Database, Engine};
use crate::workload::Background;
use anyhow::{Result, ensure};
use std::time::{Duration, Instant};

const TABLE: &str = "CREATE TABLE ticks (id bigint NOT NULL PRIMARY KEY, note text)";
const WRITERS: u32 = 3;
/// The three writers make 900 transactions a second, and the probe the other 100.
const WRITE_EVERY: Duration = Duration::from_micros(3333);
const PROBE_EVERY: Duration = Duration::from_millis(10);
const PROBES: u64 = 500;
const IDLE: Duration = Duration::from_secs(20);

fn insert(id: u64) -> String {
    format!("INSERT INTO ticks VALUES ({id}, 'a row of no great size')")
}

fn sleep_until(due: Instant) {
    std::thread::sleep(due.saturating_duration_since(Instant::now()));
}

/// Milliseconds for each probe, from the reply to its commit until the target shows it.
fn probe(source: &Database, target: &Database, turn: u64) -> Result<Vec<f64>> {
    let first_id = |writer: u32| (turn * 10 + u64::from(writer)) * 1_000_000;
    let writer = |nth: u32| {
        let (mut session, mut id, mut due) = (source.session()?, first_id(nth), Instant::now() + WRITE_EVERY * nth / 3);
        anyhow::Ok(Background::start(Duration::ZERO, move || {
            sleep_until(due);
            (id, due) = (id + 1, due + WRITE_EVERY);
            session.run(&insert(id))
        }))
    };
    let writers = (0..WRITERS).map(writer).collect::<Result<Vec<_>>>()?;
    let (mut from, mut to, started) = (source.session()?, target.session()?, Instant::now());
    let mut waits = Vec::new();
    for (nth, id) in (0..).zip(first_id(WRITERS)..first_id(WRITERS) + PROBES) {
        sleep_until(started + PROBE_EVERY * nth);
        from.run(&insert(id))?;
        let (committed, find) = (Instant::now(), format!("SELECT 1 FROM ticks WHERE id = {id}"));
        while to.rows(&find)?.is_empty() {
            ensure!(committed.elapsed() < crate::PATIENCE, "a row never arrived");
            // Polling without a pause would take one of the two cores from the replicator.
            std::thread::sleep(Duration::from_micros(20));
        }
        waits.push(committed.elapsed().as_secs_f64() * 1e3);
    }
    writers.into_iter().try_for_each(Background::finish).map(|()| waits)
}

fn measure(bench: &mut Bench<'_>, engine: Engine) -> Result<()> {
    let stand = bench.stand(&[engine])?;
    let source = stand.create(engine, Side::Source)?;
    let create = |database: &Database| database.run(TABLE).and_then(|()| database.run(MARKER));
    create(&source)?;
    let native = (engine != Engine::Sqlite).then(|| {
        let replica = stand.replica_of(&source)?;
        if engine == Engine::Postgres { create(&replica) } else { Ok(()) }?;
        Native::new(&source, replica, &["ticks", "marker"])
    });
    let native = native.transpose()?;
    let mut course = Course::one_way(&bench.binary, &source, stand.create(engine, Side::Target)?)?;
    let (mut theirs, mut ours) = (Vec::new(), Vec::new());
    for round in 1..=bench.options.rounds {
        if let Some(native) = &native {
            let found = mark(std::slice::from_ref(&source), round)?;
            time_until(&stand, std::slice::from_ref(&native.target), &found, || native.start())?;
            theirs.extend(probe(&source, &native.target, 2 * round)?);
            native.stop()?;
        }
        course.start().and_then(|()| course.nodes.wait())?;
        ours.extend(probe(&source, &course.databases[1], 2 * round + 1)?);
        course.stop_when_caught_up()?;
    }
    compare::equal(&source, &course.databases[1])?;

    course.start().and_then(|()| course.nodes.wait())?;
    let mut used =
        || ["d0", "d1"].map(|name| course.nodes.node(name).ok()?.cpu_seconds()).map(|s| s.unwrap_or(f64::NAN));
    let before = used();
    std::thread::sleep(IDLE);
    let busiest = used().iter().zip(before).map(|(after, before)| after - before).fold(0.0, f64::max);
    let figures = [
        ("native_median_ms", median(theirs.clone())),
        ("native_p99_ms", quantile(theirs.clone(), 0.99)),
        ("median_ms", median(ours.clone())),
        ("p99_ms", quantile(ours.clone(), 0.99)),
        ("times_native", median(ours) / median(theirs)),
        ("idle_cpu_percent", 100.0 * busiest / IDLE.as_secs_f64()),
    ];
    bench.report.add("latency", &format!("{engine:?}"), &figures);
    Ok(())
}

pub(super) fn run(bench: &mut Bench<'_>) -> Result<()> {
    bench.engines().into_iter().try_for_each(|engine| measure(bench, engine))
}
