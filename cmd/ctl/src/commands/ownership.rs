//! `ctl takeownership`. The cluster is trusted by the context's CA, by a pin or by the claim secret,
//! and never because it was the first to answer.

use hearth_model::{CaPin, Reason, Refusal};
use hearth_pki::tls::Trust;
use hearth_pki::{CaBundle, PrivateKey};
use hearth_proto::convert::bundle_from_wire;
use hearth_terminal::{Failure, note};

use crate::client::context::{CLAIM_SECRET, Context, Contexts, Notes, OWNER_KEY};
use crate::client::dial::{Curators, target};
use crate::client::successions::trust_for;
use crate::client::{Globals, Session, nodes, retry};
use crate::output::cluster;

#[derive(clap::Args)]
pub struct TakeOwnership {
    /// The CA's pin, from the first node's log; needed only without the context's claim.secret
    #[arg(long, value_name = "PIN")]
    ca_pin: Option<CaPin>,
}

impl TakeOwnership {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let context = Contexts::find()?.chosen(globals.context.as_ref())?;
        let (name, changed) = (context.name.clone(), context.cas()?.is_none());
        let status = take(context, self.ca_pin, globals).await?.status().await?;
        let mut json = cluster::status_json(&status);
        json["changed"] = changed.into();
        globals.terminal.result(json, cluster::status_text(&status));
        if changed {
            note(format_args!(
                "\nThe cluster is yours, as context {name}. To add machines: ctl token create --out FILE"
            ));
        }
        Ok(())
    }
}

/// Waits for the cluster, and leaves the context with its CA and a fresh certificate.
pub async fn take(
    context: Context,
    pin: Option<CaPin>,
    globals: &Globals,
) -> Result<Session, Failure> {
    let notes = context.notes()?;
    if globals.endpoint.is_empty() && notes.endpoints.is_empty() {
        return Err(Failure::invalid("give the first node's address with --endpoint ADDR"));
    }
    let owner_key = context.owner_key()?.ok_or_else(|| {
        let message = format!(
            "there is no {}; use the context in which `ctl init` made the first node's file",
            context.path(OWNER_KEY).display()
        );
        Failure::new(Reason::NotFound, message)
    })?;
    let claim = Claim { context: &context, owner_key, notes, globals };
    let cas = match trust_for(&context, pin.as_slice(), &[], globals).await? {
        Some(Trust::Bundle(cas)) => claim.confirm(cas).await?,
        Some(pinned) => claim.fetch_cas(pinned).await?,
        None => claim.by_secret().await?,
    };
    // The addresses first: a context that has a CA can always find its cluster.
    context.note_endpoints(&globals.endpoint)?;
    if context.cas_or(&cas)? != cas {
        return Err(context.has_other_ca());
    }
    let session = Session::without_certificate(context, &cas, globals)?;
    session.renew().await?;
    // A new cluster answers a moment before its first node has been attested and has connected.
    if let [first] = session.status().await?.members.as_slice() {
        nodes::await_connection(&session, &first.node_id).await;
    }
    Ok(session)
}

struct Claim<'a> {
    context: &'a Context,
    owner_key: PrivateKey,
    notes: Notes,
    globals: &'a Globals,
}

impl Claim<'_> {
    async fn by_secret(&self) -> Result<CaBundle, Failure> {
        let secret = self.context.claim_secret()?.ok_or_else(|| {
            Failure::invalid(format_args!(
                "there is no {} to check the cluster with; give its CA's pin with --ca-pin",
                self.context.path(CLAIM_SECRET).display()
            ))
        })?;
        let client = self.curators(Trust::Unproven)?.client;
        Ok(retry(self.globals.timeout, async || client.verify_claim(&secret).await).await?)
    }

    /// Checks that the cluster is the one whose CAs the context has.
    async fn confirm(&self, cas: CaBundle) -> Result<CaBundle, Failure> {
        let failure = match self.fetch_cas(Trust::Bundle(cas.clone())).await {
            Ok(_) => return Ok(cas),
            Err(failure) => failure,
        };
        if failure.reason() == Reason::Untrusted
            && let Some(secret) = self.context.claim_secret()?
            && let Ok(other) = self.curators(Trust::Unproven)?.client.verify_claim(&secret).await
            && other.pins() != cas.pins()
        {
            return Err(second_cluster(self.context, &failure).into());
        }
        Err(failure)
    }

    /// By a call that only the owner may make, so that a wrong key leaves the context as it was.
    async fn fetch_cas(&self, trust: Trust) -> Result<CaBundle, Failure> {
        let reply = call!(self.curators(trust)?, ownership.prove_claim, ProveClaimRequest {})?;
        Ok(bundle_from_wire(&reply.ca_bundle)?)
    }

    fn curators(&self, trust: Trust) -> Result<Curators, Failure> {
        Ok(Curators::new(&target(self.globals, &self.notes, trust), Some(&self.owner_key))?)
    }
}

fn second_cluster(context: &Context, found: &Failure) -> Refusal {
    let message = format!(
        "{found}. The first node's [bootstrap] file has been used again on a blank machine, which \
         made a second, empty cluster; context {} stays with the first. To add that machine to the \
         first cluster, stop its hearthd, run `hearthd reset`, and give the machine a file from `ctl token create --out`. If \
         the machine is the first node itself, its state directory is missing: restore the directory. To keep the new \
         cluster, copy {OWNER_KEY} and {CLAIM_SECRET} to a new context",
        context.name
    );
    Refusal::new(Reason::Untrusted, message)
}
