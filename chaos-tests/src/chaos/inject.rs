//! How each fault is caused, and then healed. A fault lasts for a number of the applications' transactions.

use super::fault::{Fault, Link, Phase, Side};
use super::server::Server;
use super::{Stage, disk};
use crate::cluster::WEST;
use crate::database::{Database, Engine};
use crate::mysql_session::{DEADLOCK, error_code};
use crate::process::{Process, run};
use crate::proxy::{TcpProxy, Weather};
use crate::until;
use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

/// Past the link's idle timeout.
const LONG: u64 = 1100;

fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    if to.exists() {
        fs::remove_dir_all(to)?;
    }
    run(Command::new("cp").arg("-a").args([from, to])).map(drop)
}

impl Stage {
    fn server(&mut self, side: Side) -> Result<&mut (Server, TcpProxy)> {
        self.servers[side as usize].as_mut().context("this engine has no server")
    }

    fn database(&self, side: Side) -> &Database {
        [&self.cluster.source, &self.cluster.target][side as usize]
    }

    fn trail(&self, side: Side) -> PathBuf {
        self.cluster.path(["data/east/trails/source", "data/west/trails/main.source.target"][side as usize])
    }

    fn synced_copies(&self, side: Side) -> PathBuf {
        self.cluster.failpoints(side.node()).join("synced")
    }

    /// Mostly brief, and now and then long.
    fn last_a_while(&mut self) -> Result<()> {
        let transactions = if self.random.u8(..8) == 0 { LONG } else { self.random.u64(20..120) };
        self.write(transactions)
    }

    /// Kills a node, lets `harm` at its trail, and starts it again.
    fn while_down(&mut self, side: Side, harm: impl FnOnce(&mut Self, &Path) -> Result<()>) -> Result<()> {
        if self.cluster.node(side.node())?.exit()?.is_none() {
            self.cluster.kill(side.node())?;
        }
        let trail = self.trail(side);
        harm(self, &trail)?;
        let transactions = self.random.u64(..20);
        self.write(transactions).and_then(|()| self.cluster.start(side.node()))
    }

    fn lose_power(&mut self, side: Side, phase: Phase) -> Result<()> {
        let is_checkable = side == Side::Target && phase != Phase::Load;
        let acknowledged =
            if is_checkable { self.cluster.actor("pump")?["position"].as_str().map(String::from) } else { None };
        self.while_down(side, |stage, trail| {
            disk::cut_power(trail, &stage.synced_copies(side))?;
            let Some(acknowledged) = acknowledged else { return Ok(()) };
            copy_tree(trail, &stage.cluster.path("inspected"))?;
            let kept = trailgate_trail::Trail::open(&stage.cluster.path("inspected"))?
                .standing()
                .map(|end| end.reached.position().to_string());
            ensure!(
                kept.as_ref() >= Some(&acknowledged),
                "the collector acknowledged {acknowledged}, but its disk has only {kept:?}"
            );
            Ok(())
        })
    }

    /// Runs `cause`, and returns when the nodes have logged `words` once more than before.
    fn expect_in_log(&mut self, words: &str, cause: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let before = self.cluster.logs().matches(words).count();
        cause(self)?;
        until(&format!("a node logs {words:?}"), || Ok(self.cluster.logs().matches(words).count() > before))
    }

    fn await_exit(&mut self, side: Side) -> Result<()> {
        until("the node ends", || Ok(self.cluster.node(side.node())?.exit()?.is_some()))
    }

