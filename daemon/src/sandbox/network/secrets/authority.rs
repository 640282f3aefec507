//! The certificate authority that only containers trust. Its key never leaves this process's memory.

use std::sync::{Arc, LazyLock};

use agentd_protocol::method::Env;
use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls_pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs},
};

use crate::{config::sandbox::Host, sandbox::environment, text};

static AUTHORITY: LazyLock<CertifiedIssuer<'static, KeyPair>> = LazyLock::new(|| {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "agentd sandbox");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    KeyPair::generate().and_then(|key| CertifiedIssuer::self_signed(params, key)).expect("the parameters are valid")
});

/// A PEM bundle of our authority, the system's roots, and those that the user's variables name.
pub fn trusted_roots(env: &Env) -> String {
    let mut bundle = AUTHORITY.pem();
    for root in rustls_native_certs::load_native_certs().certs.into_iter().chain(environment::own_roots(env)) {
        let lines = text::slices(&BASE64_STANDARD.encode(root), 64).collect::<Vec<_>>().join("\n");
        bundle += &format!("-----BEGIN CERTIFICATE-----\n{lines}\n-----END CERTIFICATE-----\n");
    }
    bundle
}

/// Speaks TLS as this host.
pub fn acceptor(host: &Host) -> Result<TlsAcceptor> {
    let names = match host {
        host if *host == Host::LOOPBACK => ["localhost", "127.0.0.1", "::1"].map(String::from).into(),
        Host::Address(address) => vec![address.to_string()],
        Host::Name(name) => vec![name.clone()],
    };
    let mut params = CertificateParams::new(names)?;
    // Python's strict checks ask for these.
    params.use_authority_key_identifier_extension = true;
    params.is_ca = IsCa::ExplicitNoCa;
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let key = KeyPair::generate()?;
    let chain = vec![params.signed_by(&key, &AUTHORITY)?.der().clone()];
    let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
    let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let mut config =
        builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key)?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}
