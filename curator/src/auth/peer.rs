//! Who is calling.
//!
//! A [`Peer`] is what a handshake has proved, and lasts as long as the connection. A [`Caller`] is worked out from it
//! and the records for each call, so a revocation takes effect at once.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::time::Duration;

use hearth_model::{
    DEFAULT_HEARTBEAT, NodeId, NodeState, Reason, Refusal, Rights, UserName, format_time,
};
use hearth_pki::{Certificate, ChannelBinding, Claims, PublicKey, RecoveryChallenge, Subject};
use hearth_proto::v1;
use jiff::Timestamp;

use crate::records::{AuthorityRecord, NodeRecord, OwnerRecord};
use crate::rules::certificates::Grant;
use crate::rules::challenge::{self, Challenge};
use crate::rules::enrolment::{record_to_serve, unknown};
use crate::rules::{not_allowed, successions, users};
use crate::store::{State, Store, lock};

/// The other end of one connection: what its handshake proved.
pub struct Peer {
    pub(crate) address: SocketAddr,
    pub(crate) binding: ChannelBinding,
    pub(crate) challenge: LazyLock<RecoveryChallenge>,
    /// The latest to a TPM.
    pub(crate) tpm_challenge: Mutex<Option<Box<Challenge>>>,
    /// The locked node whose TPM it has proved to have.
    pub(crate) locked_node: OnceLock<NodeId>,
    /// The succession that it has drafted, and has yet to sign.
    pub(crate) proposal: Mutex<Option<Box<crate::rules::rotation::Proposal>>>,
    /// The CA that a user's certificate is from. A node's counts only with the node's key, whoever has signed it.
    user_ca: Option<Box<Certificate>>,
    proof: Proof,
    /// Takes the place of `proof` once a node has shown its node key as well as its join key.
    promoted: OnceLock<Proof>,
    heartbeat: Mutex<Duration>,
}

enum Proof {
    Nothing,
    Key(PublicKey),
    /// What it says, and when it was shown.
    Certificate(Grant, Timestamp),
    /// From a CA that the cluster has had.
    OutdatedCertificate,
    ForeignCertificate,
}

/// A caller that the cluster has a place for, by its name in the audit log.
#[derive(Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CallerKind {
    /// A node that awaits approval.
    Applicant(Arc<str>),
    Trusted(Arc<str>),
}

/// What a peer is to the cluster at one moment.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Caller {
    Anonymous,
    NewKey(PublicKey),
    JoinKey(PublicKey),
    OwnerKey(PublicKey),
    UserKey { name: UserName, key: PublicKey },
    Node { id: NodeId, until: Timestamp },
    User { name: UserName, rights: Arc<Rights>, until: Timestamp },
}

impl Peer {
    pub(crate) fn new(
        state: Option<&State>,
        address: SocketAddr,
        binding: ChannelBinding,
        certificate: Option<&[u8]>,
    ) -> Self {
        let cas = state
            .and_then(|state| state.single::<AuthorityRecord>().ok())
            .map(|authority| &authority.bundle);
        let mut user_ca = None;
        let proof = certificate.map_or(Proof::Nothing, |der| {
            let proof = Certificate::try_from(der).ok().and_then(|certificate| {
                let certified = || {
                    let Claims { subject, key, validity, .. } = cas?.verify_client(&certificate)?;
                    if matches!(subject, Subject::User { .. }) {
                        user_ca = Some(
                            cas?.iter()
                                .find(|ca| ca.subject_id() == certificate.issuer_id())?
                                .clone()
                                .into(),
                        );
                    }
                    Some(Proof::Certificate(Grant { subject, key, validity }, Timestamp::now()))
                };
                let outdated = || {
                    successions::has_replaced(state?, &certificate)
                        .then_some(Proof::OutdatedCertificate)
                };
                certificate.self_issued_key().map(Proof::Key).or_else(certified).or_else(outdated)
            });
            proof.unwrap_or(Proof::ForeignCertificate)
        });
        let challenge: LazyLock<_> = LazyLock::new(RecoveryChallenge::generate);
        Self {
            address,
            binding,
            challenge,
            tpm_challenge: Mutex::default(),
            locked_node: OnceLock::new(),
            proposal: Mutex::default(),
            user_ca,
            proof,
            promoted: OnceLock::new(),
            heartbeat: DEFAULT_HEARTBEAT.into(),
        }
    }

