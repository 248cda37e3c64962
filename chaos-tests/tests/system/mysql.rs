//! What is particular to MySQL and MariaDB: cascades, limits, settings, grants, TLS, chains and peers.

use crate::{T, database, new_peers, peers, replicating};
use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use std::fs;
use std::path::Path;
use trailgate_chaos_tests::cluster::{Cluster, Ran};
use trailgate_chaos_tests::database::Database;
use trailgate_chaos_tests::database::Engine::{self, Mariadb, Mysql, Postgres, Sqlite};
use trailgate_chaos_tests::mesh::Mesh;
use trailgate_chaos_tests::servers::{MysqlServer, free_port};
use trailgate_chaos_tests::workload::{Background, series};

/// Makes a test of each function for MySQL, and one for MariaDB.
macro_rules! on_both_servers {
    ($($test:ident),* $(,)?) => {$(crate::on_engines!($test: mysql(Mysql), mariadb(Mariadb));)*};
}
pub(crate) use on_both_servers;

on_both_servers!(
    cascades_reach_every_kind_of_target,
    a_child_whose_parent_is_left_out_is_refused,
    a_load_under_writes_ends_equal,
    an_unguarded_trigger_on_the_target_is_refused,
    a_user_needs_only_the_documented_grants,
    a_server_with_default_settings_is_a_target_but_no_source,
    a_chain_forwards_loads_changes_and_cascades,
    a_shared_table_may_not_hand_out_the_same_keys,
);

const CASCADE: &str = "ON DELETE CASCADE ON UPDATE CASCADE";
const PASSWORD: &str = "hunter2";

fn parent_and_kid() -> String {
    format!(
        "CREATE TABLE par (id int PRIMARY KEY, v int); INSERT INTO par SELECT n, 0 FROM {};
         CREATE TABLE kid (id int PRIMARY KEY, p int, FOREIGN KEY (p) REFERENCES par (id) {CASCADE});
         INSERT INTO kid SELECT id + 100, id FROM par;",
        series(30)
    )
}

fn cascades_reach_every_kind_of_target(engine: Engine) -> Result<()> {
    let schema = format!(
        "{}
         CREATE TABLE grandkid (id int PRIMARY KEY, k int, FOREIGN KEY (k) REFERENCES kid (id) {CASCADE});
         CREATE TABLE orphan (id int PRIMARY KEY, p int,
                              FOREIGN KEY (p) REFERENCES par (id) ON DELETE SET NULL ON UPDATE SET NULL);
         CREATE TABLE keyless (p int, FOREIGN KEY (p) REFERENCES par (id) {CASCADE});
         CREATE TABLE part (p int, b binary(4), PRIMARY KEY (p, b), FOREIGN KEY (p) REFERENCES par (id) {CASCADE});
         CREATE TABLE piece (id int PRIMARY KEY, b binary(4), p int, FOREIGN KEY (p, b) REFERENCES part (p, b) {CASCADE});
         CREATE TABLE tree (id int PRIMARY KEY, up int, FOREIGN KEY (up) REFERENCES tree (id) ON DELETE CASCADE);
         INSERT INTO grandkid SELECT id, id FROM kid; INSERT INTO orphan SELECT id, id FROM par;
         INSERT INTO keyless SELECT id FROM par UNION ALL SELECT id FROM par;
         INSERT INTO part SELECT id, X'AA000000' FROM par UNION ALL SELECT id, X'27005C00' FROM par;
         INSERT INTO piece SELECT p * 1000 + ascii(b), b, p FROM part; INSERT INTO piece VALUES (0, NULL, 1);
         INSERT INTO tree VALUES (1, NULL), (2, 1), (3, 2), (4, 3), (5, 1), (6, NULL), (7, 6)",
        parent_and_kid()
    );
    let groups: [&[&str]; 3] = [
        &[
            "DELETE FROM par WHERE id = 1",
            "UPDATE par SET id = 52 WHERE id = 2",
            "UPDATE par SET v = 1",
            "UPDATE part SET b = X'BB000000' WHERE p = 3 AND b = X'AA000000'",
            "DELETE FROM part WHERE p = 4 AND b = X'27005C00'",
            "DELETE FROM tree WHERE id = 2",
            "DELETE FROM par WHERE id > 15 AND id < 30",
        ],
        &[
            "DELETE FROM par WHERE id = 5",
            "INSERT INTO par VALUES (5, 5), (60, 0)",
            "INSERT INTO kid VALUES (205, 5), (260, 60)",
            "UPDATE kid SET p = 5 WHERE id = 106",
            "DELETE FROM par WHERE id IN (6, 60)",
            "REPLACE INTO par VALUES (7, 7)",
        ],
        &[
            "DELETE FROM par WHERE id = 13",
            "SET foreign_key_checks = 0",
            "INSERT INTO kid VALUES (313, 13)",
            "DELETE FROM par WHERE id = 8",
            "UPDATE par SET id = 59 WHERE id = 9",
            "SET foreign_key_checks = 1",
            "DELETE FROM par WHERE id = 10",
        ],
    ];
    for to in Engine::ALL {
        let cluster = replicating(engine, to, &schema)?;
        for group in groups {
            cluster.in_one_group(group)?;
            cluster.converge()?;
        }
        let kids = cluster.target.show("SELECT * FROM kid WHERE id NOT BETWEEN 111 AND 130")?;
        assert_eq!(kids, "102|52 103|3 104|4 106|5 108|8 109|9 205|5 313|13", "{to:?}");

        // The new copy of the parent has these changes already, and its children have yet to feel them.
        cluster.run(&["stop", "--actor", "applier"])?;
        cluster.in_trail("BEGIN; DELETE FROM par WHERE id = 11; UPDATE par SET id = 62 WHERE id = 12; COMMIT")?;
        cluster.run(&["resync", "main", "--table", "par", "--yes"])?;
        cluster.run(&["start"])?;
        cluster.converge()?;
        assert_eq!(cluster.target.show("SELECT * FROM kid WHERE id IN (111, 112)")?, "112|62", "{to:?}");
    }
    Ok(())
}

