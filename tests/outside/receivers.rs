//! `backup_url` against MinIO, and `log_url` against rsyslog and the OpenTelemetry Collector's receiver.

use std::fs;
use std::net::TcpStream;
use std::process::Command;

use hearth_launcher::{Service, Stop};

use crate::harness::*;

const CERTIFICATES: &str = "exec 2>&1; mkdir certs
    openssl req -x509 -newkey rsa:2048 -nodes -keyout ca.key -subj /CN=ca -out ca.pem
    openssl req -newkey rsa:2048 -nodes -keyout certs/private.key -subj /CN=server -CA ca.pem -CAkey ca.key -out certs/public.crt \
        -addext basicConstraints=CA:false -addext subjectAltName=IP:10.9.0.1";

struct Server(Service);

impl Server {
    /// Returns once it listens.
    fn start(lab: &Lab, port: u16, script: &str) -> Self {
        let (service, mut command) =
            (Service::new(&lab.path(""), &format!("server-{port}")), Command::new("sh"));
        command.args(["-ec", script]).current_dir(lab.path("")).env("HOME", lab.path(""));
        drop(service.start(command).unwrap());
        eventually(
            || (TcpStream::connect(("10.9.0.1", port)).is_ok(), service.last_line()),
            |(is_up, _)| *is_up,
        );
        Self(service)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.stop(Stop::AtOnce).unwrap();
    }
}

/// The problem that `ctl doctor` finds by a check, or nothing.
fn problem(lab: &Lab, check: &str) -> String {
    let found = lab.json("doctor");
    let own = found["findings"].as_array().unwrap().iter().find(|one| one["check"] == check);
    own.map_or("", |one| text(&one["problem"])).into()
}

fn metrics(lab: &Lab) -> String {
    lab.ctl("node inspect node-1 metrics").succeeds().stdout
}

#[test]
fn backups_go_to_s3_stay_few_and_restore_from_there() {
    in_own_namespaces(|| {
        let (lab, first) = Lab::with_cluster("");
        let worker = lab.worker();
        lab.sh(CERTIFICATES);
        lab.sh("mkdir -p s3/fleet; echo wrong-secret >wrong; echo right-secret >right");
        let start = || {
            let keys = "MINIO_ROOT_USER=hearth MINIO_ROOT_PASSWORD=right-secret MINIO_BROWSER=off MINIO_UPDATE=off MINIO_CI_CD=1";
            Server::start(
                &lab,
                9000,
                &format!("{keys} exec minio server --certs-dir certs --address 10.9.0.1:9000 s3"),
            )
        };
        let (minio, url) = (start(), "s3://fleet/a/b?endpoint=https://10.9.0.1:9000");
        lab.json(&format!("cluster configure --set backup_url={url} backup_access_key=hearth backup_count=3 --set-file backup_secret_key=wrong"));
        eventually(
            || problem(&lab, "backup-url"),
            |found| found.contains("unknown CA; see the setting backup_ca"),
        );
        lab.json("cluster configure --set backup_interval=2s --set-file backup_ca=ca.pem");
        eventually(|| problem(&lab, "backup-url"), |found| found.contains("SignatureDoesNotMatch"));
        assert_mentions(&metrics(&lab), &["hearth_backup_age_seconds{kind=\"remote\"} inf"]);

        lab.json("cluster configure --set-file backup_secret_key=right");
        let names = || {
            Vec::from_iter(
                lab.sh("ls s3/fleet/a/b/*/ 2>/dev/null || true").lines().map(String::from),
            )
        };
        let oldest = eventually(names, |names| !names.is_empty()).remove(0);
        eventually(names, |names| names.len() == 3 && !names.contains(&oldest));
        eventually(|| problem(&lab, "backup-url") + &problem(&lab, "backup"), String::is_empty);
        assert!(!metrics(&lab).contains("\"remote\"} inf"));
        drop(minio);
        eventually(
            || problem(&lab, "backup-url"),
            |found| found.contains("refused") && found.contains("The last is"),
        );
        assert!(!first.log().contains("-secret") && !first.log().contains("X-Amz"));

        first.kill();
        let _minio = start();
        let keys = [("AWS_ACCESS_KEY_ID", "hearth"), ("AWS_SECRET_ACCESS_KEY", "right-secret")];
        let with_keys =
            |mut command: Command| run(command.envs(keys).env("AWS_CA_BUNDLE", lab.path("ca.pem")));
        lab.ctl(&format!("backup verify {url}")).fails(1, &["AWS_ACCESS_KEY_ID"]);
        let verified = eventually(
            || with_keys(lab.ctl_command(&format!("backup verify {url}"))),
            |ran| ran.code == Some(0),
        );
        assert_mentions(&verified.stderr, &[names().last().unwrap()]);
        with_keys(lab.ctl_command(&format!("backup verify {}", url.replace("a/b", "c"))))
            .fails(1, &["it has no backup"]);
        let (blank, key) = (lab.host(), "--recovery-key contexts/default/recovery.key");
        let mut recover = lab.hearthd(&blank);
        recover.args(format!("recover {key} --from {url}").split(' '));
        with_keys(recover).succeeds();
        blank.start();
        blank.wait_phase("running");
        let words = format!("node describe {} --endpoint {}", worker.name(), blank.address());
        eventually(|| lab.json(&words), |node| node["health"] == "healthy");
    });
}