    /// How often the connection is to be pinged.
    pub fn heartbeat(&self) -> Duration {
        *lock(&self.heartbeat)
    }

    pub(crate) fn set_heartbeat(&self, heartbeat: Duration) {
        *lock(&self.heartbeat) = heartbeat;
    }

    /// As if its handshake had shown this certificate. It must have proved the key.
    pub(crate) fn promote(&self, certificate: Grant) {
        self.promoted.get_or_init(|| Proof::Certificate(certificate, Timestamp::now()));
    }

    fn proof(&self) -> &Proof {
        self.promoted.get().unwrap_or(&self.proof)
    }

    /// What a call's evidence proves, or why it proves nothing.
    pub(crate) fn examine(
        &self,
        evidence: Option<&v1::Evidence>,
    ) -> Result<challenge::Proof, hearth_model::Invalid> {
        Challenge::examine(lock(&self.tpm_challenge).as_deref_mut(), evidence, &self.binding)
    }

    /// Checks the peer against its record.
    pub(crate) fn identify(&self, state: &State, now: Timestamp) -> Result<Caller, Refusal> {
        let is_trusted = |ca: &Certificate| {
            state
                .single::<AuthorityRecord>()
                .is_ok_and(|own| own.bundle.iter().any(|own| own == ca))
        };
        let outdated = || {
            Refusal::new(
                Reason::CertificateExpired,
                "the caller's certificate is from a CA that has been replaced",
            )
        };
        match self.proof() {
            _ if !self.user_ca.as_deref().is_none_or(is_trusted) => Err(outdated()),
            Proof::OutdatedCertificate => Err(outdated()),
            Proof::Nothing => Ok(Caller::Anonymous),
            Proof::ForeignCertificate => {
                Err(not_allowed("the caller's certificate is not from this cluster"))
            }
            Proof::Key(key) if *key == state.single::<OwnerRecord>()?.key => {
                Ok(Caller::OwnerKey(*key))
            }
            Proof::Key(key) => match record_to_serve(state, key.node_id())? {
                Some(node) if node.join_key == *key => Ok(Caller::JoinKey(*key)),
                Some(_) => Err(not_allowed("this is not the node's join key")),
                None => Ok(match state.user_with_key(key) {
                    Some((name, user)) if user.revoked.is_none() => {
                        Caller::UserKey { name: name.clone(), key: *key }
                    }
                    _ => Caller::NewKey(*key),
                }),
            },
            Proof::Certificate(claims, shown) => {
                Self::identify_certified(claims, *shown, state, now)
            }
        }
    }

    /// Whether the cluster has never known it. One that it has sent away is no stranger.
    pub(crate) fn is_stranger(&self, state: &State) -> bool {
        match self.identify(state, Timestamp::now()) {
            Ok(caller) => matches!(caller, Caller::Anonymous | Caller::NewKey(_)),
            Err(refusal) => refusal.reason == Reason::NotAllowed,
        }
    }

    /// Who it is, if the cluster has a place for it now.
    pub(crate) fn known_as(&self, state: &State) -> Option<CallerKind> {
        let is_new =
            |id| state.get::<NodeRecord>(&id).is_some_and(|node| node.state == NodeState::New);
        match self.identify(state, Timestamp::now()) {
            Ok(Caller::Anonymous | Caller::NewKey(_)) => {
                self.locked_node.get().map(|id| CallerKind::Trusted(format!("node:{id}").into()))
            }
            Ok(Caller::JoinKey(key)) if is_new(key.node_id()) => {
                Some(CallerKind::Applicant(self.actor(state).into()))
            }
            Err(refusal) if refusal.reason != Reason::Suspended => None,
            _ => Some(CallerKind::Trusted(self.actor(state).into())),
        }
    }

    /// What the audit log calls the peer, whether or not it may be served.
    pub(crate) fn actor(&self, state: &State) -> String {
        let is_owner = |key| state.single::<OwnerRecord>().is_ok_and(|owner| owner.key == key);
        match self.proof() {
            Proof::Certificate(Grant { subject: Subject::User { name, .. }, .. }, _) => {
                name.to_string()
            }
            Proof::Certificate(Grant { subject: Subject::Node(id), .. }, _) => format!("node:{id}"),
            Proof::Certificate(Grant { subject: Subject::Service(name), .. }, _) => {
                format!("service:{name}")
            }
            Proof::Key(key) if is_owner(*key) => UserName::owner().to_string(),
            Proof::Key(key) => match key.node_id() {
                id if state.get::<NodeRecord>(&id).is_some() => format!("node:{id}"),
                id => state
                    .user_with_key(key)
                    .map_or(format!("key:{id}"), |(name, _)| name.to_string()),
            },
            _ => "system:anonymous".into(),
        }
    }