fn a_child_whose_parent_is_left_out_is_refused(engine: Engine) -> Result<()> {
    let cluster = Cluster::new(&database(engine, &parent_and_kid())?, &Sqlite.create()?, "except = ['par']")?;
    cluster.command(&["check"])?.expect(2, &["kid", "par", "cascade"])?;
    cluster.edit("['par']", "['kid']")?;
    cluster.run(&["check"]).map(drop)
}

/// A commit that is both in the snapshot and after its position, or in neither, shows in the table with no key.
fn a_load_under_writes_ends_equal(engine: Engine) -> Result<()> {
    let numbers = format!("(SELECT n FROM {})", series(100));
    let source = database(
        engine,
        &format!("{T} CREATE TABLE e (x int); INSERT INTO t SELECT a.n * 100 + b.n, 0 FROM {numbers} a, {numbers} b"),
    )?;
    let write = |random: &mut fastrand::Rng| {
        let id = random.u32(101..=10_100);
        format!("BEGIN; UPDATE t SET v = v + 1 WHERE id = {id}; INSERT INTO e VALUES ({id}); COMMIT")
    };
    let writers = (0..4).map(|seed| Background::writing(&source, seed, write)).collect::<Result<Vec<_>>>()?;
    writers[0].let_run(10)?;
    let cluster = Cluster::running(&source, &Postgres.create()?, "")?;
    cluster.run(&["resync", "main", "--table", "t", "--yes"])?;
    cluster.wait().and_then(|()| writers[0].let_run(10))?;
    writers.into_iter().try_for_each(Background::finish)?;
    assert!(cluster.converge()? > 10_020);
    Ok(())
}

fn an_unguarded_trigger_on_the_target_is_refused(engine: Engine) -> Result<()> {
    let target = database(
        engine,
        &format!(
            "{T} CREATE TABLE audit (id int);
             CREATE TRIGGER noted AFTER INSERT ON t FOR EACH ROW INSERT INTO audit VALUES (NEW.id)"
        ),
    )?;
    let cluster = Cluster::new(&database(Sqlite, T)?, &target, "")?;
    cluster.command(&["check"])?.expect(2, &["noted", "@trailgate"])?;
    target.run("DROP TRIGGER noted")?;
    cluster.run(&["check"]).map(drop)
}

