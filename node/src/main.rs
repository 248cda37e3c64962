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
mod peers;
mod pump;
mod telemetry;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

/// Batches pass between threads, and glibc keeps a heap for each thread, which doubles a node's size under
/// a backlog. It can be told otherwise only as a program starts, so the program starts itself again.
fn share_one_heap() {
    const HEAPS: &str = "MALLOC_ARENA_MAX";
    let mut arguments = std::env::args_os();
    if let (None, Ok(program), Some(name)) = (std::env::var_os(HEAPS), std::env::current_exe(), arguments.next()) {
        // This returns only if it fails, and then the node is merely larger.
        let _ = Command::new(program).arg0(name).args(arguments).env(HEAPS, "1").exec();
    }
}

fn main() -> ExitCode {
    if cfg!(target_env = "gnu") {
        share_one_heap();
    }
    cli::main()
}
