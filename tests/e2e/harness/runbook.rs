//! Runs the commands in `docs/runbooks.md`.

use std::collections::VecDeque;

use super::{Host, Lab, Ran, run};

const PAGE: &str = include_str!("../../../docs/runbooks.md");

/// The blocks of one section that have yet to be run. A test must run them all.
pub struct Runbook<'a>(&'a Lab, VecDeque<String>);

impl<'a> Runbook<'a> {
    pub fn open(lab: &'a Lab, title: &str) -> Self {
        std::fs::copy(lab.context_file("recovery.key"), lab.path("recovery.key")).unwrap();
        let section =
            PAGE.split("\n## ").find(|section| section.lines().next() == Some(title)).unwrap();
        Self(
            lab,
            section
                .split("```sh\n")
                .skip(1)
                .map(|rest| rest.split("```").next().unwrap().into())
                .collect(),
        )
    }

    /// Puts a value where the commands have a placeholder.
    pub fn with(mut self, placeholder: &str, value: &str) -> Self {
        self.1.iter_mut().for_each(|block| *block = block.replace(placeholder, value));
        self
    }

    pub fn sections() -> usize {
        PAGE.matches("\n## ").count()
    }

    /// Runs the next block, about this host, and returns what its first command did.
    #[track_caller]
    pub fn next(&mut self, host: &Host) -> Option<Ran> {
        let (lab, mut first) = (self.0, None);
        for line in
            self.1.pop_front().unwrap().replace("10.0.0.9", &host.address().to_string()).lines()
        {
            let ran = match line.split_once(' ').unwrap() {
                ("ctl", words) => lab.ctl(words),
                ("hearthd", words) if words.starts_with("run") => {
                    host.start_with(|run| {
                        run.current_dir(lab.path("")).args(words.split(' ').skip(1))
                    });
                    continue;
                }
                ("hearthd", words) => run(lab.hearthd(host).args(words.split(' '))),
                _ => panic!("no way to run {line}"),
            };
            first = first.or(Some(ran.succeeds()));
        }
        first
    }
}

impl Drop for Runbook<'_> {
    fn drop(&mut self) {
        assert!(self.1.is_empty() || std::thread::panicking(), "not run: {:?}", self.1);
    }
}

impl Lab {
    /// `hearthd` with a host's usual settings, in the lab's directory.
    pub fn hearthd(&self, host: &Host) -> std::process::Command {
        let mut command = host.command(&host.program());
        command.envs(host.run().get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.current_dir(self.path(""));
        command
    }

    pub fn recover(&self, host: &Host, words: &str) -> Ran {
        run(self
            .hearthd(host)
            .args(["recover", "--recovery-key", "contexts/default/recovery.key"])
            .args(words.split_whitespace()))
    }
}
