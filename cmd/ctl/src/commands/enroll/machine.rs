//! The steps on one machine. Each can be repeated.

use std::cell::Cell;
use std::time::Duration;

use hearth_model::{
    Address, CaPin, DEFAULT_PORT, Invalid, NodeName, Reason, TpmMode, format_duration, one_line,
};
use hearth_pki::PublicKey;
use hearth_terminal::{Failure, note, shell_word};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use jiff::Timestamp;
use serde::Deserialize;

use super::installation::{Installation, NEEDED, Survey};
use super::program::Program;
use super::ssh::{Results, Ssh};

const BAR: &str = "{prefix} {wide_bar} {bytes}/{total_bytes}";

pub struct Machine<'a> {
    pub ssh: Ssh<'a>,
    pub program: &'a Program,
    /// Whether the user has named that program, so that no other will do.
    pub is_program_chosen: bool,
    pub installation: Installation,
    pub bars: &'a MultiProgress,
    /// Whether anything has been changed for it, there or in the cluster.
    pub changed: Cell<bool>,
}

/// What a machine must meet.
#[derive(Clone, Copy)]
pub struct Requirements {
    pub etcd: bool,
    pub tpm: TpmMode,
    /// How far the cluster's clock is ahead of this computer's.
    pub clock_offset: jiff::SignedDuration,
    pub clock_leeway: Duration,
}

pub struct Facts {
    host_name: String,
    listen: Option<String>,
    has_program: bool,
}

/// Whose node a machine may already be.
pub enum ExpectedCluster {
    /// A node's program and settings are then left as they are.
    Any,
    /// The cluster whose CA has, or has had, one of these pins.
    Pinned(Vec<CaPin>),
    /// The machine must not be a node yet.
    None,
}

/// What `hearthd join-key` says.
#[derive(Deserialize)]
pub struct Identity {
    #[serde(deserialize_with = "parse_key")]
    pub join_key: PublicKey,
    pub state: State,
    ca_pins: Vec<CaPin>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Blank,
    Enrolling,
    Enrolled,
}

/// Reads what the machine has of Hearth, and changes nothing. `settings` are for `/etc/default/hearthd`.
pub async fn survey(ssh: &Ssh<'_>, settings: &[(&str, String)]) -> Result<Installation, Failure> {
    let found = ssh.run(&["survey"], &[], |_| {}).await?;
    if found.get("surveyed").is_none() {
        return Err(Failure::failed(
            "the machine did not run the check; the user needs a login shell, and no forced command",
        ));
    }
    let in_the_way = |cause: Invalid| Failure::new(Reason::Conflict, cause.to_string());
    let mut survey = Survey::new(&found).map_err(in_the_way)?;
    let others = survey.other_environment_files().map_err(in_the_way)?;
    if !others.is_empty() {
        let words: Vec<_> = ["show"].into_iter().chain(others.iter().map(String::as_str)).collect();
        survey.add_files(&ssh.run(&words, &[], |_| {}).await?).map_err(in_the_way)?;
    }
    survey.plan(settings).map_err(in_the_way)
}

