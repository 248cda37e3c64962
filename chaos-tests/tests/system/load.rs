//! The first copy: its four modes, and the tables that it creates.

use crate::{T, database, for_each_engine, replicating};
use anyhow::Result;
use trailgate_chaos_tests::cluster::{Cluster, EAST, WEST};
use trailgate_chaos_tests::database::Engine::{self, Postgres, Sqlite};
use trailgate_chaos_tests::workload::series;

for_each_engine!(
    with_mysql:
    each_mode_treats_existing_rows_as_it_says,
    a_finished_table_is_not_copied_again,
    a_target_that_cannot_take_the_rows_is_refused
);

fn each_mode_treats_existing_rows_as_it_says(engine: Engine) -> Result<()> {
    let expected =
        [("empty", "2|0 9|0"), ("replace", "1|1 2|1 3|1"), ("merge", "1|1 2|1 3|1 9|0"), ("none", "2|0 3|1 9|0")];
    for (mode, rows) in expected {
        let source =
            database(engine, &format!("{T} INSERT INTO t VALUES (1, 1), (2, 1); CREATE TABLE other (x integer);"))?;
        let target = database(
            engine,
            &format!(
                "{T} INSERT INTO t VALUES (2, 0), (9, 0); CREATE TABLE kid (p integer, FOREIGN KEY (p) REFERENCES t (id));"
            ),
        )?;
        let mut cluster = Cluster::new(&source, &target, &format!("load = '{mode}'"))?;
        cluster.start(EAST)?;
        cluster.await_state("capture", "running")?;
        cluster.in_trail("INSERT INTO t VALUES (3, 1)")?;
        cluster.start(WEST)?;
        if mode == "empty" {
            cluster.stops(&["already has rows", "\"replace\""])?;
            assert_eq!(target.tables()?, ["\"kid\"", "\"t\""], "nothing is created before every table is checked");
        } else {
            cluster.wait()?;
            assert_eq!(target.show("SELECT * FROM other")?, "");
        }
        assert_eq!(target.show("SELECT * FROM t")?, rows, "{mode}");
        cluster.command(&["resync", "main", "--yes"])?.expect(0, &[])?;
        assert_eq!(cluster.converge()?, 3, "{mode}");
    }
    Ok(())
}

fn a_finished_table_is_not_copied_again(engine: Engine) -> Result<()> {
    let source = database(
        engine,
        &format!(
            "{T} INSERT INTO t SELECT n, 0 FROM {}; CREATE TABLE z (x integer); INSERT INTO z VALUES (-1);",
            series(50)
        ),
    )?;
    let target = database(engine, "CREATE TABLE z (x integer CHECK (x > 0))")?;
    let mut cluster = Cluster::new(&source, &target, "tables = ['t']")?;
    cluster.start_both()?;
    cluster.wait()?;
    target.run("UPDATE t SET v = 77 WHERE id = 1")?;
    cluster.edit("['t']", "['t', 'z']")?;
    cluster.start_both()?;
    cluster.stops(&["the target refused a row", ".z"])?;

    source.run("UPDATE z SET x = 1; UPDATE t SET v = 2 WHERE id = 2")?;
    cluster.command(&["start"])?.expect(0, &[])?;
    cluster.wait()?;
    assert_eq!(
        (target.show("SELECT * FROM t WHERE v > 0")?.as_str(), target.show("SELECT * FROM z")?.as_str()),
        ("1|77 2|2", "1")
    );
    cluster.command(&["resync", "main", "--table", "t", "--yes"])?.expect(0, &[])?;
    cluster.converge().map(drop)
}

fn a_target_that_cannot_take_the_rows_is_refused(engine: Engine) -> Result<()> {
    let cases =
        [("id integer", "no such column"), ("id integer, v integer, w integer NOT NULL", "NOT NULL with no default")];
    for (columns, cause) in cases {
        let cluster =
            Cluster::new(&database(engine, T)?, &database(engine, &format!("CREATE TABLE t ({columns})"))?, "")?;
        cluster.command(&["check"])?.expect(2, &["does not match", cause])?;
    }
    Ok(())
}

