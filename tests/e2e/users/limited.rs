//! Users who have a selector, and the roles for CI jobs.

use serde_json::{Value, json};

use crate::harness::*;

fn names(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| text(&item["name"])).collect()
}

impl Lab {
    /// A worker at the site `a`, and one at `b`.
    pub fn two_sites(&self) -> [Host; 2] {
        ["a", "b"].map(|site| {
            let host = self.host();
            host.start_from(&self.token_file(&format!("--auto-approve --label site={site}")));
            host.wait_phase("running");
            self.wait_health(&host, "healthy");
            host
        })
    }

    /// `ctl` with only the text of an invitation.
    pub fn job(&self, user: &str, words: &str) -> Ran {
        let invitation = std::fs::read_to_string(self.path(&format!("{user}.toml"))).unwrap();
        std::fs::create_dir_all(self.path("tmp")).unwrap();
        let mut ctl = self.ctl_command(words);
        let ran = run(ctl
            .env_remove("HEARTH_CONFIG_DIR")
            .env("HOME", "/nonexistent")
            .env("TMPDIR", self.path("tmp"))
            .env("HEARTH_INVITATION", invitation));
        assert_eq!(std::fs::read_dir(self.path("tmp")).unwrap().count(), 0);
        ran
    }
}

#[test]
fn an_operator_of_one_site_sees_and_changes_only_that_until_given_more() {
    let (lab, first) = Lab::with_cluster("");
    let [own, other] = lab.two_sites();
    lab.apply("name = 'db'\nselector = 'kind=db'\ncommand = ['sleep', '1d']");
    lab.apply("name = 'all'\nselector = 'site'\ncommand = ['sleep', '1d']");
    lab.ctl("user invite ann --role admin -l site=a --out ann.toml")
        .fails(2, &["takes no selector"]);
    lab.add_user("ann", "operator -l site=a");
    let ann = |words: &str| lab.ctl_as("ann", &format!("{words} -o json"));

    assert_eq!(names(&ann("node list").json()), [own.name()]);
    assert_eq!(names(&ann("service list").json()), ["all"]);
    for words in [
        "top",
        "doctor",
        "audit",
        "cluster status",
        "service list",
        "token list",
        "kubernetes status",
    ] {
        let shown = ann(words).succeeds().stdout;
        assert!(!shown.contains(other.name()) && !shown.contains(first.name()), "{words}: {shown}");
    }
    assert_mentions(&ann("audit").stdout, &[own.name()]);
    for verb in ["logs", "describe", "suspend"] {
        lab.ctl_as("ann", &format!("node {verb} {}", other.name())).fails(1, &["there is no node"]);
    }

    let on_own = |words: &str| lab.ctl_as("ann", &words.replace("OWN", own.name()));
    assert_mentions(&on_own("node label OWN kind=db").succeeds().stderr, &["chooses no service"]);
    assert_eq!(lab.service("db")["nodes"], json!([]));
    on_own("node label OWN kind-").succeeds();
    lab.json(&format!("node label {} ring=1", own.name()));
    for words in [
        "node label OWN site=b",
        "node label OWN site-",
        "node label OWN ring-",
        "node role add db OWN",
        "token create",
        "token create --label site=b",
        "token create --label site=a --label kind=db",
        "token create --label site=a --role db",
        "user list",
    ] {
        on_own(words).fails(1, &["limited to site in (a)"]);
    }
    ann("token create --auto-approve --label site=a --out ann-join.toml").succeeds();
    let new = lab.host();
    new.start_from(&lab.path("ann-join.toml"));
    new.wait_phase("running");
    lab.wait_health(&new, "healthy");
    ann(&format!("node decommission --yes {}", new.name())).succeeds();

    // A watch that is open follows the change.
    let watch = Stream::start(lab.ctl_command("--context ann node list --watch -o json"));
    watch.until(|node| node["name"] == own.name());
    let set = lab.json("user set ann --role viewer -l site=b");
    assert_eq!([&set["changed"], &set["selector"]], [&json!(true), &json!("site in (b)")]);
    watch.until(|node| node["name"] == other.name());
    assert_eq!(names(&ann("node list").json()), [other.name()]);
    lab.ctl_as("ann", &format!("node suspend {}", other.name()))
        .fails(1, &["needs the role operator"]);
    assert_eq!(lab.json("user set ann --role viewer")["changed"], false);
}

