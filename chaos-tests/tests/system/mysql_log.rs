//! Reading the binlog of MySQL and MariaDB: whatever a session makes of it is decoded, or stops the route.

use crate::mysql::on_both_servers;
use crate::{T, database, replicating};
use anyhow::Result;
use std::io::{self, Read};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use trailgate_chaos_tests::cluster::{Cluster, EAST, WEST};
use trailgate_chaos_tests::database::Engine::{self, Mariadb, Mysql, Postgres, Sqlite};
use trailgate_chaos_tests::servers::MysqlServer;
use trailgate_chaos_tests::workload::series;

on_both_servers!(
    the_load_and_the_log_give_the_same_values,
    text_in_any_character_set_arrives_as_a_client_reads_it,
    reduced_row_images_lose_nothing,
    rolled_back_work_does_not_arrive,
    a_write_logged_as_a_statement_stops_the_route,
    only_a_change_of_columns_stops_the_route,
    tables_whose_log_cannot_be_trusted_are_refused,
    every_transaction_arrives_once_across_cuts_and_kills,
);

fn the_load_and_the_log_give_the_same_values(engine: Engine) -> Result<()> {
    let insert = |id: u8| {
        format!(
            "INSERT INTO n VALUES (2030, -1, -1, 4000000000, 18446744073709551615);
             INSERT INTO b VALUES (X'AA{id:02X}0000', 1);
             INSERT INTO m VALUES ('-00:00:00.5', '-100:00:00.0001', '838:59:59');
             INSERT INTO e VALUES ('1', 'p,r');
             SET time_zone = '+02:00'; INSERT INTO z VALUES ('2024-10-27 02:30:00', '2024-03-31 02:30:00');
             SET time_zone = '+01:00'; INSERT INTO z VALUES ('2024-10-27 02:30:00', '2024-03-31 02:30:00')"
        )
    };
    let source = database(
        engine,
        &format!(
            "CREATE TABLE n (y year, a int, b mediumint, c int unsigned, d bigint unsigned);
             CREATE TABLE b (k binary(4) PRIMARY KEY, v int); CREATE TABLE m (a time(1), b time(4), c time(6));
             CREATE TABLE e (c enum('2', '1', 'x'), s set('p', 'q', 'r')); CREATE TABLE z (a timestamp NULL, b datetime); {}",
            insert(1)
        ),
    )?;
    let mut cluster = Cluster::new(&source, &Postgres.create()?, "")?;
    cluster.start_with(EAST, &[("TZ", "Europe/Berlin")])?;
    cluster.start_with(WEST, &[("TZ", "America/St_Johns")])?;
    cluster.wait()?;
    source.run(&format!("{}; UPDATE b SET v = 2", insert(0)))?;
    cluster.wait()?;
    for (select, rows) in [
        ("*, count(*) FROM n GROUP BY 1, 2, 3, 4, 5", "2030|-1|-1|4000000000|18446744073709551615|2"),
        ("* FROM b", r"\xaa000000|2 \xaa010000|2"),
        ("*, count(*) FROM m GROUP BY 1, 2, 3", "-00:00:00.5|-100:00:00.0001|838:59:59|2"),
        ("* FROM e", "1|p,r 1|p,r"),
        (
            "*, count(*) FROM z GROUP BY 1, 2",
            "2024-10-27 00:30:00+00|2024-03-31 02:30:00|2 2024-10-27 01:30:00+00|2024-03-31 02:30:00|2",
        ),
    ] {
        assert_eq!(cluster.target.show(&format!("SELECT {select}"))?, rows);
    }
    Ok(())
}

