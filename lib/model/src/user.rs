//! The roles of users, which the curator checks at each call.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::{named_enum, quoted};
use crate::{Invalid, Labels, Reason, Refusal, Role, Selector};

named_enum! {
    /// What a person may do. Each role has the rights of those before it.
    UserRole, "a user's role" {
        /// Reads, but no secret.
        Viewer = "viewer",
        /// Also approves, labels, makes credentials for workers, and manages them.
        Operator = "operator",
        /// Also manages users, members, settings and backups.
        Admin = "admin",
    }
}

named_enum! {
    /// What a CI job may do. These are not among the [`UserRole`]s, of which each has the rights of those before it.
    MachineRole, "a machine's role" {
        /// Reads as a viewer does, pushes artifacts, and applies services that are not root.
        Deployer = "deployer",
        /// Takes backups, and nothing else.
        Backup = "backup",
    }
}

/// All that a user is granted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rights {
    /// With a machine's role, this is the least.
    pub role: UserRole,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine_role: Option<MachineRole>,
    /// The nodes that the role is limited to.
    #[serde(default, skip_serializing_if = "Selector::is_empty")]
    pub selector: Selector,
}

impl Rights {
    /// `role` is the name of a [`UserRole`] or of a [`MachineRole`].
    pub fn new(role: &str, selector: Selector) -> Result<Self, Invalid> {
        let machine_role = role.parse().ok();
        let role = machine_role.map_or_else(|| role.parse(), |_| Ok(UserRole::Viewer)).map_err(|_| {
            Invalid::new(format!("{} is not a user's role; use one of: viewer, operator, admin, deployer, backup", quoted(role)))
        })?;
        let rights = Self { role, machine_role, selector };
        if !rights.selector.is_empty()
            && (role == UserRole::Admin || machine_role == Some(MachineRole::Backup))
        {
            let role = rights.role_name();
            return Err(Invalid::new(format!(
                "the role {role} is for the whole cluster, so it takes no selector"
            )));
        }
        Ok(rights)
    }

    pub fn role_name(&self) -> &'static str {
        self.machine_role.map_or(self.role.as_str(), MachineRole::as_str)
    }

    /// Whether it is only a [`UserRole`]. Release 0.1.0 knows no more.
    pub fn is_plain(&self) -> bool {
        *self == self.role.into()
    }
}

impl Selector {
    /// Refuses labels and roles that a user who is limited to this may not give a new node.
    pub fn check_grant<'a>(
        &self,
        labels: &Labels,
        roles: impl IntoIterator<Item = &'a Role>,
    ) -> Result<(), Refusal> {
        let excess = if self.is_empty() {
            return Ok(());
        } else if !self.matches(labels) {
            "whose labels do not match that; see --label".into()
        } else if let Some((key, _)) = labels.iter().find(|(key, _)| !self.names(key)) {
            format!("with the label {key}")
        } else if let Some(role) = roles.into_iter().next() {
            format!("with the role {role}")
        } else {
            return Ok(());
        };
        Err(Refusal::new(
            Reason::NotAllowed,
            format!("the caller is limited to {self}, and so cannot admit nodes {excess}"),
        ))
    }
}

impl From<UserRole> for Rights {
    fn from(role: UserRole) -> Self {
        Self { role, machine_role: None, selector: Selector::default() }
    }
}

impl fmt::Display for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.role_name())?;
        if self.selector.is_empty() { Ok(()) } else { write!(f, " for {}", self.selector) }
    }
}
