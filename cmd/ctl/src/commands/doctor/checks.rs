//! What will cause problems later, as plain functions of what the cluster has said.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use hearth_model::kubernetes::KubernetesState;
use hearth_model::update::UpdateState;
use hearth_model::{Health, NodeId, NodeState, TpmUsage, format_duration, short_list};
use hearth_proto::convert::{duration_from_wire, time_from_wire};
use hearth_proto::v1::{
    Artifact, Clock, ClusterConfig, GetStatusResponse, Node, Service, Update, UserCredential,
};
use hearth_terminal::shell_word;
use jiff::Timestamp;

use crate::client::kubernetes::{self, Kubernetes};
use crate::commands::credentials;

/// Well before the five minutes at which a new certificate is not yet valid.
const MAX_SKEW_SECONDS: u64 = 5;
const NODES_NAMED: usize = 5;
const CREDENTIALS_NAMED: usize = 20;
const WHOLE_CLUSTER: [&str; 5] =
    ["members", "backup", "backup-url", "backup-schedule", "kubernetes-controllers"];
const SECURE_BOOT_PCR: u32 = 7;
/// The boot loader, and a unified kernel image.
const CODE_PCRS: [u32; 2] = [4, 11];

#[derive(Default)]
pub struct Survey {
    /// By the curator's clock.
    pub now: Timestamp,
    pub backup_age: Duration,
    pub backs_itself_up: bool,
    pub config: ClusterConfig,
    pub status: GetStatusResponse,
    pub nodes: Vec<Node>,
    pub clocks: Vec<Clock>,
    pub services: Vec<Service>,
    pub updates: Vec<Update>,
    pub artifacts: Vec<Artifact>,
    pub kubernetes: Kubernetes,
    pub rotation: hearth_proto::v1::Rotation,
    /// Those of revoked users, by user.
    pub credentials: Vec<UserCredential>,
    /// If it is in the context.
    pub recovery_key: Option<PathBuf>,
}

pub struct Finding {
    pub check: &'static str,
    pub problem: String,
    /// The ids of all that it concerns.
    pub nodes: Vec<String>,
    /// For the first of them, where one is named.
    pub commands: Vec<String>,
}

impl Survey {
    /// The most pressing first.
    pub fn findings(&self) -> Vec<Finding> {
        let checks = [
            Self::read_only,
            Self::damaged_records,
            Self::unhealthy,
            Self::members,
            Self::backup,
            Self::schedule,
            Self::backup_url,
            Self::log_url,
            Self::recovery_key,
            Self::envelopes,
            Self::clock_skew,
            Self::unsealed,
            Self::secure_boot,
            Self::versions,
            Self::artifacts,
            Self::kubernetes_nodes,
            Self::kubernetes_controllers,
        ];
        let services = self.services.iter().filter_map(|service| self.service(service));
        let updates = self.updates.iter().filter_map(|update| self.update(update));
        let by_user = self.credentials.chunk_by(|one, other| one.user == other.user);
        // These are of the whole cluster, of which a limited user sees too little to judge.
        let is_seen = |finding: &Finding| {
            self.status.user_selector.is_empty() || !WHOLE_CLUSTER.contains(&finding.check)
        };
        let found = checks.iter().filter_map(|check| check(self)).filter(is_seen);
        let old_keys = crate::commands::ca::gaps(&self.rotation).map(|(problem, command)| {
            finding("old-keys", format!("Old keys: {problem}."), &[], [command])
        });
        found
            .chain(old_keys)
            .chain(by_user.map(left_by_revoked_user))
            .chain(updates)
            .chain(services)
            .collect()
    }

    /// Apart from `unhealthy`, which gives only its first node's reason.
    fn read_only(&self) -> Option<Finding> {
        let (nodes, names) = self.nodes_where(|node| node.reason.starts_with("read-only disk"))?;
        let problem = format!(
            "A disk is read-only on {names}. Nothing can be saved on that disk. Look for a disk error in the kernel's log. Then repair the file system, and mount it read-write."
        );
        let command = format!("ctl node describe {}", self.reference(nodes[0]));
        Some(finding("read-only", problem, &nodes, [command]))
    }

