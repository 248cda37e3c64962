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

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // Batches pass between threads, and an allocator that keeps freed memory for the thread that freed it
    // doubles a node's size under a large backlog. This one can be told to give it back at once.
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
    cli::main()
}
