//! A controller's programs: the API server, the controller manager and the scheduler.

use std::net::Ipv4Addr;

use anyhow::Context as _;
use hearth_model::kubernetes::{API_PORT, DNS_DOMAIN};
use hearth_supervisor::{Context, runnable};

use super::api::Api;
use super::credentials::{
    ENCRYPTION, SERVICE_ACCOUNT_KEY, SERVICE_ACCOUNT_PUBLIC_KEY, certificate_file, key_file,
};
use super::machine::RUN;
use super::programs::{Programs, listening, supervise, until};
use super::{Shared, authorizer, etcd, objects};

const CONTROLLER_MANAGER_PORT: u16 = 10257;
const SCHEDULER_PORT: u16 = 10259;
pub(super) const PORTS: [u16; 4] =
    [API_PORT, authorizer::PORT, CONTROLLER_MANAGER_PORT, SCHEDULER_PORT];

pub(super) async fn run(state: (Shared, Programs), context: Context) -> anyhow::Result<()> {
    context.spawn("api-server", runnable(&state, api_server))?;
    context.spawn("controller-manager", runnable(&state, controller_manager))?;
    context.spawn("scheduler", runnable(&state, scheduler))?;
    context.spawn("objects", runnable(&state.0, objects::run))?;
    Ok(())
}

/// The local API server, called with every right.
pub(super) fn admin(shared: &Shared) -> Api {
    Api::new(shared, "admin", (Ipv4Addr::LOCALHOST, API_PORT))
}

async fn api_server(
    (shared, programs): (Shared, Programs),
    context: Context,
) -> anyhow::Result<()> {
    shared.certified("api-server").await;
    shared.nodes.wait().await;
    // A learner serves nothing. And what a founder writes before it is on record could be thrown away.
    let (mut orders, id) = (shared.orders.clone(), shared.worker.node_id);
    orders.wait_for(|order| order.members.voters.contains(&id)).await?;
    etcd::client().await?.serving().await;

    let listener = authorizer::listen()
        .await
        .with_context(|| format!("cannot listen on port {}", authorizer::PORT))?;
    let (mut command, key) = (programs.command("kube-apiserver"), key_file());
    command.args([
        format!("--advertise-address={}", shared.address),
        format!("--secure-port={API_PORT}"),
        format!("--etcd-servers=unix://{}", etcd::client_socket().display()),
        format!("--service-cluster-ip-range={}", shared.place.networks.service_cidr()),
        format!("--tls-cert-file={}", certificate_file("api-server")),
        format!("--tls-private-key-file={key}"),
        format!("--client-ca-file={}", certificate_file("ca")),
        format!("--authorization-config={}", authorizer::configure()?),
        format!("--encryption-provider-config={RUN}/{ENCRYPTION}"),
        format!("--kubelet-certificate-authority={}", certificate_file("ca")),
        format!("--kubelet-client-certificate={}", certificate_file("admin")),
        format!("--kubelet-client-key={key}"),
        format!("--service-account-issuer=https://kubernetes.default.svc.{DNS_DOMAIN}"),
        format!("--service-account-key-file={RUN}/{SERVICE_ACCOUNT_PUBLIC_KEY}"),
        format!("--service-account-signing-key-file={RUN}/{SERVICE_ACCOUNT_KEY}"),
        format!("--requestheader-client-ca-file={}", certificate_file("front-proxy-ca")),
        format!("--proxy-client-cert-file={}", certificate_file("front-proxy")),
        format!("--proxy-client-key-file={key}"),
    ]);
    command.args([
        "--anonymous-auth=false",
        "--allow-privileged=true",
        "--enable-admission-plugins=NodeRestriction",
        "--kubelet-preferred-address-types=InternalIP",
        "--requestheader-allowed-names=front-proxy-client",
        "--requestheader-username-headers=X-Remote-User",
        "--requestheader-group-headers=X-Remote-Group",
        "--requestheader-extra-headers-prefix=X-Remote-Extra-",
        // A controller that is no worker has no kube-proxy, and so reaches pods but no service's address.
        "--enable-aggregator-routing=true",
        "--profiling=false",
        // Or it would wait a minute for the watches to end.
        "--shutdown-send-retry-after=true",
    ]);
    let api = admin(&shared);
    tokio::select! {
        ended = supervise(command, until(|| api.is_ready()), &context) => ended,
        never = authorizer::serve(listener, &shared, &context) => match never {},
    }
}

async fn controller_manager(
    (shared, programs): (Shared, Programs),
    context: Context,
) -> anyhow::Result<()> {
    let mut command = programs.command("kube-controller-manager");
    command.args(client_flags(&shared, "controller-manager", CONTROLLER_MANAGER_PORT).await?).args(
        [
            format!("--root-ca-file={}", certificate_file("ca")),
            format!("--service-account-private-key-file={RUN}/{SERVICE_ACCOUNT_KEY}"),
            format!("--flex-volume-plugin-dir={RUN}/volume-plugins"),
            "--use-service-account-credentials=true".into(),
            // At the usual 20 a second, it takes five seconds to get a token for each of its controllers.
            "--kube-api-qps=100".into(),
            "--kube-api-burst=200".into(),
        ],
    );
    supervise(command, listening(CONTROLLER_MANAGER_PORT), &context).await
}

async fn scheduler((shared, programs): (Shared, Programs), context: Context) -> anyhow::Result<()> {
    let mut command = programs.command("kube-scheduler");
    command.args(client_flags(&shared, "scheduler", SCHEDULER_PORT).await?);
    supervise(command, listening(SCHEDULER_PORT), &context).await
}

/// It waits for the local API server, since these programs back off for seconds if that is not ready.
async fn client_flags(shared: &Shared, usage: &str, port: u16) -> anyhow::Result<[String; 8]> {
    let (kubeconfig, api) = (shared.kubeconfig(usage, API_PORT).await?, admin(shared));
    until(|| api.is_ready()).await;
    Ok([
        format!("--kubeconfig={kubeconfig}"),
        format!("--authentication-kubeconfig={kubeconfig}"),
        format!("--authorization-kubeconfig={kubeconfig}"),
        format!("--secure-port={port}"),
        format!("--tls-cert-file={}", certificate_file("api-server")),
        format!("--tls-private-key-file={}", key_file()),
        "--bind-address=127.0.0.1".into(),
        "--profiling=false".into(),
    ])
}
