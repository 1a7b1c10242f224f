//! Nodes that fetch an artifact. An update whose window is closed assigns it, and does nothing else.

use std::net::TcpListener;

use hearth_model::Reason;
use hearth_proto::to_refusal;
use hearth_proto::v1::{ArtifactRead, ReadArtifactRequest, ReadSharedRequest};

use super::*;

/// Assigns an artifact to the nodes that have the label `fetch`.
fn assign(lab: &Lab, name: &str) {
    let day = (jiff::Timestamp::now() + jiff::SignedDuration::from_hours(72)).strftime("%a");
    let mut start = lab.ctl_command(&format!("--yes update start {name} -l fetch=yes --window"));
    run(start.arg(format!("{day} 02:00-02:01 UTC"))).succeeds();
}

fn label(lab: &Lab, host: &Host, labels: &str) {
    lab.json(&format!("node label {} {labels}", host.name()));
}

#[test]
fn a_site_fetches_one_copy_and_then_only_what_has_changed() {
    let (lab, [_member, site @ ..]) = Lab::with_members::<6>(1, "");
    lab.json("cluster configure --set site_label=shop");
    site.iter().for_each(|host| label(&lab, host, "fetch=yes shop=a"));
    let old = noise(1, 4 * MIB);
    let new = [&old[..MIB], &noise(2, MIB), &old[2 * MIB..]].concat();
    push(&lab, "old", &old);
    push(&lab, "new", &new);
    let totals = |bytes: &[u8]| {
        site.iter().for_each(|host| wait_stored(host, bytes));
        let each = site.each_ref().map(|host| sources(host, bytes));
        [0, 1, 2].map(|source| each.iter().map(|one| one[source]).sum::<usize>())
    };

    assign(&lab, "old");
    let [own, neighbours, members] = totals(&old);
    assert!(own == 0 && neighbours >= 14 * MIB && members <= 6 * MIB, "{neighbours} {members}");
    lab.ctl("artifact delete old").fails(1, &["in use"]);
    assert_ne!(lab.json("artifact list")[1]["used_by"], json!([]));

    // A node that is off removes nothing, so it has the old chunks however slow the test is.
    site.iter().for_each(Host::kill);
    lab.json("--yes update cancel");
    assign(&lab, "new");
    site.iter().for_each(Host::start);
    assert!(totals(&new)[0] > 14 * MIB);
    for host in &site {
        eventually(|| file_of(host, &old).exists(), |is_kept| !is_kept);
        wait_stored(host, &new);
    }
    lab.json("artifact delete old");
}

#[test]
fn a_neighbour_that_lies_or_stalls_costs_only_time() {
    let (lab, [_member, liar, second]) = Lab::with_members(1, "");
    // The kernel accepts connections for it, and nothing ever answers.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let (staller, file) = (lab.host(), lab.token_file("--auto-approve"));
    let address = silent.local_addr().unwrap().to_string();
    staller.start_with(|run| run.args(["--advertise", &address, "--config"]).arg(&file));
    staller.wait_phase("running");
    let (third, bytes) = (lab.worker(), noise(1, 2 * MIB));
    push(&lab, "till", &bytes);
    label(&lab, &liar, "fetch=yes topology.kubernetes.io/zone=a");
    label(&lab, &staller, "fetch=yes topology.kubernetes.io/zone=b");
    assign(&lab, "till");
    [&liar, &staller].into_iter().for_each(|host| _ = sources(host, &bytes));
    damage(&liar, &bytes, MIB);

    label(&lab, &second, "fetch=yes topology.kubernetes.io/zone=a");
    label(&lab, &third, "fetch=yes topology.kubernetes.io/zone=b");
    for (host, cause) in [(&second, "does not match the manifest"), (&third, "does not answer")] {
        wait_stored(host, &bytes);
        assert_mentions(&host.log(), &["gave up the neighbour", cause]);
    }
    // It was told, and has repaired its copy.
    wait_stored(&liar, &bytes);
}

