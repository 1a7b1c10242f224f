//! A worker's programs: containerd, the kubelet and kube-proxy.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use hearth_model::kubernetes::{DNS_DOMAIN, PAUSE_IMAGE, PodNetwork};
use hearth_supervisor::{Context, Latest, runnable};
use rustix::thread::CapabilitySet;
use serde_json::json;
use tokio::net::UnixStream;

use super::api::Api;
use super::credentials::{certificate_file, key_file};
use super::machine::{self, CONTAINERD_DIR, KUBELET_DIR, RUN};
use super::programs::{Programs, listening, supervise, until};
use super::{Shared, drain, images, network, pods, proxy};

const KUBELET_PORT: u16 = 10250;
/// In plain HTTP, so the kubelet logs no error for a connection that says nothing.
pub(super) const KUBELET_HEALTH_PORT: u16 = 10248;
const KUBE_PROXY_HEALTH_PORT: u16 = 10256;
/// The last is for kube-proxy's metrics.
pub(super) const PORTS: [u16; 5] =
    [proxy::PORT, KUBELET_PORT, KUBE_PROXY_HEALTH_PORT, KUBELET_HEALTH_PORT, 10249];
/// systemd-resolved's own file names only a server on loopback, which no pod can reach.
const RESOLVERS: [&str; 2] = ["/run/systemd/resolve/resolv.conf", "/etc/resolv.conf"];
/// Kubernetes' own default.
const MAX_PODS: u32 = 110;

/// What the worker's runnables share.
#[derive(Clone)]
struct State {
    shared: Shared,
    programs: Programs,
    api_server: Latest<SocketAddr>,
    /// There once containerd has the image that every pod needs.
    has_pause: Latest<()>,
}

pub(super) async fn run(
    (shared, programs): (Shared, Programs),
    context: Context,
) -> anyhow::Result<()> {
    let state = State {
        shared: shared.clone(),
        programs: programs.clone(),
        api_server: Latest::default(),
        has_pause: Latest::default(),
    };
    context
        .spawn("api-proxy", runnable(&(shared.clone(), state.api_server.clone()), proxy::run))?;
    context.spawn("containerd", runnable(&state, containerd))?;
    context.spawn(
        "images",
        runnable(&(shared.clone(), programs, state.has_pause.clone()), images::run),
    )?;
    context.spawn("kubelet", runnable(&state, kubelet))?;
    context.spawn("kube-proxy", runnable(&state, kube_proxy))?;
    let api = Api::new(&shared, "kubelet", (Ipv4Addr::LOCALHOST, proxy::PORT));
    context.spawn("readiness", runnable(&(shared, api), drain::watch_readiness))?;
    Ok(())
}

pub(super) async fn containerd_answers() {
    until(|| async { UnixStream::connect(pods::containerd_socket()).await.is_ok() }).await;
}

async fn containerd(State { shared, programs, .. }: State, context: Context) -> anyhow::Result<()> {
    let (plugins, configurations) = match shared.place.networks.pod_network {
        // Where the makers of CNI plugins install them. containerd needs its own `loopback` there too.
        PodNetwork::None => (install_plugins(&programs)?, "/etc/cni/net.d".into()),
        _ => {
            machine::write(
                "cni/hearth.conflist",
                network::cni_configuration(&shared).await?.to_string(),
            )?;
            (programs.path("cni").display().to_string(), format!("{RUN}/cni"))
        }
    };
    let may_lower_oom_score =
        rustix::thread::capabilities(None)?.effective.contains(CapabilitySet::SYS_RESOURCE);
    let (state, socket) = (format!("{RUN}/{}", pods::STATE), pods::containerd_socket());
    // Version 2 is read by containerd 1.6 and by all later ones.
    let configuration = format!(
        r#"version = 2
root = "{CONTAINERD_DIR}"
state = "{state}"
disabled_plugins = ["io.containerd.internal.v1.opt"]

[grpc]
address = "{socket}"

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
netns_mounts_under_state_dir = true
restrict_oom_score_adj = {restricts}
cni = {{ bin_dir = "{plugins}", conf_dir = "{configurations}" }}
registry = {{ config_path = "/etc/containerd/certs.d" }}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ Root = "{state}/runc", NoPivotRoot = {is_on_initramfs}, ShimCgroup = "{shim_group}" }}
"#,
        restricts = !may_lower_oom_score,
        shim_group = pods::make_shim_group(),
        is_on_initramfs = shared.worker.is_image,
    );
    let mut command = programs.command("containerd");
    command.arg("--config").arg(machine::write("config/containerd.toml", configuration)?);
    supervise(command, containerd_answers(), &context).await
}

