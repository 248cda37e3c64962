//! The three applications of a chaos run, and the checkers that watch its target all the while.

use crate::database::{Database, Engine, Session};
use crate::mysql_session::error_code;
use crate::workload::{Background, Bank, series};
use anyhow::{Result, ensure};
use std::time::Duration;

const BANK: Bank = Bank { accounts: 20_000 };
const SEATS: u32 = 40;

pub fn found(source: &Database) -> Result<()> {
    BANK.found(source)?;
    source.run(&format!(
        "CREATE TABLE journal (n integer); INSERT INTO journal VALUES (1);
         CREATE TABLE seats (id integer PRIMARY KEY, seat integer UNIQUE, visits integer, notes text);
         INSERT INTO seats SELECT n, n, 0, '' FROM {}",
        series(SEATS.into())
    ))?;
    if source.engine() == Engine::Postgres {
        source.run("ALTER TABLE seats ALTER notes SET STORAGE EXTERNAL")
    } else {
        Ok(())
    }
}

/// Numbers each row, in a table with no key.
fn append(_: &mut fastrand::Rng) -> String {
    "INSERT INTO journal SELECT max(n) + 1 FROM journal".into()
}

/// Key changes, large values that later updates leave out, and swaps of a unique value.
fn mix(random: &mut fastrand::Rng) -> String {
    let (seat, other) = (random.u32(1..=SEATS), random.u32(1..=SEATS));
    match random.u8(..8) {
        0 => format!("UPDATE seats SET id = -id WHERE seat = {seat}"),
        1 => {
            let notes: String = std::iter::repeat_with(|| random.alphanumeric()).take(200).collect();
            format!("UPDATE seats SET notes = '{}' WHERE seat = {seat}", notes.repeat(random.usize(1..200)))
        }
        2 if seat != other => format!(
            "BEGIN; UPDATE seats SET seat = 0 WHERE seat = {seat}; UPDATE seats SET seat = {seat} WHERE seat = {other}; \
             UPDATE seats SET seat = {other} WHERE seat = 0; COMMIT"
        ),
        _ => format!("UPDATE seats SET visits = visits + 1 WHERE seat = {seat}"),
    }
}

/// `step` gets a session, which is opened again after the database has been away.
pub(super) fn persist(
    database: &Database,
    pace: Duration,
    mut step: impl FnMut(&mut Session) -> Result<()> + Send + 'static,
) -> Background {
    let (database, mut session) = (database.clone(), None);
    Background::start(pace, move || {
        match session.take().map_or_else(|| database.session(), Ok).and_then(|mut open| step(&mut open).map(|()| open))
        {
            Ok(open) => session = Some(open),
            Err(error) if !is_outage(&error) => return Err(error),
            Err(_) => {}
        }
        Ok(())
    })
}

/// What MySQL and MariaDB tell a session as they shut down.
const SHUTTING_DOWN: [u16; 4] = [1053, 1317, 1927, 3169];

fn is_outage(error: &anyhow::Error) -> bool {
    if let Some(cause) = error.downcast_ref::<mysql::Error>() {
        return cause.is_connectivity_error() || error_code(error).is_some_and(|code| SHUTTING_DOWN.contains(&code));
    }
    error
        .downcast_ref::<postgres::Error>()
        .is_some_and(|error| error.code().is_none_or(|state| state.code().starts_with("57")))
}

/// Each fails if the source refuses a statement for any reason but being down.
pub fn writers(source: &Database, seed: u64) -> Vec<Background> {
    let applications: [fn(&mut fastrand::Rng) -> String; 3] =
        [|random| Bank::transfer(BANK.accounts, random), append, mix];
    let start = |next: fn(&mut fastrand::Rng) -> String| {
        let mut random = fastrand::Rng::with_seed(seed);
        persist(source, Duration::from_millis(10), move |session| session.run(&next(&mut random)))
    };
    applications.map(start).into()
}

/// Fails unless the target is in a state that the source could have had.
pub fn check(target: &mut Session) -> Result<()> {
    Bank::audit(BANK.accounts, target)?;
    let flaws = target.show("SELECT count(*) - count(DISTINCT n), max(n) - count(DISTINCT n) FROM journal")?;
    ensure!(flaws == "0|0", "the target's journal has duplicates|holes: {flaws}");
    let seats = target.show("SELECT count(DISTINCT abs(id)), min(seat), max(seat) FROM seats")?;
    ensure!(seats == format!("{SEATS}|1|{SEATS}"), "the target's seats are torn: {seats}");
    Ok(())
}

pub fn checker(target: &Database) -> Background {
    persist(target, Duration::from_millis(50), check)
}
