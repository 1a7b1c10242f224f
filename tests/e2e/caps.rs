//! The manual's limits, and large jobs, under caps on memory and CPU time.
//!
//! A program that passes a cap dies, so its test fails. The caps are many times what a debug build needs: they catch
//! work that comes before a refusal, or that grows faster than its input, and they say nothing about speed.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::TcpListener;
use std::process::Command;

use hearth_pki::PrivateKey;
use hearth_proto::v1::{LogLine, RegisterRequest, SendLogsRequest};
use serde_json::Value;

use crate::harness::*;

const MIB: usize = 1 << 20;
const MEMORY_BYTES: usize = 512 * MIB;
const CPU_SECONDS: u32 = 60;
/// For all that a member does in one test.
const MEMBER_CPU_SECONDS: u32 = 300;
/// A sparse file of this size takes no room, and could not be read under the caps.
const HUGE_BYTES: u64 = 64 << 30;

const RECOVER: &str = "hearthd recover --recovery-key contexts/default/recovery.key --from";
const SERVICE: &str = "command = ['true']\nrole = 'none'\n";
const TOO_MANY_DOCUMENTS: &str = "at most 200,000 documents and 64 MiB";

/// Makes a file's text from a number: how many entries it has, or which of many files it is.
type Template = fn(usize) -> String;

#[test]
#[ignore = "long"]
fn a_file_over_a_mebibyte_is_refused_unread() {
    let (lab, first) = Lab::with_cluster("");
    let padded = |text: &str, size: usize| format!("{text}\n{}", "#".repeat(size - text.len() - 1));
    let node_file = register("endpoints = ['127.0.0.1']");
    for (words, text) in [
        ("hearthd check", node_file),
        ("check", service("")),
        ("service apply", service("")),
        ("host apply", host("one", "")),
    ] {
        lab.write("full", &padded(&text, MIB));
        capped(&lab, &first, &format!("{words} full")).succeeds();
    }

    lab.write("over", &padded("", MIB + 1));
    write_huge(&lab, "huge", "");
    for words in [
        "hearthd check FILE",
        "hearthd recover --recovery-key FILE",
        "check FILE",
        "apply FILE",
        "diff full --identity FILE",
        "service apply FILE",
        "host apply FILE",
        "login FILE",
        "backup verify absent --recovery-key FILE",
        "cluster configure --set-file log_ca=FILE",
        "attestation trust add --ca FILE",
    ] {
        for file in ["over", "huge", "/dev/zero"] {
            let ran = capped(&lab, &first, &words.replace("FILE", file));
            assert_refused(&ran, "larger than 1 MiB");
        }
    }
}

#[test]
#[ignore = "long"]
fn a_huge_file_of_the_wrong_kind_is_refused_by_its_start() {
    const AGE: &str = "age-encryption.org/v1\n";
    let (lab, _first) = Lab::with_cluster("");
    let blank = lab.host();
    write_huge(&lab, "huge", "");
    write_huge(&lab, "headless.age", AGE);
    lab.write("recipients.age", &format!("{AGE}{}", "-> a\n\n".repeat(100_000)));
    for (file, cause) in
        [("huge", "not an age file"), ("headless.age", "damaged"), ("recipients.age", "damaged")]
    {
        for words in ["backup verify", RECOVER] {
            capped(&lab, &blank, &format!("{words} {file}")).fails(1, &[file, cause]);
        }
    }
    capped(&lab, &blank, "enroll --hearthd huge 127.0.0.1").fails(2, &["not a Linux program"]);

    // An export compares each file with what is there. The writer of a pipe sees whether all of it is read.
    lab.sh("mkdir out; mkfifo out/settings.toml");
    let pipe = lab.path("out/settings.toml");
    let writer = std::thread::spawn(move || fs::write(pipe, vec![b'#'; 8 * MIB]));
    capped(&lab, &blank, "export --out out").fails(1, &["would replace", "settings.toml"]);
    assert_eq!(writer.join().unwrap().unwrap_err().kind(), ErrorKind::BrokenPipe);
}

