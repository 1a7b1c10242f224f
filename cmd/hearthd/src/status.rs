//! `hearthd status`: reads the local daemon's status socket, and can wait for a phase. It calls no curator.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use hearth_model::{Phase, Reason, format_duration, parse_duration, printable};
use hearth_node::StatusStream;
use hearth_terminal::{Failure, Terminal};
use serde_json::json;

/// How often to look for a daemon that has yet to start.
const RETRY: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub struct Status {
    /// Wait until the daemon answers and is in this phase, such as running
    #[arg(long, env = "HEARTH_WAIT", value_name = "PHASE")]
    wait: Option<Phase>,

    /// How long to wait
    #[arg(long, env = "HEARTH_TIMEOUT", value_name = "DURATION", default_value = "30s")]
    #[arg(value_parser = parse_duration)]
    timeout: Duration,
}

/// The daemon's last answer, or why there was none.
type Seen = io::Result<hearth_node::Status>;

impl Status {
    pub fn execute(self, terminal: &Terminal, state_dir: &Path) -> Result<(), Failure> {
        let mut seen = Err(ErrorKind::TimedOut.into());
        crate::block_on(async {
            // What was seen last tells whether time ran out.
            let _ = tokio::time::timeout(self.timeout, self.follow(state_dir, &mut seen)).await;
        })?;
        let status = seen.map_err(|error| no_answer(state_dir, &error))?;
        let reason = status.reason.as_deref().map(printable);
        if let Some(wanted) = self.wait.filter(|wanted| *wanted != status.phase) {
            let message = format!(
                "after {} the node is {}, not {wanted}{}",
                format_duration(self.timeout),
                status.phase,
                reason.map(|reason| format!(": {reason}")).unwrap_or_default()
            );
            return Err(Failure::new(Reason::TimedOut, message));
        }
        let lines = [
            Some(format!("Phase:   {}", status.phase)),
            status.node_id.map(|id| format!("Node:    {id}")),
            status.ca_pin.map(|pin| format!("CA pin:  {pin}")),
            reason.map(|reason| format!("Reason:  {reason}")),
        ];
        terminal.result(json!(status), lines.into_iter().flatten().collect::<Vec<_>>().join("\n"));
        Ok(())
    }

    async fn follow(&self, state_dir: &Path, seen: &mut Seen) {
        while let Err(error) = self.follow_one_daemon(state_dir, seen).await {
            let is_final = self.wait.is_none() || error.kind() == ErrorKind::PermissionDenied;
            *seen = Err(error);
            if is_final {
                return;
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn follow_one_daemon(&self, state_dir: &Path, seen: &mut Seen) -> io::Result<()> {
        let mut statuses = StatusStream::connect(state_dir).await?;
        loop {
            let status = statuses.next().await?;
            let is_wanted = self.wait.is_none_or(|wanted| wanted == status.phase);
            *seen = Ok(status);
            if is_wanted {
                return Ok(());
            }
        }
    }
}

fn no_answer(state_dir: &Path, error: &io::Error) -> Failure {
    let advice = match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            "start the daemon with `hearthd run`, or give its directory with --state-dir".into()
        }
        ErrorKind::PermissionDenied => "run this command as the daemon's user".into(),
        _ => error.to_string(),
    };
    let message = format!("no hearthd answers in {}; {advice}", state_dir.display());
    Failure::new(Reason::Unavailable, message)
}
