//! What a person at the machine sees. A screen is drawn afresh; a serial line gets a running log, with
//! the status in it whenever that changes. Nothing is read from either.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use anyhow::Context as _;
use hearth_model::printable;
use hearth_supervisor::{Context, runnable};
use rustix::fs::OFlags;
use tokio::sync::watch;

use super::{Platform, attribute};

const LINES_KEPT: usize = 256;
const FRAME: Duration = Duration::from_millis(50);
const LABEL_WIDTH: usize = 11;

/// The latest log lines. A console that is slow misses some, and holds nothing up.
#[derive(Clone, Default)]
pub struct Console(watch::Sender<Log>);

#[derive(Default)]
struct Log {
    lines: VecDeque<String>,
    count: usize,
}

impl Console {
    pub fn log(&self, line: &str) {
        self.0.send_modify(|log| {
            if log.lines.len() == LINES_KEPT {
                log.lines.pop_front();
            }
            log.lines.push_back(printable(line));
            log.count += 1;
        });
    }
}

pub(super) async fn run(platform: Platform, context: Context) -> anyhow::Result<()> {
    for name in attribute("/sys/class/tty/console/active").unwrap_or_default().split_whitespace() {
        context.spawn(name, runnable(&(platform.clone(), name.to_owned()), show))?;
    }
    Ok(())
}

async fn show((platform, name): (Platform, String), context: Context) -> anyhow::Result<()> {
    let (stop, path) = (context.stop_signal(), format!("/dev/{name}"));
    let flags = OFlags::NOCTTY.bits().cast_signed();
    let open = move || File::options().write(true).custom_flags(flags).open(path);
    let mut terminal =
        tokio::task::spawn_blocking(open).await?.context("cannot open the console")?;
    let is_screen = name.strip_prefix("tty").is_some_and(|rest| rest.parse::<u8>().is_ok());
    let (mut logs, mut addresses) =
        (platform.console.0.subscribe(), platform.addresses.subscribe());
    let mut fingerprints = platform.fingerprint.subscribe();
    let (mut shown, mut lines_shown, mut is_last) = (Vec::new(), 0, false);
    context.healthy();
    loop {
        let (status, fields) = (platform.status.current(), fields(&platform));
        let text = {
            let log = logs.borrow_and_update();
            let fresh = log.count - std::mem::replace(&mut lines_shown, log.count);
            if is_screen {
                let size = rustix::termios::tcgetwinsize(&terminal);
                let (columns, rows) = size.map_or((80, 25), |size| (size.ws_col, size.ws_row));
                screen(&fields, &log.lines, columns.into(), rows.into())
            } else {
                let lines = log.lines.iter().skip(log.lines.len().saturating_sub(fresh)).cloned();
                let block = (fields != shown).then(|| format!("\n{}\n", fields.join("\n")));
                lines.chain(block).map(|line| line + "\n").collect()
            }
        };
        shown = fields;
        let write = move || terminal.write_all(text.as_bytes()).map(|()| terminal);
        terminal = tokio::task::spawn_blocking(write).await??;
        if is_last {
            return Ok(());
        }
        tokio::select! {
            _ = logs.changed() => {}
            _ = addresses.changed() => {}
            _ = fingerprints.changed() => {}
            _ = platform.status.wait_for(|now| *now != status) => {}
            () = stop.raised() => is_last = true,
        }
        tokio::time::sleep(FRAME).await;
    }
}

fn fields(platform: &Platform) -> Vec<String> {
    let status = platform.status.current();
    let host_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    let name = platform.status.name();
    let addresses: Vec<_> = platform.addresses.borrow().iter().map(ToString::to_string).collect();
    let fields = [
        ("Name:", name.or_else(|| Some(host_name()).filter(|name| name != "(none)"))),
        ("Node:", status.node_id.map(|id| id.to_string())),
        ("Addresses:", Some(addresses.join(" ")).filter(|all| !all.is_empty())),
        ("Phase:", Some(status.phase.to_string())),
        ("Reason:", status.reason),
        ("CA pin:", status.ca_pin.map(|pin| pin.to_string())),
        (
            "Machine:",
            platform.fingerprint.borrow().as_ref().map(|hex| format!("fingerprint {hex}")),
        ),
    ];
    let line = |(label, value): (&str, Option<String>)| {
        format!("{label:LABEL_WIDTH$}{}", printable(value.as_deref().unwrap_or("-")))
    };
    fields.map(line).into()
}

/// The fields whole, and under them as much of the log as fits.
fn screen(fields: &[String], log: &VecDeque<String>, columns: usize, rows: usize) -> String {
    // Writing in the last column or below the last row would scroll.
    let width = columns.max(LABEL_WIDTH + 2) - 1;
    let wrap = |line: &String| {
        let characters: Vec<_> = line.chars().collect();
        characters.chunks(width).map(String::from_iter).collect::<Vec<_>>()
    };
    let mut lines = vec![format!("Hearth {}", env!("CARGO_PKG_VERSION")), String::new()];
    lines.extend(fields.iter().flat_map(wrap).chain([String::new()]));
    let room = rows.saturating_sub(lines.len());
    let tail: Vec<_> = log.iter().skip(log.len().saturating_sub(room)).flat_map(wrap).collect();
    lines.extend_from_slice(&tail[tail.len().saturating_sub(room)..]);
    lines.truncate(rows);
    format!("\x1b[?25l\x1b[H{}\x1b[J", lines.join("\x1b[K\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_screen_keeps_the_fields_and_the_latest_lines_within_its_size() {
        let console = Console::default();
        (0..1000).for_each(|number| console.log(&format!("line {number}\x1b[2J")));
        let fields = [format!("Reason: {}", "x".repeat(100))];
        let text = screen(&fields, &console.0.borrow().lines, 80, 10);
        let lines: Vec<_> = text.split("\x1b[K\n").collect();
        assert_eq!(lines.len(), 10);
        assert_eq!([lines[2], lines[3]].concat(), fields[0]);
        assert_eq!(lines[9], "line 999\\u{1b}[2J\x1b[J");
        assert_eq!(console.0.borrow().lines.len(), LINES_KEPT);
    }
}
