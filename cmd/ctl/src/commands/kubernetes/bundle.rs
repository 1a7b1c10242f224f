//! `ctl kubernetes bundle`: copies the upstream programs and their libraries, and makes the two images that a cluster needs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use hearth_artifact::container::export_directory;
use hearth_files::{Error, find_program};
use hearth_model::Reason;
use hearth_model::kubernetes::{BUNDLE_INFO, BundleInfo, DNS_IMAGE, PAUSE_IMAGE, Version};
use hearth_supervisor::Process;
use hearth_terminal::{Failure, Terminal, note, shell_word};
use serde_json::json;

use crate::client::context::path_variable;
use crate::output;

const KUBERNETES: [&str; 5] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy"];
/// Each with where it can be had.
const OTHERS: [(&str, &str); 9] = [
    ("etcd", "in Debian, etcd-server"),
    ("containerd", "in Debian, containerd"),
    ("containerd-shim-runc-v2", "in Debian, containerd"),
    ("ctr", "in Debian, containerd"),
    ("runc", "in Debian, runc"),
    ("nft", "in Debian, nftables"),
    ("wg", "in Debian, wireguard-tools"),
    ("mount", "in Debian, mount"),
    ("umount", "in Debian, mount"),
];
const PLUGINS: [&str; 3] = ["ptp", "host-local", "loopback"];
const PLUGIN_DIRS: [&str; 3] = ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"];
/// So `--from` can name a release's own directory, an unpacked package, or a conda environment.
const SUBDIRECTORIES: [&str; 7] =
    ["", "bin", "sbin", "usr/bin", "usr/sbin", "usr/lib/cni", "server/bin"];
/// These belong with the loader, which is each node's own.
const C_LIBRARY: [&str; 7] =
    ["ld-linux", "libc.so", "libdl.so", "libm.so", "libpthread.so", "libresolv.so", "librt.so"];
/// The first in which kube-proxy's nftables mode is stable.
const OLDEST_KUBERNETES: Version = Version::new(1, 33, 0);
const OLDEST_CONTAINERD: Version = Version::new(1, 6, 0);
/// The first that reads the EndpointSlices of those releases.
const OLDEST_COREDNS: Version = Version::new(1, 8, 4);
const DEADLINE: Duration = Duration::from_mins(1);

/// By name.
type Found = BTreeMap<&'static str, PathBuf>;

pub async fn make(out: &Path, from: &[PathBuf], terminal: &Terminal) -> Result<(), Failure> {
    if !hearth_files::list(out)?.is_empty() {
        return Err(Failure::new(
            Reason::Conflict,
            format!("{} is not empty; name a new directory", out.display()),
        ));
    }
    let found = find_all(from)?;
    let info = check_versions(&found).await?;
    // It gets its name only when it is whole.
    let out = std::path::absolute(out).map_err(Error::at("find", out))?;
    let parent = out.parent().unwrap_or(&out);
    let dir = fs::create_dir_all(parent)
        .and_then(|()| tempfile::tempdir_in(parent))
        .map_err(Error::at("write in", parent))?;
    fill(dir.path(), &found).await?;
    hearth_files::replace(
        &dir.path().join(BUNDLE_INFO),
        &serde_json::to_vec_pretty(&info).map_err(Failure::failed)?,
    )?;
    hearth_files::rename(dir.path(), &out)?;

    let BundleInfo { architecture, kubernetes, etcd, containerd, coredns, .. } = info;
    let path = out.display().to_string();
    let versions = [
        ("Kubernetes", kubernetes),
        ("etcd", etcd),
        ("containerd", containerd),
        ("CoreDNS", coredns),
    ];
    terminal.result(
        json!({"changed": true, "dir": path, "architecture": architecture, "kubernetes": kubernetes, "etcd": etcd, "containerd": containerd, "coredns": coredns}),
        output::fields(versions.map(|(name, version)| (name, version.to_string()))),
    );
    note(format_args!("Next: ctl artifact push kubernetes:{kubernetes} {}", shell_word(path)));
    Ok(())
}

/// Names all that is missing at once.
fn find_all(from: &[PathBuf]) -> Result<Found, Failure> {
    if let Some(dir) = from.iter().find(|dir| !dir.is_dir()) {
        return Err(Failure::invalid(format!("--from {} is not a directory", dir.display())));
    }
    let given = |name: &str| {
        from.iter()
            .flat_map(|dir| SUBDIRECTORIES.map(|sub| dir.join(sub).join(name)))
            .find_map(find_program)
    };
    let find = |name: &str| {
        given(name).or_else(|| match name {
            "etcd" => find_program(path_variable("HEARTH_ETCD").unwrap_or(name.into())),
            _ if PLUGINS.contains(&name) => {
                PLUGIN_DIRS.iter().find_map(|dir| find_program(Path::new(dir).join(name)))
            }
            _ => find_program(name),
        })
    };
    let mut needed: Vec<_> =
        KUBERNETES.map(|name| (name, "from Kubernetes' release, or conda-forge")).into();
    needed.extend(
        OTHERS
            .into_iter()
            .chain(PLUGINS.map(|name| (name, "in Debian, containernetworking-plugins"))),
    );
    needed.push(("coredns", "from CoreDNS's release, or conda-forge"));
    needed.push(if given("pause").is_some() {
        ("pause", "")
    } else {
        ("busybox", "in Debian, busybox-static")
    });
    let mut missing: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (name, source) in needed.iter().filter(|(name, _)| find(name).is_none()) {
        missing.entry(source).or_default().push(name);
    }
    if !missing.is_empty() {
        let list: Vec<_> = missing
            .iter()
            .map(|(source, names)| format!("{} ({source})", names.join(", ")))
            .collect();
        return Err(Failure::new(
            Reason::NotFound,
            format!("these are neither in a --from directory nor on PATH: {}", list.join("; ")),
        ));
    }
    let names = needed.into_iter().map(|(name, _)| name).chain(["wireguard-go"]);
    Ok(names.filter_map(|name| Some((name, find(name)?))).collect())
}

