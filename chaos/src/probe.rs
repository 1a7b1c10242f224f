//! A node that is only its keys. It says exactly what each curator has answered, which a daemon does not.

use std::net::SocketAddr;
use std::time::Duration;

use hearth_client::Client;
use hearth_model::{Reason, Refusal};
use hearth_pki::succession::Succession;
use hearth_pki::tls::Credential;
use hearth_pki::{PrivateKey, SecretKey};
use hearth_proto::convert::{bundle_from_wire, list_to_wire};
use hearth_proto::v1::{CommitRequest, GetInfoRequest, JoinRequest, RegisterRequest};

use crate::caller;
use crate::history::{Answer, Event};

const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Probe {
    pub id: String,
    join_key: PrivateKey,
    node_key: PrivateKey,
    unlock_key: SecretKey,
}

impl Probe {
    pub fn generate() -> Self {
        let join_key = PrivateKey::generate();
        let id = join_key.public().node_id().to_string();
        Self { id, join_key, node_key: PrivateKey::generate(), unlock_key: SecretKey::generate() }
    }

    pub async fn register(&self, curator: SocketAddr, token: &str) -> Result<(), Refusal> {
        let client = self.client(curator)?;
        let register = client.call("Register", |curator| {
            let request = RegisterRequest {
                inventory: None,
                token: token.into(),
                node_key: self.node_key.public().as_bytes().into(),
                node_key_proof: curator.binding.prove_key(&self.node_key),
                name: "probe".into(),
                labels: [("probe".into(), "yes".into())].into(),
                tpm_usage: "not-present".into(),
                storage: "secrets".into(),
                address: "127.0.0.1:1".into(),
                evidence: None,
            };
            async move { curator.enrolment().register(request).await }
        });
        register.await.map(drop)
    }

    pub async fn commit(&self, curator: SocketAddr) -> Result<(), Refusal> {
        let request =
            CommitRequest { cluster_unlock_key: self.unlock_key.expose().into(), evidence: None };
        let client = self.client(curator)?;
        client
            .call("Commit", async |curator| curator.enrolment().commit(request.clone()).await)
            .await
            .map(drop)
    }

    /// `None` if no curator has answered there.
    pub async fn join(&self, curator: SocketAddr) -> Option<Answer> {
        let client = self.client(curator).ok()?;
        match client
            .call("Join", async |curator| curator.enrolment().join(JoinRequest::default()).await)
            .await
        {
            Ok(joined) if joined.cluster_unlock_key == self.unlock_key.expose() => {
                Some(Answer::ItsKey)
            }
            Ok(_) => Some(Answer::AnotherKey),
            Err(refusal) => match refusal.reason {
                Reason::Unavailable | Reason::TimedOut | Reason::ClockSkew => None,
                Reason::Decommissioned => Some(Answer::Decommissioned),
                _ => Some(Answer::Refused(refusal.message)),
            },
        }
    }

    pub async fn identify(&self, curator: SocketAddr) -> Option<Event> {
        let client = self.client(curator).ok()?;
        let ask = client
            .call("GetInfo", async |curator| curator.cluster().get_info(GetInfoRequest {}).await);
        let info = ask.await.ok()?;
        // The first CA's pin, if the CAs that it serves are those of its last succession.
        let (mut served, last) = (
            bundle_from_wire(&info.ca_bundle).unwrap_or_default().pins(),
            Succession::parse(&info.succession),
        );
        let last =
            last.ok().filter(|last| last.cas().pins().iter().all(|pin| served.contains(pin)));
        served = last.map_or(served.clone(), |last| vec![last.statement().origin]);
        let ca = list_to_wire(served).join(" ");
        Some(Event::Identity {
            through: curator.to_string(),
            cluster: info.cluster_id,
            epoch: info.epoch,
            ca,
        })
    }

    fn client(&self, curator: SocketAddr) -> Result<Client, Refusal> {
        Ok(caller::client(curator, Some(Credential::self_signed(&self.join_key)?), TIMEOUT))
    }
}
