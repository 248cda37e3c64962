//! Public sample databases, replicated under writes and kills. They run when `TRAILGATE_SAMPLES` names
//! their folder, and `cargo xtask test` says so when it does not.

use crate::crashes::{kill_at_random, start_and_kill_during_load};
use anyhow::{Context, Result};
use std::path::PathBuf;
use std::time::Duration;
use trailgate_chaos_tests::cluster::Cluster;
use trailgate_chaos_tests::database::Database;
use trailgate_chaos_tests::database::Engine::{self, Mariadb, Mysql, Postgres, Sqlite};
use trailgate_chaos_tests::process::run;
use trailgate_chaos_tests::workload::{Background, series};

fn sample(name: &str) -> Result<PathBuf> {
    Ok(PathBuf::from(std::env::var_os("TRAILGATE_SAMPLES").context("TRAILGATE_SAMPLES is not set")?).join(name))
}

fn replicate_under_kills(source: &Database, to: Engine, writers: Vec<Background>) -> Result<usize> {
    let (mut cluster, mut random) = (Cluster::new(source, &to.create()?, "")?, fastrand::Rng::with_seed(3));
    start_and_kill_during_load(&mut cluster)?;
    (0..3).try_for_each(|_| kill_at_random(&mut cluster, &mut random, 1000))?;
    cluster.wait()?;
    (0..6).try_for_each(|_| kill_at_random(&mut cluster, &mut random, 1000))?;
    writers.into_iter().try_for_each(Background::finish)?;
    assert_eq!(cluster.target.tables()?, source.tables()?);
    cluster.converge()
}

fn pagila() -> Result<Database> {
    let source = Postgres.create()?;
    source.run_script(&sample("pagila/pagila-schema.sql")?)?;
    source.run_script(&sample("pagila/pagila-data.sql")?).map(|()| source)
}

fn pagila_shop(source: &Database) -> Result<Background> {
    Background::writing(source, 1, |random| {
        let (film, customer, payment) = (random.u32(1..=1000), random.u32(1..=599), random.u32(16_050..32_000));
        match random.u8(..6) {
            0 => format!(
                "UPDATE film SET title = reverse(title), rating = 'R', special_features = special_features || '{{x}}' WHERE film_id = {film}"
            ),
            1 => format!(
                "UPDATE payment SET payment_date = '2022-0{}-15', amount = amount + 0.01 WHERE payment_id = {payment}",
                random.u8(1..7)
            ),
            2 => format!(
                "INSERT INTO rental (rental_date, inventory_id, customer_id, staff_id) VALUES (clock_timestamp(), {film}, {customer}, 1)"
            ),
            3 => format!("DELETE FROM payment WHERE payment_id = {payment}"),
            4 => format!("UPDATE actor SET actor_id = -actor_id WHERE abs(actor_id) = {}", random.u8(1..=200)),
            _ => format!(
                "UPDATE customer SET customer_id = customer_id, email = md5(email) WHERE customer_id = {customer}"
            ),
        }
    })
}

#[test]
#[ignore = "needs TRAILGATE_SAMPLES"]
fn pagila_goes_to_postgres_beside_pgbench() -> Result<()> {
    let source = pagila()?;
    run(source.client("pgbench")?.args(["--initialize", "--scale=3"]))?;
    let mut pgbench = source.client("pgbench")?;
    pgbench.args(["--no-vacuum", "--client=2", "--rate=300", "--time=1"]);
    let writers = vec![pagila_shop(&source)?, Background::start(Duration::ZERO, move || run(&mut pgbench).map(drop))];
    assert!(replicate_under_kills(&source, Postgres, writers)? > 340_000);
    Ok(())
}

#[test]
#[ignore = "needs TRAILGATE_SAMPLES"]
fn pagila_goes_to_mysql() -> Result<()> {
    let source = pagila()?;
    assert!(replicate_under_kills(&source, Mysql, vec![pagila_shop(&source)?])? > 40_000);
    Ok(())
}