/// Makes a user with no grants, and returns its name and its URL for `database`.
fn new_user(database: &Database, requirement: &str) -> Result<(String, String)> {
    let user = format!("user_{}", fastrand::u32(..));
    database.run(&format!("CREATE USER {user} IDENTIFIED BY '{PASSWORD}' {requirement}"))?;
    let place = database.show("SELECT concat(@@port, '/', database())")?;
    let url = format!("mysql://{user}:{PASSWORD}@127.0.0.1:{place}");
    Ok((user, url))
}

fn a_user_needs_only_the_documented_grants(engine: Engine) -> Result<()> {
    let (source, target) = (database(engine, &parent_and_kid())?, engine.create()?);
    let ((reader, source_url), (writer, target_url)) = (new_user(&source, "")?, new_user(&target, "")?);
    let mut cluster = Cluster::new(&source, &target, "")?;
    cluster.edit(&format!("'{}'", source.url()), &format!("'{source_url}'"))?;
    cluster.edit(&format!("'{}'", target.url()), &format!("'{target_url}'"))?;
    cluster.command(&["check"])?.expect(2, &["GRANT ", &reader, &writer])?;

    source.run(&format!("GRANT SELECT, REFERENCES, CREATE, INSERT, UPDATE, DELETE, DROP ON * TO {reader}"))?;
    target.run(&format!("GRANT SELECT, INSERT, UPDATE, DELETE, CREATE, DROP, REFERENCES, TRIGGER ON * TO {writer}"))?;
    cluster.command(&["check"])?.expect(2, &["GRANT ", "REPLICATION SLAVE"])?;
    source.run(&format!("GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {reader}"))?;
    cluster.run(&["check"])?;

    cluster.edit(PASSWORD, "not-that-one")?;
    let said = cluster.command(&["check"])?.expect(2, &["refused the password"])?.text;
    assert!(!said.contains("not-that-one"), "{said}");
    cluster.edit("not-that-one", PASSWORD)?;

    cluster.start_both()?;
    cluster.wait()?;
    source.run("UPDATE par SET v = 1; DELETE FROM par WHERE id > 10; INSERT INTO par VALUES (0, 0)")?;
    assert_eq!(cluster.converge()?, 21);
    cluster.run(&["resync", "main", "--yes"])?;
    assert_eq!(cluster.converge()?, 21);
    cluster.run(&["teardown", "--yes"])?;
    assert_eq!((source.trailgate_objects()?, target.trailgate_objects()?), (0, 0));
    Ok(())
}

/// Writes an authority, the certificates that it signs for the server and a client, and an unrelated authority.
fn write_certificates(folder: &Path) -> Result<()> {
    let new = |name: &str, is_ca: IsCa| -> Result<(CertificateParams, KeyPair)> {
        let (mut parameters, key) = (CertificateParams::new(["localhost".into()])?, KeyPair::generate()?);
        parameters.distinguished_name.push(DnType::CommonName, name);
        parameters.is_ca = is_ca;
        fs::write(folder.join(format!("{name}.key")), key.serialize_pem())?;
        Ok((parameters, key))
    };
    let authority = |name: &str| -> Result<Issuer<'static, KeyPair>> {
        let (parameters, key) = new(name, IsCa::Ca(BasicConstraints::Unconstrained))?;
        fs::write(folder.join(format!("{name}.crt")), parameters.self_signed(&key)?.pem())?;
        Ok(Issuer::new(parameters, key))
    };
    let issuer = authority("stranger").and_then(|_| authority("authority"))?;
    ["server", "client"].iter().try_for_each(|name| {
        let (parameters, key) = new(name, IsCa::ExplicitNoCa)?;
        Ok(fs::write(folder.join(format!("{name}.crt")), parameters.signed_by(&key, &issuer)?.pem())?)
    })
}