    pub(super) fn inject(&mut self, fault: Fault, phase: Phase) -> Result<()> {
        match fault {
            Fault::Kill(side) => self.while_down(side, |_, _| Ok(())),
            Fault::Pause(side) => {
                // Timed by the clock, since a process that is frozen inside a write to SQLite holds up the applications.
                let pause = self.cluster.node(side.node())?.signal(Signal::STOP);
                let millis = if self.random.u8(..4) == 0 { 11_000 } else { self.random.u64(200..1500) };
                std::thread::sleep(Duration::from_millis(millis));
                pause.and_then(|()| self.cluster.node(side.node())?.signal(Signal::CONT))
            }
            Fault::Panic(side, point) => {
                let file = self.cluster.set_failpoint(side.node(), point, "panic")?;
                until("the actor panics", || self.cluster.command(&["status"]).map(|_| !file.exists()))?;
                if point.starts_with("manager") {
                    self.await_exit(side).and_then(|()| self.cluster.start(side.node()))
                } else {
                    Ok(())
                }
            }
            Fault::CrashAt(side, point) => {
                self.cluster.set_failpoint(side.node(), point, "crash")?;
                self.await_exit(side).and_then(|()| self.lose_power(side, phase))
            }
            Fault::PowerLoss(side) => self.lose_power(side, phase),
            Fault::Link(link) => self.spoil_link(link),
            Fault::DatabaseCrash(side) | Fault::DatabaseRestart(side) => {
                let (server, _) = self.server(side)?;
                if fault == Fault::DatabaseCrash(side) { server.crash() } else { server.shut_down() }?;
                self.write(20).and_then(|()| self.server(side)?.0.resume())
            }
            Fault::HalfOpen(side) => self.server(side).map(|(_, proxy)| proxy.go_silent()),
            Fault::LostCommitReply => {
                let (_, proxy) = self.server(Side::Target)?;
                proxy.lose_next_commit_reply();
                until("a reply to COMMIT is lost", || Ok(proxy.has_lost_it()))
            }
            Fault::Deadlock => self.deadlock(),
            Fault::SecondApplier => self.second_applier(),
            Fault::FullDisk(side) => {
                let bytes = self.random.u64(..3000);
                self.cluster.node(side.node())?.limit_file_size(Some(bytes))?;
                self.write(150).and_then(|()| self.cluster.node(side.node())?.limit_file_size(None))?;
                // The limit also cut short the copies that a later power cut would go by.
                self.cluster.wait()?;
                self.while_down(side, |stage, trail| disk::settle(trail, &stage.synced_copies(side)))
            }
            Fault::FlippedByte(side) => {
                // With their reader stopped, sealed segments pile up that are still needed.
                self.insist(&["stop", "--actor", ["pump", "applier"][side as usize]])?;
                self.write(220)?;
                let flip = |stage: &mut Self| {
                    stage.while_down(side, |stage, trail| disk::flip_byte(trail, &mut stage.random))?;
                    stage.insist(&["start"])
                };
                // A load may cover all that the segment holds.
                if phase == Phase::Load { flip(self) } else { self.expect_in_log("damaged", flip) }
            }
            Fault::RuinedOpenSegment(side) => {
                self.while_down(side, |stage, trail| disk::ruin_open_segment(trail, &mut stage.random))
            }
            Fault::DeletedDataFolder(side) => {
                self.while_down(side, |stage, _| Ok(fs::remove_dir_all(stage.cluster.path("data").join(side.node()))?))
            }
            Fault::SecondProcess(side) => {
                until("the first process is up", || Ok(self.cluster.actor("applier")?["state"] != "unreachable"))?;
                self.cluster
                    .command(&["run", "--node", side.node()])?
                    .expect(2, &["another process is using the data folder"])
                    .map(drop)
            }
            Fault::LogLost | Fault::SlotMadeAgain => {
                self.while_down(Side::Source, |stage, _| stage.lose_log(fault == Fault::SlotMadeAgain))
            }
            Fault::Restored(side) => self.restore(side),
        }
    }

    fn spoil_link(&mut self, link: Link) -> Result<()> {
        let (clear, millis) = (Weather::default(), Duration::from_millis);
        let cut = Weather { loss: [1.0; 2], ..clear };
        self.link.set(match link {
            Link::Loss => Weather { loss: [0.2; 2], ..clear },
            Link::Delay => Weather { delay: millis(200), ..clear },
            Link::Duplication => Weather { duplication: 0.5, jitter: millis(3), ..clear },
            Link::Reordering => Weather { jitter: millis(60), ..clear },
            Link::OneWay(Side::Source) => Weather { loss: [1.0, 0.0], ..clear },
            Link::OneWay(Side::Target) => Weather { loss: [0.0, 1.0], ..clear },
            Link::Partition | Link::Flapping => cut,
            Link::NewAddress => clear,
        });
        if link == Link::Partition {
            return self.expect_in_log("is down", |stage| stage.write(LONG));
        }
        if !matches!(link, Link::Flapping | Link::NewAddress) {
            return self.last_a_while();
        }
        for nth in 0..8 {
            if link == Link::NewAddress {
                self.link.change_addresses()
            } else {
                self.link.set([clear, cut][nth % 2])
            }
            let transactions = self.random.u64(3..30);
            self.write(transactions)?;
        }
        Ok(())
    }

