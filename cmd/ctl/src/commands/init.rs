//! `ctl init`: the owner's keys, and the first node's file. `ctl dev` and `ctl enroll --bootstrap` share its steps.

use std::path::PathBuf;

use hearth_model::{AttestationMode, ClusterConfig, Domain, Labels, Role, StorageMode, TpmMode};
use hearth_nodefile::{Bootstrap, NodeFile, Way};
use hearth_pki::RecoveryPublicKey;
use hearth_terminal::{Failure, note, shell_word, warn};
use serde_json::json;

use crate::client::Globals;
use crate::client::context::{Context, Contexts, RECOVERY_KEY};
use crate::output::OutFile;

#[derive(clap::Args)]
pub struct Init {
    /// Where to write the first node's file
    #[arg(long, value_name = "FILE")]
    out: PathBuf,

    /// Replace FILE if it exists; a context's keys are never replaced
    #[arg(long)]
    force: bool,

    /// A label for the first node
    #[arg(long, value_name = "K=V")]
    label: Vec<String>,

    /// A role for the first node, besides consensus
    #[arg(long)]
    role: Vec<Role>,

    #[command(flatten)]
    cluster: NewCluster,
}

/// The flags that say what a new cluster is like.
#[derive(clap::Args)]
#[group(id = "new_cluster")]
pub struct NewCluster {
    /// The name in the cluster's certificates; it need not resolve, and never changes [default: hearth.internal]
    #[arg(long)]
    domain: Option<Domain>,
    /// required, best-effort or disabled [default: best-effort]
    #[arg(long, value_name = "MODE")]
    tpm_mode: Option<TpmMode>,
    /// The minimum protection for a node's storage: secrets, encrypted or authenticated [default: secrets]
    #[arg(long, value_name = "MODE")]
    storage: Option<StorageMode>,
    /// off, report or enforce [default: report]
    #[arg(long, value_name = "MODE")]
    attestation: Option<AttestationMode>,
    /// How long nodes' and users' certificates last [default: 24h]
    #[arg(long, value_name = "DURATION")]
    certificate_lifetime: Option<String>,
    /// An age public key of your own for recovery, so that none is made here
    #[arg(long, value_name = "age1…")]
    recovery_recipient: Option<String>,
}

impl NewCluster {
    pub fn parse(&self) -> Result<(ClusterConfig, Option<RecoveryPublicKey>), Failure> {
        let mut config = ClusterConfig::default();
        config.domain = self.domain.clone().unwrap_or(config.domain);
        config.tpm = self.tpm_mode.unwrap_or(config.tpm);
        config.storage = self.storage.unwrap_or(config.storage);
        config.attestation = self.attestation.unwrap_or(config.attestation);
        config.check_whole()?;
        if let Some(lifetime) = &self.certificate_lifetime {
            config.set("certificate_lifetime", lifetime)?;
        }
        // Parsed here because clap repeats what it refuses, and this may be a private key by mistake.
        Ok((config, self.recovery_recipient.as_deref().map(str::parse).transpose()?))
    }
}

impl Init {
    pub fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let labels = Labels::from_arguments(&self.label)?;
        let (config, recipient) = self.cluster.parse()?;
        let out = OutFile::check(&self.out, self.force)?;

        let contexts = Contexts::find()?;
        let context = contexts.get(globals.context.clone().unwrap_or_default());
        if context.cas()?.is_some() {
            warn(format_args!(
                "context {} already has a cluster, and will refuse a second cluster that is made from this \
                 file; for a second cluster, run `ctl init` with --context NAME",
                context.name
            ));
        }
        note_storage(config.storage);
        let mut table = bootstrap_table(&context, config, recipient)?;
        table.roles = self.role.into_iter().collect();
        let is_kept_here = context.recovery_key()?.map(|key| key.public() == table.recovery_key);
        let result = json!({
            "changed": true,
            "context": context.name.to_string(),
            "out": self.out.display().to_string(),
            "owner_key": table.owner_key.to_string(),
            "recovery_key": table.recovery_key,
        });
        out.write(NodeFile::new(labels, Way::Bootstrap(table)).to_toml().as_bytes())?;
        contexts.adopt(&context, globals.context.is_some())?;
        let (file, dir) = (self.out.display(), context.dir.display());
        globals.terminal.result(result, format_args!("Wrote {file}. The keys are in {dir}."));
        match is_kept_here {
            Some(true) => note(format_args!(
                "{RECOVERY_KEY} in that folder opens every node. Move the file to offline storage."
            )),
            Some(false) => warn(format_args!(
                "{RECOVERY_KEY} in that folder will not open this cluster, which uses the key that you gave with --recovery-recipient"
            )),
            None => {}
        }
        let flag = globals.context.as_ref().map(|name| format!(" --context {name}"));
        note(format_args!(
            "\nOn the first machine:  hearthd run --state-dir DIR --config {}\n\
             Then here:             ctl takeownership{} --endpoint ITS_ADDRESS",
            shell_word(file),
            flag.unwrap_or_default()
        ));
        Ok(())
    }
}

/// The `[bootstrap]` table for a context's keys, which are made if it has none.
pub fn bootstrap_table(
    context: &Context,
    config: ClusterConfig,
    recipient: Option<RecoveryPublicKey>,
) -> Result<Bootstrap, Failure> {
    let noted = context.notes()?.recovery_recipient;
    let (owner_key, claim_secret) = (context.owner_key_or_new()?, context.claim_secret_or_new()?);
    let recipient = match recipient.or(noted) {
        Some(recipient) => recipient,
        None => context.recovery_key_or_new()?.public(),
    };
    context.change_notes(|notes| notes.recovery_recipient = Some(recipient.clone()))?;
    Ok(Bootstrap::new(owner_key.public(), recipient, claim_secret, config))
}

pub fn note_storage(minimum: StorageMode) {
    if minimum > StorageMode::Secrets {
        note(format_args!(
            "With storage \"{minimum}\", a new node needs --data-device, or to be an image."
        ));
    }
}
