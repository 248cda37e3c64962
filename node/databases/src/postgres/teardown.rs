//! Removes one cluster's objects, and the shared ones if no other cluster is left.

use super::capture_name;
use super::connection::{Connection, Purpose};
use super::error::PgResult;
use super::setup::Setup;
use crate::net::Endpoint;
use crate::{Cancel, SourceScope};
use std::sync::Arc;

/// A table that is still in some publication keeps its identity, or the application's updates would fail.
const RESTORE_IDENTITIES: &str = "
WITH unpublished AS (
    DELETE FROM trailgate.replica_identities WHERE table_oid NOT IN
        (SELECT c.oid FROM pg_publication_tables JOIN pg_namespace n ON nspname = schemaname
         JOIN pg_class c ON (relname, relnamespace) = (tablename, n.oid))
    RETURNING *)
SELECT format('ALTER TABLE %s REPLICA IDENTITY %s', oid::regclass, CASE WHEN original = 'NOTHING' OR EXISTS (
    SELECT FROM pg_index JOIN pg_class x ON x.oid = indexrelid WHERE indrelid = table_oid AND original = format('USING INDEX %I', x.relname))
    THEN original ELSE 'DEFAULT' END)
FROM unpublished JOIN pg_class ON oid = table_oid WHERE relreplident = 'f'";

const PEER_TABLES: [&str; 4] = ["peers", "shared_tables", "conflicts", "conflict_totals"];

pub(super) fn run(endpoint: &Arc<Endpoint>, cluster: &str, database: &str) -> PgResult<bool> {
    let mut connection = Connection::open(endpoint, Purpose::Queries, &Cancel::default())?;
    let name = capture_name(cluster, database);
    let scope = SourceScope::of_no_tables(cluster, database);
    Setup { connection: &mut connection, scope: &scope, name: &name }.drop_slot()?;
    connection.run("SET lock_timeout = '1500ms'")?;
    connection.exclusively(|connection| {
        let has = |connection: &mut Connection, table: &str| {
            connection.is_true("SELECT to_regclass('trailgate.' || $1) IS NOT NULL", &[table])
        };
        let mut found = 0;
        connection.run(&format!("DROP PUBLICATION IF EXISTS {name}"))?;
        if has(connection, "peers")? {
            let shared = Setup { connection, scope: &scope, name: &name }.shared_tables()?;
            shared.iter().try_for_each(|table| super::version_triggers::remove(connection, table))?;
            for table in PEER_TABLES {
                found +=
                    connection.execute(&format!("DELETE FROM trailgate.{table} WHERE cluster = $1"), &[cluster])?.1;
            }
            if !connection.is_true("SELECT EXISTS (SELECT FROM trailgate.peers)", &[])? {
                connection.run(&format!(
                    "DROP TABLE IF EXISTS trailgate.sequences, trailgate.{}",
                    PEER_TABLES.join(", trailgate.")
                ))?;
            }
        }
        if has(connection, "captures")? {
            for sql in connection.run(RESTORE_IDENTITIES)?.iter().flatten().flatten() {
                connection.run(sql)?;
            }
            connection.execute("DELETE FROM trailgate.captured_tables WHERE capture = $1", &[&name])?;
            connection.execute("DELETE FROM trailgate.partitions WHERE capture = $1", &[&name])?;
            found += connection.execute("DELETE FROM trailgate.captures WHERE name = $1", &[&name])?.1;
            if !connection.is_true("SELECT EXISTS (SELECT FROM trailgate.captures)", &[])? {
                connection.run(
                    "DROP TABLE trailgate.captures, trailgate.captured_tables, trailgate.partitions, \
                     trailgate.replica_identities, trailgate.notices",
                )?;
            }
        }
        if has(connection, "parked")? {
            connection.execute("DELETE FROM trailgate.parked WHERE cluster = $1", &[cluster])?;
        }
        if has(connection, "checkpoints")? {
            connection.execute("DELETE FROM trailgate.loaded_tables WHERE cluster = $1", &[cluster])?;
            found += connection.execute("DELETE FROM trailgate.checkpoints WHERE cluster = $1", &[cluster])?.1;
            let in_use =
                "SELECT EXISTS (SELECT FROM trailgate.checkpoints) OR EXISTS (SELECT FROM trailgate.loaded_tables)";
            if !connection.is_true(in_use, &[])? {
                connection
                    .run("DROP TABLE IF EXISTS trailgate.checkpoints, trailgate.loaded_tables, trailgate.parked")?;
            }
        }
        let is_empty = "SELECT NOT EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass \
                        AND refobjid = to_regnamespace('trailgate'))";
        if connection.is_true(is_empty, &[])? {
            connection.run("DROP SCHEMA IF EXISTS trailgate")?;
        }
        Ok(found > 0)
    })
}
