//! Lets this node reach the pods of the others, by WireGuard or by plain routes, and lets its own pods out.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::time::Duration;

use anyhow::Context as _;
use data_encoding::BASE64;
use hearth_model::kubernetes::PodNetwork;
use hearth_supervisor::{Context, runnable};
use ipnet::{IpNet, Ipv4Net};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use zeroize::Zeroizing;

use super::netlink::{Hop, Netlink};
use super::nodes::{Node, Nodes};
use super::programs::{Programs, supervise, until};
use super::{Shared, machine, pods};

pub(super) const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";
/// Of the pods' network, for the CNI plugins.
const NAME: &str = "hearth";
pub(super) const INTERFACE: &str = "hearth-wg";
pub(super) const WIREGUARD_PORT: u16 = 7836;
/// The headers of IPv4, UDP and WireGuard.
const WIREGUARD_OVERHEAD: u32 = 60;
/// Routes go when their link does, and other programs may flush the rules.
const RECHECK: Duration = Duration::from_mins(1);
/// So that a fleet that joins at once costs each node a few changes, and not one for each other node.
const PAUSE: Duration = Duration::from_millis(500);
const START: Duration = Duration::from_secs(30);

pub(super) async fn run(shared: Shared, context: Context) -> anyhow::Result<()> {
    let (netlink, tools) = (Netlink::open()?, Programs::tools().context("no bundle is unpacked")?);
    std::fs::write(FORWARDING, "1").context("cannot turn forwarding on")?;
    if shared.place.networks.pod_network == PodNetwork::WireGuard {
        make_interface(&netlink, &tools, &context).await?;
    }
    let (mut changes, mut applied) = (shared.nodes.subscribe(), None);
    loop {
        changes.mark_unchanged();
        let peers = peers_of(&shared, &*shared.nodes.wait().await);
        if applied.as_ref() != Some(&peers) {
            apply(&shared, &netlink, &tools, &peers).await?;
            applied = Some(peers);
            context.healthy();
            sleep(PAUSE).await;
        }
        if timeout(RECHECK, changes.changed()).await.is_err() {
            applied = None;
        }
    }
}

/// The configuration of the CNI plugins. Each pod has a link of its own, so the kernel needs no bridge.
pub(super) async fn cni_configuration(shared: &Shared) -> anyhow::Result<Value> {
    Ok(json!({
        "cniVersion": "1.0.0",
        "name": NAME,
        "plugins": [{
            "type": "ptp",
            "mtu": pod_mtu(shared, &Netlink::open()?).await?,
            "ipam": {
                "type": "host-local",
                "dataDir": addresses_dir(),
                "ranges": [[{"subnet": shared.place.pod_cidr}]],
                "routes": [{"dst": "0.0.0.0/0"}],
            },
        }],
    }))
}

/// The plugin `host-local` keeps a file there for each address that it has given.
fn addresses_dir() -> std::path::PathBuf {
    machine::run_file(pods::STATE).join("addresses")
}

/// Takes away every rule, route and interface of Kubernetes'.
pub(super) async fn remove() -> anyhow::Result<()> {
    if Programs::tools().is_none() {
        return Ok(());
    }
    let netlink = Netlink::open()?;
    netlink.set_routes(&BTreeMap::new()).await?;
    netlink.remove_link(INTERFACE).await?;
    remove_tables(&["ip hearth"]).await.and(remove_worker().await)
}

/// Takes away the services' rules, and the pods' links. A link would last as long as its pod's last socket.
pub(super) async fn remove_worker() -> anyhow::Result<()> {
    let leases = hearth_files::list(&addresses_dir().join(NAME))?;
    let addresses: Vec<_> =
        leases.iter().filter_map(|path| path.file_name()?.to_str()?.parse().ok()).collect();
    Netlink::open()?.remove_links_to(&addresses).await?;
    remove_tables(&["ip kube-proxy", "ip6 kube-proxy"]).await
}

async fn remove_tables(tables: &[&str]) -> anyhow::Result<()> {
    let Some(tools) = Programs::tools() else { return Ok(()) };
    // An nft that cannot run here has made no table.
    let present = tools.output("nft", &["list", "tables"]).await.unwrap_or_default();
    for table in tables.iter().filter(|table| present.contains(&format!("table {table}\n"))) {
        tools.output("nft", &[&format!("delete table {table}")]).await?;
    }
    Ok(())
}

/// Another node, as far as the network goes.
#[derive(PartialEq)]
struct Peer {
    pods: Ipv4Net,
    address: std::net::Ipv4Addr,
    key: Vec<u8>,
}

