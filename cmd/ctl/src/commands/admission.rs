//! The flags that say what a credential grants, and the node file that carries one.

use std::path::PathBuf;

use hearth_model::{AdmissionPolicy, Labels, Role, Ticket};
use hearth_nodefile::{NodeFile, Register, Way};
use hearth_proto::convert::list_from_wire;
use hearth_proto::v1::GetStatusResponse;
use hearth_terminal::{Failure, note, shell_word};

use crate::client::Session;
use crate::output::OutFile;

#[derive(clap::Args)]
pub struct Grants {
    /// How many nodes it admits [default: any number]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    uses: Option<u32>,
    /// Let its nodes in without `ctl node approve`
    #[arg(long)]
    auto_approve: bool,
    /// A label for its nodes; overrides the same label in a node's own settings
    #[arg(long, value_name = "K=V")]
    label: Vec<String>,
    /// A role that its nodes get when they come up
    #[arg(long)]
    role: Vec<Role>,
    /// A note, for the list
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    description: Option<String>,
}

#[derive(clap::Args)]
pub struct NodeFileOut {
    /// Write a complete node file for `hearthd run --config`
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Replace FILE if it exists
    #[arg(long, requires = "out")]
    force: bool,
}

impl Grants {
    /// The policy, and the description.
    pub fn parse(self) -> Result<(AdmissionPolicy, String), Failure> {
        let mut policy = AdmissionPolicy::default();
        policy.labels = Labels::from_arguments(&self.label)?;
        (policy.roles, policy.auto_approve, policy.uses) =
            (self.role.into_iter().collect(), self.auto_approve, self.uses);
        Ok((policy, self.description.unwrap_or_default()))
    }
}

impl NodeFileOut {
    pub fn check(&self) -> Result<Option<OutFile>, Failure> {
        self.out.as_ref().map(|path| OutFile::check(path, self.force)).transpose()
    }

    pub fn say_how_to_use(&self) {
        if let Some(path) = &self.out {
            note(format_args!(
                "On each new machine:  hearthd run --state-dir DIR --config {}",
                shell_word(path.display())
            ));
        }
    }
}

pub fn register_table(
    status: &GetStatusResponse,
    ticket: Option<Ticket>,
) -> Result<Register, Failure> {
    Ok(Register::new(list_from_wire(&status.endpoints)?, list_from_wire(&status.ca_pins)?, ticket))
}

pub fn node_file(table: Register) -> zeroize::Zeroizing<String> {
    NodeFile::new(Labels::default(), Way::Register(table)).to_toml()
}

/// Writes the file of `--out`, if there is one, for machines that need no token.
pub async fn write_without_token(out: Option<OutFile>, session: &Session) -> Result<(), Failure> {
    let Some(out) = out else { return Ok(()) };
    out.write(node_file(register_table(&session.status().await?, None)?).as_bytes())
}

/// The cells that tokens and registrations share: expiry, uses left and approval.
pub fn cells(
    expires: Option<prost_types::Timestamp>,
    uses_left: Option<u32>,
    auto_approve: bool,
) -> [String; 3] {
    [
        crate::output::time(expires).unwrap_or("never".into()),
        uses_left.map_or("unlimited".into(), |left| left.to_string()),
        if auto_approve { "automatic" } else { "manual" }.into(),
    ]
}
