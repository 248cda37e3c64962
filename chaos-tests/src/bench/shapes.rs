//! Tables of many shapes, in SQL that every engine takes, and the writes that make a backlog for each.

use super::workload::noise;
use crate::database::{Database, Engine};
use crate::workload::series;
use anyhow::Result;

pub struct Shape {
    pub name: &'static str,
    /// The smaller of its two sizes.
    pub size: u64,
    /// Those before `n`, the row's number, and `v`, which is what changes.
    columns: String,
    /// For `columns`, in terms of `n`.
    values: String,
    constraints: &'static str,
    writes: Writes,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Writes {
    /// Half of the rows are updated, and a quarter deleted and inserted again.
    Mixed,
    /// The same, in tables of [`TABLE_ROWS`] each.
    ManyTables,
    /// One row is updated over and over.
    HotRow,
    /// Parents are deleted one by one, and take their children along. After each, a new one is inserted.
    Cascades,
    /// The same, but each new parent has the key of the deleted one.
    Replacements,
    /// Every key moves.
    KeyChanges,
}

const TABLE_ROWS: u64 = 20;
const CHILDREN: u64 = 4;
const STATEMENTS_PER_COMMIT: usize = 100;

pub fn plain() -> Shape {
    Shape {
        name: "plain",
        size: 20_000,
        columns: "id bigint NOT NULL, note text".into(),
        values: format!("n, {}", noise(4)),
        constraints: ", PRIMARY KEY (id)",
        writes: Writes::Mixed,
    }
}

pub fn all(engine: Engine) -> Vec<Shape> {
    let shape = |name, columns: &str, values: &str, constraints| Shape {
        name,
        columns: columns.into(),
        values: values.into(),
        constraints,
        ..plain()
    };
    let many = |each: &dyn Fn(u64) -> String| (1..=97).map(each).collect::<Vec<_>>().join(", ");
    let (uuid, make_uuid, large, make_large) = match engine {
        Engine::Postgres => (
            "uuid",
            "md5(n::text)::uuid",
            "text",
            "(SELECT string_agg(md5(n || '.' || g), '') FROM generate_series(1, 3200) g)",
        ),
        Engine::Sqlite => {
            ("text", "printf('%08x-%027d', n * 2654435761 % 4294967291, n)", "text", "hex(randomblob(51200))")
        }
        _ => ("char(36)", "md5(n)", "mediumtext", "repeat(sha2(n, 512), 800)"),
    };
    let keyed = ", PRIMARY KEY (id)";
    let wide = shape(
        "100 columns",
        &format!(
            "id bigint NOT NULL, {}",
            many(&|at| format!("c{at} {}", if at % 2 == 0 { "bigint" } else { "varchar(20)" }))
        ),
        &format!("n, {}", many(&|at| format!("{}(n * {at} % 9973)", if at % 2 == 0 { "" } else { "'w' || " }))),
        keyed,
    );
    let child = "id bigint NOT NULL, parent bigint, code varchar(60)";
    let child_values = format!("n, 1 + (n - 1 - (n - 1) % {CHILDREN}) / {CHILDREN}, {}", noise(2));
    let cascades =
        ", PRIMARY KEY (id), UNIQUE (parent, id), FOREIGN KEY (parent) REFERENCES parents (id) ON DELETE CASCADE";
    vec![
        plain(),
        Shape { size: 5_000, ..wide },
        Shape {
            size: 100,
            ..shape("100 KB values", &format!("id bigint NOT NULL, body {large}"), &format!("n, {make_large}"), keyed)
        },
        shape("text keys", "id varchar(60) NOT NULL", &format!("'customer-' || {}", noise(2)), keyed),
        shape("UUID keys", &format!("id {uuid} NOT NULL"), make_uuid, keyed),
        shape(
            "composite keys",
            "a integer NOT NULL, b varchar(20) NOT NULL, c bigint NOT NULL",
            "n % 10, 'w' || (n % 97), n",
            ", PRIMARY KEY (a, b, c)",
        ),
        shape(
            "unique and foreign keys",
            child,
            &child_values,
            ", PRIMARY KEY (id), UNIQUE (code), FOREIGN KEY (parent) REFERENCES parents (id)",
        ),
        Shape { size: 4_000, writes: Writes::Cascades, ..shape("cascading deletes", child, &child_values, cascades) },
        Shape {
            size: 4_000,
            writes: Writes::Replacements,
            ..shape("replaced parents", child, &child_values, cascades)
        },
        Shape { name: "no key", constraints: "", ..plain() },
        Shape { name: "key changes", size: 10_000, writes: Writes::KeyChanges, ..plain() },
        Shape { name: "200 and 2,000 tables", size: 200 * TABLE_ROWS, writes: Writes::ManyTables, ..plain() },
        Shape { name: "one hot row", size: 10_000, writes: Writes::HotRow, ..plain() },
    ]
}

fn in_transactions(database: &Database, statements: impl Iterator<Item = String>) -> Result<()> {
    let (mut session, statements) = (database.session()?, statements.collect::<Vec<_>>());
    if database.engine() == Engine::Sqlite {
        session.run("PRAGMA foreign_keys = ON")?;
    }
    let mut commit = |some: &[String]| session.run(&format!("BEGIN; {}; COMMIT", some.join("; ")));
    statements.chunks(STATEMENTS_PER_COMMIT).try_for_each(&mut commit)
}

impl Shape {
    /// Each with its count of rows.
    fn tables(&self, size: u64) -> Vec<(String, u64)> {
        match self.writes {
            Writes::ManyTables => (0..size / TABLE_ROWS).map(|nth| (format!("t{nth}"), TABLE_ROWS)).collect(),
            _ => vec![("t".into(), size)],
        }
    }

