//! A kubeconfig has no secret. It has kubectl run `ctl kubernetes credential`, which gets a short certificate.

use std::path::Path;

use data_encoding::BASE64;
use hearth_model::Reason;
use hearth_model::kubernetes::{API_PORT, API_SERVER_NAME, KubernetesState};
use hearth_pki::{Certificate, P256Key};
use hearth_proto::v1::KubernetesNodeStatus;
use hearth_terminal::{Failure, print};
use serde_json::{Value, json};

use crate::client::context::{Context, job, path_variable};
use crate::client::{Globals, Session, kubernetes};
use crate::output::{self, OutFile};

const EXEC_API: &str = "client.authentication.k8s.io/v1";

pub async fn write(path: Option<&Path>, force: bool, globals: &Globals) -> Result<(), Failure> {
    let out = path.map(|path| OutFile::check(path, force)).transpose()?;
    let session = Session::open(globals).await?;
    let state = kubernetes::get(&session).await?;
    let ca =
        BASE64.encode(Certificate::try_from(state.enabled()?.ca.as_slice())?.to_pem().as_bytes());
    let mut controllers: Vec<_> =
        state.nodes.iter().filter(|node| node.is_controller && !node.address.is_empty()).collect();
    controllers.sort_by_key(|node| node.state != KubernetesState::Ready.as_str());
    let context = session.context().name.to_string();
    let user = format!("hearth-{context}");
    // kubectl knows one server for a context, so each controller has its own.
    let name = |node: &KubernetesNodeStatus| format!("{user}@{}", node.kubernetes_name);
    let first = controllers.first().ok_or_else(|| {
        Failure::new(
            Reason::Unavailable,
            "no controller has started yet; run `ctl kubernetes wait`",
        )
    })?;
    let cluster = |node: &&KubernetesNodeStatus| {
        let server = format!("https://{}:{API_PORT}", node.address);
        json!({"name": name(node), "cluster": {"server": server, "tls-server-name": API_SERVER_NAME, "certificate-authority-data": ca}})
    };
    let file = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": controllers.iter().map(cluster).collect::<Value>(),
        "users": [{"name": user, "user": {"exec": exec(session.context(), globals)?}}],
        "contexts": controllers.iter().map(|node| json!({"name": name(node), "context": {"cluster": name(node), "user": user}})).collect::<Value>(),
        "current-context": name(first),
    });
    match out.zip(path) {
        Some((out, path)) => {
            out.write(format!("{file:#}\n").as_bytes())?;
            let (path, word) = (
                path.display().to_string(),
                hearth_terminal::shell_word(
                    std::path::absolute(path).unwrap_or(path.into()).display(),
                ),
            );
            globals.terminal.result(
                json!({"changed": true, "file": path}),
                format!("Written. To use it: export KUBECONFIG={word}"),
            );
        }
        None => globals.terminal.result(file.clone(), format_args!("{file:#}")),
    }
    Ok(())
}

fn exec(context: &Context, globals: &Globals) -> Result<Value, Failure> {
    let own = std::env::current_exe().map_err(Failure::failed)?;
    let mut arguments = vec!["kubernetes".into(), "credential".into()];
    // A job's context is temporary, and naming one would override HEARTH_INVITATION.
    if !job::owns(context) {
        arguments.push(format!("--context={}", context.name));
    }
    arguments.extend(globals.endpoint.iter().map(|address| format!("--endpoint={address}")));
    let dir = path_variable("HEARTH_CONFIG_DIR")
        .map(std::path::absolute)
        .transpose()
        .map_err(Failure::failed)?;
    let variables = dir
        .iter()
        .map(|dir| json!({"name": "HEARTH_CONFIG_DIR", "value": dir.display().to_string()}));
    Ok(json!({
        "apiVersion": EXEC_API,
        "command": own.display().to_string(),
        "args": arguments,
        "env": variables.collect::<Value>(),
        "interactiveMode": "Never",
    }))
}

pub async fn print_credential(session: &Session) -> Result<(), Failure> {
    let key = P256Key::generate()?;
    let reply = call!(
        session,
        kubernetes.certify_kubernetes_user,
        CertifyKubernetesUserRequest { public_key: key.public()? }
    )?;
    let status = json!({
        "clientCertificateData": Certificate::try_from(reply.certificate.as_slice())?.to_pem(),
        "clientKeyData": *key.to_pem(),
        "expirationTimestamp": output::time(reply.expires),
    });
    print(json!({"apiVersion": EXEC_API, "kind": "ExecCredential", "status": status}));
    Ok(())
}
