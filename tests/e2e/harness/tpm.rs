//! TPMs from a vendor, changes of firmware, and tpm2-tools in the place of a daemon.

use std::path::PathBuf;
use std::process::Command;

use data_encoding::HEXLOWER;
use hearth_attest::{Nonce, activation_answer};
use hearth_client::Connection;
use hearth_pki::SecretKey;
use hearth_proto::v1::{Challenge, Endorsement, Evidence, GetChallengeRequest};
use serde_json::Value;

use super::{Host, Lab, eventually, run, text};

impl Lab {
    /// A blank machine whose TPM has RSA-2048 and P-384 certificates, from an intermediate of this vendor.
    pub fn host_from(&self, vendor: &str) -> Host {
        let (host, dir) = (self.host_off(), self.path(vendor));
        for dir in [&dir, &host.dir().join("tpm")] {
            std::fs::create_dir_all(dir).unwrap();
        }
        for (file, contents) in [
            (
                "ca.conf",
                "statedir = .\nsigningkey = ./key.pem\nissuercert = ./intermediate.pem\ncertserial = ./serial\n",
            ),
            (
                "ca.options",
                "--platform-manufacturer test\n--platform-version 1\n--platform-model test\n",
            ),
            (
                "setup.conf",
                "create_certs_tool = /usr/bin/swtpm_localca\ncreate_certs_tool_config = ca.conf\ncreate_certs_tool_options = ca.options\n",
            ),
        ] {
            std::fs::write(dir.join(file), contents).unwrap();
        }
        let state = format!("../{}/tpm", host.name());
        run(Command::new("swtpm_setup").current_dir(&dir).args([
            "--tpm2",
            "--create-ek-cert",
            "--config",
            "setup.conf",
            "--tpmstate",
            &state,
        ]))
        .succeeds();
        std::fs::copy(dir.join("swtpm-localca-rootca-cert.pem"), dir.join("root.pem")).unwrap();
        host.start_tpm().unwrap();
        host
    }

    /// Waits for an audit entry with this action and outcome, whose detail has these words.
    #[track_caller]
    pub fn wait_audited(&self, action: &str, outcome: &str, words: &str) {
        let is_it = |entry: &Value| {
            entry["action"] == action
                && entry["outcome"] == outcome
                && text(&entry["detail"]).contains(words)
        };
        eventually(|| self.json("audit"), |entries| entries.as_array().unwrap().iter().any(is_it));
    }
}

impl Host {
    /// Stops the daemon, and changes a PCR as an update would by the next boot.
    pub fn update_firmware(&self, pcr: u8) {
        self.kill();
        self.tpm2(&format!("pcrextend {pcr}:sha256={}", "ab".repeat(32)));
    }

    pub fn pcr(&self, index: u8) -> String {
        self.tpm2(&format!("pcrread sha256:{index}"))
            .trim()
            .rsplit("0x")
            .next()
            .unwrap()
            .to_lowercase()
    }

    /// The hash of an endorsement key, found with no help from Hearth.
    pub fn ek_hash(&self, algorithm: &str) -> String {
        self.tpm2(&format!("createek -G {algorithm} -c ek.ctx -f der -u ek.der"));
        format!("sha256:{}", hearth_pki::sha256_hex(&self.read("ek.der")))
    }

    /// Puts bytes in the TPM's memory, in place of any that are at that index.
    pub fn write_index(&self, index: &str, contents: &[u8]) {
        if self.tpm2("getcap handles-nv-index").to_lowercase().contains(index) {
            self.tpm2(&format!("nvundefine -C p {index}"));
        }
        self.write("index", contents);
        self.tpm2(&format!(
            "nvdefine -C p {index} -s {} -a ppwrite|ppread|ownerread|authread|no_da|platformcreate",
            contents.len()
        ));
        self.tpm2(&format!("nvwrite -C p {index} -i index"));
    }

    pub fn read(&self, file: &str) -> Vec<u8> {
        std::fs::read(self.dir().join(file)).unwrap()
    }

    pub fn write(&self, file: &str, contents: &[u8]) -> PathBuf {
        std::fs::write(self.dir().join(file), contents).unwrap();
        self.dir().join(file)
    }

    /// A signing key that tpm2-tools has made. `extra` is more attributes, such as `|restricted`.
    pub fn tool_key(&self, name: &'static str, algorithm: &str, extra: &str) -> ToolKey<'_> {
        self.tpm2(&format!("createprimary -C e -G {algorithm} -a fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|sign{extra} -c {name}.ctx"));
        self.tpm2(&format!("readpublic -c {name}.ctx -f tpmt -o {name}.pub"));
        self.tpm2("createek -G rsa -c ek.ctx -f tpmt -u ek.pub");
        ToolKey {
            host: self,
            name,
            hash: if algorithm.contains("384") { "sha384" } else { "sha256" },
        }
    }
}

pub struct ToolKey<'a> {
    host: &'a Host,
    name: &'static str,
    hash: &'static str,
}

impl ToolKey<'_> {
    pub fn request(&self) -> GetChallengeRequest {
        GetChallengeRequest {
            attestation_key: self.host.read(&format!("{}.pub", self.name)),
            endorsements: vec![Endorsement {
                key: self.host.read("ek.pub"),
                certificate: Vec::new(),
            }],
            ..Default::default()
        }
    }

    pub async fn challenge(&self, curator: &Connection) -> Challenge {
        curator
            .attestation()
            .get_challenge(self.request())
            .await
            .unwrap()
            .into_inner()
            .challenge
            .unwrap()
    }

    /// By `tpm2_activatecredential` and `tpm2_quote`.
    pub fn answer(&self, challenge: &Challenge, curator: &Connection) -> Evidence {
        let (host, name, mut evidence) = (self.host, self.name, self.quote(challenge, curator));
        if let Some(credential) = &challenge.credential {
            let sized =
                |bytes: &[u8]| [&u16::try_from(bytes.len()).unwrap().to_be_bytes(), bytes].concat();
            host.write(
                "credential",
                &[
                    b"\xba\xdc\xc0\xde\0\0\0\x01".into(),
                    sized(&credential.blob),
                    sized(&credential.seed),
                ]
                .concat(),
            );
            host.tpm2("startauthsession --policy-session -S session");
            host.tpm2("policysecret -S session -c e");
            host.tpm2(&format!("activatecredential -c {name}.ctx -C ek.ctx -i credential -o secret -P session:session"));
            host.tpm2("flushcontext session");
            let secret = SecretKey::try_from(host.read("secret").as_slice()).unwrap();
            evidence.activation = activation_answer(&secret, &curator.binding).expose().into();
        }
        evidence
    }

    pub fn quote(&self, challenge: &Challenge, curator: &Connection) -> Evidence {
        let data =
            Nonce::try_from(challenge.nonce.as_slice()).unwrap().qualifying_data(&curator.binding);
        let list = challenge.pcrs.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let (host, Self { name, hash, .. }) = (self.host, self);
        host.tpm2(&format!(
            "quote -c {name}.ctx -g {hash} -l sha256:{list} -q {} -m quote -s signature",
            HEXLOWER.encode(&data)
        ));
        host.tpm2(&format!("pcrread sha256:{list} -o values"));
        let pcrs = challenge
            .pcrs
            .iter()
            .copied()
            .zip(host.read("values").chunks(32).map(|value| HEXLOWER.encode(value)))
            .collect();
        Evidence {
            quote: host.read("quote"),
            signature: host.read("signature"),
            pcrs,
            ..Default::default()
        }
    }
}