/// The cases share a server of their own, which takes seconds to set up.
fn a_server_with_default_settings_is_a_target_but_no_source(engine: Engine) -> Result<()> {
    let folder = tempfile::tempdir()?;
    write_certificates(folder.path())?;
    let files = [("ca", "authority.crt"), ("cert", "server.crt"), ("key", "server.key")]
        .map(|(option, file)| format!("--ssl-{option}={}", folder.path().join(file).display()));
    let (defaults, named): (&[&str], &[&str]) = if engine == Mysql {
        (&["--gtid-mode=OFF", "--binlog-row-metadata=MINIMAL"], &["gtid_mode", "binlog_row_metadata"])
    } else {
        (
            &["--skip-log-bin", "--binlog-format=MIXED", "--binlog-row-metadata=NO_LOG", "--max-allowed-packet=16M"],
            &["log_bin", "binlog_format", "binlog_row_metadata"],
        )
    };
    let server = MysqlServer::for_tests(engine, &[defaults, &files.each_ref().map(String::as_str)].concat())?;
    let source = server.reach.create_database()?;
    source.run(T)?;
    Cluster::new(&source, &Sqlite.create()?, "")?.command(&["check"])?.expect(2, named)?;

    urls_choose_how_to_connect(&server.reach.create_database()?, folder.path())?;
    if engine == Mariadb {
        only_a_value_larger_than_a_packet_is_too_large(&server.reach.create_database()?)?;
    }
    Ok(())
}

fn urls_choose_how_to_connect(target: &Database, certificates: &Path) -> Result<()> {
    let url_of = |requirement: &str| -> Result<String> {
        let (user, url) = new_user(target, requirement)?;
        target.run(&format!("GRANT ALL ON * TO {user}")).map(|()| url)
    };
    let (plain, only_tls, only_known) = (url_of("")?, url_of("REQUIRE SSL")?, url_of("REQUIRE X509")?);
    let file = |option: &str, name: &str| format!("&ssl-{option}={}", certificates.join(name).display());
    let (trusted, stranger) = (file("ca", "authority.crt"), file("ca", "stranger.crt"));
    let own = file("cert", "client.crt") + &file("key", "client.key");
    let by_name = only_tls.replace("127.0.0.1", "localhost");
    // Nothing listens on that port, so only the socket can let it in.
    let (port, socket) = (target.show("SELECT @@port")?, target.show("SELECT @@socket")?);
    let no_port = plain.replace(&format!(":{port}/"), &format!(":{}/", free_port()));

    let mut cluster = Cluster::new(&database(Sqlite, &format!("{T} INSERT INTO t VALUES (1, 1)"))?, target, "")?;
    let check = |url: &str| -> Result<Ran> {
        cluster.edit(&target.url(), url)?;
        let ran = cluster.command(&["check"])?;
        cluster.edit(url, &target.url()).map(|()| ran)
    };
    // At the first of these MySQL has not cached the password yet, and so asks for it under its RSA key.
    for url in [
        format!("{plain}?ssl-mode=disabled"),
        format!("{no_port}?socket={socket}"),
        only_tls.clone(),
        format!("{only_tls}?ssl-mode=preferred"),
        format!("{only_tls}?ssl-mode=required"),
        format!("{only_tls}?ssl-mode=verify_ca{trusted}"),
        format!("{by_name}?ssl-mode=verify_identity{trusted}"),
    ] {
        let ran = check(&url)?;
        assert_eq!(ran.status, 0, "{url}\n{}", ran.text);
    }
    for (url, cause) in [
        (format!("{only_tls}?ssl-mode=disabled"), "refused"),
        (format!("{only_known}?ssl-mode=required"), "refused"),
        (format!("{only_tls}?ssl-mode=verify_ca{stranger}"), "TLS"),
        (format!("{by_name}?ssl-mode=verify_identity{stranger}"), "TLS"),
        (format!("{only_tls}?ssl-mode=verify_identity{trusted}"), "TLS"),
        (format!("{only_tls}?ssl-mode=sometimes"), "ssl-mode"),
    ] {
        let ran = check(&url)?;
        assert!(ran.status == 2 && ran.text.contains(cause) && !ran.text.contains(PASSWORD), "{url}\n{}", ran.text);
    }

    cluster.edit(&target.url(), &format!("{only_known}?ssl-mode=verify_ca{trusted}{own}"))?;
    cluster.start_both()?;
    cluster.wait()?;
    cluster.source.run(&format!("INSERT INTO t SELECT n + 1, n FROM {}", series(5000)))?;
    assert_eq!(cluster.converge()?, 5001);
    Ok(())
}

