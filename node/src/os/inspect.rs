//! What `ctl node inspect` shows. Each answer is an object of tables, and a table is a list of flat objects.
//!
//! It only reads. A process's arguments and variables are left out, since they may have secrets.

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};

use futures_util::{StreamExt, TryStreamExt};
use procfs::process::{Process, all_processes};
use procfs::{Current, LoadAverage, Meminfo, Uptime, WithCurrentSystemInfo};
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::address::AddressAttribute;
use rtnetlink::packet_route::link::{LinkAttribute, LinkMessage};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage};
use serde_json::{Value, json};
use tokio::task::{JoinSet, spawn_blocking};

use super::{ask_kernel, attribute, entries, hardware, kernel_log};
use crate::tpm::TpmSource;

/// Of one table, so that an answer fits a message.
const MAX_ROWS: usize = 2000;

pub(crate) async fn disks(data: PathBuf) -> anyhow::Result<Value> {
    let read = move || {
        let mounts = Process::myself()?.mountinfo()?.0;
        let data = data.canonicalize()?;
        let own = mounts
            .iter()
            .filter(|one| data.starts_with(&one.mount_point))
            .max_by_key(|one| one.mount_point.as_os_str().len());
        // Asking a network's file system could hang.
        let shown = mounts.iter().filter(|one| {
            own.is_some_and(|own| own.mnt_id == one.mnt_id)
                || one.root == "/"
                    && one.mount_source.as_ref().is_some_and(|source| source.starts_with("/dev/"))
        });
        let file_systems = shown.take(MAX_ROWS).filter_map(|one| {
            let usage = rustix::fs::statvfs(&one.mount_point).ok()?;
            Some(json!({
                "mount": one.mount_point.to_string_lossy(),
                "device": one.mount_source,
                "type": one.fs_type,
                "bytes": usage.f_blocks * usage.f_frsize,
                "free_bytes": usage.f_bavail * usage.f_frsize,
                "free_inodes": usage.f_favail,
                "read_only": usage.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY),
                "has_data": own.is_some_and(|own| own.mnt_id == one.mnt_id),
            }))
        });
        let disks = hardware::disks().into_iter().map(|disk| {
            // The kernel counts in 512 bytes, whatever the sectors are.
            let counters = attribute(Path::new("/sys/block").join(&disk.name).join("stat")).unwrap_or_default();
            let bytes = |field| Some(counters.split_whitespace().nth(field)?.parse::<u64>().ok()? * 512);
            json!({"name": disk.name, "model": disk.model, "serial": disk.serial, "bytes": disk.bytes, "read_bytes": bytes(2), "written_bytes": bytes(6)})
        });
        Ok(
            json!({"disks": disks.collect::<Value>(), "file_systems": file_systems.collect::<Value>()}),
        )
    };
    spawn_blocking(read).await?
}

pub(crate) async fn network() -> anyhow::Result<Value> {
    let ((connection, kernel, _), mut tasks) = (rtnetlink::new_connection()?, JoinSet::new());
    tasks.spawn(connection);
    let links: Vec<_> =
        ask_kernel("list the interfaces", kernel.link().get().execute().try_collect()).await?;
    let addresses: Vec<_> =
        ask_kernel("list the addresses", kernel.address().get().execute().try_collect()).await?;
    let routes =
        kernel.route().get(RouteMessageBuilder::<std::net::IpAddr>::new().build()).execute();
    let routes = routes
        .try_filter(|route| std::future::ready(route.header.table == RouteHeader::RT_TABLE_MAIN));
    let routes: Vec<_> = ask_kernel("list the routes", routes.take(MAX_ROWS).try_collect()).await?;

    let interfaces: Vec<_> =
        links.iter().map(|link| (link.header.index, interface(link))).collect();
    let names: HashMap<_, _> =
        interfaces.iter().map(|(index, row)| (*index, &row["name"])).collect();
    let addresses = addresses.iter().take(MAX_ROWS).filter_map(|message| {
        // On a point-to-point link, `Address` is the other end's, and `Local` comes after it.
        let own = message.attributes.iter().rev().find_map(|one| match one {
            AddressAttribute::Local(address) | AddressAttribute::Address(address) => Some(address),
            _ => None,
        });
        Some(json!({"interface": names.get(&message.header.index), "address": format!("{}/{}", own?, message.header.prefix_len)}))
    });
    let resolver = attribute("/etc/resolv.conf").unwrap_or_default();
    let servers =
        resolver.lines().filter_map(|line| line.strip_prefix("nameserver")).take(MAX_ROWS);
    Ok(json!({
        "interfaces": interfaces.iter().take(MAX_ROWS).map(|(_, row)| row.clone()).collect::<Value>(),
        "addresses": addresses.collect::<Value>(),
        "routes": routes.iter().map(|one| route(one, &names)).collect::<Value>(),
        "dns": servers.map(|server| json!({"server": server.trim()})).collect::<Value>(),
    }))
}

