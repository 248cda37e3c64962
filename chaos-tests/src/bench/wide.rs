//! Work that has no native peer: every pair of engines, and tables of many shapes.

use super::Bench;
use super::course::{Course, MARKER, Timing, mark};
use super::shapes::{self, Shape};
use super::stand::{Side, Stand};
use super::workload::Workload;
use crate::database::Engine;
use anyhow::Result;

/// The time of a first copy, and of a backlog.
pub type Times = (f64, Timing);

/// Times something at `size` and at ten times that.
pub(super) fn at_two_sizes(
    bench: &mut Bench<'_>,
    [benchmark, name]: [&str; 2],
    size: u64,
    time: impl Fn(&Bench<'_>, u64) -> Result<Times>,
) -> Result<()> {
    let size = bench.scaled(size);
    let [(small_load, small), (load, large)] = [time(bench, size)?, time(bench, 10 * size)?];
    let figures = [
        ("rows", 10.0 * size as f64),
        ("load_seconds", load),
        ("load_growth", load / small_load),
        ("seconds", large.seconds),
        ("growth", large.seconds / small.seconds),
        ("rows_per_s", 10.0 * size as f64 / large.seconds),
        ("link_mb", large.link_bytes / 1e6),
    ];
    bench.report.add(benchmark, name, &[&figures[..], &large.usage()].concat());
    Ok(())
}

/// Loads, and then for each round has `write` build a backlog, mark its end, and say how to find that.
pub(super) fn drain(
    bench: &Bench<'_>,
    stand: &Stand,
    mut course: Course,
    write: impl Fn(&mut Course, u64) -> Result<String>,
) -> Result<Times> {
    let (load, mut timings) = (course.load()?, Vec::new());
    for round in 1..=bench.options.rounds {
        course.rest()?;
        let found = write(&mut course, round)?;
        timings.push(course.time(stand, &found)?);
    }
    course.compare().map(|()| (load, Timing::median(&timings)))
}

fn time_shape(bench: &Bench<'_>, stand: &Stand, engine: Engine, shape: &Shape, size: u64) -> Result<Times> {
    let source = stand.create(engine, Side::Source)?;
    shape.create(&source, size).and_then(|()| source.run(MARKER))?;
    let course = Course::one_way(&bench.binary, &source, stand.create(engine, Side::Target)?)?;
    drain(bench, stand, course, |course, round| {
        shape.write(&source, size, round, "true").and_then(|()| mark(&course.databases[..1], round))
    })
}

pub(super) fn shapes(bench: &mut Bench<'_>) -> Result<()> {
    for engine in bench.engines() {
        let stand = bench.stand(&[engine])?;
        for shape in shapes::all(engine).iter().filter(|shape| shape.name.contains(&bench.options.only)) {
            let time = |bench: &Bench<'_>, size: u64| time_shape(bench, &stand, engine, shape, size);
            at_two_sizes(bench, ["shapes", &format!("{engine:?}, {}", shape.name)], shape.size, time)?;
        }
    }
    Ok(())
}

/// One source's backlog is drained into each engine in turn.
fn time_source(bench: &Bench<'_>, stand: &Stand, engine: Engine, scale: f64) -> Result<Vec<Timing>> {
    let (source, workload) = (stand.create(engine, Side::Source)?, Workload::Writes);
    workload.create(&source).and_then(|()| workload.fill(&source, scale)).and_then(|()| source.run(MARKER))?;
    let mut courses = Vec::new();
    for target in bench.engines() {
        let mut course = Course::one_way(&bench.binary, &source, stand.create(target, Side::Target)?)?;
        course.load()?;
        courses.push((course, Vec::new()));
    }
    for round in 1..=bench.options.rounds {
        courses.iter_mut().try_for_each(|(course, _)| course.rest())?;
        workload.build_backlog(&source, scale, round)?;
        let found = mark(std::slice::from_ref(&source), round)?;
        for (course, timings) in &mut courses {
            timings.push(course.time(stand, &found)?);
        }
    }
    courses.iter().map(|(course, timings)| course.compare().map(|()| Timing::median(timings))).collect()
}

pub(super) fn pairs(bench: &mut Bench<'_>) -> Result<()> {
    let (engines, scale) = (bench.engines(), bench.options.scale);
    let stand = bench.stand(&engines)?;
    let time = |scale: f64| engines.iter().map(|&source| time_source(bench, &stand, source, scale)).collect();
    let [small, large]: [Result<Vec<_>>; 2] = [scale / 10.0, scale].map(time);
    let (small, large) = (small?, large?);
    for (to, target) in engines.iter().enumerate() {
        for (from, source) in engines.iter().enumerate() {
            let timing = large[from][to];
            let figures = [
                ("seconds", timing.seconds),
                ("growth", timing.seconds / small[from][to].seconds),
                ("rows_per_s", Workload::Writes.rows(scale) as f64 / timing.seconds),
                ("percent_of_same_engine", 100.0 * large[to][to].seconds / timing.seconds),
            ];
            bench.report.add("pairs", &format!("{source:?} to {target:?}"), &[&figures[..], &timing.usage()].concat());
        }
    }
    Ok(())
}
