//! The ways to install Hearth, each up to a running cluster. dpkg works on an overlay that only its test sees.

use std::path::Path;
use std::process::Command;

use crate::harness::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Packs the programs in a directory, with the packaging of a source tree.
fn pack(lab: &Lab, source: &Path, programs: &Path, out: &str) {
    let mut pack = Command::new(source.join("packaging/deb.sh"));
    run(pack.arg(programs).arg(lab.path(out)).env("DEB_COMPRESSION", "gzip")).succeeds();
}

fn pack_current(lab: &Lab) {
    pack(lab, ROOT.as_ref(), program("ctl").parent().unwrap(), "new");
}

fn cover_system(lab: &Lab) {
    lab.sh("mkdir cover; mount -t tmpfs tmpfs cover; cd cover
        for dir in usr etc var; do
            mkdir $dir $dir.work; mount -t overlay -o lowerdir=/$dir,upperdir=$dir,workdir=$dir.work overlay /$dir
        done");
}

/// The programs in one directory, as the only ones that a lab uses.
struct Installed<'a>(&'a Lab, &'a Path);

impl Installed<'_> {
    fn ctl(&self, words: &str) -> serde_json::Value {
        let mut ctl = Command::new(self.1.join("ctl"));
        ctl.env("HEARTH_CONFIG_DIR", self.0.path("contexts")).current_dir(self.0.path(""));
        run(ctl.args(["-o", "json", "--timeout", "2m"]).args(words.split(' '))).succeeds().json()
    }

    fn start(&self, host: &Host, node_file: Option<&str>) {
        let mut command = host.run_command(&self.1.join("hearthd"));
        command.args(node_file.map(|file| format!("--config={}", self.0.path(file).display())));
        drop(host.spawn(command));
    }

    /// A member and a worker, with a service.
    fn make_cluster(&self) -> [Host; 2] {
        let (first, worker) = (self.0.host(), self.0.host());
        self.ctl("init --out first.toml");
        self.start(&first, Some("first.toml"));
        self.ctl(&format!("takeownership --endpoint {}", first.address()));
        self.ctl("token create --auto-approve --label kept=yes --out join.toml");
        self.start(&worker, Some("join.toml"));
        self.ctl("cluster wait --nodes 2");
        self.0.sh("printf 'name = \"app\"\\nselector = \"kept\"\\ncommand = [\"sleep\", \"1d\"]\\nhealthy_after = \"0s\"' >app.toml");
        assert_eq!(self.ctl("service apply app.toml --wait")["nodes"], 1);
        [first, worker]
    }
}

#[test]
fn lintian_finds_no_error_and_the_packages_make_a_cluster() {
    in_own_namespaces(|| {
        let lab = Lab::new();
        pack_current(&lab);
        lab.sh("lintian --allow-root --fail-on error new/*.deb");
        cover_system(&lab);
        lab.sh("dpkg --install new/*.deb");
        Installed(&lab, "/usr/bin".as_ref()).make_cluster().iter().for_each(Host::kill);
        lab.sh("mkdir -p /var/lib/hearth/boot; dpkg --purge hearthd hearth-ctl; test -d /var/lib/hearth/boot; test ! -e /usr/bin/ctl");
    });
}

#[test]
fn the_released_packages_upgrade_to_these() {
    in_own_namespaces(|| {
        let lab = Lab::new();
        pack(&lab, &released("source"), &released("bin"), "old");
        pack_current(&lab);
        cover_system(&lab);
        lab.sh("dpkg --install old/*.deb; echo HEARTH_LOG_LEVEL=debug >>/etc/default/hearthd");
        let installed = Installed(&lab, "/usr/bin".as_ref());
        let hosts = installed.make_cluster();
        let ids = || {
            Vec::from_iter(
                installed
                    .ctl("node list")
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|node| [node["id"].clone(), node["labels"].clone()]),
            )
        };
        let before = ids();
        let version = |dir| {
            lab.sh(&format!("dpkg-deb --field {dir}/hearthd_*.deb Version")).trim().to_owned()
        };
        lab.sh(&format!("dpkg --compare-versions {} lt {}", version("old"), version("new")));
        lab.sh("dpkg --install new/*.deb; grep -qx HEARTH_LOG_LEVEL=debug /etc/default/hearthd");
        for host in &hosts {
            host.shut_down();
            installed.start(host, None);
            host.wait_phase("running");
        }
        installed.ctl("cluster wait --nodes 2");
        assert_eq!(ids(), before);
        assert_eq!(installed.ctl("apply app.toml --wait")["changed"], false);
        assert!(installed.ctl("node inspect node-2 disks").is_object());
    });
}

/// It installs the last commit, and not the working tree. It is not optimized, which would take far longer.
#[test]
fn cargo_installs_from_a_git_url_outside_the_checkout() {
    let lab = Lab::new();
    let url = format!("file://{}", Path::new(ROOT).canonicalize().unwrap().display());
    let mut install = Command::new("cargo");
    install.current_dir(lab.path("")).env("AWS_LC_SYS_NO_JITTER_ENTROPY", "1");
    // The dependencies that are built already are used again.
    install.args([
        "install",
        "--locked",
        "--debug",
        "--root",
        ".",
        "--git",
        &url,
        "hearthd",
        "ctl",
        "--target-dir",
    ]);
    install.arg(Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap());
    // Cargo moves the programs out of that directory, and the other tests need theirs.
    let built = ["hearthd", "ctl"].map(program).map(|path| (path.with_extension("kept"), path));
    built.iter().for_each(|(kept, path)| std::fs::rename(path, kept).unwrap());
    let installed = run(&mut install);
    built.iter().for_each(|(kept, path)| std::fs::rename(kept, path).unwrap());
    installed.succeeds();
    Installed(&lab, &lab.path("bin")).make_cluster();
}
