//! What a filter and computed columns cost, and what parking bad rows does, on the tpcb backlog.

use super::Bench;
use super::course::{Course, MARKER, Timing, mark};
use super::stand::Side;
use super::workload::Workload;
use crate::database::Engine::Postgres;
use anyhow::{Result, ensure};

/// Every row of the largest table passes the filter, so that the target has no less to do.
const MAPPED: &str = "[flows.main.table.pgbench_accounts]\nwhere = 'aid > 0 AND bid BETWEEN 1 AND 1000'\n\
    set = { cents = 'abalance * 100', side = \"CASE WHEN abalance < 0 THEN 'debit' ELSE 'credit' END\" }";
/// Each transaction has four rows, so one in 2,500 of these is one in 10,000 of all.
const BAD: &str = "delta % 2500 = 7 OR delta % 2500 = -2493";
const CASES: [(&str, &str); 3] =
    [("no rules", ""), ("a filter and two computed columns", MAPPED), ("1 bad row in 10,000", "on_error = 'park'")];

pub(super) fn run(bench: &mut Bench<'_>) -> Result<()> {
    let (stand, workload, scale) = (bench.stand(&[Postgres])?, Workload::Tpcb, bench.options.scale);
    let source = stand.create(Postgres, Side::Source)?;
    workload.create(&source).and_then(|()| workload.fill(&source, scale)).and_then(|()| source.run(MARKER))?;
    for (name, rules) in CASES {
        // They run one after another, since a filter changes what the source logs.
        source.run("TRUNCATE pgbench_history, marker")?;
        let (target, parks) = (stand.create(Postgres, Side::Target)?, rules.contains("park"));
        let mut course = Course::new(
            &bench.binary,
            vec![source.clone(), target.clone()],
            &format!("from = 'd0'\nto = 'd1'\n{rules}"),
            None,
        )?;
        course.load()?;
        target.run(&if parks {
            format!("ALTER TABLE pgbench_history ADD CHECK (NOT ({BAD}))")
        } else {
            String::new()
        })?;
        let mut timings = Vec::new();
        for round in 1..=bench.options.rounds {
            course.rest()?;
            workload.build_backlog(&source, scale, round)?;
            timings.push(course.time(&stand, &mark(std::slice::from_ref(&source), round)?)?);
        }
        let sums = format!(
            "SELECT count(*), sum(delta), (SELECT sum(abalance * aid::bigint) FROM pgbench_accounts) FROM pgbench_history WHERE NOT ({parks} AND ({BAD}))"
        );
        ensure!(source.show(&sums)? == target.show(&sums)?, "the target differs");
        let parked = if parks { target.number("SELECT count(*) FROM trailgate.parked")? } else { 0 };
        course.nodes.run(&["teardown", "--yes"])?;
        let timing = Timing::median(&timings);
        let figures = [
            ("seconds", timing.seconds),
            ("rows_per_s", workload.rows(scale) as f64 / timing.seconds),
            ("parked_per_round", parked as f64 / bench.options.rounds as f64),
        ];
        bench.report.add("rules", name, &[&figures[..], &timing.usage()].concat());
    }
    Ok(())
}
