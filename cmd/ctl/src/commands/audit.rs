//! `ctl audit`: the audit log, once or as a stream. `ctl top` follows the same stream.

use std::collections::BTreeSet;
use std::time::Duration;

use hearth_client::Connection;
use hearth_model::{Invalid, parse_duration, printable};
use hearth_proto::convert::{time_from_wire, time_to_wire};
use hearth_proto::v1::{AuditEntry, ReadAuditRequest};
use hearth_terminal::{Failure, print};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::client::{Globals, Session};
use crate::output;

/// Curators' clocks may be this far apart, so a new entry may be dated this long before the last.
const OVERLAP: Duration = Duration::from_mins(10);

#[derive(clap::Args)]
pub struct Audit {
    /// Only from this time on: 2030-01-31T12:00:00Z, a date (in UTC), or a duration ago, such as 2h
    #[arg(long, value_name = "TIME", value_parser = parse_since)]
    since: Option<Timestamp>,
    /// Then print each new entry, until interrupted
    #[arg(short, long)]
    follow: bool,
}

impl Audit {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let session = Session::open(globals).await?;
        if self.follow {
            let print = |entry: AuditEntry| {
                let [time, actor, action, target, outcome, detail] = row(&entry);
                let line =
                    format!("{time}  {actor:14}  {action:19}  {target:12}  {outcome:7}  {detail}");
                globals.terminal.item(json(&entry), printable(line.trim_end()));
            };
            return follow(&session, self.since, print).await;
        }
        let entries = read(&session, self.since).await?.into_iter();
        print(match globals.terminal.is_json() {
            true => output::json_array(entries.map(|entry| json(&entry))),
            false => output::table_sparing(
                ["TIME", "ACTOR", "ACTION", "TARGET", "OUTCOME", "DETAIL"],
                entries.map(|entry| row(&entry)),
                &["DETAIL"],
            ),
        });
        Ok(())
    }
}

pub async fn read(session: &Session, since: Option<Timestamp>) -> Result<Vec<AuditEntry>, Failure> {
    let since = since.map(time_to_wire);
    list!(session, audit.read_audit, ReadAuditRequest { since, follow: false }, entries)
}

/// After a break it reads again from a little before the last entry, and leaves out what it has shown.
pub async fn follow(
    session: &Session,
    mut since: Option<Timestamp>,
    mut take: impl FnMut(AuditEntry),
) -> Result<(), Failure> {
    let (mut shown, mut has_opened) = (BTreeSet::<(Option<Timestamp>, String)>::new(), false);
    loop {
        let request = ReadAuditRequest { since: since.map(time_to_wire), follow: true };
        let open = async |curator: Connection| curator.audit().read_audit(request).await;
        let mut stream = session.open_stream("ReadAudit", open, &mut has_opened).await?;
        let refusal = loop {
            let entries = match session.next(&mut stream).await {
                Ok(page) => page.entries,
                Err(refusal) => break refusal,
            };
            for entry in entries {
                let time = time_from_wire(entry.time);
                if shown.insert((time, entry.id.clone())) {
                    take(entry);
                }
                since = since.max(time.and_then(|time| time.checked_sub(OVERLAP).ok()));
            }
            shown = shown.split_off(&(since, String::new()));
        };
        session.resume_after(refusal).await?;
    }
}

pub fn parse_since(text: &str) -> Result<Timestamp, Invalid> {
    let ago = || Timestamp::now().checked_sub(parse_duration(text).ok()?).ok();
    let time = text.trim().parse().or_else(|_| format!("{}T00:00:00Z", text.trim()).parse());
    time.ok().or_else(ago).ok_or_else(|| {
        Invalid::new("write a time such as 2030-01-31T12:00:00Z, a date, or a duration such as 2h")
    })
}

pub fn json(entry: &AuditEntry) -> Value {
    json!({
        "time": output::time(entry.time),
        "actor": entry.actor,
        "action": entry.action,
        "target": entry.target,
        "outcome": entry.outcome,
        "target_name": output::or_null(&entry.target_name),
        "detail": output::or_null(&entry.detail),
        "address": output::or_null(&entry.address),
        "id": entry.id,
    })
}

fn row(entry: &AuditEntry) -> [String; 6] {
    let target = match output::or_null(&entry.target_name) {
        Some(name) => format!("{name} ({})", entry.target.chars().take(8).collect::<String>()),
        None => entry.target.clone(),
    };
    [
        output::time(entry.time).unwrap_or_default(),
        entry.actor.clone(),
        entry.action.clone(),
        target,
        entry.outcome.clone(),
        entry.detail.clone(),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_times() {
        hearth_fuzz::fuzz(&["2030-01-31T12:00:00Z", "2030-01-31", "2h"], |bytes| {
            let text = String::from_utf8_lossy(bytes);
            let Ok(time) = parse_since(&text) else { return false };
            assert_eq!(time_from_wire(Some(time_to_wire(time))), Some(time));
            true
        });
    }
}
