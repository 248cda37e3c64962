//! How fast a backlog drains, beside the database's own replication in the same run.
//!
//! Both replicators are stopped while the backlog is built, so both drain the very same log. Each is
//! timed from its start until a last marker row shows on its target, and then the tables are compared.

use super::Bench;
use super::course::{Course, MARKER, Timing, mark, time_until};
use super::native::Native;
use super::stand::{Side, Stand, tidy};
use super::workload::Workload;
use crate::database::{Database, Engine};
use anyhow::{Result, ensure};

/// Of IPv4 and TCP.
const HEADER_BYTES: f64 = 52.0;

struct Race<'a> {
    stand: &'a Stand,
    workload: Workload,
    source: &'a Database,
    native: Native,
    course: Course,
}

/// What has crossed loopback so far, less its headers. While native replication runs, that is its link.
fn loopback_bytes() -> Option<f64> {
    let devices = std::fs::read_to_string("/proc/net/dev").ok()?;
    let mut counts = devices.lines().find_map(|line| line.trim().strip_prefix("lo:"))?.split_whitespace();
    let [bytes, packets] = [counts.next()?, counts.next()?].map(|count| count.parse::<f64>().ok());
    Some(bytes? - HEADER_BYTES * packets?)
}

impl<'a> Race<'a> {
    /// Neither replicator has run.
    fn new(bench: &Bench<'_>, stand: &'a Stand, workload: Workload, source: &'a Database) -> Result<Self> {
        let replica = stand.replica_of(source)?;
        if source.engine() == Engine::Postgres {
            workload.create(&replica).and_then(|()| replica.run(MARKER))?;
        }
        let native = Native::new(source, replica, &[workload.tables(), &["marker"]].concat())?;
        let course = Course::one_way(&bench.binary, source, stand.create(source.engine(), Side::Target)?)?;
        Ok(Self { stand, workload, source, native, course })
    }

    fn check(&self, target: &Database) -> Result<()> {
        ensure!(self.workload.digest(self.source)? == self.workload.digest(target)?, "{} differs", target.url());
        tidy(target)
    }

    fn time_native(&self, found: &str) -> Result<Timing> {
        let before = loopback_bytes();
        let timing = time_until(self.stand, std::slice::from_ref(&self.native.target), found, || self.native.start())?;
        let link_bytes = loopback_bytes().zip(before).map_or(f64::NAN, |(after, before)| after - before);
        self.native.stop()?;
        self.check(&self.native.target).map(|()| Timing { link_bytes, ..timing })
    }

    /// Native's timing and ours. Whoever goes second finds the log in the page cache, so they take turns.
    fn time(&mut self, found: &str, round: u64) -> Result<(Timing, Timing)> {
        let first = (round % 2 == 1).then(|| self.time_native(found)).transpose()?;
        let ours = self.course.time(self.stand, found)?;
        self.check(&self.course.databases[1])?;
        let native = first.map_or_else(|| self.time_native(found), Ok)?;
        eprintln!("  round {round}: native {:.2} s, Trailgate {:.2} s", native.seconds, ours.seconds);
        Ok((native, ours))
    }

    fn drain(&mut self, scale: f64, round: u64) -> Result<(Timing, Timing)> {
        self.course.rest().and_then(|()| self.native.rest())?;
        self.workload.build_backlog(self.source, scale, round)?;
        self.time(&mark(std::slice::from_ref(self.source), round)?, round)
    }
}

pub(super) fn run(bench: &mut Bench<'_>, name: &str, engine: Engine, workload: Workload) -> Result<()> {
    let (stand, scale, rounds) = (bench.stand(&[engine])?, bench.options.scale, 1..=bench.options.rounds);
    let source = stand.create(engine, Side::Source)?;
    workload.create(&source).and_then(|()| workload.fill(&source, scale)).and_then(|()| source.run(MARKER))?;
    let found = mark(std::slice::from_ref(&source), 0)?;
    let timings: Result<(Vec<_>, Vec<_>)> = if workload == Workload::Load {
        let load = |round: u64| {
            let mut race = Race::new(bench, &stand, workload, &source)?;
            let timed = race.time("SELECT 1 FROM events WHERE id = 1", round)?;
            race.course.nodes.run(&["teardown", "--yes"])?;
            race.native.remove().map(|()| timed)
        };
        rounds.map(load).collect()
    } else {
        let mut race = Race::new(bench, &stand, workload, &source)?;
        // The first copy, which does not count here.
        race.time(&found, 0)?;
        rounds.map(|round| race.drain(scale, round)).collect()
    };
    let (native, ours) = timings.map(|(native, ours)| (Timing::median(&native), Timing::median(&ours)))?;
    let figures = [
        ("native_seconds", native.seconds),
        ("seconds", ours.seconds),
        ("ratio", native.seconds / ours.seconds),
        ("rows_per_s", workload.rows(scale) as f64 / ours.seconds),
        ("native_link_mb", native.link_bytes / 1e6),
        ("link_mb", ours.link_bytes / 1e6),
        ("native_cpu", native.cpu_seconds.iter().sum()),
    ];
    bench.report.add("race", name, &[&figures[..], &ours.usage()].concat());
    Ok(())
}
