//! Exact or refused: every type, through the load, the ordered path and the set-wise path.

use crate::{database, replicating};
use anyhow::Result;
use trailgate_chaos_tests::cluster::Cluster;
use trailgate_chaos_tests::database::Database;
use trailgate_chaos_tests::database::Engine::{self, Postgres, Sqlite};

/// Each type with two values, as SQL literals less their outer quotes.
const POSTGRES_TYPES: &[(&str, [&str; 2])] = &[
    ("bool", ["t", "f"]),
    ("int2", ["-32768", "32767"]),
    ("int8", ["9007199254740993", "-9223372036854775808"]),
    ("float4", ["1.1754944e-38", "NaN"]),
    ("float8", ["0.30000000000000004", "-0"]),
    ("float8", ["-Infinity", "4.9e-324"]),
    ("numeric", ["0.12345678901234567890123456789012345", "1.00"]),
    ("numeric(8,2)", ["NaN", "-999999.99"]),
    ("numeric(3,-2)", ["12300", "0"]),
    ("money", ["-92233720368547758.08", "0.01"]),
    ("char(5)", ["ab", ""]),
    ("varchar(3)", ["é€😀", " "]),
    ("\"char\"", ["x", "\\377"]),
    ("name", ["a name", "\\N"]),
    ("bytea", ["\\x005c0aff", ""]),
    ("bit(3)", ["101", "000"]),
    ("varbit", ["1", ""]),
    ("date", ["0044-03-15 BC", "infinity"]),
    ("time", ["24:00", "00:00:00.000001"]),
    ("timetz", ["12:00+05:45", "23:59:59.999999-15"]),
    ("timestamp(3)", ["2024-03-31 02:30:00.123", "-infinity"]),
    ("timestamptz", ["2024-10-27 02:30+02", "294276-12-31 23:59:59.999999+00"]),
    ("interval", ["-1 year +2 mons -3 days 04:05:06.7", "P-1DT1S"]),
    ("interval day to minute", ["1 day 02:03", "0"]),
    ("uuid", ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "00000000-0000-0000-0000-000000000000"]),
    ("json", ["{\"k\": 9007199254740993,  \"k\": 1e400}", "null"]),
    ("jsonb", ["{\"k\": 9007199254740993.10}", "\"\\\\\""]),
    ("jsonpath", ["$.a[*] ? (@ > 1)", "strict $"]),
    ("inet", ["10.0.0.1/8", "::1"]),
    ("cidr", ["10.0.0.0/8", "::/0"]),
    ("macaddr8", ["08:00:2b:01:02:03:04:05", "00:00:00:00:00:00:00:00"]),
    ("point", ["(0.1,-1e300)", "(0,0)"]),
    ("box[]", ["{(1,1),(0,0);(2,2),(1,1)}", "{}"]),
    ("polygon", ["((0,0),(1,1),(1,0))", "((0,0))"]),
    ("tsvector", ["''a b'':1A c:2", ""]),
    ("tsquery", ["a & !b:*", "c <2> d"]),
    ("pg_lsn", ["FFFFFFFF/FFFFFFFF", "0/0"]),
    ("oid", ["4294967295", "0"]),
    ("int[]", ["[-2:-1][3:3]={{1},{NULL}}", "{}"]),
    ("varchar(4)[]", ["{\"NULL\",NULL,\"a\\\"b\",\"\"}", "{\" \"}"]),
    ("bytea[]", ["{\"\\\\x00ff\"}", "{NULL}"]),
    ("tstzrange", ["[2024-01-01 00:00+01,infinity)", "empty"]),
    ("nummultirange", ["{[1.0,2.00),[5,)}", "{}"]),
    ("float_range", ["[0.1,0.30000000000000004]", "(,)"]),
    ("mood", ["it''s", "ok"]),
    ("mood[]", ["{ok,it''s}", "{}"]),
    ("good_mood", ["ok", "ok"]),
    ("code", ["abc", "x"]),
    ("code[]", ["{abc,NULL}", "{}"]),
    ("blob", ["\\x00", "\\xdead"]),
    ("pair", ["(1,\"{ok}\",\"a \"\"b\"\"\")", "(,,)"]),
    ("citext", ["MiXed", "mixed"]),
    ("hstore", ["\"a\\\"\"=>NULL, b=>\"c d\"", ""]),
    ("ltree", ["a.b.c", ""]),
    ("cube", ["(1,2),(3,4)", "(0.1)"]),
];

fn values(nth: usize) -> String {
    POSTGRES_TYPES.iter().map(|(name, values)| format!("'{}'::{name}", values[nth])).collect::<Vec<_>>().join(", ")
}

