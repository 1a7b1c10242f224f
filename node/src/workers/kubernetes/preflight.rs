//! Finds what would keep Kubernetes from working on this machine, before a program is started.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use ipnet::IpNet;
use rustix::fs::Access;
use rustix::thread::CapabilitySet;

use super::netlink::Netlink;
use super::order::{Part, Place};
use super::programs::Programs;
use super::{Worker, control_plane, machine, network, worker};

const LOOKUP: Duration = Duration::from_secs(10);

/// Returns the address that the node has in Kubernetes.
pub(super) async fn check_machine(own: &Worker, place: &Place) -> anyhow::Result<Ipv4Addr> {
    ensure!(rustix::process::geteuid().is_root(), "it needs root; run hearthd as root");
    ensure!(
        own.may_be_root,
        "it runs programs as root, which this node does not allow; see --root-services, or for an image `--cmdline HEARTH_ROOT_SERVICES=true`"
    );
    let has_network =
        rustix::thread::capabilities(None)?.effective.contains(CapabilitySet::NET_ADMIN);
    ensure!(
        has_network && rustix::fs::access(network::FORWARDING, Access::WRITE_OK).is_ok(),
        "hearthd may not change the network; under systemd, copy /usr/share/hearth/unconfined.conf to /etc/systemd/system/hearthd.service.d/"
    );
    ensure!(
        !machine::has_other_kubelet(own.disk.layout()),
        "another kubelet has used this machine; stop it, and empty {}",
        machine::KUBELET_DIR
    );
    let found =
        tokio::time::timeout(LOOKUP, tokio::net::lookup_host((place.host.as_str(), 0))).await;
    let found =
        found.ok().and_then(Result::ok).into_iter().flatten().map(|address| address.ip()).min();
    let address =
        found.with_context(|| format!("the node's name {} has no address", place.host))?;
    let address = place
        .networks
        .check_node_address(address)
        .context("give the node another with --advertise")?;
    let netlink = Netlink::open()?;
    netlink.mtu_at(address).await?;
    // Once the node has had a part, routes to pods may be there, also those of another CNI plugin.
    if machine::cluster_on_disk(own.disk.layout()).is_none() {
        check_routes(&netlink.destinations().await?, place)?;
    }
    Ok(address)
}

pub(super) async fn check_part(part: Part, programs: &Programs) -> anyhow::Result<()> {
    let ports: &[u16] = match part {
        Part::Etcd => &[],
        Part::Controller => &control_plane::PORTS,
        Part::Worker => &worker::PORTS,
    };
    for port in ports {
        TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port)).with_context(|| {
            format!("a {} needs the port {port}; stop the program that has it", part.name())
        })?;
    }
    if part == Part::Worker {
        check_kernel(programs).await?;
    }
    Ok(())
}

pub(super) async fn check_wireguard(programs: &Programs) -> anyhow::Result<()> {
    let (netlink, port) = (Netlink::open()?, network::WIREGUARD_PORT);
    if netlink.index_of(network::INTERFACE).await.is_some() {
        return Ok(());
    }
    UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)).with_context(|| {
        format!("WireGuard needs the UDP port {port}; stop the program that has it")
    })?;
    ensure!(
        programs.path("bin/wireguard-go").exists()
            || netlink.add_wireguard(network::INTERFACE).await.is_ok(),
        "the kernel lacks the module wireguard, and the bundle has no wireguard-go; add either, or use --network routes"
    );
    Ok(())
}

async fn check_kernel(programs: &Programs) -> anyhow::Result<()> {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    if let Some(device) =
        read("/proc/swaps").lines().nth(1).and_then(|line| line.split_whitespace().next())
    {
        bail!(
            "the kubelet does not run with swap, and {device} is swap; run `swapoff -a`, and take it out of /etc/fstab"
        );
    }
    let lacks = |module| format!("the kernel lacks the module {module}, or cannot load it");
    // Asking for a file system loads its module.
    let _ = rustix::mount::fsopen("overlay", rustix::mount::FsOpenFlags::FSOPEN_CLOEXEC);
    ensure!(read("/proc/filesystems").contains("\toverlay\n"), lacks("overlay"));
    Netlink::open()?.try_veth().await.context(lacks("veth"))?;
    let rules = "table ip hearth-check { chain nat { type nat hook postrouting priority 100; ct state new masquerade; }; }";
    programs
        .output("nft", &["--check", rules])
        .await
        .context(lacks("nf_tables, nft_chain_nat, nft_ct or nft_masq"))?;
    Ok(())
}

/// A route that is wider than a range is a way out, as the default route is, and hides nothing.
fn check_routes(
    destinations: &[IpNet],
    Place { networks, pod_cidr, .. }: &Place,
) -> anyhow::Result<()> {
    for (kind, range) in
        [("pod", networks.pod_cidr()), ("pod", *pod_cidr), ("service", networks.service_cidr())]
    {
        if let Some(net) = destinations.iter().find(|net| range.net().contains(*net)) {
            bail!(
                "the {kind} CIDR {range} overlaps this machine's network {net}; enable Kubernetes with other ranges"
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use hearth_model::kubernetes::{Networks, PodNetwork};

    use super::*;

    #[test]
    fn a_network_of_the_machine_inside_a_range_is_named() {
        let networks = Networks::new(
            "10.244.0.0/16".parse().unwrap(),
            "10.96.0.0/16".parse().unwrap(),
            PodNetwork::Routes,
        )
        .unwrap();
        let place = Place {
            name: "a".into(),
            pod_cidr: "192.168.7.0/24".parse().unwrap(),
            networks,
            host: "a".into(),
        };
        let check = |net: &str| {
            check_routes(&[net.parse().unwrap()], &place).map_err(|error| error.to_string())
        };
        assert_eq!(["0.0.0.0/0", "10.0.0.0/8", "10.9.0.0/24"].map(check), [const { Ok(()) }; 3]);
        assert!(
            check("10.96.3.0/24")
                .unwrap_err()
                .contains("service CIDR 10.96.0.0/16 overlaps this machine's network 10.96.3.0/24")
        );
        assert!(check("192.168.7.0/24").is_err());
    }
}
