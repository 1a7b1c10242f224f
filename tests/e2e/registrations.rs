use std::process::Command;

use hearth_model::Reason;
use hearth_pki::PrivateKey;
use serde_json::{Value, json};

use crate::harness::*;

const VERIFY: &str = "
import json, sys, jwt
token, key, audience = sys.argv[1:]
print(json.dumps(jwt.decode(token, key, ['EdDSA'], audience=audience, issuer='spiffe://hearth.internal', leeway=60)))";
const SIGN: &str = "
import json, sys, jwt
claims, algorithm, key = sys.argv[1:]
print(jwt.encode(json.loads(claims), key or None, algorithm, {'kid': 'edge'}))";

#[test]
fn pyjwt_verifies_the_jwt_and_curl_fetches_a_file_that_enrols_a_machine() {
    let (lab, first) = Lab::with_cluster("");
    let made = lab.json("registration create edge --duration 1h --auto-approve --label site=shop");
    let uri = format!("https://hearth.internal:{}/registrations/edge", first.address().port());
    assert_eq!(
        (text(&made["uri"]), text(&made["ca_cert"])),
        (&*uri, &*std::fs::read_to_string(lab.context_file("ca.pem")).unwrap())
    );
    let claims = verify(&made);
    assert_eq!((&claims["sub"], &claims["nbf"]), (&json!(uri), &claims["iat"]));
    assert_eq!(claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap(), 3600);

    let again = lab.ctl("-o json registration create edge --out edge.toml").succeeds();
    assert_mentions(&again.stderr, &["other settings"]);
    assert_eq!((&again.json()["changed"], &again.json()["token"]), (&json!(false), &made["token"]));
    let shown = lab.ctl("registration show edge").succeeds().stdout;
    for version in ["--http1.1", "--http2", "--no-alpn"] {
        let line = format!("{} {version}", shown.lines().last().unwrap());
        let fetched = run(Command::new("sh").args(["-c", &line])).succeeds().stdout;
        assert_eq!(fetched, std::fs::read_to_string(lab.path("edge.toml")).unwrap());
    }
    let host = lab.host();
    host.start_from(&lab.path("edge.toml"));
    host.wait_phase("running");
    let node = lab.node(&host);
    assert_eq!(
        (&node["labels"], &node["registration"]),
        (&json!({"site": "shop"}), &json!("edge"))
    );
    let signature = text(&made["token"]).rsplit('.').next().unwrap();
    for shown in [
        first.log(),
        host.log(),
        lab.ctl("-o json registration list").stdout,
        lab.ctl("audit").stdout,
    ] {
        assert!(!shown.contains(signature));
    }

    let proxied = lab.json("registration create far --url https://enrol.example.internal/v1/far");
    assert_eq!(verify(&proxied)["aud"], "https://enrol.example.internal/v1/far");
    assert!(verify(&proxied).get("exp").is_none());
    for path in ["/v1/far", "/registrations/far"] {
        assert_eq!(get(&lab, &first, path, text(&proxied["token"])).0, "200");
    }
    lab.ctl("registration create bad --url http://plain").fails(2, &["https://"]);
    lab.ctl("registration show absent").fails(1, &["there is no registration absent"]);
}

