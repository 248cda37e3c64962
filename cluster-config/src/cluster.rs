//! A cluster, as its file describes it.

use crate::error::{ConfigError, Located, Source};
use crate::peers::Peering;
use crate::selection::Selection;
use secrecy::SecretString;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::RouteId;
use trailgate_protocol::schema::TableName;
use trailgate_protocol::source_column::SourceColumn;
use trailgate_protocol::status::ActorId;

#[derive(Debug)]
pub struct Cluster {
    /// Relative paths start here.
    pub folder: PathBuf,
    /// When unset, the id comes from the cluster's certificate authority.
    pub id: Option<String>,
    pub nodes: BTreeMap<String, Node>,
    pub databases: BTreeMap<String, Database>,
    pub routes: Vec<Route>,
    pub(crate) source: Source,
}

#[derive(Debug)]
pub struct Node {
    pub(crate) address: Option<Located<String>>,
    pub(crate) listen: Option<Located<String>>,
    pub(crate) data_dir: Option<Located<String>>,
}

#[derive(Debug)]
pub struct Database {
    pub node: String,
    pub trail: TrailLimits,
    pub(crate) url: Located<SecretString>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TrailLimits {
    /// How long a segment is kept once it is sealed, even if every route has applied it.
    pub retain: Duration,
    /// When unset, the trail may grow until a tenth of its disk is left.
    pub max_bytes: Option<u64>,
}

#[derive(Debug, Clone)]
pub struct Route {
    pub id: RouteId,
    pub source_node: String,
    pub target_node: String,
    pub selection: Selection,
    pub load: LoadMode,
    pub truncate: TruncatePolicy,
    pub source_column: Option<SourceColumn>,
    pub mappings: Arc<crate::Mappings>,
    /// A change that the target refuses is set aside, and the route goes on.
    pub parks: bool,
    pub delay: Duration,
    /// Set for a route between peers.
    pub peering: Option<Arc<Peering>>,
    pub place: Place,
}

/// What the other routes of the cluster mean for this one.
#[derive(Debug, Clone, Default)]
pub struct Place {
    /// The routes into its source that may carry its tables, as indexes into [`Cluster::routes`].
    pub fed_by: Vec<usize>,
    /// The databases that the rows of its load may have been loaded from, and last its source.
    pub load_path: Vec<String>,
    /// Its target's capture may see what it writes, so that must be marked.
    pub is_marked: bool,
    /// Some route passes what it writes on.
    pub is_forwarded: bool,
    /// It leads back to where a ring's rows start out, so its target has all that a load would bring.
    pub closes_ring: bool,
    /// Its source may lack tables that another route has yet to create there.
    pub awaits_tables: bool,
    /// The most routes that a change takes to come to its target this way.
    pub hops: usize,
    /// The other routes into its target that may write to the same tables, unless it is between peers.
    pub shares_target_with: Vec<RouteId>,
    /// Those of them that take other hash ranges of the same source's tables.
    pub split_with: Vec<RouteId>,
}

impl Route {
    /// Whether to send a change that has been through these databases. Peers send theirs to each other directly.
    pub fn may_pass<'p>(&self, mut path: impl Iterator<Item = &'p str>) -> bool {
        match &self.peering {
            Some(peering) => !path.any(|database| peering.peers.iter().any(|peer| peer == database)),
            None => !path.any(|database| database == self.id.to),
        }
    }

    /// Refuses a table that the flow names and that is not among `existing`: most likely it is misspelt.
    pub fn check_names(&self, existing: &[TableName]) -> Result<(), Fault> {
        self.selection.check_names(existing)?;
        let with_rules = self
            .peering
            .iter()
            .flat_map(|peering| peering.patterns())
            .chain(self.mappings.patterns())
            .cloned()
            .collect();
        Selection { tables: Some(with_rules), except: Vec::new() }.check_names(existing)
    }

    /// What its two ends must agree on.
    pub fn terms(&self) -> String {
        let peering = self.peering.as_ref().map(|peering| format!("; {peering}")).unwrap_or_default();
        format!("{}{peering}{}", self.selection, self.mappings.terms())
    }

