//! The state that `ctl top` has collected, and how that state is drawn.

use std::collections::{BTreeMap, HashMap, VecDeque};

use hearth_model::{Health, NodeState, printable};
use hearth_proto::convert::time_from_wire;
use hearth_proto::v1::{AuditEntry, GetStatusResponse, Node, WatchNodesResponse};
use ratatui::Frame;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span, Text};
use ratatui::widgets::{Block, Borders, Paragraph};

use super::rollouts::{self, Rollout};
use crate::client::nodes::natural_order;
use crate::output;

pub const EVENTS_KEPT: usize = 20;

#[derive(Default)]
pub struct Screen {
    status: GetStatusResponse,
    nodes: HashMap<String, Node>,
    rollouts: Vec<Rollout>,
    /// The oldest first.
    events: VecDeque<AuditEntry>,
    /// Why the view may be out of date.
    note: Option<String>,
    /// The first node that is shown, and how many fit.
    scroll: usize,
    page: usize,
    has_colour: bool,
}

/// The order of the list.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Severity {
    Bad,
    Waiting,
    Good,
    Idle,
}

impl Screen {
    pub fn new(status: GetStatusResponse) -> Self {
        let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Self { status, page: 1, has_colour, ..Default::default() }
    }

    pub fn status(&self) -> &GetStatusResponse {
        &self.status
    }

    pub fn take_status(&mut self, status: GetStatusResponse) {
        (self.status, self.note) = (status, None);
    }

    pub fn take_nodes(&mut self, page: WatchNodesResponse) {
        self.nodes.extend(page.nodes.into_iter().map(|node| (node.id.clone(), node)));
        page.removed.iter().for_each(|id| drop(self.nodes.remove(id)));
    }

    pub fn take_rollouts(&mut self, rollouts: Vec<Rollout>) {
        self.rollouts = rollouts;
    }

    pub fn take_event(&mut self, entry: AuditEntry) {
        self.events.push_back(entry);
        self.events.drain(..self.events.len().saturating_sub(EVENTS_KEPT));
    }

    pub fn take_note(&mut self, note: String) {
        self.note = Some(note);
    }

    pub fn press(&mut self, key: KeyCode) {
        self.scroll = match key {
            KeyCode::Down | KeyCode::Char('j') => self.scroll.saturating_add(1),
            KeyCode::Up | KeyCode::Char('k') => self.scroll.saturating_sub(1),
            KeyCode::PageDown | KeyCode::Char(' ') => self.scroll.saturating_add(self.page),
            KeyCode::PageUp => self.scroll.saturating_sub(self.page),
            KeyCode::Home | KeyCode::Char('g') => 0,
            KeyCode::End | KeyCode::Char('G') => usize::MAX,
            _ => self.scroll,
        };
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        // Each part has a title and a header. The events get what the nodes leave, or else a share.
        let height = usize::from(frame.area().height);
        let members = (self.status.members.len() + 2).min(height / 3);
        let rollouts =
            if self.rollouts.is_empty() { 0 } else { (self.rollouts.len() + 2).min(height / 4) };
        let rest = height.saturating_sub(members + rollouts + 2);
        let events = rest.saturating_sub(self.nodes.len().max(1) + 2).max(rest / 3);
        let heights = [1, members, rollouts, rest - events, events, 1];
        let [top, members, rollouts, nodes, events, bottom] =
            Layout::vertical(heights.map(|rows| Constraint::Length(rows as u16)))
                .areas(frame.area());
        frame.render_widget(self.summary(), top);
        self.draw_members(frame, members);
        let severities = self.rollouts.iter().map(|one| match one.state.as_str() {
            "halted" | "degraded" => Severity::Bad,
            "ready" => Severity::Good,
            _ => Severity::Waiting,
        });
        let table = rollouts::table(&self.rollouts, Some(rollouts.width.into()));
        self.draw_table(frame, rollouts, "Rollouts", table, severities);
        self.draw_nodes(frame, nodes);
        let shown = self.events.iter().rev().take(usize::from(events.height).saturating_sub(2));
        let severities = shown
            .clone()
            .map(|entry| if entry.outcome == "ok" { Severity::Good } else { Severity::Waiting });
        self.draw_table(
            frame,
            events,
            "Events, in UTC",
            event_table(shown, Some(events.width.into())),
            severities,
        );
        let pending = output::or_null(&self.status.pending).map(|words| (words, Severity::Waiting));
        let footer = match self.note.as_deref().map(|note| (note, Severity::Bad)).or(pending) {
            Some((words, severity)) => Line::styled(printable(words), self.style(severity)),
            None => Line::from("q quit   ↑ ↓ PgUp PgDn Home End scroll").dim(),
        };
        frame.render_widget(footer, bottom);
    }

