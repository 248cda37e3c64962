//! The parts of a session that are particular to MySQL and MariaDB.

use crate::database::{Engine, Row};
use crate::servers::{Mysql, PASSWORD};
use anyhow::Result;
use mysql::consts::ColumnType::*;
use mysql::prelude::Queryable;
use mysql::{Column, Conn, OptsBuilder, Value};

pub const DEADLOCK: u16 = 1213;
const BINARY_CHARSET: u16 = 63;

/// It reads quotes, backslashes and `||` as the other engines do, so that tests can share their SQL.
pub fn connect(server: &Mysql, name: &str) -> Result<Conn> {
    let address = OptsBuilder::new().ip_or_hostname(Some("127.0.0.1")).tcp_port(server.port).prefer_socket(false);
    let mut connection = Conn::new(address.user(Some("root")).pass(Some(PASSWORD)).db_name(Some(name)))?;
    let depth = if server.engine == Engine::Mysql { "cte_max_recursion_depth" } else { "max_recursive_iterations" };
    connection.query_drop(format!(
        "SET NAMES utf8mb4, time_zone = '+00:00', {depth} = 100000000, \
         sql_mode = 'ANSI_QUOTES,PIPES_AS_CONCAT,NO_BACKSLASH_ESCAPES,STRICT_ALL_TABLES'"
    ))?;
    Ok(connection)
}

fn text(column: &Column, value: Value) -> Option<String> {
    let Value::Bytes(bytes) = value else { return None };
    // Numbers, times and JSON claim the binary character set too.
    let is_binary = column.character_set() == BINARY_CHARSET
        && matches!(
            column.column_type(),
            MYSQL_TYPE_STRING
                | MYSQL_TYPE_VAR_STRING
                | MYSQL_TYPE_TINY_BLOB
                | MYSQL_TYPE_BLOB
                | MYSQL_TYPE_MEDIUM_BLOB
                | MYSQL_TYPE_LONG_BLOB
                | MYSQL_TYPE_BIT
                | MYSQL_TYPE_GEOMETRY
        );
    Some(if is_binary { format!("\\x{}", hex::encode(bytes)) } else { String::from_utf8_lossy(&bytes).into() })
}

/// Reads every statement's result, since the driver drops the errors of those that are left unread.
pub fn rows(connection: &mut Conn, sql: &str) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    if sql.trim().is_empty() {
        return Ok(rows);
    }
    let mut results = connection.query_iter(sql)?;
    while let Some(result) = results.iter() {
        for row in result {
            let mut row = row?;
            let columns = row.columns();
            rows.push(columns.iter().enumerate().map(|(at, column)| text(column, row.take(at)?)).collect());
        }
    }
    Ok(rows)
}

/// The server's number for `error`, if that is where it came from.
pub fn error_code(error: &anyhow::Error) -> Option<u16> {
    let mysql::Error::MySqlError(error) = error.downcast_ref()? else { return None };
    Some(error.code)
}

/// How many transactions a GTID set holds, in either server's form.
pub fn count_gtids(engine: Engine, set: &str) -> Result<u64> {
    let mut count = 0;
    for part in set.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        if engine == Engine::Mariadb {
            count += part.rsplit('-').next().unwrap_or(part).parse::<u64>()?;
            continue;
        }
        // A tag may stand between the intervals.
        for interval in part.split(':').skip(1).filter(|word| word.starts_with(|c: char| c.is_ascii_digit())) {
            let (first, last) = interval.split_once('-').unwrap_or((interval, interval));
            count += last.parse::<u64>()? - first.parse::<u64>()? + 1;
        }
    }
    Ok(count)
}
