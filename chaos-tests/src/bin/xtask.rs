//! `cargo xtask`: runs the tests, the soaks and the benchmark, with every server that they need.

use anyhow::{Context, Result};
use clap::Parser;
use std::path::PathBuf;
use std::process::Command;
use trailgate_chaos_tests::database::Engine;
use trailgate_chaos_tests::process::show;
use trailgate_chaos_tests::servers::{self, Installation, MysqlServer, PostgresServer, VERSIONS};
use trailgate_chaos_tests::{bench, chaos, limits, trailgate_binary, workspace};

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Install and start the database servers, and run every test
    Test {
        /// For the test programs, such as a filter on names
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Replicate under random faults, and check that nothing is lost, doubled or torn
    Chaos(chaos::Options),
    /// Put a huge transaction, a huge backlog and a huge value through, and check memory and disk
    Limits,
    /// Drain backlogs, beside the databases' own replication
    Bench(bench::Options),
}

fn cargo(arguments: &[&str]) -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // What `cargo run` sets for this program would make the next Cargo rebuild crates that watch it.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(name);
        }
    }
    cargo.current_dir(workspace()).args(arguments).arg("--locked");
    cargo
}

fn test(arguments: &[String]) -> Result<()> {
    let installations = servers::provide(VERSIONS)?;
    show(&mut cargo(&["build", "--workspace", "--all-targets"]))?;
    let server = PostgresServer::for_tests(installations.last().context("no PostgreSQL")?, "")?;
    let mut tests = cargo(&["test", "--workspace", "--all-targets", "--no-fail-fast"]);
    tests.env("TRAILGATE_TEST_POSTGRES_URL", server.reach.create_database()?.url());
    tests.env(servers::PORT_VARIABLE, server.reach.port.to_string());
    tests.env(servers::INSTALLATIONS_VARIABLE, std::env::join_paths(installations.iter().map(|found| &found.bin))?);
    let mysql_servers = [Engine::Mysql, Engine::Mariadb].map(|engine| {
        let started = servers::provide_mysql(engine)
            .and_then(|()| MysqlServer::for_tests(engine, &["--innodb-buffer-pool-size=256M"]));
        started.with_context(|| format!("this machine has no {engine:?} server, so the tests that need one fail"))
    });
    for server in mysql_servers.iter().flatten() {
        tests.env(servers::mysql_port_variable(server.reach.engine), server.reach.port.to_string());
    }
    // These tests mostly wait on other processes.
    tests.env("RUST_TEST_THREADS", std::env::var("RUST_TEST_THREADS").unwrap_or_else(|_| "4".into()));
    let has_samples = std::env::var_os("TRAILGATE_SAMPLES").is_some();
    let outcome = show(tests.arg("--").args(has_samples.then_some("--include-ignored")).args(arguments));

    for version in VERSIONS.filter(|version| !installations.iter().any(|found| found.version == *version)) {
        println!("LEFT OUT: PostgreSQL {version}, which is not installed. With micromamba on the PATH, it would be.");
    }
    if !has_samples {
        println!(
            "LEFT OUT: the Pagila, Sakila and Chinook tests, because TRAILGATE_SAMPLES is not set. See docs/testing.md."
        );
    }
    for error in mysql_servers.iter().filter_map(|server| server.as_ref().err()) {
        println!("MISSING: {error:#}");
    }
    outcome
}

fn newest_postgres() -> Result<Installation> {
    servers::provide(*VERSIONS.end()..=*VERSIONS.end())?.pop().context("no PostgreSQL")
}

fn release_binary() -> Result<PathBuf> {
    show(&mut cargo(&["build", "--release"]))?;
    trailgate_binary("release")
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Test { arguments } => test(&arguments),
        Task::Chaos(options) => {
            show(&mut cargo(&["build", "--workspace", "--all-targets"]))?;
            chaos::soak(&newest_postgres()?, &options)
        }
        Task::Limits => limits::run(&release_binary()?, &newest_postgres()?),
        Task::Bench(options) => bench::run(release_binary()?, &newest_postgres()?, &options),
    }
}
