//! Single sign-on, against a real provider.

mod provider;

use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use data_encoding::BASE64URL_NOPAD;
use hearth_pki::Certificate;
use jiff::Timestamp;
use serde_json::{Value, json};

use self::provider::Provider;
use crate::harness::*;

#[test]
fn a_person_logs_in_with_a_code_and_each_renewal_asks_the_provider() {
    let (lab, first) = Lab::with_cluster("");
    let (mut provider, login) = (Provider::with_tls(&lab), login_words(&lab, &first));
    lab.ctl_as("ann", &login).fails(1, &["no single sign-on"]);
    turn_on(&lab, &provider);
    lab.ctl_as("ann", &login).fails(1, &["unknown CA", "oidc_ca"]);
    let ca = std::fs::read_to_string(lab.path("provider-ca.pem")).unwrap();
    run(lab.ctl_command("cluster configure --set").arg(format!("oidc_ca={ca}"))).succeeds();
    lab.json("group grant staff --role viewer");

    let in_groups =
        |groups: Value| json!(["set", "7", {"email": "Ann@example.com", "groups": groups}]);
    provider.call(in_groups(json!(["ops", "staff", "choir"])));
    let ann = provider.confirm(lab.ctl_command(&format!("--context ann -o json {login}")), "7");
    assert_eq!([&ann["name"], &ann["role"]], ["ann@example.com", "operator"]);
    let token = lab.json("--context ann token create");
    let entry = format!("ann@example.com token.create {} ok", text(&token["id"]));
    assert!(lab.audit("").contains(&entry));
    let saved = lab.path("contexts/ann/sso.json");
    assert_eq!(saved.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    // With no certificate, the next command renews. This provider ends a login whose refresh token is used twice.
    let drop_certificate = || lab.sh("rm -f contexts/ann/client.pem");
    drop_certificate();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| lab.json("--context ann node list"));
        }
    });
    provider.call(json!(["rotate", "ES256"]));
    provider.call(in_groups(json!(["staff"])));
    drop_certificate();
    assert_eq!(role_of(&lab, "ann"), "viewer");

    provider.call(json!(["stop"]));
    assert_eq!(role_of(&lab, "ann"), "viewer");
    drop_certificate();
    lab.ctl_as("ann", "node list").fails(1, &["identity provider", &provider.issuer, "refused"]);
    lab.sh("rm contexts/default/client.pem");
    lab.add_user("invited", "viewer");
    provider.call(json!(["start"]));

    // From here on, her certificate expires by itself.
    lab.json("cluster configure --set oidc_certificate_lifetime=5s");
    eventually(|| lab.ctl_as("ann", "node list"), |ran| ran.code == Some(0));
    provider.call(json!(["set", "7", null]));
    eventually(|| lab.ctl_as("ann", "node list"), |ran| ran.code != Some(0))
        .fails(1, &["has ended this login"]);
}

#[test]
fn only_a_current_token_from_the_provider_for_this_cluster_gets_a_certificate() {
    let (lab, first) = Lab::with_cluster("");
    let (mut provider, login) = (Provider::plain(), login_words(&lab, &first));
    turn_on(&lab, &provider);
    let log_in = |token: &str| log_in(&lab, &login, "job", token);
    let now = Timestamp::now().as_second();
    for (changes, cause) in [
        (json!({"aud": "wiki"}), "audience [wiki]"),
        (json!({"iss": "https://other.example"}), "issuer https://other.example"),
        (json!({"exp": now - 1}), "expired"),
        (json!({"iat": now - 900}), "older than 15m"),
        (json!({"groups": ["choir"]}), "no group of job@sso (choir)"),
        (json!({"groups": null}), "oidc_groups_claim"),
    ] {
        log_in(&provider.token(changes)).fails(1, &[cause]);
    }
    let good = provider.token(json!({"iat": now - 60}));
    let claims = good.split('.').nth(1).unwrap();
    for algorithm in ["none", "HS256"] {
        let header = BASE64URL_NOPAD.encode(json!({"alg": algorithm}).to_string().as_bytes());
        log_in(&format!("{header}.{claims}.")).fails(1, &["algorithm", algorithm]);
    }
    log_in(&format!("{good} {good}")).fails(2, &["one ID token"]);
    assert!(!lab.ctl(&format!("--context job {login} --id-token {good}")).stderr.contains(claims));
    assert_eq!(lab.json("user list"), json!([]));

    // However late a token is shown, its certificate ends at the same time.
    log_in(&format!("\u{feff}{good}\r\n\r\n")).succeeds();
    let pem = std::fs::read(lab.path("contexts/job/client.pem")).unwrap();
    let validity = Certificate::all_from_pem(&pem).unwrap()[0].claims().unwrap().validity;
    assert_eq!(validity.expires.as_second(), now - 60 + 900);

    // A renewal reads the file again.
    provider.call(json!(["rotate", "RS256"]));
    std::fs::write(lab.path("job.jwt"), provider.token(json!({}))).unwrap();
    lab.sh("rm contexts/job/client.pem");
    assert_eq!(role_of(&lab, "job"), "operator");

    // The old key is withdrawn, and a crowd of callers who have it causes a fetch only every 5 s.
    let (start, before) = (Instant::now(), provider.call(json!(["fetches"])).as_u64().unwrap());
    std::thread::scope(|scope| {
        for number in 0..6 {
            let (lab, login, good) = (&lab, &login, &good);
            scope.spawn(move || {
                self::log_in(lab, login, &format!("c{number}"), good).fails(1, &["present keys"])
            });
        }
    });
    let fetches = provider.call(json!(["fetches"])).as_u64().unwrap() - before;
    assert!(fetches <= 1 + start.elapsed().as_secs() / 5, "{fetches}");

    provider.call(json!(["rotate", "ES256"]));
    provider.call(json!(["stop"]));
    std::fs::write(lab.path("job.jwt"), provider.token(json!({}))).unwrap();
    let words = format!("--context job --timeout 3s {login} --id-token job.jwt");
    lab.gives_up(&words, "the curator cannot use the identity provider");
    assert!(!format!("{}{}", first.log(), lab.json("audit")).contains(claims));
}

