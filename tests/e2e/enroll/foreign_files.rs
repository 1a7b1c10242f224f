//! Machines that already have files of Hearth's, from their owner or from a package.

use serde_json::json;

use crate::harness::*;

/// As a person might save it on another system. A shell would fail on it, and run `touch`.
const SETTINGS: &str =
    "# mine\r\nHEARTH_STATE_DIR=/var/lib/node 2\r\nNOTE=$(touch /run/executed) it's\r\n";

/// The machines share `/usr`, so the package goes into directories that this one mounts for itself.
const INSTALL_PACKAGE: &str = r#"
    mount -t tmpfs tmpfs /usr/local/sbin
    mount -t tmpfs tmpfs /usr/local/lib
    mkdir -p /var/lib/dpkg /run/deb/DEBIAN /run/deb/usr/local/sbin /run/deb/usr/local/lib/systemd/system
    cd /run/deb
    printf 'Package: hearthd\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: a\n' >DEBIAN/control
    printf '#!/bin/sh\nexec /var/lib/build "$@"\n' | install /dev/stdin usr/local/sbin/hearthd
    printf '[Service]\nEnvironmentFile=-/etc/default/hearthd\nExecStart=/usr/local/sbin/hearthd run\n' \
        >usr/local/lib/systemd/system/hearthd.service
    dpkg-deb --build . /run/package.deb
    dpkg --install /run/package.deb
    cd /; rm -r /run/deb"#;

#[test]
fn settings_are_read_as_systemd_does_and_a_packaged_program_is_used() {
    in_own_namespaces(|| {
        let lab = Lab::new();
        let server = lab.server(2, "box");
        let refused = |flags: &str, parts: &[&str]| {
            drop(run(&mut lab.enroll(&format!("root@10.9.0.2 {flags}"))).fails(1, parts));
        };
        let write = |path: &str, text: &str| {
            server.sh(&format!("cat >{path} <<'END'\n{text}END")).succeeds();
        };
        write("/etc/default/hearthd", "export HEARTH_STATE_DIR=/srv\n");
        refused("--build-host", &["/etc/default/hearthd", "systemd ignores line 1"]);
        write("/etc/mine", SETTINGS);
        server.sh("chmod 640 /etc/mine; ln -sf ../mine /etc/default/hearthd").succeeds();

        // The program comes by `enroll`, and a package is then installed behind it.
        run(&mut lab.enroll("root@10.9.0.2 --build-host")).succeeds();
        server.sh(INSTALL_PACKAGE).succeeds();
        refused("--bootstrap", &["a package has installed", "rm /usr/local/bin/hearthd"]);
        server.sh("mv /usr/local/bin/hearthd /var/lib/build").succeeds();
        let chosen = format!("--bootstrap --hearthd {}", program("hearthd").display());
        refused(&chosen, &["/usr/local/sbin/hearthd", "is not replaced"]);

        let enroll =
            || run(&mut lab.enroll("-o json root@10.9.0.2 --bootstrap --name first")).succeeds();
        let made = enroll();
        assert_mentions(&made.stderr, &["using the machine's own /usr/local/sbin/hearthd"]);
        assert_eq!(made.json()["nodes"][0]["name"], "first");
        assert_eq!(enroll().json()["changed"], json!(false));
        assert!(server.files().iter().all(|file| file.starts_with("/var/lib/dpkg/")));
        server
            .sh("test -e '/var/lib/node 2/boot/sealed'; test ! -e /run/executed; test -L /etc/default/hearthd")
            .succeeds();
        assert_eq!(
            server.sh("dpkg --verify hearthd; stat -c %a /etc/mine; cat /etc/mine").stdout,
            format!("640\n{SETTINGS}HEARTH_NAME=\"first\"\r\n")
        );
    });
}
