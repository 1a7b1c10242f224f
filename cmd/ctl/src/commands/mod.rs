//! One module for each command. Each checks all of its arguments before it changes anything.
//!
//! `admission`, `credentials` and `programs` have what several commands share.

mod admission;
mod artifact;
mod attestation;
mod audit;
mod backup;
mod ca;
mod cluster;
mod contexts;
mod credentials;
mod dev;
mod doctor;
mod documents;
mod enroll;
mod group;
mod host;
mod image;
mod init;
mod kubernetes;
mod link;
mod login;
mod node;
mod offline;
mod ownership;
mod programs;
mod registration;
mod rotate;
mod service;
mod support_bundle;
mod token;
mod top;
mod update;
mod user;

use hearth_terminal::Failure;

use crate::client::Globals;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a cluster on this machine, to try things out
    #[command(subcommand)]
    Dev(dev::Command),
    /// Make the owner's keys, and the node file for a cluster's first node
    Init(init::Init),
    /// Claim the cluster that was made from the file that `ctl init` wrote
    Takeownership(ownership::TakeOwnership),
    /// Get a certificate, with an invitation or by single sign-on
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
    /// Give roles to the identity provider's groups, for single sign-on
    #[command(subcommand)]
    Group(group::Command),
    /// Replace the owner key
    #[command(subcommand)]
    Owner(rotate::Owner),
    /// Replace the cluster's CA, and the keys that a former member knew
    #[command(subcommand)]
    Ca(ca::Command),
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
    /// Store files, archives and images in the cluster, for nodes to fetch
    #[command(subcommand)]
    Artifact(artifact::Command),
    /// Update images and daemons, with a way back for each node
    #[command(subcommand)]
    Update(update::Command),
    /// Let sites boot and run their services while their uplink is down
    #[command(subcommand)]
    Offline(offline::Command),
    /// Have workers use less of a slow or metered link
    #[command(subcommand)]
    Link(link::Command),
    /// Run Kubernetes on the nodes that have its roles
    #[command(subcommand)]
    Kubernetes(kubernetes::Command),
    /// Make the cluster as these files declare it
    Apply(documents::Apply),
    /// Show how these files differ from the cluster
    Diff(documents::Diff),
    /// Write the cluster as files that `ctl apply` takes, with no secret in them
    Export(documents::Export),
    /// Check files for `ctl apply`; this needs no cluster
    Check(documents::Check),
    /// Collect the cluster's state and nodes' logs in one archive, with no secret in it
    SupportBundle(support_bundle::SupportBundle),
    /// Find what will cause problems later, and say how to fix it
    Doctor(doctor::Doctor),
    /// Watch nodes, members and events; press q to quit
    Top(top::Top),
    #[command(flatten)]
    Manual(hearth_terminal::Manual),
}

impl Command {
    /// `Root` is the whole command line, of which `Manual` prints the manual.
    pub async fn execute<Root: clap::CommandFactory>(
        self,
        globals: &Globals,
    ) -> Result<(), Failure> {
        match self {
            Self::Dev(command) => command.execute(globals).await,
            Self::Init(command) => command.execute(globals),
            Self::Takeownership(command) => command.execute(globals).await,
            Self::Context(command) => command.execute(globals),
            Self::Cluster(command) => command.execute(globals).await,
            Self::Node(command) => command.execute(globals).await,
            Self::Token(command) => command.execute(globals).await,
            Self::Backup(command) => command.execute(globals).await,
            Self::Login(command) => command.execute(globals).await,
            Self::Registration(command) => command.execute(globals).await,
            Self::Enroll(command) => command.execute(globals).await,
            Self::Image(command) => command.execute(globals).await,
            Self::Host(command) => command.execute(globals).await,
            Self::User(command) => command.execute(globals).await,
            Self::Group(command) => command.execute(globals).await,
            Self::Owner(command) => command.execute(globals).await,
            Self::Recovery(command) => command.execute(globals).await,
            Self::Ca(command) => Box::pin(command.execute(globals)).await,
            Self::Audit(command) => command.execute(globals).await,
            Self::Attestation(command) => command.execute(globals).await,
            Self::Service(command) => command.execute(globals).await,
            Self::Artifact(command) => command.execute(globals).await,
            Self::Link(command) => command.execute(globals).await,
            Self::Offline(command) => command.execute(globals).await,
            Self::Update(command) => command.execute(globals).await,
            Self::Kubernetes(command) => Box::pin(command.execute(globals)).await,
            Self::Apply(command) => command.execute(globals).await,
            Self::Diff(command) => command.execute(globals).await,
            Self::Export(command) => command.execute(globals).await,
            Self::Check(command) => command.execute(globals),
            Self::SupportBundle(command) => Box::pin(command.execute(globals)).await,
            Self::Doctor(command) => command.execute(globals).await,
            Self::Top(command) => command.execute(globals).await,
            Self::Manual(command) => command.execute::<Root>(&globals.terminal),
        }
    }
}
