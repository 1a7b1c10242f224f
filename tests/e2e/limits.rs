//! The limits of `docs/performance.md`, and floods. A member here may open few files, so that a small flood is enough.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use hearth_client::Client;
use hearth_model::{Reason, Refusal};
use hearth_proto::v1::{GetInfoRequest, GetNodesRequest, WatchNodesRequest};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};

use crate::harness::*;

/// That is 32 each of waiting connections, handshakes and strangers.
const FILES: usize = 640;

fn restart_with_few_files(host: &Host) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // The floods are this process's, and the usual soft limit is 1,024.
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    host.kill();
    drop(host.spawn(wrapped(&host.run(), &["prlimit", &format!("--nofile={FILES}")])));
    host.wait_well();
}

fn open_files(host: &Host) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", host.daemon().pid().unwrap())).unwrap().count()
}

fn resident_mib(host: &Host) -> usize {
    let path = format!("/proc/{}/status", host.daemon().pid().unwrap());
    let status = std::fs::read_to_string(path).unwrap();
    let mut words = status.split_whitespace().skip_while(|word| *word != "RssAnon:");
    words.nth(1).unwrap().parse::<usize>().unwrap() >> 10
}

/// A connection from another address than all others, which begins a handshake and goes no further.
async fn stall(host: &Host) -> TcpStream {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(SocketAddr::new(host.address().ip(), 0)).unwrap();
    let mut tcp = socket.connect(host.address()).await.unwrap().into_std().unwrap();
    tcp.write_all(&[0x16]).unwrap();
    tcp
}

async fn get_info(client: &Client) -> Result<(), Refusal> {
    client
        .call("GetInfo", async |curator| curator.cluster().get_info(GetInfoRequest {}).await)
        .await
        .map(drop)
}

#[test]
fn a_flood_of_idle_connections_and_wrong_tokens_keeps_no_one_out() {
    let (lab, first) = Lab::with_cluster("");
    restart_with_few_files(&first);
    let (worker, file) = (lab.worker(), lab.token_file("--auto-approve"));
    let before = resident_mib(&first);
    block_on(async {
        let _silent: Vec<_> =
            (0..FILES + 100).map(|_| TcpStream::connect(first.address()).unwrap()).collect();
        let (mut strangers, mut refusals) = (Vec::new(), Vec::new());
        // Those that are past their grace make room, so a slow machine needs more.
        while refusals.is_empty() {
            assert!(strangers.len() < 500, "no stranger is refused");
            let batch: Vec<_> = (0..20).map(|_| lab.client(&first, None)).collect();
            let calls: Vec<_> = batch
                .iter()
                .cloned()
                .map(|client| tokio::spawn(async move { get_info(&client).await }))
                .collect();
            for call in calls {
                refusals.extend(
                    call.await
                        .unwrap()
                        .err()
                        .filter(|refusal| refusal.message.contains("its limit")),
                );
            }
            strangers.extend(batch);
        }
        assert_mentions(
            &refusals[0].message,
            &["limit of 32 connections from callers that it does not know"],
        );
        assert_eq!(lab.json("cluster status")["healthy_nodes"], 2);
        assert!(open_files(&first) < FILES / 2);

        // The count starts afresh each minute.
        let (guesser, mut wrong) = (Simulated::new(&lab, &first), 0);
        let refusal = loop {
            let refusal = guesser.present(hearth_pki::generate_token().expose()).await.unwrap_err();
            wrong += usize::from(refusal.reason == Reason::TokenInvalid);
            if refusal.reason == Reason::LimitReached {
                break refusal;
            }
            assert!(wrong < 6000, "there is no limit");
        };
        assert!(wrong >= 1200, "{wrong}");
        assert_mentions(
            &refusal.message,
            &["1200 failed attempts a minute", "does not know this token"],
        );

        let after = resident_mib(&first);
        assert!(after < before + 32, "from {before} MiB to {after}");

        // It has the same address as all of those.
        let newcomer = lab.host();
        newcomer.start_from(&file);
        newcomer.wait_phase("running");
    });
    assert_eq!(lab.json("cluster status")["healthy_nodes"], 3);
    assert!(!worker.log().contains("broke"), "{}", worker.log());
    assert!(!first.log().contains("Too many open files"));
}

