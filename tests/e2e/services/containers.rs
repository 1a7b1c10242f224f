//! OCI images, made by umoci and skopeo and run by crun; and the manual's chain of shops. They need root.

use std::fs;
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use hearth_launcher::{Service, Stop};

use crate::harness::*;

const SHOPS: &str = include_str!("../../../docs/shops.md");

/// The layout `images` with the tag `base`: BusyBox, and a user `till`.
fn make_base(lab: &Lab) {
    lab.sh(r#"umoci init --layout images; umoci new --image images:base; umoci unpack --image images:base bundle
        cd bundle/rootfs; mkdir -p usr/bin etc old; ln -s usr/bin bin; cp /bin/busybox usr/bin
        for name in $(/bin/busybox --list); do [ -e "bin/$name" ] || ln -s /usr/bin/busybox "bin/$name"; done
        echo 'till:x:1234:99::/old:/bin/sh' >etc/passwd; echo gone >old/file; echo text >etc/one; ln etc/one etc/two
        chown 1234 old; cd ../..; umoci repack --refresh-bundle --image images:base bundle"#,
    );
}

#[test]
fn an_image_comes_from_a_registry_and_runs_with_its_own_settings() {
    in_own_namespaces(|| {
        let (lab, first) = Lab::with_cluster("");
        let (unprivileged, file) = (lab.host(), lab.token_file("--auto-approve"));
        let mut command = unprivileged.run();
        command.arg("--config").arg(file);
        drop(
            unprivileged
                .spawn(wrapped(&command, &["unshare", "--map-user=1000", "--map-group=1000"])),
        );
        unprivileged.wait_phase("running");
        make_base(&lab);
        let script = r#"trap 'echo reloaded' USR1; trap 'echo stopped; exit' INT
            echo "$0 $(id -u):$(id -g) $PWD $COLOUR $SIZE [$(ls)] $(stat -c %h /etc/two) $(cat $HEARTH_RUN_DIR/secrets/pin)"
            touch scratch $HEARTH_DATA_DIR/kept; while :; do sleep 0.1; done"#;
        fs::write(lab.path("bundle/rootfs/usr/bin/start"), script).unwrap();
        lab.sh("rm bundle/rootfs/old/file; umoci repack --image images:app bundle
            umoci config --image images:app --config.entrypoint sh --config.cmd /bin/start --config.user till \
                --config.env COLOUR=red --config.env SIZE=small --config.workingdir /old --config.stopsignal SIGINT
            umoci config --image images:app --tag foreign --architecture s390x
            skopeo copy -q oci:images:app oci-archive:app.tar; gzip -k app.tar");

        let address = format!("{}:5000", first.address().ip());
        let password = "ann:$2b$04$YDrS5ZW3Oj9fFjoC.bS4K.UxbouqOsaj1BbsOxQWgiETcRpQxMq0y";
        fs::write(lab.path("passwords"), password).unwrap();
        let settings = format!(
            "version: 0.1\nhttp: {{addr: '{address}'}}\nstorage: {{filesystem: {{rootdirectory: store}}}}\nauth: {{htpasswd: {{realm: test, path: passwords}}}}"
        );
        fs::write(lab.path("registry.yml"), settings).unwrap();
        let (registry, mut serve) =
            (Service::new(&lab.path(""), "registry"), Command::new("docker-registry"));
        serve.args(["serve", "registry.yml"]).current_dir(lab.path(""));
        drop(registry.start(serve).unwrap());
        eventually(|| TcpStream::connect(&address).is_ok(), |is_up| *is_up);
        lab.sh(&format!("export REGISTRY_AUTH_FILE=login.json; skopeo login --tls-verify=false -u ann -p secret {address}
            skopeo copy -q --dest-tls-verify=false oci:images:app docker://{address}/app:1"));
        let pull = |login: &str| {
            run(lab
                .ctl_command(&format!("-o json artifact push app docker://{address}/app:1"))
                .env("REGISTRY_AUTH_FILE", lab.path(login)))
        };
        pull("absent.json").fails(1, &["authentication required", "skopeo login"]);
        pull("login.json").succeeds();
        registry.stop(Stop::AtOnce).unwrap();
        for source in ["app.tar", "app.tar.gz", "images --tag app"] {
            assert_eq!(
                lab.json(&format!("artifact push app {source}"))["changed"],
                false,
                "{source}"
            );
        }
        lab.ctl("artifact push other images").fails(2, &["--tag with one of: app, base, foreign"]);
        lab.json("artifact push foreign images --tag foreign");

        let file = |image: &str, pin: &str| {
            let file = format!("name = 'app'\nselector = ''\n{image}\nreload_signal = 'USR1'\nhealthy_after = '0s'
                environment = {{ SIZE = 'large' }}\nsecrets = {{ pin = '{pin}' }}\nprobe = {{ command = ['test', '-e', 'scratch'], grace = '1h' }}");
            fs::write(lab.path("app.toml"), file).unwrap();
            lab.ctl("service apply app.toml --wait")
        };
        file("artifact = 'app'\ncommand = ['a']", "1").fails(2, &["name it with `image`"]);
        file("image = 'foreign'", "1").fails(1, &["the image is for s390x"]);
        file("image = 'app'", "1").succeeds();
        file("image = 'app'", "2").succeeds();
        lab.json("service restart app --wait");
        for host in [&first, &unprivileged] {
            let output = lab.wait_output(host, "app", |output| {
                output.contains("/bin/start 1234:99 /old red large [] 2 2")
            });
            assert_mentions(&output, &["large [] 2 1", "reloaded\n", "stopped\n"]);
            assert!(host.file("data/services/app/kept").exists());
        }

        // Root in a container must not have the daemon write to the machine's own files.
        let outside = lab.path("outside");
        fs::create_dir(&outside).unwrap();
        let script = format!(
            "trap : USR1; cd /hearth/run; mv secrets old; ln -s \"{}\" secrets; echo linked; while :; do sleep 0.1; done",
            outside.display()
        );
        let linking = format!(
            "image = 'app'\nuser = 'root'\nstop_timeout = '0s'\ncommand = ['sh', '-c', 'touch scratch; {script}']"
        );
        lab.json("node suspend node-2");
        file(&linking, "3").succeeds();
        lab.wait_output(&first, "app", |output| output.contains("linked"));
        drop(file(&linking, "4"));
        lab.wait_output(&first, "app", |output| output.contains("cannot open secrets"));
        assert_eq!(files_under(&outside), [""; 0].map(PathBuf::from));
    });
}

#[test]
fn the_chain_of_shops_catches_a_bad_release_and_opens_with_no_uplink() {
    in_own_namespaces(|| {
        let (lab, [member, hosts @ ..]) = Lab::with_members::<5>(1, "");
        make_base(&lab);
        // The manual's application is not the test's to choose, so it gets one of psql and BusyBox's web server.
        let programs = lab.sh("ls -d /usr/lib/postgresql/*/bin | tail -n 1");
        lab.sh(&format!(
                r#"cd bundle/rootfs; cp {0}/psql usr/bin; mkdir -p www/cgi-bin
            ldd {0}/psql | grep -o '/[^ ]*' | xargs cp -L --parents -t .
            cat >www/cgi-bin/ready <<'END'
#!/bin/sh
answer=$(PGPASSWORD=$(cat $HEARTH_RUN_DIR/secrets/password) psql -At -c 'select ssl from pg_stat_ssl where pid = pg_backend_pid()') &&
    printf '\n%s' "$SHOP $answer" || printf 'Status: 503 No database\n\n'
END
            chmod +x www/cgi-bin/ready; cd ../..; umoci repack --image images:1.4 bundle
            umoci config --image images:1.4 --config.user till --config.cmd sh --config.cmd -c \
                --config.cmd 'trap exit TERM; httpd -f -h /www -p $LISTEN & wait'
            umoci config --image images:1.4 --tag 1.5 --config.cmd sh --config.cmd -c --config.cmd 'trap exit TERM; sleep 1d & wait'
            for tag in 1.4 1.5; do skopeo copy -q oci:images:$tag oci-archive:till-$tag.tar; done
            echo first >utrecht.password; echo second >delft.password"#,
                programs.trim()
            ),
        );
        for (name, file) in ["db.toml", "till.toml"].into_iter().zip(blocks(SHOPS, "toml")) {
            fs::write(lab.path(name), file.replace("/usr/lib/postgresql/15/bin", programs.trim()))
                .unwrap();
        }
        let follow = |block: usize| {
            let commands = blocks(SHOPS, "sh")[block].lines().map(|line| {
                match line.split('#').next().unwrap().strip_prefix("ctl ") {
                    Some(words) => lab.ctl(words),
                    None => run(Command::new("sh").args(["-ec", line]).current_dir(lab.path(""))),
                }
            });
            commands.collect::<Vec<_>>()
        };
        let tills = [(&hosts[1], "utrecht t"), (&hosts[3], "delft t")];
        let wait_open = |(host, answer): (&Host, &str)| {
            let url = format!("http://{}:8080/cgi-bin/ready", host.address().ip());
            eventually(
                || run(Command::new("curl").args(["-qs", "--noproxy", "*", &url])).stdout,
                |seen| seen == answer,
            );
        };
        [0, 1].into_iter().flat_map(follow).for_each(|ran| drop(ran.succeeds()));
        tills.into_iter().for_each(wait_open);

        let [pushed, edited, applied, shown] = follow(2).try_into().unwrap();
        [pushed, edited].into_iter().for_each(|ran| drop(ran.succeeds()));
        applied.fails(1, &["node-3", "Connection refused", "go back to revision 1"]);
        assert_mentions(&shown.succeeds().stdout, &["rolled-back"]);
        lab.wait_placements("till", &["node-3 running 1", "node-5 running 1"]);
        assert_eq!(hosts[3].log().matches("till: starting").count(), 1);

        follow(3).into_iter().for_each(|ran| drop(ran.succeeds()));
        eventually(
            || lab.json("offline list").to_string(),
            |list| list.matches("\"ready\":true").count() == 4,
        );
        hosts.iter().chain([&member]).for_each(Host::cut_power);
        hosts.iter().for_each(Host::start);
        tills.into_iter().for_each(wait_open);
        member.start();
        eventually(|| lab.audit("").concat(), |log| log.matches("offline.open").count() == 4);
    });
}
