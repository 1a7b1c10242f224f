//! The flags of `ctl enroll`, and the checks that they fit together.

use std::path::PathBuf;

use hearth_model::{Address, NodeName, PodCidr, Role};
use hearth_terminal::Failure;

use super::ssh::{self, Destination};
use crate::commands::init::NewCluster;

#[derive(clap::Args)]
#[command(mut_group("new_cluster", |group| group.requires("bootstrap")))]
pub struct Enroll {
    /// The machines. A user other than root needs sudo with no password
    #[arg(value_name = "[USER@]HOST", required = true)]
    pub(super) hosts: Vec<Destination>,
    #[command(flatten)]
    pub(super) ssh: ssh::Flags,
    /// The program to upload [default: the hearthd beside ctl, or on PATH]
    #[arg(long, value_name = "PATH")]
    pub(super) hearthd: Option<PathBuf>,
    /// A role for the nodes, such as consensus
    #[arg(long)]
    pub(super) role: Vec<Role>,
    /// A label for the nodes
    #[arg(long, value_name = "K=V")]
    pub(super) label: Vec<String>,
    /// A range for one machine's workloads; it must not overlap another Host's range
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    pub(super) pod_cidr: Vec<PodCidr>,
    /// One machine's name [default: its host name]
    #[arg(long)]
    pub(super) name: Option<NodeName>,
    /// As for `hearthd run`
    #[arg(long, value_name = "auto|none|TCTI")]
    tpm: Option<String>,
    /// As for `hearthd run`
    #[arg(long, value_name = "ADDR")]
    listen: Option<Address>,
    /// As for `hearthd run`, for one machine
    #[arg(long, value_name = "ADDR")]
    advertise: Option<String>,
    /// Only have each machine make its key, and print its record for `ctl host apply`; this needs no cluster
    #[arg(long, conflicts_with = "bootstrap")]
    pub(super) build_host: bool,
    /// Make a new cluster on the first machine, and take ownership
    #[arg(long)]
    pub(super) bootstrap: bool,
    #[command(flatten, next_help_heading = "With --bootstrap")]
    pub(super) cluster: NewCluster,
}

impl Enroll {
    pub(super) fn check(&self) -> Result<(), Failure> {
        let own = [
            ("--name", self.name.is_some()),
            ("--pod-cidr", !self.pod_cidr.is_empty()),
            ("--advertise", self.advertise.is_some()),
        ];
        if let Some((flag, _)) = own.iter().find(|(_, is_given)| *is_given && self.hosts.len() > 1)
        {
            return Err(Failure::invalid(format_args!(
                "no two machines can share {flag}; enrol them one by one"
            )));
        }
        if let Some((_, twice)) =
            self.hosts.iter().enumerate().find(|(index, host)| self.hosts[..*index].contains(host))
        {
            return Err(Failure::invalid(format_args!("{twice} is given twice")));
        }
        Ok(())
    }

    /// The variables to keep in `/etc/default/hearthd`.
    pub(super) fn settings(&self) -> Result<Vec<(&'static str, String)>, Failure> {
        self.advertise
            .as_deref()
            .map(|text| text.parse::<Address>()?.check_dialable())
            .transpose()?;
        if self.tpm.as_ref().is_some_and(|tpm| tpm.contains(char::is_control)) {
            return Err(Failure::invalid("--tpm is auto, none or a TCTI"));
        }
        let settings = [
            ("HEARTH_NAME", self.name.as_ref().map(ToString::to_string)),
            ("HEARTH_TPM", self.tpm.clone()),
            ("HEARTH_LISTEN", self.listen.as_ref().map(ToString::to_string)),
            ("HEARTH_ADVERTISE", self.advertise.as_deref().map(|text| text.trim().into())),
        ];
        Ok(settings.into_iter().filter_map(|(key, value)| Some((key, value?))).collect())
    }
}