#[test]
fn a_jwt_is_refused_unless_it_is_current_and_signed_for_this_registration() {
    let (lab, first) = Lab::with_cluster("");
    let (edge, other) =
        (lab.json("registration create edge"), lab.json("registration create other"));
    let store = lab.open_store(&first);
    let [key, other_key] = ["edge", "other"].map(|name| {
        let key = store[&format!("/hearth/registrations/{name}")]["key"].clone();
        serde_json::from_value::<PrivateKey>(key).unwrap().to_pem()
    });
    let sign = |changes: Value, algorithm: &str, key: &str| {
        let mut claims = verify(&edge);
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        python(SIGN, &[&claims.to_string(), algorithm, key])
    };
    // Both doors must agree.
    let judge = |jwt: &str| {
        let (code, body) = get(&lab, &first, "/registrations/edge", jwt);
        let outcome =
            block_on(Simulated::new(&lab, &first).present(jwt)).map_err(|refusal| refusal.reason);
        assert_eq!(code, if outcome.is_ok() { "200" } else { "401" }, "{body}");
        outcome.map(drop).inspect_err(|reason| assert!(body.starts_with(reason.as_str()), "{body}"))
    };
    let now = jiff::Timestamp::now().as_second();
    // PyJWT will not take a PEM key for an HMAC, so this has its base64 alone.
    let public_key = text(&edge["public_key"]).lines().nth(1).unwrap();
    for (jwt, expected) in [
        (sign(json!({}), "EdDSA", &key), Ok(())),
        (sign(json!({}), "none", ""), Err(Reason::TokenInvalid)),
        (sign(json!({}), "none", "") + "AAAA", Err(Reason::TokenInvalid)),
        (sign(json!({}), "HS256", public_key), Err(Reason::TokenInvalid)),
        (sign(json!({}), "EdDSA", &other_key), Err(Reason::TokenInvalid)),
        (sign(json!({"aud": other["uri"]}), "EdDSA", &key), Err(Reason::TokenInvalid)),
        (sign(json!({"iss": "spiffe://elsewhere"}), "EdDSA", &key), Err(Reason::TokenInvalid)),
        (sign(json!({"nbf": now + 3600}), "EdDSA", &key), Err(Reason::TokenInvalid)),
        (sign(json!({"exp": now - 1}), "EdDSA", &key), Err(Reason::TokenExpired)),
        (sign(json!({"exp": now - 1}), "EdDSA", &other_key), Err(Reason::TokenInvalid)),
    ] {
        assert_eq!(judge(&jwt), expected, "{jwt}");
    }
    assert_eq!(get(&lab, &first, "/registrations/edge", text(&other["token"])).0, "401");
    let guess = sign(json!({}), "EdDSA", &PrivateKey::generate().to_pem());
    assert_eq!(
        get(&lab, &first, "/registrations/edge", &guess),
        get(&lab, &first, "/registrations/absent", &guess)
    );

    let renewed = lab.json("registration renew edge");
    assert!(renewed["token"] != edge["token"] && renewed["public_key"] == edge["public_key"]);
    let jwts = [&edge, &renewed].map(|one| text(&one["token"]));
    assert_eq!(jwts.map(judge), [Ok(()); 2]);
    assert_mentions(&get(&lab, &first, "/registrations/edge", jwts[0]).1, &[jwts[0]]);

    lab.ctl("registration rotate edge").fails(2, &["--yes"]);
    let rotated = lab.json("registration rotate edge --yes");
    assert_eq!(jwts.map(judge), [Err(Reason::TokenRevoked); 2]);
    assert_eq!(judge(text(&rotated["token"])), Ok(()));
    lab.json("registration delete edge --yes");
    assert_eq!(lab.json("registration list").as_array().unwrap().len(), 1);
    let reborn = lab.json("registration create edge --uses 1");
    assert_eq!(judge(text(&rotated["token"])), Err(Reason::TokenRevoked));
    assert_eq!([text(&reborn["token"]); 2].map(judge), [Ok(()), Err(Reason::TokenSpent)]);
}

fn verify(registration: &Value) -> Value {
    let arguments = ["token", "public_key", "uri"].map(|field| text(&registration[field]));
    serde_json::from_str(&python(VERIFY, &arguments)).unwrap()
}

/// Debian's own, which has Debian's PyJWT.
fn python(script: &str, arguments: &[&str]) -> String {
    run(Command::new("/usr/bin/python3").args(["-c", script]).args(arguments))
        .succeeds()
        .stdout
        .trim()
        .into()
}

/// The status code and the body.
fn get(lab: &Lab, curator: &Host, path: &str, jwt: &str) -> (String, String) {
    let mut curl = Command::new("curl");
    curl.args(["-qsS", "--noproxy", "*", "-w", "%{http_code}", "--oauth2-bearer", jwt, "--cacert"])
        .arg(lab.context_file("ca.pem"));
    curl.args([
        "--connect-to",
        &format!("::{}", curator.address()),
        &format!("https://hearth.internal{path}"),
    ]);
    let mut body = run(&mut curl).succeeds().stdout;
    (body.split_off(body.len() - 3), body)
}
