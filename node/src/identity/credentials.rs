//! One holder's certificate and key, and what is done with them.

use super::{Holder, read, unusable};
use ring::signature::{ECDSA_P256_SHA256_ASN1, UnparsedPublicKey};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig, SignatureScheme};
use std::sync::Arc;
use trailgate_config::Cluster;
use trailgate_databases::crypto_provider;
use trailgate_protocol::encoding;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::{Command, SignedCommand};

const ALPN: &[u8] = b"trailgate";

pub struct Credentials {
    roots: Arc<RootCertStore>,
    verifier: Arc<dyn ClientCertVerifier>,
    certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
}

fn certificate_in(pem: &str) -> Result<CertificateDer<'static>, Fault> {
    CertificateDer::from_pem_slice(pem.trim_start_matches('\u{feff}').as_bytes()).map_err(unusable)
}

/// What sets this cluster's objects in a database apart from another's.
pub fn cluster_id(cluster: &Cluster) -> Result<String, Fault> {
    if let Some(id) = &cluster.id {
        return Ok(id.clone());
    }
    let authority = certificate_in(&read(&super::folder(cluster).join("ca.crt"))?)?;
    Ok(hex::encode(&ring::digest::digest(&ring::digest::SHA256, &authority).as_ref()[..6]))
}

fn signed_bytes(node: &Holder, challenge: &[u8], command: &Command) -> Result<Vec<u8>, Fault> {
    Ok(encoding::encode(&("trailgate relayed command", node.dns_name(), challenge, command))?)
}

impl Credentials {
    pub fn read(cluster: &Cluster, holder: &Holder) -> Result<Self, Fault> {
        let (folder, stem) = (super::folder(cluster), holder.file_stem());
        let text = |name: &str| read(&folder.join(name));
        let credentials =
            Self::from_pem(&text("ca.crt")?, &text(&format!("{stem}.crt"))?, &text(&format!("{stem}.key"))?)?;
        match credentials.verify(&credentials.certificate) {
            Ok(found) if found.as_ref() == Some(holder) => Ok(credentials),
            Ok(_) => Err(unusable(format!("certs/{stem}.crt was issued to someone else"))),
            Err(error) => Err(unusable(format!("certs/{stem}.crt does not hold under certs/ca.crt: {error}"))),
        }
    }

    pub(super) fn from_pem(authority: &str, certificate: &str, key: &str) -> Result<Self, Fault> {
        let mut roots = RootCertStore::empty();
        roots.add(certificate_in(authority)?).map_err(unusable)?;
        let roots = Arc::new(roots);
        Ok(Self {
            verifier: WebPkiClientVerifier::builder_with_provider(roots.clone(), crypto_provider())
                .build()
                .map_err(unusable)?,
            roots,
            certificate: certificate_in(certificate)?,
            key: PrivateKeyDer::from_pem_slice(key.trim_start_matches('\u{feff}').as_bytes()).map_err(unusable)?,
        })
    }

    fn verify(&self, certificate: &CertificateDer<'_>) -> Result<Option<Holder>, rustls::Error> {
        self.verifier.verify_client_cert(certificate, &[], UnixTime::now()).map(|_| Holder::of(certificate))
    }

    pub fn client(&self) -> Result<ClientConfig, Fault> {
        let builder = ClientConfig::builder_with_provider(crypto_provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(unusable)?
            .with_root_certificates(self.roots.clone());
        let mut config =
            builder.with_client_auth_cert(vec![self.certificate.clone()], self.key.clone_key()).map_err(unusable)?;
        config.alpn_protocols = vec![ALPN.into()];
        Ok(config)
    }

    pub fn server(&self) -> Result<ServerConfig, Fault> {
        let builder = ServerConfig::builder_with_provider(crypto_provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(unusable)?
            .with_client_cert_verifier(self.verifier.clone());
        let mut config =
            builder.with_single_cert(vec![self.certificate.clone()], self.key.clone_key()).map_err(unusable)?;
        config.alpn_protocols = vec![ALPN.into()];
        Ok(config)
    }

    /// A secret that is the same after a restart.
    pub fn derive_key(&self, purpose: &str) -> ring::hmac::Key {
        let key = |bytes: &[u8]| ring::hmac::Key::new(ring::hmac::HMAC_SHA256, bytes);
        key(ring::hmac::sign(&key(self.key.secret_der()), purpose.as_bytes()).as_ref())
    }

    pub fn sign(&self, node: &Holder, challenge: &[u8], command: Command) -> Result<SignedCommand, Fault> {
        let key = rustls::crypto::ring::sign::any_ecdsa_type(&self.key).map_err(unusable)?;
        let signer = key
            .choose_scheme(&[SignatureScheme::ECDSA_NISTP256_SHA256])
            .ok_or_else(|| unusable("it is not a P-256 key"))?;
        let signature = signer.sign(&signed_bytes(node, challenge, &command)?).map_err(unusable)?;
        Ok(SignedCommand { command, certificate: self.certificate.to_vec(), signature })
    }

    /// The command, if an operator of this cluster signed it for this node and this challenge.
    pub fn authenticate(&self, node: &Holder, challenge: &[u8], signed: SignedCommand) -> Result<Command, Fault> {
        let message = signed_bytes(node, challenge, &signed.command)?;
        let is_signed = x509_parser::parse_x509_certificate(&signed.certificate).is_ok_and(|(_, parsed)| {
            let key = UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, &parsed.public_key().subject_public_key.data);
            key.verify(&message, &signed.signature).is_ok()
        });
        match self.verify(&signed.certificate.as_slice().into()) {
            Ok(Some(Holder::Operator)) if is_signed => Ok(signed.command),
            _ => Err(Fault::definite("a relayed command was not signed by an operator of this cluster")),
        }
    }
}
