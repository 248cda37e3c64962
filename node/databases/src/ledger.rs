//! The applier's checkpoint: one row in the target, moved in the same transaction as the data.
//!
//! The move is conditional on the row's previous value. Were it not, an applier that was paused while
//! its replacement ran would wake and apply the same batch a second time. The record of each table's
//! load is fenced in the same way.

use crate::TargetScope;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::{Bookmark, Checkpoint, History, Position, Stamp};
use trailgate_protocol::schema::{Table, TableName};

const FORMAT_VERSION: &str = "1";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Progress {
    pub checkpoint: Option<Checkpoint>,
    pub tables: Vec<LoadedTable>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LoadedTable {
    /// The source's table, as it was when loaded.
    pub table: Table,
    /// The load holds its changes up to here. `None` when it is to be copied again.
    pub position: Option<Position>,
}

/// What a target remembers of one route. Writes belong to the caller's transaction.
pub trait Ledger {
    /// Changes nothing, and is empty where nothing has been set up.
    fn progress(&mut self) -> Result<Progress, Fault>;
    fn move_checkpoint(&mut self, from: Option<&Checkpoint>, to: &Checkpoint) -> Result<(), Fault>;
    fn drop_checkpoint(&mut self) -> Result<(), Fault>;
    /// Fails if another applier has recorded a load of this table first.
    fn record_load(&mut self, table: &Table, position: &Position) -> Result<(), Fault>;
    fn mark_for_reload(&mut self, table: &Table) -> Result<(), Fault>;
    fn forget_table(&mut self, table: &TableName) -> Result<(), Fault>;
    /// Every route of the cluster that has a checkpoint here.
    fn routes(&mut self) -> Result<Vec<String>, Fault>;
    /// The ledger of another route into this database, in the same transaction.
    fn of_route(&mut self, route: &str) -> Box<dyn Ledger + '_>;
}

pub type TextRow = Vec<Option<String>>;

/// What an SQL engine provides to get a [`Ledger`]. Parameters are `$1`, `$2`, ... in order of first use.
pub(crate) trait LedgerSql {
    fn scope(&self) -> &TargetScope;
    /// The quoted name of one of Trailgate's own tables.
    fn own_table(&self, name: &str) -> String;
    fn has_own_table(&mut self, name: &str) -> Result<bool, Fault>;
    fn select(&mut self, sql: &str, parameters: &[&str]) -> Result<Vec<TextRow>, Fault>;
    fn change(&mut self, sql: &str, parameters: &[&str]) -> Result<u64, Fault>;

    /// Inserts one row, unless its key is taken.
    fn insert_new(&mut self, sql: &str, parameters: &[&str]) -> Result<u64, Fault> {
        self.change(&format!("{sql} ON CONFLICT DO NOTHING"), parameters)
    }

    /// The types of a name, which may be part of a key, and of any other text.
    fn text_types(&self) -> [&'static str; 2] {
        ["text"; 2]
    }

    /// Ends an UPDATE or a DELETE, so that it takes at most `count` of the rows that meet `condition`.
    fn some_of(&self, table: &str, key: &str, condition: &str, count: u32) -> String {
        format!("{condition} AND ({key}) IN (SELECT {key} FROM {table} WHERE {condition} LIMIT {count})")
    }

    /// For triggers that cannot read the floor from the member's row.
    fn floor_raised(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}

struct OtherRoute<'a>(TargetScope, &'a mut dyn LedgerSql);

impl LedgerSql for OtherRoute<'_> {
    fn scope(&self) -> &TargetScope {
        &self.0
    }

    fn own_table(&self, name: &str) -> String {
        self.1.own_table(name)
    }

    fn has_own_table(&mut self, name: &str) -> Result<bool, Fault> {
        self.1.has_own_table(name)
    }

    fn select(&mut self, sql: &str, parameters: &[&str]) -> Result<Vec<TextRow>, Fault> {
        self.1.select(sql, parameters)
    }

    fn change(&mut self, sql: &str, parameters: &[&str]) -> Result<u64, Fault> {
        self.1.change(sql, parameters)
    }

    fn insert_new(&mut self, sql: &str, parameters: &[&str]) -> Result<u64, Fault> {
        self.1.insert_new(sql, parameters)
    }
}

