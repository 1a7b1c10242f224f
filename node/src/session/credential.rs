//! The certificate that the session calls with, and that the node's port shows.

use std::sync::{Arc, Mutex};

use hearth_client::Client;
use hearth_model::Refusal;
use hearth_pki::tls::Credential;
use hearth_supervisor::{Latest, Published};

use crate::enrolment::HeldCertificate;
use crate::state::{Storage, locked};
use crate::status::{StatusBoard, Topic};

/// The session gets one when it has none to connect with. `workers::certificate` renews it.
#[derive(Clone)]
pub(crate) struct NodeCertificate {
    storage: Storage,
    status: StatusBoard,
    credential: Latest<Credential>,
    held: Arc<Mutex<Held>>,
}

#[derive(Default)]
struct Held {
    certificate: Option<HeldCertificate>,
    published: Option<Published<Credential>>,
}

impl NodeCertificate {
    /// It is published in `credential` from its first use, for as long as any clone of this lives.
    pub fn new(storage: Storage, status: StatusBoard, credential: Latest<Credential>) -> Self {
        Self { storage, status, credential, held: Arc::default() }
    }

    pub fn get(&self) -> Option<HeldCertificate> {
        locked(&self.held).certificate.clone()
    }

    /// With `None`, the port goes on showing the last one.
    pub fn set(&self, certificate: Option<HeldCertificate>) {
        let mut held = locked(&self.held);
        if let Some(credential) = certificate.as_ref().map(|new| new.credential.clone()) {
            self.credential.publish_in(&mut held.published, credential);
        }
        held.certificate = certificate;
    }

    /// Asks for a new one, as whoever `client` calls as.
    pub async fn renew(&self, client: &Client) -> Result<HeldCertificate, Refusal> {
        let renewed = HeldCertificate::request(client, &self.storage.vault().node_key).await?;
        self.set(Some(renewed.clone()));
        Ok(renewed)
    }

    /// Puts it in the vault. A full disk stops nothing.
    pub async fn save(&self) {
        let Some(held) = self.get() else { return };
        let saved = self.storage.save_certificate(held.certificate).await;
        self.status.note(Topic::Vault, saved.err().map(|error| error.to_string()));
    }
}
