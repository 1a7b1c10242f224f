//! `ctl backup`: fetching a backup from a curator, and checking a backup on this computer.

use std::path::{Path, PathBuf};

use hearth_backup::{Backup, Summary};
use hearth_client::Connection;
use hearth_model::{CaPin, Reason, format_time};
use hearth_nodefile::load_recovery_key;
use hearth_proto::v1::{BackupInfo, CreateBackupRequest};
use hearth_terminal::{Failure, note, warn};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use crate::client::context::{Contexts, RECOVERY_KEY};
use crate::client::{Globals, Session};
use crate::output::{self, OutFile};

/// A transfer that breaks begins again, from whichever curator answers.
const TRIES: usize = 3;
pub const KUBERNETES_RECORD: &str = "/hearth/kubernetes";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write the cluster's records to one file, encrypted to the recovery key
    Create {
        #[arg(long, value_name = "FILE")]
        out: PathBuf,

        /// Replace FILE if it exists
        #[arg(long)]
        force: bool,
    },
    /// Open a backup, and check that it is complete and who has signed it; this needs no cluster
    Verify {
        /// A file, or s3://BUCKET/PATH
        file: PathBuf,

        /// [default: the context's recovery.key]
        #[arg(long, value_name = "FILE")]
        recovery_key: Option<PathBuf>,
        /// A pin of the CA that must have signed it, or of one that it has replaced [default: the context's]
        #[arg(long, value_name = "PIN")]
        ca_pin: Option<CaPin>,
    },
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        match self {
            Self::Create { out, force } => create(&out, force, globals).await,
            Self::Verify { file, recovery_key, ca_pin } => {
                verify(&file, recovery_key, ca_pin, globals).await
            }
        }
    }
}

async fn create(path: &Path, force: bool, globals: &Globals) -> Result<(), Failure> {
    let out = OutFile::check(path, force)?;
    let session = Session::open(globals).await?;
    let info = save(&session, &out).await?;
    if !info.kubernetes_problem.is_empty() {
        warn(format_args!(
            "the backup lacks Kubernetes' data: {}",
            hearth_model::one_line(&info.kubernetes_problem)
        ));
    }
    let json = json!({
        "changed": true,
        "out": path.display().to_string(),
        "cluster_id": info.cluster_id,
        "epoch": info.epoch,
        "revision": info.revision,
        "taken": output::time(info.taken),
        "nodes": info.nodes,
        "size": info.size,
        "kubernetes_problem": output::or_null(&info.kubernetes_problem),
    });
    let text = format!(
        "Wrote {}, with the records of {} nodes. Only the recovery key opens the backup.",
        path.display(),
        info.nodes
    );
    globals.terminal.result(json, text);
    Ok(())
}

pub async fn save(session: &Session, out: &OutFile) -> Result<BackupInfo, Failure> {
    let mut tries = 1..TRIES;
    let (info, file) = loop {
        match download(session).await {
            Err(failure)
                if matches!(failure.reason(), Reason::Unavailable | Reason::CertificateExpired)
                    && tries.next().is_some() =>
            {
                note(format_args!("Starting the download again: {failure}"));
            }
            outcome => break outcome?,
        }
    };
    out.write(&file)?;
    warn_of_damage(&info.damaged_records);
    Ok(info)
}

async fn download(session: &Session) -> Result<(BackupInfo, Vec<u8>), Failure> {
    let open =
        async |curator: Connection| curator.backups().create_backup(CreateBackupRequest {}).await;
    let mut pieces = session.call("CreateBackup", open).await?;
    let first = session.next(&mut pieces).await?;
    let (info, mut file) =
        (first.info.ok_or_else(|| Failure::failed("the curator sent no backup"))?, first.data);
    // It draws only on a terminal, and clears itself when dropped.
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}")
        .map_err(Failure::failed)?;
    let bar = ProgressBar::new(info.size).with_style(style);
    bar.set_position(file.len() as u64);
    while (file.len() as u64) < info.size {
        file.extend(session.next(&mut pieces).await?.data);
        bar.set_position(file.len() as u64);
    }
    Ok((info, file))
}

/// Opens a backup, and checks its signer against the context. With no key file, it takes the context's.
pub async fn open(
    file: &Path,
    key_file: Option<PathBuf>,
    globals: &Globals,
) -> Result<Backup, Failure> {
    let backup = load(file, key_file, globals).await?;
    check_signer(backup.summary(), None, globals).map(|_| backup)
}