fn sakila(from: Engine, to: Engine) -> Result<()> {
    let (source, script) = (from.create()?, tempfile::NamedTempFile::new()?);
    for file in ["sakila/sakila-mv-schema.sql", "sakila/sakila-mv-data.sql"] {
        // The scripts make and name a database of their own.
        let own_database = ["DROP SCHEMA IF EXISTS sakila;", "CREATE SCHEMA sakila;", "USE sakila;"];
        let text = std::fs::read_to_string(sample(file)?)?.replace(" sakila.", " ");
        std::fs::write(&script, own_database.iter().fold(text, |text, statement| text.replace(statement, "")))?;
        source.run_script(script.path())?;
    }
    let shop = Background::writing(&source, 1, |random| {
        let (film, customer, rental) = (random.u32(1..=1000), random.u32(1..=599), random.u32(1..=16_049));
        match random.u8(..6) {
            // A trigger copies the title to film_text.
            0 => format!(
                "UPDATE film SET title = reverse(title), rating = 'R', special_features = 'Trailers,Deleted Scenes' WHERE film_id = {film}"
            ),
            1 => format!("UPDATE payment SET amount = amount + 0.01 WHERE payment_id = {rental}"),
            2 => format!(
                "INSERT INTO payment (customer_id, staff_id, amount, payment_date) \
                 SELECT customer_id, 1, 2.99, now() FROM customer WHERE customer_id = {customer}"
            ),
            // The binlog has neither the payment that this sets to NULL, nor the rentals and payments that the next moves.
            3 => format!("DELETE FROM rental WHERE rental_id = {rental}"),
            4 => format!(
                "UPDATE customer SET customer_id = customer_id ^ 1024 WHERE customer_id IN ({customer}, {customer} + 1024)"
            ),
            _ => format!("UPDATE address SET address2 = 'Dvořák {film}' WHERE address_id = {customer}"),
        }
    })?;
    assert!(replicate_under_kills(&source, to, vec![shop])? > 45_000);
    assert!(source.number("SELECT count(*) FROM rental WHERE customer_id > 1024")? > 0, "no key update cascaded");
    Ok(())
}

#[test]
#[ignore = "needs TRAILGATE_SAMPLES"]
fn sakila_goes_from_mysql_to_postgres() -> Result<()> {
    sakila(Mysql, Postgres)
}

#[test]
#[ignore = "needs TRAILGATE_SAMPLES"]
fn sakila_goes_from_mariadb_to_sqlite() -> Result<()> {
    sakila(Mariadb, Sqlite)
}

/// Chinook loads in a moment, so its invoice lines are multiplied to give the kills a load to land in.
fn chinook(source: &Database, to: Engine, name: fn(&str) -> String) -> Result<()> {
    let spell = move |sql: String| {
        let words = [
            "InvoiceLineId",
            "InvoiceLine",
            "InvoiceDate",
            "InvoiceId",
            "PlaylistTrack",
            "TrackId",
            "UnitPrice",
            "BillingCity",
        ];
        words.iter().fold(sql, |sql, word| sql.replace(word, &name(word)))
    };
    source.run(&spell(format!(
        "INSERT INTO InvoiceLine SELECT 10000 + n, 1 + n % 400, 1 + n % 3000, 0.99, 1 FROM {}",
        series(200_000)
    )))?;
    let writer = Background::writing(source, 1, move |random| {
        let (track, invoice) = (random.u32(1..=3503), random.u32(1..=412));
        spell(match random.u8(..4) {
            0 => format!(
                "UPDATE Track SET UnitPrice = {}.{:02}, Composer = 'Dvořák' WHERE TrackId = {track}",
                random.u8(..9),
                random.u8(..100)
            ),
            1 => format!(
                "UPDATE Invoice SET InvoiceDate = '2025-06-07 08:09:{:02}', BillingCity = NULL WHERE InvoiceId = {invoice}",
                random.u8(..60)
            ),
            2 => format!("DELETE FROM PlaylistTrack WHERE TrackId = {track}"),
            _ => format!(
                "INSERT INTO InvoiceLine SELECT max(InvoiceLineId) + 1, {invoice}, {track}, 1.99, 2 FROM InvoiceLine"
            ),
        })
    })?;
    assert!(replicate_under_kills(source, to, vec![writer])? > 205_000);
    Ok(())
}

#[test]
#[ignore = "needs TRAILGATE_SAMPLES"]
fn chinook_goes_from_sqlite_to_postgres() -> Result<()> {
    let source = Sqlite.create()?;
    source.run_script(&sample("chinook/Chinook_Sqlite.sql")?)?;
    chinook(&source, Postgres, str::to_owned)
}

#[test]
#[ignore = "needs TRAILGATE_SAMPLES"]
fn chinook_goes_from_postgres_to_sqlite() -> Result<()> {
    let (source, script) = (Postgres.create()?, std::fs::read_to_string(sample("chinook/Chinook_PostgreSql.sql")?)?);
    // The script starts by making a database of its own.
    source.run(script.split_once("\\c chinook;").context("the script has changed")?.1)?;
    let snake_case = |word: &str| {
        word.char_indices()
            .flat_map(|(at, c)| (at > 0 && c.is_uppercase()).then_some('_').into_iter().chain(c.to_lowercase()))
            .collect()
    };
    chinook(&source, Sqlite, snake_case)
}
