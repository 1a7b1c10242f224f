//! The public parsers. What one accepts, it must read back the same from its own writing. The private ones
//! have such tests beside them.
#![cfg(test)]

use std::fmt::{Debug, Display};
use std::path::Path;
use std::str::FromStr;

use hearth_attest::{AttestationKey, EkHash, EndorsementKey, PcrValue, VendorCertificate};
use hearth_fuzz::fuzz;
use hearth_model::remote::{LogUrl, S3Url};
use hearth_model::service::{Fact, Job, Limits, Schedule, Service};
use hearth_model::*;
use hearth_nodefile::{Document, Host, Invitation, Network, NodeFile, ServiceFile, Sources};
use hearth_pki::{Certificate, P256Key, PrivateKey, PublicKey, RecoveryKey, RecoveryPublicKey};
use hearth_proto::v1::ServiceSpec;
use prost::Message;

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

fn reads_back<T: FromStr<Err: Display> + Display + PartialEq + Debug>(text: &str) -> bool {
    let Some(value) = accepted(text.parse::<T>()) else { return false };
    assert_eq!(value.to_string().parse::<T>().ok(), Some(value));
    true
}

#[track_caller]
fn text(samples: &[&str], parse: impl Fn(&str) -> bool) {
    fuzz(samples, |bytes| parse(&String::from_utf8_lossy(bytes)));
}

/// These have little grammar, so they share their inputs.
#[test]
fn fuzz_words() {
    let (key, hex) = (PrivateKey::from_seed(&[1; 32]).public(), "0123456789abcdef".repeat(4));
    let recovery = RecoveryKey::from_file(&file("../curator/golden/recovery.key")).unwrap();
    let samples = [
        key.node_id().as_str().to_owned(),
        key.to_string(),
        recovery.public().to_string(),
        format!("sha256:{hex}"),
        hex,
    ];
    let names = ["hearth.internal", "till:1.4", "ann@example.com", "1000:1000", "1.34.3", "2-7"];
    let parsers = [
        reads_back::<NodeId>,
        reads_back::<PublicKey>,
        reads_back::<RecoveryPublicKey>,
        reads_back::<CaPin>,
        reads_back::<EkHash>,
        reads_back::<artifact::Digest>,
        reads_back::<PcrValue>,
        reads_back::<Domain>,
        reads_back::<NodeName>,
        reads_back::<FileName>,
        reads_back::<PolicyName>,
        reads_back::<artifact::ArtifactName>,
        reads_back::<UserName>,
        reads_back::<oidc::GroupName>,
        reads_back::<service::Account>,
        reads_back::<kubernetes::Version>,
        reads_back::<hearth_pki::succession::Position>,
    ];
    text(&Vec::from_iter(samples.iter().map(String::as_str).chain(names)), |word| {
        assert!(UserName::from_claim(word).unwrap().is_sso());
        parsers.map(|parse| parse(word)).contains(&true)
    });
}

#[test]
fn fuzz_addresses() {
    let samples =
        ["10.0.0.1", "[fe80::1]:80", "::1", "curator.example:7835", "10.0.0.0/24", "fd00::/64"];
    text(&samples, |text| reads_back::<Address>(text) | reads_back::<PodCidr>(text));
}

#[test]
fn fuzz_selectors_and_labels() {
    let samples = ["a=b,c!=d,!e,f", "example.org/a in (b, c),d notin (e)", "a=b,example.org/c=d"];
    text(&samples, |text| {
        accepted(LabelChange::from_arguments(&Vec::from_iter(text.split(','))));
        reads_back::<Selector>(text) | reads_back::<Labels>(text)
    });
}

#[test]
fn fuzz_schedules() {
    text(&["30 3 * * *", "*/15 8-17 1,15 JAN-JUN MON-FRI", "once"], |text| {
        let Ok(schedule) = text.parse::<Schedule>() else { return reads_back::<Schedule>(text) };
        assert_eq!(schedule.to_string().parse::<Schedule>().as_ref(), Ok(&schedule));
        let (job, start) = (Job::new(schedule), Default::default());
        assert_ne!(job.next_after(start).is_some_and(|next| next > start), job.is_once());
        true
    });
}