impl Machine<'_> {
    pub fn say(&self, step: impl std::fmt::Display) {
        self.bars.suspend(|| note(format_args!("{}: {step}", self.ssh.destination)));
    }

    pub fn note_change(&self, changed: bool) {
        self.changed.set(self.changed.get() || changed);
    }

    /// Changes nothing, and names all that is wrong at once.
    pub async fn check(&self, required: Requirements) -> Result<Facts, Failure> {
        let before = Timestamp::now();
        let found = self.step(&["check", &self.program.libraries.join(" ")], &[], |_| {}).await?;
        let text = |key| one_line(found.get(key).unwrap_or_default());
        let (system, architecture, mut faults) = (text("system"), text("architecture"), Vec::new());
        let Installation { program, is_program_ours, .. } = &self.installation;
        let has_program = found.get("installed") == Some(&self.program.digest);
        if !is_program_ours {
            if found.get("installed").is_none() {
                faults.push(format!(
                    "the machine is set up to run {program}, which is not there; install that program"
                ));
            } else if self.is_program_chosen && !has_program {
                faults.push(format!("{program} belongs to a package or to the machine's owner, and is not replaced; upgrade the program on the machine, or leave out --hearthd"));
            }
        } else if system != "Linux"
            || self.program.architecture.is_some_and(|own| own != architecture)
        {
            let own = self.program.architecture.unwrap_or_default();
            faults.push(format!("the machine is {system} on {architecture}, and this hearthd is for Linux on {own}; give another hearthd with --hearthd"));
        } else if found.get("missing").is_some() {
            let missing = one_line(&found.all("missing").collect::<Vec<_>>().join(", "));
            let hint = if missing.contains("tss2") {
                " (in Debian, tpm2-tools brings libtss2)"
            } else {
                ""
            };
            faults.push(format!("the machine lacks the libraries {missing}; install them{hint}"));
        }
        match found.get("etcd").filter(|_| required.etcd).map(hearth_backup::check_etcd_version) {
            None if required.etcd => faults.push("the machine cannot be a consensus member, because it has no etcd; install etcd (in Debian, etcd-server)".into()),
            Some(Err(error)) => faults.push(one_line(&error.to_string())),
            _ => {}
        }
        faults
            .extend(required.tpm.usage(text("tpm") != "none").err().map(|refusal| refusal.message));
        // Its clock was read at some moment of the step, and to the second.
        let theirs = text("time")
            .parse()
            .ok()
            .and_then(|second| Timestamp::from_second(second).ok())
            .unwrap_or_default();
        let [earliest, latest] = [before, Timestamp::now()]
            .map(|time| time.checked_add(required.clock_offset).unwrap_or(time));
        let ours = theirs.clamp(earliest.min(latest), latest);
        if theirs.duration_since(ours).unsigned_abs()
            > required.clock_leeway + Duration::from_secs(1)
        {
            faults.push(hearth_client::describe_clocks(theirs, ours));
        }
        if !faults.is_empty() {
            return Err(Failure::new(Reason::PolicyForbids, faults.join(". Also, ")));
        }
        Ok(Facts {
            host_name: found.get("name").unwrap_or_default().into(),
            listen: found.get("listen").map(Into::into),
            has_program,
        })
    }

    /// Installs `hearthd` and its settings, and has it make its join key or show the one that it has.
    pub async fn install(
        &self,
        facts: &Facts,
        expected: &ExpectedCluster,
    ) -> Result<Identity, Failure> {
        let pins = match expected {
            ExpectedCluster::Pinned(pins) => pins.as_slice(),
            ExpectedCluster::Any | ExpectedCluster::None => &[],
        };
        let results = if facts.has_program {
            self.say("hearthd is there already");
            self.step(&["identify"], &[], |_| {}).await
        } else if self.installation.is_program_ours {
            self.upload(pins).await
        } else {
            let program = &self.installation.program;
            self.say(format_args!(
                "using the machine's own {program}, which is not the same build as the hearthd here"
            ));
            self.step(&["identify"], &[], |_| {}).await
        };
        let identity =
            results?.get("identity").and_then(|json| serde_json::from_str::<Identity>(json).ok());
        let identity = identity.ok_or_else(|| {
            Failure::failed("the program gave no join key; check that the program is hearthd")
        })?;
        let is_ours =
            identity.state == State::Blank || identity.ca_pins.iter().any(|own| pins.contains(own));
        if !is_ours && !matches!(expected, ExpectedCluster::Any) {
            let message = "the machine is already a node of another cluster, and was not changed; to free the machine, stop its hearthd and run `hearthd reset`";
            return Err(Failure::new(Reason::Conflict, message));
        }
        if let Some(settings) = self.installation.settings.as_ref().filter(|_| is_ours) {
            let digest = hearth_pki::sha256_hex(&settings.bytes);
            self.step(&["save_settings", &settings.old_digest, &digest], &settings.bytes, |_| {})
                .await?;
        }
        self.say(format_args!("its join key is {}", identity.join_key));
        Ok(identity)
    }

    async fn upload(&self, pins: &[CaPin]) -> Result<Results, Failure> {
        self.say("uploading hearthd");
        let Program { bytes, digest, .. } = self.program;
        // It draws only on a terminal, and clears itself when dropped.
        let bar = ProgressBar::new(bytes.len() as u64)
            .with_style(ProgressStyle::with_template(BAR).map_err(Failure::failed)?);
        let bar = self.bars.add(bar.with_prefix(self.ssh.destination.to_string()));
        let pins = hearth_proto::convert::list_to_wire(pins);
        let words: Vec<_> =
            ["upload", digest].into_iter().chain(pins.iter().map(String::as_str)).collect();
        let results = self.step(&words, bytes, |sent| bar.inc(sent as u64)).await;
        bar.finish_and_clear();
        results
    }

    /// Installs the unit, starts it unless it runs as it should, and waits until the node is running.
    pub async fn start(&self, node_file: Option<&str>, timeout: Duration) -> Result<(), Failure> {
        self.say("starting hearthd, and waiting for the node");
        let Installation { program, unit, variables, .. } = &self.installation;
        let words = ["start", unit.as_deref().unwrap_or_default(), &format_duration(timeout)];
        let results = self.step(&words, node_file.unwrap_or_default().as_bytes(), |_| {}).await?;
        if results.get("unsupervised").is_some() {
            let ours = variables
                .iter()
                .filter(|(key, _)| key.starts_with("HEARTH_") || NEEDED.contains(&key.as_str()));
            let variables: String =
                ours.map(|(key, value)| shell_word(format_args!("{key}={value}")) + " ").collect();
            return Err(Failure::failed(format_args!(
                "the machine has no systemd, so hearthd is installed and ready, but not started. Make its init system run the following as root, \
                 now and at every boot. Then repeat `ctl enroll`. The command for the init system is: env {variables}{} run",
                shell_word(program)
            )));
        }
        Ok(())
    }

    /// Where this computer can reach the node: by the name that SSH does, and by the address that it listens on.
    pub fn endpoints(&self, facts: &Facts) -> Vec<Address> {
        let own = facts.listen.as_deref().and_then(|text| text.parse::<Address>().ok());
        let by_ssh = Address::parse_with_port(
            &self.ssh.host_name,
            own.as_ref().map_or(DEFAULT_PORT, Address::port),
        );
        by_ssh.into_iter().chain(own).filter(|address| address.check_dialable().is_ok()).collect()
    }

    async fn step(
        &self,
        words: &[&str],
        input: &[u8],
        sent: impl Fn(usize),
    ) -> Result<Results, Failure> {
        let Installation { program, has_unit, variables, .. } = &self.installation;
        // Only those that are needed, since a command's arguments are no place for a secret.
        let needed =
            NEEDED.iter().filter_map(|key| Some(format!("{key}={}", variables.get(*key)?)));
        let needed: Vec<_> = needed.collect();
        let mut with = vec!["with", program, if *has_unit { "true" } else { "false" }];
        with.extend(needed.iter().map(String::as_str));
        let words = [&with[..], words].concat();
        let results = self.ssh.run(&words, input, sent).await?;
        self.note_change(results.get("changed").is_some());
        Ok(results)
    }
}

impl Facts {
    pub fn host_name(&self) -> Result<NodeName, Failure> {
        self.host_name.parse().map_err(|cause| {
            Failure::failed(format_args!("the machine's host name is not a valid node name ({cause}); give a name with --name"))
        })
    }
}

fn parse_key<'de, D: serde::Deserializer<'de>>(from: D) -> Result<PublicKey, D::Error> {
    String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
}
