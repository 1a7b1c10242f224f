//! Full mutual TLS 1.3 handshakes, and a copy of a file, with rustls's own verifiers, and the algorithms that Hearth uses.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hearth_model::Domain;
use hearth_pki::tls::provider;
use hearth_pki::{Authority, PrivateKey, Subject, Validity};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::rate;

const BUFFER_BYTES: usize = 256 << 10;

/// Both ends are in this process. Each has a connection of its own, and ends with one byte from the server.
pub async fn handshakes_per_second(count: usize) -> anyhow::Result<f64> {
    let (acceptor, connector, name) = both_ends()?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let server = tokio::spawn(async move {
        while let Ok((tcp, _)) = listener.accept().await {
            let acceptor = acceptor.clone();
            tokio::spawn(async move {
                tcp.set_nodelay(true)?;
                acceptor.accept(tcp).await?.write_all(&[1]).await
            });
        }
    });
    let measured = rate(count, |_| {
        let (connector, name) = (connector.clone(), name.clone());
        async move {
            let tcp = TcpStream::connect(address).await?;
            tcp.set_nodelay(true)?;
            connector.connect(name, tcp).await?.read_u8().await?;
            Ok(())
        }
    })
    .await;
    server.abort();
    measured
}

/// The time until a copy is flushed to disk. Each end has a thread, and nothing is verified.
pub async fn copy_over_tls(from: &Path, to: &Path) -> anyhow::Result<Duration> {
    let (acceptor, connector, name) = both_ends()?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (address, start) = (listener.local_addr()?, Instant::now());
    let (mut source, mut copy) = (File::open(from)?, File::create(to)?);
    let sender = tokio::spawn(async move {
        let mut tls = acceptor.accept(listener.accept().await?.0).await?;
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = source.read(&mut buffer)? {
            tls.write_all(&buffer[..count]).await?;
        }
        tls.shutdown().await
    });
    let mut tls = connector.connect(name, TcpStream::connect(address).await?).await?;
    let mut buffer = Vec::with_capacity(2 * BUFFER_BYTES);
    while tls.read_buf(&mut buffer).await? > 0 {
        if buffer.len() >= BUFFER_BYTES {
            copy.write_all(&buffer)?;
            buffer.clear();
        }
    }
    copy.write_all(&buffer)?;
    copy.sync_all()?;
    sender.await??;
    Ok(start.elapsed())
}

fn both_ends() -> anyhow::Result<(TlsAcceptor, TlsConnector, ServerName<'static>)> {
    let domain = Domain::default();
    let (ca, mut roots) = (Authority::generate(&domain)?, RootCertStore::empty());
    roots.add(ca.certificate().der().to_vec().into())?;
    let credential = |subject: fn(_) -> Subject| {
        let (key, validity) = (
            PrivateKey::generate(),
            Validity::starting(jiff::Timestamp::now(), Duration::from_hours(1)),
        );
        let certificate =
            ca.issue(&domain, &subject(key.public().node_id()), &key.public(), validity)?;
        let chain = vec![CertificateDer::from(certificate.der().to_vec())];
        anyhow::Ok((chain, PrivateKeyDer::from_pem_slice(key.to_pem().as_bytes())?))
    };

    let (chain, key) = credential(|node| Subject::Curator { node, epoch: 1 })?;
    let verifier =
        WebPkiClientVerifier::builder_with_provider(Arc::new(roots.clone()), provider()).build()?;
    let mut server = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key)?;
    server.send_tls13_tickets = 0;

    let (chain, key) = credential(Subject::Node)?;
    let mut client = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, key)?;
    client.resumption = rustls::client::Resumption::disabled();
    Ok((Arc::new(server).into(), Arc::new(client).into(), domain.to_string().try_into()?))
}