fn text_in_any_character_set_arrives_as_a_client_reads_it(engine: Engine) -> Result<()> {
    let upper_half = |gap: u8| hex::encode((0x80..=0xff).filter(|byte| *byte != gap).collect::<Vec<u8>>());
    // The bytes include some that the server maps otherwise than the web's encodings of the same name do.
    let mut sets = vec![
        ("latin1", "é€", upper_half(0)),
        ("cp1251", "Жя", upper_half(0x98)),
        ("gbk", "中文", "D6D0A1A4A1AA815C".into()),
        ("sjis", "表ｱ", "955C815F8160817C5C7E".into()),
        ("utf16", "é中", "FEFFD83DDE000020".into()),
        ("ucs2", "é中", "FEFF01000020".into()),
        ("utf8mb3", "é中", "EFBBBFEFBFBD".into()),
    ];
    if engine == Mysql {
        sets.push(("gb18030", "中ß", "D6D0813081309439FC36A8BC".into()));
    }
    let each = |sql: &dyn Fn(&str, &str, &str) -> String| -> String {
        sets.iter().map(|(set, word, bytes)| sql(set, word, bytes)).collect()
    };
    let tables = each(&|set, word, _| {
        format!(
            "CREATE TABLE in_{set} (k varchar(9) PRIMARY KEY, n int, e enum('x', '{word}'), fixed char(9),
                                    s set('x', '{word}'), body text, other varchar(9) CHARSET utf8mb4) CHARSET {set};"
        )
    });
    let insert = |id: u8| {
        each(&|set, word, bytes| {
            format!(
                "INSERT INTO in_{set} VALUES ('{word}{id}', {id}, '{word}', '{word}', 'x,{word}', _{set} X'{bytes}', '😀');"
            )
        })
    };
    let cluster = replicating(engine, Sqlite, &(tables + &insert(1) + &insert(2)))?;
    assert_eq!(cluster.converge()?, 2 * sets.len());
    let changes =
        each(&|set, _, _| format!("UPDATE in_{set} SET n = 0 WHERE n = 1; DELETE FROM in_{set} WHERE n = 2;"));
    cluster.source.run(&(insert(3) + &changes))?;
    assert_eq!(cluster.converge()?, 2 * sets.len());
    for (set, word, _) in &sets {
        let found = cluster.target.show(&format!("SELECT k, e, fixed, s FROM in_{set} WHERE n = 3"))?;
        assert_eq!(found, format!("{word}3|{word}|{word}|x,{word}"));
    }
    Ok(())
}

fn reduced_row_images_lose_nothing(engine: Engine) -> Result<()> {
    let cluster = replicating(
        engine,
        Postgres,
        "CREATE TABLE b (id int PRIMARY KEY, n int DEFAULT 7, x text, s varchar(9) NOT NULL DEFAULT 'it''s');
         CREATE TABLE keyless (n int DEFAULT 7, x text);
         CREATE TABLE seats (seat int NOT NULL UNIQUE, n int, x text)",
    )?;
    for image in ["MINIMAL", "NOBLOB"] {
        cluster.source.run(
            "DELETE FROM b; DELETE FROM keyless; DELETE FROM seats; INSERT INTO seats VALUES (1, 0, 'keep'), (2, 0, 'gone');
             INSERT INTO b VALUES (1, 0, 'keep', 'a'), (2, 0, 'moved', 'b'), (3, 0, 'gone', 'c');
             INSERT INTO keyless VALUES (0, 'keep'), (0, 'gone')",
        )?;
        cluster.wait()?;
        cluster.source.run(&format!(
            "SET SESSION binlog_row_image = {image};
             UPDATE b SET n = 1; UPDATE b SET id = 9 WHERE id = 2; DELETE FROM b WHERE id = 3;
             INSERT INTO b (id) VALUES (4); INSERT INTO b (id, n, x) VALUES (5, NULL, 'new'); UPDATE b SET s = 'e' WHERE id = 5;
             UPDATE keyless SET n = 1; DELETE FROM keyless WHERE x = 'gone'; INSERT INTO keyless (x) VALUES ('new');
             UPDATE seats SET n = 1; DELETE FROM seats WHERE seat = 2"
        ))?;
        cluster.wait()?;
        let rows = |table: &str| cluster.target.show(&format!("SELECT * FROM {table}"));
        assert_eq!(
            [rows("b")?, rows("keyless")?, rows("seats")?],
            ["1|1|keep|a 4|7|NULL|it's 5|NULL|new|e 9|1|moved|b", "1|keep 7|new", "1|1|keep"],
            "{image}"
        );
    }
    Ok(())
}

