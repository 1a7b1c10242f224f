//! A program's commands and flags, as its own `-h` lists them.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use crate::harness::*;

/// Where the search for commands starts: the programs, and the commands that no help lists.
const ROOTS: [&str; 5] = ["hearthd", "hearthd machine", "hearthd manual", "ctl", "ctl manual"];

#[derive(Default)]
pub struct Help {
    pub subcommands: Vec<String>,
    /// Each name, variable and listed value of each flag, and each place for an argument.
    accepted: BTreeSet<String>,
    /// The flags and arguments that must be given.
    required: BTreeSet<String>,
}

/// Every command by its words, such as `ctl node list`.
pub fn commands(version: Version) -> BTreeMap<String, Help> {
    let (mut found, mut waiting) = (BTreeMap::new(), ROOTS.map(String::from).to_vec());
    while let Some(command) = waiting.pop() {
        let mut words = command.split(' ');
        let mut program = Command::new(version.program(words.next().unwrap()));
        // So wide that no entry takes a second line.
        program.env_clear().env("COLUMNS", "10000").args(words).arg("-h");
        let help = Help::parse(&run(&mut program).succeeds().stdout);
        waiting.extend(help.subcommands.iter().map(|name| format!("{command} {name}")));
        found.insert(command, help);
    }
    found
}

/// What would make a command line that `old` takes fail with `new`.
fn breaks(old: &BTreeMap<String, Help>, new: &BTreeMap<String, Help>) -> Vec<String> {
    let mut found = Vec::new();
    for (command, old) in old {
        let Some(new) = new.get(command) else {
            found.push(format!("{command} has gone"));
            continue;
        };
        let gone = old.accepted.difference(&new.accepted);
        found.extend(gone.map(|what| format!("{command} no longer takes {what}")));
        let demanded = new.required.difference(&old.required);
        found.extend(demanded.map(|what| format!("{command} now requires {what}")));
    }
    found
}

impl Help {
    fn parse(page: &str) -> Self {
        let (mut help, mut heading, mut arguments) = (Self::default(), "", 0);
        for line in page.lines() {
            if let Some(usage) = line.strip_prefix("Usage: ") {
                let flags = usage.split(' ').filter(|word| word.starts_with("--"));
                help.required.extend(flags.map(String::from));
            }
            if !line.starts_with(' ') {
                heading = line;
                continue;
            }
            let (names, notes) = line.trim().split_once("  ").unwrap_or((line.trim(), ""));
            if heading == "Commands:" {
                help.subcommands.extend((names != "help").then(|| names.into()));
            } else if heading == "Arguments:" {
                arguments += 1;
                let name = format!("argument {arguments}");
                help.required.extend(names.starts_with('<').then(|| name.clone()));
                help.accepted.extend(names.ends_with("...").then(|| format!("several of {name}")));
                help.accept(&name, notes);
            } else if names.starts_with('-') {
                let (flags, values): (Vec<_>, Vec<_>) =
                    names.split([',', ' ']).partition(|word| word.starts_with('-'));
                let form = if values.concat().is_empty() { "alone" } else { "with a value" };
                for flag in flags.into_iter().chain(listed(notes, &["alias", "aliases"])) {
                    help.accept(&format!("{flag} {form}"), notes);
                }
            }
        }
        help
    }

    fn accept(&mut self, name: &str, notes: &str) {
        let details = listed(notes, &["env", "possible values"]);
        self.accepted.extend(details.into_iter().map(|detail| format!("{name}: {detail}")));
        self.accepted.insert(name.into());
    }
}

/// The items of the notes with these titles, such as `[possible values: text, json]`.
fn listed<'a>(notes: &'a str, titles: &[&str]) -> Vec<&'a str> {
    let notes = notes.split('[').filter_map(|note| note.split_once(']')?.0.split_once(": "));
    let wanted = notes.filter(|(title, _)| titles.contains(title));
    wanted.flat_map(|(_, items)| items.split(", ")).collect()
}

#[test]
fn no_command_flag_or_variable_has_gone() {
    let [old, new] = Version::BOTH.map(commands);
    assert!(old["ctl node role add"].accepted.contains("--context with a value: HEARTH_CONTEXT="));
    assert_eq!(breaks(&old, &new), [""; 0]);
}

#[test]
fn each_kind_of_break_is_found_and_an_addition_is_none() {
    let page = "Usage: ctl list [OPTIONS] [NODE]...\n\nArguments:\n  [NODE]...  Names\n\nOptions:\n  \
                -o, --output <F>  How [env: OUT=] [possible values: text, json]\n      \
                --watch           Go on [alias: --follow]\n";
    let only = |page: &str| BTreeMap::from([("list".to_owned(), Help::parse(page))]);
    assert_eq!(breaks(&only(page), &BTreeMap::new()), ["list has gone"]);
    assert_eq!(breaks(&only(page), &only(&format!("{page}      --new  More\n"))), [""; 0]);
    for (before, after, message) in [
        ("-o, ", "    ", "no longer takes -o with a value"),
        ("--watch ", "--watch <N>", "no longer takes --watch alone"),
        (" [alias: --follow]", "", "no longer takes --follow alone"),
        ("OUT=", "FORMAT=", "no longer takes --output with a value: OUT="),
        (", json", "", "no longer takes --output with a value: json"),
        ("[NODE]...", "[NODE]", "no longer takes several of argument 1"),
        ("[NODE]", "<NODE>", "now requires argument 1"),
        ("[OPTIONS]", "[OPTIONS] --output <F>", "now requires --output"),
    ] {
        let found = breaks(&only(page), &only(&page.replace(before, after)));
        assert!(found.contains(&format!("list {message}")), "{message}: {found:?}");
    }
}