#[test]
fn fuzz_windows() {
    let samples = ["Mon-Fri 02:00-04:00 Europe/Amsterdam", "sat, Sunday 22:00 – 24:00 UTC"];
    text(&samples, reads_back::<update::Window>);
}

#[test]
fn fuzz_durations_rates_and_sizes() {
    text(&["90s", "1h30m", "30d", "0", "1.5 Mbit/s", "256MiB", "0.5"], |text| {
        let duration = accepted(parse_duration(text));
        if let Some(duration) = duration {
            assert_eq!(parse_duration(&format_duration(duration)), Ok(duration));
        }
        // A larger size is rounded, and no service may have one.
        let bytes = accepted(Limits::parse_memory(text)).filter(|bytes| *bytes <= 1 << 50);
        if let Some(bytes) = bytes {
            assert_eq!(Limits::parse_memory(&Limits::format_memory(bytes)), Ok(bytes));
        }
        let cores = accepted(Limits::parse_cores(text));
        reads_back::<BitRate>(text) || duration.is_some() || bytes.is_some() || cores.is_some()
    });
}

#[test]
fn fuzz_urls() {
    let samples = [
        "http://ann:p@ss@[fd00::1]:3128/",
        "s3://bucket/a/b?endpoint=https://s3.example:9000&region=eu-1",
        "syslog+tls://logs.example:6514",
        "https://logs.example/v1/logs",
    ];
    text(&samples, |text| {
        let proxy = accepted(text.parse::<ProxyUrl>());
        if let Some(url) = &proxy {
            assert_eq!(url.expose().parse::<ProxyUrl>().as_ref(), Ok(url));
        }
        let bucket = accepted(text.parse::<S3Url>());
        if let Some(url) = &bucket {
            assert!(!url.bucket.is_empty() && url.path.split('/').all(|part| part != ".."));
        }
        let logs = accepted(text.parse::<LogUrl>());
        if let Some(url) = &logs {
            let written = match url {
                LogUrl::Syslog(address) => format!("syslog://{address}"),
                LogUrl::Otlp(whole) => whole.clone(),
            };
            assert_eq!(written.parse::<LogUrl>().as_ref(), Ok(url));
        }
        proxy.is_some() || bucket.is_some() || logs.is_some()
    });
}

#[test]
fn fuzz_references_to_facts() {
    text(&["--listen=$(HEARTH_NODE_ADDRESS):80 $(OTHER) $(HEARTH_DATA_DIR)"], |text| {
        let expanded = service::expand(text, |fact: Fact| fact.to_string());
        assert_eq!(expanded.len(), service::expanded_len(text, |fact| fact.as_str().len()));
        accepted(service::check_references(text)).is_some()
    });
}

#[test]
fn fuzz_tickets() {
    text(&["abcdef.0123456789abcdef", "eyJhbGciOiJFZERTQSIsImtpZCI6ImEifQ.e30.c2ln"], |text| {
        accepted(text.parse::<TokenId>());
        let Some(ticket) = accepted(text.parse::<Ticket>()) else { return false };
        if let Ticket::Jwt(jwt) = &ticket {
            hearth_pki::jwt::registration(jwt);
            assert_eq!(jwt.expose().parse::<Jwt>().as_ref(), Ok(jwt));
        } else {
            assert_eq!(ticket.expose().parse::<Ticket>().as_ref(), Ok(&ticket));
        }
        true
    });
}

