//! Counts and times the calls that come to the node's port.

use std::collections::HashSet;
use std::sync::Arc;

use prometheus::{HistogramOpts, HistogramTimer, HistogramVec, IntCounterVec, Opts, Registry};

const BUCKETS: [f64; 9] = [0.001, 0.005, 0.02, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0];

#[derive(Clone)]
pub(crate) struct Calls {
    counts: IntCounterVec,
    times: HistogramVec,
    /// Only these become labels, so that no caller can make new series.
    paths: Arc<HashSet<String>>,
}

pub(crate) struct Call {
    counts: IntCounterVec,
    method: String,
    _timer: HistogramTimer,
}

impl Calls {
    pub fn new() -> prometheus::Result<Self> {
        let counts = Opts::new("hearth_calls_total", "Calls that this node has answered.");
        let times = HistogramOpts::new(
            "hearth_call_duration_seconds",
            "Time to a call's answer, or to the start of its stream.",
        );
        Ok(Self {
            counts: IntCounterVec::new(counts, &["method", "outcome"])?,
            times: HistogramVec::new(times.buckets(BUCKETS.into()), &["method"])?,
            paths: Arc::new(hearth_proto::declared_access().into_keys().collect()),
        })
    }

    pub fn start(&self, path: &str) -> Call {
        let method =
            path.rsplit('/').next().filter(|_| self.paths.contains(path)).unwrap_or("other");
        let _timer = self.times.with_label_values(&[method]).start_timer();
        Call { counts: self.counts.clone(), method: method.into(), _timer }
    }

    pub fn register(&self, registry: &Registry) -> prometheus::Result<()> {
        registry.register(Box::new(self.counts.clone()))?;
        registry.register(Box::new(self.times.clone()))
    }
}

impl Call {
    pub fn finish<T>(self, response: &http::Response<T>) {
        let outcome = match tonic::Status::from_header_map(response.headers()) {
            Some(status) => hearth_proto::to_refusal(status).reason.as_str(),
            None if response.status().is_success() => "ok",
            None => "not-allowed",
        };
        self.counts.with_label_values(&[self.method.as_str(), outcome]).inc();
    }
}
