//! `ctl kubernetes`. The commands that are one call are here, and each longer one has a module.

mod bundle;
mod kubeconfig;
mod restore;
pub(super) mod status;
mod upgrade;

use std::path::PathBuf;
use std::time::Duration;

use hearth_model::artifact::ArtifactName;
use hearth_model::kubernetes::{DEFAULT_POD_CIDR, DEFAULT_SERVICE_CIDR, Networks, PodNetwork};
use hearth_model::{PodCidr, Role, parse_duration, short_list};
use hearth_proto::convert::duration_to_wire;
use hearth_proto::v1::Node;
use hearth_terminal::{Failure, note};
use serde_json::json;

use crate::client::kubernetes::{self, Goal};
use crate::client::{Globals, Session, nodes};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Gather Kubernetes' programs from this computer into a directory, for `ctl artifact push`
    Bundle {
        /// A directory that is new or empty
        #[arg(long, value_name = "DIR")]
        out: PathBuf,

        /// Look here before PATH; may be repeated
        #[arg(long, value_name = "DIR")]
        from: Vec<PathBuf>,
    },
    /// Start Kubernetes on the nodes that have the role kubernetes-controller or kubernetes-worker
    Enable(Enable),
    /// Show the version, the networks, and how each node is doing
    Status,
    /// Wait until every node that has a role in Kubernetes is ready
    Wait {
        /// Wait for this many workers to be ready, and not for all nodes
        #[arg(long, value_name = "N")]
        nodes: Option<usize>,
    },
    /// Go to another bundle: first etcd, then the control plane, and then the workers
    Upgrade(upgrade::Upgrade),
    /// Put Kubernetes back as it was in a backup; every pod starts again
    Restore(restore::Restore),
    /// Write the file with which kubectl calls the cluster as you
    Kubeconfig {
        /// [default: standard output]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,

        /// Replace FILE if it exists
        #[arg(long)]
        force: bool,
    },
    /// Print a short certificate for kubectl; a kubeconfig runs this
    Credential,
    /// Put an OCI artifact into every worker's containerd, as the image of the same name
    ImportImage {
        artifact: ArtifactName,

        /// Take the image away again
        #[arg(long)]
        remove: bool,
    },
    /// End every pod, and destroy Kubernetes' data and keys
    Disable,
}

#[derive(clap::Args)]
pub struct Enable {
    /// A bundle that has been pushed
    artifact: ArtifactName,

    /// Each node gets a /24 of this, unless its Host has a pod CIDR
    #[arg(long, value_name = "CIDR", default_value = DEFAULT_POD_CIDR)]
    pod_cidr: PodCidr,

    #[arg(long, value_name = "CIDR", default_value = DEFAULT_SERVICE_CIDR)]
    service_cidr: PodCidr,

    /// How pods reach other nodes: wireguard, routes, or none to bring a CNI plugin
    #[arg(long, default_value = "wireguard")]
    network: PodNetwork,

    /// How long a node waits for disruption budgets before it goes down all the same
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    drain_timeout: Duration,
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let (terminal, open) = (&globals.terminal, Session::open(globals));
        match self {
            Self::Bundle { out, from } => bundle::make(&out, &from, terminal).await,
            Self::Enable(enable) => enable.execute(globals).await,
            Self::Status => {
                status::show(&kubernetes::get(&open.await?).await?, terminal);
                Ok(())
            }
            Self::Wait { nodes } => {
                status::show(
                    &kubernetes::wait(
                        &open.await?,
                        nodes.map_or(Goal::AllReady, Goal::Workers),
                        globals,
                    )
                    .await?,
                    terminal,
                );
                Ok(())
            }
            Self::Upgrade(upgrade) => upgrade.execute(globals).await,
            Self::Restore(restore) => restore.execute(globals).await,
            Self::Kubeconfig { out, force } => {
                kubeconfig::write(out.as_deref(), force, globals).await
            }
            Self::Credential => kubeconfig::print_credential(&open.await?).await,
            Self::ImportImage { artifact, remove } => {
                let reply = call!(
                    open.await?,
                    kubernetes.import_kubernetes_image,
                    ImportKubernetesImageRequest { artifact: artifact.to_string(), remove }
                )?;
                let text = match remove {
                    true => format!("The workers no longer keep the image {artifact}."),
                    false => format!(
                        "The workers import the image {artifact}; `ctl kubernetes wait` returns when all have it."
                    ),
                };
                terminal.result(json!({"changed": reply.changed, "image": artifact}), text);
                Ok(())
            }
            Self::Disable => disable(&open.await?, globals).await,
        }
    }
}