fn only_a_value_larger_than_a_packet_is_too_large(target: &Database) -> Result<()> {
    // Bytes that would double in size if they were escaped, or written in hexadecimal.
    let megabytes = |count: u32| format!("decode(repeat('00275cff', {}), 'hex')", count * 250_000);
    let insert = |id: u32, size: u32| format!("INSERT INTO big VALUES ({id}, {});", megabytes(size));
    let source = database(Postgres, &format!("CREATE TABLE big (id int PRIMARY KEY, x bytea); {}", insert(1, 10)))?;
    let cluster = Cluster::running(&source, target, "")?;
    source.run(&insert(2, 10))?;
    source.run(&format!("INSERT INTO big SELECT n + 10, {} FROM {}", megabytes(1), series(40)))?;
    cluster.wait()?;
    let digests = "SELECT id, length(x), md5(x) FROM big";
    assert_eq!(target.show(digests)?, source.show(digests)?);

    source.run(&insert(3, 20))?;
    cluster.stops(&["max_allowed_packet", "big"])?;
    assert_eq!(target.number("SELECT count(*) FROM big")?, 42);
    Ok(())
}

fn a_chain_forwards_loads_changes_and_cascades(middle: Engine) -> Result<()> {
    let first = database(if middle == Mysql { Mariadb } else { Mysql }, &parent_and_kid())?;
    let (second, third) = (middle.create()?, Postgres.create()?);
    let flows = "[flows.ab]\nfrom = 'a'\nto = 'b'\n[flows.bc]\nfrom = 'b'\nto = 'c'\ntables = ['par', 'kid']";
    let mesh = Mesh::running(&[("a", &first), ("b", &second), ("c", &third)], flows)?;
    assert_eq!(mesh.converge()?, 60);
    first.run("UPDATE par SET v = id; DELETE FROM par WHERE id > 10; UPDATE par SET id = 0 WHERE id = 1")?;
    assert_eq!(mesh.converge()?, 20);
    mesh.run(&["resync", "ab", "--yes"])?;
    first.run("TRUNCATE kid; INSERT INTO kid VALUES (7, 0)")?;
    assert_eq!(mesh.converge()?, 11);
    mesh.is_silent()
}

