//! Which privileges the user lacks, and the statements that give them.

use super::connection::Connection;
use super::error::MyResult;
use super::literal::text;
use trailgate_protocol::fault::Fault;
use wildmatch::WildMatchPattern;

/// `server` must be held on every database, and `database` on the connection's.
pub(super) fn lacking(connection: &mut Connection, server: &[&str], database: &[&str]) -> MyResult<Vec<Fault>> {
    let (grants, [user]) = (connection.column("SHOW GRANTS")?, connection.row("SELECT current_user()")?);
    let (name, host) = user.rsplit_once('@').unwrap_or((&user, "%"));
    let holds = |privilege: &str, is_global: bool| {
        grants.iter().filter_map(|grant| grant.strip_prefix("GRANT ")?.split_once(".* TO ")?.0.split_once(" ON ")).any(
            |(list, on)| {
                let pattern = WildMatchPattern::<'%', '_'>::new(&on.trim_matches(['"', '`']).replace('\\', ""));
                // MariaDB's own name for it.
                let list = list.replace("BINLOG MONITOR", "REPLICATION CLIENT");
                (on == "*" || (!is_global && pattern.matches(&connection.database)))
                    && list.split(", ").any(|held| held == privilege || held == "ALL PRIVILEGES")
            },
        )
    };
    let lacks = |(wanted, on, is_global): (&[&str], String, bool)| {
        let missing =
            wanted.iter().copied().filter(|privilege| !holds(privilege, is_global)).collect::<Vec<_>>().join(", ");
        let remedy = format!("run GRANT {missing} ON {on}.* TO {}@{}", text(name), text(host));
        (!missing.is_empty()).then(|| Fault::definite("the user lacks privileges").remedy(remedy))
    };
    let own = format!("`{}`", connection.database.replace('`', "``"));
    Ok([(server, "*".into(), true), (database, own, false)].into_iter().filter_map(lacks).collect())
}
