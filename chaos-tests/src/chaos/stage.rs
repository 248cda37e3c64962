//! A cluster with a proxy on every connection and a server of its own on each side, and one round on it.

use super::fault::{Ending, Fault, Phase, Side};
use super::server::Server;
use super::traffic;
use crate::cluster::{Cluster, WEST};
use crate::database::{Database, Engine};
use crate::proxy::{TcpProxy, UdpProxy, Weather};
use crate::servers::Installation;
use crate::workload::Background;
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::time::Duration;

pub struct Stage {
    pub(super) writers: Vec<Background>,
    pub(super) checker: Option<Background>,
    pub cluster: Cluster,
    pub(super) link: UdpProxy,
    /// For each side that has a server.
    pub(super) servers: [Option<(Server, TcpProxy)>; 2],
    pub(super) random: fastrand::Rng,
}

fn database(installation: &Installation, engine: Engine) -> Result<(Database, Option<(Server, TcpProxy)>)> {
    let (database, server) = Server::start(installation, engine)?;
    let proxy = server.as_ref().map(|server| TcpProxy::start(server.port())).transpose()?;
    Ok((database, server.zip(proxy)))
}

/// Long enough for a fault to land first.
fn release_soon(failpoint: PathBuf) {
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(500));
        std::fs::remove_file(failpoint)
    });
}

impl Stage {
    pub fn new(installation: &Installation, engines: [Engine; 2], seed: u64) -> Result<Self> {
        let ((source, source_server), (target, target_server)) =
            (database(installation, engines[0])?, database(installation, engines[1])?);
        let mut cluster = Cluster::new(&source, &target, "")?;
        cluster.pin_binary()?;
        let (link, servers) = (UdpProxy::start(cluster.port, seed)?, [source_server, target_server]);
        let address = |port: u16| format!("'127.0.0.1:{port}'");
        cluster.edit(&address(cluster.port), &format!("{}\nlisten = {}", address(link.port), address(cluster.port)))?;
        for (server, proxy) in servers.iter().flatten() {
            cluster.edit(&format!(":{}/", server.port()), &format!(":{}/", proxy.port))?;
        }
        for side in [Side::Source, Side::Target] {
            // Sealing each second makes the source forget, and the trails purge, within every round.
            cluster.set_failpoint(side.node(), "seal_often", "")?;
        }
        Ok(Self { writers: Vec::new(), checker: None, cluster, link, servers, random: fastrand::Rng::with_seed(seed) })
    }

    /// The first load, under writes.
    pub fn open(&mut self) -> Result<()> {
        traffic::found(&self.cluster.source)?;
        if self.cluster.target.engine() == Engine::Sqlite {
            self.cluster.target.run("PRAGMA journal_mode = WAL")?;
        }
        self.start_writers();
        self.cluster.start_both()?;
        self.cluster.wait()?;
        self.finish(Ending::Heals).map(drop)
    }

    pub(super) fn start_writers(&mut self) {
        self.writers = traffic::writers(&self.cluster.source, self.random.u64(..));
    }

    /// Lets each application commit about this many more transactions, at 100 a second.
    pub(super) fn write(&self, transactions: u64) -> Result<()> {
        self.writers.first().map_or(Ok(()), |writer| writer.let_run(transactions))
    }

    /// Repeats a command until every node that it needs can be reached.
    pub(super) fn insist(&self, command: &[&str]) -> Result<()> {
        crate::until(&format!("{command:?} gets through"), || match self.cluster.command(command)? {
            ran if ran.status == 1 => Ok(false),
            ran => ran.expect(0, &[]).map(|_| true),
        })
    }

    pub(super) fn quiet(&mut self) -> Result<()> {
        self.writers.drain(..).try_for_each(Background::finish)
    }

    pub(super) fn stop_checking(&mut self) -> Result<()> {
        self.checker.take().map_or(Ok(()), |checker| checker.let_run(1).and_then(|()| checker.finish()))
    }

    /// Returns how it ended, in words.
    pub fn round(&mut self, fault: Fault, phase: Phase) -> Result<&'static str> {
        if let Fault::Restored(side) = fault {
            self.back_up(side)?;
        }
        self.start_writers();
        self.checker = (phase != Phase::Load).then(|| traffic::checker(&self.cluster.target));
        match phase {
            Phase::Stream => {
                let transactions = self.random.u64(10..60);
                self.write(transactions).and_then(|()| self.cluster.wait())?;
            }
            Phase::Load => {
                let hold = self.cluster.set_failpoint(WEST, "load.after_chunk", "hold")?;
                // An earlier load's other lanes may have left one.
                drop(std::fs::remove_file(hold.with_added_extension("reached")));
                self.insist(&["resync", "main", "--yes"])?;
                crate::until("a table is half loaded", || {
                    Ok(std::fs::remove_file(hold.with_added_extension("reached")).is_ok())
                })?;
                release_soon(hold);
            }
            Phase::CatchUp => {
                self.cluster.stop(WEST)?;
                self.write(120)?;
                // Slowed to less than the applications write, it cannot catch up before it is released.
                let brake = self.cluster.set_failpoint(WEST, "collector.after_store", "slow")?;
                self.cluster.start(WEST)?;
                crate::until("the backlog is being applied", || {
                    Ok(self.cluster.actor("applier")?["changes"].as_u64() > Some(0))
                })?;
                release_soon(brake);
            }
        }
        self.inject(fault, phase)?;
        self.link.set(Weather::default());
        self.link.change_addresses();
        self.write(10)?;
        if (fault, phase) == (Fault::LogLost, Phase::Stream) {
            self.quiet().and_then(|()| self.cluster.stops(&["history does not continue"]))?;
        }
        self.finish(fault.ending(phase))
    }

    fn finish(&mut self, ending: Ending) -> Result<&'static str> {
        self.quiet()?;
        let waited = self.cluster.run_wait()?;
        let has_stopped = waited.status != 0;
        ensure!(has_stopped || ending != Ending::Stops, "the route went on over a broken history");
        ensure!(!has_stopped || ending != Ending::Heals, "the route did not heal:\n{}", waited.text);
        self.stop_checking()?;
        if has_stopped {
            waited.expect(1, &["stopped", "trailgate resync main"])?;
            self.insist(&["resync", "main", "--yes"])?;
            self.cluster.wait()?;
        }
        crate::compare::equal(&self.cluster.source, &self.cluster.target)?;
        traffic::check(&mut self.cluster.target.session()?)?;
        Ok(if has_stopped { "stopped, and was resynced" } else { "healed" })
    }
}
