//! `ctl doctor`: asks the cluster for the facts, and prints what [`checks`] finds in them.

mod checks;

use std::time::Duration;

use checks::Finding;
pub use checks::Survey;
use hearth_model::{Reason, Selector, parse_duration, printable};
use hearth_proto::convert::duration_from_wire;
use hearth_terminal::{Failure, warn};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{artifact, credentials};
use crate::client::context::RECOVERY_KEY;
use crate::client::{Globals, Session, kubernetes, nodes, services};

/// The default of `--backup-age`.
pub const BACKUP_AGE: Duration = Duration::from_hours(7 * 24);

#[derive(clap::Args)]
pub struct Doctor {
    /// A backup that is older than this is too old
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = parse_duration)]
    backup_age: Duration,

    /// Exit 1 if anything is found
    #[arg(long)]
    strict: bool,
}

impl Doctor {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let session = Session::open(globals).await?;
        let findings = survey(&session, self.backup_age).await?.findings();
        globals.terminal.result(json(&findings), text(&findings));
        if self.strict && !findings.is_empty() {
            // The findings are the one document, so there is no error to print.
            std::process::exit(1);
        }
        Ok(())
    }
}

pub async fn survey(session: &Session, backup_age: Duration) -> Result<Survey, Failure> {
    let config =
        call!(session, cluster.get_config, GetConfigRequest {})?.config.unwrap_or_default();
    let info = call!(session, cluster.get_info, GetInfoRequest {})?;
    let status = session.status().await?;
    let listed = if status.user_selector.is_empty() {
        credentials::list(session, None).await
    } else {
        Ok(Vec::new())
    };
    let credentials = match listed {
        // Every user may ask, so the curator is of an earlier release.
        Err(failure) if failure.reason() == Reason::NotAllowed => {
            warn("this curator's release cannot list the credentials of revoked users");
            Vec::new()
        }
        listed => listed?,
    };
    let artifacts = match artifact::list(session, None).await {
        // A curator of an earlier release has none.
        Err(failure) if failure.reason() == Reason::NotAllowed => Vec::new(),
        listed => listed?,
    };
    let rotation = match super::ca::get(session, true).await {
        Err(failure) if failure.reason() == Reason::NotAllowed => Default::default(),
        got => got?.0,
    };
    Ok(Survey {
        updates: super::update::list_if_any(session).await?,
        rotation,
        artifacts,
        kubernetes: kubernetes::get_if_any(session).await?,
        credentials,
        now: hearth_proto::convert::time_from_wire(info.time).unwrap_or_else(Timestamp::now),
        backup_age,
        backs_itself_up: !duration_from_wire(config.backup_interval)?.is_zero(),
        config,
        status,
        nodes: nodes::list(session, &Selector::default()).await?,
        clocks: list!(session, inspection.list_clocks, ListClocksRequest {}, clocks)?,
        services: services::list(session, None, false).await?,
        recovery_key: Some(session.context().path(RECOVERY_KEY)).filter(|path| path.exists()),
    })
}

pub fn json(findings: &[Finding]) -> Value {
    let one = |one: &Finding| json!({"check": one.check, "problem": one.problem, "nodes": one.nodes, "commands": one.commands});
    json!({"findings": findings.iter().map(one).collect::<Value>()})
}

fn text(findings: &[Finding]) -> String {
    // A name or a path stays whole, so that it can be copied.
    let layout = textwrap::Options::new(hearth_terminal::width().unwrap_or(usize::MAX))
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    let paragraph = |finding: &Finding| {
        let commands =
            finding.commands.iter().map(|command| format!("\n    {}", printable(command)));
        textwrap::fill(&printable(&finding.problem), &layout) + &commands.collect::<String>()
    };
    match findings {
        [] => "Nothing needs fixing.".into(),
        _ => findings.iter().map(paragraph).collect::<Vec<_>>().join("\n\n"),
    }
}
