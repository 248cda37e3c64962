//! Whether two databases hold the same rows, duplicates counted.

use crate::database::{Database, Engine, Row, Session};
use anyhow::{Result, bail};

struct Column {
    /// As it is named in a query.
    name: String,
    /// The engine's bare name for its type, or `array`.
    kind: String,
    bits: String,
}

fn columns(engine: Engine, session: &mut Session, table: &str) -> Result<Vec<Column>> {
    let bare = || table[1..table.len() - 1].replace("\"\"", "\"").replace('\'', "''");
    let sql = match engine {
        Engine::Postgres => format!(
            "SELECT attname, CASE typcategory WHEN 'A' THEN 'array' ELSE \
             (SELECT typname FROM pg_type WHERE oid = coalesce(nullif(t.typbasetype, 0), t.oid)) END, '' \
             FROM pg_attribute JOIN pg_type t ON t.oid = atttypid \
             WHERE attrelid = '{}'::regclass AND attnum > 0 ORDER BY attnum",
            table.replace('\'', "''")
        ),
        Engine::Sqlite => format!("SELECT name, '', '' FROM pragma_table_xinfo('{}') WHERE hidden <> 1", bare()),
        engine => {
            // MariaDB's JSON is text with a check.
            let is_json = "EXISTS (SELECT 1 FROM information_schema.check_constraints k WHERE constraint_schema = database() \
                           AND k.table_name = c.table_name AND check_clause IN \
                           ('json_valid(`' || column_name || '`)', 'json_valid(\"' || column_name || '\")'))";
            format!(
                "SELECT column_name, CAST(IF({}, 'json', data_type) AS char), numeric_precision FROM information_schema.columns c \
                 WHERE table_schema = database() AND table_name = '{}' ORDER BY ordinal_position",
                if engine == Engine::Mariadb { is_json } else { "false" },
                bare()
            )
        }
    };
    let column = |row: Row| {
        let [name, kind, bits] = [0, 1, 2].map(|at| row[at].clone().unwrap_or_default());
        Column { name: format!("\"{}\"", name.replace('"', "\"\"")), kind, bits }
    };
    Ok(session.rows(&sql)?.into_iter().map(column).collect())
}

/// What to select so that all of a value shows, in a form that its counterpart can have too.
fn expression(engines: [Engine; 2], Column { name, kind, bits }: &Column, counterpart: &Column) -> String {
    match (engines[0], kind.as_str(), counterpart.kind.as_str()) {
        // Between SQLite files, the type of each value must match as well.
        _ if engines == [Engine::Sqlite; 2] => format!("typeof({name}), hex({name}), {name}"),
        (Engine::Postgres, "array", "json") => format!("to_json({name})"),
        (Engine::Postgres, "array", "set") => format!("array_to_string({name}, ',')"),
        // It would print only six digits.
        (Engine::Mysql | Engine::Mariadb, "float", _) => format!("CAST({name} AS double)"),
        (Engine::Mysql | Engine::Mariadb, "bit", _) => format!("lpad(bin({name}), {bits}, '0')"),
        _ => name.clone(),
    }
}

fn without_trailing_zeros(value: &str) -> &str {
    if value.contains('.') { value.trim_end_matches('0').trim_end_matches('.') } else { value }
}

/// One spelling for the ways in which engines print the same value of type `kind`.
fn respell(kind: &str, value: &str) -> Option<String> {
    Some(match (kind, value) {
        ("bool" | "tinyint", "t") => "1".into(),
        ("bool" | "tinyint", "f") => "0".into(),
        ("numeric" | "decimal", _) => without_trailing_zeros(value).into(),
        ("float4" | "float", _) => (value.parse::<f64>().ok()? as f32).to_string(),
        ("float8" | "double", _) => value.parse::<f64>().ok()?.to_string(),
        ("timestamptz" | "timestamp" | "datetime" | "time" | "interval", _) => {
            without_trailing_zeros(value.trim_end_matches("+00:00").trim_end_matches("+00")).into()
        }
        ("bpchar" | "char", _) => value.trim_end_matches(' ').into(),
        ("json" | "jsonb" | "array", _) => serde_json::from_str::<serde_json::Value>(value).ok()?.to_string(),
        _ => return None,
    })
}

/// The source's rows and the target's, sorted.
fn rows(engines: [Engine; 2], sessions: &mut [Session; 2], table: &str) -> Result<[Vec<Row>; 2]> {
    let both = [columns(engines[0], &mut sessions[0], table)?, columns(engines[1], &mut sessions[1], table)?];
    if both[0].len() != both[1].len() {
        bail!("{table} differs: the source has {} columns, and the target {}", both[0].len(), both[1].len());
    }
    // The source's types say which differences are only of spelling. SQLite's say nothing.
    let typed = &both[usize::from(engines[0] == Engine::Sqlite)];
    let mut read = |own: usize, other: usize| {
        let pairs = both[own].iter().zip(&both[other]);
        let list: Vec<_> = pairs.map(|(a, b)| expression([engines[own], engines[other]], a, b)).collect();
        let mut rows = sessions[own].rows(&format!("SELECT {} FROM {table}", list.join(", ")))?;
        if engines[0] != engines[1] {
            for (value, column) in rows.iter_mut().flat_map(|row| row.iter_mut().zip(typed)) {
                if let Some(respelt) = value.as_deref().and_then(|value| respell(&column.kind, value)) {
                    *value = Some(respelt);
                }
            }
        }
        rows.sort_unstable();
        anyhow::Ok(rows)
    };
    Ok([read(0, 1)?, read(1, 0)?])
}

/// Fails unless `target` holds exactly the rows of each of `source`'s tables. Returns how many there are.
pub fn equal(source: &Database, target: &Database) -> Result<usize> {
    let (tables, mut count) = (source.tables()?, 0);
    if tables.is_empty() {
        bail!("the source has no tables to compare");
    }
    let mut sessions = [source.session()?, target.session()?];
    for table in tables {
        let [expected, found] = rows([source.engine(), target.engine()], &mut sessions, &table)?;
        if expected != found {
            let at = expected.iter().zip(&found).take_while(|(a, b)| a == b).count();
            let show = |rows: &[Row]| format!("{} rows, with {:.600}", rows.len(), format!("{:?}", rows.get(at)));
            bail!("{table} differs:\n the source has {}\n the target has {}", show(&expected), show(&found));
        }
        count += found.len();
    }
    Ok(count)
}