#[test]
fn mysql_and_mariadb_peers_settle_conflicts_and_fall_silent() -> Result<()> {
    let sql = format!(
        "{T} INSERT INTO t SELECT n, 0 FROM {};
         CREATE TABLE highest (id integer PRIMARY KEY, v bigint); INSERT INTO highest VALUES (1, 0), (2, 0);
         CREATE TABLE sums (id integer PRIMARY KEY, v bigint NOT NULL); INSERT INTO sums VALUES (1, 100)",
        series(8)
    );
    let mesh = peers(&[Mysql, Mariadb], &sql, "table.highest.conflict = 'max:v'\ntable.sums.delta = ['v']")?;
    for (peer, change) in [
        ("a", "UPDATE t SET v = 1"),
        ("b", "UPDATE t SET v = v"),
        ("a", "UPDATE t SET v = v"),
        ("b", "REPLACE INTO t VALUES (7, 2)"),
        ("a", "REPLACE INTO t VALUES (7, 3), (8, 3)"),
        ("b", "UPDATE t SET v = v + 1"),
    ] {
        mesh[peer].run(change)?;
        mesh.converge()?;
    }
    assert_eq!((mesh.conflicts("a")?, mesh.conflicts("b")?), (vec![], vec![]), "a hand-off is no conflict");

    mesh.apart(&[
        ("b", "UPDATE t SET v = 20 WHERE id = 4"),
        ("a", "UPDATE t SET v = 10 WHERE id IN (1, 2, 4, 7); DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (9, 10)"),
        ("a", "UPDATE t SET id = 16 WHERE id = 6; UPDATE sums SET v = v + 5"),
        ("a", "UPDATE highest SET v = CASE id WHEN 1 THEN 9007199254740993 ELSE -5 END"),
        ("b", "UPDATE t SET v = 20 WHERE id IN (1, 3, 6); DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (9, 20)"),
        ("b", "REPLACE INTO t VALUES (7, 20); UPDATE t SET id = 15 WHERE id = 5; UPDATE sums SET v = v + 7"),
        ("b", "UPDATE highest SET v = CASE id WHEN 1 THEN 9007199254740992 ELSE 3 END"),
    ])?;
    mesh.converge()?;
    let rows = |table: &str| mesh["a"].show(&format!("SELECT * FROM {table}"));
    assert_eq!(
        [rows("t")?, rows("highest")?, rows("sums")?],
        ["15|2 16|2 1|20 3|20 4|10 6|20 7|20 8|4 9|20", "1|9007199254740993 2|3", "1|112"]
    );
    assert!(mesh.conflicts("a")?.iter().any(|conflict| conflict["key"] == "id = 9" && conflict["winner"] == "b"));

    // An update that changes nothing is not logged, so it must not outrank a real one on its own peer alone.
    mesh.apart(&[("a", "UPDATE t SET v = 30 WHERE id = 1"), ("b", "UPDATE t SET v = v WHERE id = 1")])?;
    mesh.converge()?;
    mesh.apart(&[("b", "UPDATE t SET v = 40 WHERE id = 3"), ("a", "UPDATE t SET v = v WHERE id = 3")])?;
    mesh.converge()?;
    mesh.is_silent()?;

    mesh["a"].run("TRUNCATE t")?;
    let said = mesh.run_wait()?.expect(1, &["stopped"])?.text;
    assert!(said.to_lowercase().contains("truncate"), "{said}");
    assert_eq!(mesh["b"].number("SELECT count(*) FROM t")?, 9);
    Ok(())
}

fn a_shared_table_may_not_hand_out_the_same_keys(engine: Engine) -> Result<()> {
    let mesh = new_peers(&[engine, Sqlite], "CREATE TABLE counted (id int AUTO_INCREMENT PRIMARY KEY)", "")?;
    mesh.command(&["check"])?.expect(2, &["counted", "auto_increment_increment"]).map(drop)
}

#[test]
fn a_cascade_finds_children_that_spell_their_key_otherwise_or_stops() -> Result<()> {
    let sql = "CREATE TABLE par (k varchar(9) PRIMARY KEY); INSERT INTO par VALUES ('ox'), ('elk'), ('ewe');
               CREATE TABLE kid (id int PRIMARY KEY, k varchar(9), FOREIGN KEY (k) REFERENCES par (k) ON DELETE CASCADE ON UPDATE CASCADE);
               INSERT INTO kid VALUES (1, 'OX'), (2, 'ox'), (3, 'Elk'), (4, 'ewe')";
    for to in [Engine::Postgres, Engine::Sqlite, Engine::Mariadb] {
        let cluster = crate::replicating(Engine::Mysql, to, sql)?;
        cluster.source.run("DELETE FROM par WHERE k = 'ox'; UPDATE par SET k = 'moose' WHERE k = 'elk'")?;
        cluster.converge()?;
        assert_eq!(cluster.target.show("SELECT * FROM kid")?, "3|moose 4|ewe");
        cluster.source.run("INSERT INTO kid VALUES (5, 'éwe'); DELETE FROM par WHERE k = 'ewe'")?;
        cluster.stops(&["only the source's collation"])?;
        cluster.run(&["resync", "main", "--yes"])?;
        assert_eq!(cluster.converge()?, 2);
    }
    Ok(())
}