#[test]
fn a_deployer_and_a_backup_job_work_from_one_variable() {
    in_own_namespaces(|| {
        let (lab, _first) = Lab::with_cluster("");
        let [own, _other] = lab.two_sites();
        lab.json("user invite ci --role deployer -l site=a --out ci.toml");
        lab.json("user invite nightly --role backup --out nightly.toml");
        lab.sh("printf '#!/bin/sh\\nid -u; id -G; exec sleep 1d\\n' >till; chmod +x till; echo key >private");
        lab.json("artifact push private private");
        lab.apply("name = 'agent'\nselector = 'site=a'\nuser = 'root'\ncommand = ['sleep', '1d']");
        lab.apply("name = 'all'\nselector = 'site'\ncommand = ['sleep', '1d']");
        let apply = |file: &str| {
            let file =
                format!("{file}\nhealthy_after = '0s'\ncommand = ['$(HEARTH_ARTIFACT_DIR)/till']");
            std::fs::write(lab.path("job.toml"), file).unwrap();
            lab.job("ci", "service apply job.toml --wait")
        };

        lab.job("ci", "artifact push till:1 till").succeeds();
        apply("name = 'till'\nselector = 'site=a'\nartifact = 'till:1'").succeeds();
        lab.wait_output(&own, "till", |output| output.contains("65533\n65533\n"));
        assert_eq!(names(&lab.job("ci", "artifact list -o json").json()), ["till:1"]);
        lab.job("ci", "service restart till").succeeds();
        for (keys, words) in [
            ("name = 'x'\nselector = 'site'\nartifact = 'till:1'", "limited to"),
            ("name = 'all'\nselector = 'site=a'\nartifact = 'till:1'", "limited to"),
            ("name = 'agent'\nselector = 'site=a'\nartifact = 'till:1'", "only an admin"),
            (
                "name = 'x'\nselector = 'site=a'\nartifact = 'till:1'\nuser = 'root'",
                "never runs as root",
            ),
            (
                "name = 'x'\nselector = 'site=a'\nartifact = 'till:1'\nuser = 'nobody:disk'",
                "never runs as root",
            ),
            ("name = 'x'\nselector = 'site=a'\nartifact = 'private'", "no artifact private"),
        ] {
            apply(keys).fails(1, &[words]);
        }
        lab.job("ci", "artifact push private private").fails(1, &["another's"]);
        lab.job("ci", "service delete all --yes").fails(1, &["limited to"]);
        lab.job("ci", &format!("node suspend {}", own.name()))
            .fails(1, &["needs the role operator"]);

        lab.job("nightly", "backup create --out nightly.age").succeeds();
        lab.json("backup verify nightly.age");
        lab.job("nightly", "--context default node list")
            .fails(1, &["there is no context default"]);
        lab.job("nightly", "node list").fails(1, &["has the role backup"]);
        lab.ctl_as("x", "login nightly.toml").fails(1, &["is spent"]);
        lab.json("user revoke nightly");
        lab.job("nightly", "backup create --out again.age").fails(1, &["revoked"]);
    });
}

#[test]
fn a_user_has_several_computers_and_leaves_with_their_credentials() {
    let (lab, _first) = Lab::with_cluster("");
    lab.ctl("user invite ann --another-computer --out laptop.toml")
        .fails(1, &["has not logged in"]);
    lab.add_user("ann", "admin");
    lab.json("user invite ann --another-computer --out laptop.toml");
    lab.ctl_as("ann", "node list").succeeds();
    assert_eq!(lab.json("--context laptop login laptop.toml")["role"], "admin");
    assert_eq!(lab.json("user list")[0]["computers"], 2);

    lab.add_user("cat", "viewer");
    let key = hearth_pki::PrivateKey::generate().public();
    std::fs::write(lab.path("host.toml"), format!("[[host]]\nname = 'db'\npublic_key = '{key}'"))
        .unwrap();
    for words in [
        "token create",
        "registration create edge",
        "host apply host.toml",
        "user invite bob --role admin --out bob.toml",
        "user set cat --role admin",
        "user invite cat --another-computer --out cat-2.toml",
    ] {
        lab.ctl_as("laptop", words).succeeds();
    }
    let jwt = lab.json("registration show edge")["token"].clone();
    let revoked = lab.json("user revoke ann --with-credentials");
    let kinds = |field: &str| {
        revoked[field].as_array().unwrap().iter().map(|one| text(&one["kind"])).collect::<Vec<_>>()
    };
    assert_eq!(kinds("ended"), ["invitation", "token", "registration", "host"]);
    // Whom they have promoted is left to an admin's judgement.
    assert_eq!(kinds("credentials"), ["user"]);
    assert_eq!([lab.json("token list"), lab.json("host list")], [json!([]), json!([])]);
    assert_ne!(lab.json("registration show edge")["token"], jwt);
    for file in ["bob.toml", "cat-2.toml"] {
        lab.ctl_as("x", &format!("login {file}")).fails(1, &["revoked"]);
    }

    lab.json("user invite ann --role viewer --out again.toml");
    lab.json("--context new login again.toml");
    for context in ["ann", "laptop"] {
        lab.ctl_as(context, "node list").fails(1, &["revoked"]);
    }
}
