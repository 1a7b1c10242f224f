//! `ctl attestation`: the trust list of TPMs, and the policies for PCR values.

use std::path::{Path, PathBuf};

use hearth_attest::{EkHash, PcrValues, VendorCertificate};
use hearth_model::{Invalid, Labels, Pcrs, PolicyName, Reason, Role, Selector};
use hearth_proto::convert::list_to_wire;
use hearth_proto::v1::{self, Trust};
use hearth_terminal::{Failure, note, warn};
use serde_json::{Value, json};

use super::admission::{self, NodeFileOut};
use crate::client::{Globals, Session, services};
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// The TPM vendors, and the single TPMs, that new nodes may have; an empty list accepts any
    #[command(subcommand)]
    Trust(TrustCommand),
    /// The PCR values that nodes may boot with; a node that no policy selects may have any
    #[command(subcommand)]
    Policy(PolicyCommand),
}

#[derive(clap::Subcommand)]
pub enum TrustCommand {
    /// Trust a vendor's CA, or one TPM
    Add(AddTrust),
    /// List the trusted CAs and TPMs
    List,
    /// Remove an entry; nodes whose TPMs are on record stay
    Remove { id: String },
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("subject").args(["ca", "ek", "ek_cert"]).required(true))]
pub struct AddTrust {
    /// A file of CA certificates, in PEM or DER; add the intermediates that the TPMs do not carry
    #[arg(long, value_name = "FILE", conflicts_with_all = ["trust_only", "label", "role", "out"])]
    ca: Option<PathBuf>,
    /// An endorsement key's hash; its machine then gets in once, with no token and no approval
    #[arg(long, value_name = "HASH", value_parser = EkHash::parse_new)]
    ek: Option<EkHash>,
    /// As --ek, from that key's certificate, in PEM or DER
    #[arg(long, value_name = "FILE")]
    ek_cert: Option<PathBuf>,
    /// That machine still needs a token
    #[arg(long, conflicts_with_all = ["label", "role", "out"])]
    trust_only: bool,
    /// A label for its node
    #[arg(long, value_name = "K=V")]
    label: Vec<String>,
    /// A role for its node
    #[arg(long)]
    role: Vec<Role>,
    #[command(flatten)]
    out: NodeFileOut,
}

#[derive(clap::Subcommand)]
pub enum PolicyCommand {
    /// Accept a boot state
    Add(AddPolicy),
    /// List the policies
    List,
    /// Stop accepting a boot state
    Remove { name: PolicyName },
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("values").args(["from_node", "pcr", "artifact"]).required(true).multiple(true))]
pub struct AddPolicy {
    name: PolicyName,
    /// Take the values from this node's last verified quote, even if that was refused
    #[arg(long, value_name = "NODE", conflicts_with = "pcr")]
    from_node: Option<String>,
    /// Take PCRs 4 and 11 from this image, which `ctl artifact push` has pushed
    #[arg(long, value_name = "NAME")]
    artifact: Option<hearth_model::artifact::ArtifactName>,
    /// Which of its PCRs, such as 0,2,7 [default: the cluster's pcrs]
    #[arg(long, value_name = "N", value_delimiter = ',', conflicts_with = "pcr")]
    pcrs: Vec<u32>,
    /// A PCR's value in the SHA-256 bank
    #[arg(long, value_name = "N=HEX", num_args = 1..)]
    pcr: Vec<String>,
    /// The nodes that the policy applies to [default: all]
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let open = Session::open(globals);
        let (json, text) = match self {
            Self::Trust(TrustCommand::Add(add)) => return add.execute(globals).await,
            Self::Policy(PolicyCommand::Add(add)) => return add.execute(globals).await,
            Self::Trust(TrustCommand::List) => {
                let entries =
                    list!(open.await?, attestation.list_trust, ListTrustRequest {}, entries)?;
                (entries.iter().map(trust_json).collect(), trust_table(&entries))
            }
            Self::Policy(PolicyCommand::List) => {
                let session = open.await?;
                let policies =
                    list!(session, attestation.list_policies, ListPoliciesRequest {}, policies)?;
                (policies.iter().map(policy_json).collect(), policy_table(&policies))
            }
            Self::Trust(TrustCommand::Remove { id }) => {
                let session = open.await?;
                call!(session, attestation.remove_trust, RemoveTrustRequest { id: id.clone() })?;
                if list!(session, attestation.list_trust, ListTrustRequest {}, entries)?.is_empty()
                {
                    warn("the list is now empty, and so accepts any TPM");
                }
                (json!({"changed": true, "id": id}), "The entry is removed.".into())
            }
            Self::Policy(PolicyCommand::Remove { name }) => {
                let session = open.await?;
                let remove = async |force| {
                    let name = name.to_string();
                    call!(session, attestation.remove_policy, RemovePolicyRequest { name, force })
                };
                ask_about_lockouts(globals, remove).await?;
                (json!({"changed": true, "name": name}), format!("Policy {name} is removed."))
            }
        };
        globals.terminal.result(json, text);
        Ok(())
    }
}

