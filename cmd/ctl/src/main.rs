//! `ctl`: Hearth's command-line client.
//!
//! [`client`] reaches a cluster, [`output`] shows what the cluster says, and [`commands`] puts the two
//! together. Each imports only from those before it.

#[macro_use]
mod client;
mod commands;
mod output;

use std::process::ExitCode;

use clap::Parser;
use hearth_terminal::Failure;

use crate::client::Globals;
use crate::commands::Command;

/// Makes and runs Hearth clusters
#[derive(Parser)]
#[command(version, after_help = "To try Hearth on this machine, run `ctl dev up`.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    #[command(flatten, next_help_heading = "Global options")]
    globals: Globals,
}

fn main() -> ExitCode {
    let Arguments { command, mut globals } = hearth_terminal::parse();
    globals.endpoint = hearth_terminal::every_value::<Arguments, _>("endpoint");
    globals.is_timeout_given = hearth_terminal::is_given::<Arguments>("timeout");
    let outcome = (tokio::runtime::Builder::new_current_thread().enable_all().build())
        .map_err(Failure::failed)
        .and_then(|runtime| {
            let outcome = runtime.block_on(Box::pin(command.execute::<Arguments>(&globals)));
            // A name lookup that hangs must not outlast the timeout.
            runtime.shutdown_background();
            outcome
        });
    client::context::job::clean_up();
    globals.terminal.finish(outcome)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_command_line_is_well_formed() {
        Arguments::command().debug_assert();
    }
}
