//! Asks a service whether it works. The shim does this, so that a command sees what the service sees.

use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use futures_util::future::LocalBoxFuture;
use hearth_model::service::{Check, Probe};
use hearth_model::{format_duration, one_line};
use http::header::{HOST, USER_AGENT};
use http_body_util::Empty;
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout};

use super::process_tree::ProbeProcess;

/// Until the first pass, the pause doubles from the first of these to the second, so that a quick start is seen quickly.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_START_PAUSE: Duration = Duration::from_secs(1);
const OUTPUT_KEPT: usize = 1024;

pub(super) struct Prober {
    probe: Option<Probe>,
    /// `None` once the probe has passed.
    start_pause: Option<Duration>,
    due: Instant,
    asking: Option<LocalBoxFuture<'static, anyhow::Result<()>>>,
}

impl Prober {
    pub fn new(probe: Option<Probe>) -> Self {
        Self {
            probe,
            start_pause: Some(FIRST_PAUSE),
            due: Instant::now() + FIRST_PAUSE,
            asking: None,
        }
    }

    /// The next answer. With no probe, there never is one. Dropping it loses nothing.
    pub async fn next(
        &mut self,
        start: impl FnOnce(&[String]) -> anyhow::Result<ProbeProcess>,
    ) -> Result<(), String> {
        let Some(probe) = &self.probe else { return std::future::pending().await };
        let asking = match &mut self.asking {
            Some(asking) => asking,
            None => {
                sleep_until(self.due).await;
                let (limit, check): (_, LocalBoxFuture<_>) = (
                    probe.timeout,
                    match &probe.check {
                        Check::Http(url) => Box::pin(get(url.clone())),
                        Check::Tcp(address) => Box::pin(connect_only(address.clone())),
                        other => Box::pin(await_exit(start(other.texts()))),
                    },
                );
                self.due = Instant::now();
                self.asking.insert(Box::pin(async move {
                    timeout(limit, check)
                        .await
                        .ok()
                        .with_context(|| format!("no answer within {}", format_duration(limit)))?
                }))
            }
        };
        let answer = asking.await;
        self.start_pause = self
            .start_pause
            .filter(|_| answer.is_err())
            .map(|pause| LONGEST_START_PAUSE.min(pause * 2));
        (self.asking, self.due) =
            (None, self.due + self.start_pause.unwrap_or(probe.interval).min(probe.interval));
        answer.map_err(|error| one_line(&format!("{error:#}")))
    }
}

async fn connect_only(address: String) -> anyhow::Result<()> {
    let address = if address.contains(':') { address } else { format!("127.0.0.1:{address}") };
    connect(&address).await.map(drop)
}

async fn connect(address: &str) -> anyhow::Result<TcpStream> {
    TcpStream::connect(address).await.with_context(|| format!("cannot connect to {address}"))
}

async fn get(url: String) -> anyhow::Result<()> {
    let uri: http::Uri = url.parse().with_context(|| format!("{url} is not a URL"))?;
    let authority = uri.authority().with_context(|| format!("{url} has no host"))?;
    let tcp =
        connect(&format!("{}:{}", authority.host(), authority.port_u16().unwrap_or(80))).await?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(tcp)).await?;
    let request = http::Request::get(uri.path_and_query().map_or("/", |path| path.as_str()));
    let request = request.header(HOST, authority.as_str()).header(USER_AGENT, "hearth-probe");
    let response = sender.send_request(request.body(Empty::<Bytes>::new())?);
    // The response says why, if the connection ends early.
    let drive = async {
        let _ = connection.await;
        std::future::pending().await
    };
    let status = tokio::select! {
        response = response => response.with_context(|| format!("{url} does not answer"))?.status(),
        never = drive => never,
    };
    ensure!(status.is_success() || status.is_redirection(), "{url} answers {status}");
    Ok(())
}

async fn await_exit(process: anyhow::Result<ProbeProcess>) -> anyhow::Result<()> {
    let (ProbeProcess { mut output, mut exit }, mut tail) = (process?, Vec::new());
    let mut is_open = true;
    let status = loop {
        tokio::select! {
            biased;
            read = output.read_buf(&mut tail), if is_open => is_open = read? > 0,
            status = &mut exit => break status?,
        }
        tail.drain(..tail.len().saturating_sub(OUTPUT_KEPT));
    };
    let tail = String::from_utf8_lossy(&tail);
    let words = tail.trim_end().lines().last().map(|line| format!(": {line}")).unwrap_or_default();
    match status.exit_status() {
        Some(0) => Ok(()),
        Some(code) => bail!("the command exits with {code}{words}"),
        None => bail!("the command was killed{words}"),
    }
}
