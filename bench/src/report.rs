//! The samples, and the rows that are worked out from them.

use std::fmt::Write;

use serde_json::{Map, Value};

/// Every sample, by name, in the order in which the names first came.
#[derive(Default)]
pub struct Report(Vec<(&'static str, Vec<f64>)>);

#[derive(Clone, Copy)]
enum Target {
    AtMost(f64),
    AtLeast(f64),
}

/// A row that has a target: the median of one name, over that of another if there is one.
const TARGETS: [(&str, &str, Option<&str>, Target); 28] = {
    use Target::*;
    [
        ("bootstrap_vs_floor", "bootstrap_ms", Some("floor_bootstrap_ms"), AtMost(1.5)),
        ("bootstrap_vs_peer", "peer_bootstrap_ms", Some("bootstrap_ms"), AtLeast(20.0)),
        (
            "register_vs_floor",
            "registrations_per_s",
            Some("floor_registrations_per_s"),
            AtLeast(0.7),
        ),
        ("register_vs_peer", "registrations_per_s", Some("peer_certificates_per_s"), AtLeast(5.0)),
        ("storm_vs_floor", "storm_s", Some("floor_storm_s"), AtMost(1.5)),
        ("rotation_vs_storm", "rotation_s", Some("storm_s"), AtMost(3.0)),
        ("growth", "large_registration_cpu_ms", Some("small_registration_cpu_ms"), AtMost(1.2)),
        ("failover_vs_floor", "failover_ms", Some("floor_failover_ms"), AtMost(1.2)),
        ("flooded_write_ms", "flooded_write_ms", None, AtMost(500.0)),
        ("host_growth", "many_hosts_cpu_ms", Some("few_hosts_cpu_ms"), AtMost(6.0)),
        ("apply_5000", "apply_5000", None, AtMost(2.0)),
        ("apply_5000_writes", "apply_5000_writes", None, AtMost(0.0)),
        ("artifact_vs_floor", "artifact_mib_per_s", Some("floor_copy_mib_per_s"), AtLeast(0.5)),
        ("update_bytes", "changed_program_bytes", Some("packed_program_bytes"), AtMost(1.2)),
        ("update_bytes_small", "update_bytes_small", None, AtMost(1e6)),
        ("site_copies", "site_copies", None, AtMost(1.5)),
        ("transfer_mib", "transfer_mib", None, AtMost(64.0)),
        ("service_rollout", "service_rollout", None, AtMost(5.0)),
        ("service_mib", "service_mib", None, AtMost(2.0)),
        ("kubernetes_vs_peer", "kubernetes_pod_ms", Some("peer_pod_ms"), AtMost(0.7)),
        ("kubernetes_join_vs_peer", "kubernetes_join_ms", Some("peer_join_ms"), AtMost(0.7)),
        ("kubernetes_memory", "kubernetes_mib", Some("peer_node_mib"), AtMost(1.1)),
        ("worker_mib", "worker_mib", None, AtMost(20.0)),
        ("memory_vs_peer", "peer_mib", Some("member_with_etcd_mib"), AtLeast(7.0)),
        ("kib_per_node", "kib_per_node", None, AtMost(32.0)),
        ("idle_writes", "idle_writes", None, AtMost(0.0)),
        ("idle_curator", "curator_idle_cpu_percent", None, AtMost(5.0)),
        ("thin_mb_a_month", "thin_mb_a_month", None, AtMost(20.0)),
    ]
};

impl Report {
    pub fn add(&mut self, name: &'static str, sample: f64) {
        match self.0.iter_mut().find(|(known, _)| *known == name) {
            Some((_, samples)) => {
                samples.insert(samples.partition_point(|other| *other < sample), sample)
            }
            None => self.0.push((name, vec![sample])),
        }
    }

    pub fn to_json(&self) -> String {
        let targets = self.targets().map(|(name, value, _)| (name, value));
        let medians = self.0.iter().map(|(name, samples)| (*name, median(samples)));
        let rows: Map<_, _> =
            targets.chain(medians).map(|(name, value)| (name.into(), value.into())).collect();
        format!("{:#}", Value::Object(rows))
    }

    pub fn to_table(&self) -> String {
        let mut table = format!("{:<28}{:>9}   {:<20}SAMPLES\n", "MEASURED", "MEDIAN", "RANGE");
        for (name, samples) in &self.0 {
            let range = format!("{} to {}", show(samples[0]), show(samples[samples.len() - 1]));
            _ = writeln!(
                table,
                "{name:<28}{:>9}   {range:<20}{}",
                show(median(samples)),
                samples.len()
            );
        }
        _ = write!(table, "\n{:<28}{:>9}   MUST REACH", "OF THE MEDIANS", "VALUE");
        for (name, value, target) in self.targets() {
            let (bound, is_met) = match target {
                Target::AtMost(most) => (format!("at most {most}"), value <= most),
                Target::AtLeast(least) => (format!("at least {least}"), value >= least),
            };
            let verdict = if is_met { "met" } else { "MISSED" };
            _ = write!(table, "\n{name:<28}{:>9}   {bound:<20}{verdict}", show(value));
        }
        table
    }

    /// Those whose parts have been measured.
    fn targets(&self) -> impl Iterator<Item = (&'static str, f64, Target)> {
        let of = |name| {
            self.0.iter().find(|(known, _)| *known == name).map(|(_, samples)| median(samples))
        };
        TARGETS.into_iter().filter_map(move |(name, above, below, target)| {
            Some((name, of(above)? / below.map_or(Some(1.0), of)?, target))
        })
    }
}

fn median(sorted: &[f64]) -> f64 {
    f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2])
}

/// To three figures, or to the unit.
fn show(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.*}", decimals.clamp(0.0, 4.0) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_of_medians_and_a_miss_is_named() {
        let mut report = Report::default();
        [900.0, 250.0, 300.0].into_iter().for_each(|sample| report.add("bootstrap_ms", sample));
        [140.0, 100.0].into_iter().for_each(|sample| report.add("floor_bootstrap_ms", sample));
        let json: Value = serde_json::from_str(&report.to_json()).unwrap();
        let expected = serde_json::json!({"bootstrap_vs_floor": 2.5, "bootstrap_ms": 300.0, "floor_bootstrap_ms": 120.0});
        assert_eq!(json, expected);
        let words = report.to_table().split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(
            words.contains("bootstrap_ms 300 250 to 900 3")
                && words.ends_with("2.50 at most 1.5 MISSED"),
            "{words}"
        );
    }
}
