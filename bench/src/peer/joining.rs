//! What a kubelet does to join: it presents a bootstrap token and a request, and watches for its certificate.

use std::path::Path;

use anyhow::Context as _;
use http_body_util::BodyExt;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::json;

use super::https::Https;
use crate::{PATIENCE, rate, until};

const PORT: u16 = 6443;
const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const GROUP: &str = "system:bootstrappers:kubeadm:default-node-token";

/// Certificates a second, for `count` machines on one token.
pub async fn per_second(dir: &Path, count: usize) -> anyhow::Result<f64> {
    let (token, https) = (grant(dir).await?, Https::new(dir, None)?);
    // The clock starts only once the token, its rights and the controllers are all known to work.
    let mut tries = 0..;
    let warm_up =
        async || join(&https, &token, format!("first-{}", tries.next().unwrap_or(0))).await;
    tokio::time::timeout(PATIENCE, until("a first certificate", warm_up)).await??;
    rate(count, |number| {
        let (https, token) = (https.clone(), token.clone());
        async move { join(&https, &token, format!("node-{number}")).await }
    })
    .await
}

/// Makes a token whose requests are approved automatically, as `kubeadm init` does.
async fn grant(dir: &Path) -> anyhow::Result<String> {
    let (mut admin, token) = (
        Https::new(dir, Some("super-admin.conf"))?.connect(PORT).await?,
        hearth_pki::generate_token(),
    );
    let (id, secret) = token.expose().split_once('.').context("a token has two parts")?;
    let object = json!({
        "metadata": {"name": format!("bootstrap-token-{id}")},
        "type": "bootstrap.kubernetes.io/token",
        "stringData": {"token-id": id, "token-secret": secret, "usage-bootstrap-authentication": "true", "auth-extra-groups": GROUP},
    });
    admin.create("/api/v1/namespaces/kube-system/secrets", None, object).await?;
    for role in [
        "system:node-bootstrapper",
        "system:certificates.k8s.io:certificatesigningrequests:nodeclient",
    ] {
        let binding = json!({
            "metadata": {"name": format!("bench:{role}")},
            "roleRef": {"kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "Group", "name": GROUP}],
        });
        admin
            .create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", None, binding)
            .await?;
    }
    Ok(token.expose().into())
}

async fn join(https: &Https, token: &str, name: String) -> anyhow::Result<()> {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    params.distinguished_name.push(DnType::CommonName, format!("system:node:{name}"));
    let request = params.serialize_request(&KeyPair::generate()?)?;
    let request = pem::encode(&pem::Pem::new("CERTIFICATE REQUEST", request.der().as_ref()));
    let object = json!({
        "metadata": {"name": name},
        "spec": {
            "request": data_encoding::BASE64.encode(request.as_bytes()),
            "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
            "usages": ["digital signature", "client auth"],
        },
    });
    let mut connection = https.connect(PORT).await?;
    connection.create(REQUESTS, Some(token), object).await?;
    let watch =
        format!("{REQUESTS}?watch=1&resourceVersion=0&fieldSelector=metadata.name%3D{name}");
    let (mut events, mut seen) = (connection.send(&watch, Some(token), None).await?, String::new());
    while !seen.contains(r#""certificate":""#) {
        let frame = events.frame().await.context("the watch ended with no certificate")??;
        seen += &String::from_utf8_lossy(&frame.into_data().unwrap_or_default());
    }
    Ok(())
}