    /// Resolves once the peer is no longer who it was, such as when it is decommissioned.
    pub(crate) async fn revoked(&self, store: &Store, was: &Caller) -> Refusal {
        let mut subscription = store.changes().subscribe(was.node());
        loop {
            let now = Timestamp::now();
            let caller = self.identify(&store.cached(), now);
            let left = match caller {
                Err(refusal) => return refusal,
                Ok(caller) if caller.kind() != was.kind() => {
                    return not_allowed("the caller's key is no longer known");
                }
                Ok(caller) if caller.rights() != was.rights() => {
                    return Refusal::new(Reason::Unavailable, "the caller's rights have changed");
                }
                Ok(Caller::Node { until, .. } | Caller::User { until, .. }) => {
                    Duration::try_from(until.duration_since(now)).unwrap_or_default()
                        + Duration::from_millis(1)
                }
                Ok(_) => Duration::MAX,
            };
            let _ = tokio::time::timeout(left, subscription.changed()).await;
        }
    }

    fn identify_certified(
        claims: &Grant,
        shown: Timestamp,
        state: &State,
        now: Timestamp,
    ) -> Result<Caller, Refusal> {
        let (caller, until) = match &claims.subject {
            Subject::Node(id) => {
                let node = record_to_serve(state, *id)?.ok_or_else(|| unknown(state, *id))?;
                if node.node_key != claims.key {
                    return Err(not_allowed("this is not the node's key"));
                }
                // A connection made in good time lasts for as long as the node keeps renewing.
                let until = claims
                    .validity
                    .expires
                    .max(node.certificate.map_or(Timestamp::MIN, |latest| latest.expires));
                (Caller::Node { id: *id, until }, until)
            }
            Subject::User { name, generation } => {
                let (rights, until) =
                    (users::rights_of(state, name, *generation)?.into(), claims.validity.expires);
                (Caller::User { name: name.clone(), rights, until }, until)
            }
            Subject::Service(_) => return Err(not_allowed("the cluster's API serves no service")),
            _ => {
                return Err(not_allowed(
                    "the cluster does not know the holder of this certificate",
                ));
            }
        };
        if !claims.validity.covers(shown, Duration::ZERO) || now > until {
            let message = format!(
                "the caller's certificate is out of date: it is valid from {} to {}, and the curator's clock says {}",
                format_time(claims.validity.issued),
                format_time(claims.validity.expires),
                format_time(now)
            );
            return Err(Refusal::new(Reason::CertificateExpired, message));
        }
        Ok(caller)
    }
}

impl Caller {
    pub(crate) fn kind(&self) -> v1::Caller {
        match self {
            Self::Anonymous => v1::Caller::Anyone,
            Self::NewKey(_) => v1::Caller::NewKey,
            Self::JoinKey(_) => v1::Caller::JoinKey,
            Self::OwnerKey(_) => v1::Caller::OwnerKey,
            Self::UserKey { .. } => v1::Caller::UserKey,
            Self::Node { .. } => v1::Caller::Node,
            Self::User { .. } => v1::Caller::User,
        }
    }

    pub(crate) fn rights(&self) -> Option<&Arc<Rights>> {
        match self {
            Self::User { rights, .. } => Some(rights),
            _ => None,
        }
    }

    /// The key that the caller has proved with a self-signed certificate.
    pub(crate) fn key(&self) -> Result<PublicKey, Refusal> {
        match self {
            Self::NewKey(key)
            | Self::JoinKey(key)
            | Self::OwnerKey(key)
            | Self::UserKey { key, .. } => Ok(*key),
            _ => Err(not_allowed("the caller has proved no key")),
        }
    }

    /// The node that the caller is, or would be. No request names the node that it is about.
    pub(crate) fn node(&self) -> Option<NodeId> {
        match self {
            Self::NewKey(key) | Self::JoinKey(key) => Some(key.node_id()),
            Self::Node { id, .. } => Some(*id),
            _ => None,
        }
    }
}
