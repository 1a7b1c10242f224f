//! The public parsers. What one accepts, it must read back the same from its own writing. The private ones
//! have such tests beside them.
#![cfg(test)]

use std::fmt::{Debug, Display};
use std::path::Path;
use std::str::FromStr;

use hearth_attest::{AttestationKey, EkHash, EndorsementKey, PcrValue, VendorCertificate};
use hearth_fuzz::fuzz;
use hearth_model::*;
use hearth_nodefile::{Document, Host, Invitation, NodeFile, ServiceFile, Sources};
use hearth_pki::{Certificate, PrivateKey, PublicKey, RecoveryKey};

fn file(path: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)).unwrap()
}

fn golden(name: &str) -> Vec<u8> {
    file(&format!("nodefile/golden/{name}.toml"))
}

/// No message may move a terminal's cursor, or be as long as its input can be.
fn accepted<T>(outcome: Result<T, impl Display>) -> Option<T> {
    let check = |message: String| {
        assert!(!message.contains(['\u{1b}', '\0', '\r']) && message.len() < 8192, "{message:?}")
    };
    outcome.map_err(|error| check(error.to_string())).ok()
}

#[track_caller]
fn text<T: FromStr<Err: Display> + Display + PartialEq + Debug>(samples: &[&str]) {
    fuzz(samples, |bytes| {
        let value = accepted(String::from_utf8_lossy(bytes).parse::<T>());
        value
            .inspect(|value| assert_eq!(value.to_string().parse().ok().as_ref(), Some(value)))
            .is_some()
    });
}

#[test]
fn fuzz_words() {
    let (key, hex) = (PrivateKey::from_seed(&[1; 32]).public(), "0123456789abcdef".repeat(4));
    text::<Address>(&["10.0.0.1", "[fe80::1]:80", "::1", "curator.example.internal:7835"]);
    text::<PodCidr>(&["10.0.0.0/24", "fd00::/64"]);
    text::<Selector>(&["a=b,c!=d,!e,f", "example.org/a in (b, c),d notin (e)"]);
    text::<Labels>(&["a=b,example.org/c=d"]);
    text::<NodeId>(&[key.node_id().as_str()]);
    text::<CaPin>(&[&format!("sha256:{hex}")]);
    text::<EkHash>(&[&format!("sha256:{hex}")]);
    text::<PcrValue>(&[&hex]);
    text::<Domain>(&["hearth.internal"]);
    text::<NodeName>(&["node-1.example"]);
    text::<FileName>(&["secret.key"]);
    text::<service::Account>(&["root", "1000:1000"]);
    text::<PublicKey>(&[&key.to_string()]);
}

#[test]
fn fuzz_tickets_durations_and_settings() {
    fuzz(&["abcdef.0123456789abcdef", "eyJhbGciOiJFZERTQSIsImtpZCI6ImEifQ.e30.c2ln"], |bytes| {
        let ticket = accepted(String::from_utf8_lossy(bytes).parse::<Ticket>());
        if let Some(Ticket::Jwt(jwt)) = &ticket {
            hearth_pki::jwt::registration(jwt);
        }
        ticket.is_some()
    });
    fuzz(&["90s", "1h30m", "30d", "0"], |bytes| {
        let duration = accepted(parse_duration(&String::from_utf8_lossy(bytes)));
        duration
            .inspect(|duration| {
                assert_eq!(parse_duration(&format_duration(*duration)), Ok(*duration))
            })
            .is_some()
    });
    fuzz(
        &[
            "pcrs=[0, 7]",
            "endpoints=[::1],a:1",
            "certificate_lifetime=1h",
            "audit_count=50",
            "tpm=\"required\"",
        ],
        |bytes| {
            let text = String::from_utf8_lossy(bytes);
            text.split_once('=').is_some_and(|(key, value)| {
                accepted(ClusterConfig::default().set(key, value)).is_some()
            })
        },
    );
}

