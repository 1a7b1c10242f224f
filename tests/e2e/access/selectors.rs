//! Whatever limited users send to any method, they learn nothing of another site, and get no more than they were granted.

use std::collections::HashMap;
use std::time::Duration;

use hearth_client::{Client, Connection};
use prost::bytes::{Buf, BufMut};
use prost::encoding::{self, DecodeContext, WireType};
use prost::{DecodeError, Message};
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{DescriptorProto, FileDescriptorSet};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::harness::*;

const CALLS: usize = 24;
/// How long the next message of a stream is waited for, since a watch never ends.
const LISTEN: Duration = Duration::from_millis(40);
/// In everything that is the other site's.
const MARK: &str = "elsewhere";

#[test]
fn no_method_takes_a_limited_user_past_their_selector() {
    let (lab, first) = Lab::with_cluster("");
    let [own, other] = lab.two_sites();
    let key = || hearth_pki::PrivateKey::generate().public().to_string();
    let (host_key, far) = (key(), "--label site=b --description elsewhere");
    lab.json(&format!("node label {} note={MARK}", other.name()));
    lab.json(&format!("node label {} note={MARK}", first.name()));
    lab.json(&format!("node label {} ring=1", own.name()));
    let token = lab.json(&format!("token create {far}"));
    lab.json(&format!("registration create far {far}"));
    lab.sh(&format!("echo data >{MARK}; printf \"[[host]]\\nname = 'far'\\npublic_key = '{host_key}'\\nlabels = {{site = 'b', note = '{MARK}'}}\" >host.toml"));
    lab.json("host apply host.toml");
    lab.json(&format!("artifact push far {MARK}"));
    lab.apply(&format!("name = 'far'\nselector = 'site=b'\ncommand = ['sh', '-c', 'exec sleep 1d', '{MARK}']\nhealthy_after = '0s'"));
    lab.wait_rollout("far", "complete");
    lab.add_user("ann", "operator -l site=a");
    lab.add_user("ci", "deployer -l site=a");
    let described = |host: &Host| lab.json(&format!("node describe {}", host.name()));
    let others = || {
        let node = |host| {
            ["state", "suspended", "labels", "roles"].map(|field| described(host)[field].clone())
        };
        let list = |kind: &str| {
            let mut all = lab.json(&format!("{kind} list")).as_array().unwrap().clone();
            // A node's health is not the users' doing.
            all.iter_mut().for_each(|one| one["nodes"] = Value::Null);
            Vec::from_iter(
                all.into_iter().filter(|one| one["name"] == "far" || one["id"] == token["id"]),
            )
        };
        (
            [&first, &other].map(node),
            ["token", "registration", "host", "artifact", "service"].map(list),
            lab.json("user list"),
        )
    };
    let (before, ids) = (others(), [&first, &other].map(|host| described(host)["id"].clone()));
    let hidden = [MARK, first.name(), other.name(), text(&ids[0]), text(&ids[1])];

    let (near_key, node_key, secret) =
        (key(), described(&other)["join_key"].clone(), hearth_pki::generate_token());
    let nodes = [own.name(), own.name(), own.name(), other.name(), first.name(), text(&ids[1])];
    let words: [(&str, &[&str]); 12] = [
        ("node nodes", &nodes),
        ("name artifact uses", &["far", "near", "near"]),
        ("id", &[text(&token["id"])]),
        ("token", &[text(&token["token"]), secret.expose()]),
        ("key", &["site", "site", "site", "ring", "kind"]),
        ("remove", &["site", "ring", "kind"]),
        ("value", &["a", "a", "a", "b"]),
        ("selector", &["site=a", "site=a", "site=b", "site", ""]),
        ("role roles", &["db", "consensus"]),
        ("command", &["true"]),
        ("user", &["", "", "", "root"]),
        ("public_key", &[&near_key, &near_key, &host_key, text(&node_key)]),
    ];
    let mut requests = Requests::new(&words);
    let (access, mut successes) = (hearth_proto::declared_access(), 0);
    // Some end the user's own node, so those go last.
    let mut methods =
        Vec::from_iter(requests.inputs.keys().filter(|path| access[*path].role.is_some()).cloned());
    methods.sort_by_key(|path| {
        (
            ["Suspend", "Decommission", "DeleteNodes"].iter().position(|verb| path.contains(verb)),
            path.clone(),
        )
    });
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let clients = ["ann", "ci"].map(|user| lab.client(&first, Some(lab.credentials_of(user).1)));
    for path in &methods {
        for client in &clients {
            for _ in 0..if access[path].keeps_to_selector { CALLS } else { 1 } {
                let request = requests.make(&requests.inputs[path].clone());
                let (is_ok, reply) = runtime.block_on(call(client, path, &request));
                let sent = String::from_utf8_lossy(&request);
                let leaked = hidden
                    .iter()
                    .find(|word| reply.contains(**word) && (is_ok || !sent.contains(**word)));
                assert_eq!(leaked, None, "{path} with {sent:?} gave {reply:?}");
                successes += usize::from(is_ok);
                if reply.contains("needs the role") {
                    break;
                }
            }
        }
        if access[path].keeps_to_selector
            && !path.contains("/List")
            && !path.contains("/DeleteNodes")
        {
            check_what_is_made(&lab, &token, &described(&own));
        }
    }
    assert!(successes > 200, "only {successes} calls got through");
    assert_eq!(others(), before);
}