/// The statements for those of Trailgate's tables that the route needs and the target lacks.
pub(crate) fn missing_tables(target: &mut impl LedgerSql) -> Result<Vec<String>, Fault> {
    let mut statements = Vec::new();
    if !target.has_own_table("loaded_tables")? {
        statements.extend(create_statements(target));
    }
    if target.scope().parks && !target.has_own_table("parked")? {
        statements.push(crate::parking::create_statement(target));
    }
    if target.scope().group.is_some() && !target.has_own_table("conflict_totals")? {
        statements.extend(crate::roster::create_statements(target));
        statements.extend(crate::conflicts::create_statements(target));
    }
    Ok(statements)
}

fn create_statements(target: &impl LedgerSql) -> [String; 2] {
    let [name, text] = target.text_types();
    let create = |table: &str, rest: String| {
        let table = target.own_table(table);
        format!(
            "CREATE TABLE IF NOT EXISTS {table} (cluster {name} NOT NULL, route {name} NOT NULL, format {name} NOT NULL, {rest})"
        )
    };
    [
        create(
            "checkpoints",
            format!(
                "history {name} NOT NULL, position {text} NOT NULL, last_at {text} NOT NULL, \
             last_unix_micros {name} NOT NULL, PRIMARY KEY (cluster, route)"
            ),
        ),
        create(
            "loaded_tables",
            format!(
                "schema_name {name} NOT NULL, table_name {name} NOT NULL, position {text}, description {text} NOT NULL, \
             PRIMARY KEY (cluster, route, schema_name, table_name)"
            ),
        ),
    ]
}

pub(crate) fn unreadable_record() -> Fault {
    Fault::definite("one of Trailgate's own tables holds a row that this release cannot read")
        .remedy("upgrade Trailgate on this host, or start over with `trailgate teardown`")
}

pub(crate) fn fenced(changed: u64) -> Result<(), Fault> {
    if changed == 1 { Ok(()) } else { Err(Fault::transient("another applier of this route got there first")) }
}

/// Runs `sql` with the cluster and the route as its last two parameters.
pub(crate) fn change_route(target: &mut impl LedgerSql, sql: &str, parameters: &[&str]) -> Result<u64, Fault> {
    let (cluster, route) = (target.scope().cluster.clone(), target.scope().route.clone());
    target.change(sql, &[parameters, &[&cluster, &route]].concat())
}

/// As [`change_route`], for a row that another applier may have inserted first.
fn insert_for_route(target: &mut impl LedgerSql, sql: &str, parameters: &[&str]) -> Result<(), Fault> {
    let (cluster, route) = (target.scope().cluster.clone(), target.scope().route.clone());
    fenced(target.insert_new(sql, &[parameters, &[&cluster, &route]].concat())?)
}

fn read_checkpoint(row: TextRow) -> Option<Checkpoint> {
    let [Some(FORMAT_VERSION), Some(history), Some(position), Some(at), Some(micros)] =
        row.iter().map(Option::as_deref).collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let last = micros.parse().ok().map(|unix_micros| Stamp { at: Position::new(at), unix_micros });
    Some(Checkpoint {
        history: History(history.into()),
        bookmark: Bookmark { position: Position::new(position), last },
    })
}

fn read_table(row: TextRow) -> Option<LoadedTable> {
    let [Some(FORMAT_VERSION), position, Some(description)] = row.iter().map(Option::as_deref).collect::<Vec<_>>()[..]
    else {
        return None;
    };
    Some(LoadedTable { table: serde_json::from_str(description).ok()?, position: position.map(Position::new) })
}

