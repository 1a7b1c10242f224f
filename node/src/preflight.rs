//! `hearthd check --machine`: tries what a node needs of its machine, and changes nothing.

use std::net::TcpListener;

use anyhow::{Context as _, bail, ensure};
use hearth_attest::{AttestationKey, Credential, EndorsementKey, EventLog, VendorCertificate};
use hearth_client::{Client, Target};
use hearth_model::{ClusterConfig, Pcrs, TpmMode, format_time};
use hearth_nodefile::{NodeFile, Way};
use hearth_pki::SecretKey;
use hearth_pki::tls::Trust;
use hearth_proto::v1::GetInfoRequest;
use jiff::{SignedDuration, Timestamp};
use rustix::fs::Access;

use crate::config::Options;
use crate::etcd;
use crate::os::next_boot::{self, MeasuredFiles};
use crate::state::volume::Device;
use crate::state::{Directory, EventLogs, Layout, SealedFile, use_proxy};

/// etcd reserves half of this for its log.
const LEAST_FREE_BYTES: u64 = 256 << 20;
const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_secs(5);

/// What one check has found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MachineCheck {
    pub name: &'static str,
    pub verdict: Verdict,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    Works,
    /// The node would run, without something.
    Warning,
    Fails,
}

type Found = anyhow::Result<(Verdict, String)>;

/// With a node file, it tries the way to that file's cluster; with none, to the cluster that the node is in.
pub async fn check_machine(options: &Options, file: Option<&NodeFile>) -> Vec<MachineCheck> {
    let layout = Layout::new(&options.state_dir);
    let sealed = SealedFile::read(&layout).ok().flatten();
    let first = file.and_then(|file| match &file.way {
        Way::Bootstrap(table) => Some(&table.cluster),
        Way::Register(_) => None,
    });
    use_proxy(&file.and_then(|file| file.network.clone()).unwrap_or_else(|| layout.load_network()));
    let target = match (file.map(|file| &file.way), &sealed) {
        (Some(Way::Register(table)), _) => Some(Directory::default().target(
            options,
            Trust::Pins(table.ca_pins.clone()),
            &[],
            &table.endpoints,
        )),
        (None, Some(sealed)) => {
            Some(Directory::peek(&layout).target(options, sealed.header().0.trust(), &[], &[]))
        }
        _ => None,
    };
    let config = first.cloned().unwrap_or_default();
    let pcrs = sealed.as_ref().and_then(SealedFile::pcrs).unwrap_or(config.pcrs.clone());
    let is_used =
        sealed.as_ref().map_or(config.tpm != TpmMode::Disabled, |sealed| sealed.pcrs().is_some());
    let mut found = vec![(
        "tpm",
        if is_used {
            sealing(options, &config, &pcrs).await
        } else {
            works("this node does not seal".into())
        },
    )];
    if is_used && options.tpm.find().is_some() && found[0].1.is_ok() {
        found.extend([
            ("attestation", attestation(options).await),
            ("event-log", event_log(options, &pcrs).await),
        ]);
    }
    found.extend([
        ("clock", clock(target.as_ref()).await),
        ("disk", disk(options, sealed.is_some()).await),
        ("ports", ports(options, sealed.is_some())),
        ("etcd", etcd_program(options, first.is_some()).await),
    ]);
    if first.is_none() {
        found.push(("curator", curator(target).await));
    }
    let check = |(name, found): (_, Found)| {
        let (verdict, detail) =
            found.unwrap_or_else(|error| (Verdict::Fails, format!("{error:#}")));
        MachineCheck { name, verdict, detail }
    };
    found.into_iter().map(check).collect()
}

/// A sealed key is only ever in memory, so this leaves nothing in the TPM.
async fn sealing(options: &Options, config: &ClusterConfig, pcrs: &Pcrs) -> Found {
    let Some(tpm) = options.tpm.find() else {
        ensure!(
            config.tpm != TpmMode::Required,
            "the cluster requires a TPM, and --tpm is {}",
            options.tpm
        );
        return warning(format!(
            "--tpm is {}, so the node's keys would not be sealed",
            options.tpm
        ));
    };
    let (key, values) = (SecretKey::generate(), tpm.read(pcrs).await?);
    let (to, sealed) = tpm.seal(&key, &values).await?;
    ensure!(
        tpm.unseal(&to, &sealed).await? == key,
        "the TPM unseals another key than it has sealed"
    );
    let name = tpm.describe().await?;
    if values.0.values().all(|value| value.is_unused()) {
        return warning(format!(
            "{name} seals, but the firmware has measured nothing, so any system could unseal"
        ));
    }
    works(format!("{name} seals and unseals"))
}

async fn attestation(options: &Options) -> Found {
    let tpm = options.tpm.find().context("there is no TPM")?;
    let key = AttestationKey::parse(&tpm.attestation_key().await?)?;
    let (unlocking, secret) =
        (EndorsementKey::parse(&tpm.endorsement_key().await?.0)?, SecretKey::generate());
    let opened = tpm.activate(Credential::make(&unlocking, &key, &secret)?, None).await?;
    ensure!(opened == secret, "the TPM opens a credential wrongly");
    let shown = tpm.endorsements(false).await?;
    let first = shown.keys.first().context("the TPM has no endorsement key")?;
    let key = EndorsementKey::parse(&first.key)?;
    let certificate =
        VendorCertificate::find_all(&first.certificate).into_iter().find(|one| one.certifies(&key));
    let by_hash = format!(
        "a cluster that has a trust list needs `ctl attestation trust add --ek {}`",
        key.hash()
    );
    match certificate {
        Some(certificate) => works(format!(
            "its {} key {} is certified by {}",
            key.kind(),
            key.hash(),
            certificate.issuer()
        )),
        None if shown.is_substitute => warning(format!(
            "the TPM has an endorsement password, so it cannot show its maker's certificate, and its storage key stands in; {by_hash}"
        )),
        None => warning(format!("the TPM has no certificate from its maker; {by_hash}")),
    }
}

