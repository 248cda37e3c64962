//! A cluster of any shape: each database on a node of the same name, with links that can be cut.

use crate::compare;
use crate::database::Database;
use crate::nodes::Nodes;
use crate::proxy::UdpProxy;
use crate::servers::free_port;
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::ops::{Deref, DerefMut, Index};
use std::path::PathBuf;

struct Member {
    name: String,
    database: Database,
    /// Where its node listens, and so also where that dials from.
    port: u16,
    proxy: UdpProxy,
}

pub struct Mesh {
    members: Vec<Member>,
    nodes: Nodes,
}

impl Member {
    fn new(name: &str, database: &Database) -> Result<Self> {
        let port = free_port();
        Ok(Self { name: name.into(), database: database.clone(), port, proxy: UdpProxy::start(port, 0)? })
    }

    fn sections(&self) -> String {
        let Self { name, database, port, proxy } = self;
        format!(
            "[nodes.{name}]\naddress = '127.0.0.1:{}'\nlisten = '127.0.0.1:{port}'\n[databases.{name}]\nnode = '{name}'\nurl = '{}'\n",
            proxy.port,
            database.url()
        )
    }
}

impl Mesh {
    /// Not yet running. `flows` is the end of the cluster file.
    pub fn new(databases: &[(&str, &Database)], flows: &str) -> Result<Self> {
        Self::with_binary(crate::trailgate_binary("debug")?, databases, flows)
    }

    pub fn with_binary(binary: PathBuf, databases: &[(&str, &Database)], flows: &str) -> Result<Self> {
        let members =
            databases.iter().map(|(name, database)| Member::new(name, database)).collect::<Result<Vec<_>>>()?;
        let file = members.iter().map(Member::sections).collect::<String>() + flows;
        Ok(Self { nodes: Nodes::new(binary, &file)?, members })
    }

    /// Started, and caught up.
    pub fn running(databases: &[(&str, &Database)], flows: &str) -> Result<Self> {
        let mut mesh = Self::new(databases, flows)?;
        mesh.start_all()?;
        mesh.wait().map(|()| mesh)
    }

    pub fn names(&self) -> Vec<String> {
        self.members.iter().map(|member| member.name.clone()).collect()
    }

    /// Kills those that are running first.
    pub fn start_all(&mut self) -> Result<()> {
        self.names().iter().try_for_each(|name| self.start(name))
    }

    /// Puts a database and its node into the cluster file, though into no flow.
    pub fn add(&mut self, name: &str, database: &Database) -> Result<()> {
        let member = Member::new(name, database)?;
        self.edit("[flows.", &format!("{}[flows.", member.sections()))?;
        self.members.push(member);
        self.run(&["certs"]).map(drop)
    }

    /// Its node is killed, and it is compared no more.
    pub fn lose(&mut self, name: &str) -> Result<()> {
        self.kill(name)?;
        self.members.extract_if(.., |member| member.name == name).try_for_each(|member| member.database.drop_slots())
    }

    /// Cuts the links between these pairs, and mends all others. Commands still reach every node.
    pub fn cut(&self, pairs: &[(&str, &str)]) {
        for member in &self.members {
            let is_cut = |other: &&Member| {
                [(&member.name, &other.name), (&other.name, &member.name)].iter().any(|(a, b)| pairs.contains(&(a, b)))
            };
            member.proxy.bar(self.members.iter().filter(is_cut).map(|other| other.port).collect());
        }
    }

    pub fn proxies(&self) -> impl Iterator<Item = &UdpProxy> {
        self.members.iter().map(|member| &member.proxy)
    }

    /// Runs each statement on its database, in order, while no change moves.
    pub fn apart(&self, statements: &[(&str, &str)]) -> Result<()> {
        self.run(&["stop", "--actor", "applier"])?;
        for (name, sql) in statements {
            // SQLite's clock counts milliseconds, so an earlier write must lie in an earlier one.
            let before = std::time::Instant::now();
            crate::until("the clock moves", || Ok(before.elapsed().as_millis() >= 2))?;
            self[name].run(sql)?;
        }
        self.run(&["start"]).map(drop)
    }

    /// Waits, and then compares every table of every database. Returns how many rows each has.
    pub fn converge(&self) -> Result<usize> {
        self.wait()?;
        let equal = |pair: &[Member]| {
            compare::equal(&pair[0].database, &pair[1].database)
                .with_context(|| format!("{} and {}\n{}", pair[0].name, pair[1].name, self.logs()))
        };
        self.members.windows(2).map(equal).try_fold(0, |_, count| count)
    }

    /// Fails if any change is sent or applied while two more rounds of `wait` go through every route.
    pub fn is_silent(&self) -> Result<()> {
        let counts =
            || Ok::<_, anyhow::Error>(self.actors()?.iter().map(|actor| actor["changes"].clone()).collect::<Vec<_>>());
        let before = self.wait().and_then(|()| counts())?;
        self.wait().and_then(|()| self.wait())?;
        ensure!(counts()? == before, "changes still move: the actors had counted {before:?}, and now {:?}", counts()?);
        Ok(())
    }

    /// Those that `name` has on record, oldest first.
    pub fn conflicts(&self, name: &str) -> Result<Vec<Value>> {
        let mut all: Value =
            serde_json::from_str(&self.run(&["conflicts", "--json", "--limit", "10000", "--to", name])?.stdout)?;
        Ok(serde_json::from_value::<Vec<Value>>(all["peers"][0]["conflicts"].take())?.into_iter().rev().collect())
    }
}

impl Index<&str> for Mesh {
    type Output = Database;

    fn index(&self, name: &str) -> &Database {
        &self.members.iter().find(|member| member.name == name).expect("the mesh has such a database").database
    }
}

impl Deref for Mesh {
    type Target = Nodes;

    fn deref(&self) -> &Nodes {
        &self.nodes
    }
}

impl DerefMut for Mesh {
    fn deref_mut(&mut self) -> &mut Nodes {
        &mut self.nodes
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        self.kill_all();
        // A server may be one that the test has stopped.
        self.members.iter().for_each(|member| drop(member.database.drop_slots()));
    }
}