fn interface(link: &LinkMessage) -> Value {
    let mut row = json!({"name": null, "state": null, "mac": null, "mtu": null, "received_bytes": null, "sent_bytes": null, "errors": null});
    for attribute in &link.attributes {
        match attribute {
            LinkAttribute::IfName(name) => row["name"] = json!(name),
            LinkAttribute::OperState(state) => {
                row["state"] = json!(format!("{state:?}").to_lowercase())
            }
            LinkAttribute::Address(mac) => {
                row["mac"] =
                    json!(Vec::from_iter(mac.iter().map(|byte| format!("{byte:02x}"))).join(":"))
            }
            LinkAttribute::Mtu(mtu) => row["mtu"] = json!(mtu),
            LinkAttribute::Stats64(counts) => {
                (row["received_bytes"], row["sent_bytes"]) =
                    (json!(counts.rx_bytes), json!(counts.tx_bytes));
                row["errors"] = json!(counts.rx_errors + counts.tx_errors);
            }
            _ => {}
        }
    }
    row
}

fn route(route: &RouteMessage, names: &HashMap<u32, &Value>) -> Value {
    let text = |address: &RouteAddress| match address {
        RouteAddress::Inet(address) => address.to_string(),
        RouteAddress::Inet6(address) => address.to_string(),
        other => format!("{other:?}"),
    };
    let mut row = json!({"to": "default", "via": null, "interface": null, "metric": 0});
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Destination(to) => {
                row["to"] =
                    json!(format!("{}/{}", text(to), route.header.destination_prefix_length))
            }
            RouteAttribute::Gateway(via) => row["via"] = json!(text(via)),
            RouteAttribute::Oif(index) => row["interface"] = json!(names.get(index)),
            RouteAttribute::Priority(metric) => row["metric"] = json!(metric),
            _ => {}
        }
    }
    row
}

/// The largest first.
pub(crate) async fn processes() -> anyhow::Result<Value> {
    let read = || {
        let described =
            all_processes()?.flatten().filter_map(|one| Some((one.stat().ok()?, one.uid().ok()?)));
        let mut all: Vec<_> = described.collect();
        all.sort_by_key(|(stat, _)| (std::cmp::Reverse(stat.rss), stat.pid));
        let rows = all.iter().take(MAX_ROWS).map(|(stat, uid)| {
            json!({
                "pid": stat.pid,
                "parent": stat.ppid,
                "user": uid,
                "state": stat.state,
                "threads": stat.num_threads,
                "cpu_seconds": (stat.utime + stat.stime) / procfs::ticks_per_second(),
                "memory_bytes": stat.rss_bytes().get(),
                "name": stat.comm,
            })
        });
        let memory = Meminfo::current().ok();
        let system = json!({
            "uptime_seconds": Uptime::current().ok().map(|uptime| uptime.uptime as u64),
            "load": LoadAverage::current().ok().map(|load| format!("{} {} {}", load.one, load.five, load.fifteen)),
            "memory_bytes": memory.as_ref().map(|memory| memory.mem_total),
            "available_bytes": memory.and_then(|memory| memory.mem_available),
            "processes": all.len(),
        });
        Ok(json!({"system": [system], "processes": rows.collect::<Value>()}))
    };
    spawn_blocking(read).await?
}

pub(crate) async fn machine(tpm: &TpmSource) -> anyhow::Result<Value> {
    let own = hardware::inventory(tpm).await;
    let cards = own
        .cards
        .iter()
        .map(|card| json!({"name": card.name, "mac": card.mac, "driver": card.driver}));
    let machine = json!({
        "vendor": own.vendor,
        "model": own.model,
        "serial": own.serial,
        "firmware": own.firmware,
        "kernel": rustix::system::uname().release().to_string_lossy(),
        "cpu": own.cpu,
        "cpu_count": own.cpu_count,
        "memory_bytes": own.memory_bytes,
        "tpm": own.tpm,
    });
    let sensor = |file: PathBuf| {
        let label = file
            .file_name()?
            .to_str()?
            .strip_suffix("_input")
            .filter(|name| name.starts_with("temp"))?;
        let beside = |name: &str| attribute(file.with_file_name(name));
        let celsius = attribute(&file)?.parse::<f64>().ok()? / 1000.0;
        Some(
            json!({"chip": beside("name"), "sensor": beside(&format!("{label}_label")).unwrap_or(label.into()), "celsius": celsius}),
        )
    };
    let sensors = move || {
        entries("/sys/class/hwmon")
            .into_iter()
            .flat_map(entries)
            .filter_map(sensor)
            .take(MAX_ROWS)
            .collect::<Value>()
    };
    Ok(
        json!({"machine": [machine], "cards": cards.collect::<Value>(), "temperatures": spawn_blocking(sensors).await?}),
    )
}

/// The latest that the kernel still has.
pub(crate) async fn kernel_lines() -> anyhow::Result<Value> {
    /// More than the kernel's buffer has, so that a flood cannot keep this reading.
    const MAX_READ: usize = 200_000;
    let read = || {
        let (device, mut lines) = (kernel_log::open()?, VecDeque::new());
        for record in std::iter::from_fn(|| kernel_log::read(&device).ok()).take(MAX_READ) {
            lines.push_back(record);
            lines.drain(..lines.len().saturating_sub(MAX_ROWS));
        }
        let row = |one: kernel_log::Record| json!({"uptime": one.uptime, "level": one.level, "message": hearth_model::one_line(&one.message)});
        Ok(json!({"lines": lines.into_iter().map(row).collect::<Value>()}))
    };
    spawn_blocking(read).await?
}
