//! Reaching PostgreSQL: passwords, sockets, TLS and least privilege.

use crate::T;
use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustix::process::Signal;
use trailgate_chaos_tests::cluster::{Cluster, Ran};
use trailgate_chaos_tests::database::Database;
use trailgate_chaos_tests::database::Engine::{Postgres, Sqlite};
use trailgate_chaos_tests::servers::{self, PASSWORD, PostgresServer};

fn check_with(source: &Database, url: &str) -> Result<Ran> {
    let cluster = Cluster::new(source, &Sqlite.create()?, "")?;
    cluster.edit(&source.url(), url)?;
    cluster.command(&["check"])
}

#[test]
fn a_wrong_url_is_explained_without_its_password() -> Result<()> {
    let source = crate::database(Postgres, T)?;
    let cases = [
        (source.url().replace(PASSWORD, "hunter2"), "refused the password"),
        (source.url().replace(&format!(":{PASSWORD}"), ""), "asks for a password"),
        (source.url() + "_gone", "does not exist"),
        (source.url() + "?sslmode=require", "does not offer TLS"),
        (source.url() + "?ssl_mode=require", "cluster.toml:"),
        (source.url().replace("postgres:/", "oracle:/"), "not for an engine"),
        (format!("postgres://postgres:hunter2@127.0.0.1:{}/x", servers::free_port()), "cannot be reached"),
        ("postgres://postgres:hunter2/hunter2@127.0.0.1/x".into(), "percent-encoded"),
        ("postgres://postgres:${NO_SUCH_VARIABLE}@127.0.0.1/x".into(), "NO_SUCH_VARIABLE is not set"),
    ];
    for (url, cause) in cases {
        let said = check_with(&source, &url)?.expect(2, &[cause])?.text;
        assert!(!said.contains("hunter2") && !said.contains(PASSWORD), "{said}");
    }
    let mut cluster = Cluster::new(&source, &Sqlite.create()?, "")?;
    cluster.edit(PASSWORD, "hunter2")?;
    cluster.start_both()?;
    cluster.stops(&["capture of source", "refused the password", "correct the user and password"])?;
    assert!(!cluster.logs().contains("hunter2") && !cluster.command(&["status", "--json"])?.text.contains("hunter2"));
    Ok(())
}

#[test]
fn a_wrong_server_setting_is_named_with_its_remedy() -> Result<()> {
    let server = PostgresServer::for_tests(&servers::newest()?, "wal_level = replica")?;
    let mut cluster = Cluster::new(&server.reach.create_database()?, &Sqlite.create()?, "")?;
    cluster.command(&["check"])?.expect(2, &["ALTER SYSTEM SET wal_level = logical"])?;
    cluster.start_both()?;
    cluster.stops(&["ALTER SYSTEM SET wal_level = logical"])?;
    assert_eq!(cluster.source.trailgate_objects()?, 0);
    Ok(())
}

/// Each remedy that `check` gives is run as it is printed, until there are none.
#[test]
fn a_role_needs_only_the_grants_that_check_asks_for() -> Result<()> {
    let (role, owner) = (format!("role_{}", fastrand::u32(..)), format!("owner_{}", fastrand::u32(..)));
    let tables = format!(
        "{T} CREATE TABLE e (x int); ALTER TABLE t OWNER TO {owner}; ALTER TABLE e OWNER TO {owner}; INSERT INTO e VALUES (1);"
    );
    let source = crate::database(
        Postgres,
        &format!("CREATE ROLE {role} LOGIN PASSWORD 'p@ss/word'; CREATE ROLE {owner}; {tables}"),
    )?;
    let mut cluster = Cluster::new(&source, &Postgres.create()?, "")?;
    std::fs::write(cluster.path("secret"), "p@ss/word\n")?;
    (0..2).try_for_each(|_| cluster.edit(&format!("postgres:{PASSWORD}"), &format!("{role}:${{file:secret}}")))?;
    let mut grants = 0;
    for _ in 0..3 {
        let report: serde_json::Value = serde_json::from_str(&cluster.command(&["check", "--json"])?.stdout)?;
        for (check, database) in [(1, &cluster.source), (2, &cluster.target)] {
            for problem in report["checks"][check]["problems"].as_array().into_iter().flatten() {
                let remedy = problem["remedy"].as_str().unwrap_or_default().trim_start_matches("run ");
                database.run(remedy.split(", or ").next().unwrap_or_default())?;
                grants += 1;
            }
        }
    }
    assert!(grants >= 6, "{grants}");
    cluster.command(&["check"])?.expect(0, &[])?;
    cluster.start_both()?;
    cluster.wait()?;
    source.run("UPDATE e SET x = 2; INSERT INTO t VALUES (1, 1)")?;
    cluster.converge()?;
    cluster.command(&["teardown", "--yes"])?.expect(0, &[]).map(drop)
}