#[test]
fn json_that_is_edited_in_place_arrives_whole() -> Result<()> {
    let document = "JSON_OBJECT('a', 'xxxxxxxx', 'b', CAST('1.00000000000000000001' AS DECIMAL(30,20)), 'k', 1, \
                    'a \"key\"', JSON_ARRAY(1, 'two', JSON_OBJECT('é', 'three')), 'pad', repeat('p', 2000))";
    let cluster = replicating(Mysql, Sqlite, "CREATE TABLE j (id int PRIMARY KEY, d json, e json)")?;
    let edits = [
        "d = JSON_REMOVE(d, '$.a')",
        "d = JSON_SET(d, '$.k', 2), e = JSON_REPLACE(e, '$.a', 'y')",
        r#"e = JSON_SET(JSON_REMOVE(e, '$."a \"key\""[0]'), '$."a \"key\""[last]."é"', 0.5)"#,
        "d = JSON_SET(d, '$.new', JSON_ARRAY()), e = JSON_SET(e, '$.k', 1)",
    ];
    for (id, options) in ["", "PARTIAL_JSON"].into_iter().enumerate() {
        cluster.source.run(&format!("INSERT INTO j VALUES ({id}, {document}, {document})"))?;
        for edit in edits {
            cluster.source.run(&format!(
                "SET SESSION binlog_row_value_options = '{options}'; UPDATE j SET {edit} WHERE id = {id}"
            ))?;
            cluster.wait()?;
            let sent = cluster.source.show("SELECT id, CAST(d AS CHAR), CAST(e AS CHAR) FROM j")?;
            assert_eq!(cluster.target.show("SELECT * FROM j")?, sent, "{options} {edit}");
        }
    }
    Ok(())
}

#[test]
fn the_hidden_column_of_a_long_unique_index_is_left_out() -> Result<()> {
    let cluster = replicating(
        Mariadb,
        Sqlite,
        "CREATE TABLE h (id int PRIMARY KEY, x text, UNIQUE (x)); INSERT INTO h VALUES (1, 'a');
         CREATE TABLE keyless (x text, n int, UNIQUE (x)); INSERT INTO keyless SELECT x, id FROM h",
    )?;
    cluster.source.run(
        "INSERT INTO h VALUES (2, 'b'), (3, 'c'); UPDATE h SET x = 'z' WHERE id = 1; DELETE FROM h WHERE id = 2;
         INSERT INTO keyless VALUES ('b', 2), ('c', 3); UPDATE keyless SET x = 'z' WHERE n = 1; DELETE FROM keyless WHERE n = 2",
    )?;
    assert_eq!(cluster.converge()?, 4);
    Ok(())
}

fn rolled_back_work_does_not_arrive(engine: Engine) -> Result<()> {
    let source = database(engine, &format!("{T} CREATE TABLE plain (x int) ENGINE = MyISAM"))?;
    let cluster = Cluster::running(&source, &Sqlite.create()?, "except = ['plain']")?;
    // With GTIDs, MySQL lets no transaction write to MyISAM.
    let lasting = if engine == Mysql { "CREATE TEMPORARY TABLE x (i int)" } else { "INSERT INTO plain VALUES (1)" };
    for sql in [
        "CREATE TEMPORARY TABLE x (i int); BEGIN; INSERT INTO t VALUES (1, 1); DROP TEMPORARY TABLE x; ROLLBACK",
        "BEGIN; INSERT INTO t VALUES (2, 1); @@; ROLLBACK",
        "BEGIN; INSERT INTO t VALUES (3, 1); SAVEPOINT s; INSERT INTO t VALUES (4, 1); @@;
         SAVEPOINT \"a`b\"; UPDATE t SET v = 2; ROLLBACK TO S; INSERT INTO t VALUES (5, 1); COMMIT",
        "BEGIN; INSERT INTO t VALUES (6, 1); SAVEPOINT s; INSERT INTO t VALUES (7, 1); SAVEPOINT s;
         INSERT INTO t VALUES (8, 1); @@; ROLLBACK TO s; COMMIT",
        "INSERT INTO plain VALUES (4); INSERT INTO t VALUES (9, 1)",
    ] {
        source.run(&sql.replace("@@", lasting))?;
    }
    cluster.wait()?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "3|1 5|1 6|1 7|1 9|1");
    Ok(())
}

fn a_write_logged_as_a_statement_stops_the_route(engine: Engine) -> Result<()> {
    let as_statement = "SET SESSION binlog_format = STATEMENT; INSERT INTO t VALUES (2, 2)";
    let cluster = replicating(engine, Sqlite, T)?;
    database(engine, T)?.run(as_statement)?;
    cluster.source.run("INSERT INTO t VALUES (1, 1)")?;
    assert_eq!(cluster.converge()?, 1, "a statement in another database is harmless");
    cluster.source.run(as_statement)?;
    cluster.stops(&["logged as a statement"])
}

