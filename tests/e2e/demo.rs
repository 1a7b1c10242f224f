//! `ctl dev`.

use serde_json::Value;

use crate::harness::*;

/// A lab whose demo cluster is stopped even if the test fails.
pub struct Demo(pub Lab);

impl Drop for Demo {
    fn drop(&mut self) {
        self.0.ctl("dev down");
    }
}

#[test]
fn up_down_and_up_again_is_the_same_cluster() {
    let Demo(lab) = &Demo(Lab::new());
    let running = || processes_in(&lab.path("demo"));
    let summary = |nodes: Vec<Value>| -> Vec<_> {
        nodes.iter().map(|node| (node["id"].clone(), node["health"].clone())).collect()
    };
    std::fs::create_dir(lab.path("demo"))
        .and_then(|()| std::fs::write(lab.path("demo/mine"), ""))
        .unwrap();

    let up = lab.ctl("dev up --dir demo").succeeds();
    assert_mentions(&up.stdout, &["NAME", "node-1", "node-3", "present-and-used"]);
    assert_mentions(&up.stderr, &["export PATH=", "ctl dev down"]);
    let (nodes, cluster) = (summary(lab.nodes()), lab.json("cluster status")["id"].clone());
    assert!(nodes.len() == 3 && nodes.iter().all(|(_, health)| health == "healthy"));
    assert_eq!(running().iter().filter(|line| line.contains("swtpm socket")).count(), 3);
    lab.json("cluster wait --voters 3");
    assert_eq!(lab.json("dev up")["changed"], false);
    assert_eq!(lab.json("dev status")["nodes"][2]["phase"], "running");

    assert_eq!(
        [lab.json("dev down"), lab.json("dev down")].map(|one| one["changed"].clone()),
        [true, false]
    );
    assert_eq!(running(), [""; 0]);
    assert_eq!(lab.json("dev status")["nodes"][0]["running"], false);
    lab.ctl("dev up --dir elsewhere").fails(1, &["already a demo cluster"]);
    lab.json("dev up");
    assert_eq!((summary(lab.nodes()), &lab.json("cluster status")["id"]), (nodes, &cluster));

    // What the owner has tried out in the meantime does not hold it up.
    lab.json("dev up --nodes 5");
    lab.json("node suspend node-4");
    lab.json("node decommission --yes node-5");
    lab.json("node delete --yes node-5");
    lab.json("dev down");
    assert_eq!(lab.json("dev up")["nodes"].as_array().unwrap().len(), 4);

    let state_dir = lab.path("demo/node-5/state");
    lab.json("dev down");
    run(std::process::Command::new(program("hearthd"))
        .args(["reset", "--yes", "--state-dir"])
        .arg(state_dir))
    .succeeds();
    assert_eq!(lab.json("dev up")["nodes"][4]["health"], "healthy");

    lab.json("dev down --purge");
    assert_eq!((running(), files_under(&lab.path("demo"))), (vec![], vec![lab.path("demo/mine")]));
    assert_eq!(lab.json("context list"), serde_json::json!([]));
}

#[test]
fn a_context_named_dev_that_is_the_owners_own_is_left_alone() {
    let Demo(lab) = &Demo(Lab::new());
    lab.json("init --context dev --out first.toml");
    lab.ctl("dev up").fails(1, &["not the demo's own"]);
    assert_eq!(lab.json("dev down --purge")["changed"], false);
    assert!(lab.path("contexts/dev/owner.key").exists());
}