/// Makes a change. If it would lock nodes out, they are named and the user is asked before it is forced.
pub async fn ask_about_lockouts<T>(
    globals: &Globals,
    change: impl AsyncFn(bool) -> Result<T, Failure>,
) -> Result<T, Failure> {
    match change(false).await {
        Err(failure) if failure.reason() == Reason::WouldLockOut => {
            // The question has the names too, for the sake of a script that reads only the error.
            let asked = globals.terminal.ask(format_args!("Careful: {failure}."));
            asked.inspect(|()| warn(&failure))?;
            change(true).await
        }
        outcome => outcome,
    }
}

impl AddTrust {
    async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let mut ca_certificates = Vec::new();
        if let Some(path) = &self.ca {
            let found = read_certificates(path)?;
            found
                .iter()
                .try_for_each(VendorCertificate::check_can_issue)
                .map_err(|why| unusable(path, why))?;
            ca_certificates = found.iter().flat_map(VendorCertificate::der).copied().collect();
        }
        let ek = self.ek_cert.as_deref().map(read_ek_hash).transpose()?.or(self.ek);
        let (labels, out) = (Labels::from_arguments(&self.label)?, self.out.check()?);
        let session = Session::open(globals).await?;
        services::warn_of_unused_roles(&session, &self.role).await;
        let was_empty =
            list!(session, attestation.list_trust, ListTrustRequest {}, entries)?.is_empty();
        let reply = call!(
            session,
            attestation.add_trust,
            AddTrustRequest {
                ca_certificates,
                ek_hash: ek.map(|hash| hash.to_string()).unwrap_or_default(),
                admits: !self.trust_only,
                labels: labels.into(),
                roles: list_to_wire(&self.role),
            }
        )?;
        admission::write_without_token(out, &session).await?;
        let entries: Value = reply.entries.iter().map(trust_json).collect();
        globals.terminal.result(
            json!({"changed": reply.changed, "id": entries[0]["id"], "entries": entries}),
            trust_table(&reply.entries),
        );
        self.out.say_how_to_use();
        if was_empty {
            note(
                "From now on, a new node's TPM is trusted only if this list has the TPM or its vendor's CA.",
            );
        }
        Ok(())
    }
}

fn read_certificates(path: &Path) -> Result<Vec<VendorCertificate>, Failure> {
    let file = hearth_files::read(path).map_err(Failure::invalid)?;
    let found =
        VendorCertificate::find_all(&file.ok_or_else(|| unusable(path, "there is no such file"))?);
    Some(found).filter(|found| !found.is_empty()).ok_or_else(|| {
        unusable(path, "the file has no certificate for an RSA or ECDSA key, in PEM or DER")
    })
}

/// The file may have the certificate's CAs too.
fn read_ek_hash(path: &Path) -> Result<EkHash, Failure> {
    let hashes: std::collections::BTreeSet<_> =
        read_certificates(path)?.iter().filter_map(VendorCertificate::ek_hash).collect();
    match Vec::from_iter(hashes).as_slice() {
        [hash] => Ok(*hash),
        [] => Err(unusable(
            path,
            "the file has no endorsement key's certificate; for a CA's, use --ca",
        )),
        _ => Err(unusable(path, "the file has certificates for several keys; give one at a time")),
    }
}