    fn insert(&self, table: &str, rows: u64, round: u64) -> String {
        format!("INSERT INTO {table} SELECT {}, n, {round} FROM {}", self.values, series(rows))
    }

    pub fn create(&self, database: &Database, size: u64) -> Result<()> {
        if self.constraints.contains("parents") {
            database.run("CREATE TABLE parents (id bigint NOT NULL PRIMARY KEY)")?;
            database.run(&format!("INSERT INTO parents SELECT n FROM {}", series(size.div_ceil(CHILDREN))))?;
        }
        let create = |(table, rows): (String, u64)| {
            let Self { columns, constraints, .. } = self;
            [format!("CREATE TABLE {table} ({columns}, n bigint, v bigint{constraints})"), self.insert(&table, rows, 0)]
        };
        in_transactions(database, self.tables(size).into_iter().flat_map(create))
    }

    /// Changes about `size` rows, of those that `which` picks by their `n`.
    pub fn write(&self, database: &Database, size: u64, round: u64, which: &str) -> Result<()> {
        let mixed = |(table, rows): (String, u64)| {
            [
                format!("UPDATE {table} SET v = v + 1 WHERE n % 2 = 0 AND {which}"),
                format!("DELETE FROM {table} WHERE n % 4 = 1 AND {which}"),
                format!("{} WHERE n % 4 = 1 AND {which}", self.insert(&table, rows, round)),
            ]
        };
        let statements: Vec<String> = match self.writes {
            Writes::Mixed | Writes::ManyTables => self.tables(size).into_iter().flat_map(mixed).collect(),
            Writes::HotRow => vec!["UPDATE t SET v = v + 1 WHERE id = 1".into(); size as usize],
            Writes::KeyChanges => vec![format!("UPDATE t SET id = id + {size}")],
            Writes::Cascades | Writes::Replacements => {
                let (parents, moves) = (size.div_ceil(CHILDREN), u64::from(self.writes == Writes::Cascades));
                let [old, new] = [round - 1, round].map(|round| round * parents * moves);
                let parent = |id: u64| {
                    [
                        format!("DELETE FROM parents WHERE id = {}", old + id),
                        format!("INSERT INTO parents VALUES ({})", new + id),
                    ]
                };
                let children = format!("n + {}, {new} + 1 + ", new * CHILDREN);
                (1..=parents)
                    .flat_map(parent)
                    .chain([self.insert("t", size, round).replacen("n, 1 + ", &children, 1)])
                    .collect()
            }
        };
        in_transactions(database, statements.into_iter())
    }
}
