//! `init` and `certs`.

use super::{Failure, Host, Outcome, say};
use std::io::{ErrorKind, Write};
use std::path::Path;

pub(super) fn init(path: &Path) -> Outcome {
    let written =
        std::fs::File::create_new(path).and_then(|mut file| file.write_all(trailgate_config::STARTER.as_bytes()));
    written.map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => {
            Failure::Usage(format!("{} is already there; edit it, or name another file with --config", path.display()))
        }
        _ => Failure::Usage(format!("cannot write {}: {error}", path.display())),
    })?;
    say(format_args!("Wrote {}. Put your databases' URLs in it, and then:", path.display()));
    say("  trailgate certs\n  trailgate check\n  trailgate run");
    Ok(())
}

pub(super) fn certs(host: &Host) -> Outcome {
    let written = crate::identity::write_missing(&host.cluster)?;
    written.iter().for_each(|path| say(format_args!("wrote {}", path.display())));
    say(match written.is_empty() {
        true => "Every certificate is already there.",
        false => {
            "A node's host needs ca.crt and that node's two files. Commands need ca.crt and the operator's two.\n\
             Keep ca.key private: it is needed only to add a node."
        }
    });
    Ok(())
}