fn only_a_change_of_columns_stops_the_route(engine: Engine) -> Result<()> {
    let cluster = replicating(engine, Sqlite, &format!("{T} INSERT INTO t VALUES (1, 1)"))?;
    for (change, rows) in [
        ("INSERT INTO t VALUES (2, 2); TRUNCATE t; INSERT INTO t VALUES (3, 3)", 1),
        ("/* tidy */ truncate table `t`; INSERT INTO t VALUES (4, 4), (5, 5)", 2),
        ("CREATE TABLE fresh (x int); INSERT INTO fresh VALUES (1)", 3),
        ("CREATE TABLE copied AS SELECT * FROM t", 5),
        ("UPDATE copied SET v = 0; DELETE FROM fresh", 4),
        ("ALTER TABLE t ADD INDEX by_v (v); CREATE VIEW w AS SELECT * FROM t; DROP VIEW w; UPDATE t SET v = 6", 4),
    ] {
        cluster.source.run(change)?;
        assert_eq!(cluster.converge()?, rows, "{change}");
    }
    cluster.source.run("ALTER TABLE t ADD COLUMN w int DEFAULT 7; INSERT INTO t VALUES (8, 8, 8)")?;
    cluster.stops(&["schema changed"])?;
    assert_eq!(cluster.target.show("SELECT * FROM t")?, "4|6 5|6");
    Ok(())
}

fn tables_whose_log_cannot_be_trusted_are_refused(engine: Engine) -> Result<()> {
    let kinds = [("ENGINE = MyISAM", "MyISAM"), ("WITH SYSTEM VERSIONING", "version")];
    for (option, cause) in &kinds[..if engine == Mariadb { 2 } else { 1 }] {
        let source = database(engine, &format!("{T} CREATE TABLE untrusted (id int PRIMARY KEY) {option}"))?;
        let cluster = Cluster::new(&source, &Sqlite.create()?, "#more")?;
        cluster.command(&["check"])?.expect(2, &["untrusted", cause])?;
        cluster.edit("#more", "except = ['untrusted']")?;
        cluster.run(&["check"])?;
    }
    Ok(())
}

/// Relays to `port`, and cuts the first connection that brings `limit` bytes from there. The flag says that it has.
fn relay_that_cuts_once(port: u16, limit: u64) -> Result<(u16, Arc<AtomicBool>)> {
    let (listener, has_cut) = (TcpListener::bind("127.0.0.1:0")?, Arc::new(AtomicBool::new(false)));
    let relay = (listener.local_addr()?.port(), has_cut.clone());
    thread::spawn(move || -> io::Result<()> {
        loop {
            let (mut client, mut server) = (listener.accept()?.0, TcpStream::connect(("127.0.0.1", port))?);
            client.set_nodelay(true).and_then(|()| server.set_nodelay(true))?;
            let (mut from, mut to, has_cut) = (client.try_clone()?, server.try_clone()?, has_cut.clone());
            thread::spawn(move || {
                let _ = io::copy(&mut from, &mut to);
                to.shutdown(Shutdown::Both)
            });
            thread::spawn(move || {
                let is_due = io::copy(&mut (&server).take(limit), &mut client).is_ok_and(|count| count == limit);
                if is_due && has_cut.swap(true, Ordering::Relaxed) {
                    let _ = io::copy(&mut server, &mut client);
                }
                client.shutdown(Shutdown::Both)
            });
        }
    });
    Ok(relay)
}