#[test]
#[ignore = "long"]
fn each_count_in_a_file_holds_at_its_limit_and_far_past_it() {
    const ENTRIES: &str = "at most 256 each";
    let of_node_files: &[(usize, &str, Template)] = &[
        (64, "at most 64", |count| {
            register(&format!("endpoints = {}", list(count, |n| format!("127.0.0.1:{}", n + 1))))
        }),
        (128, "at most 128 labels", |count| {
            register(&format!("endpoints = ['127.0.0.1']\n{}", table("labels", count)))
        }),
        (16, "at most 16 ntp", |count| {
            let servers = list(count, |n| format!("t{n}.test"));
            register(&format!("endpoints = ['127.0.0.1']\n[network]\nntp = {servers}"))
        }),
    ];
    let of_documents: &[(usize, &str, Template)] = &[
        (256, ENTRIES, |count| {
            format!("name = 's'\nrole = 'none'\ncommand = {}", list(count, |n| format!("a{n}")))
        }),
        (256, ENTRIES, |count| service(&table("environment", count))),
        (256, ENTRIES, |count| service(&table("files", count))),
        (256, ENTRIES, |count| service(&table("secrets", count))),
        (16, "at most 16 uses", |count| {
            service(&format!("uses = {}", list(count, |n| format!("u{n}"))))
        }),
        (1000, "at most 1000 overrides", |count| {
            let one = |n| format!("[[override]]\nselector = 's={n}'\nenvironment.A = 'b'\n");
            service(&(0..count).map(one).collect::<String>())
        }),
        (1000, "from 1 to 1000", |count| service(&format!("batch = {count}"))),
        (32, "at most 32 roles", |count| {
            format!("kind = 'node'\nname = 'n'\nroles = {}", list(count, |n| format!("r{n}")))
        }),
    ];
    let lab = Lab::new();
    let blank = lab.host_off();
    for (words, limits) in [("hearthd check", of_node_files), ("check", of_documents)] {
        for (limit, cause, template) in limits {
            let check = |count| {
                lab.write("file.toml", &template(count));
                capped(&lab, &blank, &format!("{words} file.toml"))
            };
            check(*limit).succeeds();
            check(limit + 1).fails(2, &[cause]);
            // The longest of these files is then nearly 1 MiB.
            check(15_000).fails(2, &[cause]);
        }
    }
}

#[test]
#[ignore = "long"]
fn too_many_documents_are_refused_before_all_are_read() {
    let lab = Lab::new();
    let blank = lab.host_off();
    // 64 MiB holds about 559 of these secrets, and 10,000 would not fit under the cap.
    lab.write("large/secret", &"x".repeat(120_000));
    let check = |count| {
        write_each(&lab, "large", count, |n| {
            format!("name = 's{n}'\n{SERVICE}secrets.a = {{ file = 'secret' }}")
        });
        capped(&lab, &blank, "check large")
    };
    check(555).succeeds();
    check(560).fails(2, &[TOO_MANY_DOCUMENTS]);
    check(10_000).fails(2, &[TOO_MANY_DOCUMENTS]);

    // An empty file is an error too, but only once it is read.
    write_each(&lab, "many", 200_001, |_| String::new());
    capped(&lab, &blank, "check many").fails(2, &[TOO_MANY_DOCUMENTS]);
}

#[test]
#[ignore = "long"]
fn each_count_in_a_cluster_holds_at_its_limit_and_far_past_it() {
    let limits: &[(usize, &str, Template)] = &[
        (64, "at most 64 link policies", |n| {
            format!("kind = 'link-policy'\nname = 'p{n}'\nselector = 's={n}'\nheartbeat = '1m'")
        }),
        (64, "at most 64 offline policies", |n| {
            format!("kind = 'offline-policy'\nname = 'p{n}'\nselector = 's={n}'\nfor = '1d'")
        }),
        (256, "at most 256 policies", |n| {
            let value = "1f".repeat(32);
            format!("kind = 'policy'\nname = 'p{n}'\nselector = 's={n}'\npcrs.7 = '{value}'")
        }),
        (256, "at most 256 groups", |n| {
            format!("kind = 'group'\nname = 'g{n}'\nrole = 'operator'")
        }),
        (1000, "at most 1000 services", |n| format!("name = 's{n}'\n{SERVICE}")),
    ];
    with_capped_member(|lab, first| {
        for (place, (limit, cause, template)) in limits.iter().enumerate() {
            let apply = |count, flags: &str| {
                write_each(lab, &format!("kind-{place}"), count, *template);
                capped(lab, first, &format!("apply kind-{place} {flags}"))
            };
            apply(*limit, "--dry-run").succeeds();
            assert_refused(&apply(limit + 1, ""), cause);
            assert_refused(&apply(limit * 10, ""), cause);
        }
        assert_eq!(count(&lab.json("service list")), 0);

        let apply = |count| {
            let ranges = list(count, |n| format!("10.{}.{}.0/24", n / 256, n % 256));
            lab.write("host.toml", &host("one", &format!("pod_cidrs = {ranges}")));
            capped(lab, first, "host apply host.toml")
        };
        apply(17).fails(2, &["at most 16 pod CIDRs"]);
        apply(40_000).fails(2, &["at most 16 pod CIDRs"]);
        apply(16).succeeds();
    });
}

