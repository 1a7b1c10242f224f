//! `ctl apply`, `diff`, `export` and `check`.

mod rights;

use std::fs;
use std::process::Command;

use hearth_pki::{PrivateKey, RecoveryKey};
use serde_json::{Value, json};

use crate::harness::*;

const PAGE: &str = include_str!("../../docs/git.md");
const SLEEP: &str = "command = ['sleep', '1d']\nhealthy_after = '0s'";

impl Lab {
    pub fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
    }

    /// `ACTION KIND NAME` for each change.
    #[track_caller]
    fn changes(&self, words: &str) -> Vec<String> {
        let line = |one: &Value| ["action", "kind", "name"].map(|key| text(&one[key])).join(" ");
        self.json(words)["changes"].as_array().unwrap().iter().map(line).collect()
    }
}

fn host(name: &str, range: &str) -> String {
    let key = PrivateKey::generate().public();
    format!("kind = 'host'\nname = '{name}'\npublic_key = '{key}'\npod_cidrs = ['{range}']\n")
}

#[test]
fn every_kind_is_applied_and_its_export_is_no_change_and_has_no_secret() {
    let (lab, first) = Lab::with_cluster("");
    let worker = lab.worker();
    // The manual's files, by the path in each one's first line.
    for file in blocks(PAGE, "toml").into_iter().filter(|file| file.starts_with("# ")) {
        let file = file
            .replace("shop-1", worker.name())
            .replace("ssh-ed25519 AAAA…", &PrivateKey::generate().public().to_string());
        lab.write(
            &format!("repo/{}", &file.lines().next().unwrap()[2..]),
            &file.replace('…', &"1f".repeat(32)),
        );
    }
    lab.sh("openssl req -x509 -newkey rsa:2048 -nodes -keyout ca.key -subj /CN=vendor -out repo/trust/vendor.pem 2>&1");
    lab.sh("age-keygen -o age.key 2>&1; printf by-age-7c1 | age --armor -r $(age-keygen -y age.key) | sed 's/^/  /' >armored");
    let armored = fs::read_to_string(lab.path("armored")).unwrap();
    lab.write("repo/apps/conf.toml", "this = 'is no document'\r\n");
    lab.write("repo/apps/pin", "by-file-7c1");
    lab.write("repo/.git/x.toml", "[");
    lab.write("repo/apps/app.toml", &format!(
        "name = 'app'\nselector = 'site=lyon'\nhealthy_after = '0s'\n\
         command = ['sh', '-c', 'cd \"$HEARTH_RUN_DIR/secrets\"; echo $(cat a b c); exec sleep 1d']\n\
         files.user = {{ file = 'conf.toml' }}\nsecrets.a = {{ file = 'pin' }}\nsecrets.b = {{ env = 'PIN' }}\n\
         [[override]]\nselector = 'site'\nsecrets.c = {{ age = '''\n{armored}''' }}\n"
    ));
    let ctl = |words: &str| {
        run(lab
            .ctl_command(words)
            .env("PIN", "by-env-7c1")
            .env("S3_SECRET", "of-s3-7c1")
            .env("DB_PASSWORD", "of-db-7c1"))
    };
    assert_mentions(&lab.ctl("check repo").succeeds().stdout, &["12 documents are valid"]);
    lab.ctl("apply repo").fails(
        2,
        &["app.toml:7: b: the variable PIN is not set", "app.toml:10: c: it is encrypted"],
    );
    lab.write("other.key", &RecoveryKey::generate().to_file());
    ctl("apply repo -i other.key").fails(2, &["encrypted to another age key"]);

    let before = lab.audit("");
    let planned = ctl("apply repo -i age.key --dry-run").succeeds().stdout;
    assert_mentions(
        &planned,
        &["would create service app", "app would start on 1 node", "12 changes"],
    );
    assert!(!ctl("diff repo -i age.key").succeeds().stdout.contains("7c1"));
    assert_eq!(
        lab.audit("").iter().filter(|entry| entry.starts_with("owner")).count(),
        before.iter().filter(|entry| entry.starts_with("owner")).count()
    );
    ctl("apply repo -i age.key --wait").succeeds();
    lab.wait_output(&worker, "app", |output| output.contains("by-file-7c1by-env-7c1by-age-7c1"));
    assert_eq!(lab.node(&worker)["labels"], json!({"site": "lyon", "kind": "till"}));
    assert_mentions(
        &lab.audit("").join("\n"),
        &["owner node.label node-2 ok", "owner host.apply edge-7 ok"],
    );
    assert_eq!(ctl("diff repo -i age.key --exit-code --prune").succeeds().stdout, "");

    assert_eq!(lab.json("export --out one")["documents"], 13);
    assert_eq!(lab.json("export --out one")["changed"], false);
    lab.json("export --out two");
    lab.sh("diff -r one two; ! grep -r 7c1 one");
    assert!(
        !lab.ctl("audit").stdout.contains("7c1")
            && !lab.ctl("cluster config").stdout.contains("7c1")
    );
    let applied = lab.json("apply one --prune");
    assert_eq!([&applied["changed"], &applied["unchanged"]], [&json!(false), &json!(13)]);
    let validate = "import glob, json, jsonschema, tomllib
check = jsonschema.Draft7Validator(json.load(open('one/hearth.schema.json')))
check.check_schema(check.schema)
for path in glob.glob('[or][ne]*/**/*.toml', recursive=True):
    assert check.is_valid(tomllib.load(open(path, 'rb'))) != path.endswith('conf.toml'), path
assert not check.is_valid({'kind': 'node', 'name': 'a', 'lables': {}})";
    run(Command::new("/usr/bin/python3").args(["-c", validate]).current_dir(lab.path("")))
        .succeeds();

    // An edit of the export keeps the secrets, and a diff shows no more than that one differs.
    lab.sh("sed -i 's/^a = .*/a = \"new-7c1\"/' one/services/app.toml");
    let diff = lab.ctl("diff one --exit-code").fails(1, &[]).stdout;
    assert_mentions(
        &diff,
        &[
            "--- a/service/app\n+++ b/one/services/app.toml\n@@ ",
            "\n-a = \"(secret)\"\n+a = \"(secret, changed)\"\n b = \"(secret)\"\n",
        ],
    );
    assert_eq!(
        lab.json("apply one --wait")["services"],
        json!([{"name": "app", "starts": 0, "restarts": 1, "reloads": 0, "stops": 0}])
    );
    lab.wait_output(&worker, "app", |output| output.contains("new-7c1by-env-7c1by-age-7c1"));

    lab.ctl("apply one/settings.toml --prune").fails(2, &["This deletes the trust", "--yes"]);
    assert_eq!(
        lab.changes("apply one/settings.toml --prune --kind host,node --yes"),
        ["delete host edge-7"]
    );
    assert_eq!(lab.changes("apply one/settings.toml --prune --yes").len(), 9);
    assert_eq!(lab.json("export --out three")["documents"], 3);
    assert!(worker.file("data/services/app").exists() && first.status()["phase"] == "running");
    lab.ctl("apply two").fails(2, &["app.toml:2: the cluster has no secret a to keep"]);
}

