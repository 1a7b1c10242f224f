//! What a campaign prints at its end: what was done, and for a broken promise, what led up to it.

use std::collections::BTreeMap;
use std::path::Path;

use hearth_launcher::shell;
use hearth_terminal::{print, warn};
use jiff::Timestamp;

use crate::checker::{self, Case};
use crate::history::{self, Entry, Event, Moment, Subject};
use crate::world::World;

const CASES_SHOWN: usize = 3;
const FAULTS_SHOWN: usize = 25;

/// Returns whether no promise is broken.
pub fn print_all(world: &World, dir: &Path, is_complete: bool) -> bool {
    let entries = world.history.entries();
    print_counts(&entries);
    let broken = checker::check(&entries);
    for (promise, cases) in &broken {
        print(format_args!("BROKEN: {promise}; {} in all, of which the first:", cases.len()));
        for Case { at, what } in cases.iter().take(CASES_SHOWN) {
            print(format_args!("  {}  {what}", place(&entries, *at)));
        }
    }
    match broken.values().flatten().map(|case| case.at).min() {
        Some(first) => {
            print_faults_before(&entries, first);
            world.hosts.iter().for_each(|host| keep_state(host.machine.dir()));
            let history = dir.join(history::FILE);
            print(format_args!(
                "See {}. Beside it, each machine has its hearthd.log and state.kept.",
                history.display()
            ));
        }
        None if is_complete => print("Every promise is kept."),
        None => {}
    }
    broken.is_empty()
}

fn print_counts(entries: &[Entry]) {
    let (mut counts, mut slowest) = (BTreeMap::<String, usize>::new(), BTreeMap::new());
    for entry in entries {
        let name = match &entry.event {
            Event::Fault { kind, .. } => {
                *counts.entry(format!("faults: {kind}")).or_default() += 1;
                "faults"
            }
            Event::Recovered { kind, seconds, .. } => {
                let most = slowest.entry(format!("faults: {kind}")).or_insert(*seconds);
                *most = seconds.max(*most);
                continue;
            }
            Event::Acknowledged { .. } | Event::Removed { .. } => "changes acknowledged",
            Event::UnsyncedWriteLost { .. } => "disks seen to lose an unsynced write",
            Event::Survey { .. } => "reads of the whole cluster",
            Event::Audit { .. } => "reads of the whole audit log",
            Event::Revoked { .. } => "users revoked",
            Event::UserCall { .. } => "calls of revoked users answered",
            Event::OfflineBoot { .. } => "boots with no uplink",
            Event::Started { subject: Subject::Program, .. } => "updates started",
            Event::Started { subject: Subject::Service, .. } => "service files applied",
            Event::FellBack { .. } => "trials that fell back",
            Event::Token { .. } => "tokens raced for",
            Event::Join { .. } => "joins answered",
            _ => continue,
        };
        *counts.entry(name.into()).or_default() += 1;
    }
    for (name, count) in &counts {
        let recovery =
            slowest.get(name).map(|most| format!(" (a healthy voter again within {most:.0} s)"));
        print(format_args!("{count:>7} {name}{}", recovery.unwrap_or_default()));
    }
}

fn print_faults_before(entries: &[Entry], end: Moment) {
    let describe = |(at, entry): (Moment, &Entry)| match &entry.event {
        Event::Fault { kind, detail } => Some((at, format!("{kind}: {detail}"))),
        Event::Healed { kind, detail } => Some((at, format!("  end of {kind}: {detail}"))),
        Event::Recovered { kind, machine, .. } => {
            Some((at, format!("  {machine} has recovered from {kind}")))
        }
        Event::Started { subject: Subject::Program, version } => {
            Some((at, format!("  update to {version}")))
        }
        Event::Started { subject: Subject::Service, version } => {
            Some((at, format!("  rollout of version {version}")))
        }
        Event::FellBack { machine, reason } => {
            Some((at, format!("  {machine} fell back: {reason}")))
        }
        _ => None,
    };
    let lines: Vec<_> =
        entries[..end].iter().enumerate().rev().filter_map(describe).take(FAULTS_SHOWN).collect();
    print("The last faults before that:");
    for (at, what) in lines.iter().rev() {
        print(format_args!("  {}  {what}", place(entries, *at)));
    }
}

/// The line of the history, and its time as the daemons' logs have it.
fn place(entries: &[Entry], at: Moment) -> String {
    let time = Timestamp::from_millisecond((entries[at].time * 1000.0) as i64).unwrap_or_default();
    format!("line {:<6} {time:.3}", at + 1)
}

/// The disks end with the campaign. The daemons still run, so a file may go while it is copied.
fn keep_state(machine: &Path) {
    let copy = r#"cd "$1"; cp -a --sparse=always state state.kept || [ -d state.kept ]"#;
    if let Err(error) = shell(copy, &[machine.as_os_str()]) {
        warn(error);
    }
}