impl<T: LedgerSql> Ledger for T {
    fn progress(&mut self) -> Result<Progress, Fault> {
        if !self.has_own_table("loaded_tables")? {
            return Ok(Progress::default());
        }
        let TargetScope { cluster, route, .. } = self.scope().clone();
        let mut select = |columns: &str, table: &str| {
            let sql =
                format!("SELECT format, {columns} FROM {} WHERE cluster = $1 AND route = $2", self.own_table(table));
            self.select(&sql, &[&cluster, &route])
        };
        // In this order, a load that another applier finishes meanwhile cannot be missed behind a later checkpoint.
        let checkpoint = select("history, position, last_at, last_unix_micros", "checkpoints")?.pop();
        let tables = select("position, description", "loaded_tables")?;
        Ok(Progress {
            checkpoint: checkpoint.map(|row| read_checkpoint(row).ok_or_else(unreadable_record)).transpose()?,
            tables: tables.into_iter().map(read_table).collect::<Option<_>>().ok_or_else(unreadable_record)?,
        })
    }

    fn move_checkpoint(&mut self, from: Option<&Checkpoint>, to: &Checkpoint) -> Result<(), Fault> {
        let table = self.own_table("checkpoints");
        let last = to.bookmark.last.as_ref();
        let micros = last.map(|last| last.unix_micros.to_string()).unwrap_or_default();
        let values = [to.position().as_str(), last.map_or("", |last| last.at.as_str()), &micros, &to.history.0];
        let Some(from) = from else {
            let sql = format!(
                "INSERT INTO {table} (position, last_at, last_unix_micros, history, format, cluster, route) \
                 VALUES ($1, $2, $3, $4, $5, $6, $7)"
            );
            return insert_for_route(self, &sql, &[&values[..], &[FORMAT_VERSION]].concat());
        };
        let sql = format!(
            "UPDATE {table} SET position = $1, last_at = $2, last_unix_micros = $3 \
             WHERE history = $4 AND position = $5 AND cluster = $6 AND route = $7"
        );
        fenced(change_route(self, &sql, &[&values[..], &[from.position().as_str()]].concat())?)
    }

    fn drop_checkpoint(&mut self) -> Result<(), Fault> {
        let sql = format!("DELETE FROM {} WHERE cluster = $1 AND route = $2", self.own_table("checkpoints"));
        change_route(self, &sql, &[]).map(drop)
    }

    fn record_load(&mut self, table: &Table, position: &Position) -> Result<(), Fault> {
        let (loaded, description) = (self.own_table("loaded_tables"), serde_json::to_string(table).unwrap_or_default());
        let values = [position.as_str(), &description, FORMAT_VERSION, &table.name.schema, &table.name.name];
        let again = format!(
            "UPDATE {loaded} SET position = $1, description = $2, format = $3 \
             WHERE schema_name = $4 AND table_name = $5 AND cluster = $6 AND route = $7 AND position IS NULL"
        );
        let first = format!(
            "INSERT INTO {loaded} (position, description, format, schema_name, table_name, cluster, route) \
             VALUES ($1, $2, $3, $4, $5, $6, $7)"
        );
        if change_route(self, &again, &values)? == 1 { Ok(()) } else { insert_for_route(self, &first, &values) }
    }

    fn mark_for_reload(&mut self, table: &Table) -> Result<(), Fault> {
        self.forget_table(&table.name)?;
        self.record_load(table, &Position::default())?;
        let sql = format!("UPDATE {} SET position = NULL WHERE {ONE_TABLE}", self.own_table("loaded_tables"));
        change_route(self, &sql, &[&table.name.schema, &table.name.name]).map(drop)
    }

    fn forget_table(&mut self, table: &TableName) -> Result<(), Fault> {
        let sql = format!("DELETE FROM {} WHERE {ONE_TABLE}", self.own_table("loaded_tables"));
        change_route(self, &sql, &[&table.schema, &table.name]).map(drop)
    }

    fn routes(&mut self) -> Result<Vec<String>, Fault> {
        let sql = format!("SELECT route FROM {} WHERE cluster = $1", self.own_table("checkpoints"));
        Ok(self.select(&sql, &[&self.scope().cluster.clone()])?.into_iter().flatten().flatten().collect())
    }

    fn of_route(&mut self, route: &str) -> Box<dyn Ledger + '_> {
        Box::new(OtherRoute(TargetScope { route: route.into(), ..self.scope().clone() }, self))
    }
}

const ONE_TABLE: &str = "schema_name = $1 AND table_name = $2 AND cluster = $3 AND route = $4";