#[test]
fn a_peer_that_would_change_the_case_of_a_name_is_refused() -> Result<()> {
    let server = MysqlServer::for_tests(Engine::Mariadb, &["--lower-case-table-names=1"])?;
    let a = database(Engine::Mariadb, "CREATE TABLE Acct (id int PRIMARY KEY)")?;
    let name = a.show("SELECT database()")?;
    server.reach.database("mysql").run(&format!("CREATE DATABASE {name}"))?;
    let b = server.reach.database(&name);
    let mesh = trailgate_chaos_tests::mesh::Mesh::new(&[("a", &a), ("b", &b)], "[flows.main]\npeers = ['a', 'b']")?;
    mesh.command(&["check"])?.expect(2, &["lower case"]).map(drop)
}

#[test]
fn a_column_that_a_cascade_would_leave_stale_is_refused() -> Result<()> {
    let sql = "CREATE TABLE par (id int PRIMARY KEY);
               CREATE TABLE kid (p int, v int AS (p * 10) VIRTUAL, FOREIGN KEY (p) REFERENCES par (id) ON UPDATE CASCADE)";
    Cluster::new(&database(Engine::Mysql, sql)?, &Engine::Sqlite.create()?, "")?
        .command(&["check"])?
        .expect(2, &["generated column"])
        .map(drop)
}

#[test]
fn an_interrupted_merge_keeps_the_rows_of_a_child() -> Result<()> {
    let sql = "CREATE TABLE par (id int PRIMARY KEY, v int); CREATE TABLE kid (id int PRIMARY KEY, p int, FOREIGN KEY (p) REFERENCES par (id) ON DELETE CASCADE);";
    let source = database(
        Engine::Mariadb,
        &format!("{sql} INSERT INTO par VALUES (1, 1); INSERT INTO kid VALUES (1, 1), (2, 1)"),
    )?;
    let target = database(
        Engine::Sqlite,
        &format!(
            "{sql} INSERT INTO par VALUES (9, 1); CREATE UNIQUE INDEX one ON par (v); INSERT INTO kid VALUES (99, 9)"
        ),
    )?;
    let mut cluster = Cluster::new(&source, &target, "load = 'merge'")?;
    cluster.start_both().and_then(|()| cluster.stops(&["unique"]))?;
    target.run("DROP INDEX one")?;
    cluster.run(&["start"]).and_then(|_| cluster.wait())?;
    assert_eq!(target.show("SELECT id FROM kid")?, "1 2 99");
    Ok(())
}

#[test]
fn a_target_does_not_change_what_it_is_given() -> Result<()> {
    let source = database(Engine::Mysql, "CREATE TABLE t (id int PRIMARY KEY, j json, x double)")?;
    let target = database(Engine::Mysql, "CREATE TABLE t (id int PRIMARY KEY, j json, x double(10, 2))")?;
    let cluster = Cluster::running(&source, &target, "")?;
    source.run(
        r#"INSERT INTO t VALUES (1, '"1.50"', 1.25), (2, '"550e8400-e29b"', 0.1), (3, '["\"", "1e3", 1e300]', NULL)"#,
    )?;
    cluster.wait()?;
    let documents = "SELECT CAST(j AS CHAR) FROM t";
    assert_eq!(target.show(documents)?, source.show(documents)?);

    source.run("UPDATE t SET x = 1.23456")?;
    cluster.stops(&["would be rounded"])?;
    target.run("ALTER TABLE t MODIFY x double")?;
    cluster.run(&["start"]).and_then(|_| cluster.wait())?;
    target
        .run("CREATE TRIGGER late BEFORE INSERT ON t FOR EACH ROW IF @trailgate IS NULL THEN SET NEW.x = 7; END IF")?;
    source.run("INSERT INTO t VALUES (4, NULL, 1)").and_then(|()| cluster.wait())?;
    assert_eq!(target.show("SELECT x FROM t WHERE id = 4")?, "1");
    target.run("CREATE TRIGGER later BEFORE INSERT ON t FOR EACH ROW SET NEW.x = 8")?;
    trailgate_chaos_tests::until("the trigger is noticed", || {
        source.run("UPDATE t SET x = x + 1")?;
        Ok(cluster.actor("applier")?["state"] == "stopped")
    })?;
    cluster.stops(&["later has no guard"])
}
