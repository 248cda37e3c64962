//! The demos in which banks are copied: one to one, one to many, and many to one.

use super::bank::{self, Bank, Teller};
use super::failed;
use super::stage::{Stage, free_port};
use crate::cli::{Outcome, say};
use indicatif::HumanCount;
use std::path::Path;
use std::time::Duration;

const TICK: Duration = Duration::from_millis(500);

/// A bank's file, the file that holds its copy, and the condition that picks its rows there.
type Copy<'a> = (&'a str, &'a str, &'a str);

pub(super) async fn single(folder: &Path) -> Outcome {
    let plan = "West copies the bank into reports.db, and follows it.";
    show(folder, trailgate_config::STARTER, plan, &[("shop", "reports", "1")], ["west", "east"]).await
}

pub(super) async fn broadcast(folder: &Path) -> Outcome {
    let plan = "East reads the bank once, and north and south each keep a copy.";
    show(
        folder,
        trailgate_config::BROADCAST,
        plan,
        &[("shop", "copy-north", "1"), ("shop", "copy-south", "1")],
        ["north", "east"],
    )
    .await
}

pub(super) async fn consolidation(folder: &Path) -> Outcome {
    let plan = "Both banks go into the same tables of hub.db, where a column tells their equal keys apart.";
    let copies = [("till-north", "hub", "till = 'till-north'"), ("till-south", "hub", "till = 'till-south'")];
    show(folder, trailgate_config::CONSOLIDATION, plan, &copies, ["north", "office"]).await
}

async fn show(folder: &Path, example: &str, plan: &str, copies: &[Copy<'_>], victims: [&str; 2]) -> Outcome {
    let (port, file) = (free_port()?, |name: &str| folder.join(format!("{name}.db")));
    let (mut stage, mut banks) =
        (Stage::new(folder, example, port, None)?, copies.iter().map(|copy| copy.0).collect::<Vec<_>>());
    banks.dedup();
    let (accounts, files) = (HumanCount(bank::ACCOUNTS as u64), banks.join(".db, and another in "));
    say(format_args!("1. A bank with {accounts} accounts opens in {files}.db. Money starts moving."));
    let open = |name: &&str| Bank::found(&file(name)).map(Teller::start);
    let tellers = banks.iter().map(open).collect::<Result<Vec<_>, _>>().map_err(failed)?;

    say(format_args!("\n2. The nodes start, linked by QUIC on port {port}. {plan}"));
    stage.start_all().await?;
    let open = |copy: &Copy<'_>| {
        Ok((Bank::open(&file(copy.0))?, Bank::open(&file(copy.1))?.only(copy.2), format!("{} > {}", copy.0, copy.1)))
    };
    let pairs = copies.iter().map(open).collect::<rusqlite::Result<Vec<_>>>().map_err(failed)?;
    watch(&pairs, 3).await?;

    for (step, name) in (3..).zip(victims) {
        say(format_args!("\n{step}. Node {name} is killed with SIGKILL, while the money goes on moving."));
        stage.kill(name);
        watch(&pairs, 2).await?;
        stage.start(name)?;
        stage.wait().await?;
        watch(&pairs, 2).await?;
    }

    say("\n5. Business closes, and every row is compared.");
    tellers.into_iter().try_for_each(Teller::finish)?;
    stage.wait().await?;
    for ((source, target, label), (table, columns)) in
        pairs.iter().flat_map(|pair| bank::TABLES.map(|table| (pair, table)))
    {
        let (expected, found) =
            (source.rows(table, columns).map_err(failed)?, target.rows(table, columns).map_err(failed)?);
        if expected != found {
            return Err(failed(format!("{label}: the two copies of {table} differ")));
        }
        say(format_args!("   {label:<18} {table:<10} {:>7} rows, equal", HumanCount(found.len() as u64).to_string()));
    }
    Ok(())
}

/// A copy's total is right only if no transfer is ever half applied.
async fn watch(pairs: &[(Bank, Bank, String)], ticks: u32) -> Outcome {
    for _ in 0..ticks {
        tokio::time::sleep(TICK).await;
        for (source, target, label) in pairs {
            let ((applied, total), (made, _)) = (target.summary().map_err(failed)?, source.summary().map_err(failed)?);
            if total != bank::TOTAL {
                return Err(failed(format!("{label}: the copy's accounts add up to {total}")));
            }
            let [made, applied, total] = [made, applied, total].map(|number| HumanCount(number as u64).to_string());
            say(format_args!(
                "   {label:<18} transfers made {made:>7}   replicated {applied:>7}   money in the copy {total}"
            ));
        }
    }
    Ok(())
}
