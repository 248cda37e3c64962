//! Every type between every two engines, the tables that are created for them, and values that do not fit.

use crate::mysql::on_both_servers;
use crate::{database, on_engines, replicating};
use anyhow::{Context, Result};
use trailgate_chaos_tests::cluster::{Cluster, EAST, WEST};
use trailgate_chaos_tests::database::Engine::{self, Mariadb, Mysql, Postgres, Sqlite};
use trailgate_chaos_tests::database::{Database, Row};
use trailgate_chaos_tests::until;
use trailgate_chaos_tests::workload::series;

/// A type, two values in SQL, and how a target prints them if not as the source does. `Mysql` stands for both servers.
type Case = (&'static str, [&'static str; 2], &'static [(Engine, [&'static str; 2])]);

#[rustfmt::skip]
const MYSQL_TYPES: &[Case] = &[
    ("tinyint", ["-128", "127"], &[]),
    ("tinyint unsigned", ["0", "255"], &[]),
    ("tinyint(1)", ["-128", "2"], &[]),
    ("year", ["1901", "2155"], &[]),
    ("smallint", ["-32768", "32767"], &[]),
    ("smallint unsigned", ["32768", "65535"], &[]),
    ("year", ["0", "2000"], &[(Postgres, ["0", "2000"]), (Sqlite, ["0", "2000"])]),
    ("mediumint", ["-8388608", "8388607"], &[]),
    ("mediumint unsigned", ["8388608", "16777215"], &[]),
    ("int", ["-2147483648", "2147483647"], &[]),
    ("int unsigned", ["2147483648", "4294967295"], &[]),
    ("int(5) zerofill", ["42", "0"], &[(Postgres, ["42", "0"]), (Sqlite, ["42", "0"])]),
    ("bigint", ["-9223372036854775808", "9223372036854775807"], &[]),
    ("bigint unsigned", ["1", "18446744073709551615"], &[]),
    ("bit(1)", ["1", "0"], &[(Postgres, ["t", "f"])]),
    ("bit(9)", ["511", "256"], &[]),
    ("bit(64)", ["18446744073709551615", "1"], &[]),
    ("float", ["-3.4028234e38", "1.17549435e-38"], &[]),
    ("float", ["0.1", "16777215"], &[]),
    ("double", ["-1.7976931348623157e308", "2.2250738585072014e-308"], &[]),
    ("double", ["0.30000000000000004e0", "5e-324"], &[]),
    ("decimal(65,30)", ["-99999999999999999999999999999999999.999999999999999999999999999999", "0.000000000000000000000000000001"], &[]),
    ("decimal(65,0)", ["99999999999999999999999999999999999999999999999999999999999999999", "-1000000000"], &[]),
    ("decimal(15,2)", ["-9999999999999.99", "1.50"], &[(Sqlite, ["-9999999999999.99", "1.5"])]),
    ("decimal(9,9) unsigned", ["0.999999999", "0.000000001"], &[]),
    ("date", ["'0001-01-01'", "'9999-12-31'"], &[]),
    ("datetime", ["'1000-01-01 00:00:00'", "'9999-12-31 23:59:59'"], &[]),
    ("datetime(6)", ["'2024-03-31 02:30:00.000001'", "'9999-12-31 23:59:59.999999'"], &[]),
    ("datetime(3)", ["'2024-02-29 01:02:03.120'", "'1582-10-10 00:00:00'"], &[
        (Postgres, ["2024-02-29 01:02:03.12", "1582-10-10 00:00:00"]),
        (Sqlite, ["2024-02-29 01:02:03.12", "1582-10-10 00:00:00"]),
    ]),
    ("timestamp NULL", ["'1970-01-01 00:00:01'", "'2038-01-19 03:14:07'"], &[
        (Postgres, ["1970-01-01 00:00:01+00", "2038-01-19 03:14:07+00"]),
        (Sqlite, ["1970-01-01 00:00:01+00:00", "2038-01-19 03:14:07+00:00"]),
    ]),
    ("timestamp(6) NULL", ["'2024-10-27 00:30:00.5'", "'2038-01-19 03:14:07.999999'"], &[
        (Postgres, ["2024-10-27 00:30:00.5+00", "2038-01-19 03:14:07.999999+00"]),
        (Sqlite, ["2024-10-27 00:30:00.5+00:00", "2038-01-19 03:14:07.999999+00:00"]),
    ]),
    ("time", ["'-838:59:59'", "'838:59:59'"], &[]),
    ("time(1)", ["'-00:00:00.5'", "'-838:59:58.9'"], &[]),
    ("time(4)", ["'-100:00:00.0001'", "'24:00:00.9999'"], &[]),
    ("time(6)", ["'-00:00:00.000001'", "'00:00:00'"], &[
        (Postgres, ["-00:00:00.000001", "00:00:00"]),
        (Sqlite, ["-00:00:00.000001", "00:00:00"]),
    ]),
    ("char(5)", ["' é€😀'", "''"], &[]),
    ("char(255)", ["repeat('😀', 255)", "'007'"], &[]),
    ("varchar(3)", ["'é€😀'", "'a  '"], &[]),
    ("varchar(300)", ["repeat('é', 300)", r"'\N''\'"], &[]),
    ("tinytext", ["repeat('x', 255)", "'a\tb\nc\rd\u{1a}'"], &[]),
    ("text", ["repeat('€', 100)", "'NULL'"], &[]),
    ("mediumtext", ["'1.50'", "''"], &[]),
    ("longtext", ["'日本語'", "' '"], &[]),
    ("enum('2','1','it''s','','a,b')", ["'1'", "'it''s'"], &[]),
    ("enum('2','1','it''s','','a,b')", ["''", "'a,b'"], &[]),
    ("set('p','q','é','4','5','6','7','8','9th')", ["'p,é,9th'", "''"], &[]),
    ("binary(4)", ["X'AABB0000'", "X'00000020'"], &[]),
    ("varbinary(300)", ["X'005C27FF00'", "X''"], &[]),
    ("tinyblob", ["repeat(X'FF', 255)", "X'00'"], &[]),
    ("blob", ["X'C328'", "X''"], &[]),
    ("mediumblob", ["X'0A0D1A'", "X'20'"], &[]),
    ("longblob", ["repeat(X'00FF', 200)", "X'31'"], &[]),
    ("json", [r#"'{"k": 9007199254740993,  "a": [1.0, 1e300, null, "\u00e9\n"]}'"#, "'null'"], &[]),
    ("geometry", ["ST_GeomFromText('POINT(1 2)', 4326)", "ST_GeomFromText('GEOMETRYCOLLECTION(POINT(0 0))')"], &[]),
    ("point", ["POINT(0.1, -1e300)", "POINT(0, 0)"], &[]),
    ("linestring", ["ST_GeomFromText('LINESTRING(0 0,1 1)')", "ST_GeomFromText('LINESTRING(1 1,0 0)', 3857)"], &[]),
    ("multipolygon", ["ST_GeomFromText('MULTIPOLYGON(((0 0,1 1,1 0,0 0)))')", "NULL"], &[]),
];

const MARIADB_TYPES: &[Case] = &[
    ("uuid", ["'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'", "'123e4567-e89b-12d3-a456-426655440000'"], &[]),
    ("uuid", ["'00000000-0000-0000-0000-000000000000'", "'ffffffff-ffff-ffff-ffff-ffffffffffff'"], &[]),
    ("inet4", ["'10.0.0.0'", "'255.255.255.255'"], &[]),
    ("inet6", ["'2001:db8::'", "'::ffff:10.0.0.1'"], &[]),
    ("inet6", ["'::10.0.0.1'", "'1:0:2:3:4:5:6:7'"], &[]),
];

/// Values that only MySQL and MariaDB can hold.
const ZERO_DATES: &[Case] = &[
    ("date", ["'0000-00-00'", "'2024-05-00'"], &[]),
    ("datetime(2)", ["'0000-00-00 00:00:00'", "'2024-00-00 01:02:03.04'"], &[]),
    ("timestamp NULL", ["'0000-00-00 00:00:00'", "'2000-01-01 00:00:00'"], &[]),
];

#[rustfmt::skip]
const POSTGRES_TYPES: &[Case] = &[
    ("bool", ["true", "false"], &[(Mysql, ["1", "0"]), (Sqlite, ["1", "0"])]),
    ("int2", ["'-32768'", "32767"], &[]),
    ("int4", ["'-2147483648'", "2147483647"], &[]),
    ("int8", ["'-9223372036854775808'", "9223372036854775807"], &[]),
    ("float4", ["'-3.4028235e38'", "'1.1754944e-38'"], &[]),
    ("float8", ["'-1.7976931348623157e308'", "'5e-324'"], &[]),
    ("float8", ["0.30000000000000004", "9007199254740992"], &[]),
    ("numeric", ["1e100 + 1e-100", "'NaN'"], &[]),
    ("numeric(65,30)", ["1e-30 - 1e35", "1e-30"], &[]),
    ("numeric(8,2)", ["-999999.99", "0.01"], &[]),
    ("char(3)", ["'é€😀'", "' ab'"], &[]),
    ("varchar(3)", ["'é€😀'", "'a  '"], &[]),
    ("text", ["'a\tb\nc\\''\u{1a}'", "''"], &[]),
    ("bytea", [r"'\x005c27ff00'", "''"], &[]),
    ("date", ["'0001-01-01'", "'9999-12-31'"], &[]),
    ("time", ["'23:59:59.999999'", "'00:00'"], &[(Mysql, ["23:59:59.999999", "00:00:00.000000"])]),
    ("timestamp", ["'0001-01-01 00:00:00.000001'", "'9999-12-31 23:59:59.999999'"], &[]),
    ("timestamptz", ["'2024-10-27 02:30+02'", "'9999-12-31 23:59:59.999999+00'"], &[
        (Mysql, ["2024-10-27 00:30:00.000000", "9999-12-31 23:59:59.999999"]),
        (Sqlite, ["2024-10-27 00:30:00+00:00", "9999-12-31 23:59:59.999999+00:00"]),
    ]),
    ("uuid", ["'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'", "'00000000-0000-0000-0000-000000000000'"], &[]),
    ("json", [r#"'{"k": 9007199254740993,  "k": 1e400}'"#, "'null'"], &[]),
    ("jsonb", [r#"'{"k": 9007199254740993.10}'"#, r#"'"\\"'"#], &[]),
    ("interval", ["'-1 year +2 mons -3 days 04:05:06.7'", "'2562047788:00:54'"], &[]),
    ("timetz", ["'12:00+05:45'", "'23:59:59.999999-15'"], &[]),
    ("bit(3)", ["'101'", "'000'"], &[]),
    ("varbit", ["'1'", "''"], &[]),
    ("inet", ["'10.0.0.1/8'", "'::1'"], &[]),
    ("macaddr", ["'08:00:2b:01:02:03'", "'00:00:00:00:00:00'"], &[]),
    ("point", ["'(0.1,-1e300)'", "'(0,0)'"], &[]),
    ("tsvector", ["'''a b'':1A c:2'", "''"], &[]),
    ("pg_lsn", ["'FFFFFFFF/FFFFFFFF'", "'0/0'"], &[]),
    ("int[]", ["'[-2:-1][3:3]={{1},{NULL}}'", "'{}'"], &[]),
    ("text[]", [r#"'{"NULL",NULL,"a\"b",""}'"#, r#"'{" "}'"#], &[]),
    ("tstzrange", ["'[2024-01-01 00:00+01,infinity)'", "'empty'"], &[]),
    ("mood", ["'it''s'", "'ok'"], &[]),
    ("code", ["'abc'", "''"], &[]),
    ("pair", [r#"'(1,"a ""b""")'"#, "'(,)'"], &[]),
];

#[rustfmt::skip]
const SQLITE_TYPES: &[Case] = &[
    ("BOOLEAN", ["1", "0"], &[(Postgres, ["t", "f"])]),
    ("INTEGER", ["-9223372036854775807 - 1", "9223372036854775807"], &[]),
    ("TINYINT", ["9007199254740993", "0"], &[]),
    ("DOUBLE", ["-1.7976931348623157e308", "5e-324"], &[]),
    ("FLOAT", ["0.1 + 0.2", "9007199254740992"], &[]),
    ("DECIMAL(4,2)", ["123.456", "-9223372036854775807"], &[]),
    ("TEXT", ["'a\tb\nc\\''\u{1a}'", "''"], &[]),
    ("VARCHAR(2)", ["'é€😀 '", "'007'"], &[]),
    ("BLOB", ["x'005c27ff00'", "x''"], &[]),
    ("DATE", ["'0001-01-01'", "'9999-12-31'"], &[]),
    ("TIME", ["'23:59:59.999999'", "'00:00:00'"], &[(Mysql, ["23:59:59.999999", "00:00:00.000000"])]),
    ("DATETIME", ["'9999-12-31 23:59:59.999999'", "'2024-02-29T01:02:03.400Z'"], &[
        (Mysql, ["9999-12-31 23:59:59.999999", "2024-02-29 01:02:03.400000"]),
        (Postgres, ["9999-12-31 23:59:59.999999", "2024-02-29 01:02:03.4"]),
    ]),
    ("TIMESTAMPTZ", ["'2024-01-01 00:30:00+02:00'", "'1969-12-31T23:59:59.5Z'"], &[
        (Mysql, ["2023-12-31 22:30:00.000000", "1969-12-31 23:59:59.500000"]),
        (Postgres, ["2023-12-31 22:30:00+00", "1969-12-31 23:59:59.5+00"]),
    ]),
    ("JSON", [r#"'{"k": 9007199254740993,  "k": 1e400}'"#, "'null'"], &[]),
    ("", ["7", "'seven'"], &[]),
];

on_engines!(every_type_arrives_exactly:
    postgres_to_postgres(Postgres, Postgres), postgres_to_sqlite(Postgres, Sqlite),
    postgres_to_mysql(Postgres, Mysql), postgres_to_mariadb(Postgres, Mariadb),
    sqlite_to_postgres(Sqlite, Postgres), sqlite_to_sqlite(Sqlite, Sqlite),
    sqlite_to_mysql(Sqlite, Mysql), sqlite_to_mariadb(Sqlite, Mariadb),
    mysql_to_postgres(Mysql, Postgres), mysql_to_sqlite(Mysql, Sqlite),
    mysql_to_mysql(Mysql, Mysql), mysql_to_mariadb(Mysql, Mariadb),
    mariadb_to_postgres(Mariadb, Postgres), mariadb_to_sqlite(Mariadb, Sqlite),
    mariadb_to_mysql(Mariadb, Mysql), mariadb_to_mariadb(Mariadb, Mariadb),
);
on_both_servers!(
    a_created_table_has_the_closest_types,
    created_tables_serve_the_application,
    names_work_or_are_refused
);

fn cases(from: Engine, to: Engine) -> Vec<Case> {
    let zero_dates = if to.is_mysql_family() { ZERO_DATES } else { &[] };
    match from {
        Postgres => POSTGRES_TYPES.into(),
        Sqlite => SQLITE_TYPES.into(),
        Mysql => [MYSQL_TYPES, zero_dates].concat(),
        Mariadb => [MYSQL_TYPES, MARIADB_TYPES, zero_dates].concat(),
    }
}

fn is_float(declared: &str) -> bool {
    ["float", "double"].iter().any(|name| declared.to_lowercase().starts_with(name))
}

/// The rows as `id`, `nth` and a value for each case, with every digit of each float.
fn read(database: &Database, from: Engine, table: &str, cases: &[Case]) -> Result<Vec<Row>> {
    let column = |(at, (declared, ..)): (usize, &Case)| match database.engine() {
        Postgres if is_float(declared) => format!(", CAST(c{at} AS float8)"),
        Postgres | Sqlite => format!(", c{at}"),
        _ if is_float(declared) => format!(", CAST(c{at} AS DOUBLE)"),
        _ if from.is_mysql_family() && declared.starts_with("bit") => format!(", CAST(c{at} AS UNSIGNED)"),
        _ if declared.ends_with("zerofill") => format!(", c{at} + 0"),
        _ if *declared == "json" => format!(", CAST(c{at} AS CHAR)"),
        _ => format!(", c{at}"),
    };
    let columns: String = cases.iter().enumerate().map(column).collect();
    database.session()?.rows(&format!("SELECT id, nth {columns} FROM {table} ORDER BY id"))
}

fn assert_arrived(cluster: &Cluster, cases: &[Case], step: &str) -> Result<()> {
    cluster.wait()?;
    let (from, to) = (cluster.source.engine(), cluster.target.engine());
    let family = |engine: Engine| if engine == Mariadb { Mysql } else { engine };
    for table in ["keyed", "keyless"] {
        let (sent, found) = (read(&cluster.source, from, table, cases)?, read(&cluster.target, from, table, cases)?);
        let ids = |rows: &[Row]| rows.iter().map(|row| row[..2].to_vec()).collect::<Vec<_>>();
        assert_eq!(ids(&found), ids(&sent), "{table} after {step}");
        for (sent, found) in sent.iter().zip(&found) {
            let nth: usize = sent[1].as_deref().context("nth is never NULL")?.parse()?;
            for (((declared, _, printed), value), arrived) in cases.iter().zip(&sent[2..]).zip(&found[2..]) {
                let other_form = printed.iter().find(|(engine, _)| *engine == family(to));
                let expected = other_form.and_then(|(_, forms)| forms.get(nth).copied()).or(value.as_deref());
                let exact = |text: Option<&str>| match text {
                    Some(text) if is_float(declared) => text.parse::<f64>().map(|number| Some(format!("{number:e}"))),
                    text => Ok(text.map(String::from)),
                };
                assert_eq!(
                    exact(arrived.as_deref())?,
                    exact(expected)?,
                    "{declared} in row {:?} of {table} after {step}",
                    sent[0]
                );
            }
        }
    }
    Ok(())
}

/// A few rows go one by one, and many go as a set. A row has the first values, the second, or NULLs, as `nth` says.
fn every_type_arrives_exactly(from: Engine, to: Engine) -> Result<()> {
    let cases = cases(from, to);
    let on_both = |sql: String| ["keyed", "keyless"].map(|table| sql.replace("@@", table) + ";").concat();
    let values = |nth: usize| cases.iter().map(move |(_, values, _)| values.get(nth).copied().unwrap_or("NULL"));
    let insert = |ids: std::ops::Range<usize>| {
        let row = |id: usize| format!("({id}, {}, {})", id % 3, values(id % 3).collect::<Vec<_>>().join(", "));
        on_both(format!("INSERT INTO @@ VALUES {}", ids.map(row).collect::<Vec<_>>().join(", ")))
    };
    let update = |nth: usize, rows: &str| {
        let set: String = values(nth).enumerate().map(|(at, value)| format!(", c{at} = {value}")).collect();
        on_both(format!("UPDATE @@ SET nth = {nth} {set} WHERE id {rows}"))
    };
    let own_types = "CREATE TYPE mood AS ENUM ('ok', 'it''s'); CREATE DOMAIN code AS varchar(3);
                     CREATE TYPE pair AS (n int, note text);";
    let own_types = if from == Postgres { own_types } else { "" };
    let charset = if from.is_mysql_family() { "CHARSET utf8mb4" } else { "" };
    let columns: String = cases.iter().enumerate().map(|(at, (declared, ..))| format!(", c{at} {declared}")).collect();
    let source = database(
        from,
        &format!(
            "{own_types} CREATE TABLE keyed (id integer PRIMARY KEY, nth integer {columns}) {charset};
             CREATE TABLE keyless (id integer, nth integer {columns}) {charset}; {}",
            insert(1..31)
        ),
    )?;
    let mut cluster = Cluster::new(&source, &to.create()?, "")?;
    cluster.start(EAST)?;
    cluster.start_with(WEST, &[("TRAILGATE_LOG", "trailgate=debug")])?;
    assert_arrived(&cluster, &cases, "the load")?;
    let steps = [
        ("a few inserts", insert(31..34)),
        ("many inserts", insert(34..91)),
        ("a few updates", update(0, "= 1") + &update(1, "= 2") + &update(2, "= 3")),
        ("many updates", update(0, "BETWEEN 10 AND 29") + &update(1, "BETWEEN 40 AND 59")),
        ("a few deletes", on_both("DELETE FROM @@ WHERE id < 4; UPDATE @@ SET id = -id WHERE id < 7".into())),
        ("many deletes", on_both("DELETE FROM @@ WHERE id > 50".into())),
    ];
    for (step, sql) in steps {
        source.run(&sql)?;
        assert_arrived(&cluster, &cases, step)?;
    }
    assert!(!cluster.logs().contains("replaying in order"), "the set-wise path failed:\n{}", cluster.logs());
    Ok(())
}

/// The load reads the server's own text, while the binlog holds a binary form that Trailgate has to print.
#[test]
fn mysql_json_arrives_as_the_server_prints_it() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let any_bits = std::iter::repeat_with(|| f64::from_bits(random.u64(..))).filter(|number| number.is_finite());
    let mut doubles: Vec<f64> = any_bits.take(300).collect();
    for power in -25..25 {
        doubles.extend([1.0, -1.5, 1.234_567_890_123_456_7, random.f64()].map(|digits| digits * 10f64.powi(power)));
    }
    let others = [
        r#"'[0, -0.0, 0.0, 5e-324, 1.7976931348623157e308, true, false, null, {}, [], [[{"": ""}]]]'"#,
        "'[32767, 32768, -32769, 65536, 2147483648, -2147483649, 4294967296, -9223372036854775808, 18446744073709551615]'",
        r#"'{"bb": 1, "a": 2, "é": 3, "q\"\\": "\u0000\u0001\b\t\n\u000b\f\r\u001f\u007f\/\u2028\ud83d\ude00"}'"#,
        r#"'"text"'"#,
        "'-1'",
        "'null'",
        "JSON_ARRAY(1.00000000000000000001, -0.50, 100.00, CAST(0 AS DECIMAL(9,3)), CAST(-7 AS DECIMAL(65,0)))",
        "JSON_ARRAY(DATE '2024-02-29', TIMESTAMP '9999-12-31 23:59:59.5', TIME '-838:59:58.000001', TIME '01:02:03')",
        "JSON_ARRAY(X'00FF', b'101', CAST(repeat('x', 200) AS BINARY), CAST(1 AS UNSIGNED))",
        "CAST(1.50 AS JSON)",
        "JSON_OBJECT('long', repeat('é', 70000), 'inline', 70000, 'small', JSON_ARRAY(70000, -1))",
        "concat('[', repeat('{\"k\": [1, 100000, 0.5]}, ', 5000), '0]')",
        "concat(repeat('[', 99), repeat(']', 99))",
    ];
    let documents = doubles.iter().map(|number| format!("JSON_ARRAY({number:e})")).chain(others.map(String::from));
    let rows: Vec<String> = documents.map(|document| format!("({document})")).collect();
    let insert = format!("INSERT INTO j (d) VALUES {}", rows.join(", "));
    let table = "CREATE TABLE j (id int AUTO_INCREMENT PRIMARY KEY, d json)";
    let cluster = replicating(Mysql, Postgres, &format!("{table}; {insert}"))?;
    cluster.source.run(&insert)?;
    cluster.wait()?;
    let sent = cluster.source.session()?.rows("SELECT id, CAST(d AS CHAR) FROM j ORDER BY id")?;
    let found = cluster.target.session()?.rows("SELECT id, d FROM j ORDER BY id")?;
    assert_eq!(found.len(), 2 * rows.len());
    found.iter().zip(&sent).for_each(|(found, sent)| assert_eq!(found, sent));
    Ok(())
}

fn a_created_table_has_the_closest_types(engine: Engine) -> Result<()> {
    let to_postgres = [
        ("tinyint(1)", "smallint"),
        ("smallint unsigned", "integer"),
        ("int", "integer"),
        ("int unsigned", "bigint"),
        ("bigint unsigned", "numeric(20,0)"),
        ("bit(1)", "boolean"),
        ("float", "real"),
        ("double", "double precision"),
        ("decimal(30,10)", "numeric(30,10)"),
        ("date", "date"),
        ("datetime(6)", "timestamp without time zone"),
        ("timestamp(6) NULL", "timestamp with time zone"),
        ("time(6)", "interval"),
        ("longtext", "text"),
        ("varbinary(9)", "bytea"),
        ("point", "bytea"),
        if engine == Mysql { ("json", "json") } else { ("uuid", "uuid") },
    ];
    let from_postgres = [
        ("boolean", "tinyint(1)"),
        ("numeric(30,10)", "decimal(30,10)"),
        ("numeric", "longtext"),
        ("int[]", "longtext"),
        ("interval", "longtext"),
        ("jsonb", "longtext"),
        ("uuid", "char(36)"),
        ("timestamptz", "datetime(6)"),
        ("time", "time(6)"),
        ("varchar(9)", "varchar(9)"),
        ("text", "longtext"),
        ("bytea", "longblob"),
    ];
    let kept = ["bit(9)", "decimal(9,2)", "timestamp(3)", "time(2)", "enum('a','b')", "set('a','b')", "point"];
    let mut between = kept.map(|name| (name, name)).to_vec();
    if engine == Mariadb {
        between.extend([("uuid", "char(36)"), ("json", "longtext")]);
    }
    let other = if engine == Mysql { Mariadb } else { Mysql };
    for (from, to, types) in
        [(engine, Postgres, &to_postgres[..]), (Postgres, engine, &from_postgres), (engine, other, &between)]
    {
        let columns: Vec<String> = types.iter().enumerate().map(|(at, (name, _))| format!("c{at} {name}")).collect();
        let cluster = replicating(from, to, &format!("CREATE TABLE x ({})", columns.join(", ")))?;
        let created = cluster.target.session()?.rows(if to == Postgres {
            "SELECT replace(format_type(atttypid, atttypmod), '(6)', '') FROM pg_attribute \
             WHERE attrelid = 'x'::regclass AND attnum > 0 ORDER BY attnum"
        } else {
            "SELECT CAST(column_type AS CHAR) FROM information_schema.columns \
             WHERE table_schema = database() AND table_name = 'x' ORDER BY ordinal_position"
        })?;
        let created: Vec<String> = created.into_iter().flatten().flatten().collect();
        assert_eq!(created, types.iter().map(|(_, name)| *name).collect::<Vec<_>>(), "{from:?} to {to:?}");
    }
    Ok(())
}

fn created_tables_serve_the_application(engine: Engine) -> Result<()> {
    let (counter, other) = ("int AUTO_INCREMENT", if engine == Mysql { Mariadb } else { Mysql });
    let identity = if engine == Mysql { "serial" } else { "int GENERATED ALWAYS AS IDENTITY" };
    for (from, to, counter) in [
        (Postgres, engine, identity),
        (Sqlite, engine, "INTEGER"),
        (engine, Postgres, counter),
        (engine, Sqlite, counter),
        (engine, other, counter),
    ] {
        let words = if from.is_mysql_family() { "('a')" } else { "('a'), ('A'), ('a '), ('á')" };
        let cluster = replicating(
            from,
            to,
            &format!(
                "CREATE TABLE app (id {counter} PRIMARY KEY, seat int NOT NULL UNIQUE, n int DEFAULT -7,
                                   note varchar(9) DEFAULT 'it''s', made timestamp NULL DEFAULT CURRENT_TIMESTAMP);
                 CREATE INDEX by_n ON app (n, seat);
                 CREATE TABLE words (k varchar(9) NOT NULL PRIMARY KEY, v int); INSERT INTO words (k) VALUES {words}"
            ),
        )?;
        cluster.source.run("UPDATE words SET v = 1 WHERE k = 'a'; DELETE FROM words WHERE k = 'a ' AND v IS NULL")?;
        cluster.converge()?;

        let (target, pair) = (&cluster.target, format!("{from:?} to {to:?}"));
        target.run("INSERT INTO app (seat) VALUES (10), (20)")?;
        let rows = target.show("SELECT id, seat, n, note FROM app WHERE made > '2020-01-01'")?;
        assert_eq!(rows, "1|10|-7|it's 2|20|-7|it's", "{pair}");
        for refused in ["app (seat) VALUES (10)", "app (seat) VALUES (NULL)", "words (k) VALUES ('a')"] {
            assert!(target.run(&format!("INSERT INTO {refused}")).is_err(), "{pair}: {refused}");
        }
        let indexes_on_n = target.number(match to {
            Postgres => "SELECT count(*) FROM pg_indexes WHERE tablename = 'app' AND indexdef LIKE '%(n, seat)'",
            Sqlite => "SELECT count(*) FROM pragma_index_list('app') l, pragma_index_info(l.name) i WHERE i.name = 'n'",
            _ => {
                "SELECT count(*) FROM information_schema.statistics \
                  WHERE table_schema = database() AND table_name = 'app' AND column_name = 'n'"
            }
        })?;
        assert_eq!(indexes_on_n, 1, "{pair}");
    }
    Ok(())
}

fn names_work_or_are_refused(engine: Engine) -> Result<()> {
    let (longest, too_long) = ("é".repeat(32), "n".repeat(65));
    for (from, to, table, name) in [
        (Sqlite, engine, format!("{too_long} (x int)"), too_long.as_str()),
        (Sqlite, engine, format!("x ({too_long} int)"), &too_long),
        (engine, Postgres, format!("x (\"{longest}\" int)"), &longest),
        (Postgres, engine, "x (\"twin\" int, \"TWIN\" int)".into(), "TWIN"),
    ] {
        let cluster = Cluster::new(&database(from, &format!("CREATE TABLE {table}"))?, &to.create()?, "")?;
        cluster.command(&["check"])?.expect(2, &[name])?;
    }
    let columns = format!("\"key\" integer PRIMARY KEY, \"a`b\" integer, \"{}\" integer", "é".repeat(64));
    let cluster = replicating(Sqlite, engine, &format!("CREATE TABLE \"order\" ({columns})"))?;
    let insert = format!("INSERT INTO \"order\" SELECT n, n, n FROM {}", series(20));
    for change in [&insert, "UPDATE \"order\" SET \"a`b\" = 0", "DELETE FROM \"order\" WHERE \"key\" = 1"] {
        cluster.source.run(change)?;
        cluster.converge()?;
    }
    Ok(())
}

const NULL: &str = "'null'";
const CUT: &str = "'cut'";
const EPOCH: &str = "{ value = '1970-01-01' }";

/// Each case is the source's type, a value, the type of a column that the target has already, a rule, and its result.
fn misfits_stop_until_a_rule_covers_them(from: Engine, to: Engine, cases: &[[&str; 5]]) -> Result<()> {
    let (source, target) = (from.create()?, to.create()?);
    for (nth, [declared, _, existing, ..]) in cases.iter().enumerate() {
        for (database, column) in [(&source, declared), (&target, existing)] {
            if !column.is_empty() {
                database.run(&format!("CREATE TABLE misfit{nth} (id integer PRIMARY KEY, odd {column})"))?;
            }
        }
    }
    let mut cluster = Cluster::running(&source, &target, "#rules")?;
    for (nth, [_, value, _, rule, result]) in cases.iter().enumerate() {
        let table = format!("misfit{nth}");
        source.run(&format!("INSERT INTO {table} VALUES (8812, {value})"))?;
        cluster.stops(&["a value does not fit the target", &table, "id = 8812", "odd", "on_invalid"])?;
        assert_eq!(target.number(&format!("SELECT count(*) FROM {table}"))?, 0);
        cluster.command(&["check", "--data"])?.expect(2, &[&table, "id = 8812", "odd"])?;

        cluster
            .edit("#rules", &format!("[flows.main.table.{table}]\ncolumn.odd = {{ on_invalid = {rule} }}\n#rules"))?;
        cluster.start_both()?;
        until("both nodes are up", || Ok(cluster.command(&["start"])?.status == 0))?;
        cluster.wait()?;
        assert_eq!(target.show(&format!("SELECT odd FROM {table}"))?, *result, "{value}");
    }
    cluster.run(&["check", "--data"]).map(drop)
}

#[test]
fn mysql_misfits_stop_until_a_rule_covers_them() -> Result<()> {
    let cases = [
        ["date", "'0000-00-00'", "", EPOCH, "1970-01-01"],
        ["datetime", "'2024-05-00 01:02:03'", "", NULL, "NULL"],
        ["text", "concat('a', char(0 USING utf8mb4), 'b')", "", CUT, "ab"],
    ];
    misfits_stop_until_a_rule_covers_them(Mysql, Postgres, &cases)
}

#[test]
fn postgres_misfits_stop_until_a_rule_covers_them() -> Result<()> {
    let cases = [
        ["float8", "'NaN'", "", NULL, "NULL"],
        ["numeric(8,2)", "'NaN'", "", "{ value = '0' }", "0.00"],
        ["timestamptz", "'infinity'", "", NULL, "NULL"],
        ["date", "'0044-03-15 BC'", "", EPOCH, "1970-01-01"],
        ["text", "'é€😀x'", "varchar(3) CHARSET utf8mb4", CUT, "é€😀"],
        ["text", "'1'", "enum('a', 'b')", "{ value = 'b' }", "b"],
    ];
    misfits_stop_until_a_rule_covers_them(Postgres, Mysql, &cases)
}

#[test]
fn sqlite_misfits_stop_until_a_rule_covers_them() -> Result<()> {
    let cases = [
        ["INTEGER", "'none'", "", NULL, "NULL"],
        ["REAL", "9e999", "", NULL, "NULL"],
        ["TEXT", "'ab  '", "varchar(2)", CUT, "ab"],
    ];
    misfits_stop_until_a_rule_covers_them(Sqlite, Mariadb, &cases)
}

#[test]
fn check_finds_misfits_before_the_table_exists_and_rules_shape_it() -> Result<()> {
    let insert = |id: u32| format!("INSERT INTO dates VALUES ({id}, '0000-00-00', '2024-05-00', '0000-00-00')");
    let source = database(
        Mariadb,
        &format!(
            "CREATE TABLE dates (id int PRIMARY KEY, nulled date NOT NULL, worded date NOT NULL, swapped date NOT NULL);
             INSERT INTO dates VALUES (1, '2024-01-01', '2024-01-02', '2024-01-03'); {}",
            insert(8812)
        ),
    )?;
    let mut cluster = Cluster::new(&source, &Postgres.create()?, "[flows.main.table.dates]\n#rules")?;
    cluster.run(&["check"])?;
    for (column, rule) in
        [("nulled", "on_invalid = 'null'"), ("worded", "type = 'text'"), ("swapped", &format!("on_invalid = {EPOCH}"))]
    {
        cluster.command(&["check", "--data"])?.expect(2, &["dates", "id = 8812", column])?;
        cluster.edit("#rules", &format!("column.{column} = {{ {rule} }}\n#rules"))?;
    }
    cluster.run(&["check", "--data"])?;
    cluster.run(&["check", "--sql"])?.expect(0, &["CREATE TABLE", "dates", "worded", "text"])?;
    assert_eq!(cluster.target.tables()?, [""; 0]);

    let on_key = "column.id = { on_invalid = 'null' }";
    cluster.edit("#rules", on_key)?;
    cluster.command(&["check"])?.expect(2, &["on_invalid", "key"])?;
    cluster.edit(on_key, "")?;

    cluster.start_both()?;
    cluster.wait()?;
    source.run(&insert(8813))?;
    cluster.wait()?;
    assert_eq!(
        cluster.target.show("SELECT * FROM dates")?,
        "1|2024-01-01|2024-01-02|2024-01-03 8812|NULL|2024-05-00|1970-01-01 8813|NULL|2024-05-00|1970-01-01"
    );
    Ok(())
}
