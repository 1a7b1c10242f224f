//! Keeps the certificates of this node's programs current. The programs read them again by themselves.
//!
//! The node's keys last for one boot, and are never on a disk.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use data_encoding::BASE64;
use hearth_client::Client;
use hearth_model::Refusal;
use hearth_model::kubernetes::API_SERVER_NAME;
use hearth_pki::kubernetes::wireguard_public_key;
use hearth_pki::{Certificate, P256Key, SecretKey};
use hearth_proto::convert::duration_from_wire;
use hearth_proto::v1::{CertifyKubernetesNodeRequest, CertifyKubernetesNodeResponse};
use hearth_supervisor::{Backoff, Context};
use jiff::Timestamp;
use serde_json::json;
use tokio::time::{Instant, sleep};
use zeroize::Zeroizing;

use super::Shared;
use super::machine::{self, RUN, run_file};
use super::order::Order;

const KEY: &str = "pki/node.key";
const WIREGUARD_KEY: &str = "pki/wireguard.key";
pub(super) const SERVICE_ACCOUNT_KEY: &str = "pki/service-accounts.key";
pub(super) const SERVICE_ACCOUNT_PUBLIC_KEY: &str = "pki/service-accounts.pub";
pub(super) const ENCRYPTION: &str = "pki/encryption.json";
/// How soon a step of the wall clock is noticed.
const LOOK: Duration = Duration::from_mins(1);

pub(super) struct Credentials {
    pub key: P256Key,
    pub wireguard_key: SecretKey,
    /// By their uses.
    pub certificates: BTreeMap<String, Certificate>,
    /// Those of the API servers. A rotation has two.
    pub cas: Vec<Certificate>,
    /// That of the order when they were asked for.
    rotation_step: u64,
}

pub(super) fn certificate_file(usage: &str) -> String {
    format!("{RUN}/pki/{usage}.crt")
}

pub(super) fn key_file() -> String {
    format!("{RUN}/{KEY}")
}

impl Shared {
    /// Waits until the node has the certificate for a use.
    pub(super) async fn certified(&self, usage: &str) -> Arc<Credentials> {
        self.credentials_when(|credentials| credentials.certificates.contains_key(usage)).await
    }

    /// Waits until the files are those for a step of a rotation.
    pub(super) async fn certified_for(&self, rotation_step: u64) {
        self.credentials_when(|credentials| credentials.rotation_step == rotation_step).await;
    }

    async fn credentials_when(&self, are_fit: impl Fn(&Credentials) -> bool) -> Arc<Credentials> {
        let mut changes = self.credentials.subscribe();
        loop {
            let credentials = self.credentials.wait().await;
            if are_fit(&credentials) {
                return credentials;
            }
            // The sender is in `self`, so the channel is open.
            let _ = changes.changed().await;
        }
    }

    /// Resolves once the present certificate for a use has been replaced, and has had most of its life.
    pub(super) async fn outdated(&self, usage: &str) {
        let validity =
            self.certified(usage).await.certificates.get(usage).and_then(Certificate::validity);
        let mut changes = self.credentials.subscribe();
        while changes.changed().await.is_ok()
            && validity.is_some_and(|dates| (-0.5..0.6).contains(&dates.spent(Timestamp::now())))
        {
        }
    }

    /// Writes the file with which a program calls the API server at a port of this machine, and returns its path.
    pub(super) async fn kubeconfig(&self, usage: &str, port: u16) -> anyhow::Result<String> {
        self.certified(usage).await;
        let cluster = json!({
            "server": format!("https://127.0.0.1:{port}"),
            "tls-server-name": API_SERVER_NAME,
            "certificate-authority": certificate_file("ca"),
        });
        let file = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": usage, "cluster": cluster}],
            "users": [{"name": usage, "user": {"client-certificate": certificate_file(usage), "client-key": key_file()}}],
            "contexts": [{"name": usage, "context": {"cluster": usage, "user": usage}}],
            "current-context": usage,
        });
        Ok(machine::write(&format!("config/{usage}.kubeconfig"), file.to_string())?)
    }
}