fn peers_of(shared: &Shared, nodes: &Nodes) -> Vec<Peer> {
    let others =
        nodes.all.iter().filter(|(id, node)| **id != shared.worker.node_id && !node.is_suspended);
    let peer = |node: &Node| match node.pod_cidr.net() {
        IpNet::V4(pods) => {
            Some(Peer { pods, address: node.address?, key: node.wireguard_key.clone() })
        }
        IpNet::V6(_) => None,
    };
    others.filter_map(|(_, node)| peer(node)).collect()
}

async fn apply(
    shared: &Shared,
    netlink: &Netlink,
    tools: &Programs,
    peers: &[Peer],
) -> anyhow::Result<()> {
    let own = shared.place.pod_cidr;
    let all: String = peers.iter().map(|peer| format!(", {}", peer.pods)).collect();
    // Declaring the table first lets one transaction replace it, whether or not it is there.
    let rules = format!(
        "table ip hearth\ndelete table ip hearth\ntable ip hearth {{ chain postrouting {{ \
         type nat hook postrouting priority 100; ip saddr {own} ip daddr != {{ {own}{all} }} masquerade; }}; }}\n"
    );
    tools.output("nft", &["--file", &machine::write("config/nftables.conf", rules)?]).await?;
    let interface = match shared.place.networks.pod_network {
        PodNetwork::WireGuard => Some(configure_wireguard(shared, netlink, tools, peers).await?),
        _ => None,
    };
    let route =
        |peer: &Peer| (peer.pods, interface.map_or(Hop::Gateway(peer.address), Hop::Interface));
    let refusal = netlink.set_routes(&peers.iter().map(route).collect()).await.err();
    shared
        .worker
        .output
        .note(|facts| facts.route_problem = refusal.map(|error| format!("{error:#}")));
    Ok(())
}

/// Returns the interface's index.
async fn configure_wireguard(
    shared: &Shared,
    netlink: &Netlink,
    tools: &Programs,
    peers: &[Peer],
) -> anyhow::Result<u32> {
    let key = Zeroizing::new(BASE64.encode(shared.credentials.wait().await.wireguard_key.expose()));
    let mut text = Zeroizing::new(format!(
        "[Interface]\nPrivateKey = {}\nListenPort = {WIREGUARD_PORT}\n",
        *key
    ));
    for Peer { pods, address, key } in peers {
        write!(
            text,
            "[Peer]\nPublicKey = {}\nAllowedIPs = {pods}\nEndpoint = {address}:{WIREGUARD_PORT}\n",
            BASE64.encode(key)
        )?;
    }
    tools
        .output("wg", &["syncconf", INTERFACE, &machine::write("config/wireguard.conf", &*text)?])
        .await?;
    let index = netlink.index_of(INTERFACE).await.context("the WireGuard interface has gone")?;
    // No pod gets the range's first address. The node's own traffic to other nodes' pods comes from there.
    let IpNet::V4(own) = shared.place.pod_cidr.net() else { return Ok(index) };
    let up = netlink.bring_up(index, pod_mtu(shared, netlink).await?, own.network()).await;
    up.with_context(|| format!("WireGuard needs the UDP port {WIREGUARD_PORT}")).map(|()| index)
}

/// The kernel's outlasts the daemon. Where it has none, the bundle may have one that is a program.
async fn make_interface(
    netlink: &Netlink,
    tools: &Programs,
    context: &Context,
) -> anyhow::Result<()> {
    if netlink.index_of(INTERFACE).await.is_some() || netlink.add_wireguard(INTERFACE).await.is_ok()
    {
        return Ok(());
    }
    let answers = |tools: Programs| async move {
        tools.output("wg", &["show", INTERFACE, "listen-port"]).await.is_ok()
    };
    let run = move |tools: Programs, context: Context| async move {
        let mut command = tools.command("wireguard-go");
        command.args(["--foreground", INTERFACE]);
        supervise(command, until(|| answers(tools.clone())), &context).await
    };
    context.spawn("wireguard-go", runnable(tools, run))?;
    timeout(START, until(|| answers(tools.clone()))).await.context("wireguard-go does not start")
}

async fn pod_mtu(shared: &Shared, netlink: &Netlink) -> anyhow::Result<u32> {
    let overhead = if shared.place.networks.pod_network == PodNetwork::WireGuard {
        WIREGUARD_OVERHEAD
    } else {
        0
    };
    Ok(netlink.mtu_at(shared.address).await?.saturating_sub(overhead))
}
