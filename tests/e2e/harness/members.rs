//! Clusters of several members.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;

use super::{Host, Lab, eventually, text};

impl Lab {
    /// A cluster of `N` running nodes, of which the first `voters` are members.
    pub fn with_members<const N: usize>(voters: usize, flags: &str) -> (Self, [Host; N]) {
        let (lab, first) = Self::with_cluster(flags);
        let mut first = Some(first);
        let hosts = std::array::from_fn(|_| first.take().unwrap_or_else(|| lab.worker()));
        lab.set_members("add", &hosts.iter().take(voters).collect::<Vec<_>>(), voters);
        lab.json(&format!("cluster wait --nodes {N} --timeout 90s"));
        (lab, hosts)
    }

    /// Adds or removes the role, and waits until there are so many voters.
    #[track_caller]
    pub fn set_members(&self, verb: &str, hosts: &[&Host], voters: usize) {
        let names: Vec<_> = hosts.iter().map(|host| host.name()).collect();
        self.json(&format!("node role {verb} consensus {}", names.join(" ")));
        self.wait_voters(voters);
    }

    #[track_caller]
    pub fn wait_voters(&self, count: usize) -> Value {
        self.json(&format!("cluster wait --voters {count} --timeout 120s"))
    }

    pub fn leader<'a>(&self, hosts: &'a [Host]) -> &'a Host {
        let look = || {
            let status = self.json("cluster status");
            let members = status["members"].as_array().unwrap();
            members.iter().find(|member| member["leader"] == true).cloned()
        };
        let leader = eventually(look, Option::is_some).unwrap();
        hosts.iter().find(|host| leader["name"] == host.name()).unwrap()
    }

    /// Does something under a steady stream of writes by `ctl`. None may fail, and none be lost.
    pub fn while_writing(&self, work: impl FnOnce(&Writer)) {
        let writer = Writer::default();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !writer.is_done.load(Ordering::Relaxed) {
                    let token = self.json("token create --timeout 90s");
                    writer.written.lock().unwrap().push(text(&token["id"]).into());
                    std::thread::sleep(crate::WRITE_PAUSE);
                }
            });
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&writer)));
            writer.is_done.store(true, Ordering::Relaxed);
            outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        });
        let (listed, written) =
            (self.json("token list").to_string(), writer.written.into_inner().unwrap());
        assert!(
            !written.is_empty() && written.iter().all(|id| listed.contains(&format!("\"{id}\"")))
        );
    }
}

#[derive(Default)]
pub struct Writer {
    written: std::sync::Mutex<Vec<String>>,
    is_done: AtomicBool,
}

impl Writer {
    /// Waits for a write that began after this call.
    #[track_caller]
    pub fn wait_for_more(&self) {
        let count = || self.written.lock().unwrap().len();
        let before = count();
        eventually(count, |count| *count > before + 1);
    }
}
