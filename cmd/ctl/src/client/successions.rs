//! The owner's part in the chain of successions, and finding whether a pin from elsewhere is of a context's cluster.

use hearth_client::{Connection, Target};
use hearth_model::{Address, CaPin, Reason, Refusal};
use hearth_pki::succession::{Anchor, Statement, Succession};
use hearth_pki::tls::Trust;
use hearth_pki::{PrivateKey, RecoveryKey, RecoveryPublicKey};
use hearth_proto::to_status;
use hearth_proto::v1::{AddSuccessionRequest, DraftSuccessionRequest};
use hearth_terminal::{Failure, warn};
use tonic::Response;

use super::context::Context;
use super::dial::{Curators, target};
use super::{Globals, retry};

/// The keys with which a context signs a succession.
pub struct Signer<'a> {
    /// It calls with the present owner key.
    pub curators: Curators,
    owner_key: PrivateKey,
    /// Nodes may know only one of these, after a restore or a change by an earlier release.
    earlier_keys: Vec<PrivateKey>,
    recovery_key: Option<&'a RecoveryKey>,
    /// The recovery keys that a succession may name, beside the one that the last names.
    recipients: Vec<RecoveryPublicKey>,
}

impl<'a> Signer<'a> {
    pub fn new(
        context: &Context,
        target: &Target,
        owner_key: PrivateKey,
        recovery_key: Option<&'a RecoveryKey>,
    ) -> Result<Self, Failure> {
        let recipients = context
            .notes()?
            .recovery_recipient
            .into_iter()
            .chain(recovery_key.map(RecoveryKey::public));
        let mut earlier_keys = context.retired_owner_keys()?;
        earlier_keys.extend(context.owner_key().ok().flatten().filter(|key| *key != owner_key));
        let curators = Curators::new(target, Some(&owner_key))?;
        Ok(Self {
            curators,
            owner_key,
            earlier_keys,
            recovery_key,
            recipients: recipients.collect(),
        })
    }

    /// Tells the nodes of the owner's keys after one has been replaced, so that the old one signs nothing more.
    pub async fn announce_keys(&self) -> Result<(), Failure> {
        match self.add(DraftSuccessionRequest::default()).await {
            // A curator of release 0.1.0 has no successions.
            Err(refusal) if refusal.message.contains("no such method") => Ok(()),
            Err(refusal) if matches!(refusal.reason, Reason::NotAllowed | Reason::Untrusted) => {
                warn(format_args!("the old key can still sign a succession: {refusal}"));
                Ok(())
            }
            outcome => Ok(outcome.map(drop)?),
        }
    }

    /// Has a curator draft a succession, signs it, and adds it. Returns whether there was one to add.
    pub async fn add(&self, request: DraftSuccessionRequest) -> Result<bool, Refusal> {
        let anchor = &self.anchor().await?;
        let add = async |curator: Connection| {
            let draft = curator.authority().draft_succession(request).await?.into_inner();
            if draft.succession.is_empty() {
                return Ok(Response::new(draft.is_begun));
            }
            let succession =
                self.sign(&draft.succession, anchor, request.replaces_ca).map_err(to_status)?;
            Ok(curator
                .authority()
                .add_succession(AddSuccessionRequest { succession })
                .await?
                .map(|_| true))
        };
        self.curators.call("AddSuccession", add).await
    }

    pub async fn anchor(&self) -> Result<std::sync::Arc<Anchor>, Refusal> {
        let none = || {
            Refusal::new(Reason::Unavailable, "the cluster has yet to write its first succession")
        };
        retry(self.curators.timeout, async || {
            self.curators.client.follow_successions().await?.ok_or_else(none)
        })
        .await
    }

    fn sign(&self, draft: &[u8], anchor: &Anchor, replaces_ca: bool) -> Result<Vec<u8>, Refusal> {
        let mut succession = Succession::parse(draft)?;
        self.check(succession.statement(), anchor.statement(), replaces_ca)?;
        [&self.owner_key]
            .into_iter()
            .chain(&self.earlier_keys)
            .for_each(|key| succession.sign_as_owner(key));
        self.recovery_key.iter().for_each(|key| succession.sign_for_recovery(key));
        Ok(succession.to_json())
    }

    /// Whoever has the CA's key can pose as a curator, and must not get keys of their own signed.
    fn check(&self, draft: &Statement, last: &Statement, replaces_ca: bool) -> Result<(), Refusal> {
        let refuse = |why| {
            Err(Refusal::new(
                Reason::Untrusted,
                format!("the curator asks for a signature on {why}"),
            ))
        };
        if draft.origin != last.origin || draft.owner_key != self.owner_key.public() {
            return refuse("another cluster's keys");
        }
        let is_next = (last.position.serial + 1..last.position.serial + 1000)
            .contains(&draft.position.serial);
        if !replaces_ca && draft.ca != last.ca
            || !is_next && draft.position.epoch == last.position.epoch
        {
            return refuse("a succession that does not follow the last one");
        }
        if !draft.has_same_recovery_key(last)
            && !self.recipients.iter().any(|key| draft.names_recovery_key(key))
        {
            return refuse(
                "a recovery key that this context does not know; give that key with --recovery-key FILE",
            );
        }
        Ok(())
    }
}

/// What to check a curator against: the context's CAs, or else these pins. A context that has missed a rotation
/// asks its cluster before it refuses a pin as another cluster's.
pub async fn trust_for(
    context: &Context,
    pins: &[CaPin],
    endpoints: &[Address],
    globals: &Globals,
) -> Result<Option<Trust>, Failure> {
    let Some(cas) = context.cas()? else {
        return Ok((!pins.is_empty()).then(|| Trust::Pins(pins.into())));
    };
    let is_among =
        |known: Vec<CaPin>| pins.is_empty() || pins.iter().any(|pin| known.contains(pin));
    if is_among(context.known_pins()?) {
        return Ok(Some(Trust::Bundle(cas)));
    }
    let mut target = target(globals, &context.notes()?, Trust::Bundle(cas));
    target.endpoints.extend(endpoints.iter().cloned());
    let anchor = Curators::new(&target, None)?.client.follow_successions().await.ok().flatten();
    let anchor = anchor
        .filter(|anchor| is_among(anchor.known_pins()))
        .ok_or_else(|| context.has_other_ca())?;
    context.save_anchor(&anchor)?;
    Ok(Some(Trust::Bundle(anchor.cas())))
}