/// Its server is its own, since these cases change what every reader of the binlog meets.
fn every_transaction_arrives_once_across_cuts_and_kills(engine: Engine) -> Result<()> {
    let server = MysqlServer::for_tests(engine, if engine == Mariadb { &["--log-bin-compress"] } else { &[] })?;
    let source = server.reach.create_database()?;
    source.run("CREATE TABLE bulk (x bigint, y char(32)); CREATE TABLE xa (x int); CREATE TABLE marks (x int)")?;
    source.run("CREATE TABLE gtids (x int); CREATE TABLE packed (id int PRIMARY KEY, body text)")?;
    let port = u16::try_from(source.number("SELECT @@port")?)?;
    let (relay, has_cut) = relay_that_cuts_once(port, 500_000)?;
    let mut cluster = Cluster::new(&source, &Sqlite.create()?, "")?;
    cluster.edit(&format!(":{port}/"), &format!(":{relay}/"))?;
    cluster.start_both()?;
    cluster.wait()?;

    assert!(!has_cut.load(Ordering::Relaxed), "the cut came before the transaction");
    let numbers = format!("(SELECT n FROM {})", series(250));
    source.run(&format!("INSERT INTO bulk SELECT a.n, md5(a.n * 1000 + b.n) FROM {numbers} a, {numbers} b"))?;
    cluster.wait()?;
    assert!(has_cut.load(Ordering::Relaxed), "the transaction was not cut");
    assert_eq!(cluster.target.show("SELECT count(*), count(DISTINCT y) FROM bulk")?, "62500|62500");

    compressed_events_are_unpacked(&cluster)?;
    prepared_rows_wait_for_their_outcome(&mut cluster)?;
    gtids_out_of_order_are_neither_skipped_nor_repeated(&mut cluster)
}

fn compressed_events_are_unpacked(cluster: &Cluster) -> Result<()> {
    let mut session = cluster.source.session()?;
    if cluster.source.engine() == Mysql {
        session.run("SET SESSION binlog_transaction_compression = ON")?;
    }
    session.run(&format!(
        "INSERT INTO packed VALUES (9, repeat('a', 1000)); TRUNCATE /* {} */ packed;
         BEGIN; INSERT INTO packed VALUES (1, repeat('a', 1000)), (2, repeat('b', 60000)), (3, repeat('c', 1000));
         UPDATE packed SET body = body || 'z'; COMMIT; DELETE FROM packed WHERE id = 3",
        "long enough to be compressed ".repeat(20)
    ))?;
    cluster.wait()?;
    assert_eq!(cluster.target.show("SELECT id, length(body), substr(body, -2) FROM packed")?, "1|1001|az 2|60001|bz");
    Ok(())
}

fn prepared_rows_wait_for_their_outcome(cluster: &mut Cluster) -> Result<()> {
    let mut sessions = [cluster.source.session()?, cluster.source.session()?, cluster.source.session()?];
    for (x, session) in sessions.iter_mut().enumerate() {
        session.run(&format!("XA START 'g{x}'; INSERT INTO xa VALUES ({x}); XA END 'g{x}'; XA PREPARE 'g{x}'"))?;
    }
    cluster.source.run("XA START 'one'; INSERT INTO marks VALUES (1); XA END 'one'; XA COMMIT 'one' ONE PHASE")?;
    cluster.wait()?;
    assert_eq!([cluster.target.show("SELECT * FROM marks")?, cluster.target.show("SELECT * FROM xa")?], ["1", ""]);
    for (x, outcome, rows) in [(1, "COMMIT", "1"), (0, "ROLLBACK", "1"), (2, "COMMIT", "1 2")] {
        cluster.kill(EAST)?;
        sessions[x].run(&format!("XA {outcome} 'g{x}'"))?;
        cluster.start(EAST)?;
        cluster.wait()?;
        assert_eq!(cluster.target.show("SELECT * FROM xa")?, rows);
    }
    assert_eq!(cluster.target.show("SELECT * FROM marks")?, "1");
    Ok(())
}

fn gtids_out_of_order_are_neither_skipped_nor_repeated(cluster: &mut Cluster) -> Result<()> {
    let settings = if cluster.source.engine() == Mysql {
        ["1", "3", "2", "job:1", "job:5", "4"]
            .map(|id| format!("gtid_next = '3e11fa47-71ca-11e1-9e33-c80aa9429562:{id}'"))
    } else {
        [(7, 1, 1), (7, 1, 30), (8, 1, 2), (7, 99, 31), (7, 1, 32), (8, 99, 3)].map(|(domain, server, nth)| {
            format!("gtid_domain_id = {domain}, server_id = {server}, gtid_seq_no = {nth}")
        })
    };
    for (round, pair) in settings.chunks(2).enumerate() {
        cluster.kill(EAST)?;
        pair.iter()
            .try_for_each(|set| cluster.source.run(&format!("SET {set}; INSERT INTO gtids VALUES ({round})")))?;
        cluster.start(EAST)?;
        cluster.wait()?;
    }
    assert_eq!(cluster.target.show("SELECT * FROM gtids")?, "0 0 1 1 2 2");
    Ok(())
}
