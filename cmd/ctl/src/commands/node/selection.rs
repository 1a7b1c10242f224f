//! The nodes that a command is for: by name, or by a selector.

use hearth_model::{NodeState, Reason, Selector, short_list};
use hearth_proto::v1::Node;
use hearth_terminal::Failure;

use crate::client::{Session, nodes};

#[derive(clap::Args)]
pub struct Nodes {
    /// Ids, names, or unique prefixes of ids
    #[arg(value_name = "NODE", required_unless_present = "selector", conflicts_with = "selector")]
    pub nodes: Vec<String>,

    /// Every node that matches
    #[arg(short = 'l', long)]
    pub selector: Option<Selector>,
}

pub struct Selection {
    pub references: Vec<String>,
    /// Names the nodes that match only by labels that they have given themselves.
    pub claims: Option<String>,
}

impl Nodes {
    /// A selector leaves decommissioned nodes out.
    pub async fn references(self, session: &Session) -> Result<Vec<String>, Failure> {
        Ok(self.select(session).await?.references)
    }

    pub async fn select(self, session: &Session) -> Result<Selection, Failure> {
        self.select_if(session, |state| state != NodeState::Decommissioned).await
    }

    pub async fn select_if(
        self,
        session: &Session,
        suits: fn(NodeState) -> bool,
    ) -> Result<Selection, Failure> {
        let Some(selector) = self.selector else {
            return Ok(Selection { references: self.nodes, claims: None });
        };
        if selector.is_empty() {
            return Err(Failure::invalid("an empty selector would match every node; name a label"));
        }
        let mut found = nodes::list(session, &selector).await?;
        found.retain(|node| node.state.parse().is_ok_and(suits));
        if found.is_empty() {
            return Err(Failure::new(
                Reason::NotFound,
                format!("no node that this can change matches {selector}"),
            ));
        }
        let is_claim = |node: &&Node| {
            let mut granted = node.labels.clone();
            granted.retain(|key, _| !node.claimed_labels.contains(key));
            !selector.matches(&granted.try_into().unwrap_or_default())
        };
        let names: Vec<_> = found.iter().filter(is_claim).map(|node| &node.name).collect();
        let claims = (!names.is_empty()).then(|| {
            format!(
                "these nodes match only by labels that they gave themselves: {}",
                short_list(names.iter(), 10)
            )
        });
        Ok(Selection { references: found.into_iter().map(|node| node.id).collect(), claims })
    }
}
