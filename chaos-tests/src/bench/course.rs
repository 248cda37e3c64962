//! A cluster whose nodes are stopped while a backlog is built, and then timed until it has arrived.

use super::median;
use super::stand::{Stand, tidy};
use crate::compare;
use crate::database::{Database, Engine};
use crate::nodes::Nodes;
use crate::proxy::{UdpProxy, Weather};
use crate::servers::free_port;
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::path::Path;
use std::time::{Duration, Instant};

pub const MARKER: &str = "CREATE TABLE marker (id bigint NOT NULL PRIMARY KEY)";
const LONGEST: Duration = Duration::from_secs(1800);

/// The databases are `d0`, `d1` and so on, each on a node of its name. The others dial the first.
pub struct Course {
    pub databases: Vec<Database>,
    pub nodes: Nodes,
    _proxy: Option<UdpProxy>,
}

#[derive(Clone, Copy, Default)]
pub struct Timing {
    pub seconds: f64,
    /// Of the source's server, its node, the other nodes, and their server.
    pub cpu_seconds: [f64; 4],
    /// Of the largest node.
    pub peak_megabytes: f64,
    pub link_bytes: f64,
}

impl Timing {
    pub fn median(timings: &[Timing]) -> Self {
        let middle = |figure: &dyn Fn(&Timing) -> f64| median(timings.iter().map(figure));
        Self {
            seconds: middle(&|timing| timing.seconds),
            cpu_seconds: [0, 1, 2, 3].map(|nth| middle(&|timing| timing.cpu_seconds[nth])),
            peak_megabytes: timings.iter().map(|timing| timing.peak_megabytes).fold(0.0, f64::max),
            link_bytes: middle(&|timing| timing.link_bytes),
        }
    }

    pub fn usage(&self) -> [(&'static str, f64); 5] {
        let [source, sender, receiver, target] = self.cpu_seconds;
        [
            ("cpu_source", source),
            ("cpu_node1", sender),
            ("cpu_node2", receiver),
            ("cpu_target", target),
            ("peak_mb", self.peak_megabytes),
        ]
    }
}

/// Times from `start` until `found` gives a row on each of `targets`.
///
/// Each poll is a query of its own: a snapshot held open on the target would slow its writer down.
pub fn time_until(
    stand: &Stand,
    targets: &[Database],
    found: &str,
    start: impl FnOnce() -> Result<()>,
) -> Result<Timing> {
    let mut sessions: Vec<_> = targets.iter().map(|target| target.session().ok()).collect();
    let (before, started) = (stand.cpu_seconds(), Instant::now());
    start()?;
    for (session, target) in sessions.iter_mut().zip(targets) {
        // The table, or even the database, may not be there yet.
        while !session.as_mut().is_some_and(|session| session.rows(found).is_ok_and(|rows| !rows.is_empty())) {
            ensure!(started.elapsed() < LONGEST, "the marker never arrived");
            std::thread::sleep(Duration::from_millis(10));
            *session = session.take().or_else(|| target.session().ok());
        }
    }
    let (seconds, after) = (started.elapsed().as_secs_f64(), stand.cpu_seconds());
    Ok(Timing { seconds, cpu_seconds: [after[0] - before[0], 0.0, 0.0, after[1] - before[1]], ..Timing::default() })
}

impl Course {
    pub fn one_way(binary: &Path, source: &Database, target: Database) -> Result<Self> {
        Self::new(binary, vec![source.clone(), target], "from = 'd0'\nto = 'd1'", None)
    }

