//! Services, and what nodes log.

use serde_json::Value;

use super::{Host, Lab, eventually, text};

impl Lab {
    #[track_caller]
    pub fn apply(&self, file: &str) -> Value {
        std::fs::write(self.path("service.toml"), file).unwrap();
        self.json("service apply service.toml")
    }

    #[track_caller]
    pub fn service(&self, name: &str) -> Value {
        self.json(&format!("service list {name}"))[0].clone()
    }

    #[track_caller]
    pub fn wait_rollout(&self, name: &str, rollout: &str) -> Value {
        eventually(|| self.service(name), |service| service["rollout"] == rollout)
    }

    /// Waits until the service's [`placements`] are these.
    #[track_caller]
    pub fn wait_placements(&self, name: &str, expected: &[&str]) -> Value {
        eventually(|| self.service(name), |service| placements(service) == expected)
    }

    /// Waits until a service's output meets a condition, and returns it.
    #[track_caller]
    pub fn wait_output(&self, host: &Host, name: &str, holds: impl Fn(&str) -> bool) -> String {
        let words = format!("node logs {} --path root.roles.services.{name} -o json", host.name());
        let message = |line: &str| {
            format!("{}\n", text(&serde_json::from_str::<Value>(line).unwrap()["message"]))
        };
        eventually(
            || self.ctl(&words).stdout.lines().map(message).collect::<String>(),
            |output| holds(output),
        )
    }
}

/// `NODE STATE REVISION` for each node.
pub fn placements(service: &Value) -> Vec<String> {
    let line = |node: &Value| {
        format!("{} {} {}", text(&node["name"]), text(&node["state"]), node["revision"])
    };
    service["nodes"].as_array().unwrap().iter().map(line).collect()
}

/// A page's blocks of code in one language.
pub fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fence = format!("```{language}\n");
    page.split(fence.as_str()).skip(1).map(|rest| rest.split("```").next().unwrap()).collect()
}
