//! Expressions give the answers that PostgreSQL gives.

use crate::database;
use anyhow::Result;
use fastrand::Rng;
use trailgate_chaos_tests::database::{Engine::Postgres, Row as Texts};
use trailgate_config::{Cluster, STARTER, Stamp};
use trailgate_protocol::row::{Cell, Row};
use trailgate_protocol::schema::{Column, Kind, Table, TableName};

/// For each type, a letter that stands for it, its leaves, and its forms. In a form, `$` and a letter is a part.
const GRAMMAR: [(char, &str, &str); 7] = [
    (
        'i',
        "i; j; 0; 1; 2; 3; 7; (-2); CAST(NULL AS integer)",
        "$i + $i; $i - $i; $i * $i; $i / nullif($i, 0); $i % nullif($i, 0); - $i; abs($i); length($s); strpos($s, $s); \
         position($s IN $s); $d - $d; CAST($b AS integer); CAST($n % 100 AS integer); mod($i, 3)",
    ),
    (
        'n',
        "n; m; 0.5; 1.10; (-2.345); 1000000.000001; 0.00; 1e3; CAST(i AS numeric); 12345678901234567890",
        "$n + $n; $n - $i; $n * $n; $n / nullif($n, 0); $n % nullif($n, 0); - $n; abs($n); round($n); round($n, $i % 5); \
         trunc($n, $i % 5); floor($n); ceil($n); CAST($n % 1000 AS numeric(7, 2)); extract(year FROM $d); extract(week FROM $d); \
         extract(dow FROM $d); extract(doy FROM $t); extract(second FROM $t); extract(epoch FROM $t); extract(quarter FROM $t); \
         CAST(CAST($n AS text) AS numeric); CAST($f AS numeric)",
    ),
    (
        'f',
        "f; CAST(0.1 AS float8); CAST(n AS float8)",
        "$f + $f; $f * $i; $f / 3; $f - $n; round($f); floor($f); abs($f)",
    ),
    (
        's',
        "s; u; 'a'::text; ''::text; 'a%'::text; '_b%'::text; ' It''s '::text; '日本'::text; CAST(NULL AS text)",
        "$s || $s; $s || $i; upper($s); lower($s); trim($s); ltrim($s, $s); trim(TRAILING $s FROM $s); left($s, $i); right($s, $i); \
         substring($s FROM $i FOR abs($i)); substr($s, $i); replace($s, $s, $s); lpad($s, $i % 9, $s); rpad($s, $i % 9); \
         split_part($s, $s, nullif($i, 0)); concat($s, $n, $d); CAST($n AS text); CAST($t AS text); CAST($b AS text); CAST($s AS varchar(2))",
    ),
    (
        'b',
        "b; true; false; CAST(NULL AS boolean)",
        "$b AND $b; $b OR $b; NOT $b; $i < $n; $n = $n; $s <= $s; $s <> $s; $d > $t; $f >= $i; $t >= '2024-02-29'; $s IS NULL; \
         $n IS NOT NULL; $b IS NOT TRUE; $b IS FALSE; $i IS DISTINCT FROM $i; $i IN ($i, $i, $i); $s NOT IN ($s, $s); \
         $n BETWEEN $i AND $n; $d NOT BETWEEN $d AND $d; $s LIKE $s; $s NOT ILIKE $s; starts_with($s, $s)",
    ),
    ('d', "d; DATE '2024-01-31'; DATE '1969-12-28'", "$d + $i % 999; $d - $i % 999; CAST($t AS date)"),
    (
        't',
        "t; TIMESTAMP '2023-12-31 23:59:59.5'",
        "$t + INTERVAL '1 month'; $t - INTERVAL '1 year 36 hours'; $d + INTERVAL '90 minutes'; date_trunc('week', $t); \
         date_trunc('quarter', $t); date_trunc('minute', $t); CAST($d AS timestamp)",
    ),
];
/// With `$x` for the type that is asked for.
const OF_ANY_TYPE: &str = "CASE WHEN $b THEN $x ELSE $x END; CASE $i WHEN $i THEN $x WHEN 1 THEN $x END; coalesce($x, $x); nullif($x, $x); greatest($x, $x, $x); least($x, $x)";
const COLUMNS: [(&str, &str, Kind, &str); 10] = [
    ("i", "integer", Kind::Integer { bits: 32, unsigned: false }, "0; 1; 2; 5; -1; -7"),
    ("j", "integer", Kind::Integer { bits: 32, unsigned: false }, "0; 1; 3; 9; -3"),
    ("n", "numeric(12, 3)", Kind::Decimal { limit: Some((12, 3)) }, "0; 2.5; -2.5; 0.001; 9999.995; 1"),
    ("m", "numeric", Kind::Decimal { limit: None }, "3; 0.000000000000000000007; -123456789.123456789; 10000; 1.50"),
    ("f", "float8", Kind::Float { bits: 64 }, "0.5; 1.5; -2.5; 0.1; 1234.5678"),
    ("s", "text", Kind::Text { max_chars: None }, "a; ab; Abc; a,b,c; 日b本; aaa"),
    ("u", "text", Kind::Text { max_chars: None }, "%; a_; ,; b; %b%c; A%"),
    ("b", "boolean", Kind::Boolean, "t; f"),
    ("d", "date", Kind::Date, "2024-02-29; 2021-01-03; 1900-03-01; 2025-12-31"),
    (
        "t",
        "timestamp",
        Kind::Timestamp { digits: 6 },
        "2024-02-29 00:00:00; 1969-12-31 23:59:59.000001; 2023-03-31 12:30:45.25",
    ),
];