    /// The application must never be the one that fails, except in InnoDB, which picks the victim by itself.
    fn deadlock(&mut self) -> Result<()> {
        let (mut application, mut tables) =
            (self.cluster.target.session()?, ["accounts", "transfers", "journal", "seats"]);
        if self.cluster.target.engine() == Engine::Sqlite {
            return application
                .run("BEGIN IMMEDIATE")
                .and_then(|()| self.write(250))
                .and_then(|()| application.run("COMMIT"));
        }
        if self.cluster.target.engine().is_mysql_family() {
            for _ in 0..2 {
                application.run("BEGIN")?;
                for table in tables {
                    match application.run(&format!("SELECT count(*) FROM {table} LOCK IN SHARE MODE")) {
                        Err(error) if error_code(&error) == Some(DEADLOCK) => break,
                        outcome => outcome.and_then(|()| self.write(20))?,
                    }
                }
                application.run("COMMIT")?;
                tables.reverse();
            }
            return Ok(());
        }
        // With the default, its own check could fall in the moment before Trailgate gives way.
        application.run("SET deadlock_timeout = '60s'")?;
        for _ in 0..2 {
            application.run("BEGIN")?;
            for table in tables {
                application.run(&format!("LOCK {table} IN SHARE MODE"))?;
                self.write(20)?;
            }
            application.run("COMMIT")?;
            tables.reverse();
        }
        Ok(())
    }

    fn second_applier(&mut self) -> Result<()> {
        let file = fs::read_to_string(self.cluster.path("cluster.toml"))?
            .replace("[nodes.west]", "[nodes.west]\ndata_dir = 'second'");
        fs::write(self.cluster.path("second.toml"), file)?;
        self.cluster.node(WEST)?.signal(Signal::STOP)?;
        let log = fs::File::create(self.cluster.path("second.log"))?;
        let mut second = Process::spawn(
            self.cluster.trailgate().args(["run", "--node", WEST, "--config", "second.toml"]).stderr(log),
        )?;
        // In a SQLite file, the paused one may hold the only write lock.
        let target = &self.cluster.target;
        if target.engine() != Engine::Sqlite {
            let checkpoints = if target.engine() == Engine::Postgres {
                "trailgate.checkpoints".into()
            } else {
                target.own_table("checkpoints")?
            };
            let position = || target.show(&format!("SELECT position FROM {checkpoints}"));
            let before = position()?;
            until("the second applier commits", || Ok(position()? != before))?;
        }
        self.write(250)?;
        ensure!(second.exit()?.is_none(), "the second process has ended");
        self.cluster.node(WEST)?.signal(Signal::CONT)?;
        self.write(150).map(|()| drop(second))
    }

    fn lose_log(&mut self, is_made_again: bool) -> Result<()> {
        let source = &self.cluster.source;
        self.write(5)?;
        if source.engine() == Engine::Sqlite {
            return source.run(&format!("DELETE FROM {}", source.own_table("changes")?));
        }
        if source.engine().is_mysql_family() {
            return source.purge_binlog();
        }
        until("the slot is dropped", || Ok(source.drop_slots().is_ok()))?;
        let again = "SELECT pg_create_logical_replication_slot(pubname, 'pgoutput') FROM pg_publication";
        if is_made_again { source.run(again) } else { Ok(()) }
    }

    /// Runs `action` on the folder of a database's files, while nothing has them open.
    fn offline(&mut self, side: Side, action: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        if self.database(side).engine() == Engine::Sqlite {
            let folder = self.database(side).path()?.parent().context("the file is in no folder")?.to_owned();
            return self.while_down(side, |_, _| action(&folder));
        }
        let (server, _) = self.server(side)?;
        server.shut_down()?;
        action(&server.data()).and_then(|()| server.resume())
    }

    /// A copy of the files, so that PostgreSQL's has the slot in it and the restore is hard to tell.
    pub(super) fn back_up(&mut self, side: Side) -> Result<()> {
        let backup = self.cluster.path("backup");
        self.offline(side, |files| copy_tree(files, &backup))?;
        self.cluster.wait()
    }

    fn restore(&mut self, side: Side) -> Result<()> {
        let (backup, was_checking) = (self.cluster.path("backup"), self.checker.is_some());
        self.quiet().and_then(|()| self.stop_checking())?;
        // Half the time, the source is written past the old position before its node sees it.
        let writes_first = side == Side::Source && self.random.bool();
        if writes_first {
            self.insist(&["stop", "--actor", "capture"])?;
        }
        self.offline(side, |files| copy_tree(&backup, files))?;
        self.start_writers();
        self.checker = was_checking.then(|| super::traffic::checker(&self.cluster.target));
        if writes_first {
            self.write(300)?;
            self.insist(&["start", "--actor", "capture"])?;
        }
        Ok(())
    }
}