    fn damaged_records(&self) -> Option<Finding> {
        let records = Some(&self.status.damaged_records).filter(|records| !records.is_empty())?;
        let problem = format!(
            "Damaged in the store: {}. The cluster refuses calls that need a damaged record. All other calls work.",
            short_list(records.iter(), 1)
        );
        let commands = ["ctl cluster repair", "ctl cluster repair --from BACKUP"].map(String::from);
        Some(finding("damaged-records", problem, &[], commands))
    }

    fn artifacts(&self) -> Option<Finding> {
        let troubled: Vec<_> =
            self.artifacts.iter().filter(|one| !one.problem.is_empty()).collect();
        let first = troubled.first()?;
        let names = short_list(troubled.iter().map(|one| &one.name), NODES_NAMED);
        let problem = format!("Not on every member: {names}. {}: {}.", first.name, first.problem);
        let command = if first.members.is_empty() {
            format!("ctl artifact push {} PATH", shell_word(&first.name))
        } else {
            "ctl artifact list".into()
        };
        Some(finding("artifacts", problem, &[], [command]))
    }

    fn kubernetes_nodes(&self) -> Option<Finding> {
        let unready: HashMap<_, _> = (self.kubernetes.nodes.iter())
            .filter(|node| node.state != KubernetesState::Ready.as_str())
            .map(|node| (&node.id, node))
            .collect();
        let (nodes, names) = self.nodes_where(|node| unready.contains_key(&node.id))?;
        let first = unready.get(&nodes[0].id)?;
        let problem = format!("Not ready in Kubernetes: {names}. {}.", kubernetes::describe(first));
        let command =
            format!("ctl node logs {} --path root.roles.kubernetes", self.reference(nodes[0]));
        Some(finding("kubernetes-nodes", problem, &nodes, [command]))
    }

    fn kubernetes_controllers(&self) -> Option<Finding> {
        let (all, _) = (&self.kubernetes.nodes, self.kubernetes.cluster.as_ref()?);
        let count = all.iter().filter(|node| node.is_controller).count();
        let problem =
            "Kubernetes has fewer than three controllers, so its API stops when one of them does.";
        let command = "ctl node role add kubernetes-controller NODE".to_owned();
        (count < 3 && all.len() >= 3)
            .then(|| finding("kubernetes-controllers", problem.into(), &[], [command]))
    }

    fn unhealthy(&self) -> Option<Finding> {
        let (nodes, names) = self.nodes_where(|node| {
            node.health != Health::Healthy.as_str() || !node.reason.is_empty()
        })?;
        let verb = if nodes[0].health == Health::Locked.as_str() { "unlock" } else { "describe" };
        let problem = format!("Not healthy: {names}. {}: {}.", nodes[0].name, nodes[0].reason);
        let command = format!("ctl node {verb} {}", self.reference(nodes[0]));
        Some(finding("unwell", problem, &nodes, [command]))
    }

    fn members(&self) -> Option<Finding> {
        let voters: Vec<_> = self.status.members.iter().filter(|member| member.voter).collect();
        let problem = match voters.len() {
            1 => "There is one consensus member. While that member is down, no node can boot. Its disk has the only live copy of every node's unlock key.".into(),
            count @ 2.. if count % 2 == 0 => format!("There are {count} consensus members. They survive no more failures than {} members would.", count - 1),
            _ => return None,
        };
        let is_member =
            |node: &Node| self.status.members.iter().any(|member| member.node_id == node.id);
        let mut workers =
            self.up().filter(|node| node.health == Health::Healthy.as_str() && !is_member(node));
        let mut worker = || workers.next().map(|node| self.reference(node));
        let command = match (voters.len(), worker()) {
            (1, first) => {
                let [first, second] =
                    [first, worker()].map(|word| word.unwrap_or("NEW_NODE".into()));
                format!("ctl node role add consensus {first} {second}")
            }
            (count, worker) if count == 2 || worker.is_some() => {
                format!("ctl node role add consensus {}", worker.unwrap_or("NEW_NODE".into()))
            }
            _ => {
                let least = voters.iter().min_by_key(|member| (member.healthy, member.leader))?;
                format!("ctl node role remove consensus {}", least.node_id)
            }
        };
        Some(finding("members", problem, &[], [command]))
    }

