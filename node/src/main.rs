//! Trailgate reads committed changes from a database's log and applies them to other databases.
//!
//! ```text
//! database -> capture -> trail -> pump == link ==> collector -> trail -> applier -> database
//!                     the manager on each host starts, restarts and reports the others
//! ```

mod applier;
mod capture;
mod cli;
mod collector;
mod identity;
mod link;
mod load;
mod manager;
mod node;
mod pump;
mod telemetry;

fn main() -> std::process::ExitCode {
    cli::main()
}
