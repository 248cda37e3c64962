//! The command line.

mod check;
mod conflicts;
mod control;
mod demo;
mod errors;
mod files;
mod host;
mod misfits;
mod progress;
mod replicate;
mod resync;
mod retire;
mod run;
mod skip;
mod status;
mod teardown;
mod wait;

use clap::{Args, Parser, Subcommand};
use host::Host;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use trailgate_config::ConfigError;
use trailgate_protocol::fault::Fault;

/// Replicates committed changes between databases, exactly once and in whole transactions.
#[derive(Parser)]
#[command(
    name = "trailgate",
    version,
    after_help = "Exit status: 0 for success, 1 for a finding, 2 for wrong usage or set-up."
)]
struct Cli {
    /// The cluster file
    #[arg(long, global = true, value_name = "FILE", default_value = "cluster.toml")]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run real nodes on SQLite files, crash them, and prove that the copies match
    Demo(demo::Options),
    /// Copy one database to another and follow its changes, with no cluster file
    Replicate(replicate::Options),
    /// Write a cluster file to start from
    Init,
    /// Write the cluster's authority and any missing certificates into certs/
    Certs,
    /// List every wrong setting, grant or table, and change nothing
    Check(check::Options),
    /// Run a node in the foreground, and set up its databases
    Run {
        /// The node to run; by default, all of them
        #[arg(long, value_name = "NAME")]
        node: Option<String>,
    },
    /// Show the state, position and last error of every actor
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Return once every target holds all that was committed before now
    Wait(wait::Options),
    /// Start routes, or one actor of theirs
    Start(control::Start),
    /// Stop routes, or one actor of theirs, also across restarts
    Stop(control::Actors),
    /// Copy a flow's tables again, replacing the target's rows
    Resync(resync::Options),
    /// List, retry or discard the changes that are parked
    Errors(errors::Options),
    /// Show the transaction at which a route has stopped, and pass over it
    Skip(skip::Options),
    /// Show the conflicts between peers, with both rows and the winner
    Conflicts(conflicts::Options),
    /// Go on without a database that is lost for good
    Retire(retire::Options),
    /// Remove Trailgate's slots, publications, triggers, tables and trails
    Teardown(teardown::Options),
}

#[derive(Args, Default)]
struct Routes {
    /// The flow; by default, all of them
    flow: Option<String>,
    /// Only its routes from this database
    #[arg(long, value_name = "DATABASE")]
    from: Option<String>,
    /// Only its routes to this database
    #[arg(long, value_name = "DATABASE")]
    to: Option<String>,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    /// Exit status 1.
    #[error("{0}")]
    Finding(String),
    /// Exit status 2.
    #[error("{0}")]
    Usage(String),
    /// The command has said all there is to say.
    #[error("")]
    Reported(u8),
}

type Outcome<T = ()> = Result<T, Failure>;

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Self {
        Self::Usage(error.to_string())
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        if fault.is_transient() { Self::Finding(fault.to_string()) } else { Self::Usage(fault.to_string()) }
    }
}

/// Prints a line. A reader that has gone, as `head` does, is no error.
fn say(line: impl std::fmt::Display) {
    let _ = crate::telemetry::BARS.suspend(|| writeln!(std::io::stdout(), "{line}"));
}

fn confirm(question: &str, is_given: bool) -> Outcome {
    if is_given {
        return Ok(());
    }
    if !std::io::stdin().is_terminal() {
        return Err(Failure::Usage(format!("{question}\nThere is no terminal to ask on: pass --yes to go ahead.")));
    }
    eprint!("{question} Go ahead? [y/N] ");
    match std::io::stdin().lines().next() {
        Some(Ok(answer)) if ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) => Ok(()),
        _ => Err(Failure::Finding("nothing was done".into())),
    }
}

async fn dispatch(Cli { config, command }: Cli) -> Outcome {
    let host = || Host::read(&config);
    match command {
        Command::Demo(options) => demo::run(&options).await,
        Command::Replicate(options) => replicate::run(options).await,
        Command::Init => files::init(&config),
        Command::Certs => files::certs(&host()?),
        Command::Check(options) => check::run(&host()?, &options),
        Command::Run { node } => run::run(&host()?, node).await,
        Command::Status { json } => status::run(&host()?, json).await,
        Command::Wait(options) => wait::run(&host()?, &options).await,
        Command::Start(actors) => control::start(&host()?, &actors).await,
        Command::Stop(actors) => control::stop(&host()?, &actors).await,
        Command::Resync(options) => resync::run(&host()?, &options).await,
        Command::Errors(options) => errors::run(&host()?, options).await,
        Command::Skip(options) => skip::run(&host()?, &options).await,
        Command::Conflicts(options) => conflicts::run(&host()?, &options).await,
        Command::Retire(options) => retire::run(&host()?, &options).await,
        Command::Teardown(options) => teardown::run(&host()?, &options).await,
    }
}

pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if !error.use_stderr() => error.exit(),
        Err(error) => {
            // The complaint repeats the argument at fault, which may hold a password.
            let urls = std::env::args_os()
                .skip(1)
                .map(|word| word.to_string_lossy().into_owned())
                .filter(|word| word.contains("://"));
            let urls: Vec<String> = urls
                .flat_map(|word| {
                    [
                        word.clone(),
                        word.split_once('=')
                            .filter(|_| word.starts_with('-'))
                            .map_or(word.clone(), |(_, url)| url.into()),
                    ]
                })
                .collect();
            eprint!("{}", urls.iter().fold(error.to_string(), |text, url| text.replace(url, "<URL>")));
            return 2.into();
        }
    };
    let _telemetry = crate::telemetry::start(match cli.command {
        Command::Run { .. } => "info",
        _ => "warn",
    });
    let system = actix::System::new();
    let outcome = system.block_on(dispatch(cli));
    // Dropping the runtime would wait for any thread that is still blocked on a database.
    std::mem::forget(system);
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure::Reported(status)) => status.into(),
        Err(failure) => {
            eprintln!("error: {failure}");
            if matches!(failure, Failure::Finding(_)) { 1 } else { 2 }.into()
        }
    }
}
