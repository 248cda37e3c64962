//! The version table of a shared table, and the triggers that keep it.
//!
//! Triggers cannot be made within a transaction. So they are made ahead of it, and do nothing until the
//! table's row in `gates` has a floor. Each writer locks that row for sharing, so a transaction that
//! changes it waits for all of them, and keeps them waiting until it ends.

use super::catalog::{self, Attribute, Relation};
use super::connection::Connection;
use super::error::MyResult;
use super::handshake::SQL_MODE;
use super::literal::text;
use super::own_name;
use super::shape::Form;
use super::target::LOCK_TIMEOUTS;
use crate::SharedTable;
use crate::sql::{join, quote};
use crate::versions::{key_columns, place};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::peers::Rule;

/// Tells capture that a trigger is not being dropped behind Trailgate's back.
pub(super) const OWN_STATEMENT: &str = "/* trailgate */";
const EVENTS: [&str; 3] = ["INSERT", "UPDATE", "DELETE"];
const NOW: &str = "timestampdiff(MICROSECOND, '1970-01-01', utc_timestamp(6))";

pub(super) fn version_table(cluster: &str, id: &str) -> String {
    own_name(cluster, &format!("versions_{id}"))
}

fn digest(text: &str) -> String {
    format!("{:08x}", crc32fast::hash(text.as_bytes()))
}

/// The table's triggers, if they are on `table` or that is not given.
fn existing(connection: &mut Connection, cluster: &str, id: &str, table: Option<&str>) -> MyResult<Vec<String>> {
    let on = table.map(|table| format!(" AND event_object_table = {}", text(table))).unwrap_or_default();
    let mut names = connection.column(&format!(
        "SELECT trigger_name FROM information_schema.triggers WHERE event_object_schema = database(){on}"
    ))?;
    names.retain(|name| name.starts_with(&own_name(cluster, id)));
    Ok(names)
}

/// Statements that commit need a session of their own.
fn aside(connection: &Connection) -> MyResult<Connection> {
    let mut aside = connection.another()?;
    aside.run(&format!("SET {LOCK_TIMEOUTS}")).map(|()| aside)
}

fn drop_triggers(connection: &mut Connection, names: &[String]) -> MyResult<()> {
    names.iter().try_for_each(|name| connection.run(&format!("DROP TRIGGER {OWN_STATEMENT} {}", quote(name))))
}

pub(super) fn remove(connection: &mut Connection, cluster: &str, shared: &SharedTable) -> MyResult<()> {
    let (names, mut aside) = (existing(connection, cluster, &shared.id, None)?, aside(connection)?);
    drop_triggers(&mut aside, &names)?;
    let [gates, versions] = [own_name(cluster, "gates"), version_table(cluster, &shared.id)].map(|name| quote(&name));
    aside.run(&format!("DELETE FROM {gates} WHERE id = '{}'; DROP TABLE IF EXISTS {versions}", shared.id))
}

pub(super) struct Triggers<'a> {
    pub relation: &'a Relation,
    pub shared: &'a SharedTable,
    pub cluster: &'a str,
}