#[test]
fn fuzz_settings() {
    let samples = [
        "pcrs=[0, 7]",
        "endpoints=[::1],a:1",
        "certificate_lifetime=1h",
        "audit_count=50",
        "tpm=\"required\"",
        "oidc_issuer=http://127.0.0.1:8080/realm",
        "oidc_scopes=openid, email",
        "log_ca=-----BEGIN CERTIFICATE-----",
        "backup_secret_key=secret",
    ];
    text(&samples, |text| {
        text.split_once('=').is_some_and(|(key, value)| {
            accepted(ClusterConfig::default().set(key, value)).is_some()
        })
    });
}

#[test]
fn fuzz_node_files() {
    let mut samples =
        ["bootstrap-1", "register-1", "register-1-jwt", "register-1-policy", "install-1"]
            .map(golden)
            .to_vec();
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
fn fuzz_networks() {
    fuzz(&["network-1", "network-1-interfaces"].map(golden), |bytes| {
        let Some(network) = accepted(Network::parse(bytes)) else { return false };
        let text = network.to_toml();
        assert_eq!(Network::parse(text.as_bytes()).unwrap().to_toml(), text);
        drop((network.plan(), network.to_json()));
        true
    });
}

#[test]
fn fuzz_hosts() {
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
}

#[test]
fn fuzz_invitations() {
    fuzz(&[golden("invitation-1")], |bytes| {
        let written = accepted(Invitation::parse(bytes)).map(|invitation| invitation.to_toml());
        written
            .inspect(|text| {
                assert_eq!(Invitation::parse(text.as_bytes()).unwrap().to_toml(), *text)
            })
            .is_some()
    });
}

fn service_file(bytes: &[u8]) -> Option<ServiceFile> {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../nodefile/golden");
    accepted(ServiceFile::parse(bytes, &dir))
}

#[test]
fn fuzz_service_files() {
    fuzz(&["service-1", "service-1-shipping"].map(golden), |bytes| service_file(bytes).is_some());
}

#[test]
fn fuzz_services_on_the_wire() {
    let samples = ["service-1", "service-1-shipping"].map(|name| {
        ServiceSpec::from(&service_file(&golden(name)).unwrap().service).encode_to_vec()
    });
    fuzz(&samples, |bytes| {
        let Ok(wire) = ServiceSpec::decode(bytes) else { return false };
        let Some(service) = accepted(Service::try_from(wire)) else { return false };
        assert!(Service::try_from(ServiceSpec::from(&service)).unwrap() == service);
        true
    });
}

#[test]
fn fuzz_certificates() {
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
}

#[test]
fn fuzz_key_files() {
    let samples = [
        PrivateKey::from_seed(&[1; 32]).to_pem().as_bytes().to_vec(),
        P256Key::generate().unwrap().to_pem().as_bytes().to_vec(),
        file("../curator/golden/recovery.key"),
        hearth_pki::Authority::generate(&Domain::default())
            .unwrap()
            .certificate()
            .to_pem()
            .into_bytes(),
    ];
    fuzz(&samples, |bytes| {
        accepted(PrivateKey::from_pem(bytes)).is_some()
            | accepted(P256Key::from_pem(bytes)).is_some()
            | accepted(RecoveryKey::from_file(bytes)).is_some()
            | accepted(Certificate::all_from_pem(bytes)).is_some()
    });
}

fn tpm_sample(name: &str) -> Vec<u8> {
    file(&format!("attest/samples/{name}"))
}

#[test]
fn fuzz_tpm_keys() {
    fuzz(&["rsa.ek", "p384.ek", "rsa.ak", "p256.ak", "p384.ak"].map(tpm_sample), |bytes| {
        let is_endorsement = accepted(EndorsementKey::parse(bytes)).map(|key| key.hash()).is_some();
        let is_attestation = accepted(AttestationKey::parse(bytes)).is_some();
        assert!(!(is_endorsement && is_attestation));
        is_endorsement || is_attestation
    });
}

#[test]
fn fuzz_tpm_certificates() {
    let anchors = VendorCertificate::find_all(&tpm_sample("root.pem"));
    fuzz(&["rsa.ek.crt", "p384.ek.crt", "intermediate.pem"].map(tpm_sample), |bytes| {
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