pub(super) async fn run(shared: Shared, context: Context) -> anyhow::Result<()> {
    let (key, wireguard_key) = own_keys()?;
    let request = CertifyKubernetesNodeRequest {
        public_key: key.public()?,
        address: shared.address.to_string(),
        wireguard_key: wireguard_public_key(&wireguard_key)?,
    };
    let (mut inbox, mut orders, mut published) =
        (shared.worker.inbox.clone(), shared.orders.clone(), None);
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
    let parts = |order: &Order| (order.bundles.map(|bundle| bundle.is_some()), order.rotation_step);
    loop {
        let (connection, _) = inbox.wait().await;
        let asked_for = parts(&orders.borrow_and_update());
        let reply = match certify(&connection.client, &request).await {
            // What the node has stays good for a while, and the session says why there is no curator.
            Err(refusal) if published.is_some() || refusal.is_unanswered() => {
                tracing::debug!("cannot get the certificates: {refusal}");
                sleep(backoff.next_delay()).await;
                continue;
            }
            reply => reply?,
        };
        ensure!(reply.cluster_id == shared.cluster_id, "Kubernetes has been enabled anew");
        let (renew_after, certificates) = (duration_from_wire(reply.renew_after)?, save(reply)?);
        let cas = Certificate::all_from_pem(
            &hearth_files::read(certificate_file("ca").as_ref())?.unwrap_or_default(),
        )?;
        let credentials = Credentials {
            key: key.clone(),
            wireguard_key: wireguard_key.clone(),
            certificates,
            cas,
            rotation_step: asked_for.1,
        };
        shared.credentials.publish_in(&mut published, Arc::new(credentials));
        context.healthy();
        backoff.reset();
        tokio::select! {
            () = due(renew_after) => {}
            changed = orders.wait_for(|order| parts(order) != asked_for) => drop(changed?),
        }
    }
}

/// Resolves once this much time has passed by either clock, or the wall clock has been set back.
async fn due(after: Duration) {
    let (start, wall_start) = (Instant::now(), Timestamp::now());
    while start.elapsed() < after
        && Duration::try_from(Timestamp::now().duration_since(wall_start))
            .is_ok_and(|passed| passed < after)
    {
        sleep(LOOK.min(after.saturating_sub(start.elapsed()))).await;
    }
}

async fn certify(
    client: &Client,
    request: &CertifyKubernetesNodeRequest,
) -> Result<CertifyKubernetesNodeResponse, Refusal> {
    let call = async |curator: hearth_client::Connection| {
        curator.kubernetes().certify_kubernetes_node(request.clone()).await
    };
    client.call("CertifyKubernetesNode", call).await
}

/// They stay the same when the daemon restarts, since the pods' traffic goes on meanwhile.
fn own_keys() -> anyhow::Result<(P256Key, SecretKey)> {
    let read = |name| hearth_files::read(&run_file(name));
    let key = read(KEY)?.map_or_else(P256Key::generate, |text| P256Key::from_pem(&text))?;
    let wireguard_key = read(WIREGUARD_KEY)?
        .map_or_else(|| Ok(SecretKey::generate()), |bytes| bytes.as_slice().try_into())?;
    machine::write(KEY, &*key.to_pem())?;
    machine::write(WIREGUARD_KEY, wireguard_key.expose())?;
    Ok((key, wireguard_key))
}

/// Writes the files, and removes those of a role that the node has lost.
fn save(reply: CertifyKubernetesNodeResponse) -> anyhow::Result<BTreeMap<String, Certificate>> {
    let (mut certificates, mut kept) =
        (BTreeMap::new(), vec![run_file(KEY), run_file(WIREGUARD_KEY)]);
    let mut write =
        |name: &str, text: &str| machine::write(name, text).map(|path| kept.push(path.into()));
    for (usage, der) in reply.certificates {
        let usage: hearth_model::Role = usage.parse().context("a certificate has a bad name")?;
        let certificate = Certificate::try_from(der.as_slice())?;
        let further = reply.further_certificates.get(usage.as_str()).map_or("", String::as_str);
        write(&format!("pki/{usage}.crt"), &(certificate.to_pem() + further))?;
        certificates.insert(usage.to_string(), certificate);
    }
    let (signing, encryption) =
        (Zeroizing::new(reply.service_account_key), Zeroizing::new(reply.encryption_key));
    if !signing.is_empty() {
        write(SERVICE_ACCOUNT_KEY, &signing)?;
        let own = P256Key::from_pem(signing.as_bytes())?.public_pem()?;
        write(SERVICE_ACCOUNT_PUBLIC_KEY, &(own + &reply.other_service_account_key))?;
        let provider =
            json!({"secretbox": {"keys": [{"name": "1", "secret": BASE64.encode(&encryption)}]}});
        let file = json!({
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "EncryptionConfiguration",
            "resources": [{"resources": ["secrets"], "providers": [provider]}],
        });
        write(ENCRYPTION, &Zeroizing::new(file.to_string()))?;
    }
    for path in hearth_files::list(&run_file("pki"))?.iter().filter(|path| !kept.contains(path)) {
        hearth_files::remove(path)?;
    }
    Ok(certificates)
}
