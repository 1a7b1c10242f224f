//! `ctl top`: follows nodes, members, rollouts and events, and reads the keyboard. [`screen`] draws them.

mod rollouts;
mod screen;

use std::cell::RefCell;
use std::io::{IsTerminal, stdin, stdout};
use std::sync::mpsc::sync_channel;
use std::time::Duration;

use hearth_model::Selector;
use hearth_terminal::Failure;
use jiff::Timestamp;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use screen::Screen;
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, sleep_until};

use super::audit;
use crate::client::{Globals, Session, nodes};
use crate::output::{self, cluster};

const EVENTS_SINCE: Duration = Duration::from_hours(24);
const STATUS_INTERVAL: Duration = Duration::from_secs(2);
/// The lists behind them have a line for each node.
const ROLLOUTS_INTERVAL: Duration = Duration::from_secs(5);
/// News is drawn at most this often; a key is answered at once.
const FRAME: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Top {
    /// Only the nodes that match
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
}

/// Puts the terminal back as it was, however the view ends.
struct FullScreen(ratatui::DefaultTerminal);

impl Top {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let (session, selector) =
            (Session::open(globals).await?, self.selector.unwrap_or_default());
        let screen = Screen::new(session.status().await?);
        let since = Timestamp::now().checked_sub(EVENTS_SINCE).ok();
        if globals.terminal.is_json() || !stdout().is_terminal() || !stdin().is_terminal() {
            return print_once(&session, &selector, since, screen, globals).await;
        }
        let (screen, news) = (RefCell::new(screen), Notify::new());
        let change = |change: &mut dyn FnMut(&mut Screen)| {
            change(&mut screen.borrow_mut());
            news.notify_one();
        };
        let nodes = nodes::follow(&session, &selector, |mut page| {
            change(&mut |screen| screen.take_nodes(std::mem::take(&mut page)))
        });
        let events = audit::follow(&session, since, |entry| {
            change(&mut |screen| screen.take_event(entry.clone()))
        });
        let status = async {
            loop {
                sleep(STATUS_INTERVAL).await;
                if let Ok(status) = session.status().await {
                    change(&mut |screen| screen.take_status(status.clone()));
                }
            }
        };
        let rollouts = async {
            loop {
                if let Ok(all) = rollouts::list(&session).await {
                    change(&mut |screen| screen.take_rollouts(all.clone()));
                }
                sleep(ROLLOUTS_INTERVAL).await;
            }
        };
        tokio::select! {
            never = rollouts => never,
            outcome = interact(&screen, &news) => outcome.map_err(|error| Failure::failed(format_args!("cannot use the terminal: {error}"))),
            outcome = nodes => outcome,
            outcome = events => outcome,
            never = status => never,
        }
    }
}

/// With no one to watch, it is one look.
async fn print_once(
    session: &Session,
    selector: &Selector,
    since: Option<Timestamp>,
    screen: Screen,
    globals: &Globals,
) -> Result<(), Failure> {
    let nodes = nodes::list(session, selector).await?;
    let events = audit::read(session, since).await?;
    let events = &events[events.len().saturating_sub(screen::EVENTS_KEPT)..];
    let rollouts = rollouts::list(session).await?;
    let json = json!({
        "cluster": cluster::status_json(screen.status()),
        "nodes": nodes.iter().map(output::node::json).collect::<Value>(),
        "rollouts": rollouts.iter().map(rollouts::json).collect::<Value>(),
        "events": events.iter().map(audit::json).collect::<Value>(),
    });
    let mut text = vec![
        cluster::status_text(screen.status()),
        output::node::table(&nodes),
        screen::event_table(events.iter(), None),
    ];
    if !rollouts.is_empty() {
        text.insert(1, rollouts::table(&rollouts, None));
    }
    globals.terminal.result(json, text.join("\n\n"));
    Ok(())
}

async fn interact(screen: &RefCell<Screen>, news: &Notify) -> std::io::Result<()> {
    let [terminate, interrupt, hangup] =
        [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()].map(signal);
    let (mut terminate, mut interrupt, mut hangup) = (terminate?, interrupt?, hangup?);
    let mut terminal = FullScreen(ratatui::try_init().inspect_err(|_| _ = ratatui::try_restore())?);
    // Once this function has returned, notes go to standard error again.
    let (note_sender, notes) = sync_channel::<String>(16);
    hearth_terminal::divert_notes(move |note| {
        !matches!(
            note_sender.try_send(note.into()),
            Err(std::sync::mpsc::TrySendError::Disconnected(_))
        )
    });
    let (input_sender, mut input) = mpsc::channel(16);
    std::thread::spawn(move || {
        while event::read().is_ok_and(|event| input_sender.blocking_send(event).is_ok()) {}
    });
    loop {
        notes.try_iter().for_each(|note| screen.borrow_mut().take_note(note));
        terminal.0.draw(|frame| screen.borrow_mut().draw(frame))?;
        let next_frame = Instant::now() + FRAME;
        let due = async {
            let _ = tokio::time::timeout(STATUS_INTERVAL, news.notified()).await;
            sleep_until(next_frame).await;
        };
        tokio::select! {
            () = due => {}
            event = input.recv() => match event {
                Some(Event::Key(key)) if is_quit(key) => return Ok(()),
                Some(Event::Key(key)) => screen.borrow_mut().press(key.code),
                Some(_) => {}
                None => return Ok(()),
            },
            _ = terminate.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
            _ = hangup.recv() => return Ok(()),
        }
    }
}

fn is_quit(key: KeyEvent) -> bool {
    let is_control = key.modifiers.contains(KeyModifiers::CONTROL);
    matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
        || is_control && matches!(key.code, KeyCode::Char('c' | 'd'))
}

impl Drop for FullScreen {
    fn drop(&mut self) {
        // If this fails, the terminal has gone.
        let _ = ratatui::try_restore();
    }
}