fn check_what_is_made(lab: &Lab, far_token: &Value, own: &Value) {
    let mut granted = own["labels"].as_object().unwrap().clone();
    granted.retain(|key, _| !own["claimed_labels"].as_array().unwrap().contains(&json!(key)));
    assert_eq!(
        [json!(granted), own["roles"].clone()],
        [json!({"site": "a", "ring": "1"}), json!([])]
    );
    for kind in ["token", "registration", "host"] {
        for one in lab.json(&format!("{kind} list")).as_array().unwrap() {
            let is_owners = one["name"] == "far"
                || one["id"] == far_token["id"]
                || one["labels"] == json!({"site": "b"})
                    && one["auto_approve"] == true
                    && one["uses_left"].is_null();
            assert!(
                is_owners || one["labels"] == json!({"site": "a"}) && one["roles"] == json!([]),
                "{one}"
            );
        }
    }
    for one in
        lab.json("service list").as_array().unwrap().iter().filter(|one| one["name"] != "far")
    {
        assert_eq!([&one["selector"], &one["user"]], [&json!("site in (a)"), &Value::Null]);
    }
}

/// Returns whether it succeeded, and its messages or its refusal as text.
async fn call(client: &Client, path: &str, request: &[u8]) -> (bool, String) {
    let open = async |curator: Connection| {
        let mut grpc = tonic::client::Grpc::new(curator.channel);
        grpc.ready().await.unwrap();
        let codec = tonic_prost::ProstCodec::<Raw, Raw>::default();
        grpc.server_streaming(
            tonic::Request::new(Raw(request.into())),
            path.parse().unwrap(),
            codec,
        )
        .await
    };
    let mut stream = match client.call(path, open).await {
        Ok(stream) => stream,
        Err(refusal) => return (false, refusal.message),
    };
    let mut all = String::new();
    while let Ok(next) = timeout(LISTEN, stream.message()).await {
        match next {
            Ok(Some(Raw(bytes))) => all += &String::from_utf8_lossy(&bytes),
            Ok(None) => break,
            Err(status) => return (false, all + status.message()),
        }
    }
    (true, all)
}

/// Makes a message of any type, from the descriptors and from words that suit its fields' names.
struct Requests<'a> {
    /// The request's type, by the method's path.
    inputs: HashMap<String, String>,
    types: HashMap<String, DescriptorProto>,
    words: HashMap<&'a str, &'a [&'a str]>,
    random: fastrand::Rng,
}

impl<'a> Requests<'a> {
    fn new(words: &[(&'a str, &'a [&'a str])]) -> Self {
        let (mut inputs, mut types) = (HashMap::new(), HashMap::new());
        for file in FileDescriptorSet::decode(hearth_proto::DESCRIPTOR).unwrap().file {
            for message in &file.message_type {
                let name = format!(".{}.{}", file.package(), message.name());
                types.extend(
                    message
                        .nested_type
                        .iter()
                        .map(|inner| (format!("{name}.{}", inner.name()), inner.clone())),
                );
                types.insert(name, message.clone());
            }
            for service in &file.service {
                let path =
                    |method: &str| format!("/{}.{}/{method}", file.package(), service.name());
                inputs.extend(
                    service
                        .method
                        .iter()
                        .map(|method| (path(method.name()), method.input_type().into())),
                );
            }
        }
        let words = words
            .iter()
            .flat_map(|(names, words)| names.split(' ').map(|name| (name, *words)))
            .collect();
        Self { inputs, types, words, random: fastrand::Rng::with_seed(1) }
    }

    fn make(&mut self, name: &str) -> Vec<u8> {
        let mut out = Vec::new();
        for field in self.types[name].field.clone() {
            let (tag, is_list) = (field.number() as u32, field.label() == Label::Repeated);
            // Most requests must be valid, to get as far as the check of rights.
            let is_needed = ["nodes", "hosts", "labels", "set", "command"].contains(&field.name());
            let is_rare = is_list && !is_needed
                || ["role", "artifact"].contains(&field.name()) && name.ends_with("Spec");
            if is_rare && self.random.u8(..6) > 0 {
                continue;
            }
            match field.r#type() {
                Type::String => {
                    let word =
                        self.words.get(field.name()).and_then(|words| self.random.choice(*words));
                    word.into_iter()
                        .for_each(|word| encoding::string::encode(tag, &(*word).into(), &mut out));
                }
                Type::Bool => encoding::bool::encode(tag, &self.random.bool(), &mut out),
                Type::Message
                    if ["spec", "request", "replacement"].contains(&field.name()) || is_needed =>
                {
                    encoding::bytes::encode(tag, &self.make(field.type_name()), &mut out);
                }
                _ => {}
            }
        }
        out
    }
}

/// A message's bytes.
#[derive(Debug, Default)]
struct Raw(Vec<u8>);

impl Message for Raw {
    fn encode_raw(&self, to: &mut impl BufMut) {
        to.put_slice(&self.0);
    }

    fn merge(&mut self, from: impl Buf) -> Result<(), DecodeError> {
        self.0.put(from);
        Ok(())
    }

    fn merge_field(
        &mut self,
        _: u32,
        _: WireType,
        _: &mut impl Buf,
        _: DecodeContext,
    ) -> Result<(), DecodeError> {
        unreachable!("`merge` takes it all")
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}