#[test]
fn a_table_is_created_on_postgres_as_it_is_on_postgres() -> Result<()> {
    let cluster = replicating(
        Postgres,
        Postgres,
        r#"CREATE SCHEMA "Odd schema"; CREATE EXTENSION citext; CREATE EXTENSION btree_gist; CREATE EXTENSION pg_trgm;
           CREATE TYPE "Odd schema".mood AS ENUM ('sad', 'it''s ok'); ALTER TYPE "Odd schema".mood ADD VALUE 'low' BEFORE 'sad';
           CREATE FUNCTION is_even(int) RETURNS bool IMMUTABLE LANGUAGE sql AS 'SELECT $1 % 2 = 0';
           CREATE DOMAIN even AS int NOT NULL DEFAULT 2 CHECK (is_even(VALUE));
           CREATE COLLATION bytewise (locale = 'C');
           CREATE TABLE "Odd schema".wide (
               id bigserial, part int GENERATED ALWAYS AS IDENTITY, n even, moods "Odd schema".mood[] DEFAULT '{sad}',
               name varchar(20) COLLATE bytewise NOT NULL DEFAULT 'x', mail citext UNIQUE, during tsrange, gone int,
               twice int GENERATED ALWAYS AS (n * 2) STORED, PRIMARY KEY (part, id), EXCLUDE USING gist (id WITH =, during WITH &&));
           ALTER TABLE "Odd schema".wide DROP gone;
           CREATE INDEX ON "Odd schema".wide (lower(name) DESC) INCLUDE (id) WHERE n > 2;
           CREATE INDEX ON "Odd schema".wide USING gin (name gin_trgm_ops);
           INSERT INTO "Odd schema".wide (mail) VALUES ('A@b');"#,
    )?;
    cluster
        .source
        .run(r#"INSERT INTO "Odd schema".wide (n) VALUES (4); UPDATE "Odd schema".wide SET n = 8, part = DEFAULT"#)?;
    cluster.converge()?;
    let descriptions = [
        "SELECT attname, format_type(atttypid, atttypmod), attnotnull, attgenerated, attcollation::regcollation, pg_get_expr(adbin, adrelid), attidentity <> ''
         FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
         WHERE attrelid = '\"Odd schema\".wide'::regclass AND attnum > 0 AND NOT attisdropped",
        "SELECT indexdef FROM pg_indexes WHERE tablename = 'wide'",
        "SELECT conname, pg_get_constraintdef(oid) FROM pg_constraint WHERE connamespace IN ('public'::regnamespace, '\"Odd schema\"'::regnamespace)",
        "SELECT enum_range(NULL::\"Odd schema\".mood)",
    ];
    for sql in descriptions {
        assert_eq!(cluster.target.show(sql)?, cluster.source.show(sql)?);
    }
    Ok(())
}

#[test]
fn a_table_is_created_on_sqlite_as_it_is_on_sqlite() -> Result<()> {
    let cluster = replicating(
        Sqlite,
        Sqlite,
        "CREATE TABLE w (a TEXT COLLATE NOCASE, b INT DEFAULT (1 + 1), c INT AS (b * 2), d ANY UNIQUE, PRIMARY KEY (b, a)) STRICT, WITHOUT ROWID;
         CREATE INDEX by_length ON w (length(a) DESC) WHERE b > 1; INSERT INTO w (a) VALUES ('x');",
    )?;
    cluster.source.run("UPDATE w SET a = 'X', d = '007'")?;
    cluster.converge()?;
    let schema = "SELECT sql FROM sqlite_schema WHERE tbl_name = 'w' AND type <> 'trigger'";
    assert_eq!(cluster.target.show(schema)?, cluster.source.show(schema)?);
    Ok(())
}

#[test]
fn a_table_from_another_engine_gets_its_types_keys_and_indexes() -> Result<()> {
    let indexes = "CREATE UNIQUE INDEX by_name ON o (name); CREATE INDEX by_day ON o (day, price);";
    let table = format!(
        "CREATE TABLE o (id integer NOT NULL, line integer NOT NULL, name varchar(9) NOT NULL, price numeric(8,2), day date, PRIMARY KEY (line, id)); {indexes}"
    );

    let target = replicating(Sqlite, Postgres, &table)?.target.clone();
    let columns = "SELECT attnum, attname, format_type(atttypid, atttypmod), attnotnull FROM pg_attribute WHERE attrelid = 'o'::regclass AND attnum > 0";
    assert_eq!(target.show(columns)?, "1|id|bigint|t 2|line|bigint|t 3|name|text|t 4|price|numeric|f 5|day|date|f");
    let built =
        "SELECT indexrelid::regclass, indisprimary, indisunique, indkey FROM pg_index WHERE indrelid = 'o'::regclass";
    assert_eq!(target.show(built)?, "by_day|f|f|5 4 by_name|f|t|3 o_pkey|t|t|2 1");

    let target =
        replicating(Postgres, Sqlite, &format!("{table} CREATE SCHEMA sales; CREATE TABLE sales.o (big numeric)"))?
            .target
            .clone();
    let columns = "SELECT cid, name, type, \"notnull\", pk FROM pragma_table_info('o')";
    assert_eq!(
        target.show(columns)?,
        "0|id|INTEGER|1|2 1|line|INTEGER|1|1 2|name|TEXT|1|0 3|price|NUMERIC(8,2)|0|0 4|day|DATE|0|0"
    );
    assert_eq!(
        target.show("SELECT name, \"unique\" FROM pragma_index_list('o') WHERE origin = 'c'")?,
        "by_day|0 by_name|1"
    );
    assert_eq!(target.show("SELECT type FROM pragma_table_info('sales_o')")?, "TEXT");
    Ok(())
}

#[test]
fn names_that_the_target_cannot_tell_apart_or_hold_are_refused() -> Result<()> {
    let twins = Cluster::new(
        &database(Postgres, "CREATE TABLE \"T\" (x int); CREATE TABLE t (x int)")?,
        &Sqlite.create()?,
        "",
    )?;
    twins.command(&["check"])?.expect(2, &["two tables would land in one", "public.T"])?;
    let long =
        Cluster::new(&database(Sqlite, &format!("CREATE TABLE t ({} int)", "c".repeat(64)))?, &Postgres.create()?, "")?;
    long.command(&["check"])?.expect(2, &["too long"]).map(drop)
}
