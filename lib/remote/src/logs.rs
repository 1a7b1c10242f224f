//! Sends log lines to syslog (RFC 5424 over RFC 5425), or to OTLP (JSON over HTTPS).

use std::fmt::Write as _;
use std::time::Duration;

use hearth_model::remote::{LogUrl, RemoteConfig};
use hearth_model::{Address, printable};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Request, StatusCode};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::client::within;
use crate::{Client, Error, Limits};

const LIMITS: Limits = Limits { deadline: Duration::from_secs(10), reply_bytes: 64 << 10 };
const CLOSE_WAIT: Duration = Duration::from_secs(2);
const FACILITY_DAEMON: u8 = 3;
const FACILITY_AUDIT: u8 = 13;

/// Lines from one source.
#[derive(Default)]
pub struct Batch {
    /// A node's name, or for the audit log the cluster's domain.
    pub host: String,
    /// Empty for the audit log.
    pub node_id: String,
    pub lines: Vec<Line>,
}

pub struct Line {
    pub time: Timestamp,
    pub level: String,
    pub path: String,
    pub message: String,
}

pub struct Receiver {
    client: Client,
    url: LogUrl,
    authorization: String,
}

/// What the receiver has said of lines that have reached it.
#[derive(PartialEq, Eq)]
pub enum Delivery {
    Taken,
    /// The receiver finds fault with the lines themselves, such as their age.
    Rejected,
}

impl Receiver {
    pub fn new(config: &RemoteConfig) -> Result<Self, Error> {
        Ok(Self {
            client: Client::new("log_ca", &config.log_ca)?,
            url: config.log_url.parse()?,
            authorization: config.log_authorization.clone(),
        })
    }

    pub async fn send(&self, batches: &[Batch]) -> Result<Delivery, Error> {
        match &self.url {
            LogUrl::Syslog(address) => {
                within(LIMITS.deadline, Box::pin(self.send_syslog(address, batches))).await
            }
            LogUrl::Otlp(url) => self.send_otlp(url, batches).await,
        }
    }

    /// Syslog confirms nothing. So each call has its own connection, and the receiver's close stands for a receipt.
    async fn send_syslog(&self, address: &Address, batches: &[Batch]) -> Result<Delivery, Error> {
        let mut stream = self.client.connect(address.host(), address.port()).await?;
        stream.write_all(syslog(batches).as_bytes()).await?;
        stream.shutdown().await?;
        match tokio::time::timeout(CLOSE_WAIT, stream.read(&mut [0])).await {
            // Such as the alert of a receiver that wants a client's certificate.
            Ok(Err(error)) if error.kind() != std::io::ErrorKind::UnexpectedEof => {
                Err(error.into())
            }
            _ => Ok(Delivery::Taken),
        }
    }

    async fn send_otlp(&self, url: &str, batches: &[Batch]) -> Result<Delivery, Error> {
        let mut request = Request::post(url).header(CONTENT_TYPE, "application/json");
        if !self.authorization.is_empty() {
            request = request.header(AUTHORIZATION, &self.authorization);
        }
        let request = request.body(otlp(batches).to_string().into_bytes())?;
        match self.client.send(request, LIMITS).await?.status() {
            status if status.is_success() => Ok(Delivery::Taken),
            StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE => Ok(Delivery::Rejected),
            status => Err(format!("it answers {status}").into()),
        }
    }
}

/// Syslog's severity, and OpenTelemetry's.
fn severities(level: &str) -> (u8, u8) {
    match level {
        "error" => (3, 17),
        "warn" => (4, 13),
        "debug" => (7, 5),
        "trace" => (7, 1),
        _ => (6, 9),
    }
}

fn syslog(batches: &[Batch]) -> String {
    let field = |text: &str, most: usize| -> String {
        let letters = text.chars().map(|c| if c.is_ascii_graphic() { c } else { '_' });
        if text.is_empty() { "-".into() } else { letters.take(most).collect() }
    };
    let mut frames = String::new();
    for batch in batches {
        let (host, id) = (field(&batch.host, 255), field(&batch.node_id, 128));
        let facility = if batch.node_id.is_empty() { FACILITY_AUDIT } else { FACILITY_DAEMON };
        for Line { time, level, path, message } in &batch.lines {
            let priority = facility * 8 + severities(level).0;
            let text = printable(&format!("{path}: {message}"));
            let frame = format!("<{priority}>1 {time:.6} {host} hearth {id} - - {text}");
            let _ = write!(frames, "{} {frame}", frame.len());
        }
    }
    frames
}

fn otlp(batches: &[Batch]) -> Value {
    let attribute = |key: &str, text: &str| json!({"key": key, "value": {"stringValue": text}});
    let record = |line: &Line| {
        json!({
            "timeUnixNano": u64::try_from(line.time.as_nanosecond()).unwrap_or(0).to_string(),
            "severityNumber": severities(&line.level).1,
            "severityText": line.level.to_uppercase(),
            "body": {"stringValue": line.message},
            "attributes": [attribute("hearth.path", &line.path)],
        })
    };
    let resource = |batch: &Batch| {
        let service = if batch.node_id.is_empty() { "hearth-audit" } else { "hearth" };
        let attributes =
            [("service.name", service), ("host.name", &batch.host), ("host.id", &batch.node_id)];
        let given = attributes.into_iter().filter(|(_, text)| !text.is_empty());
        json!({
            "resource": {"attributes": given.map(|(key, text)| attribute(key, text)).collect::<Value>()},
            "scopeLogs": [{"logRecords": batch.lines.iter().map(record).collect::<Value>()}],
        })
    };
    json!({"resourceLogs": batches.iter().map(resource).collect::<Value>()})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_or_line_can_pass_for_another_field_or_message() {
        let line = Line {
            time: Timestamp::UNIX_EPOCH,
            level: "warn".into(),
            path: "root".into(),
            message: "é\n9 <0>1".into(),
        };
        let batch = Batch { host: "a b".into(), node_id: "id".into(), lines: vec![line] };
        let frame = "<28>1 1970-01-01T00:00:00.000000Z a_b hearth id - - root: é\\n9 <0>1";
        assert_eq!(syslog(&[batch]), format!("{} {frame}", frame.len()));
    }
}