/// Running each also shows that all are for this computer's architecture.
async fn check_versions(found: &Found) -> Result<BundleInfo, Failure> {
    let version = async |name: &str| version_of(&found[name]).await;
    let at_least = async |name: &str, oldest: Version| match version(name).await? {
        own if own < oldest => Err(Failure::invalid(format!(
            "{} is {own}, and Hearth needs {oldest} or later",
            found[name].display()
        ))),
        own => Ok(own),
    };
    let kubernetes = at_least(KUBERNETES[0], OLDEST_KUBERNETES).await?;
    for name in &KUBERNETES[1..] {
        let (own, paths) =
            (version(name).await?, [*name, KUBERNETES[0]].map(|name| found[name].display()));
        if own != kubernetes {
            return Err(Failure::invalid(format!(
                "{} is {own}, and {} is {kubernetes}; all must be of one release",
                paths[0], paths[1]
            )));
        }
    }
    let (containerd, etcd) =
        (at_least("containerd", OLDEST_CONTAINERD).await?, version("etcd").await?);
    hearth_backup::check_etcd_version(&etcd.to_string())?;
    if version("ctr").await? != containerd {
        return Err(Failure::invalid(format!(
            "{} is not of containerd {containerd}",
            found["ctr"].display()
        )));
    }
    version("runc").await?;
    let (architecture, coredns) =
        (std::env::consts::ARCH.into(), at_least("coredns", OLDEST_COREDNS).await?);
    Ok(BundleInfo {
        version: BundleInfo::FORMAT,
        architecture,
        kubernetes,
        etcd,
        containerd,
        coredns,
    })
}

async fn version_of(program: &Path) -> Result<Version, Failure> {
    let mut command = Command::new(program);
    // etcd 3.4 does not run on Arm without this.
    command.env_clear().env("ETCD_UNSUPPORTED_ARCH", "arm64").arg("--version");
    let output =
        Process::new(command).output(&[], DEADLINE).await.map_err(Error::at("run", program))?;
    Version::find_in(&String::from_utf8_lossy(&output.stdout))
        .ok_or_else(|| Failure::invalid(format!("{} does not say its version", program.display())))
}

async fn fill(dir: &Path, found: &Found) -> Result<(), Failure> {
    for (name, program) in found {
        match *name {
            "pause" => {
                image(&dir.join("images/pause.tar"), PAUSE_IMAGE, program, &["/pause"]).await?
            }
            "busybox" => {
                image(
                    &dir.join("images/pause.tar"),
                    PAUSE_IMAGE,
                    program,
                    &["/sleep", "2147483647"],
                )
                .await?
            }
            "coredns" => {
                image(&dir.join("images/coredns.tar"), DNS_IMAGE, program, &["/coredns"]).await?
            }
            _ => {
                copy(
                    program,
                    &dir.join(if PLUGINS.contains(name) { "cni" } else { "bin" }).join(name),
                )?;
                for library in libraries_of(program).await? {
                    let name = library.file_name().unwrap_or_default().to_string_lossy();
                    if !C_LIBRARY.iter().any(|start| name.starts_with(start)) {
                        copy(&library, &dir.join("lib").join(&*name))?;
                    }
                }
            }
        }
    }
    Ok(())
}

/// Writes an image that has one program, at the path that `command` starts with.
async fn image(to: &Path, name: &str, program: &Path, command: &[&str]) -> Result<(), Failure> {
    let parent = to.parent().unwrap_or(to);
    let root = fs::create_dir_all(parent)
        .and_then(|()| tempfile::tempdir_in(parent))
        .map_err(Error::at("write in", parent))?;
    let inside = |path: &Path| root.path().join(path.strip_prefix("/").unwrap_or(path));
    copy(program, &inside(command[0].as_ref()))?;
    for library in libraries_of(program).await? {
        copy(&library, &inside(&library))?;
    }
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let files = tempfile::tempfile_in(parent).and_then(|spool| Ok((spool, File::create(to)?)));
    let (spool, file) = files.map_err(Error::at("write", to))?;
    Ok(export_directory(root.path(), (architecture, command), name, spool, BufWriter::new(file))?)
}

async fn libraries_of(program: &Path) -> Result<Vec<PathBuf>, Failure> {
    let found = hearth_image::libraries_of(program)
        .await
        .map_err(|error| Failure::invalid(format!("{error:#}")))?;
    Ok(found.into_iter().map(Into::into).collect())
}

/// The copy is executable, and has no set-id bit.
fn copy(from: &Path, to: &Path) -> Result<(), Error> {
    let copy = || {
        fs::create_dir_all(to.parent().unwrap_or(to))?;
        std::io::copy(&mut File::open(from)?, &mut File::create(to)?)?;
        fs::set_permissions(to, std::os::unix::fs::PermissionsExt::from_mode(0o755))
    };
    copy().map_err(Error::at("copy", from))
}
