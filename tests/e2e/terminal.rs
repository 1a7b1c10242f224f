//! `ctl` in a real terminal, which is tmux.

use std::process::Command;

use crate::harness::*;

/// A shell that has `ctl`, in a tmux of its own.
struct Pane<'a>(&'a Lab, u16);

impl<'a> Pane<'a> {
    fn open(lab: &'a Lab, columns: u16) -> Self {
        let pane = Self(lab, columns);
        let shell = ["env", "PS1=ready>", "sh"];
        pane.tmux(
            &[&["new-session", "-d", "-x", &columns.to_string(), "-y", "24"], &shell[..]].concat(),
        )
        .succeeds();
        pane.wait(&["ready>"]);
        pane
    }

    fn tmux(&self, words: &[&str]) -> Ran {
        let path = format!(
            "{}:{}",
            program("ctl").parent().unwrap().display(),
            std::env::var("PATH").unwrap()
        );
        let mut tmux = Command::new("tmux");
        tmux.env_clear()
            .env("PATH", path)
            .env("LANG", "C.UTF-8")
            .env("HEARTH_CONFIG_DIR", self.0.path("contexts"));
        run(tmux
            .current_dir(self.0.path(""))
            .args(["-f", "/dev/null", "-S", &format!("tmux-{}", self.1)])
            .args(words))
    }

    fn keys(&self, keys: &[&str]) {
        self.tmux(&[&["send-keys"], keys].concat()).succeeds();
    }

    /// The screen, once it has these words. A line that has wrapped is one line.
    #[track_caller]
    fn wait(&self, parts: &[&str]) -> String {
        let look = || self.tmux(&["capture-pane", "-p", "-J"]).succeeds().stdout;
        eventually(look, |screen| parts.iter().all(|part| screen.contains(part)))
    }

    /// Whether it is on the alternate screen, and whether it shows the cursor.
    fn modes(&self) -> String {
        self.tmux(&["display-message", "-p", "#{alternate_on} #{cursor_flag}"]).succeeds().stdout
    }
}

impl Drop for Pane<'_> {
    fn drop(&mut self) {
        self.tmux(&["kill-server"]);
    }
}

#[test]
fn top_and_the_tables_fit_and_ctrl_c_leaves_the_terminal_as_it_was() {
    let (lab, [_first, _second, third]) = Lab::with_members(1, "");
    lab.json(&format!("node label node-2 example.com/long={}", "x".repeat(60)));
    for columns in [80, 200] {
        let pane = Pane::open(&lab, columns);
        pane.keys(&["stty -g >before; ctl node list; echo listed $?", "Enter"]);
        let screen = pane.wait(&["listed 0", "NAME", "HEALTH", "node-3"]);
        assert!(
            screen.lines().all(|line| line.trim_end().chars().count() <= columns.into()),
            "{screen}"
        );
        assert_eq!(screen.contains("present-and-used"), columns == 200, "{screen}");

        pane.keys(&["ctl top; stty -g | cmp - before; echo left $?", "Enter"]);
        pane.wait(&["3 healthy", "Members: 1", "leader", "Nodes: 3", "node.label", "q quit"]);
        assert_eq!(pane.modes(), "1 0\n");
        third.kill();
        pane.wait(&["1 unreachable", "not connected"]);
        third.start();
        pane.wait(&["3 healthy"]);
        pane.keys(&["C-c"]);
        pane.wait(&["listed 0", "left 0"]);
        assert_eq!(pane.modes(), "0 1\n");
    }
    assert_eq!(lab.json("top")["nodes"].as_array().unwrap().len(), 3);
}
