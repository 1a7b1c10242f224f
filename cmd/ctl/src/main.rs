//! `ctl`: Hearth's command-line client.
//!
//! [`client`] reaches a cluster, [`output`] shows what the cluster says, and [`commands`] puts the two
//! together. Each imports only from those before it. This file has only the list of commands.

#[macro_use]
mod client;
mod commands;
mod output;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use hearth_terminal::Failure;

use crate::client::Globals;
use crate::commands::*;

/// Makes and runs Hearth clusters
#[derive(Parser)]
#[command(version, after_help = "To try Hearth on this machine, run `ctl dev up`.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    #[command(flatten, next_help_heading = "Global options")]
    globals: Globals,
}

#[derive(Subcommand)]
enum Command {
    /// Run a cluster on this machine, to try things out
    #[command(subcommand)]
    Dev(dev::Command),
    /// Make the owner's keys, and the node file for a cluster's first node
    Init(init::Init),
    /// Claim the cluster that was made from that file
    Takeownership(ownership::TakeOwnership),
    /// Swap an invitation for a certificate, and remove its file
    Login(login::Login),
    /// Choose among the clusters that you have keys for
    #[command(subcommand)]
    Context(contexts::Command),
    /// Look at the cluster, and change its settings
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// List, approve, label and remove nodes
    #[command(subcommand)]
    Node(node::Command),
    /// Make, refresh and revoke the tokens that admit nodes
    #[command(subcommand)]
    Token(token::Command),
    /// Manage the named credentials of images that enrol many machines
    #[command(subcommand)]
    Registration(registration::Command),
    /// Make running machines into nodes, over SSH
    Enroll(Box<enroll::Enroll>),
    /// Build disk images whose operating system is Hearth
    #[command(subcommand)]
    Image(image::Command),
    /// Manage the records that each admit one machine's key
    #[command(subcommand)]
    Host(host::Command),
    /// Say which TPMs and which boot states the cluster accepts
    #[command(subcommand)]
    Attestation(attestation::Command),
    /// Invite, list and revoke people
    #[command(subcommand)]
    User(user::Command),
    /// Replace the owner key
    #[command(subcommand)]
    Owner(rotate::Owner),
    /// Replace the recovery key
    #[command(subcommand)]
    Recovery(rotate::Recovery),
    /// Show who has changed what, and who was refused
    Audit(audit::Audit),
    /// Take and check backups of the cluster's records
    #[command(subcommand)]
    Backup(backup::Command),
    /// Declare the programs that nodes run, and see how they are doing
    #[command(subcommand)]
    Service(service::Command),
    /// Find what will cause problems later, and say how to fix it
    Doctor(doctor::Doctor),
    /// Watch nodes, members and events; q ends it
    Top(top::Top),
    #[command(flatten)]
    Manual(hearth_terminal::Manual),
}

fn main() -> ExitCode {
    let Arguments { command, mut globals } = hearth_terminal::parse();
    globals.endpoint = hearth_terminal::every_value::<Arguments, _>("endpoint");
    globals.is_timeout_given = hearth_terminal::is_given::<Arguments>("timeout");
    let outcome = (tokio::runtime::Builder::new_current_thread().enable_all().build())
        .map_err(Failure::failed)
        .and_then(|runtime| {
            let outcome = runtime.block_on(Box::pin(execute(command, &globals)));
            // A name lookup that hangs must not outlast the timeout.
            runtime.shutdown_background();
            outcome
        });
    globals.terminal.finish(outcome)
}

async fn execute(command: Command, globals: &Globals) -> Result<(), Failure> {
    match command {
        Command::Dev(command) => command.execute(globals).await,
        Command::Init(command) => command.execute(globals),
        Command::Takeownership(command) => command.execute(globals).await,
        Command::Context(command) => command.execute(globals),
        Command::Cluster(command) => command.execute(globals).await,
        Command::Node(command) => command.execute(globals).await,
        Command::Token(command) => command.execute(globals).await,
        Command::Backup(command) => command.execute(globals).await,
        Command::Login(command) => command.execute(globals).await,
        Command::Registration(command) => command.execute(globals).await,
        Command::Enroll(command) => command.execute(globals).await,
        Command::Image(command) => command.execute(globals).await,
        Command::Host(command) => command.execute(globals).await,
        Command::User(command) => command.execute(globals).await,
        Command::Owner(command) => command.execute(globals).await,
        Command::Recovery(command) => command.execute(globals).await,
        Command::Audit(command) => command.execute(globals).await,
        Command::Attestation(command) => command.execute(globals).await,
        Command::Service(command) => command.execute(globals).await,
        Command::Doctor(command) => command.execute(globals).await,
        Command::Top(command) => command.execute(globals).await,
        Command::Manual(command) => command.execute::<Arguments>(&globals.terminal),
    }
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