#[test]
fn handshakes_that_stall_do_not_hold_up_another_address() {
    let (lab, first) = Lab::with_cluster("");
    restart_with_few_files(&first);
    // If each roomful kept the next waiting for its grace, these would take two minutes to clear.
    let _stalled = block_on(async {
        let mut stalled = Vec::new();
        first.signal(Signal::STOP);
        for _ in 0..800 {
            stalled.push(stall(&first).await);
        }
        first.signal(Signal::CONT);
        stalled
    });
    assert_eq!(lab.json("cluster status")["healthy_nodes"], 1);
    assert!(open_files(&first) < FILES / 2);
}

#[test]
fn workers_that_come_at_once_wait_their_turn_and_none_is_lost() {
    let (lab, first) = Lab::with_cluster("");
    block_on(async {
        let start = std::time::Instant::now();
        // They connect and make no call, so each keeps its turn for as long as it may.
        let dial = |_| {
            let client = lab.client(&first, None);
            client.retarget(|target| target.may_be_queued = true);
            tokio::spawn(async move {
                let dialled = client.call("Nothing", async |_| Ok(tonic::Response::new(()))).await;
                dialled.map(|()| client)
            })
        };
        let mut clients = Vec::new();
        for dialling in (0..2 * 128 + 1).map(dial).collect::<Vec<_>>() {
            clients.push(dialling.await.unwrap().unwrap());
        }
        assert!(start.elapsed().as_millis() >= 500, "they have not taken turns");
        for client in &clients {
            get_info(client).await.unwrap();
        }
    });
}

#[test]
fn a_curator_that_loses_its_lease_keeps_its_nodes() {
    let (lab, first) = Lab::with_cluster("");
    let worker = lab.worker();
    let leases = run(first.etcdctl_command("lease list").arg("-w=simple")).succeeds().stdout;
    first.etcdctl(&format!("lease revoke {}", leases.lines().nth(1).unwrap()));
    eventually(|| first.log(), |log| log.contains("it takes another"));
    lab.wait_health(&worker, "healthy");
    lab.wait_health(&first, "healthy");
    assert_eq!(first.log().matches("the curator is serving").count(), 1);
}

#[test]
fn a_member_that_runs_out_of_files_carries_on() {
    let (lab, first) = Lab::with_cluster("");
    restart_with_few_files(&first);
    let (worker, pid) = (lab.worker(), first.daemon().pid().unwrap());
    let allow = |files: usize| {
        run(Command::new("prlimit").args([format!("--pid={pid}"), format!("--nofile={files}:")]))
            .succeeds()
    };
    allow(3);
    let _waiting = TcpStream::connect(first.address()).unwrap();
    eventually(
        || first.log(),
        |log| log.contains("cannot accept a connection: Too many open files"),
    );
    lab.ctl("node list --timeout 1s").fails(1, &["gave up"]);
    allow(FILES);
    first.wait_well();
    assert_eq!(lab.node(&worker)["health"], "healthy");
    assert_eq!(first.daemon().pid(), Some(pid));
    assert_eq!(first.log().matches("cannot accept a connection").count(), 1);
}

#[test]
fn a_large_message_and_a_stream_too_many_are_refused_by_name() {
    let (lab, first) = Lab::with_cluster("");
    block_on(async {
        let stranger = Simulated::new(&lab, &first);
        let refusal = stranger.present(&"x".repeat(256 << 10)).await.unwrap_err();
        assert_eq!(refusal.reason, Reason::LimitReached);
        assert_mentions(&refusal.message, &["limit of 256 KiB"]);
        assert_eq!(
            stranger.present(&"x".repeat(255 << 10)).await.unwrap_err().reason,
            Reason::TokenInvalid
        );

        let [one, other] = [(); 2].map(|()| lab.client(&first, Some(lab.user_credential())));
        let request = GetNodesRequest { nodes: vec!["x".repeat(4 << 20)] };
        let large =
            one.call("GetNodes", async |curator| curator.nodes().get_nodes(request.clone()).await);
        assert_mentions(&large.await.unwrap_err().message, &["limit of 4096 KiB"]);

        let watch = async |client: &Client| {
            let request = WatchNodesRequest { selector: "none".into() };
            client
                .call("WatchNodes", async |curator| {
                    curator.nodes().watch_nodes(request.clone()).await
                })
                .await
        };
        let mut streams = Vec::new();
        for client in [&one, &other].into_iter().cycle().take(512) {
            streams.push(watch(client).await.unwrap());
        }
        assert_eq!(watch(&one).await.unwrap_err().reason, Reason::LimitReached);
        lab.ctl("node list").fails(1, &["limit of 512 open calls and streams"]);
        streams.pop();
        eventually(|| lab.ctl("cluster config"), |ran| ran.code == Some(0));
    });
}
