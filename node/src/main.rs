//! Trailgate reads committed changes from a database's log and applies them to other databases.
//!
//! ```text
//! database -> capture -> trail -> pump == link ==> collector -> trail -> applier -> database
//!                     the manager on each host starts, restarts and reports the others
//! ```

mod applier;
mod capture;
mod cli;
mod clock;
mod collector;
mod identity;
mod link;
mod load;
mod manager;
mod node;
mod peers;
mod pump;
mod telemetry;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

/// Batches pass between threads, and glibc keeps a heap for each thread, which doubles a node's size under
/// a backlog. It can be told otherwise only as a program starts, so the program starts itself again.
fn share_one_heap() -> std::io::Result<()> {
    // glibc hides its own variable from a program that has been given capabilities, so there is a second.
    const VARIABLES: [&str; 2] = ["MALLOC_ARENA_MAX", "TRAILGATE_HEAPS"];
    let mut arguments = std::env::args_os();
    match (std::env::current_exe(), arguments.next()) {
        (Ok(program), Some(name)) if VARIABLES.iter().all(|variable| std::env::var_os(variable).is_none()) => {
            Err(Command::new(program).arg0(name).args(arguments).envs(VARIABLES.map(|variable| (variable, "1"))).exec())
        }
        _ => Ok(()),
    }
}

fn main() -> ExitCode {
    if cfg!(target_env = "gnu")
        && let Err(error) = share_one_heap()
    {
        eprintln!("error: the program cannot start itself again: {error}; set MALLOC_ARENA_MAX=1 so that it need not");
        return 2.into();
    }
    cli::main()
}
