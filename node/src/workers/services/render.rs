//! Turns what a node holds of a service into the input for the service's shim.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use hearth_model::ServiceName;
use hearth_model::service::{Check, Fact, PEERS_DIR, Secret, expand, expanded_len};
use serde_json::json;

use super::held::Held;
use super::shim::{self, Files, Plan};
use super::{NodeFacts, Services};

/// For a service's texts with the node's facts in them. Each file is twice in the run directory while it is replaced.
const MAX_EXPANDED_BYTES: usize = 8 << 20;
/// For one name. A resolver gains nothing from more.
const MAX_ADDRESSES: usize = 32;

pub(super) fn render(
    worker: &Services,
    name: &ServiceName,
    node: &NodeFacts,
    held: &Held,
) -> anyhow::Result<(Plan, Files)> {
    let (service, identity) = (&held.revision.service, worker.storage.configuration().identity);
    let layout = worker.storage.disk().layout().resolved();
    let (data_dir, run_dir) = (layout.service_data(name), layout.service_run(name));
    let [artifact, image] = held.unpacked.each_ref().map(|dir| dir.as_deref().cloned());
    // The path stays the same from one version to the next.
    let artifact_dir = run_dir.with_extension("artifact");
    let seen_as = |real: &PathBuf, in_container: &str| {
        if image.is_some() { in_container.into() } else { real.display().to_string() }
    };
    let fact = |fact| match fact {
        Fact::Service => name.to_string(),
        Fact::Domain => identity.domain.to_string(),
        Fact::NodeId => identity.node_id.to_string(),
        Fact::NodeName => node.name.clone(),
        Fact::NodeAddress => node.address.host().to_string(),
        Fact::NodeLabels => node.labels.to_string(),
        Fact::PodCidrs => node.pod_cidrs.join(","),
        Fact::DataDir => seen_as(&data_dir, shim::CONTAINER_DATA_DIR),
        Fact::RunDir => seen_as(&run_dir, shim::CONTAINER_RUN_DIR),
        Fact::ArtifactDir => seen_as(&artifact_dir, shim::CONTAINER_ARTIFACT_DIR),
        _ => String::new(),
    };
    let probed = service.probe.iter().flat_map(|probe| probe.check.texts());
    let texts = service
        .command
        .iter()
        .chain(service.environment.values())
        .chain(service.files.values())
        .chain(probed);
    let lengths: Vec<_> = Fact::ALL.iter().map(|one| (*one, fact(*one).len())).collect();
    let length =
        |fact| lengths.iter().find(|(one, _)| *one == fact).map_or(0, |(_, length)| *length);
    ensure!(
        texts.map(|text| expanded_len(text, length)).sum::<usize>() <= MAX_EXPANDED_BYTES,
        "with this node's values in place of each $(HEARTH_…), the command, variables and files have over {} MiB",
        MAX_EXPANDED_BYTES >> 20
    );
    let facts = json!({
        "version": 1,
        "id": identity.node_id,
        "name": node.name,
        "address": node.address.host(),
        "roles": node.roles,
        "labels": node.labels,
        "pod_cidrs": node.pod_cidrs,
        "cluster_id": identity.cluster_id,
        "domain": identity.domain,
    });
    let mut cas: Vec<_> = match node.cas.is_empty() {
        true => identity.ca_bundle.iter().chain(&node.p256_ca).collect(),
        false => node.cas.iter().collect(),
    };
    // Some programs read only the first, so that is the service's own.
    cas.sort_by_cached_key(|ca| ca.subject_id() != held.certificate.issuer_id());
    let own = [
        ("ca.pem".into(), cas.iter().map(|ca| ca.to_pem()).collect()),
        ("cert.pem".into(), held.certificate.to_pem()),
        ("key.pem".into(), held.key.to_pem().to_string()),
        ("node.json".into(), format!("{facts:#}\n")),
    ];
    let (mut peers, mut hosts) = (Vec::new(), String::new());
    for used in &service.uses {
        let list = held.peers.lists.get(used).map_or(&[][..], Vec::as_slice);
        peers.push((format!("{PEERS_DIR}/{used}.json"), format!("{:#}\n", json!(list))));
        let addresses =
            list.iter().filter_map(|peer| peer.address.parse::<IpAddr>().ok()).take(MAX_ADDRESSES);
        hosts.extend(
            addresses.map(|address| format!("{address} {}\n", used.dns_name(&identity.domain))),
        );
    }
    peers.extend((!service.uses.is_empty()).then(|| (shim::HOSTS.into(), hosts)));
    let files = service.files.iter().map(|(name, text)| (name.to_string(), expand(text, fact)));
    let files =
        files.chain(own).chain(peers).map(|(name, text)| (name, Secret::from(text.into_bytes())));
    let secrets =
        service.secrets.iter().map(|(name, secret)| (format!("secrets/{name}"), secret.clone()));
    let files = files.chain(secrets).collect();

    let expand_all = |words: &[String]| words.iter().map(|word| expand(word, fact)).collect();
    let probe = service.probe.clone().map(|mut probe| {
        probe.check = match &probe.check {
            Check::Http(url) => Check::Http(expand(&with_brackets(url, node), fact)),
            Check::Tcp(address) => Check::Tcp(expand(&with_brackets(address, node), fact)),
            other => Check::Command(expand_all(other.texts())),
        };
        probe
    });
    let told = Fact::ALL.iter().filter(|one| **one != Fact::ArtifactDir || artifact.is_some());
    let plan = Plan {
        command: expand_all(&service.command),
        environment: service
            .environment
            .iter()
            .map(|(name, value)| (name.clone(), expand(value, fact)))
            .collect(),
        facts: told.map(|one| (one.to_string(), fact(*one))).collect(),
        user: service.user.clone(),
        may_be_root: worker.may_be_root,
        unprivileged: service.unprivileged,
        state_dir: layout.root().into(),
        reload_signal: service.reload_signal,
        healthy_after: service.healthy_after,
        stop_timeout: service.stop_timeout,
        probe,
        has_hosts: !service.uses.is_empty(),
        artifact: artifact.map(|dir| (absolute(&dir), artifact_dir)),
        image: image.map(|dir| (absolute(&dir), layout.service_scratch(name))),
        cgroups: Vec::new(),
        data_dir,
        run_dir,
    };
    Ok((plan, files))
}

/// Before a port, an IPv6 address needs brackets. So one file serves nodes of both kinds.
fn with_brackets(target: &str, node: &NodeFacts) -> String {
    let bare = format!("$({})", Fact::NodeAddress);
    let target = target.replace(&format!("[{bare}]"), &bare);
    if node.address.host().to_string().contains(':') {
        target.replace(&bare, &format!("[{bare}]"))
    } else {
        target
    }
}

/// The shim works in another directory.
fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}