    fn summary(&self) -> Line<'_> {
        let mut counts = BTreeMap::<_, usize>::new();
        for node in
            self.nodes.values().filter(|node| node.state != NodeState::Decommissioned.as_str())
        {
            let word = match node.state == NodeState::Up.as_str() {
                _ if node.suspended => "suspended",
                true => &node.health,
                false => &node.state,
            };
            let severity =
                if word == Health::Healthy.as_str() { Severity::Good } else { severity(node) };
            *counts.entry((severity, word)).or_default() += 1;
        }
        let counts = counts.into_iter().map(|((severity, word), count)| {
            Span::styled(printable(&format!("   {count} {word}")), self.style(severity))
        });
        std::iter::once(printable(&self.status.domain).bold()).chain(counts).collect()
    }

    fn draw_members(&self, frame: &mut Frame, area: Rect) {
        let mut members: Vec<_> = self.status.members.iter().collect();
        members.sort_by_cached_key(|member| (member.healthy, natural_order(&member.name)));
        let rows = members.iter().map(|member| {
            let stage = if member.leader { "leader".into() } else { member.stage.clone() };
            [member.name.clone(), stage, output::yes_or_no(member.healthy), member.address.clone()]
        });
        let (table, _) = output::table_within(
            Some(area.width.into()),
            ["NAME", "STAGE", "HEALTHY", "ADDRESS"],
            rows,
            &[],
        );
        let voters = members.iter().filter(|member| member.voter);
        let margin = voters
            .clone()
            .filter(|member| member.healthy)
            .count()
            .saturating_sub(voters.count() / 2 + 1);
        let title = format!("Members: {}, and {margin} can be lost", members.len());
        let severities = members
            .iter()
            .map(|member| if member.healthy { Severity::Good } else { Severity::Bad });
        self.draw_table(frame, area, &title, table, severities);
    }

    fn draw_nodes(&mut self, frame: &mut Frame, area: Rect) {
        self.page = usize::from(area.height).saturating_sub(2).max(1);
        self.scroll = self.scroll.min(self.nodes.len().saturating_sub(self.page));
        let mut nodes: Vec<_> = self.nodes.values().collect();
        nodes.sort_by_cached_key(|node| (severity(node), natural_order(&node.name), &node.id));
        let shown = nodes.iter().skip(self.scroll).take(self.page);
        let rows = shown.clone().map(|node| output::node::row(node));
        let (table, _) = output::table_within(
            Some(area.width.into()),
            output::node::HEADER,
            rows,
            output::node::SPARE,
        );
        let title = match nodes.len() {
            all if all > self.page => {
                format!("Nodes: {} to {} of {all}", self.scroll + 1, self.scroll + self.page)
            }
            all => format!("Nodes: {all}"),
        };
        self.draw_table(frame, area, &title, table, shown.map(|node| severity(node)));
    }

    fn draw_table(
        &self,
        frame: &mut Frame,
        area: Rect,
        title: &str,
        table: String,
        severities: impl Iterator<Item = Severity>,
    ) {
        let styles = std::iter::once(Style::new().bold())
            .chain(severities.map(|severity| self.style(severity)));
        let lines: Text =
            table.lines().zip(styles).map(|(line, style)| Line::styled(line, style)).collect();
        let rule = if self.has_colour { Style::new().cyan() } else { Style::new() };
        let block =
            Block::new().borders(Borders::TOP).border_style(rule).title(format!("─ {title} "));
        frame.render_widget(Paragraph::new(lines).block(block), area);
    }

    fn style(&self, severity: Severity) -> Style {
        match severity {
            Severity::Bad if self.has_colour => Color::Red.into(),
            Severity::Waiting if self.has_colour => Color::Yellow.into(),
            Severity::Idle => Style::new().dim(),
            _ => Style::new(),
        }
    }
}