#[test]
fn every_error_has_its_file_and_line_and_nothing_is_changed() {
    let (lab, first) = Lab::with_cluster("");
    lab.write(
        "bad/a.toml",
        "kind = 'offline-policy'\nname = 'X'\nselector = 'a'\nfor = 'long'\nalon = true",
    );
    lab.write("bad/b.toml", "name = 'b'\nselector = ''\ncommand = 'two words'\nbatch = 'x'");
    lab.write("bad/c.toml", "\nkind = 'servce'");
    lab.write("bad/d.toml", &host("d", "10.0.0.0/16"));
    lab.write("bad/e.toml", &host("d", "10.0.1.0/24"));
    let lines = [
        "a.toml:2:",
        "a.toml:4:",
        "a.toml:5: unknown key alon; did you mean alone?",
        "b.toml:3:",
        "b.toml:4:",
        "c.toml:2:",
    ];
    let lines = [
        &lines[..],
        &[
            "e.toml:2: the host d is also at bad/d.toml:2",
            "e.toml:4: the pod CIDR",
            "cannot read absent",
            "9 errors",
        ],
    ]
    .concat();
    for command in ["check", "apply", "diff"] {
        lab.ctl(&format!("{command} bad absent")).fails(2, &lines);
    }
    lab.write("own/a.toml", &format!("name = 'a'\nselector = ''\nfiles.a = {{ file = 'a.toml' }}\nfiles.b = {{ file = 'b.toml' }}\n{SLEEP}"));
    lab.write("own/b.toml", "kind = 'settings'");
    assert_mentions(&lab.ctl("check own").succeeds().stdout, &["2 documents"]);
    fs::create_dir(lab.path("empty")).unwrap();
    lab.ctl("apply empty --prune --yes").fails(2, &["no documents"]);

    lab.json("registration create old");
    lab.write("taken.toml", &host("taken", "10.1.0.0/24"));
    lab.json("apply taken.toml");
    lab.write("late/a.toml", &format!("name = 'fine'\nselector = ''\n{SLEEP}"));
    lab.write("late/b.toml", &format!("name = 'b'\nselector = ''\nartifact = 'absent'\n{SLEEP}"));
    lab.write(
        "late/c.toml",
        &format!("kind = 'node'\nname = '{}'\nroles = []\nlabels.a = 'b'", first.name()),
    );
    lab.write("late/d.toml", "kind = 'node'\nname = 'absent'");
    lab.write("late/e.toml", "kind = 'registration'\nname = 'old'\nroles = ['consensus']");
    lab.write("late/f.toml", &host("f", "10.1.0.0/16"));
    lab.write("late/g.toml", "kind = 'settings'\ndomain = 'other.example'");
    let lines = [
        "b.toml:3: there is no artifact",
        "c.toml:3: without node-1",
        "d.toml:1: there is no node",
        "e.toml:1: the registration old cannot change",
        "f.toml:1: the pod CIDR",
        "g.toml:2: the domain",
    ];
    lab.ctl("apply late").fails(1, &lines);
    assert_eq!(
        [lab.json("service list"), lab.node(&first)["labels"].clone()],
        [json!([]), json!({})]
    );
}