/// Returns their directory. Plugins that are there already stay.
fn install_plugins(programs: &Programs) -> anyhow::Result<String> {
    let dir = std::path::Path::new("/opt/cni/bin");
    std::fs::create_dir_all(dir).map_err(hearth_files::Error::at("create", dir))?;
    for plugin in hearth_files::list(&programs.path("cni"))? {
        let copy = dir.join(plugin.file_name().unwrap_or_default());
        if !copy.exists() {
            std::fs::copy(&plugin, &copy).map_err(hearth_files::Error::at("create", &copy))?;
        }
    }
    Ok(dir.display().to_string())
}

async fn kubelet(
    State { shared, programs, api_server, has_pause }: State,
    context: Context,
) -> anyhow::Result<()> {
    let (place, kubeconfig) = (&shared.place, shared.kubeconfig("kubelet", proxy::PORT).await?);
    let has_server = |path: &&str| {
        std::fs::read_to_string(path)
            .is_ok_and(|text| text.lines().any(|line| line.starts_with("nameserver")))
    };
    let addresses =
        1u32.checked_shl(32 - u32::from(place.pod_cidr.net().prefix_len())).unwrap_or(u32::MAX);
    let configuration = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": false}, "webhook": {"enabled": true}, "x509": {"clientCAFile": certificate_file("ca")}},
        "authorization": {"mode": "Webhook"},
        "port": KUBELET_PORT,
        "tlsCertFile": certificate_file("kubelet-server"),
        "tlsPrivateKeyFile": key_file(),
        "clusterDomain": DNS_DOMAIN,
        "clusterDNS": [place.networks.dns_address()],
        "resolvConf": RESOLVERS.into_iter().find(has_server).unwrap_or_default(),
        "containerRuntimeEndpoint": format!("unix://{}", pods::containerd_socket()),
        "cgroupDriver": "cgroupfs",
        "failCgroupV1": false,
        // They are only for kube-proxy's iptables mode, and would outlast Kubernetes.
        "makeIPTablesUtilChains": false,
        "volumePluginDir": format!("{KUBELET_DIR}/volume-plugins"),
        // The range's first and last addresses, and the gateway's, are no pod's.
        "maxPods": MAX_PODS.min(addresses.saturating_sub(3)),
        // So that pods cannot take the memory of hearthd and of these programs.
        "systemReserved": {"memory": "256Mi"},
    });
    let flags = [
        format!("--config={}", machine::write("config/kubelet.json", configuration.to_string())?),
        format!("--kubeconfig={kubeconfig}"),
        format!("--hostname-override={}", place.name),
        format!("--node-ip={}", shared.address),
    ];
    // It would back off for seconds if either were missing.
    api_server.wait().await;
    has_pause.wait().await;
    loop {
        let mut command = programs.command("kubelet");
        command.args(&flags);
        tokio::select! {
            biased;
            // To a caller that has dialled an address, the kubelet shows only the certificate that it has started with.
            () = shared.outdated("kubelet-server") => tracing::info!("the kubelet starts again, with its new certificate"),
            ended = supervise(command, listening(KUBELET_PORT), &context) => return ended,
        }
        until(|| async { TcpListener::bind((Ipv4Addr::UNSPECIFIED, KUBELET_PORT)).is_ok() }).await;
    }
}

async fn kube_proxy(
    State { shared, programs, api_server, .. }: State,
    context: Context,
) -> anyhow::Result<()> {
    let place = &shared.place;
    // Traffic from anywhere else is masqueraded, so that its answer comes back through this node.
    let local = if place.networks.pod_network == PodNetwork::None {
        place.networks.pod_cidr()
    } else {
        place.pod_cidr
    };
    let configuration = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": shared.kubeconfig("kube-proxy", proxy::PORT).await?},
        "hostnameOverride": place.name,
        "bindAddress": shared.address,
        "mode": "nftables",
        "clusterCIDR": local,
        // The kernel sizes its table by the machine's memory.
        "conntrack": {"maxPerCore": 0},
    });
    let mut command = programs.command("kube-proxy");
    command.arg(format!(
        "--config={}",
        machine::write("config/kube-proxy.json", configuration.to_string())?
    ));
    api_server.wait().await;
    supervise(command, listening(KUBE_PROXY_HEALTH_PORT), &context).await
}
