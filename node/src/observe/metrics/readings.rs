//! The metrics that are read off the node at each scrape. `docs/monitoring.md` lists them.

use hearth_model::Phase;
use hearth_pki::Validity;
use jiff::Timestamp;
use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, Result, TextEncoder};

use super::Metrics;
use crate::workers::latest_backup;

pub(super) fn all(node: &Metrics) -> Result<String> {
    let scrape = Scrape(Registry::new());
    node.calls.iter().try_for_each(|calls| calls.register(&scrape.0))?;
    scrape.node(node)?;
    scrape.services_and_certificates(node)?;
    scrape.member(node)?;
    TextEncoder::new().encode_to_string(&scrape.0.gather())
}

struct Scrape(Registry);

impl Scrape {
    fn node(&self, node: &Metrics) -> Result<()> {
        let version = [(env!("CARGO_PKG_VERSION"), 1.0)];
        self.by("hearth_build_info", "Always 1.", "version", version)?;
        let phase = node.status.current().phase;
        let phases = Phase::ALL.iter().map(|one| (one, flag(*one == phase)));
        self.by("hearth_phase", "1 for the phase that the node is in.", "phase", phases)?;
        let is_connected = flag(node.connected.get().is_some());
        self.one(
            "hearth_connected",
            "1 while the node holds a connection to a curator.",
            is_connected,
        )?;

        let runnables = node.tree.snapshot();
        let failing = runnables.iter().map(|one| (&one.path, flag(one.failing)));
        self.by(
            "hearth_runnable_failing",
            "1 from a failure until the runnable is healthy again.",
            "path",
            failing,
        )?;
        let restarts = runnables.iter().map(|one| (one.path.as_str(), one.restarts));
        self.count(
            "hearth_runnable_restarts_total",
            "Restarts after a failure.",
            "path",
            restarts,
        )?;

        let rejected = node.curator.get().map_or(0, |curator| curator.rejected_lines());
        let dropped = [
            ("disk", node.unwritten_lines.dropped()),
            ("log_url", node.unsent_lines.dropped() + rejected),
        ];
        self.count(
            "hearth_log_lines_dropped_total",
            "Lines of the log that have not reached a destination.",
            "destination",
            dropped,
        )
    }

    fn services_and_certificates(&self, node: &Metrics) -> Result<()> {
        let services = node.services.borrow().clone();
        let running = services.iter().map(|(name, one)| (name, flag(one.state.is_good())));
        self.by(
            "hearth_service_running",
            "1 once an assigned service has stayed up.",
            "service",
            running,
        )?;

        let own = node.storage.get().and_then(|storage| storage.vault().certificate?.claims());
        let certificates: Vec<(String, Validity)> = (services.iter())
            .filter_map(|(name, one)| Some((format!("service/{name}"), one.certificate?)))
            .chain(own.map(|claims| ("node".into(), claims.validity)))
            .collect();
        let ends =
            certificates.iter().map(|(subject, one)| (subject, one.expires.as_second() as f64));
        self.by(
            "hearth_certificate_expiry_timestamp_seconds",
            "When the certificate expires.",
            "subject",
            ends,
        )?;
        let lives =
            certificates.iter().map(|(subject, one)| (subject, one.lifetime().as_secs_f64()));
        self.by(
            "hearth_certificate_lifetime_seconds",
            "The certificate's whole lifetime.",
            "subject",
            lives,
        )
    }

    fn member(&self, node: &Metrics) -> Result<()> {
        let Some((roster, seal)) = node.cluster.roster().zip(node.cluster.seal.get()) else {
            return Ok(());
        };
        let (own, curator) = (seal.configuration().identity, node.curator.get());
        let metrics = curator.as_ref().map(|curator| curator.metrics());
        // With no quorum there is no curator, and that is when this figure matters most.
        let listed = || roster.members.iter().map(|member| member.node_id).collect();
        let voters = metrics.as_ref().map_or_else(listed, |metrics| metrics.voters.clone());
        let heard = voters.iter().filter(|id| **id == own.node_id || node.peers.is_linked(**id));
        let margin = heard.count() as f64 - (voters.len() / 2 + 1) as f64;
        self.one("hearth_voters", "Consensus members that vote.", voters.len() as f64)?;
        self.one(
            "hearth_quorum_margin",
            "How many more voters can be lost; below 0 there is no quorum.",
            margin,
        )?;

        let scheduled = latest_backup(&seal.disk.layout().backups(own.cluster_id));
        let backups = [
            ("scheduled", scheduled.and_then(|time| Timestamp::try_from(time).ok())),
            ("downloaded", metrics.as_ref().and_then(|metrics| metrics.last_backup)),
            ("remote", metrics.as_ref().and_then(|metrics| metrics.remote_backup)),
        ];
        let config = curator.and_then(|curator| curator.cluster().ok()).map(|(_, config)| config);
        let kinds = config
            .as_ref()
            .map_or(1, |config| 2 + usize::from(!config.remote.backup_url.is_empty()));
        let age = |time| Timestamp::now().duration_since(time).as_secs_f64().max(0.0).floor();
        let ages = backups.map(|(kind, time)| (kind, time.map_or(f64::INFINITY, age)));
        let known = ages.into_iter().take(kinds);
        self.by(
            "hearth_backup_age_seconds",
            "Time since the last backup; +Inf if there is none.",
            "kind",
            known,
        )?;

        let Some((metrics, config)) = metrics.zip(config) else { return Ok(()) };
        self.one(
            "hearth_updates_halted",
            "Updates that a failure has halted.",
            metrics.halted_updates as f64,
        )?;
        self.one(
            "hearth_log_url_failing",
            "1 while this member's lines do not arrive at log_url.",
            flag(metrics.is_log_url_failing),
        )?;
        let interval = config.backup_interval.as_secs_f64();
        self.one(
            "hearth_backup_interval_seconds",
            "Time between scheduled backups; 0 if there are none.",
            interval,
        )?;
        let nodes = metrics.nodes.into_iter().map(|(health, count)| (health, count as f64));
        self.by("hearth_nodes", "Nodes that are up and not suspended.", "health", nodes)?;
        let halted = metrics.halted.into_iter().map(|(name, is_halted)| (name, flag(is_halted)));
        self.by(
            "hearth_rollout_halted",
            "1 while a failure halts a service's rollout.",
            "service",
            halted,
        )
    }

    fn one(&self, name: &str, help: &str, value: f64) -> Result<()> {
        let gauge = prometheus::Gauge::new(name, help)?;
        gauge.set(value);
        self.0.register(Box::new(gauge))
    }

    fn count<'a>(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item = (&'a str, u64)>,
    ) -> Result<()> {
        let counter = IntCounterVec::new(Opts::new(name, help), &[label])?;
        values.into_iter().for_each(|(key, value)| counter.with_label_values(&[key]).inc_by(value));
        self.0.register(Box::new(counter))
    }

    /// A gauge with one label.
    fn by(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item = (impl ToString, f64)>,
    ) -> Result<()> {
        let gauge = GaugeVec::new(Opts::new(name, help), &[label])?;
        values
            .into_iter()
            .for_each(|(key, value)| gauge.with_label_values(&[key.to_string()]).set(value));
        self.0.register(Box::new(gauge))
    }
}

fn flag(is_so: bool) -> f64 {
    f64::from(u8::from(is_so))
}
