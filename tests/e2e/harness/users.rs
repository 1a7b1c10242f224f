use hearth_pki::tls::Credential;
use hearth_pki::{Certificate, PrivateKey};
use serde_json::Value;

use super::{Lab, Ran, text};

impl Lab {
    /// Invites a user, who logs in to a context of their own name. `flags` start with the role.
    #[track_caller]
    pub fn add_user(&self, name: &str, flags: &str) {
        self.json(&format!("user invite {name} --force --out {name}.toml --role {flags}"));
        self.json(&format!("--context {name} login {name}.toml"));
    }

    pub fn ctl_as(&self, context: &str, words: &str) -> Ran {
        self.ctl(&format!("--context {context} {words}"))
    }

    /// Has a user call one member again and again, until something has happened. No call may succeed.
    #[track_caller]
    pub fn assert_never_served(
        &self,
        user: &str,
        member: &super::Host,
        is_over: impl Fn() -> bool,
    ) {
        let words = format!("node list --timeout 1s --endpoint {}", member.address());
        let call = || {
            self.ctl_as(user, &words).fails(1, &[]);
            is_over()
        };
        super::eventually(call, |is_over| *is_over);
    }

    /// A context's client key, and its certificate with that key.
    pub fn credentials_of(&self, context: &str) -> (PrivateKey, Credential) {
        let read =
            |file: &str| std::fs::read(self.path(&format!("contexts/{context}/{file}"))).unwrap();
        let key = PrivateKey::from_pem(&read("client.key")).unwrap();
        let credential =
            Credential::new(&key, &Certificate::all_from_pem(&read("client.pem")).unwrap());
        (key, credential.unwrap())
    }

    /// Copies files from one context to another, as to another computer.
    pub fn copy_context(&self, from: &str, to: &str, files: &str) {
        let dir = |name: &str| self.path("contexts").join(name);
        std::fs::create_dir_all(dir(to)).unwrap();
        for file in files.split(' ') {
            std::fs::copy(dir(from).join(file), dir(to).join(file)).unwrap();
        }
    }

    /// The audit log, an entry a line: `ACTOR ACTION TARGET OUTCOME`, with nodes by name.
    pub fn audit(&self, flags: &str) -> Vec<String> {
        let line = |entry: &Value| {
            let target = entry["target_name"].as_str().unwrap_or(text(&entry["target"]));
            let actor = text(&entry["actor"]);
            let actor = actor.strip_prefix("system:").unwrap_or(actor).split(':').next().unwrap();
            format!("{actor} {} {target} {}", text(&entry["action"]), text(&entry["outcome"]))
        };
        self.json(&format!("audit {flags}")).as_array().unwrap().iter().map(line).collect()
    }
}
