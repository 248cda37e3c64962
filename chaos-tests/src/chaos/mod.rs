//! Replication under faults: real nodes and real databases, on a schedule that a seed decides.
//!
//! A round puts the route in a phase, injects one fault while applications write, heals it, and then
//! requires the target to catch up and equal the source. A soak goes through every fault in every
//! phase, in shuffled order, over and over.

mod disk;
mod fault;
mod inject;
pub mod peers;
mod server;
mod stage;
pub mod traffic;

pub use fault::{Fault, Link, Phase, Side};
pub use stage::Stage;

use crate::database::Engine;
use crate::servers::{self, Installation};
use anyhow::Result;
use std::time::{Duration, Instant};

/// Fresh databases after this many rounds keep the tables quick to compare.
const ROUNDS_PER_STAGE: usize = 15;

#[derive(clap::Args)]
pub struct Options {
    /// Decides the schedule, the applications' statements and the proxies; by default, random
    #[arg(long)]
    seed: Option<u64>,
    #[arg(long, default_value_t = 10.0)]
    minutes: f64,
    #[arg(long, default_value = "postgres")]
    source: Engine,
    /// By default, the source's engine
    #[arg(long)]
    target: Option<Engine>,
    /// Only the faults whose names contain this
    #[arg(long, default_value = "")]
    only: String,
    /// Three peers that all write, instead of one source and one target: two PostgreSQL, and one of this engine
    #[arg(long, num_args = 0..=1, default_missing_value = "sqlite", conflicts_with_all = ["source", "target", "only"])]
    peers: Option<Engine>,
}

/// Plays `schedule` on a fresh stage, for as long as `go_on` says. Returns how many rounds that was.
pub fn play(
    installation: &Installation,
    engines: [Engine; 2],
    seed: u64,
    schedule: &[(Fault, Phase)],
    go_on: impl Fn() -> bool,
) -> Result<usize> {
    let (mut stage, mut played) = (Stage::new(installation, engines, seed)?, Vec::new());
    let outcome = stage.open().and_then(|()| {
        schedule.iter().take_while(|_| go_on()).try_for_each(|(fault, phase)| {
            let started = Instant::now();
            played.push(format!("{fault:?} during {phase:?}"));
            let ending = stage.round(*fault, *phase)?;
            println!("{fault:?} during {phase:?}: {ending} in {:.1?}", started.elapsed());
            Ok(())
        })
    });
    outcome.map(|()| played.len()).map_err(|error| {
        let folder = stage.cluster.keep().display();
        error.context(format!(
            "{engines:?} failed in the last round of:\n  {}\nThe nodes' logs and trails are in {folder}",
            played.join("\n  ")
        ))
    })
}

pub fn soak(installation: &Installation, options: &Options) -> Result<()> {
    let (seed, engines) = (
        options.seed.unwrap_or_else(|| fastrand::u64(..1 << 32)),
        [options.source, options.target.unwrap_or(options.source)],
    );
    engines
        .into_iter()
        .chain(options.peers)
        .filter(|engine| engine.is_mysql_family())
        .try_for_each(servers::provide_mysql)?;
    let (mut random, mut rounds) = (fastrand::Rng::with_seed(seed), 0);
    let deadline = Instant::now() + Duration::try_from_secs_f64(options.minutes * 60.0)?;
    if let Some(engine) = options.peers {
        println!("chaos on three peers with seed {seed}");
        let rounds = peers::play(installation, engine, seed, |_| Instant::now() < deadline)?;
        println!(
            "{rounds} rounds with seed {seed}: the peers ended identical each time, with exact sums, and fell silent"
        );
        return Ok(());
    }
    let mut schedule = Fault::every_round(engines);
    schedule.retain(|(fault, _)| format!("{fault:?}").contains(&options.only));
    anyhow::ensure!(!schedule.is_empty(), "no fault has {:?} in its name", options.only);
    println!("chaos on {engines:?} with seed {seed}: {} kinds of round", schedule.len());
    while Instant::now() < deadline {
        random.shuffle(&mut schedule);
        for part in schedule.chunks(ROUNDS_PER_STAGE).take_while(|_| Instant::now() < deadline) {
            let played = play(installation, engines, random.u64(..), part, || Instant::now() < deadline);
            rounds +=
                played.map_err(|error| error.context(format!("to play this schedule again, pass --seed {seed}")))?;
        }
    }
    println!("{rounds} rounds with seed {seed}: nothing was lost, doubled or torn");
    Ok(())
}