#[test]
fn a_node_gets_only_what_it_is_assigned_and_gives_it_back_to_the_members() {
    let ((lab, [member, holder]), bytes) = (Lab::with_members(1, ""), noise(1, MIB));
    let digest = text(&push(&lab, "till", &bytes)["digest"]).to_owned();
    label(&lab, &holder, "fetch=yes");
    assign(&lab, "till");
    wait_stored(&holder, &bytes);
    block_on(async {
        let other = Simulated::new(&lab, &member);
        let credential = other.enrol(&lab).await;
        let read = Some(ArtifactRead { digest, range: Some((0..2).into()), ..Default::default() });
        let (client, address) =
            (lab.client(&member, Some(credential.clone())), holder.address().into());
        let both = async || {
            let direct = client.call("ReadArtifact", async |curator| {
                curator.artifacts().read_artifact(ReadArtifactRequest { read: read.clone() }).await
            });
            let mut neighbour =
                hearth_client::dial_neighbour(&address, Some(&credential)).await.unwrap();
            let shared =
                neighbour.read_shared(ReadSharedRequest { read: read.clone(), wait: false }).await;
            let shared = shared.map(|reply| reply.into_inner().data).map_err(to_refusal);
            [direct.await.map(|reply| reply.data), shared]
                .map(|one| one.map_err(|refusal| refusal.reason))
        };
        assert_eq!(both().await, [Err(Reason::NotFound), Err(Reason::NotAllowed)]);
    });

    member.kill();
    fs::remove_dir_all(member.file("data/artifacts")).unwrap();
    member.start();
    wait_stored(&member, &bytes);
    assert!(sources(&member, &bytes)[1] > MIB);
}

#[test]
fn a_full_node_says_so_and_fetches_when_it_has_room() {
    in_own_namespaces(|| {
        let ((lab, [_member, node]), bytes) = (Lab::with_members(1, ""), noise(1, 3 * MIB));
        mount("size=18m", &node.file("data/artifacts"));
        push(&lab, "till", &bytes);
        label(&lab, &node, "fetch=yes");
        assign(&lab, "till");
        eventually(|| node.log(), |log| log.contains("the disk is too full"));
        assert_eq!(files_under(&node.file("data/artifacts")).len(), 0);
        node.wait_well();
        mount("remount,size=24m", &node.file("data/artifacts"));
        wait_stored(&node, &bytes);
    });
}

#[test]
fn a_node_stays_connected_while_a_transfer_fills_its_link() {
    in_own_namespaces(|| {
        let ((lab, [_member, node]), bytes) = (Lab::with_members(1, ""), noise(1, 2 * MIB));
        push(&lab, "till", &bytes);
        label(&lab, &node, "fetch=yes");
        // The link's queue has room for the whole artifact, which takes longer than a ping may.
        let slow =
            "ip link set lo mtu 1500; tc qdisc add dev lo root tbf rate 1mbit burst 16kb limit 8mb";
        run(Command::new("sh").args(["-ec", slow])).succeeds();
        let before = node.log().len();
        assign(&lab, "till");
        let look = || {
            assert_eq!(lab.node(&node)["health"], "healthy");
            file_of(&node, &bytes).exists()
        };
        eventually(look, |is_fetched| *is_fetched);
        let log = node.log().split_off(before);
        assert!(!log.contains("curator") && !log.contains("cannot fetch"), "{log}");
    });
}

#[test]
fn a_site_fetches_no_faster_than_its_cap() {
    let ((lab, [_member, site @ ..]), bytes) = (Lab::with_members::<3>(1, ""), noise(1, 2 * MIB));
    site.iter().for_each(|host| label(&lab, host, "fetch=yes topology.kubernetes.io/zone=a"));
    lab.json("link limit shops -l fetch --download 2Mbit");
    push(&lab, "till", &bytes);
    let start = std::time::Instant::now();
    assign(&lab, "till");
    site.iter().for_each(|host| wait_stored(host, &bytes));
    // It takes 8 s, less the time of the last piece.
    assert!(start.elapsed().as_secs() >= 7, "{:?}", start.elapsed());
}