#[test]
#[ignore = "long"]
fn ten_thousand_hosts_are_applied_listed_exported_and_restored() {
    const HALF: usize = 5000;
    let (lab, first) = with_capped_member(|lab, first| {
        let json = |words: &str| capped(lab, first, &format!("-o json {words}")).succeeds().json();
        write_each(lab, "hosts", 2, |file| {
            (0..HALF).map(|n| host(&format!("h-{file}-{n}"), "")).collect()
        });
        assert_eq!(count(&json("host apply hosts/0.toml")["hosts"]), HALF);
        assert_eq!(count(&json("apply hosts")["changes"]), HALF);
        assert_eq!(json("diff hosts")["unchanged"], 2 * HALF);
        assert_eq!(count(&json("host list")), 2 * HALF);
        assert!(count(&json("audit")) > 2 * HALF);
        let exported = json("export --out out");
        assert_eq!(exported["documents"], count(&json("check out")["documents"]));
        json("support-bundle --out bundle.tar.gz");
        json("backup create --out backup.age");
        json("backup verify backup.age");
    });
    first.kill();
    capped(&lab, &lab.host(), &format!("{RECOVER} backup.age")).succeeds();
}

#[test]
#[ignore = "long"]
fn a_thousand_nodes_are_listed_labelled_and_examined() {
    const NODES: usize = 1000;
    with_capped_member(|lab, first| {
        let token = Simulated::token_in(&lab.token_file("--auto-approve"));
        block_on(async {
            for number in 0..NODES {
                let node = Simulated::new(lab, first);
                let name = format!("shop-{number}");
                node.send(RegisterRequest { name, ..node.request(&token) }).await.unwrap();
                node.commit().await.unwrap();
            }
        });
        let json = |words: &str| capped(lab, first, &format!("-o json {words}")).succeeds().json();
        assert_eq!(count(&json("node list")), NODES + 1);
        assert_eq!(count(&json("node label -l !ring ring=1")["nodes"]), NODES + 1);
        let findings = json("doctor")["findings"].clone();
        let unwell = findings.as_array().unwrap().iter().find(|one| one["check"] == "unwell");
        assert!(count(&unwell.unwrap()["nodes"]) >= NODES);
        assert_eq!(count(&json("support-bundle --out bundle.tar.gz")["nodes"]), 50);
    });
}

#[test]
#[ignore = "long"]
fn an_artifact_may_be_larger_than_memory_or_have_many_files() {
    with_capped_member(|lab, first| {
        File::create(lab.path("large")).unwrap().set_len((MEMORY_BYTES + MIB) as u64).unwrap();
        write_each(lab, "many", 20_000, |n| n.to_string());
        for name in ["large", "many"] {
            capped(lab, first, &format!("artifact push {name} {name}")).succeeds();
        }
        write_huge(lab, "many/huge", "");
        capped(lab, first, "artifact push many many").fails(2, &["16 GiB"]);
    });
}

#[test]
#[ignore = "long"]
fn artifacts_and_computers_hold_at_their_limits() {
    with_capped_member(|lab, first| {
        let push = |number: usize| {
            lab.write("file", &number.to_string());
            capped(lab, first, &format!("artifact push file:{number} file"))
        };
        (0..1024).for_each(|number| _ = push(number).succeeds());
        assert_refused(&push(1024), "at most 1024 artifacts");
        assert_eq!(count(&lab.json("artifact list")), 1024);
        lab.json("artifact delete file:0");
        push(1024).succeeds();

        lab.add_user("ann", "viewer");
        let invite = "user invite ann --another-computer --force --out ann.toml";
        for number in 2..=8 {
            lab.json(invite);
            lab.json(&format!("--context ann-{number} login ann.toml"));
        }
        assert_refused(&capped(lab, first, invite), "at most 8 computers");
        for context in ["ann", "ann-8"] {
            lab.ctl_as(context, "node list").succeeds();
        }
    });
}

