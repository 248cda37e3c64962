//! TLS as the servers' own clients mean it, which is looser about certificates than the web is.

use super::{Endpoint, Roots, SslMode};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConnection, DigitallySignedStruct, RootCertStore, SignatureScheme};
use std::path::Path;
use std::sync::Arc;
use trailgate_protocol::fault::Fault;
use x509_parser::oid_registry as oids;
use x509_parser::prelude::{GeneralName, X509Certificate, X509Version};

pub(crate) fn client(endpoint: &Endpoint) -> Result<ClientConnection, Fault> {
    let unusable = |error: &dyn ToString| {
        Fault::definite("TLS to the database cannot be set up")
            .cause(error.to_string())
            .remedy("check the certificate and key files that the URL names")
    };
    let in_file = |path: &Path, error: &dyn ToString| unusable(&format!("{}: {}", path.display(), error.to_string()));
    let certificates = |path: &Path| {
        CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .map_err(|e| in_file(path, &e))
    };
    let roots = match &endpoint.roots {
        Some(Roots::File(path)) => Some(certificates(path)?),
        Some(Roots::System) => Some(rustls_native_certs::load_native_certs().certs),
        None => None,
    };
    let builder = rustls::ClientConfig::builder_with_provider(crate::crypto_provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| unusable(&error))?;
    let host = (endpoint.ssl_mode == SslMode::VerifyFull).then(|| endpoint.host.to_lowercase());
    let verifier = Verifier { roots, host, algorithms: builder.crypto_provider().signature_verification_algorithms };
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let config = match &endpoint.client_certificate {
        Some((certificate, key)) => {
            let key = PrivateKeyDer::from_pem_file(key).map_err(|error| in_file(key, &error))?;
            builder.with_client_auth_cert(certificates(certificate)?, key).map_err(|error| unusable(&error))?
        }
        None => builder.with_no_client_auth(),
    };
    let name = ServerName::try_from(endpoint.host.clone()).map_err(|error| unusable(&error))?;
    ClientConnection::new(config.into(), name).map_err(|error| unusable(&error))
}

/// The `tls-server-end-point` hash, with which SCRAM proves that nobody stands in between.
pub(crate) fn end_point_hash(session: &ClientConnection) -> Option<Vec<u8>> {
    let certificate = session.peer_certificates()?.first()?;
    let signed_with = parse(certificate).ok()?.signature_algorithm.algorithm;
    let hashes = [
        (oids::OID_PKCS1_SHA1WITHRSA, &ring::digest::SHA256),
        (oids::OID_PKCS1_SHA256WITHRSA, &ring::digest::SHA256),
        (oids::OID_SIG_ECDSA_WITH_SHA256, &ring::digest::SHA256),
        (oids::OID_PKCS1_SHA384WITHRSA, &ring::digest::SHA384),
        (oids::OID_SIG_ECDSA_WITH_SHA384, &ring::digest::SHA384),
        (oids::OID_PKCS1_SHA512WITHRSA, &ring::digest::SHA512),
    ];
    let (_, hash) = hashes.iter().find(|(oid, _)| *oid == signed_with)?;
    Some(ring::digest::digest(hash, certificate).as_ref().into())
}

fn parse<'a>(certificate: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, rustls::Error> {
    x509_parser::parse_x509_certificate(certificate)
        .map(|(_, parsed)| parsed)
        .map_err(|_| CertificateError::BadEncoding.into())
}

#[derive(Debug)]
struct Verifier {
    /// With none, any certificate will do.
    roots: Option<Vec<CertificateDer<'static>>>,
    /// With none, any name will do.
    host: Option<String>,
    algorithms: WebPkiSupportedAlgorithms,
}

/// The subject's common name counts when there are no alternative names of the host's kind.
fn names_host(certificate: &X509Certificate<'_>, host: &str) -> bool {
    let address = host.parse::<std::net::IpAddr>().ok();
    let matches = |name: &str| match name.strip_prefix("*.") {
        Some(domain) => host.split_once('.').is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(domain)),
        None => name.eq_ignore_ascii_case(host),
    };
    let extension = certificate.subject_alternative_name().ok().flatten();
    let mut has_names_of_kind = false;
    for name in extension.iter().flat_map(|extension| &extension.value.general_names) {
        match (name, address) {
            (GeneralName::DNSName(name), _) if matches(name) => return true,
            (GeneralName::IPAddress(bytes), Some(std::net::IpAddr::V4(v4))) if *bytes == v4.octets() => return true,
            (GeneralName::IPAddress(bytes), Some(std::net::IpAddr::V6(v6))) if *bytes == v6.octets() => return true,
            (GeneralName::DNSName(_), None) | (GeneralName::IPAddress(_), Some(_)) => has_names_of_kind = true,
            _ => {}
        }
    }
    !has_names_of_kind && certificate.subject().iter_common_name().filter_map(|name| name.as_str().ok()).any(matches)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let parsed = parse(end_entity)?;
        // PostgreSQL's manual has people make both kinds, and the web's rules allow neither: a
        // self-signed certificate that is its own authority, and one of version 1.
        let signs_it = |root: &CertificateDer<'_>| {
            parse(root).is_ok_and(|root| {
                root.validity().is_valid() && parsed.verify_signature(Some(root.public_key())).is_ok()
            })
        };
        if roots.contains(end_entity) || (parsed.version() == X509Version::V1 && roots.iter().any(signs_it)) {
            parsed.validity().is_valid().then_some(()).ok_or(CertificateError::Expired)?;
        } else {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(roots.iter().cloned());
            let certificate = ParsedCertificate::try_from(end_entity)?;
            rustls::client::verify_server_cert_signed_by_trust_anchor(
                &certificate,
                &store,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        }
        match &self.host {
            Some(host) if !names_host(&parsed, host) => Err(CertificateError::NotValidForName.into()),
            _ => Ok(ServerCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = parse(certificate)?.public_key().raw.to_vec();
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
