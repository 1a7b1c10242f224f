//! The tree's rules, on a paused clock, and child processes, on a real one.
#![cfg(test)]

use std::future::pending;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::bail;
use hearth_supervisor::{
    Context, Group, LogLayer, Process, Runnable, Snapshot, SpawnError, State, Supervisor, Timing,
    Tree,
};
use tokio::time::{Instant, sleep};
use tracing_subscriber::prelude::*;

#[derive(Clone, Default)]
struct Events(Arc<Mutex<Vec<String>>>);

impl Events {
    fn push(&self, event: String) {
        self.0.lock().unwrap().push(event);
    }

    fn all(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }

    /// A runnable that records its start, and its slow stop.
    fn polite(&self, children: &'static [&'static str]) -> impl Runnable + use<> {
        let events = self.clone();
        move |context: Context| {
            let events = events.clone();
            async move {
                let stop = context.stop_signal();
                events.push(format!("start {}", context.path()));
                children.iter().try_for_each(|name| context.spawn(name, events.leaf()))?;
                context.healthy();
                stop.raised().await;
                sleep(Duration::from_secs(1)).await;
                events.push(format!("stop {}", context.path()));
                Ok(())
            }
        }
    }

    fn leaf(&self) -> Boxed {
        Boxed(Box::new(self.polite(&[])))
    }
}

struct Boxed(Box<dyn Runnable>);

impl Runnable for Boxed {
    fn run(
        &self,
        context: Context,
    ) -> futures_util::future::BoxFuture<'static, anyhow::Result<()>> {
        self.0.run(context)
    }
}

fn find(tree: &Tree, path: &str) -> Snapshot {
    tree.snapshot().into_iter().find(|runnable| runnable.path == path).unwrap()
}

async fn restarts(tree: &Tree, path: &str, count: u64) {
    tree.wait_for(|all| all.iter().any(|one| one.path == path && one.restarts >= count)).await;
}

/// Runs a tree until `check` is through, with logs kept.
async fn supervise(root: impl Runnable, check: impl AsyncFnOnce(&Tree)) -> Tree {
    let _logs =
        tracing::subscriber::set_default(tracing_subscriber::registry().with(LogLayer::new()));
    let mut timing = Timing::default();
    timing.stop_deadline = Duration::from_secs(2);
    let supervisor = Supervisor::with_timing(timing);
    let tree = supervisor.tree();
    supervisor.run(root, check(&tree)).await;
    tree
}

#[tokio::test(start_paused = true)]
async fn shutdown_goes_from_the_leaves_up_youngest_first() {
    let events = Events::default();
    let tree =
        supervise(events.polite(&["a", "b"]), async |_| sleep(Duration::from_secs(1)).await).await;
    assert_eq!(events.all()[3..], ["stop root.b", "stop root.a", "stop root"]);
    assert!(tree.snapshot().iter().all(|runnable| runnable.state == State::Stopped));
}