#[test]
fn logs_and_the_audit_log_reach_rsyslog_also_after_it_was_down() {
    in_own_namespaces(|| {
        let (lab, _first) = Lab::with_cluster("");
        let worker = lab.worker();
        lab.sh(CERTIFICATES);
        let settings = r#"global(defaultNetstreamDriver="ossl" defaultNetstreamDriverCAFile="DIR/ca.pem"
                defaultNetstreamDriverCertFile="DIR/certs/public.crt" defaultNetstreamDriverKeyFile="DIR/certs/private.key")
            module(load="imtcp" streamDriver.mode="1" streamDriver.authMode="anon")
            input(type="imtcp" address="10.9.0.1" port="6514")
            template(name="parts" type="string" string="%hostname% %app-name% %syslogseverity-text% %msg%\n")
            action(type="omfile" file="DIR/received" template="parts")"#;
        fs::write(
            lab.path("rsyslog.conf"),
            settings.replace("DIR", lab.path("").to_str().unwrap()),
        )
        .unwrap();
        let script = r#"export RSYSLOG_MODULE_DIR=$(echo "$(dirname "$(command -v rsyslogd)")"/../lib/*/rsyslog)
            exec rsyslogd -n -iNONE -f "$PWD/rsyslog.conf" -M "$RSYSLOG_MODULE_DIR""#;
        let received = || fs::read_to_string(lab.path("received")).unwrap_or_default();
        let service = |name: &str| {
            lab.apply(&format!("name = '{name}'\nselector = ''\ncommand = ['sh', '-c', 'seq -f \"{name} %g.\" 3000; exec sleep 1d']"))
        };
        let has_all = |name: &str| {
            let line = format!("node-2 hearth info root.roles.services.{name}: {name} ");
            let audit = format!("\"action\":\"service.apply\",\"target\":\"{name}\"");
            let look = || (received().matches(&line).count(), received().matches(&audit).count());
            eventually(look, |counts| *counts == (3000, 1));
        };

        let rsyslog = Server::start(&lab, 6514, script);
        lab.json("cluster configure --set log_url=syslog+tls://10.9.0.1");
        eventually(
            || problem(&lab, "log-url"),
            |found| found.contains("unknown CA; see the setting log_ca"),
        );
        lab.json("cluster configure --set-file log_ca=ca.pem");
        lab.json("link limit all -l !wired --upload 200kbit");
        let start = std::time::Instant::now();
        service("before");
        has_all("before");
        // The lines have over 150 kB, and the worker waits after each batch of up to 64 KiB.
        assert!(start.elapsed().as_secs() >= 3, "{:?}", start.elapsed());
        lab.json("link remove all");
        assert_mentions(
            &received(),
            &["node-1 hearth info root.enrolment: ", "hearth.internal hearth info audit: {"],
        );

        rsyslog.0.stop(Stop::Gently).unwrap();
        service("meanwhile");
        lab.wait_output(&worker, "meanwhile", |output| output.contains(" 3000."));
        eventually(|| metrics(&lab), |found| found.contains("hearth_log_url_failing 1"));
        let _again = Server::start(&lab, 6514, script);
        has_all("meanwhile");
        eventually(|| problem(&lab, "log-url"), String::is_empty);
    });
}

/// otel-tui is a Collector with a screen. It has no TLS, so nginx is in front.
#[test]
fn logs_reach_an_otlp_receiver_that_wants_a_token() {
    in_own_namespaces(|| {
        let (lab, _first) = Lab::with_cluster("");
        lab.sh(CERTIFICATES);
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path .;"))
            .concat();
        let settings = format!(
            "daemon off; master_process off; pid nginx.pid; events {{}} http {{ access_log off; {temporary} server {{ listen 10.9.0.1:443 ssl;
             ssl_certificate certs/public.crt; ssl_certificate_key certs/private.key; location / {{ proxy_pass http://10.9.0.1:4318; }} }} }}"
        );
        fs::write(lab.path("nginx.conf"), settings).unwrap();
        let _nginx = Server::start(&lab, 443, "exec nginx -e stderr -p \"$PWD\" -c nginx.conf");
        let collector = "AUTH_TOKEN=right otel-tui --host 10.9.0.1 --disable-internal-metrics";
        let _tmux = Server::start(
            &lab,
            4318,
            &format!(
                "tmux -f /dev/null -S tmux new-session -d -x 400 -y 300 '{collector}'; exec sleep 1d"
            ),
        );
        lab.sh("echo Bearer right >header");
        lab.json("cluster configure --set log_url=https://10.9.0.1 log_authorization=wrong --set-file log_ca=ca.pem");
        eventually(|| problem(&lab, "log-url"), |found| found.contains("401"));
        lab.json("cluster configure --set-file log_authorization=header");
        lab.apply("name = 'app'\nselector = ''\ncommand = ['sh', '-c', 'echo hello collector; exec sleep 1d']");
        // Tab goes round its pages.
        let screen = || {
            lab.sh("tmux -S tmux send-keys Tab; sleep 0.3; tmux -S tmux capture-pane -p | tr -s ' ' | uniq")
        };
        eventually(screen, |screen| {
            screen.contains("hello collector") && screen.contains("hearth-audit")
        });
    });
}
