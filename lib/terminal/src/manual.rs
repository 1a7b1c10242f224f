//! What is made from a program's command line: completions, manual pages and the reference.

use std::fmt::Write;
use std::path::PathBuf;

use clap::{Arg, Command, CommandFactory};
use serde_json::json;

use crate::{Failure, Terminal};

#[derive(clap::Subcommand)]
pub enum Manual {
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
    /// Print every command and flag in Markdown, or write the manual pages
    #[command(hide = true)]
    Manual { pages: Option<PathBuf> },
}

impl Manual {
    pub fn execute<Program: CommandFactory>(self, terminal: &Terminal) -> Result<(), Failure> {
        let mut program = Program::command();
        match self {
            Self::Completion { shell } => {
                let (name, mut script) = (program.get_name().to_owned(), Vec::new());
                clap_complete::generate(shell, &mut program, name, &mut script);
                let script = String::from_utf8_lossy(&script);
                terminal.result(json!({"script": script}), script.trim_end());
            }
            Self::Manual { pages: Some(dir) } => clap_mangen::generate_to(program, &dir)
                .map_err(hearth_files::Error::at("write to", &dir))?,
            Self::Manual { pages: None } => {
                let (mut program, mut page) =
                    (program.disable_help_subcommand(true), String::new());
                program.build();
                describe(&program, true, &mut page);
                crate::print(page.trim_end());
            }
        }
        Ok(())
    }
}

fn describe(command: &Command, is_top: bool, page: &mut String) {
    if is_top || !command.has_subcommands() {
        let is_own = |flag: &&Arg| {
            !flag.is_hide_set() && (is_top || !flag.is_global_set() && flag.get_id() != "help")
        };
        let arguments: Vec<_> = command.get_arguments().filter(is_own).collect();
        let mut usage = command.get_bin_name().unwrap_or(command.get_name()).to_owned();
        for argument in arguments.iter().filter(|one| one.is_positional() || one.is_required_set())
        {
            let _ = write!(usage, " {argument}");
        }
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        let _ = write!(page, "{} `{usage}`\n\n{about}.\n\n", if is_top { "##" } else { "###" });
        let lines: Vec<_> = arguments.into_iter().filter_map(line).collect();
        if !lines.is_empty() {
            let _ = write!(page, "{}\n\n", lines.join("\n"));
        }
    }
    for inner in command.get_subcommands().filter(|inner| !inner.is_hide_set()) {
        describe(inner, false, page);
    }
}

/// `None` if the usage has said all that there is to say.
fn line(argument: &Arg) -> Option<String> {
    let mut words =
        Vec::from_iter(argument.get_help().map(|help| help.to_string().replace('\n', " ")));
    if argument.get_action().takes_values() {
        let values: Vec<_> =
            argument.get_possible_values().iter().map(|one| one.get_name().to_owned()).collect();
        if !values.is_empty() && !argument.is_hide_possible_values_set() {
            words.push(format!("[{}]", values.join(", ")));
        }
        let default =
            argument.get_default_values().first().filter(|_| !argument.is_hide_default_value_set());
        words.extend(default.map(|value| format!("[default: {}]", value.display())));
    }
    words.extend(argument.get_env().map(|name| format!("(`{}`)", name.display())));
    let short = argument.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
    let is_told = argument.is_positional() || argument.is_required_set();
    (!words.is_empty() || !is_told)
        .then(|| format!("- `{short}{argument}` {}", words.join(" ")).trim_end().into())
}
