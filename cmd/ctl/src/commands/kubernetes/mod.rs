//! `ctl kubernetes`. The commands that are one call are here, and each longer one has a module.

mod bundle;
mod kubeconfig;
mod status;

use std::path::PathBuf;
use std::time::Duration;

use hearth_model::artifact::ArtifactName;
use hearth_model::kubernetes::{DEFAULT_POD_CIDR, DEFAULT_SERVICE_CIDR, Networks, PodNetwork};
use hearth_model::{PodCidr, parse_duration, short_list};
use hearth_proto::convert::duration_to_wire;
use hearth_terminal::{Failure, note};
use serde_json::json;

use crate::client::kubernetes::{self, Goal};
use crate::client::{Globals, Session};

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
    Upgrade {
        artifact: ArtifactName,

        /// How many workers upgrade at once [default: a tenth of them]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        batch: Option<u32>,

        /// Return only when the upgrade is complete
        #[arg(long)]
        wait: bool,
    },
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
            Self::Upgrade { artifact, batch, wait } => {
                upgrade(&open.await?, &artifact, batch.unwrap_or(0), wait, globals).await
            }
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

async fn upgrade(
    session: &Session,
    artifact: &ArtifactName,
    batch: u32,
    wait: bool,
    globals: &Globals,
) -> Result<(), Failure> {
    let start = async |dry_run| {
        call!(
            session,
            kubernetes.upgrade_kubernetes,
            UpgradeKubernetesRequest { artifact: artifact.to_string(), batch, dry_run }
        )
    };
    let changed = start(false).await?.changed;
    if wait {
        kubernetes::wait(session, Goal::Upgraded, globals).await?;
    }
    let is_over = kubernetes::get(session).await?.enabled()?.upgrade.is_empty();
    let text = match is_over {
        true => format!("Kubernetes runs from {artifact}."),
        false => format!("Kubernetes is upgrading to {artifact}; see `ctl kubernetes status`."),
    };
    globals
        .terminal
        .result(json!({"changed": changed, "artifact": artifact, "complete": is_over}), text);
    Ok(())
}

async fn disable(session: &Session, globals: &Globals) -> Result<(), Failure> {
    if kubernetes::get(session).await?.cluster.is_some() {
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