pub fn event_table<'a>(
    entries: impl Iterator<Item = &'a AuditEntry>,
    width: Option<usize>,
) -> String {
    let rows = entries.map(|entry| {
        let time = time_from_wire(entry.time).unwrap_or_default().strftime("%H:%M:%S").to_string();
        // Of an id, the start is enough here.
        let actor = entry.actor.split_once(':').filter(|(kind, _)| *kind != "system");
        let actor = actor.map_or(entry.actor.clone(), |(kind, id)| format!("{kind}:{id:.8}"));
        let target = output::or_null(&entry.target_name).unwrap_or(&entry.target).into();
        [time, actor, entry.action.clone(), target, entry.outcome.clone(), entry.detail.clone()]
    });
    let header = ["TIME", "ACTOR", "ACTION", "TARGET", "OUTCOME", "DETAIL"];
    output::table_within(width, header, rows, &["DETAIL"]).0
}

fn severity(node: &Node) -> Severity {
    match (node.state.parse(), node.health.parse()) {
        (Ok(NodeState::Decommissioned), _) => Severity::Idle,
        _ if node.suspended => Severity::Idle,
        (Ok(NodeState::Up), Ok(Health::Healthy)) if node.reason.is_empty() => Severity::Good,
        (Ok(NodeState::Up), Ok(Health::Unreachable | Health::Locked)) => Severity::Bad,
        _ => Severity::Waiting,
    }
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;

    fn fleet() -> Screen {
        let node = |number| Node {
            id: format!("{number:026}"),
            name: format!("node-{number}"),
            state: "up".into(),
            health: if number == 777 { "unreachable" } else { "healthy" }.into(),
            reason: if number == 777 { "gone\x1b[2J" } else { "" }.into(),
            ..Default::default()
        };
        let mut screen = Screen::new(GetStatusResponse::default());
        screen.take_nodes(WatchNodesResponse {
            nodes: (1..=1000).map(node).collect(),
            ..Default::default()
        });
        screen
    }

    fn drawn(screen: &mut Screen, width: u16, height: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| screen.draw(frame)).unwrap();
        terminal.backend().to_string()
    }

    #[test]
    fn among_a_thousand_the_one_in_trouble_comes_first_and_the_last_can_be_reached() {
        for width in [80, 200] {
            let mut screen = fleet();
            let first = drawn(&mut screen, width, 24);
            assert!(
                first.contains("1 unreachable   999 healthy") && first.contains(r"gone\u{1b}[2J"),
                "{first}"
            );
            assert!(first.find("node-777").unwrap() < first.find("node-1 ").unwrap(), "{first}");
            screen.press(KeyCode::End);
            let last = drawn(&mut screen, width, 24);
            assert!(last.contains("to 1000 of 1000") && last.contains("node-1000"), "{last}");
        }
    }

    #[test]
    fn no_terminal_is_too_small() {
        let mut screen = fleet();
        for (width, height) in [(1, 1), (80, 2), (3, 40), (10, 7)] {
            assert_eq!(drawn(&mut screen, width, height).lines().count(), usize::from(height));
        }
    }
}
