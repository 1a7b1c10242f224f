//! The consensus role: etcd and a curator, which fail together.

use std::sync::Arc;

use anyhow::{Context as _, ensure};
use hearth_curator::{Curator, Etcd, FirstNode, Founding, Settings};
use hearth_supervisor::{Context, Group, Latest, runnable};

use super::{Unlocked, etcd};
use crate::disk::{Layout, SocketPath, StoreAccess};
use crate::status::Topic;
use crate::{BootstrapData, Daemon};

#[derive(Clone)]
struct Member {
    daemon: Daemon,
    unlocked: Unlocked,
    socket: Arc<SocketPath>,
    /// Written by `etcd`, once that answers.
    etcd: Latest<Etcd>,
}

pub(super) async fn run(
    (daemon, unlocked): (Daemon, Unlocked),
    context: Context,
) -> anyhow::Result<()> {
    let dir = etcd::socket_dir(daemon.disk.layout());
    hearth_files::create_dir(&dir)?;
    let socket = SocketPath::new(&dir, etcd::CLIENT_SOCKET)
        .map_err(hearth_files::Error::at("open", &dir))?;
    let member = Member { daemon, unlocked, socket: Arc::new(socket), etcd: Latest::default() };
    let group = Group::new()
        .with("etcd", runnable(&member, run_etcd))
        .with("curator", runnable(&member, run_curator));
    Ok(context.spawn_group(group)?)
}

async fn run_etcd(member: Member, context: Context) -> anyhow::Result<()> {
    let (disk, storage) = (&member.daemon.disk, &member.unlocked.storage);
    let program = etcd::find(member.daemon.options.etcd.as_deref())?;
    let own = member.clone();
    // `created` is read in the disk's turn, after any write of it that was under way.
    let prepare = move |layout: &Layout| {
        if own.store()?.created {
            ensure!(layout.has_etcd_log()?, etcd::lost_store(layout));
        } else {
            // Cut off in its first start, etcd can leave a log from which it never elects a leader.
            hearth_files::remove(&layout.etcd())?;
        }
        // A killed etcd leaves its sockets, and the next will not listen where one is.
        for socket in hearth_files::list(&etcd::socket_dir(layout))? {
            hearth_files::remove(&socket)?;
        }
        Ok(())
    };
    disk.with(prepare).await?;
    hearth_faults::point(format_args!("etcd: about to start"));
    let process =
        etcd::process(&program, disk.layout(), &storage.configuration().identity).run(&context);
    let ready = async {
        hearth_faults::point(format_args!("etcd: starting"));
        let etcd = loop {
            match Etcd::connect(&member.socket.path()).await {
                Ok(etcd) => break etcd,
                Err(refusal) => member.daemon.status.note(Topic::Etcd, Some(refusal.message)),
            }
        };
        member.daemon.status.note(Topic::Etcd, None);
        etcd::check_version(&etcd.version().await?)?;
        hearth_faults::point(format_args!("etcd: ready"));
        let _published = member.etcd.publish(etcd);
        context.healthy();
        std::future::pending().await
    };
    tokio::select! {
        biased;
        ended = process => ended,
        failed = ready => failed,
    }
}

/// Reads `etcd` and `bound`; its children write `curator`.
async fn run_curator(member: Member, context: Context) -> anyhow::Result<()> {
    let (etcd, storage) = (member.etcd.wait().await, &member.unlocked.storage);
    if let Some(data) = &member.unlocked.bootstrap
        && storage.configuration().intent.is_some()
    {
        member.bootstrap(&etcd, data.clone()).await?;
    }
    let id = storage.configuration().identity.node_id;
    let settings =
        Settings::new(id, storage.vault().node_key, member.store()?.keys, member.socket.path());
    Ok(context.spawn_group(Curator::group(settings, member.daemon.curator.clone()))?)
}

impl Member {
    /// Makes the cluster's records, saves the node's credentials, and seals the CA.
    async fn bootstrap(
        &self,
        etcd: &Etcd,
        BootstrapData { node, cluster }: BootstrapData,
    ) -> anyhow::Result<()> {
        let (options, storage) = (&self.daemon.options, &self.unlocked.storage);
        storage
            .change_vault(|vault| vault.store.iter_mut().for_each(|store| store.created = true))
            .await?;
        let configuration = storage.configuration();
        let founding = Founding {
            id: configuration.identity.cluster_id,
            config: cluster.configuration,
            owner_key: cluster.initial_owner_key,
            recovery_key: cluster.recovery_public_key,
            claim_secret: cluster.claim_secret,
            node: FirstNode {
                name: options.name_to_enrol(),
                address: options.advertised(self.daemon.bound.wait().await),
                join_key: node.join_key.public(),
                node_key: node.private_key.public(),
                cluster_unlock_key: node.cluster_unlock_key,
                labels: node.labels,
                tpm_usage: node.tpm_usage,
                storage: configuration.storage,
            },
        };
        let founded = founding.found(etcd, &self.store()?.keys).await?;
        for pin in founded.ca_bundle.pins() {
            tracing::info!("made cluster {}, whose CA has the pin {pin}", founding.id);
        }
        storage.save_certificate(founded.certificate).await?;
        storage
            .finish_enrolment(|configuration| configuration.identity.ca_bundle = founded.ca_bundle)
            .await
    }

    fn store(&self) -> anyhow::Result<StoreAccess> {
        self.unlocked.storage.vault().store.context("the vault has no store key")
    }
}