    fn backup(&self) -> Option<Finding> {
        let age = time_from_wire(self.status.last_backup)
            .max(time_from_wire(self.status.remote_backup))
            .map(|time| self.now.duration_since(time).as_secs().max(0));
        let problem = match age.map(|seconds| Duration::from_secs(seconds.unsigned_abs())) {
            None => "No backup has been taken off the cluster. If the members are lost, the backups on their disks are lost too.".into(),
            Some(age) if age >= self.backup_age => format!(
                "The last backup was taken off the cluster {} ago. After a restore, nodes that enrolled since that backup could not join.",
                roughly(age)
            ),
            Some(_) => return None,
        };
        let file = self.now.strftime("hearth-%Y%m%dT%H%M%SZ.age");
        Some(finding("backup", problem, &[], [format!("ctl backup create --out {file}")]))
    }

    fn schedule(&self) -> Option<Finding> {
        let command = "ctl cluster configure --set backup_interval=1h".into();
        let problem = "The members take no backups of their own.".into();
        (!self.backs_itself_up).then(|| finding("backup-schedule", problem, &[], [command]))
    }

    fn backup_url(&self) -> Option<Finding> {
        self.config.remote.get("backup_url").filter(|url| !url.is_empty())?;
        let age = time_from_wire(self.status.remote_backup)
            .and_then(|time| self.now.duration_since(time).try_into().ok());
        let last = age.map_or("None has arrived yet".into(), |age| {
            format!("The last is {} old", roughly(age))
        });
        let interval = duration_from_wire(self.config.backup_interval).unwrap_or_default();
        let cause = match self.status.remote_backup_problem.as_str() {
            _ if interval.is_zero() => "backup_interval is 0",
            // A change of leader can hold one up for a minute.
            "" if age > Some(interval.saturating_mul(3).max(Duration::from_mins(5))) => {
                "no member is sending any"
            }
            "" => return None,
            problem => problem,
        };
        let problem =
            format!("There is a problem with the backups at backup_url: {cause}. {last}.");
        Some(finding("backup-url", problem, &[], ["ctl cluster config".into()]))
    }

    fn log_url(&self) -> Option<Finding> {
        let cause = crate::output::or_null(&self.status.log_problem)?;
        let problem = format!(
            "Logs do not arrive at log_url: {cause}. Nodes drop their oldest lines once their queues are full."
        );
        Some(finding("log-url", problem, &[], ["ctl cluster config".into()]))
    }

    fn update(&self, update: &Update) -> Option<Finding> {
        let failed =
            update.nodes.iter().filter(|node| node.state == UpdateState::FellBack.as_str());
        let failed: BTreeSet<_> = failed.map(|node| &node.id).collect();
        let (name, affected) =
            (&update.artifact, self.nodes_where(|node| failed.contains(&node.id)));
        let problem = match (update.rollout.as_str(), &affected) {
            ("halted", _) => format!("The update to {name} has halted: {}", update.reason),
            ("paused", _) => {
                format!("The update to {name} is paused, so nodes may run different versions.")
            }
            (_, Some((_, names))) => format!("The update to {name} has fallen back on {names}."),
            (_, None) => return None,
        };
        let commands = [
            "ctl update status".into(),
            format!("ctl update resume {}    # or cancel", shell_word(name)),
        ];
        Some(finding(
            "update",
            problem,
            &affected.map(|(nodes, _)| nodes).unwrap_or_default(),
            commands,
        ))
    }

