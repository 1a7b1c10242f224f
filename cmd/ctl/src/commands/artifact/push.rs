//! `ctl artifact push`: sends one curator what it lacks, and waits until a majority of the members has it.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use hearth_artifact::Pace;
use hearth_artifact::container::Choice;
use hearth_model::Reason;
use hearth_model::artifact::ArtifactName;
use hearth_proto::v1::PushArtifactResponse;
use hearth_terminal::{Failure, warn};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use super::input::Input;
use crate::client::{Globals, Session, Wait};

const BAR: &str = "{msg:8} {wide_bar} {bytes}/{total_bytes}";
/// How often a push may move to another curator, and start again there.
const MAX_RESTARTS: usize = 16;
/// How long too many members may fail before the push does. Each tries again in this time.
const FAILURE_GRACE: Duration = Duration::from_secs(15);

pub async fn run(
    name: &ArtifactName,
    path: &Path,
    choice: &Choice,
    globals: &Globals,
) -> Result<(), Failure> {
    let (json, text) = push(name, path, choice, globals).await?;
    globals.terminal.result(json, text);
    Ok(())
}

/// Returns the result, as JSON and as text.
pub async fn push(
    name: &ArtifactName,
    path: &Path,
    choice: &Choice,
    globals: &Globals,
) -> Result<(serde_json::Value, String), Failure> {
    // It draws only on a terminal.
    let style = ProgressStyle::with_template(BAR).map_err(Failure::failed)?;
    let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
    let input = Input::read(path, choice, &bar)?;
    let session = Session::open(globals).await?;
    bar.set_message("Sending");
    bar.set_position(0);
    let push = Push { session: &session, name, input: &input, bar, uploaded: Default::default() };
    let changed = push.send().await?;
    let uploaded = push.uploaded.get();
    drop(push);
    wait_for_majority(&session, name, globals).await?;

    let (digest, size) = (input.contents.digest, input.contents.size);
    let json = json!({"changed": changed, "name": name, "digest": digest, "size": size, "uploaded": uploaded});
    let text = format!(
        "Artifact {name} {} stored: {}, {}, {digest}. Sent {}.",
        if changed { "is" } else { "is already" },
        input.contents.kind,
        HumanBytes(size),
        HumanBytes(uploaded),
    );
    Ok((json, text))
}

struct Push<'a> {
    session: &'a Session,
    name: &'a ArtifactName,
    input: &'a Input,
    bar: ProgressBar,
    uploaded: std::cell::Cell<u64>,
}

impl Push<'_> {
    /// Returns whether the name is new.
    async fn send(&self) -> Result<bool, Failure> {
        let (mut manifest_pace, mut chunk_pace) = (Pace::default(), Pace::default());
        let (mut manifest_offset, mut restarts) = (None, 0);
        loop {
            let reply = self.ask(manifest_offset, &mut manifest_pace).await?;
            if reply.done {
                return Ok(reply.changed);
            }
            manifest_offset = reply.manifest_offset;
            let mut missing: VecDeque<Range<u64>> =
                reply.missing.into_iter().map(Range::from).collect();
            let sent = chunk_pace.run(|most| {
                let range = missing.pop_front()?;
                let piece = self.input.manifest.piece(&range, most)?;
                if piece.end < range.end {
                    missing.push_front(piece.end..range.end);
                }
                Some((piece.end - piece.start, self.send_chunks(piece)))
            });
            match sent.await {
                Err(failure) if failure.reason() == Reason::NotFound && restarts < MAX_RESTARTS => {
                    restarts += 1
                }
                Err(failure) if failure.reason() == Reason::InvalidInput => {
                    return Err(failure.about("the file has changed during the push"));
                }
                sent => sent?,
            }
        }
    }

    /// Asks what the curator needs next, and gives it the piece of the manifest that it has asked for.
    async fn ask(
        &self,
        offset: Option<u64>,
        pace: &mut Pace,
    ) -> Result<PushArtifactResponse, Failure> {
        let Input { manifest, contents, system, file_name, bundle, .. } = self.input;
        let rest = offset
            .and_then(|offset| manifest.as_bytes().get(offset as usize..))
            .unwrap_or_default();
        let (piece, start) = (&rest[..rest.len().min(pace.piece_bytes() as usize)], Instant::now());
        let reply = call!(
            self.session,
            artifacts.push_artifact,
            PushArtifactRequest {
                name: self.name.to_string(),
                contents: Some(contents.into()),
                system: system.map(Into::into),
                file_name: file_name.clone().unwrap_or_default(),
                kubernetes_version: bundle.iter().map(|it| it.kubernetes.to_string()).collect(),
                etcd_version: bundle.iter().map(|it| it.etcd.to_string()).collect(),
                manifest_offset: offset.unwrap_or(0),
                manifest: piece.into(),
            }
        );
        pace.note(piece.len() as u64, start.elapsed());
        reply
    }

    async fn send_chunks(&self, range: Range<u64>) -> Result<(), Failure> {
        let (mut data, digest) =
            (vec![0; (range.end - range.start) as usize], self.input.contents.digest);
        self.input.file.read_exact_at(&mut data, range.start).map_err(Failure::invalid)?;
        call!(
            self.session,
            artifacts.push_chunks,
            PushChunksRequest { digest: digest.to_string(), offset: range.start, data }
        )?;
        self.uploaded.update(|bytes| bytes + range.end - range.start);
        self.bar.set_position(self.bar.position().max(range.end));
        Ok(())
    }
}

/// A large artifact takes long to copy, so there is no limit while the members make no error, unless one is given.
async fn wait_for_majority(
    session: &Session,
    name: &ArtifactName,
    globals: &Globals,
) -> Result<(), Failure> {
    let mut wait = Wait::new(globals.given_timeout().unwrap_or(Duration::from_hours(24)));
    let mut last_hope = Instant::now();
    loop {
        let artifact = super::list(session, Some(name)).await?.pop().unwrap_or_default();
        if artifact.has_majority {
            if !artifact.problem.is_empty() {
                warn(format_args!("a member lacks the artifact: {}", artifact.problem));
            }
            return Ok(());
        }
        if artifact.expects_majority {
            last_hope = Instant::now();
        } else if last_hope.elapsed() > FAILURE_GRACE {
            return Err(Failure::failed(format!(
                "{name} is not on a majority of the members: {}. They keep trying; `ctl artifact list` shows the result",
                artifact.problem
            )));
        }
        let cause = format!("{name} is not on a majority of the members yet. {}", artifact.problem);
        wait.pause_or_time_out(cause.trim_end()).await?;
    }
}