fn pick<'a>(random: &mut Rng, choices: &'a str) -> &'a str {
    random.choice(choices.split("; ").collect::<Vec<_>>()).expect("there is a choice")
}

fn expression(random: &mut Rng, of: char, depth: u8) -> String {
    let (_, leaves, forms) = GRAMMAR.iter().find(|(letter, ..)| *letter == of).expect("the letter is a type");
    let choices = match random.u8(..10) {
        _ if depth == 0 => return pick(random, leaves).into(),
        0..2 => return pick(random, leaves).into(),
        2..4 => OF_ANY_TYPE,
        _ => forms,
    };
    let form = pick(random, choices).replace("$x", &format!("${of}"));
    let mut pieces = form.split('$');
    let start = pieces.next().unwrap_or_default().to_owned();
    let filled = pieces.fold(start, |so_far, piece| {
        so_far + &expression(random, char::from(piece.as_bytes()[0]), depth - 1) + &piece[1..]
    });
    format!("({filled})")
}

/// What the expression gives for each row, or `Err` with the reason.
fn evaluate(sql: &str, rows: &[Texts]) -> Result<Vec<Option<String>>> {
    let file = format!("{STARTER}table.x.set.answer = \"\"\"{sql} \"\"\"");
    let cluster = Cluster::parse("cluster.toml", &file, "/".into())?;
    let name = TableName { schema: "public".into(), name: "x".into(), in_default_schema: true };
    let columns = COLUMNS.map(|(name, native, kind, _)| Column { name: name.into(), kind, native_type: native.into() });
    let table = Table { columns: columns.into(), ..Table::named(name.clone()) };
    let shaper = cluster.routes[0].mappings.of(&name)[0].compile(&table, "shop", None)?;
    let answer = |row: &Texts| {
        let (mut packed, mut out) = (Vec::new(), Vec::new());
        trailgate_protocol::row::put_row(&mut packed, |out| {
            row.iter().for_each(|text| text.as_ref().map_or(Cell::Null, |text| Cell::Text(text.as_bytes())).put(out));
            anyhow::Ok(())
        })?;
        shaper.load(Row::take(&mut &packed[..], COLUMNS.len())?, Stamp::default(), &mut out)?;
        Ok(Row::take(&mut &out[..], COLUMNS.len() + 1)?.cells().last().and_then(Cell::to_text))
    };
    rows.iter().map(answer).collect()
}

#[test]
fn random_expressions_agree_with_postgres() -> Result<()> {
    let seed = std::env::var("EXPRESSION_SEED").map_or(Ok(1), |seed| seed.parse())?;
    let random = &mut Rng::with_seed(seed);
    let columns = COLUMNS.map(|(name, native, ..)| format!("{name} {native}")).join(", ");
    let mut session = database(Postgres, &format!("CREATE TABLE x ({columns})"))?.session()?;
    for _ in 0..16 {
        let values =
            COLUMNS.map(
                |(.., values)| if random.u8(..7) == 0 { "NULL".into() } else { format!("'{}'", pick(random, values)) },
            );
        session.run(&format!("INSERT INTO x VALUES ({})", values.join(", ")))?;
    }
    let (rows, mut differences, mut values) = (session.rows("SELECT * FROM x")?, Vec::new(), 0);
    for _ in 0..3000 {
        let of = ['i', 'n', 'n', 's', 's', 'b', 'b', 'd', 't'][random.usize(..9)];
        let sql = format!("CAST({} AS text)", expression(random, of, 3));
        let theirs: Vec<_> = session.rows(&format!("SELECT {sql} FROM x"))?.into_iter().flatten().collect();
        values += theirs.iter().flatten().count();
        match evaluate(&sql, &rows) {
            Ok(ours) => {
                let unequal = ours.iter().zip(&theirs).zip(&rows).find(|((ours, theirs), _)| ours != theirs);
                differences.extend(
                    unequal.map(|((ours, theirs), row)| format!("{sql}\n  {ours:?}, not {theirs:?}, for {row:?}")),
                );
            }
            Err(error) => differences.push(format!("{sql}\n  {error}")),
        }
    }
    differences.sort_by_key(String::len);
    assert!(
        differences.is_empty(),
        "{} differ:\n{}",
        differences.len(),
        differences[..differences.len().min(12)].join("\n")
    );
    assert!(values > 25_000, "only {values} answers were not NULL");
    Ok(())
}

#[test]
fn what_postgres_has_no_answer_for_has_none_here() -> Result<()> {
    let columns = COLUMNS.map(|(name, native, ..)| format!("{name} {native}")).join(", ");
    let row = "INSERT INTO x VALUES (0, -1, 0, 1e30, 0, 'x', 'a\\', true, '2024-01-01', '2024-01-01')";
    let mut session = database(Postgres, &format!("CREATE TABLE x ({columns}); {row}"))?.session()?;
    let rows = session.rows("SELECT * FROM x")?;
    let cases = "1 / i; 1 % i; 1 / n; 1 % n; 1 / f; CAST(m AS bigint); CAST(m AS numeric(9, 2)); CAST(40000 + i AS smallint); \
        9223372036854775807 - j; CAST(s AS integer); CAST(s AS date); CAST(s AS boolean); substr(s, 1, j); split_part(s, ',', i); \
        'ab' LIKE u; s + 1; d = 3; NOT s; lower(i); nosuch(i); nosuch; d < '2024-02-30'; i IN ('x')";
    for sql in cases.split("; ") {
        assert!(session.rows(&format!("SELECT {sql} FROM x")).is_err(), "PostgreSQL has an answer for {sql}");
        assert!(evaluate(sql, &rows).is_err(), "there is an answer for {sql}");
    }
    Ok(())
}
