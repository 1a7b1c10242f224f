use hearth_proto::v1::{AttendRequest, RegisterRequest, Report};

use crate::harness::*;

#[test]
fn each_change_and_refusal_is_recorded_once_with_who_and_what() {
    let (lab, first) = Lab::with_cluster("");
    assert_eq!(
        lab.audit("")[0],
        format!("cluster cluster.create {} ok", text(&lab.json("cluster status")["id"]))
    );
    let since = format!("--since {}", jiff::Timestamp::now());
    let follower = Stream::start(lab.ctl_command(&format!("-o json audit --follow {since}")));
    lab.add_user("op", "operator");
    let (host, file) = (lab.host(), lab.token_file(""));
    host.start_from(&file);
    host.wait_phase("awaiting-approval");
    let (token, twice) =
        (Simulated::token_in(&file), |words: &str| [(); 2].map(|()| lab.ctl_as("op", words)));
    twice("node approve node-2");
    host.wait_phase("running");
    twice("node label node-2 zone=a");
    twice("node decommission --yes node-1");
    twice(&format!("token revoke {}", token.expose()));
    twice("registration create edge");
    twice("node approve nobody");
    lab.json("backup create --out backup.age");
    let (id, cluster) = (token.id(), lab.json("cluster status")["id"].clone());
    let expected = [
        "owner user.invite op ok",
        "op user.login op ok",
        &format!("owner token.create {id} ok"),
        "node node.register node-2 ok",
        "op node.approve node-2 ok",
        "node node.commit node-2 ok",
        "op node.label node-2 ok",
        "op node.decommission node-1 refused",
        &format!("op token.revoke {id} ok"),
        "op registration.create edge ok",
        "op registration.show edge ok",
        &format!("owner backup.create {} ok", text(&cluster)),
    ];
    assert_eq!(lab.audit(&since), expected);
    assert!(!lab.ctl("audit").stdout.contains(token.expose()));

    // The same transaction gives both the same revision.
    let entries = first.etcdctl("get --prefix /hearth/ --keys-only");
    let revisions = |prefix: &str| {
        let entries = entries["kvs"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|entry| bytes(&entry["key"]).starts_with(prefix.as_bytes()));
        entries.map(|entry| entry["mod_revision"].clone()).collect::<Vec<_>>()
    };
    for kind in ["users", "tokens", "registrations", "nodes"] {
        assert!(
            revisions(&format!("/hearth/{kind}/"))
                .iter()
                .all(|revision| revisions("/hearth/audit/").contains(revision)),
            "{kind}"
        );
    }

    first.kill();
    first.start();
    lab.json("node label node-1 after=restart");
    let followed = follower.until(|entry| text(&entry["detail"]).contains("after=restart"));
    assert_eq!(serde_json::Value::from(followed), lab.json(&format!("audit {since}")));
    lab.ctl("audit --since yesterday").fails(2, &["2h"]);
}

#[test]
fn refusals_and_retention_are_bounded() {
    let (lab, first) = Lab::with_cluster("");
    let (changes, start) = (lab.audit("").len(), std::time::Instant::now());
    for _ in 0..100 {
        block_on(Simulated::new(&lab, &first).present("guess0.0000000000000000")).unwrap_err();
    }
    let refusals = lab.audit("").len() - changes;
    assert!((30..=31 + start.elapsed().as_secs() as usize / 6).contains(&refusals), "{refusals}");

    lab.json("cluster configure --set audit_count=10");
    for round in 0..12 {
        lab.json(&format!("node label node-1 round={round}"));
    }
    let kept = eventually(|| lab.audit(""), |entries| entries.len() == 11);
    assert!(
        kept[0].ends_with("refused") && kept[1..].iter().all(|line| line.contains("node.label")),
        "{kept:?}"
    );
    lab.json("cluster configure --set audit_retention=1s");
    eventually(|| lab.audit(""), Vec::is_empty);
}

#[test]
fn a_nodes_text_makes_no_escape_and_no_line_of_its_own() {
    const EVIL: &str = "x\x1b[2J\u{9b}31m\r\nFORGED\u{202e}\u{2028}";
    let lab = Lab::new();
    let (first, file) = (lab.host(), lab.init(""));
    first.start_with(|run| run.args(["--log-level", "trace", "--config"]).arg(file));
    lab.take_ownership(&first);
    let token = Simulated::token_in(&lab.token_file("--auto-approve"));
    let shown = block_on(async {
        let node = Simulated::new(&lab, &first);
        let fine = node.request(&token);
        for request in [
            RegisterRequest { name: EVIL.into(), ..fine.clone() },
            RegisterRequest { address: EVIL.into(), ..fine.clone() },
            RegisterRequest { labels: [(EVIL.into(), EVIL.into())].into(), ..fine.clone() },
            RegisterRequest { tpm_usage: EVIL.into(), ..fine.clone() },
            RegisterRequest { token: EVIL.into(), ..fine },
        ] {
            node.send(request).await.unwrap_err();
        }
        let client = lab.client(&first, Some(node.enrol(&lab).await));
        let report = Report {
            address: "127.0.0.1:1".into(),
            version: EVIL.into(),
            reason: EVIL.into(),
            recovery_key: EVIL.into(),
            ..Default::default()
        };
        let attend = client.call("Attend", |curator| {
            use tokio_stream::StreamExt;
            let reports =
                tokio_stream::once(AttendRequest { report: Some(report.clone()), answer: None })
                    .chain(tokio_stream::pending());
            async move { curator.presence().attend(reports).await }
        });
        let mut assignments = attend.await.unwrap();
        client.next(&mut assignments).await.unwrap();
        ["node list", "node describe simulated", "-o json node list", "audit", "cluster status"]
            .map(|words| lab.ctl(words).succeeds().stdout)
    });
    assert!(shown[..3].iter().all(|text| text.contains("FORGED")), "{shown:?}");
    for text in shown.into_iter().chain([first.log()]) {
        assert!(
            !text.contains(['\x1b', '\u{9b}', '\r', '\u{202e}', '\u{2028}'])
                && !text.contains("\nFORGED"),
            "{text:?}"
        );
    }
}
