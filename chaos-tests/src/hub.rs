//! Many tills that only dial out: their sales go to one hub, whose prices come to them over the same links.

use crate::database::{Database, Engine};
use crate::nodes::Nodes;
use crate::servers::free_port;
use crate::workload::series;
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::time::{Duration, Instant};

const PRICES: u64 = 1000;

/// What the hub's node used.
pub struct Usage {
    pub peak_megabytes: f64,
    /// From the start until every till is loaded, and then while they trade.
    pub starting: (Duration, f64),
    pub trading: (Duration, f64),
    pub nodes: Nodes,
}

/// Each till makes `sales` sales, and the hub changes its prices as often.
pub fn play(binary: PathBuf, hub: &Database, count: usize, sales: u64) -> Result<Usage> {
    hub.run(&format!(
        "CREATE TABLE prices (item integer PRIMARY KEY, cents integer); INSERT INTO prices SELECT n, 100 FROM {}",
        series(PRICES)
    ))?;
    let mut file = format!(
        "[nodes.hub]\naddress = '127.0.0.1:{}'\n[databases.hub]\nnode = 'hub'\nurl = '{}'\n",
        free_port(),
        hub.url()
    );
    let mut tills = Vec::new();
    for name in (1..=count).map(|number| format!("till-{number}")) {
        let till = Engine::Sqlite.create()?;
        till.run("PRAGMA journal_mode = WAL; CREATE TABLE sales (id INTEGER PRIMARY KEY, item INTEGER, cents INTEGER); INSERT INTO sales VALUES (0, 1, 100)")?;
        file += &format!("[nodes.{name}]\n[databases.{name}]\nnode = '{name}'\nurl = '{}'\n", till.url());
        tills.push((name, till.session()?, till));
    }
    file += "[flows.sales]\nfrom = 'till-*'\nto = 'hub'\ntables = ['sales']\nsource_column = 'till'\n\
             [flows.prices]\nfrom = 'hub'\nto = 'till-*'\ntables = ['prices']\n";
    let (mut nodes, started) = (Nodes::new(binary, &file)?, Instant::now());
    nodes.start("hub")?;
    tills.iter().try_for_each(|(name, ..)| nodes.start(name))?;
    nodes.wait()?;
    let starting = (started.elapsed(), nodes.node("hub")?.cpu_seconds().unwrap_or(f64::NAN));

    let (mut office, started) = (hub.session()?, Instant::now());
    for sale in 1..=sales {
        office.run(&format!("UPDATE prices SET cents = cents + 1 WHERE item = {}", sale % PRICES + 1))?;
        let sell =
            format!("INSERT INTO sales SELECT {sale}, item, cents FROM prices WHERE item = {}", sale % PRICES + 1);
        tills.iter_mut().try_for_each(|(_, session, _)| session.run(&sell))?;
        // The tills' pace: ten sales a second each.
        std::thread::sleep((Duration::from_millis(100) * sale as u32).saturating_sub(started.elapsed()));
    }
    nodes.wait()?;
    let node = nodes.node("hub")?;
    let (trading, peak) =
        ((started.elapsed(), node.cpu_seconds().unwrap_or(f64::NAN) - starting.1), node.peak_megabytes());

    let prices = office.show("SELECT * FROM prices")?;
    for (name, till, _) in &mut tills {
        let sold = office.show(&format!("SELECT id, item, cents FROM sales WHERE till = '{name}'"))?;
        ensure!(till.show("SELECT * FROM sales")? == sold, "the hub's sales of {name} differ");
        ensure!(till.show("SELECT * FROM prices")? == prices, "the prices of {name} differ");
    }
    ensure!(
        hub.number("SELECT count(*) FROM sales")? as u64 == count as u64 * (sales + 1),
        "the hub has other sales too"
    );
    Ok(Usage { peak_megabytes: peak.unwrap_or(f64::NAN), starting, trading, nodes })
}