#[test]
#[ignore = "long"]
fn a_curator_queues_32_mebibytes_of_lines_for_a_receiver_that_is_down() {
    with_capped_member(|lab, first| {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("syslog+tls://{}", silent.local_addr().unwrap());
        lab.json(&format!("cluster configure --set log_url={url}"));
        let line = LogLine { message: "x".repeat(1000), ..Default::default() };
        let request = SendLogsRequest { lines: vec![line; 64] };
        let taken = block_on(async {
            let node = lab.client(first, Some(Simulated::new(lab, first).enrol(lab).await));
            let mut taken = 0;
            for _ in 0..2000 {
                let send = node.call("SendLogs", async |curator| {
                    curator.diagnostics().send_logs(request.clone()).await
                });
                taken += usize::from(send.await.unwrap().is_taken);
            }
            taken
        });
        // The member's own lines have a few places, and a few batches are in the request that waits.
        assert!((500..=520).contains(&taken), "{taken} batches were taken");
        lab.json("node label node-1 still=served");
    });
}

#[test]
#[ignore = "long"]
fn a_tenth_member_waits_until_one_of_the_nine_leaves() {
    let (lab, hosts) = Lab::with_members::<10>(9, "");
    lab.json(&format!("node role add consensus {}", hosts[9].name()));
    let status = || lab.json("cluster status").to_string();
    eventually(status, |status| status.contains("at most 9 members"));
    lab.json(&format!("node role remove consensus {}", hosts[8].name()));
    let is_voter = |member: &Value| member["name"] == hosts[9].name() && member["voter"] == true;
    let members = || lab.json("cluster status")["members"].as_array().unwrap().clone();
    eventually(members, |members| members.iter().any(is_voter));
    lab.wait_voters(9);
}

/// Runs `ctl`, or the host's `hearthd` if the words begin with that.
fn capped(lab: &Lab, host: &Host, words: &str) -> Ran {
    let command = match words.strip_prefix("hearthd ") {
        Some(words) => {
            let mut hearthd = lab.hearthd(host);
            hearthd.args(words.split_whitespace());
            hearthd
        }
        None => lab.ctl_command(words),
    };
    let (data, cpu) = (format!("--data={MEMORY_BYTES}"), format!("--cpu={CPU_SECONDS}"));
    run(&mut wrapped(&command, &["prlimit", &data, &cpu, "--core=0"]))
}

/// The member's allocator reserves more than it uses, so its memory is judged by the peak, afterwards.
fn with_capped_member(work: impl FnOnce(&Lab, &Host)) -> (Lab, Host) {
    let (lab, first) = Lab::with_cluster("");
    let pid = first.daemon().pid().unwrap();
    let caps = [format!("--pid={pid}"), format!("--cpu={MEMBER_CPU_SECONDS}")];
    run(Command::new("prlimit").args(caps)).succeeds();
    work(&lab, &first);
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let peak = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1);
    let peak = peak.unwrap().parse::<usize>().unwrap() << 10;
    assert!(peak < MEMORY_BYTES, "the member has used {} MiB", peak / MIB);
    (lab, first)
}

/// The exit code depends on the command. A program that a cap has killed has none.
#[track_caller]
fn assert_refused(ran: &Ran, cause: &str) {
    assert!(matches!(ran.code, Some(1 | 2)) && ran.stderr.contains(cause), "{cause}: {ran:#?}");
}

fn write_huge(lab: &Lab, name: &str, start: &str) {
    lab.write(name, start);
    File::options().write(true).open(lab.path(name)).unwrap().set_len(HUGE_BYTES).unwrap();
}

fn write_each(lab: &Lab, dir: &str, count: usize, template: Template) {
    let dir = lab.path(dir);
    fs::create_dir_all(&dir).unwrap();
    for number in 0..count {
        fs::write(dir.join(format!("{number}.toml")), template(number)).unwrap();
    }
}

fn count(list: &Value) -> usize {
    list.as_array().unwrap().len()
}

fn register(rest: &str) -> String {
    format!("[register]\nca_pins = ['sha256:{}']\n{rest}", "1f".repeat(32))
}

fn service(rest: &str) -> String {
    format!("name = 's'\n{SERVICE}{rest}")
}

fn host(name: &str, rest: &str) -> String {
    let key = PrivateKey::generate().public();
    format!("[[host]]\nname = '{name}'\npublic_key = '{key}'\n{rest}\n")
}

fn list(count: usize, element: Template) -> String {
    format!("{:?}", (0..count).map(element).collect::<Vec<_>>())
}

fn table(name: &str, count: usize) -> String {
    let entries: Vec<_> = (0..count).map(|n| format!("k{n} = 'v'")).collect();
    format!("[{name}]\n{}", entries.join("\n"))
}
