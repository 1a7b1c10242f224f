//! The owner's calls to one machine. `ctl` fails over, so it could not say which member has answered.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hearth_client::{Client, Connection, Target};
use hearth_model::{Reason, Refusal};
use hearth_pki::tls::{Credential, Trust};
use hearth_pki::{Certificate, PrivateKey};
use hearth_proto::v1::{
    AuditEntry, GetStatusRequest, GetStatusResponse, IssueOwnerCertificateRequest,
    LabelNodeRequest, ListNodesRequest, ListTokensRequest, Node, ReadAuditRequest, TokenInfo,
};
use tonic::{Response, Status, Streaming};

use crate::clock;

const TIMEOUT: Duration = Duration::from_secs(6);

pub struct Caller {
    /// Proves the owner key, and gets `client` its certificates.
    issuer: Client,
    client: Client,
    key: PrivateKey,
    has_certificate: AtomicBool,
}

/// It trusts any CA and any clock, so that a member that is wrong is seen and not only shunned.
pub fn client(machine: SocketAddr, credential: Option<Credential>, timeout: Duration) -> Client {
    let mut target = Target::new(vec![machine.into()], Trust::Unproven);
    target.credential = credential;
    target.timeout = timeout;
    target.clock_leeway = 2 * clock::LONGEST_JUMP;
    Client::new(target)
}

impl Caller {
    pub fn new(machine: SocketAddr, owner_key: &PrivateKey) -> anyhow::Result<Self> {
        Ok(Self {
            issuer: client(machine, Some(Credential::self_signed(owner_key)?), TIMEOUT),
            client: client(machine, None, TIMEOUT),
            key: PrivateKey::generate(),
            has_certificate: AtomicBool::new(false),
        })
    }

    pub async fn call<T, Call>(
        &self,
        name: &str,
        call: impl Fn(Connection) -> Call,
    ) -> Result<T, Refusal>
    where
        Call: Future<Output = Result<Response<T>, Status>>,
    {
        if self.has_certificate.load(Ordering::Relaxed) {
            match self.client.call(name, &call).await {
                Err(Refusal { reason: Reason::CertificateExpired | Reason::ClockSkew, .. }) => {}
                outcome => return outcome,
            }
        }
        let request =
            IssueOwnerCertificateRequest { public_key: self.key.public().as_bytes().into() };
        let issue = async |curator: Connection| {
            curator.ownership().issue_owner_certificate(request.clone()).await
        };
        let issued = self.issuer.call("IssueOwnerCertificate", issue).await?;
        let certificate = Certificate::try_from(issued.certificate.as_slice())?;
        let credential = Credential::new(&self.key, [&certificate])?;
        self.client.retarget(|target| target.credential = Some(credential));
        self.client.disconnect();
        self.has_certificate.store(true, Ordering::Relaxed);
        self.client.call(name, &call).await
    }

    pub async fn status(&self) -> Result<GetStatusResponse, Refusal> {
        let get =
            async |curator: Connection| curator.cluster().get_status(GetStatusRequest {}).await;
        self.call("GetStatus", get).await
    }

    pub async fn label(&self, node: &str, key: &str) -> Result<(), Refusal> {
        let set = [(key.into(), "x".into())].into();
        let request = LabelNodeRequest { node: node.into(), set, ..Default::default() };
        let label = async |curator: Connection| curator.nodes().label_node(request.clone()).await;
        self.call("LabelNode", label).await.map(drop)
    }

    pub async fn nodes(&self) -> Result<Vec<Node>, Refusal> {
        let list = async |curator: Connection| {
            items(curator.nodes().list_nodes(ListNodesRequest::default()).await?, |page| page.nodes)
                .await
        };
        self.call("ListNodes", list).await
    }

    pub async fn tokens(&self) -> Result<Vec<TokenInfo>, Refusal> {
        let list = async |curator: Connection| {
            items(curator.tokens().list_tokens(ListTokensRequest::default()).await?, |page| {
                page.tokens
            })
            .await
        };
        self.call("ListTokens", list).await
    }

    pub async fn audit(&self) -> Result<Vec<AuditEntry>, Refusal> {
        let list = async |curator: Connection| {
            items(curator.audit().read_audit(ReadAuditRequest::default()).await?, |page| {
                page.entries
            })
            .await
        };
        self.call("ReadAudit", list).await
    }
}

async fn items<Page, Item>(
    reply: Response<Streaming<Page>>,
    of: fn(Page) -> Vec<Item>,
) -> Result<Response<Vec<Item>>, Status> {
    let (mut pages, mut all) = (reply.into_inner(), Vec::new());
    while let Some(page) = pages.message().await? {
        all.extend(of(page));
    }
    Ok(Response::new(all))
}