#[test]
fn rights_follow_the_present_grants_and_a_revocation_outlasts_the_name() {
    let (lab, first) = Lab::with_cluster("");
    let (mut provider, login) = (Provider::plain(), login_words(&lab, &first));
    turn_on(&lab, &provider);
    let mut log_in = |context: &str, claims| log_in(&lab, &login, context, &provider.token(claims));
    let follow = |context: &str| {
        let stream =
            Stream::start(lab.ctl_command(&format!("--context {context} -o json audit --follow")));
        stream.until(|entry| entry["action"] == "user.login");
        stream
    };
    let is_error = |item: &Value| item["error"].is_object();

    // Two grants do not add up to an operator of everything.
    lab.json("group grant /shops/lyon --role operator -l site=lyon");
    lab.json("group grant staff --role viewer");
    log_in(
        "bob",
        json!({"sub": "1", "preferred_username": "owner", "groups": ["staff", "/shops/lyon"]}),
    )
    .succeeds();
    let status = lab.json("--context bob cluster status");
    assert_eq!([&status["user"], &status["user_selector"]], ["owner@sso", "site in (lyon)"]);
    lab.ctl_as("bob", "token create").fails(1, &["limited to site in (lyon)"]);
    lab.ctl_as("bob", "group grant staff --role admin").fails(1, &["needs the role admin"]);
    lab.json("group revoke /shops/lyon");
    assert_eq!(role_of(&lab, "bob"), "viewer");
    let stream = follow("bob");
    lab.json("group revoke staff");
    stream.until(is_error);
    assert_eq!(lab.json("user list")[0]["state"], "no-grant");

    lab.json("group grant admins --role admin");
    let ann = |email: &str| json!({"sub": "2", "email": email, "groups": "admins"});
    log_in("ann", ann("ann@example.com")).succeeds();
    let namesake = log_in("other", json!({"sub": "3", "email": "ann@example.com"})).succeeds();
    assert_mentions(&namesake.stdout, &["ann@example.com~"]);
    lab.ctl("user invite eve@example.com --role admin --out eve.toml").fails(2, &["has no @"]);
    lab.json("--context ann token create");
    lab.json("--context ann group grant friends --role admin");
    let stream = follow("ann");
    let revoked = lab.json("user revoke ann@example.com --with-credentials");
    stream.until(is_error);
    assert_eq!(revoked["ended"][0]["kind"], "token");
    assert_eq!(revoked["credentials"][0]["command"], "ctl group revoke friends");
    log_in("ann", ann("renamed@example.com")).fails(1, &["ann@example.com was revoked"]);
    lab.json("user readmit ann@example.com");
    assert_eq!(role_of(&lab, "ann"), "admin");
    assert_mentions(&lab.ctl("doctor").stdout, &["ctl group revoke friends"]);
    lab.json("user credentials ann@example.com --keep");
    assert!(!lab.ctl("doctor").stdout.contains("friends"));

    // A token from before a change of groups does not bring the old groups back.
    let earlier = Timestamp::now().as_second() - 30;
    lab.copy_context("other", "copy", "ca.pem client.key client.pem context.json");
    log_in("other", json!({"sub": "3", "groups": "admins"})).succeeds();
    lab.ctl_as("copy", "node list").fails(1, &[]);
    log_in("copy", json!({"sub": "3", "iat": earlier})).fails(1, &["have changed since"]);

    // A login that is refused for want of a group ends the earlier certificates too.
    let (job, now) = (json!({"sub": "4", "groups": "admins"}), Timestamp::now().as_second());
    log_in("job", job).succeeds();
    log_in("late", json!({"sub": "4", "groups": "choir", "iat": now + 5})).fails(1, &["no group"]);
    lab.ctl_as("job", "node list").fails(1, &[]);

    lab.json("context use other");
    assert_eq!(lab.json("login --sso --id-token other.jwt")["context"], "other");
    lab.json("context use default");

    let stream = follow("other");
    lab.json("cluster configure --set oidc_issuer=");
    stream.until(is_error);
    lab.ctl_as("other", "node list").fails(1, &["no single sign-on"]);
}

/// Also makes the group `ops` operators.
fn turn_on(lab: &Lab, provider: &Provider) {
    lab.json(&format!(
        "cluster configure --set oidc_issuer={} oidc_client_id=hearth",
        provider.issuer
    ));
    lab.json("group grant ops --role operator");
}

fn login_words(lab: &Lab, member: &Host) -> String {
    let status = lab.json("cluster status");
    format!("login --sso --endpoint {} --ca-pin {}", member.address(), text(&status["ca_pin"]))
}

/// Logs in as a job does, with the file `CONTEXT.jwt`.
fn log_in(lab: &Lab, login: &str, context: &str, token: &str) -> Ran {
    std::fs::write(lab.path(&format!("{context}.jwt")), token).unwrap();
    lab.ctl_as(context, &format!("{login} --id-token {context}.jwt"))
}

fn role_of(lab: &Lab, context: &str) -> Value {
    lab.json(&format!("--context {context} cluster status"))["user_role"].clone()
}