    /// Every name that its tables may have, on the source or on the target.
    pub(crate) fn reach(&self) -> Selection {
        match (&self.selection.tables, self.mappings.rename_tables()) {
            (_, false) => self.selection.clone(),
            (tables, true) => Selection {
                tables: tables.as_ref().map(|tables| tables.iter().cloned().chain(self.mappings.new_names()).collect()),
                except: Vec::new(),
            },
        }
    }

    /// Whether the two take different hash ranges of every table that both may take.
    pub(crate) fn is_split_from(&self, other: &Route) -> bool {
        let tables = self.selection.tables.clone().unwrap_or_else(|| vec![crate::Pattern::every()]);
        let is_apart = |pattern: &crate::Pattern| match (self.mappings.range(pattern), other.mappings.range(pattern)) {
            (Some((own_call, own)), Some((call, theirs))) => own_call == call && own != theirs,
            _ => !Selection { tables: Some(vec![pattern.clone()]), except: Vec::new() }.may_overlap(&other.selection),
        };
        self.id.from == other.id.from && tables.iter().all(is_apart)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum LoadMode {
    /// Copy existing rows, and refuse a target table that has any.
    #[default]
    Empty,
    Replace,
    Merge,
    /// Copy nothing, and start from when the route is first run.
    None,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum TruncatePolicy {
    #[default]
    Apply,
    Ignore,
    Stop,
}

impl Cluster {
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        let unreadable = |error: std::io::Error| {
            let help = match error.kind() {
                std::io::ErrorKind::NotFound => "name the file with --config, or write one with `trailgate init`",
                std::io::ErrorKind::InvalidData => "save the file as UTF-8",
                _ => "check the file's permissions",
            };
            ConfigError::new(format!("cannot read {}: {error}", path.display()), help)
        };
        let text = std::fs::read_to_string(path).map_err(unreadable)?;
        let folder = std::path::absolute(path).map_err(unreadable)?.parent().map(PathBuf::from).unwrap_or_default();
        Self::parse(&path.display().to_string(), &text, folder)
    }

    fn expanded(&self, value: &Located<String>) -> Result<String, ConfigError> {
        crate::expand::expand(&value.value, &self.folder, false).map_err(|error| self.source.locate(error, &value.span))
    }

    fn host_and_port(&self, value: Option<&Located<String>>) -> Result<Option<String>, ConfigError> {
        let Some(value) = value else { return Ok(None) };
        let text = self.expanded(value)?;
        crate::parse::check_address(&text).map_err(|error| self.source.locate(error, &value.span))?;
        Ok(Some(text.trim().into()))
    }

    pub fn node(&self, name: &str) -> Result<&Node, ConfigError> {
        self.nodes.get(name).ok_or_else(|| ConfigError::unknown("node", name, self.nodes.keys()))
    }

    pub fn database(&self, name: &str) -> Result<&Database, ConfigError> {
        self.databases.get(name).ok_or_else(|| ConfigError::unknown("database", name, self.databases.keys()))
    }

    /// Where others reach `node`, if they can.
    pub fn address(&self, node: &str) -> Result<Option<String>, ConfigError> {
        self.host_and_port(self.node(node)?.address.as_ref())
    }

    /// What `node` binds, if it is not its address.
    pub fn listen(&self, node: &str) -> Result<Option<String>, ConfigError> {
        self.host_and_port(self.node(node)?.listen.as_ref())
    }

    pub fn data_dir(&self, node: &str) -> Result<PathBuf, ConfigError> {
        Ok(match &self.node(node)?.data_dir {
            Some(folder) => self.folder.join(self.expanded(folder)?),
            None => self.folder.join("data").join(node),
        })
    }

    /// Expands the URL's variables, so call it only on the host that uses the database.
    pub fn url(&self, database: &str) -> Result<SecretString, ConfigError> {
        let url = &self.database(database)?.url;
        let expanded = crate::expand::expand(secrecy::ExposeSecret::expose_secret(&url.value), &self.folder, true);
        expanded.map(Into::into).map_err(|error| self.source.locate(error, &url.span))
    }

    /// An error that points at a database's URL.
    pub fn url_error(&self, database: &str, message: &str, help: &str) -> ConfigError {
        let error = ConfigError::new(message, help);
        match self.databases.get(database) {
            Some(database) => self.source.locate(error, &database.url.span),
            None => error,
        }
    }

    pub fn route(&self, id: &RouteId) -> Option<&Route> {
        self.routes.iter().find(|route| route.id == *id)
    }

    pub fn routes_from(&self, database: &str) -> impl Iterator<Item = &Route> {
        self.routes.iter().filter(move |route| route.id.from == database)
    }

    pub fn routes_to(&self, database: &str) -> impl Iterator<Item = &Route> {
        self.routes.iter().filter(move |route| route.id.to == database)
    }

    /// Whether some route is to give `database` its tables.
    pub fn is_loaded(&self, database: &str) -> bool {
        let loads =
            |route: &Route| route.peering.as_ref().map_or(!route.place.closes_ring, |peering| peering.seed != database);
        self.routes_to(database).any(loads)
    }

    /// `chosen`, and every route by which a change can come to one of them.
    pub fn with_upstream<'c>(&'c self, mut chosen: Vec<&'c Route>) -> Vec<&'c Route> {
        let (mut known, mut next): (BTreeSet<&RouteId>, usize) = (chosen.iter().map(|route| &route.id).collect(), 0);
        while let Some(&route) = chosen.get(next) {
            let feeders = route.place.fed_by.iter().map(|&index| &self.routes[index]);
            let forwarded = feeders.filter(|feeder| route.may_pass([feeder.id.from.as_str()].into_iter()));
            chosen.extend(forwarded.filter(|feeder| known.insert(&feeder.id)));
            next += 1;
        }
        chosen
    }

    /// The routes that `FLOW [--from DATABASE] [--to DATABASE]` names.
    pub fn choose(&self, flow: Option<&str>, from: Option<&str>, to: Option<&str>) -> Result<Vec<&Route>, ConfigError> {
        let mut routes: Vec<&Route> = self.routes.iter().collect();
        let criteria: [(&str, Option<&str>, NamePart); 3] =
            [("flow", flow, |id| &id.flow), ("source", from, |id| &id.from), ("target", to, |id| &id.to)];
        for (what, wanted, part) in criteria {
            let Some(wanted) = wanted else { continue };
            let known: BTreeSet<&String> = routes.iter().map(|route| part(&route.id)).collect();
            if !known.iter().any(|name| *name == wanted) {
                return Err(ConfigError::unknown(what, wanted, known));
            }
            routes.retain(|route| part(&route.id) == wanted);
        }
        Ok(routes)
    }

    /// The nodes that share a route with `node`, itself included if it is both ends of one.
    pub fn peers_of(&self, node: &str) -> BTreeSet<&str> {
        let ends =
            self.routes.iter().flat_map(|r| [(&r.source_node, &r.target_node), (&r.target_node, &r.source_node)]);
        ends.filter(|(near, _)| *near == node).map(|(_, far)| far.as_str()).collect()
    }

    /// Every actor of the cluster with its node, in the order in which changes pass through them.
    pub fn actors(&self) -> Vec<(&str, ActorId)> {
        let mut actors = Vec::new();
        for (name, database) in &self.databases {
            for (nth, route) in self.routes_from(name).enumerate() {
                if nth == 0 {
                    actors.push((database.node.as_str(), ActorId::Capture(name.clone())));
                }
                actors.push((&route.source_node, ActorId::Pump(route.id.clone())));
                actors.push((&route.target_node, ActorId::Collector(route.id.clone())));
                actors.push((&route.target_node, ActorId::Applier(route.id.clone())));
            }
        }
        actors
    }
}

type NamePart = fn(&RouteId) -> &String;