impl Enable {
    async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let networks = Networks::new(self.pod_cidr, self.service_cidr, self.network)?;
        let session = Session::open(globals).await?;
        if globals.terminal.is_attended() && kubernetes::get(&session).await?.cluster.is_none() {
            confirm_controllers(&session, globals).await?;
        }
        let reply = call!(
            session,
            kubernetes.enable_kubernetes,
            EnableKubernetesRequest {
                artifact: self.artifact.to_string(),
                networks: Some(networks.into()),
                drain_timeout: Some(duration_to_wire(self.drain_timeout)),
            }
        )?;
        let state = kubernetes::get(&session).await?;
        let controllers: Vec<_> =
            state.nodes.iter().filter(|node| node.is_controller).map(|node| &node.name).collect();
        let (version, workers) =
            (&state.enabled()?.version, state.nodes.iter().filter(|node| node.is_worker).count());
        let text = format!(
            "Kubernetes {version} is {}enabled. Controllers: {}. Workers: {workers}.",
            if reply.changed { "" } else { "already " },
            hearth_model::printable(&short_list(controllers.iter(), 9))
        );
        globals.terminal.result(json!({"changed": reply.changed, "version": version, "controllers": controllers, "workers": workers}), text);
        if workers == 0 {
            note("To run pods on a node: ctl node role add kubernetes-worker NODE");
        }
        note("Next: ctl kubernetes wait && ctl kubernetes kubeconfig --out FILE");
        Ok(())
    }
}

/// Until now the role has meant nothing, so an operator may have given it.
async fn confirm_controllers(session: &Session, globals: &Globals) -> Result<(), Failure> {
    let has = |node: &Node, role: Role| node.roles.iter().any(|own| own == role.as_str());
    let mut named = nodes::list(session, &Default::default()).await?;
    named.retain(|node| has(node, Role::kubernetes_controller()) && !has(node, Role::consensus()));
    if named.is_empty() {
        return Ok(());
    }
    let names =
        short_list(named.iter().map(|node| format!("{} ({})", node.name, node.id)), named.len());
    globals.terminal.ask(format_args!(
        "This gives the keys of Kubernetes to {names}, and with them root on every worker."
    ))
}

async fn disable(session: &Session, globals: &Globals) -> Result<(), Failure> {
    let state = kubernetes::get(session).await?;
    if state.cluster.is_some() || !state.nodes.is_empty() {
        globals
            .terminal
            .confirm("This ends every pod, and destroys all of Kubernetes' objects and keys.")?;
    }
    let changed =
        call!(session, kubernetes.disable_kubernetes, DisableKubernetesRequest {})?.changed;
    let away = kubernetes::wait(session, Goal::Removed, globals).await?.nodes;
    let away: Vec<_> = away.iter().map(|node| &node.name).collect();
    let mut text = format!("Kubernetes is {}disabled.", if changed { "" } else { "already " });
    if !away.is_empty() {
        text +=
            &format!(" These nodes remove it when they are back: {}.", short_list(away.iter(), 5));
    }
    globals
        .terminal
        .result(json!({"changed": changed, "unreachable": away}), hearth_model::printable(&text));
    Ok(())
}