/// Returns whether a CA that the user trusts now has signed it. It refuses a backup that only claims to be from the
/// context's cluster.
pub fn check_signer(
    summary: &Summary,
    pin: Option<CaPin>,
    globals: &Globals,
) -> Result<bool, Failure> {
    let signer = &summary.signer;
    signer.warning().into_iter().for_each(warn);
    let refuse = |why| Failure::new(Reason::Untrusted, format!("cannot use the backup: {why}"));
    if let Some(pin) = pin {
        return signer.require(pin).map(|()| signer.has_signed).map_err(refuse);
    }
    let context =
        Contexts::find().and_then(|contexts| contexts.chosen(globals.context.as_ref())).ok();
    let known = context.and_then(|context| Some((context.notes().ok()?, context.cas().ok()??)));
    let Some((notes, cas)) =
        known.filter(|(notes, _)| notes.cluster_id == Some(summary.cluster_id))
    else {
        return Ok(false);
    };
    let mut checks = cas.pins().into_iter().map(|pin| signer.require(pin));
    match checks.clone().find(Result::is_ok).or(checks.next()) {
        Some(Err(_))
            if notes
                .anchor_for(&cas)
                .is_some_and(|anchor| anchor.statement().origin == signer.origin) =>
        {
            warn(
                "the backup's CA has since been replaced, so whoever had that CA's key could have made this file",
            );
            Ok(false)
        }
        Some(Err(why)) => Err(refuse(why)),
        _ => Ok(signer.has_signed),
    }
}

async fn load(
    file: &Path,
    key_file: Option<PathBuf>,
    globals: &Globals,
) -> Result<Backup, Failure> {
    let key_file = match key_file {
        Some(file) => file,
        None => Contexts::find()?.chosen(globals.context.as_ref())?.path(RECOVERY_KEY),
    };
    read(file, &load_recovery_key(&key_file)?).await
}

/// `file` may be a URL of S3.
pub async fn read(file: &Path, key: &hearth_pki::RecoveryKey) -> Result<Backup, Failure> {
    let Some((url, bytes)) =
        hearth_remote::s3::fetch_if_url(file).await.map_err(Failure::failed)?
    else {
        return Backup::load(file, key).map_err(Failure::failed);
    };
    hearth_terminal::note(format_args!("The backup is {url}."));
    Backup::open(&bytes, key)
        .map_err(|cause| Failure::failed(format_args!("cannot use the backup {url}: {cause}")))
}

fn warn_of_damage(paths: &[String]) {
    if !paths.is_empty() {
        warn(format_args!(
            "the backup lacks {}, which the store had only in damaged form; keep an earlier backup too",
            hearth_model::one_line(&paths.join(", "))
        ));
    }
}

async fn verify(
    file: &Path,
    key_file: Option<PathBuf>,
    pin: Option<CaPin>,
    globals: &Globals,
) -> Result<(), Failure> {
    let context = Contexts::find().and_then(|contexts| contexts.chosen(globals.context.as_ref()));
    let own = context.ok().and_then(|context| context.notes().ok()?.cluster_id);
    let backup = load(file, key_file, globals).await?;
    let summary = backup.summary();
    let is_trusted = check_signer(summary, pin, globals)?;
    let signature = match (summary.signer.has_signed, is_trusted) {
        (false, _) => "none",
        (true, true) => "good, and by a CA that you trust",
        (true, false) => "good; check the pin against your own record of it",
    };
    warn_of_damage(&summary.damaged_records);
    if backup.record(KUBERNETES_RECORD).is_some() && backup.kubernetes().is_none() {
        warn("the backup has Kubernetes' keys, and lacks its data");
    }
    if let Some(own) = own.filter(|own| *own != summary.cluster_id) {
        warn(format_args!("this backup is not from the context's cluster, {own}"));
    }
    let json = json!({
        "cluster_id": summary.cluster_id,
        "domain": summary.config.domain,
        "epoch": summary.epoch,
        "revision": summary.revision,
        "taken": format_time(summary.taken),
        "nodes": summary.nodes,
        "ca_pin": summary.ca_bundle.pins().first(),
        "signed": summary.signer.has_signed,
        "trusted": is_trusted,
        "kubernetes_objects": backup.kubernetes().map(|data| data.entries.len()),
    });
    let fields = output::fields([
        ("Cluster", summary.cluster_id.to_string()),
        ("Domain", summary.config.domain.to_string()),
        ("Epoch", summary.epoch.to_string()),
        ("Taken", format_time(summary.taken)),
        ("Nodes", summary.nodes.to_string()),
        ("CA pin", hearth_proto::convert::list_to_wire(summary.ca_bundle.pins()).join(", ")),
        ("Signature", signature.into()),
    ]);
    globals.terminal.result(json, format_args!("The backup is complete.\n\n{fields}"));
    Ok(())
}