    fn recovery_key(&self) -> Option<Finding> {
        let path = shell_word(self.recovery_key.as_ref()?.display());
        let problem = "The recovery key is still beside the owner key. The recovery key opens every node and every backup. One theft or one lost disk would take both keys. Move the recovery key to offline storage.";
        let command = format!("mv -i {path} /PATH/TO/OFFLINE/MEDIUM/");
        Some(finding("recovery-key", problem.into(), &[], [command]))
    }

    fn envelopes(&self) -> Option<Finding> {
        let (nodes, names) =
            self.nodes_where(|node| !node.envelope_current && !node.version.is_empty())?;
        let problem = format!(
            "Still opened by a replaced recovery key: {names}. Keep the old key until each of these nodes has started and connected."
        );
        let command = format!("ctl node describe {}", self.reference(nodes[0]));
        Some(finding("envelopes", problem, &nodes, [command]))
    }

    fn clock_skew(&self) -> Option<Finding> {
        let skews: HashMap<_, _> = (self.clocks.iter())
            .filter_map(|clock| Some((&clock.node_id, clock.skew?.seconds.unsigned_abs())))
            .filter(|(_, seconds)| *seconds >= MAX_SKEW_SECONDS)
            .collect();
        let (nodes, names) = self.nodes_where(|node| skews.contains_key(&node.id))?;
        let most = roughly(Duration::from_secs(*skews.values().max()?));
        let problem = format!(
            "Up to {most} from a curator's clock: {names}. If clocks differ by minutes, machines refuse each other's certificates."
        );
        let command = match nodes[0].image {
            true => format!("ctl node logs {} --path root.platform.time", self.reference(nodes[0])),
            false => "timedatectl set-ntp true    # on whichever machine is wrong".into(),
        };
        Some(finding("clock-skew", problem, &nodes, [command]))
    }

    fn unsealed(&self) -> Option<Finding> {
        let (nodes, names) =
            self.nodes_where(|node| node.tpm_usage != TpmUsage::PresentAndUsed.as_str())?;
        let problem = format!(
            "Sealed to no TPM: {names}. Anyone who takes the disk of such a node gets its keys. Give each node a TPM, and enrol the node again. This erases the node's data."
        );
        let commands = [
            "ctl cluster configure --set tpm=required".into(),
            format!(
                "ctl node decommission {}    # then `hearthd reset` there",
                self.reference(nodes[0])
            ),
        ];
        let skipped = usize::from(self.config.tpm == "required");
        Some(finding("unsealed", problem, &nodes, commands.into_iter().skip(skipped)))
    }

    fn secure_boot(&self) -> Option<Finding> {
        let protects_nothing = |pcrs: &[u32]| {
            pcrs.contains(&SECURE_BOOT_PCR) && !CODE_PCRS.iter().any(|pcr| pcrs.contains(pcr))
        };
        let (nodes, names) = self.nodes_where(|node| {
            !node.secure_boot
                && node.tpm.as_ref().is_some_and(|tpm| protects_nothing(&tpm.sealed_pcrs))
        })?;
        let problem = format!(
            "Sealed to PCR 7 with Secure Boot off: {names}. Any system that boots on such a machine can unseal the node. Switch Secure Boot on, or also seal to the boot loader. If you seal to the boot loader, each update of the boot loader needs a permit."
        );
        let pcrs: BTreeSet<_> = self.config.pcrs.iter().chain(&CODE_PCRS[..1]).collect();
        let commands = [
            format!(
                "ctl node reseal {} --next-boot    # then switch Secure Boot on in the firmware",
                self.reference(nodes[0])
            ),
            format!(
                "ctl cluster configure --set pcrs={}    # or this",
                hearth_proto::convert::list_to_wire(pcrs).join(",")
            ),
        ];
        Some(finding("secure-boot", problem, &nodes, commands))
    }

