//! Who is who: one authority for each cluster, a certificate for each node, and one for operators.

mod authority;
mod credentials;

pub use authority::{Authority, write_missing};
pub use credentials::{Credentials, cluster_id};

use std::path::{Path, PathBuf};
use trailgate_config::Cluster;
use trailgate_protocol::fault::Fault;

const NODE_SUFFIX: &str = "-node.trailgate";
const OPERATOR_NAME: &str = "operator.trailgate";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Holder {
    /// Its name, in lower case.
    Node(String),
    Operator,
}

impl Holder {
    pub fn node(name: &str) -> Self {
        Self::Node(name.to_lowercase())
    }

    /// The name in its certificate. It is no host's name, so a node may move without a new one.
    pub fn dns_name(&self) -> String {
        match self {
            Holder::Node(name) => format!("{name}{NODE_SUFFIX}"),
            Holder::Operator => OPERATOR_NAME.into(),
        }
    }

    /// Reads a certificate that has already been verified.
    pub fn of(certificate: &[u8]) -> Option<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
        match parsed.subject_alternative_name().ok()??.value.general_names.first()? {
            x509_parser::prelude::GeneralName::DNSName(OPERATOR_NAME) => Some(Holder::Operator),
            x509_parser::prelude::GeneralName::DNSName(name) => name.strip_suffix(NODE_SUFFIX).map(Holder::node),
            _ => None,
        }
    }

    fn file_stem(&self) -> String {
        match self {
            Holder::Node(name) => format!("node-{name}"),
            Holder::Operator => "operator".into(),
        }
    }
}

pub fn folder(cluster: &Cluster) -> PathBuf {
    cluster.folder.join("certs")
}

fn read(path: &Path) -> Result<String, Fault> {
    std::fs::read_to_string(path).map_err(|error| {
        Fault::definite(format!("cannot read {}", path.display()))
            .cause(error)
            .remedy("run `trailgate certs` once, on one host, and copy the files that this host needs from there")
    })
}

fn unusable(error: impl ToString) -> Fault {
    Fault::definite("a certificate or key cannot be used")
        .cause(error)
        .remedy("delete it, and run `trailgate certs` on the host that has certs/ca.key")
}