#[tokio::test(start_paused = true)]
async fn a_failure_restarts_its_group_and_their_children_and_no_one_else() {
    let events = Events::default();
    let own = events.clone();
    let root = move |context: Context| {
        let flaky = |_| async {
            sleep(Duration::from_secs(60)).await;
            bail!("boom")
        };
        let started =
            context.spawn("apart", own.leaf()).and(context.spawn_group(
                Group::new().with("mate", own.polite(&["child"])).with("flaky", flaky),
            ));
        async { Ok(started?) }
    };
    supervise(root, async |tree| {
        restarts(tree, "root.flaky", 1).await;
        sleep(Duration::from_secs(1)).await;
        assert_eq!(
            events.all()[3..],
            ["stop root.mate.child", "stop root.mate", "start root.mate", "start root.mate.child"]
        );
        assert_eq!(find(tree, "root").state, State::Done);
        assert_eq!(find(tree, "root.apart").restarts, 0);
        let (mate, flaky) = (find(tree, "root.mate"), find(tree, "root.flaky"));
        assert_eq!((mate.restarts, mate.state, mate.failing), (1, State::Healthy, false));
        assert_eq!((flaky.last_error.as_deref(), flaky.failing), (Some("boom"), true));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_panic_is_a_failure_even_before_the_first_await() {
    let root = |_| -> std::future::Ready<anyhow::Result<()>> { panic!("at once") };
    let tree = supervise(root, async |tree| restarts(tree, "root", 2).await).await;
    assert_eq!(find(&tree, "root").last_error.unwrap(), "panicked: at once");
}

#[tokio::test(start_paused = true)]
async fn backoff_grows_to_its_limit_and_resets_only_after_a_stretch_of_health() {
    let runs = Arc::new(Mutex::new(Vec::new()));
    let own = runs.clone();
    let root = move |context: Context| {
        let runs = own.clone();
        async move {
            let (started, count) = (Instant::now(), runs.lock().unwrap().len());
            // Run 10 is long but never healthy; run 11 is long and healthy.
            if count != 10 {
                context.healthy();
            }
            sleep(Duration::from_secs(if count >= 10 { 31 } else { 1 })).await;
            runs.lock().unwrap().push((started, Instant::now()));
            bail!("again")
        }
    };
    supervise(root, async |tree| restarts(tree, "root", 13).await).await;
    let gaps: Vec<_> =
        runs.lock().unwrap().windows(2).map(|pair| (pair[1].0 - pair[0].1).as_millis()).collect();
    let limits = [50, 100, 200, 400, 800, 1600, 3200, 5000, 5000, 5000, 5000, 50];
    assert_eq!(gaps.len(), limits.len());
    for (gap, limit) in gaps.iter().zip(limits) {
        assert!((limit / 2..=limit + 1).contains(gap), "{gaps:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_runnable_that_ignores_its_stop_signal_is_dropped_at_the_deadline() {
    let root = |context: Context| async move {
        let _ignored = context.stop_signal();
        context.healthy();
        pending().await
    };
    let started = Instant::now();
    let tree =
        supervise(root, async |tree| tree.wait_for(|all| all[0].is_healthy("root")).await).await;
    assert_eq!(started.elapsed(), Duration::from_secs(2));
    assert_eq!(tree.logs("root")[0].message, "did not stop in time, and is dropped");
}

#[tokio::test(start_paused = true)]
async fn a_child_can_be_replaced_without_a_failure() {
    let events = Events::default();
    let own = events.clone();
    let root = move |context: Context| {
        let events = own.clone();
        async move {
            context.spawn("a", events.leaf())?;
            assert_eq!(context.spawn("a", events.leaf()), Err(SpawnError::NameTaken("a".into())));
            assert_eq!(context.spawn("a.b", events.leaf()), Err(SpawnError::BadName("a.b".into())));
            sleep(Duration::from_secs(1)).await;
            context.stop_child("a").await;
            Ok(context.spawn("a", events.leaf())?)
        }
    };
    supervise(root, async |tree| {
        sleep(Duration::from_secs(5)).await;
        assert_eq!(events.all(), ["start root.a", "stop root.a", "start root.a"]);
        assert!(
            tree.snapshot()
                .iter()
                .all(|runnable| runnable.restarts == 0 && runnable.last_error.is_none())
        );
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn each_runnable_keeps_a_bounded_log_of_its_own() {
    let root = |context: Context| async move {
        tracing::info!(answer = 42, "quiet");
        Ok(context.spawn("loud", |context: Context| async move {
            (0..1000).for_each(|line| tracing::info!("{line}"));
            tokio::spawn(context.attribute(async { tracing::warn!("{}", "é".repeat(9000)) }))
                .await?;
            Ok(())
        })?)
    };
    let tree = supervise(root, async |_| sleep(Duration::from_secs(1)).await).await;
    let (all, loud) = (tree.logs("root"), tree.logs("root.loud"));
    assert_eq!((all.len(), all[0].message.as_str()), (257, "quiet answer=42"));
    assert_eq!((loud.len(), loud[0].message.as_str(), loud[255].message.len()), (256, "745", 4096));
    assert!(tree.logs("root.lo").is_empty());
}

fn shell(script: &'static str) -> impl Runnable {
    move |context: Context| async move {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Process::new(command).run(&context).await
    }
}

async fn eventually<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    for _ in 0..3000 {
        if let Some(value) = probe() {
            return value;
        }
        sleep(Duration::from_millis(10)).await;
    }
    panic!("the condition never held");
}

fn is_gone(pid: &str) -> bool {
    std::fs::read_to_string(Path::new("/proc").join(pid).join("stat"))
        .map_or(true, |stat| stat.contains(") Z "))
}

#[tokio::test]
async fn a_process_that_exits_fails_with_its_last_words() {
    let tree = supervise(shell("echo out; echo why >&2; exit 3"), async |tree| {
        restarts(tree, "root", 1).await
    })
    .await;
    assert_eq!(find(&tree, "root").last_error.unwrap(), "sh ended (exit status: 3): why");
    assert!(tree.logs("root").iter().any(|line| line.message == "out"));
}

#[tokio::test]
async fn a_process_is_asked_to_stop() {
    let script = "trap 'echo bye; exit' TERM; echo ready; while :; do sleep 0.1; done";
    let tree =
        supervise(shell(script), async |tree| drop(eventually(|| tree.logs("root").pop()).await))
            .await;
    assert!(tree.logs("root").iter().any(|line| line.message == "bye"));
}

#[tokio::test]
async fn a_process_that_will_not_stop_is_killed_with_its_children() {
    let script = "trap '' TERM; sleep 100 & echo $$ $!; wait";
    let tree =
        supervise(shell(script), async |tree| drop(eventually(|| tree.logs("root").pop()).await))
            .await;
    let pids = tree.logs("root").remove(0).message;
    eventually(|| pids.split(' ').all(is_gone).then_some(())).await;
}

#[tokio::test]
async fn a_program_that_ends_gives_bounded_output_and_one_that_does_not_is_killed() {
    let script = |script: &str| {
        let mut sh = Command::new("sh");
        sh.args(["-c", script]);
        Process::new(sh)
    };
    let chatty = script("cat >&2; head -c 1000000 /dev/zero; exit 3");
    let output = chatty.output(b"input", Duration::from_mins(1)).await.unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(3), 64 << 10));
    assert_eq!(output.stderr, b"input");
    let late = script("sleep 100").output(&[], Duration::from_millis(10)).await;
    assert_eq!(late.unwrap_err().kind(), std::io::ErrorKind::TimedOut);
}