async fn event_log(options: &Options, pcrs: &Pcrs) -> Found {
    const COST: &str = "so a locked node could not say what has changed";
    let (bytes, tpm) =
        (EventLogs::read(options).await.current, options.tpm.find().context("there is no TPM")?);
    let Ok(log) = EventLog::parse(&bytes) else {
        return warning(format!("the firmware's event log cannot be read, {COST}"));
    };
    let values = tpm.read(pcrs).await?;
    if log.explains(&values).len() != values.0.len() {
        return warning(format!("the firmware's event log does not give the PCRs' values, {COST}"));
    }
    match next_boot::warning(&MeasuredFiles::of(&log).changed())
        .filter(|_| values.0.contains_key(&7))
    {
        Some(words) => warning(words),
        None => works("it gives the PCRs' values".into()),
    }
}

async fn clock(target: Option<&Target>) -> Found {
    let now = Timestamp::now();
    ensure!(
        now >= crate::os::time::EARLIEST,
        "the clock says {}, which is before this release; set the clock",
        format_time(now)
    );
    let asked = target.iter().flat_map(|target| {
        target.endpoints.iter().map(|address| Box::pin(hearth_client::ask_time(target, address)))
    });
    let asked: Vec<_> = asked.collect();
    let answer =
        if asked.is_empty() { None } else { futures_util::future::select_ok(asked).await.ok() };
    let Some((((_, theirs), _), target)) = answer.zip(target) else {
        return works(format!("it says {}; no curator has been compared", format_time(now)));
    };
    let (apart, words) = (
        Timestamp::now().duration_since(theirs).abs(),
        hearth_client::describe_clocks(Timestamp::now(), theirs),
    );
    ensure!(apart.unsigned_abs() <= target.clock_leeway, words);
    if apart > CLOCK_TOLERANCE {
        warning(words)
    } else {
        works("it agrees with a curator's".into())
    }
}

async fn disk(options: &Options, is_node: bool) -> Found {
    let state_dir = std::path::absolute(&options.state_dir)?;
    let dir =
        state_dir.ancestors().find(|dir| dir.exists()).context("there is no root directory")?;
    ensure!(dir.is_dir(), "{} is not a directory", dir.display());
    rustix::fs::access(dir, Access::WRITE_OK)
        .with_context(|| format!("cannot write to {}", dir.display()))?;
    let space = rustix::fs::statvfs(dir)?;
    let free = space.f_bavail.saturating_mul(space.f_frsize);
    if let Some(device) = options.data_device.as_deref().filter(|_| !is_node) {
        Device(device.into()).check_fit().await?;
    }
    let words = format!("{} has {} MiB free", dir.display(), free >> 20);
    ensure!(free >= 1 << 20, words);
    if free < LEAST_FREE_BYTES {
        return warning(format!("{words}, which is too little for a member"));
    }
    if rustix::fs::statfs(dir)?.f_type == nix::libc::TMPFS_MAGIC {
        return warning(format!("{} is in memory, so a reboot would lose the node", dir.display()));
    }
    works(words)
}

fn ports(options: &Options, is_node: bool) -> Found {
    let address = options.listen;
    // The listener, too, makes do with IPv4.
    let bound = TcpListener::bind(address).or_else(|error| match error.kind() {
        std::io::ErrorKind::AddrInUse => Err(error),
        _ if address.ip().is_unspecified() => {
            TcpListener::bind((std::net::Ipv4Addr::UNSPECIFIED, address.port()))
        }
        _ => Err(error),
    });
    match bound {
        Ok(_) => works(format!("{address} is free")),
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse && is_node => {
            warning(format!("{address} is in use, which is right only if this node is running"))
        }
        Err(error) => bail!(
            "cannot listen on {address} ({error}); free the port, or choose another with --listen"
        ),
    }
}

async fn etcd_program(options: &Options, is_needed: bool) -> Found {
    let found = async {
        let program = etcd::find(options.etcd.as_deref())?;
        let version = etcd::version::of_program(&program).await;
        let version =
            version.with_context(|| format!("{} does not say its version", program.display()))?;
        etcd::check_version(&version)?;
        works(format!("{} is {version}", program.display()))
    };
    match found.await {
        Err(error) if !is_needed => {
            warning(format!("this machine can only be a worker: {error:#}"))
        }
        found => found,
    }
}

async fn curator(target: Option<Target>) -> Found {
    let Some(target) = target else {
        return warning("no cluster is known; give a node file".into());
    };
    let client = Client::new(target);
    let call = client.call("GetInfo", async |curator| {
        Ok(curator.cluster().get_info(GetInfoRequest {}).await?.map(|_| curator.address.clone()))
    });
    let address = call.await?;
    let proxy =
        hearth_client::proxy_for(&address)?.map(|proxy| format!(", through the proxy {proxy}"));
    works(format!("{address} answers{}", proxy.unwrap_or_default()))
}

fn works(detail: String) -> Found {
    Ok((Verdict::Works, detail))
}

fn warning(detail: String) -> Found {
    Ok((Verdict::Warning, detail))
}
