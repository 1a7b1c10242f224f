//! What a stolen disk, a log and the TPM's bus show.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, Mutex};

use data_encoding::{BASE64_NOPAD, BASE64URL_NOPAD, HEXLOWER, HEXUPPER};
use hearth_launcher::TPM_PORT;
use hearth_pki::SecretKey;

use crate::harness::*;

#[test]
fn no_file_and_no_log_line_holds_a_secret() {
    let lab = Lab::new();
    let (first, worker) = (lab.host(), lab.host());
    let loudly = |host: &Host| {
        host.start_with(|run| {
            run.args(["--log-level", "trace"]).env("TSS2_LOG", "all+trace").env("RUST_LOG", "trace")
        });
        host.wait_phase("running");
    };
    first.give_node_file(&std::fs::read(lab.init("")).unwrap()).unwrap();
    loudly(&first);
    lab.take_ownership(&first);
    let file = lab.token_file("--auto-approve");
    worker.give_node_file(&std::fs::read(&file).unwrap()).unwrap();
    loudly(&worker);
    for host in [&first, &worker] {
        host.kill();
        loudly(host);
    }

    lab.json("node role add consensus node-2");
    lab.json("cluster configure --set backup_interval=1s");
    lab.wait_voters(2);
    eventually(|| files_under(&worker.file("backups")), |files| !files.is_empty());

    let claim_secret = std::fs::read_to_string(lab.context_file("claim.secret")).unwrap();
    let mut secrets: Vec<Vec<u8>> =
        vec![Simulated::token_in(&file).expose()[7..].into(), claim_secret.trim().into()];
    for host in [&first, &worker] {
        let (configuration, unlock_key, vault) = lab.open_node(&first, host);
        secrets.extend(
            [&configuration["join_key"], &configuration["node_unlock_key"], &vault["node_key"]]
                .map(bytes),
        );
        secrets.push(unlock_key.0.expose().into());
        if !vault["store"].is_null() {
            let store_key = bytes(&vault["store"]["keys"]["current"]);
            let records = lab.open_store(&first);
            let authority = &records["/hearth/authority"];
            secrets.extend([store_key, bytes(&authority["signer"]["key"])]);
        }
    }
    assert_eq!(secrets.iter().filter(|secret| secret.len() >= 16).count(), 14);

    for host in [&first, &worker] {
        host.kill();
        assert_eq!(host.state_dir().metadata().unwrap().permissions().mode() & 0o077, 0);
        for path in files_under(&host.state_dir()).iter().chain([&host.daemon().log_file().into()])
        {
            let contents = std::fs::read(path).unwrap();
            // etcd sets aside long runs of zeros.
            let contents = contents
                .chunks(4096)
                .filter(|block| **block != [0; 4096])
                .collect::<Vec<_>>()
                .concat();
            for form in
                secrets.iter().flat_map(|secret| forms(secret)).chain([b"PRIVATE KEY".into()])
            {
                assert_eq!(memchr::memmem::find(&contents, &form), None, "{}", path.display());
            }
        }
    }
}

#[test]
fn the_sealing_key_never_crosses_the_bus_in_the_clear() {
    let lab = Lab::new();
    let (host, tap) = (lab.host(), lab.host_off());
    let traffic = Arc::new(Mutex::new(Vec::new()));
    for port in [TPM_PORT, TPM_PORT + 1] {
        let listener = TcpListener::bind((tap.address().ip(), port)).unwrap();
        let (tpm, traffic) = ((host.address().ip(), port), traffic.clone());
        std::thread::spawn(move || {
            for near in listener.incoming().map(Result::unwrap) {
                let far = TcpStream::connect(tpm).unwrap();
                relay(near.try_clone().unwrap(), far.try_clone().unwrap(), traffic.clone());
                relay(far, near, traffic.clone());
            }
        });
    }
    let file = lab.init("");
    for _ in ["seal", "unseal"] {
        host.start_with(|run| run.args(["--tpm", &tap.tcti(), "--config"]).arg(&file));
        host.wait_phase("running");
        host.kill();
    }

    let sealed = &host.stored("boot/sealed").unwrap()["body"]["sealed"];
    let (traffic, ciphertext) = (traffic.lock().unwrap(), bytes(&sealed["ciphertext"]));
    assert!(
        memchr::memmem::find(&traffic, &bytes(&sealed["key"]["private"])).is_some(),
        "the tap saw nothing"
    );
    let opens = |key| {
        SecretKey::try_from(key)
            .unwrap()
            .decrypt(&ciphertext, b"hearth sealed configuration")
            .is_ok()
    };
    assert!(!traffic.windows(32).any(opens));
}

/// Raw, hex, and base64 at each of its three alignments.
fn forms(secret: &[u8]) -> Vec<Vec<u8>> {
    let shifted = (0..3).map(|shift| &secret[shift..][..12]);
    let base64 = shifted.flat_map(|part| [BASE64_NOPAD.encode(part), BASE64URL_NOPAD.encode(part)]);
    let listed = format!("{:?}", &secret[..8]).replace(['[', ']'], "");
    let texts = base64.chain([HEXLOWER.encode(secret), HEXUPPER.encode(secret), listed]);
    texts.map(String::into_bytes).chain([secret.into()]).collect()
}

fn relay(mut from: TcpStream, mut to: TcpStream, seen: Arc<Mutex<Vec<u8>>>) {
    std::thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            seen.lock().unwrap().extend(&buffer[..count]);
            let _ = to.write_all(&buffer[..count]);
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
