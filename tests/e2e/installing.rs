//! The packages, the unit, and the reference of commands.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use crate::harness::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

#[test]
fn the_packages_have_all_that_a_demo_cluster_needs() {
    let crate::demo::Demo(lab) = &crate::demo::Demo(Lab::new());
    let mut pack = Command::new(format!("{ROOT}/packaging/deb.sh"));
    pack.arg(program("ctl").parent().unwrap()).arg(lab.path("debs")).env("DEB_COMPRESSION", "none");
    let (packages, mut fields) = (run(&mut pack).succeeds().stdout, String::new());
    for package in packages.lines() {
        run(Command::new("dpkg-deb").args(["--extract", package]).arg(lab.path("root"))).succeeds();
        fields += &run(Command::new("dpkg-deb").args(["--field", package])).succeeds().stdout;
    }
    assert_mentions(&fields, &["libtss2-esys", "libtss2-tcti-device0", "etcd-server", "swtpm"]);
    assert!(!fields.split("Package: hearth-ctl").nth(1).unwrap().contains("libtss2-esys"));
    for file in [
        "lib/systemd/system/hearthd.service",
        "usr/share/man/man1/hearthd-run.1.gz",
        "usr/share/man/man1/ctl-service-apply.1.gz",
        "usr/share/bash-completion/completions/ctl",
        "usr/share/zsh/vendor-completions/_hearthd",
        "usr/share/hearth/alerts.yml",
    ] {
        assert!(lab.path("root").join(file).metadata().unwrap().len() > 100, "{file}");
    }

    let installed = |name: &str, words: &str| {
        let (model, mut command) =
            (lab.ctl_command(""), Command::new(lab.path("root/usr/bin").join(name)));
        command.env_clear().envs(model.get_envs().filter_map(|(name, value)| Some((name, value?))));
        run(command.args(words.split(' ')).current_dir(lab.path(""))).succeeds().stdout
    };
    for name in ["ctl", "hearthd"] {
        assert_eq!(installed(name, "--version"), format!("{name} {}\n", env!("CARGO_PKG_VERSION")));
    }
    assert_mentions(
        &installed("ctl", "dev up --nodes 1 --dir demo --timeout 90s"),
        &["node-1", "healthy"],
    );
    assert!(
        processes_in(&lab.path("demo")).iter().any(|line| line.contains("root/usr/bin/hearthd"))
    );
}

#[test]
fn the_daemon_tells_systemd_that_it_is_ready_and_feeds_its_watchdog() {
    let lab = Lab::new();
    let (host, file, socket) = (lab.host(), lab.init(""), lab.path("notify"));
    let systemd = UnixDatagram::bind(&socket).unwrap();
    systemd.set_read_timeout(Some(crate::PATIENCE)).unwrap();
    let mut command = host.run();
    command.arg("--config").arg(file).env("NOTIFY_SOCKET", socket).env("WATCHDOG_USEC", "200000");
    drop(host.spawn(wrapped(&command, &["sh", "-c", r#"WATCHDOG_PID=$$ exec "$@""#, "-"])));
    let mut heard = String::new();
    let listen = || {
        let mut message = [0; 4096];
        let length = systemd.recv(&mut message).unwrap();
        heard += &String::from_utf8_lossy(&message[..length]);
        heard.clone()
    };
    eventually(listen, |heard| {
        heard.contains("READY=1\nSTATUS=running") && heard.matches("WATCHDOG=1").count() > 2
    });
}

#[test]
fn the_reference_has_every_command_and_flag_as_they_are() {
    let path = format!("{ROOT}/docs/reference.md");
    let page = fs::read_to_string(&path).unwrap();
    let manual =
        |name| run(Command::new(program(name)).env_clear().arg("manual")).succeeds().stdout;
    let current = format!(
        "{}\n{}\n{}",
        &page[..page.find("\n## ").unwrap()],
        manual("hearthd"),
        manual("ctl")
    );
    if std::env::var_os("REWRITE_REFERENCE").is_some() {
        fs::write(&path, &current).unwrap();
    }
    assert!(
        page == current,
        "docs/reference.md is out of date; run `REWRITE_REFERENCE=1 ./dev test reference`"
    );
}