    fn versions(&self) -> Option<Finding> {
        let rank = |version: &&String| -> Vec<u64> {
            version.split(['.', '-', '+']).map(|part| part.parse().unwrap_or(0)).collect()
        };
        let newest = self.up().map(|node| &node.version).max_by_key(rank)?;
        let (nodes, names) =
            self.nodes_where(|node| !node.version.is_empty() && node.version != *newest)?;
        let problem = format!(
            "Running another release than the newest here, {newest}: {names}. Upgrade the members first, one at a time."
        );
        let command = match nodes[0].image {
            true => {
                "ctl update start ARTIFACT    # after `ctl image build` and `ctl artifact push`"
            }
            false => "apt-get install ./hearthd_*.deb    # on each node; or run `ctl enroll` again",
        };
        Some(finding("versions", problem, &nodes, [command.into()]))
    }

    fn service(&self, service: &Service) -> Option<Finding> {
        let failing = service.nodes.iter().filter(|node| node.state == "failing");
        let failing: BTreeSet<_> = failing.map(|node| &node.node_id).collect();
        let (name, affected) = (&service.name, self.nodes_where(|node| failing.contains(&node.id)));
        let problem = match &affected {
            _ if service.rollout == "halted" => {
                format!("The rollout of {name} has halted: {}", service.reason)
            }
            Some((_, names)) => format!("The service {name} fails on {names}."),
            None => return None,
        };
        let nodes = affected.map(|(nodes, _)| nodes).unwrap_or_default();
        let look = nodes.first().map(|node| {
            format!("ctl node logs {} --path root.roles.services.{name}", self.reference(node))
        });
        let commands = look.into_iter().chain(["ctl service apply FILE".into()]);
        Some(finding("service", problem, &nodes, commands))
    }

    fn up(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.state == NodeState::Up.as_str() && !node.suspended)
    }

    /// The nodes that have a fault, if there are any, and words for them.
    fn nodes_where(&self, has_fault: impl Fn(&Node) -> bool) -> Option<(Vec<&Node>, String)> {
        let nodes: Vec<_> = self.up().filter(|node| has_fault(node)).collect();
        let names = short_list(nodes.iter().map(|node| &node.name), NODES_NAMED);
        (!nodes.is_empty()).then_some((nodes, names))
    }

    /// What names just this node in a command.
    fn reference(&self, node: &Node) -> String {
        let is_meant = |other: &&Node| other.name == node.name || other.id.starts_with(&node.name);
        let namesakes = self.nodes.iter().filter(is_meant);
        // The id of a deleted node is in no list, and is never taken for a name.
        let is_id = node.name.parse::<NodeId>().is_ok();
        let is_plain = shell_word(&node.name) == node.name && !node.name.starts_with('-');
        if is_plain && !is_id && namesakes.count() == 1 {
            node.name.clone()
        } else {
            node.id.clone()
        }
    }
}

/// `made` has one user's credentials, and at least one.
fn left_by_revoked_user(made: &[UserCredential]) -> Finding {
    let (user, shown) = (&made[0].user, &made[..made.len().min(CREDENTIALS_NAMED)]);
    let names =
        short_list(made.iter().map(|one| format!("{} {}", one.kind, one.id)), CREDENTIALS_NAMED);
    let mut commands: Vec<_> = shown.iter().filter_map(credentials::command).collect();
    let list = format!("ctl user credentials {}", shell_word(user));
    if made.len() > shown.len() {
        commands.push(format!("{list}    # lists them all"));
    }
    commands.push(format!("{list} --keep    # for those that you trust"));
    let problem = format!(
        "{user} made or saw these credentials before being revoked. The credentials are still valid: {names}."
    );
    finding("credentials", problem, &[], commands)
}

