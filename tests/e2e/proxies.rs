//! Reaching a curator through an HTTP proxy, and by a name that has many addresses.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use hearth_launcher::Service;

use crate::harness::*;

/// tinyproxy, on a machine of its own. Returns its address.
fn start_proxy(lab: &Lab, machine: &Host) -> String {
    let (ip, port) = (machine.address().ip(), machine.address().port());
    let settings = format!(
        "Listen {ip}\nBind {ip}\nPort {port}\nBasicAuth shop pass-word\nConnectPort {port}\nLogLevel Connect\n"
    );
    std::fs::write(lab.path("tinyproxy.conf"), settings).unwrap();
    let mut proxy = Command::new("tinyproxy");
    proxy.args(["-d", "-c"]).arg(lab.path("tinyproxy.conf"));
    drop(machine.daemon().start(proxy).unwrap());
    eventually(|| TcpStream::connect(machine.address()).is_ok(), |is_up| *is_up);
    machine.address().to_string()
}

#[test]
fn a_site_whose_only_way_out_is_a_proxy_joins_and_follows_a_rotation() {
    in_own_namespaces(|| {
        let (lab, first) = Lab::with_cluster("");
        let (worker, by_variable, machine) = (lab.host(), lab.host(), lab.host());
        let (proxy, files) =
            (start_proxy(&lab, &machine), [(); 2].map(|()| lab.token_file("--auto-approve")));
        let (url, curator) = (format!("http://shop:pass%2Dword@{proxy}"), first.address().ip());
        // From here on, only the proxy reaches the curator.
        lab.sh(&format!(
            "nft 'add table ip site; add chain ip site out {{ type filter hook output priority 0; }};
                  add rule ip site out ip daddr {curator} tcp dport {} ip saddr != {} tcp flags syn reject'",
            first.address().port(),
            machine.address().ip()
        ));
        let ctl = |words: &str, variables: &[(&str, &str)]| {
            run(lab.ctl_command(words).envs(variables.iter().copied()))
        };
        let through = |words: &str| ctl(words, &[("HTTPS_PROXY", &url)]).succeeds();
        through("node list");
        let fails = |variables: &[(&str, &str)], words: &[&str]| {
            let ran = ctl("node list --timeout 3s", variables);
            assert!(ran.code != Some(0) && !ran.stderr.contains("word@"), "{ran:?}");
            assert_mentions(&ran.stderr, words);
        };
        fails(&[("HTTPS_PROXY", &url), ("NO_PROXY", "example.com,127.0.0.0/8")], &["refused"]);
        fails(
            &[("https_proxy", &proxy), ("HTTPS_PROXY", &url)],
            &["through the proxy", "needs a login"],
        );
        fails(&[("HTTPS_PROXY", &url.replace("pass", "wrong"))], &["refuses the login"]);

        let file = std::fs::read_to_string(&files[0]).unwrap()
            + &format!("\n[network]\nproxy = \"{url}\"\n");
        worker.give_node_file(file.as_bytes()).unwrap();
        let checked = run(lab
            .hearthd(&worker)
            .args(["check", "--machine"])
            .arg(worker.file("boot/node.toml")));
        assert_mentions(&checked.stdout, &["answers, through the proxy http://(hidden)@"]);
        worker.start();
        by_variable.start_with(|run| run.env("HTTPS_PROXY", &url).arg("--config").arg(&files[1]));
        [&worker, &by_variable].into_iter().for_each(Host::wait_well);
        through("node logs node-2");

        // The node file is gone by now, and the successions come through the proxy too.
        eventually(|| worker.file("boot/node.toml").exists(), |exists| !exists);
        worker.kill();
        lab.sh("nft flush ruleset");
        lab.json("ca rotate --compromised --wait --timeout 4m");
        machine.daemon().stop(hearth_launcher::Stop::AtOnce).unwrap();
        worker.start();
        worker.wait_reason(&["through the proxy", "refused"]);
        start_proxy(&lab, &machine);
        worker.wait_well();
        assert!(!worker.log().contains("word@") && !by_variable.log().contains("word@"));
    });
}

#[test]
fn a_proxy_that_intercepts_tls_is_named() {
    let (lab, _first) = Lab::with_cluster("");
    let (machine, inspector) = (lab.host_off(), lab.host_off().address());
    lab.sh("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=inspector -keyout proxy.key -out proxy.pem");
    let (service, mut server) = (Service::new(&lab.path(""), "inspector"), Command::new("openssl"));
    server.current_dir(lab.path("")).args(
        format!("s_server -www -key proxy.key -cert proxy.pem -accept {inspector}").split(' '),
    );
    drop(service.start(server).unwrap());
    eventually(|| TcpStream::connect(inspector).is_ok(), |is_up| *is_up);
    let listener = TcpListener::bind(machine.address()).unwrap();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            let Ok(server) = (&client)
                .write_all(b"HTTP/1.1 200 OK\r\n\r\n")
                .and_then(|()| TcpStream::connect(inspector))
            else {
                continue;
            };
            std::thread::scope(|scope| {
                scope.spawn(|| std::io::copy(&mut &server, &mut &client));
                drop((
                    std::io::copy(&mut &client, &mut &server),
                    server.shutdown(std::net::Shutdown::Both),
                ));
            });
        }
    });
    let worker = lab.host();
    let file = lab.token_file("--auto-approve");
    worker.start_with(|run| {
        run.env("HTTPS_PROXY", machine.address().to_string()).arg("--config").arg(file)
    });
    worker.wait_reason(&["through the proxy", "the proxy intercepts TLS"]);
    service.stop(hearth_launcher::Stop::AtOnce).unwrap();
}

#[test]
fn a_name_may_have_addresses_that_are_dead_silent_or_another_clusters() {
    in_own_namespaces(|| {
        let ((lab, first), (_other_lab, other)) = (Lab::with_cluster(""), Lab::with_cluster(""));
        let (silent, port) = (lab.host_off().address(), first.address().port());
        let _never_answers = TcpListener::bind(silent).unwrap();
        let dead = (1..10)
            .map(|number| format!("fd99::{number}"))
            .chain(["0.0.0.0", "127.9.9.9"].map(String::from));
        let all = dead.chain(
            [silent, other.address(), first.address()].map(|address| address.ip().to_string()),
        );
        let hosts: String = all.map(|ip| format!("{ip} curator.test\n")).collect();
        std::fs::write(lab.path("hosts"), hosts + "0.0.0.0 blocked.test\n").unwrap();
        lab.sh("mount --bind hosts /etc/hosts");
        for _ in 0..5 {
            assert_eq!(
                lab.json(&format!("node list --endpoint curator.test:{port}"))[0]["name"],
                "node-1"
            );
        }
        lab.gives_up(
            &format!("node list --timeout 2s --endpoint blocked.test:{port}"),
            "a filter may block the name",
        );
    });
}