fn certificate(names: &[&str], common_name: &str, is_authority: bool) -> Result<(CertificateParams, KeyPair)> {
    let mut parameters = CertificateParams::new(names.iter().map(|name| name.to_string()).collect::<Vec<_>>())?;
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.is_ca = if is_authority { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::ExplicitNoCa };
    Ok((parameters, KeyPair::generate()?))
}

/// `psql` is the oracle: each URL must get in exactly when it does there.
#[test]
fn sslmode_means_what_it_does_in_libpq() -> Result<()> {
    let mut server = PostgresServer::for_tests(&servers::newest()?, "")?;
    let source = server.reach.create_database()?;
    source.run(&format!("{T} CREATE ROLE only_tls SUPERUSER LOGIN PASSWORD '{PASSWORD}'; CREATE ROLE only_plain SUPERUSER LOGIN PASSWORD '{PASSWORD}'"))?;
    let rules = "hostnossl all only_tls all reject\nhostssl all only_plain all reject\nhost all all all scram-sha-256\nlocal all all scram-sha-256\n";
    server.write("data/pg_hba.conf", rules)?;
    source.run("ALTER SYSTEM SET ssl = on")?;

    let (authority, authority_key) = certificate(&[], "test authority", true)?;
    let (stranger, stranger_key) = certificate(&[], "another authority", true)?;
    let other_root = server.write("other.crt", &stranger.self_signed(&stranger_key)?.pem())?;
    let (signed, signed_key) = certificate(&["localhost"], "db", false)?;
    let (own, own_key) = certificate(&[], "localhost", true)?;
    let (own_pem, authority_pem) = (own.self_signed(&own_key)?.pem(), authority.self_signed(&authority_key)?.pem());
    let signed_pem = signed.signed_by(&signed_key, &Issuer::new(authority, authority_key))?.pem();

    let mut outcomes = Vec::new();
    for (server_pem, key, root_pem) in [(&signed_pem, &signed_key, &authority_pem), (&own_pem, &own_key, &own_pem)] {
        server.write("data/server.crt", server_pem)?;
        server.write("data/server.key", &key.serialize_pem())?;
        let root = server.write("root.crt", root_pem)?;
        server.stop(Signal::INT).and_then(|()| server.resume())?;
        let (root, other) =
            (format!("&sslrootcert={}", root.display()), format!("&sslrootcert={}", other_root.display()));
        for mode in ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"] {
            let variants = [
                ("only_tls", "localhost", root.as_str()),
                ("only_tls", "127.0.0.1", &root),
                ("only_tls", "localhost", &other),
                ("only_tls", "localhost", ""),
                ("only_plain", "localhost", &root),
                ("postgres", "localhost", &other),
                ("postgres", "localhost", "&channel_binding=require"),
            ];
            for (user, host, more) in variants {
                let url = source.url().replace("//postgres:", &format!("//{user}:")).replace("127.0.0.1", host)
                    + "?sslmode="
                    + mode
                    + more;
                let gets_in =
                    Ran::of(source.client("psql")?.env("HOME", server.folder()).args([&url, "-Xc", "SELECT"]))?.status
                        == 0;
                let ours = check_with(&source, &url)?;
                assert_eq!(ours.status == 0, gets_in, "{url}\n{}", ours.text);
                outcomes.push(gets_in);
            }
        }
    }
    assert!(outcomes.contains(&true) && outcomes.contains(&false));

    // Whole replications, with the source over TLS and the target over a Unix socket.
    let mut cluster = Cluster::new(&source, &server.reach.create_database()?, "")?;
    cluster.edit(&source.url(), &(source.url().replace("//postgres:", "//only_tls:") + "?sslmode=require"))?;
    cluster.edit(&cluster.target.url(), &format!("{}?host={}", cluster.target.url(), server.folder().display()))?;
    cluster.start_both()?;
    cluster.wait()?;
    source.run("INSERT INTO t SELECT g, g FROM generate_series(1, 50000) g")?;
    cluster.converge()?;
    assert_eq!(
        source.show(
            "SELECT DISTINCT client_port FROM pg_stat_activity WHERE application_name LIKE 'trailgate applier%'"
        )?,
        "-1"
    );
    Ok(())
}
