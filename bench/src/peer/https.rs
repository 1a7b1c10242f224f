//! Just enough of a client for Kubernetes' API.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, bail};
use hearth_pki::tls::provider;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use http::{Method, Request};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::ADDRESS;
use crate::PATIENCE;

#[derive(Clone)]
pub struct Https(TlsConnector);

pub struct Connection(SendRequest<String>);

impl Https {
    /// For the cluster in a directory. It calls with the certificate in a kubeconfig there, if one is named.
    pub fn new(dir: &Path, kubeconfig: Option<&str>) -> anyhow::Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(dir.join("pki/ca.crt"))?)?;
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let mut config =
            match kubeconfig.map(|name| std::fs::read_to_string(dir.join(name))).transpose()? {
                None => builder.with_no_client_auth(),
                Some(text) => {
                    let field = |name: &str| {
                        let value = text
                            .lines()
                            .find_map(|line| line.trim().strip_prefix(name))
                            .context("no such field")?;
                        anyhow::Ok(data_encoding::BASE64.decode(value.trim().as_bytes())?)
                    };
                    let certificate =
                        CertificateDer::from_pem_slice(&field("client-certificate-data:")?)?;
                    builder.with_client_auth_cert(
                        vec![certificate],
                        PrivateKeyDer::from_pem_slice(&field("client-key-data:")?)?,
                    )?
                }
            };
        // Each connection stands for another machine.
        config.resumption = rustls::client::Resumption::disabled();
        Ok(Self(Arc::new(config).into()))
    }

    pub async fn connect(&self, port: u16) -> anyhow::Result<Connection> {
        let tcp = TcpStream::connect((ADDRESS, port)).await?;
        tcp.set_nodelay(true)?;
        let tls = timeout(PATIENCE, self.0.connect(ADDRESS.try_into()?, tcp)).await??;
        let (sender, connection) = handshake(TokioIo::new(tls)).await?;
        tokio::spawn(connection);
        Ok(Connection(sender))
    }
}

impl Connection {
    /// A GET, or with an object a POST, that must succeed.
    pub async fn send(
        &mut self,
        path: &str,
        token: Option<&str>,
        object: Option<Value>,
    ) -> anyhow::Result<Incoming> {
        let mut request = Request::builder()
            .uri(path)
            .header(HOST, ADDRESS)
            .header(CONTENT_TYPE, "application/json");
        if let Some(token) = token {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        let request = match object {
            Some(object) => request.method(Method::POST).body(object.to_string())?,
            None => request.body(String::new())?,
        };
        self.0.ready().await?;
        let (head, body) = timeout(PATIENCE, self.0.send_request(request)).await??.into_parts();
        if !head.status.is_success() {
            let words = timeout(PATIENCE, body.collect()).await??.to_bytes();
            bail!("{path}: {} {}", head.status, String::from_utf8_lossy(&words));
        }
        Ok(body)
    }

    pub async fn create(
        &mut self,
        path: &str,
        token: Option<&str>,
        object: Value,
    ) -> anyhow::Result<()> {
        timeout(PATIENCE, self.send(path, token, Some(object)).await?.collect()).await??;
        Ok(())
    }
}
