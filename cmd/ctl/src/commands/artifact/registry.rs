//! Fetches an image from a registry, with skopeo. That knows every registry's ways, and the user's own logins.

use std::path::Path;
use std::process::{Command, Stdio};

use hearth_model::one_line;
use hearth_terminal::Failure;

pub const PREFIX: &str = "docker://";

/// Leaves the image in `dir`, as an OCI layout.
pub fn pull(reference: &str, architecture: Option<&str>, dir: &Path) -> Result<(), Failure> {
    let program = hearth_files::find_program("skopeo").ok_or_else(|| {
        Failure::failed("skopeo is not installed; install it, or push what `docker save` or `podman save --format oci-archive` writes")
    })?;
    let mut skopeo = Command::new(program);
    skopeo.args([
        "--command-timeout=2h",
        "--override-os=linux",
        "--override-arch",
        architecture.unwrap_or("amd64"),
    ]);
    skopeo.args(["copy", "--quiet", "--remove-signatures", "--retry-times=3"]);
    // As Docker does, since a registry on this very machine mostly has no certificate.
    if is_loopback(reference) {
        skopeo.arg("--src-tls-verify=false");
    }
    let ran = skopeo
        .arg(format!("{PREFIX}{reference}"))
        .arg("oci:.:image")
        .current_dir(dir)
        .stdin(Stdio::null())
        .output();
    let ran = ran.map_err(|error| Failure::failed(format_args!("cannot run skopeo: {error}")))?;
    if ran.status.success() {
        return Ok(());
    }
    let words = String::from_utf8_lossy(&ran.stderr);
    let words = words
        .trim_end()
        .rsplit("msg=")
        .next()
        .unwrap_or_default()
        .trim_matches('"')
        .replace("\\\"", "\"");
    Err(Failure::failed(format_args!(
        "{}. If the registry needs a login, run `skopeo login` or `docker login`",
        one_line(&words)
    )))
}

fn is_loopback(reference: &str) -> bool {
    let address = reference
        .split_once('/')
        .and_then(|(registry, _)| registry.parse::<hearth_model::Address>().ok());
    let host = address.map(|address| address.host().to_string()).unwrap_or_default();
    host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_registry_on_this_machine_may_go_unverified() {
        assert!(
            ["localhost:5000/a", "127.0.0.1/a:1", "[::1]:5000/a"]
                .into_iter()
                .all(super::is_loopback)
        );
        assert!(
            !["localhost", "localhost.example/a", "127.0.0.1.example/a", "a/localhost"]
                .into_iter()
                .any(super::is_loopback)
        );
    }
}