fn finding(
    check: &'static str,
    problem: String,
    nodes: &[&Node],
    commands: impl IntoIterator<Item = String>,
) -> Finding {
    let nodes = nodes.iter().map(|node| node.id.clone()).collect();
    Finding { check, problem, nodes, commands: commands.into_iter().collect() }
}

/// In its largest unit.
fn roughly(time: Duration) -> String {
    let seconds = time.as_secs();
    let unit = [86_400, 3600, 60].into_iter().find(|unit| seconds >= 2 * unit).unwrap_or(1);
    format_duration(Duration::from_secs(seconds - seconds % unit))
}

#[cfg(test)]
mod tests {
    use hearth_proto::convert::time_to_wire;
    use hearth_proto::v1::{Member, Tpm};

    use super::*;

    /// Five nodes, of which the first `voters` are members, with nothing else wrong.
    fn sound(voters: usize) -> Survey {
        let node = |number| Node {
            id: format!("id{number}"),
            name: format!("n{number}"),
            state: "up".into(),
            health: "healthy".into(),
            version: "0.9.0".into(),
            tpm_usage: "present-and-used".into(),
            tpm: Some(Tpm { sealed_pcrs: vec![7], ..Default::default() }),
            secure_boot: true,
            envelope_current: true,
            ..Default::default()
        };
        let member = |node: &Node| Member {
            node_id: node.id.clone(),
            voter: true,
            healthy: true,
            ..Default::default()
        };
        let mut survey = Survey {
            backup_age: Duration::from_hours(1),
            backs_itself_up: true,
            ..Default::default()
        };
        survey.nodes = (1..=5).map(node).collect();
        survey.status.members = survey.nodes.iter().take(voters).map(member).collect();
        survey.status.last_backup = Some(time_to_wire(survey.now));
        survey
    }

    fn found(survey: &Survey) -> Vec<String> {
        let line = |one: Finding| format!("{} {:?} {}", one.check, one.nodes, one.commands[0]);
        survey.findings().into_iter().map(line).collect()
    }

    #[test]
    fn only_an_odd_number_of_members_above_one_passes() {
        assert_eq!([found(&sound(3)), found(&sound(5))].concat(), [""; 0]);
        assert_eq!(found(&sound(1)), ["members [] ctl node role add consensus n2 n3"]);
        assert_eq!(found(&sound(2)), ["members [] ctl node role add consensus n3"]);
        let mut four = sound(4);
        four.nodes.pop();
        four.status.members[2].healthy = false;
        assert_eq!(found(&four), ["members [] ctl node role remove consensus id3"]);
    }

    #[test]
    fn each_fault_is_found_on_just_its_nodes() {
        let check = |spoil: fn(&mut Survey), start: &str| {
            let mut survey = sound(3);
            spoil(&mut survey);
            assert!(
                matches!(&found(&survey)[..], [only] if only.starts_with(start)),
                "{:?}",
                found(&survey)
            );
        };
        check(|survey| survey.now += Duration::from_hours(2), "backup []");
        check(|survey| survey.backs_itself_up = false, "backup-schedule []");
        check(|survey| survey.nodes[1].tpm_usage = "not-present".into(), r#"unsealed ["id2"]"#);
        check(
            |survey| survey.nodes[0].version = "0.10.0".into(),
            r#"versions ["id2", "id3", "id4", "id5"]"#,
        );
        check(
            |survey| (survey.nodes[1].secure_boot, survey.nodes[1].name) = (false, "$(x)".into()),
            r#"secure-boot ["id2"] ctl node reseal id2 "#,
        );
        check(
            |survey| (survey.nodes[1].secure_boot, survey.nodes[1].name) = (false, "id".into()),
            r#"secure-boot ["id2"] ctl node reseal id2 "#,
        );
        check(
            |survey| survey.nodes[4].health = "locked".into(),
            r#"unwell ["id5"] ctl node unlock n5"#,
        );
    }
}
