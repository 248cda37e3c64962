//! Makes the cluster's authority and the certificates that it signs.

use super::{Credentials, Holder, read, unusable};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use trailgate_config::Cluster;
use trailgate_protocol::fault::Fault;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const VALID_DAYS: u32 = 3650;

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

fn parameters(name: &str) -> Result<CertificateParams, Fault> {
    let mut parameters = CertificateParams::new([name.to_owned()]).map_err(unusable)?;
    parameters.distinguished_name.push(DnType::CommonName, name);
    // A day early, for hosts whose clocks are behind.
    parameters.not_before = (SystemTime::now() - DAY).into();
    parameters.not_after = (SystemTime::now() + DAY * VALID_DAYS).into();
    Ok(parameters)
}

impl Authority {
    pub fn generate() -> Result<Self, Fault> {
        let (mut parameters, key) = (
            parameters("authority.trailgate")?,
            KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(unusable)?,
        );
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = parameters.self_signed(&key).map_err(unusable)?.pem();
        Ok(Self { certificate, issuer: Issuer::new(parameters, key) })
    }

    fn read(folder: &Path) -> Result<Self, Fault> {
        let certificate = read(&folder.join("ca.crt"))?;
        let key = KeyPair::from_pem(&read(&folder.join("ca.key"))?).map_err(unusable)?;
        Ok(Self { issuer: Issuer::from_ca_cert_pem(&certificate, key).map_err(unusable)?, certificate })
    }

    /// A certificate and its key, as PEM.
    fn issue(&self, holder: &Holder) -> Result<(String, String), Fault> {
        let (mut parameters, key) =
            (parameters(&holder.dns_name())?, KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(unusable)?);
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        parameters
            .extended_key_usages
            .extend((*holder != Holder::Operator).then_some(ExtendedKeyUsagePurpose::ServerAuth));
        Ok((parameters.signed_by(&key, &self.issuer).map_err(unusable)?.pem(), key.serialize_pem()))
    }

    /// Credentials that exist only in memory.
    pub fn credentials(&self, holder: &Holder) -> Result<Credentials, Fault> {
        let (certificate, key) = self.issue(holder)?;
        Credentials::from_pem(&self.certificate, &certificate, &key)
    }
}

/// Writes the authority and every certificate that is missing, and returns the files. Overwrites no certificate.
pub fn write_missing(cluster: &Cluster) -> Result<Vec<PathBuf>, Fault> {
    let (folder, mut written) = (super::folder(cluster), Vec::new());
    let mut write_pair = |stem: &str, certificate: &str, key: &str| {
        // The key goes first, so that a certificate's presence means a whole pair.
        for (extension, text, mode) in [("key", key, 0o600), ("crt", certificate, 0o644)] {
            let path = folder.join(format!("{stem}.{extension}"));
            (DirBuilder::new().recursive(true).mode(0o700).create(&folder))
                .and_then(|()| File::options().write(true).create(true).truncate(true).mode(mode).open(&path))
                .and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()))
                .map_err(|error| Fault::definite(format!("cannot write {}", path.display())).cause(error))?;
            written.push(path);
        }
        Ok::<(), Fault>(())
    };
    let has = |stem: &str| folder.join(format!("{stem}.crt")).exists();
    let holders: Vec<Holder> = cluster.nodes.keys().map(|name| Holder::node(name)).chain([Holder::Operator]).collect();
    if !has("ca") && !holders.iter().any(|holder| has(&holder.file_stem())) {
        let authority = Authority::generate()?;
        write_pair("ca", &authority.certificate, &authority.issuer.key().serialize_pem())?;
    }
    for holder in holders.iter().filter(|holder| !has(&holder.file_stem())) {
        let (certificate, key) = Authority::read(&folder)?.issue(holder)?;
        write_pair(&holder.file_stem(), &certificate, &key)?;
    }
    Ok(written)
}
