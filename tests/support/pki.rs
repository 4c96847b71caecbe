//! A throw-away certificate authority.

use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use tempfile::TempDir;

use super::node::{Node, free_address};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// Both in PEM form.
pub struct Pair {
    pub cert: String,
    pub key: String,
}

impl Authority {
    pub fn named(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// For the name `localhost`.
    pub fn issue(&self) -> Pair {
        let key = KeyPair::generate().unwrap();
        let cert = CertificateParams::new(["localhost".into()]).unwrap().signed_by(&key, &self.0).unwrap();
        Pair { cert: cert.pem(), key: key.serialize_pem() }
    }

    /// Trusts this authority alone, and shows one of its certificates when asked.
    pub fn client_config(&self) -> ClientConfig {
        let (mut roots, Pair { cert, key }) = (RootCertStore::empty(), self.issue());
        roots.add(self.0.der().clone()).unwrap();
        let builder =
            ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let (cert, key) =
            (CertificateDer::from_pem_slice(cert.as_bytes()), PrivateKeyDer::from_pem_slice(key.as_bytes()));
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        builder.with_client_auth_cert(vec![cert.unwrap()], key.unwrap()).unwrap()
    }

    /// A broker with a TLS listener that demands a client certificate. The folder holds its files.
    pub fn start_broker(&self) -> (Node, SocketAddr, TempDir) {
        let (folder, address, pair) = (TempDir::new().unwrap(), free_address(), self.issue());
        let mut settings = format!(
            "listeners.ssl.1 = {address}\nssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n"
        );
        for (name, text) in [("cacertfile", self.pem()), ("certfile", pair.cert), ("keyfile", pair.key)] {
            fs::write(folder.path().join(name), text).unwrap();
            settings += &format!("ssl_options.{name} = {}\n", folder.path().join(name).display());
        }
        let node = Node::start(&settings, "");
        node.await_listener(address);
        (node, address, folder)
    }
}