#[test]
fn fuzz_node_files() {
    let mut samples =
        ["bootstrap-1", "register-1", "register-1-jwt", "register-1-policy"].map(golden).to_vec();
    let network = golden("network-1");
    samples.push([&golden("register-1"), network.strip_prefix(b"version = 1").unwrap()].concat());
    fuzz(&samples, |bytes| {
        let Some(file) = accepted(NodeFile::parse(bytes)) else { return false };
        assert_eq!(NodeFile::parse(file.to_toml().as_bytes()).unwrap().to_toml(), file.to_toml());
        if let hearth_nodefile::Way::Register(table) = &file.way
            && let Some(rewritten) = accepted(table.rewrite(bytes))
        {
            assert_eq!(NodeFile::parse(rewritten.as_bytes()).unwrap().to_toml(), file.to_toml());
        }
        true
    });
}

#[test]
fn fuzz_hosts_invitations_and_services() {
    fuzz(&[golden("hosts-1")], |bytes| {
        let hosts = accepted(Host::parse_all(bytes));
        for host in hosts.iter().flatten() {
            assert_eq!(
                Host::parse_all(host.to_toml().as_bytes()).unwrap()[0].to_json(),
                host.to_json()
            );
        }
        hosts.is_some()
    });
    fuzz(&[golden("invitation-1")], |bytes| {
        let written = accepted(Invitation::parse(bytes)).map(|invitation| invitation.to_toml());
        written
            .inspect(|text| {
                assert_eq!(Invitation::parse(text.as_bytes()).unwrap().to_toml(), *text)
            })
            .is_some()
    });
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../nodefile/golden");
    fuzz(&[golden("service-1")], |bytes| accepted(ServiceFile::parse(bytes, &dir)).is_some());
}

#[test]
fn fuzz_keys_and_certificates() {
    let (key, domain) = (PrivateKey::from_seed(&[1; 32]), Domain::default());
    let ca = hearth_pki::Authority::generate(&domain).unwrap();
    let validity =
        hearth_pki::Validity::starting(Default::default(), std::time::Duration::from_hours(1));
    let subject = hearth_pki::Subject::Curator { node: key.public().node_id(), epoch: 1 };
    let leaf = ca.issue(&domain, &subject, &key.public(), validity).unwrap();
    let cas = hearth_pki::CaBundle::from(ca.certificate().clone());
    fuzz(&[leaf.der(), ca.certificate().der()], |bytes| {
        let Some(certificate) = accepted(Certificate::try_from(bytes)) else { return false };
        drop((certificate.pin(), certificate.claims(), certificate.self_issued_key()));
        assert!(cas.verify_client(&certificate).is_none());
        true
    });
    fuzz(&[key.to_pem().as_bytes()], |bytes| accepted(PrivateKey::from_pem(bytes)).is_some());
    fuzz(&[file("../curator/golden/recovery.key")], |bytes| {
        accepted(RecoveryKey::from_file(bytes)).is_some()
    });
}

#[test]
fn fuzz_what_a_tpm_shows() {
    let sample = |name: &str| file(&format!("attest/samples/{name}"));
    fuzz(&["rsa.ek", "p384.ek"].map(sample), |bytes| {
        accepted(EndorsementKey::parse(bytes)).map(|key| key.hash()).is_some()
    });
    fuzz(&["rsa.ak", "p256.ak", "p384.ak"].map(sample), |bytes| {
        accepted(AttestationKey::parse(bytes)).is_some()
    });
    let anchors = VendorCertificate::find_all(&sample("root.pem"));
    fuzz(&["rsa.ek.crt", "p384.ek.crt", "intermediate.pem"].map(sample), |bytes| {
        let found = VendorCertificate::find_all(bytes);
        found.first().map(|first| first.anchor(&found, &anchors)).is_some()
    });
}

#[test]
fn fuzz_documents() {
    let golden = ["documents-1", "links-1"]
        .map(|name| String::from_utf8(golden(name)).unwrap())
        .join("---\n");
    let parse = |text: &str| {
        accepted(
            Document::parse(text, &mut Sources::default()).map_err(|mut errors| errors.remove(0)),
        )
    };
    fuzz(&Vec::from_iter(golden.split("---\n")), |bytes| {
        let found = parse(&String::from_utf8_lossy(bytes));
        for text in found.iter().flatten().map(|one| one.document.to_text()) {
            assert_eq!(parse(&text).unwrap()[0].document.to_text(), text);
        }
        found.is_some()
    });
}
