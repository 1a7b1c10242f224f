//! The conventions that `hearthd` and `ctl` share: where output goes, what JSON errors look like,
//! what exit codes mean, and when to ask first.

mod manual;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, BufRead, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::OnceLock;

use clap::parser::ValueSource;
use hearth_model::{Invalid, Reason, Refusal, printable};
pub use manual::Manual;
use rustix::event::{PollFd, PollFlags, poll};
use serde_json::{Value, json};

type Listener = Box<dyn Fn(&str) -> bool + Send + Sync>;
static LISTENER: OnceLock<Listener> = OnceLock::new();

/// The flags that every command takes.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Terminal {
    /// How to print results
    #[arg(
        short,
        long,
        global = true,
        value_enum,
        default_value_t,
        env = "HEARTH_OUTPUT",
        value_name = "FORMAT"
    )]
    output: Format,

    /// Do not ask before an action that cannot be undone
    #[arg(short, long, global = true, env = "HEARTH_YES")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    yes: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

/// Why a command did not succeed. Invalid input exits 2, and everything else 1.
#[derive(Debug)]
pub struct Failure(Refusal);

impl Failure {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self(Refusal::new(reason, message))
    }

    pub fn reason(&self) -> Reason {
        self.0.reason
    }

    /// The same failure, after the name of the machine or node that it concerns.
    pub fn about(&self, subject: impl Display) -> Self {
        Self::new(self.reason(), format!("{subject}: {self}"))
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Reason::InvalidInput, message.to_string())
    }

    pub fn failed(message: impl Display) -> Self {
        Self::new(Reason::Failed, message.to_string())
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self(refusal)
    }
}

impl From<Invalid> for Failure {
    fn from(invalid: Invalid) -> Self {
        Self(invalid.into())
    }
}

impl From<hearth_files::Error> for Failure {
    fn from(error: hearth_files::Error) -> Self {
        Self::failed(error)
    }
}

impl Terminal {
    pub fn is_json(&self) -> bool {
        self.output == Format::Json
    }

    /// Prints a command's one result.
    pub fn result(&self, json: Value, text: impl Display) {
        if self.is_json() { print(format_args!("{json:#}")) } else { print(text) }
    }

    /// Prints one item of a stream.
    pub fn item(&self, json: Value, text: impl Display) {
        if self.is_json() { print(json) } else { print(text) }
    }

    /// Asks before something that cannot be undone.
    pub fn confirm(&self, what: impl Display) -> Result<(), Failure> {
        self.ask(format_args!("{what} This cannot be undone."))
    }

    /// Whether there is someone to ask.
    pub fn is_attended(&self) -> bool {
        io::stdin().is_terminal() && io::stderr().is_terminal()
    }

    /// Asks whether to go on. With no one to ask, that needs `--yes`.
    pub fn ask(&self, what: impl Display) -> Result<(), Failure> {
        if self.yes {
            return Ok(());
        }
        if !self.is_attended() {
            return Err(Failure::invalid(format_args!(
                "{what} There is no terminal to ask for confirmation; add --yes"
            )));
        }
        let _ = write!(io::stderr(), "{} Go on? [y/N] ", safe(&what));
        let mut answer = String::new();
        io::stdin().lock().read_line(&mut answer).map_err(Failure::failed)?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Failure::failed("not confirmed; nothing was changed")),
        }
    }

    /// Reports how the command ended.
    pub fn finish(&self, outcome: Result<(), Failure>) -> ExitCode {
        let Err(Failure(refusal)) = outcome else { return ExitCode::SUCCESS };
        if self.is_json() {
            print(json!({"error": {"code": refusal.reason, "message": refusal.message}}));
        }
        note(format_args!("error: {}", refusal.message));
        ExitCode::from(if refusal.reason == Reason::InvalidInput { 2 } else { 1 })
    }
}

