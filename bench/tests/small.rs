//! The benchmark at a small size, for what it counts. No time is judged here.
#![cfg(test)]

use std::process::Command;

fn bench(flags: &str) -> serde_json::Value {
    let mut bench = Command::new(env!("CARGO_BIN_EXE_hearth-bench"));
    let output = bench.args(["--json", "--repeats", "1"]).args(flags.split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
#[ignore = "long"]
fn a_fleet_spreads_over_five_members_and_outlasts_one() {
    let rows = bench("--only scale --nodes 200 --idle 3s");
    assert!(
        rows["scale_largest_share"].as_f64().unwrap() < 1.5 && rows["scale_storm_s"].is_number(),
        "{rows}"
    );
}

#[test]
fn a_fleet_of_simulated_nodes_comes_back_and_then_writes_nothing() {
    let rows = bench("--only fleet --nodes 100 --idle 13s");
    assert_eq!(rows["idle_writes"], 0.0);
    // One handshake each, and a few for `ctl`.
    assert!(rows["storm_connections_per_node"].as_f64().unwrap() < 1.9, "{rows}");
    assert!(
        ["register_vs_floor", "storm_vs_floor", "growth", "kib_per_node", "rotation_vs_storm"]
            .iter()
            .all(|name| rows[name].is_number()),
        "{rows}"
    );
}