fn columns() -> String {
    (0..POSTGRES_TYPES.len()).map(|nth| format!("c{nth}")).collect::<Vec<_>>().join(", ")
}

fn insert_every_type(ids: &str) -> String {
    let rows = |nth: usize| format!("SELECT g, {} FROM generate_series({ids}) g WHERE g % 3 = {nth}", values(nth));
    let nulls = format!("(id) SELECT g FROM generate_series({ids}) g WHERE g % 3 = 2");
    ["keyed", "keyless"]
        .map(|table| [rows(0), rows(1), nulls.clone()].map(|rows| format!("INSERT INTO {table} {rows};")).concat())
        .concat()
}

pub fn create_every_postgres_type(source: &Database) -> Result<()> {
    let declared: String =
        POSTGRES_TYPES.iter().enumerate().map(|(nth, (name, _))| format!(", c{nth} {name}")).collect();
    source.run(&format!(
        "CREATE EXTENSION citext; CREATE EXTENSION hstore; CREATE EXTENSION ltree; CREATE EXTENSION cube;
         CREATE TYPE mood AS ENUM ('ok', 'it''s'); CREATE DOMAIN good_mood AS mood CHECK (VALUE::text = 'ok');
         CREATE DOMAIN code AS varchar(3); CREATE DOMAIN blob AS bytea; CREATE TYPE pair AS (n int, moods mood[], note text);
         CREATE TYPE float_range AS RANGE (subtype = float8, subtype_diff = float8mi);
         CREATE TABLE keyed (id int PRIMARY KEY {declared}); CREATE TABLE keyless (LIKE keyed);
         CREATE TABLE odd_key (a ltree, b citext, c good_mood, d bytea, e numeric, v int, PRIMARY KEY (a, b, c, d, e));
         INSERT INTO odd_key SELECT 'a.b', 'Ox', 'ok', '\\x00', g * 1.0, 0 FROM generate_series(1, 9) g; {}",
        insert_every_type("1, 30")
    ))
}

/// A few rows go one by one, and many go as a set.
pub fn change_every_postgres_type(cluster: &Cluster) -> Result<()> {
    cluster.converge()?;
    let on_both = |sql: String| format!("{};{}", sql.replace("@@", "keyed"), sql.replace("@@", "keyless"));
    let changes = [
        insert_every_type("31, 33"),
        insert_every_type("34, 90"),
        on_both(format!("UPDATE @@ SET ({}) = ({}) WHERE id = 1", columns(), values(0))),
        on_both(format!("UPDATE @@ SET ({}) = ({}) WHERE id = 2", columns(), values(1))),
        on_both(format!("UPDATE @@ SET ({}) = ({}) WHERE id BETWEEN 10 AND 30", columns(), values(0))),
        on_both(format!("UPDATE @@ SET ({}) = ({}) WHERE id BETWEEN 40 AND 60", columns(), values(1))),
        on_both("DELETE FROM @@ WHERE id = 3".into()) + "; UPDATE odd_key SET v = 1",
        on_both("DELETE FROM @@ WHERE id > 70".into()) + "; UPDATE odd_key SET b = 'OX', e = e * 1.0 WHERE e < 3",
    ];
    changes.iter().try_for_each(|change| cluster.source.run(change).and_then(|()| cluster.converge().map(drop)))
}

#[test]
fn every_postgres_type_arrives_exactly() -> Result<()> {
    let source = Postgres.create()?;
    create_every_postgres_type(&source)?;
    let mut cluster = Cluster::new(&source, &Postgres.create()?, "")?;
    cluster.start_with("east", &[])?;
    cluster.start_with("west", &[("TRAILGATE_LOG", "trailgate=debug")])?;
    change_every_postgres_type(&cluster)?;
    assert!(!cluster.logs().contains("replaying in order"), "the set-wise path failed:\n{}", cluster.logs());
    Ok(())
}

/// Puts `row` in before the load and again after it, and returns what `select` then reads on the target.
fn through_load_and_stream(from: Engine, to: Engine, columns: &str, row: &str, select: &str) -> Result<String> {
    let cluster = replicating(
        from,
        to,
        &format!("CREATE TABLE x (id integer PRIMARY KEY, {columns}); INSERT INTO x VALUES (1, {row})"),
    )?;
    cluster.source.run(&format!("INSERT INTO x VALUES (2, {row})"))?;
    cluster.wait()?;
    assert_eq!(cluster.target.number("SELECT count(*) FROM x")?, 2);
    cluster.target.show(&format!("SELECT DISTINCT {select} FROM x"))
}