/// Parses the command line. A usage error exits 2, and is JSON too if JSON was asked for.
pub fn parse<T: clap::Parser>() -> T {
    let matches = ignore_empty_variables(T::command()).try_get_matches();
    matches.and_then(|matches| T::from_arg_matches(&matches)).unwrap_or_else(|error| {
        let arguments: Vec<OsString> = std::env::args_os().collect();
        let wants_json = arguments
            .windows(2)
            .any(|pair| (pair[0] == "-o" || pair[0] == "--output") && pair[1] == "json")
            || arguments
                .iter()
                .any(|one| one == "-ojson" || one == "-o=json" || one == "--output=json")
            || std::env::var_os("HEARTH_OUTPUT").is_some_and(|format| format == "json");
        if wants_json && error.use_stderr() {
            let text = error.to_string();
            let message =
                text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            print(json!({"error": {"code": Reason::InvalidInput, "message": message}}));
        }
        error.exit()
    })
}

/// All the values of a repeatable global flag, in a command line that [`parse`] has taken. By itself,
/// clap drops those before a subcommand when there are more after it.
pub fn every_value<T: clap::Parser, Value: Clone + Send + Sync + 'static>(id: &str) -> Vec<Value> {
    fn copy_down(command: clap::Command, flag: &clap::Arg) -> clap::Command {
        command.mut_subcommands(|inner| copy_down(inner.arg(flag.clone()), flag))
    }
    let command = ignore_empty_variables(T::command()).mut_arg(id, |flag| flag.global(false));
    let flag = command.get_arguments().find(|flag| flag.get_id() == id).cloned();
    let matches = flag.and_then(|flag| copy_down(command, &flag).try_get_matches().ok());
    let levels = std::iter::successors(matches.as_ref(), |outer| Some(outer.subcommand()?.1));
    levels.filter_map(|level| level.get_many::<Value>(id)).flatten().cloned().collect()
}

/// Whether a global flag is on the command line that [`parse`] has taken, and does not just have its default.
pub fn is_given<T: clap::Parser>(id: &str) -> bool {
    let matches = ignore_empty_variables(T::command()).try_get_matches();
    matches.is_ok_and(|matches| matches.value_source(id) == Some(ValueSource::CommandLine))
}

/// Writes a line to standard output. A reader that has gone, such as `head`, ends the program.
pub fn print(text: impl Display) {
    match writeln!(io::stdout(), "{text}") {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        Err(error) => {
            note(format_args!("error: cannot write to standard output: {error}"));
            std::process::exit(1)
        }
    }
}

/// For a stream: ends the program as soon as its reader has gone, though it has nothing more to write.
pub fn end_with_reader() {
    std::thread::spawn(|| {
        let stdout = io::stdout();
        let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
        while poll(&mut watched, None) == Err(rustix::io::Errno::INTR) {}
        if watched[0].revents() == PollFlags::ERR {
            std::process::exit(0);
        }
    });
}

/// Writes progress or advice to standard error.
pub fn note(text: impl Display) {
    let text = safe(&text);
    if !LISTENER.get().is_some_and(|take| take(&text)) {
        let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
    }
}

/// Offers each later [`note`] to `take`, which returns whether it has shown it: for a command that fills the screen.
pub fn divert_notes(take: impl Fn(&str) -> bool + Send + Sync + 'static) {
    let _ = LISTENER.set(Box::new(take));
}

/// How many columns standard output has, if it is a terminal.
pub fn width() -> Option<usize> {
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok();
    size.map(|size| size.ws_col.into()).filter(|columns| *columns > 0)
}

pub fn warn(text: impl Display) {
    note(format_args!("warning: {text}"));
}

/// A word for a command that is shown to be pasted into a shell.
///
/// `shlex` would do, but that it can fail, and puts quotes round words as plain as `tpm=none`.
pub fn shell_word(word: impl Display) -> String {
    let word = word.to_string();
    if !word.is_empty()
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:=,@+".contains(c))
    {
        return word;
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// `HEARTH_NAME=` in an environment file means "not set".
fn ignore_empty_variables(command: clap::Command) -> clap::Command {
    let ignore = |argument: clap::Arg| {
        let value = argument.get_env().and_then(std::env::var_os);
        if value.is_some_and(|value| value.is_empty()) { argument.env(None) } else { argument }
    };
    command.mut_args(ignore).mut_subcommands(ignore_empty_variables)
}

fn safe(text: &impl Display) -> String {
    text.to_string().split('\n').map(printable).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_word_stays_text() {
        assert_eq!(shell_word("/tmp/node.toml"), "/tmp/node.toml");
        assert_eq!(shell_word("it's $(x)"), r"'it'\''s $(x)'");
    }
}
