//! Whether two databases hold the same rows, duplicates counted.

use crate::database::{Database, Engine, Row};
use anyhow::{Result, bail};

/// Engines print the same number with different trailing zeros, and UTC in different ways.
fn across_engines(value: &mut String) {
    if value.contains('.') && value.parse::<f64>().is_ok() {
        *value = value.trim_end_matches('0').trim_end_matches('.').into();
    } else if value.ends_with("+00:00") {
        value.truncate(value.len() - 3);
    }
}

fn rows(database: &Database, table: &str, other: Engine) -> Result<Vec<Row>> {
    let mut session = database.session()?;
    // Between SQLite files, the type of each value must match as well.
    let columns = match (database.engine(), other) {
        (Engine::Sqlite, Engine::Sqlite) => {
            let name = table[1..table.len() - 1].replace("\"\"", "\"").replace('\'', "''");
            session.show(&format!("SELECT group_concat(format('typeof(\"%w\"), hex(\"%w\"), \"%w\"', name, name, name)) FROM pragma_table_xinfo('{name}')"))?
        }
        _ => "*".into(),
    };
    let mut rows = session.rows(&format!("SELECT {columns} FROM {table}"))?;
    if database.engine() != other {
        rows.iter_mut().flatten().flatten().for_each(across_engines);
    }
    rows.sort_unstable();
    Ok(rows)
}

/// Fails unless `target` holds exactly the rows of each of `source`'s tables. Returns how many there are.
pub fn equal(source: &Database, target: &Database) -> Result<usize> {
    let (tables, mut count) = (source.tables()?, 0);
    if tables.is_empty() {
        bail!("the source has no tables to compare");
    }
    for table in tables {
        let (expected, found) = (rows(source, &table, target.engine())?, rows(target, &table, source.engine())?);
        if expected != found {
            let at = expected.iter().zip(&found).take_while(|(a, b)| a == b).count();
            let show = |rows: &[Row]| format!("{} rows, with {:.600}", rows.len(), format!("{:?}", rows.get(at)));
            bail!("{table} differs:\n the source has {}\n the target has {}", show(&expected), show(&found));
        }
        count += found.len();
    }
    Ok(count)
}