fn unusable(path: &Path, why: impl std::fmt::Display) -> Failure {
    Failure::invalid(format_args!("cannot use {}: {why}", path.display()))
}

impl AddPolicy {
    async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let pcrs = parse_values(&self.pcr)?.to_wire();
        if !self.pcrs.is_empty() {
            Pcrs::try_from(self.pcrs.clone())?;
        }
        let policy = v1::Policy {
            artifact: self.artifact.map(|name| name.to_string()).unwrap_or_default(),
            name: self.name.to_string(),
            selector: self.selector.unwrap_or_default().to_string(),
            pcrs,
        };
        let session = Session::open(globals).await?;
        let add = async |force| {
            call!(
                session,
                attestation.add_policy,
                AddPolicyRequest {
                    policy: Some(policy.clone()),
                    from_node: self.from_node.clone().unwrap_or_default(),
                    from_pcrs: self.pcrs.clone(),
                    force,
                }
            )
        };
        let reply = ask_about_lockouts(globals, add).await?;
        let policy = reply.policy.unwrap_or_default();
        let mut json = policy_json(&policy);
        json["changed"] = reply.changed.into();
        if PcrValues::from_wire(&policy.pcrs)?.0.values().all(hearth_attest::PcrValue::is_unused) {
            warn("nothing has been measured into these PCRs, so every boot has the same values");
        }
        globals.terminal.result(json, policy_table(&[policy]));
        Ok(())
    }
}

fn parse_values(arguments: &[String]) -> Result<PcrValues, Invalid> {
    let mut wire = std::collections::BTreeMap::new();
    for argument in arguments {
        let pair = argument
            .split_once('=')
            .and_then(|(index, value)| Some((index.trim().parse().ok()?, value.to_owned())));
        let (index, value): (u32, _) =
            pair.ok_or_else(|| Invalid::new("write --pcr N=HEX, such as 7=3d45…"))?;
        if wire.insert(index, value).is_some() {
            return Err(Invalid::new(format!(
                "PCR {index} is given twice; to accept either of two values, add two policies"
            )));
        }
    }
    PcrValues::from_wire(&wire)
}

fn trust_json(entry: &Trust) -> Value {
    json!({
        "id": entry.id,
        "kind": entry.kind,
        "subject": entry.subject,
        "added": output::time(entry.added),
        "admits": entry.admits,
        "labels": entry.labels,
        "roles": entry.roles,
        "node_id": output::or_null(&entry.node_id),
    })
}

fn trust_table(entries: &[Trust]) -> String {
    let row = |entry: &Trust| {
        let admits = if entry.admits { "one node".into() } else { entry.node_id.clone() };
        [
            entry.id.clone(),
            entry.subject.clone(),
            admits,
            entry.roles.join(","),
            output::labels(&entry.labels),
        ]
    };
    output::table(["ID", "SUBJECT", "ADMITS", "ROLES", "LABELS"], entries.iter().map(row))
}

fn policy_json(policy: &v1::Policy) -> Value {
    json!({"name": policy.name, "selector": output::or_null(&policy.selector), "pcrs": policy.pcrs, "artifact": output::or_null(&policy.artifact)})
}

fn policy_table(policies: &[v1::Policy]) -> String {
    let rows = policies.iter().flat_map(|policy| {
        let selector = output::or_null(&policy.selector).unwrap_or("(all)");
        policy.pcrs.iter().map(move |(index, value)| {
            [policy.name.clone(), selector.into(), index.to_string(), value.clone()]
        })
    });
    output::table(["NAME", "SELECTOR", "PCR", "VALUE"], rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_pcr_values() {
        hearth_fuzz::fuzz(&[format!("7={0} 4={0}", "3d".repeat(32))], |bytes| {
            let text = String::from_utf8_lossy(bytes);
            parse_values(&text.split(' ').map(String::from).collect::<Vec<_>>()).is_ok()
        });
    }
}
