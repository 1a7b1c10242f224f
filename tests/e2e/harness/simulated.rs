//! Callers inside the test process, for what the real programs would never try.

use std::path::Path;

use hearth_client::{Client, Target};
use hearth_model::{Refusal, Token};
use hearth_nodefile::{NodeFile, Way};
use hearth_pki::tls::{Credential, Trust};
use hearth_pki::{Certificate, PrivateKey};
use hearth_proto::v1::{CommitRequest, RegisterRequest, RegisterResponse};

use super::{Host, Lab};

impl Lab {
    /// A client of the default context's cluster, through one host.
    pub fn client(&self, host: &Host, credential: Option<Credential>) -> Client {
        let cas = Certificate::all_from_pem(&std::fs::read(self.context_file("ca.pem")).unwrap())
            .unwrap();
        let mut target =
            Target::new(vec![host.address().into()], Trust::Bundle(cas.into_iter().collect()));
        target.credential = credential;
        Client::new(target)
    }

    pub fn key(&self, file: &str) -> PrivateKey {
        PrivateKey::from_pem(&std::fs::read(self.context_file(file)).unwrap()).unwrap()
    }

    pub fn user_credential(&self) -> Credential {
        self.credentials_of("default").1
    }
}

/// A node with keys, and no disk or TPM.
pub struct Simulated {
    pub join_key: PrivateKey,
    pub node_key: PrivateKey,
    pub unlock_key: [u8; 32],
    /// Calls with the join key.
    pub client: Client,
}

impl Simulated {
    pub fn new(lab: &Lab, curator: &Host) -> Self {
        let join_key = PrivateKey::generate();
        let client = lab.client(curator, Some(Credential::self_signed(&join_key).unwrap()));
        let unlock_key = *hearth_pki::SecretKey::generate().expose();
        Self { join_key, node_key: PrivateKey::generate(), unlock_key, client }
    }

    pub fn token_in(node_file: &Path) -> Token {
        let Way::Register(table) = NodeFile::load(node_file).unwrap().way else {
            panic!("no [register]")
        };
        table.token.unwrap().as_token().unwrap().clone()
    }

    pub fn id(&self) -> String {
        self.join_key.public().node_id().to_string()
    }

    pub fn request(&self, token: &Token) -> RegisterRequest {
        RegisterRequest {
            token: token.expose().into(),
            node_key: self.node_key.public().as_bytes().into(),
            name: "simulated".into(),
            tpm_usage: "not-present".into(),
            storage: "secrets".into(),
            address: "127.0.0.1:1".into(),
            ..Default::default()
        }
    }

    pub async fn send(&self, request: RegisterRequest) -> Result<RegisterResponse, Refusal> {
        let register = self.client.call("Register", |curator| {
            let request = RegisterRequest {
                node_key_proof: curator.binding.prove_key(&self.node_key),
                ..request.clone()
            };
            async move { curator.enrolment().register(request).await }
        });
        register.await
    }

    /// Registers with any text for a token, and gives its state or why it has none.
    pub async fn present(&self, token: &str) -> Result<String, Refusal> {
        let request =
            RegisterRequest { token: token.into(), ..self.request(&hearth_pki::generate_token()) };
        Ok(self.send(request).await?.state)
    }

    pub async fn commit(&self) -> Result<Certificate, Refusal> {
        let request = CommitRequest { cluster_unlock_key: self.unlock_key.into(), evidence: None };
        let commit = self
            .client
            .call("Commit", async |curator| curator.enrolment().commit(request.clone()).await);
        Ok(commit.await?.certificate.unwrap().der.as_slice().try_into().unwrap())
    }

    /// Registers and commits, and returns the node's certificate with its key.
    pub async fn enrol(&self, lab: &Lab) -> Credential {
        self.send(self.request(&Self::token_in(&lab.token_file("--auto-approve")))).await.unwrap();
        Credential::new(&self.node_key, [&self.commit().await.unwrap()]).unwrap()
    }
}