#[test]
fn postgres_values_become_sqlite_values_of_the_right_type() -> Result<()> {
    let found = through_load_and_stream(
        Postgres,
        Sqlite,
        "a bool, b int8, c float8, d numeric, e numeric(6,2), f bytea, g timestamptz, h text, i int[], j jsonb",
        "true, 9007199254740993, 'Infinity', 0.12345678901234567890123, 19.99, '\\x00ff', '2024-10-27 02:30+02', '007', '{1,2}', '1.0'",
        "quote(a), quote(b), c > 1e308, quote(d), quote(e), quote(f), unixepoch(g), quote(h), quote(i), quote(j)",
    )?;
    assert_eq!(found, "1|9007199254740993|1|'0.12345678901234567890123'|19.99|X'00FF'|1729989000|'007'|'{1,2}'|'1.0'");
    Ok(())
}

#[test]
fn sqlite_values_become_postgres_values_of_the_right_type() -> Result<()> {
    let found = through_load_and_stream(
        Sqlite,
        Postgres,
        "a BOOLEAN, b INT, c REAL, d DECIMAL(4,2), e VARCHAR(2), f BLOB, g DATETIME, h DATE, i, j JSON",
        "1, -9223372036854775807, 0.1 + 0.2, 123.456, 'long', x'005c', '2024-02-29T01:02:03.400Z', '2024-02-29', 7, '{\"a\": 1}'",
        "a, b, c, d, e, f, g, h, i, j::text, pg_typeof(g)",
    )?;
    let expected =
        "t|-9223372036854775807|0.30000000000000004|123.456|long|\\x005c|2024-02-29 01:02:03.4|2024-02-29|7|{\"a\": 1}";
    assert_eq!(found, format!("{expected}|timestamp without time zone"));
    Ok(())
}

#[test]
fn every_sqlite_value_arrives_exactly_whatever_its_column_declares() -> Result<()> {
    let values = [
        "'none'",
        "1.5",
        "x'ff'",
        "x''",
        "''",
        "9223372036854775807",
        "-9e999",
        "CAST(x'61ff0062' AS TEXT)",
        "NULL",
        "'007'",
    ];
    let rows = values.map(|value| format!("({value}, {value}, {value}, {value}, {value})")).join(", ");
    let insert = format!("INSERT INTO a VALUES {rows};");
    let cluster = replicating(
        Sqlite,
        Sqlite,
        &format!("CREATE TABLE a (n INTEGER, s VARCHAR(2), r REAL, d DATETIME, u); {insert}"),
    )?;
    for change in [&insert, "UPDATE a SET u = n WHERE rowid % 2 = 0", "DELETE FROM a WHERE rowid > 5"] {
        cluster.source.run(change)?;
        cluster.converge()?;
    }
    Ok(())
}

#[test]
fn a_value_that_does_not_fit_stops_the_route_and_is_named() -> Result<()> {
    let cases = [
        (Sqlite, "INTEGER", "'none'", Postgres, "bigint", "not a number"),
        (Sqlite, "INTEGER", "1.5", Postgres, "bigint", "not a whole number"),
        (Sqlite, "TEXT", "'a' || char(0) || 'b'", Postgres, "text", "NUL"),
        (Sqlite, "TEXT", "x'ff'", Postgres, "text", "binary"),
        (Sqlite, "TEXT", "'ab  '", Postgres, "varchar(2)", "too long"),
        (Sqlite, "DATETIME", "'now'", Postgres, "timestamp", "ISO 8601"),
        (Sqlite, "DATETIME", "'2024-01-01 10:00+02:00'", Postgres, "timestamp", "time zone"),
        (Sqlite, "DATE", "'2023-02-29'", Postgres, "date", "out of range"),
        (Postgres, "numeric", "1.005", Postgres, "numeric(5,2)", "more digits"),
        (Postgres, "float8", "0.123456789012", Postgres, "float4", "rounded"),
        (Postgres, "timestamp", "'2024-01-01 10:00:00.5'", Postgres, "timestamp(0)", "decimals of a second"),
        (Postgres, "float8", "'NaN'", Sqlite, "REAL", "NULL"),
        (Postgres, "numeric", "0.12345678901234567890", Sqlite, "NUMERIC", "stored as a number"),
        (Postgres, "text", "'007'", Sqlite, "INTEGER", "stored as a number"),
    ];
    for (from, declared, value, to, target_type, why) in cases {
        let table = |column: &str| format!("CREATE TABLE m (id integer PRIMARY KEY, misfit {column})");
        let cluster = Cluster::running(&database(from, &table(declared))?, &database(to, &table(target_type))?, "")?;
        cluster.source.run(&format!("INSERT INTO m VALUES (8812, {value})"))?;
        cluster.stops(&[".m\n", "id = 8812", "column    misfit", why, "next"])?;
        assert_eq!(cluster.target.number("SELECT count(*) FROM m")?, 0);
    }
    Ok(())
}