impl Triggers<'_> {
    fn attributes(&self, names: &[String]) -> Result<Vec<&Attribute>, Fault> {
        let table = self.relation.table();
        names.iter().map(|name| Ok(&self.relation.columns[place(&table, name)?])).collect()
    }

    /// A rank is kept as text, since no one type holds both every integer and every double.
    fn rank(&self) -> Result<String, Fault> {
        let (name, sign) = match &self.shared.policy.rule {
            Rule::Max(name) => (name, ""),
            Rule::Min(name) => (name, "-"),
            Rule::Latest | Rule::Prefer(_) => return Ok("NULL".into()),
        };
        let column = self.attributes(std::slice::from_ref(name))?[0];
        let value = format!("NEW.{}", quote(&column.name));
        Ok(match column.shape.form {
            Form::Timestamp(_) => format!("{sign}CAST(unix_timestamp({value}) * 1000000 AS SIGNED)"),
            Form::Date | Form::Datetime(_) => format!("{sign}timestampdiff(MICROSECOND, '1970-01-01', {value})"),
            _ => format!(
                "IF({value} = floor({value}) AND abs({value} * 1e0) < 9.2e18, concat({sign}CAST({value} AS DECIMAL(20))), concat({sign}({value} * 1e0)))"
            ),
        })
    }

    fn write(&self, row: &str) -> Result<String, Fault> {
        let (shared, is_gone) = (self.shared, row == "OLD");
        let values = |names: &[String]| {
            self.attributes(names).map(|columns| join(columns, ", ", |column| format!("{row}.{}", quote(&column.name))))
        };
        let is_higher = "\"rank\" IS NULL OR (new_rank * 1e0, CAST(new_rank AS DECIMAL(65))) > (\"rank\" * 1e0, CAST(\"rank\" AS DECIMAL(65)))";
        let (first_rank, next_rank) = match &shared.policy.rule {
            Rule::Prefer(peer) if *peer == shared.peer => ("1", "coalesce(CAST(\"rank\" AS SIGNED), 0) + 1".into()),
            _ if is_gone => ("NULL", "\"rank\"".into()),
            _ => ("new_rank", format!("IF({is_higher}, new_rank, \"rank\")")),
        };
        let totals = (is_gone && !shared.policy.delta.is_empty()).then(|| values(&shared.policy.delta)).transpose()?;
        let totals = totals.map(|totals| format!("concat_ws(',', {totals})"));
        let (peer, deleted) = (text(&shared.peer), u8::from(is_gone));
        Ok(format!(
            "INSERT INTO {} VALUES ({first_rank}, new_micros, {peer}, '', {}, {deleted}, 1, {}) ON DUPLICATE KEY UPDATE \"rank\" = {next_rank}, \
             micros = greatest(new_micros, micros + 1), origin = {peer}, totals = {}, deleted = {deleted}, writes = writes + 1;",
            quote(&version_table(self.cluster, &shared.id)),
            totals.as_deref().unwrap_or("''"),
            values(&shared.key)?,
            totals.as_deref().unwrap_or("totals"),
        ))
    }

    /// In the order of [`EVENTS`], each with a name that changes with it.
    ///
    /// An update that changes nothing fires triggers but logs no row, so it must get no version. The handler
    /// keeps the application's writes working after a column is dropped.
    fn bodies(&self) -> Result<[(String, String); 3], Fault> {
        let is_same = |column: &Attribute| {
            let name = quote(&column.name);
            match column.shape.form {
                Form::Float | Form::Timestamp(_) => {
                    format!("OLD.{name} <=> NEW.{name} AND concat(OLD.{name}) <=> concat(NEW.{name})")
                }
                Form::Geometry(_) => format!("hex(OLD.{name}) <=> hex(NEW.{name})"),
                _ => format!("CAST(OLD.{name} AS BINARY) <=> CAST(NEW.{name} AS BINARY)"),
            }
        };
        let unchanged = join(self.relation.columns.iter().filter(|column| !column.is_generated), " AND ", is_same);
        let same_key = join(self.attributes(&self.shared.key)?, " AND ", |column| {
            format!("OLD.{0} = NEW.{0}", quote(&column.name))
        });
        let (write, bury) = (format!("SET new_rank = {}; {}", self.rank()?, self.write("NEW")?), self.write("OLD")?);
        let update = format!(
            "SET is_same = {unchanged}; IF NOT is_same THEN SET is_same = {same_key}; IF NOT is_same THEN {bury} END IF; {write} END IF;"
        );
        Ok([write, update, bury].map(|work| {
            let body = format!(
                "BEGIN DECLARE new_micros bigint; DECLARE new_rank varbinary(400); DECLARE is_same bool DEFAULT 0; \
                 DECLARE CONTINUE HANDLER FOR 1054, NOT FOUND BEGIN END; \
                 IF NOT (@trailgate_peer <=> {}) THEN \
                 SELECT greatest({NOW}, floor + 1) INTO new_micros FROM {} WHERE id = '{}' LOCK IN SHARE MODE; \
                 IF new_micros IS NOT NULL THEN {work} END IF; END IF; END",
                text(self.cluster),
                quote(&own_name(self.cluster, "gates")),
                self.shared.id
            );
            (own_name(self.cluster, &format!("{}_{}", self.shared.id, digest(&body))), body)
        }))
    }

    /// Its key has the types and collations of the table's.
    fn key_clauses(&self) -> Result<String, Fault> {
        Ok(join(self.attributes(&self.shared.key)?.iter().enumerate(), ", ", |(nth, column)| {
            let collation =
                if column.collation.is_empty() { String::new() } else { format!(" COLLATE {}", column.collation) };
            format!("k{nth} {}{collation} NOT NULL", column.shape.declared())
        }))
    }

    fn has_table(&self, connection: &mut Connection) -> MyResult<bool> {
        let exists = catalog::exists(&version_table(self.cluster, &self.shared.id));
        connection.is_true(&format!("{exists} AND table_comment = '{}'", digest(&self.key_clauses()?)))
    }

    pub fn are_in_place(&self, connection: &mut Connection) -> MyResult<bool> {
        let Ok(bodies) = self.bodies() else { return Ok(false) };
        let names = existing(connection, self.cluster, &self.shared.id, Some(&self.relation.name.name))?;
        Ok(names.len() == bodies.len()
            && bodies.iter().all(|(name, _)| names.contains(name))
            && self.has_table(connection)?)
    }

    /// The open transaction of `connection` must not have touched the table, unless all is in place.
    pub fn install(&self, connection: &mut Connection) -> MyResult<()> {
        if self.are_in_place(connection)? {
            return Ok(());
        }
        let (cluster, id, table, mut aside) =
            (self.cluster, &self.shared.id, quote(&self.relation.name.name), aside(connection)?);
        let [gates, versions] = [own_name(cluster, "gates"), version_table(cluster, id)].map(|name| quote(&name));
        aside.run(&format!(
            "CREATE TABLE IF NOT EXISTS {gates} (id varbinary(16) PRIMARY KEY, floor bigint); \
             INSERT INTO {gates} SELECT '{id}', NULL FROM DUAL WHERE NOT EXISTS (SELECT 1 FROM {gates} WHERE id = '{id}')"
        ))?;
        let is_moved = existing(connection, cluster, id, None)?
            != existing(connection, cluster, id, Some(&self.relation.name.name))?;
        if is_moved || !self.has_table(connection)? {
            drop_triggers(&mut aside, &existing(connection, cluster, id, None)?)?;
            let key = self.key_clauses()?;
            aside.run(&format!(
                "DROP TABLE IF EXISTS {versions}; CREATE TABLE {versions} (\"rank\" varchar(400), micros bigint, origin varchar(200) DEFAULT '', \
                 seen varchar(4000) DEFAULT '', totals varchar(8000) DEFAULT '', deleted smallint DEFAULT 0, writes bigint, {key}, \
                 PRIMARY KEY ({}), KEY (deleted)) CHARACTER SET ascii COMMENT '{}'",
                key_columns(self.shared.key.len()),
                digest(&key)
            ))?;
        }
        // Locked, so that no write comes between the old triggers and the new. A trigger keeps the mode that
        // it was made in, and one that is not strict cannot fail the application's write.
        let old = existing(connection, cluster, id, None)?;
        aside.run(&format!(
            "SET sql_mode = '{}'; LOCK TABLES {table} WRITE",
            SQL_MODE.replace("STRICT_ALL_TABLES,", "")
        ))?;
        let bodies = self.bodies()?;
        for (event, (name, body)) in EVENTS.iter().zip(&bodies).filter(|(_, (name, _))| !old.contains(name)) {
            aside.run(&format!("CREATE TRIGGER {} AFTER {event} ON {table} FOR EACH ROW {body}", quote(name)))?;
        }
        drop_triggers(
            &mut aside,
            &old.into_iter().filter(|old| bodies.iter().all(|(name, _)| name != old)).collect::<Vec<_>>(),
        )?;
        aside.run("UNLOCK TABLES")
    }
}