#[test]
fn changes_come_in_an_order_that_works_and_yes_locks_no_node_out() {
    let (lab, first) = Lab::with_cluster("");
    eventually(|| lab.node(&first), |node| node["attested"] == true);
    lab.json("cluster configure --set attestation=enforce");
    lab.write(
        "repo/policy.toml",
        &format!("kind = 'policy'\nname = 'other'\npcrs.7 = '{}'", "1".repeat(64)),
    );
    lab.ctl("apply repo --yes").fails(1, &["policy.toml:1:", "--force"]);
    lab.write("repo/settings.toml", "kind = 'settings'\nattestation = 'report'");
    lab.json("apply repo");
    let actions = lab.audit("");
    let place = |action: &str| {
        actions
            .iter()
            .rposition(|entry| entry.starts_with("owner") && entry.contains(action))
            .unwrap()
    };
    assert!(place("cluster.configure") < place("policy"), "{actions:#?}");

    // Two Hosts swap their ranges, and a third gets another machine.
    let [a, b] =
        [("a", "10.0.1.0/24"), ("b", "10.0.2.0/24")].map(|(name, range)| host(name, range));
    for (a, b) in
        [(a.clone(), b.clone()), (a.replace("10.0.1", "10.0.2"), b.replace("10.0.2", "10.0.1"))]
    {
        [("a", a), ("b", b), ("c", host("c", "10.0.3.0/24"))]
            .iter()
            .for_each(|(name, text)| lab.write(&format!("hosts/{name}.toml"), text));
        assert!(lab.changes("apply hosts --yes").contains(&"create host c".into()));
        assert_eq!(lab.changes("diff hosts"), [""; 0]);
    }

    lab.write("hosts/c.toml", &host("c", "10.0.3.0/24"));
    lab.ctl("apply hosts").fails(2, &["This deletes the host c", "--yes"]);

    lab.write("bad.toml", "name = 'bad'\nselector = ''\ncommand = ['false']");
    lab.ctl("apply bad.toml --wait").fails(1, &["the files are applied, but bad", "halted"]);
    assert_mentions(&lab.ctl("apply bad.toml").succeeds().stderr, &["stays halted"]);
    assert_eq!(lab.audit("").iter().filter(|entry| entry.starts_with("owner service.")).count(), 1);
    assert_eq!(lab.json("top")["rollouts"][0]["state"], "halted");
}

#[test]
fn two_who_apply_at_once_never_make_a_mix() {
    let (lab, _first) = Lab::with_cluster("");
    let mut conflicts = 0;
    for round in 0..4 {
        for (who, number) in
            ["ann", "bob"].into_iter().flat_map(|who| (0..20).map(move |number| (who, number)))
        {
            lab.write(
                &format!("{who}/{number}.toml"),
                &format!("name = 's{number}'\nselector = '{who}{round}'\n{SLEEP}"),
            );
        }
        let ran = std::thread::scope(|threads| {
            let lab = &lab;
            ["ann", "bob"]
                .map(|who| threads.spawn(move || lab.ctl(&format!("-o json apply {who}"))))
                .map(|one| one.join().unwrap())
        });
        let failed: Vec<_> = ran.iter().filter(|ran| ran.code != Some(0)).collect();
        assert!(
            failed.len() < 2 && failed.iter().all(|ran| ran.json()["error"]["code"] == "conflict"),
            "{ran:#?}"
        );
        conflicts += failed.len();
        let differences = ["ann", "bob"].map(|who| lab.changes(&format!("diff {who}")).len());
        assert!(
            differences == [0, 20] || differences == [20, 0],
            "{differences:?} after {conflicts} conflicts"
        );
    }
}

#[test]
fn a_selector_changes_many_nodes() {
    let (lab, _first) = Lab::with_cluster("");
    let [own, other] = lab.two_sites();
    let count = |words: &str| lab.json(&format!("node {words}"))["nodes"].as_array().unwrap().len();
    assert_eq!(
        [
            count("label -l site ring=1 old=x"),
            count("label -l site=a old-"),
            count("role add db -l site=b")
        ],
        [2, 1, 1]
    );
    assert_eq!(
        [&lab.node(&own)["labels"], &lab.node(&other)["roles"]],
        [&json!({"site": "a", "ring": "1"}), &json!(["db"])]
    );
    assert_eq!(
        [count("role remove db -l ring"), count("suspend -l old"), count("resume -l ring")],
        [2, 1, 2]
    );
    lab.add_user("ann", "operator");
    lab.ctl_as("ann", "node label -l !site spare=yes").succeeds();
    lab.ctl("node label -l site=c a=b").fails(1, &["no node"]);
    lab.ctl("node suspend --selector=").fails(2, &["every node"]);
    lab.ctl("node decommission -l site=b").fails(2, &[other.name(), "--yes"]);
    assert_eq!(
        [count("decommission -l site=b --yes"), count("delete -l ring --yes"), lab.nodes().len()],
        [1, 1, 2]
    );
}