    pub fn new(binary: &Path, databases: Vec<Database>, flow: &str, weather: Option<Weather>) -> Result<Self> {
        let port = free_port();
        let proxy = weather.map(|weather| UdpProxy::start(port, 0).inspect(|proxy| proxy.set(weather))).transpose()?;
        let front = proxy.as_ref().map_or(port, |proxy| proxy.port);
        let mut file = String::new();
        for (nth, database) in databases.iter().enumerate() {
            let address = format!("address = '127.0.0.1:{front}'\nlisten = '127.0.0.1:{port}'\n");
            let (address, url) = (if nth == 0 { address.as_str() } else { "" }, database.url());
            file += &format!("[nodes.d{nth}]\n{address}[databases.d{nth}]\nnode = 'd{nth}'\nurl = '{url}'\n");
        }
        let nodes = Nodes::new(binary.into(), &format!("{file}[flows.main]\n{flow}\n"))?;
        Ok(Self { databases, nodes, _proxy: proxy })
    }

    pub fn names(&self) -> Vec<String> {
        (0..self.databases.len()).map(|nth| format!("d{nth}")).collect()
    }

    pub fn start(&mut self) -> Result<()> {
        self.names().iter().try_for_each(|name| self.nodes.start(name))
    }

    pub fn stop_when_caught_up(&mut self) -> Result<()> {
        let waited = self.nodes.command(&["wait", "--timeout", &LONGEST.as_secs().to_string()])?;
        ensure!(
            waited.status == 0 || waited.text.contains("all else is caught up"),
            "{}{}",
            waited.text,
            self.nodes.logs()
        );
        self.names().iter().try_for_each(|name| self.nodes.stop(name))
    }

    /// From the start of the nodes until `found` gives a row everywhere. Then they are stopped again.
    pub fn time(&mut self, stand: &Stand, found: &str) -> Result<Timing> {
        let mut timing = time_until(stand, &self.databases.clone(), found, || self.start())?;
        for (nth, name) in self.names().iter().enumerate() {
            let node = self.nodes.node(name)?;
            timing.cpu_seconds[1 + nth.min(1)] += node.cpu_seconds().unwrap_or(f64::NAN);
            timing.peak_megabytes = timing.peak_megabytes.max(node.peak_megabytes().unwrap_or(f64::NAN));
        }
        let status: Value = serde_json::from_str(&self.nodes.command(&["status", "--json"])?.stdout)?;
        timing.link_bytes = status["nodes"][0]["link_bytes"].as_f64().unwrap_or(f64::NAN);
        self.stop_when_caught_up().map(|()| timing)
    }

    /// Times the first copy.
    pub fn load(&mut self) -> Result<f64> {
        let started = Instant::now();
        self.start()?;
        self.nodes.run(&["wait", "--timeout", &LONGEST.as_secs().to_string()])?;
        let seconds = started.elapsed().as_secs_f64();
        self.stop_when_caught_up().map(|()| seconds)
    }

    /// A slot's restart position trails what it has confirmed. Left alone, the nodes would decode the
    /// earlier rounds again before they began on the next.
    pub fn rest(&mut self) -> Result<()> {
        let is_postgres = self.databases[0].engine() == Engine::Postgres;
        for _ in (0..2).filter(|_| is_postgres) {
            self.databases[0].run("CHECKPOINT")?;
            self.start().and_then(|()| self.stop_when_caught_up())?;
        }
        self.databases.iter().skip(1).try_for_each(tidy)
    }

    pub fn compare(&self) -> Result<()> {
        let equal = |target| compare::equal(&self.databases[0], target).with_context(|| self.nodes.logs()).map(drop);
        self.databases.iter().skip(1).try_for_each(equal)
    }
}

impl Drop for Course {
    fn drop(&mut self) {
        self.nodes.kill_all();
        // If this fails the server is gone, and its slots with it.
        self.databases.iter().for_each(|database| drop(database.drop_slots()));
    }
}

/// Ends a backlog on each of `writers`, and returns the query that finds all of those ends.
pub fn mark(writers: &[Database], round: u64) -> Result<String> {
    let first = round * 100;
    for (writer, id) in writers.iter().zip(first..) {
        writer.run(&format!("INSERT INTO marker VALUES ({id})")).and_then(|()| tidy(writer))?;
    }
    Ok(format!("SELECT 1 FROM (SELECT count(*) AS n FROM marker WHERE id >= {first}) m WHERE n = {}", writers.len()))
}
