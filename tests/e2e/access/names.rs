//! No name passes for another's.

use std::process::Command;

use hearth_proto::v1::RegisterRequest;

use crate::harness::*;

#[test]
fn a_node_does_not_pass_for_another_nor_a_user_for_a_service() {
    let (lab, first) = Lab::with_cluster("");
    let token = Simulated::token_in(&lab.token_file(""));
    let register = |name: &str| {
        let node = Simulated::new(&lab, &first);
        block_on(node.send(RegisterRequest { name: name.into(), ..node.request(&token) })).unwrap();
        node.id()
    };
    let real = register("real-one");
    let (short, whole) = (register(&real[..8]), register(&real));
    for verb in ["approve", "describe", "tree", "logs", "delete --yes", "role add consensus"] {
        let ran =
            lab.ctl(&format!("-o json node {verb} {}", &real[..8])).fails(1, &[&real, &short]);
        assert_eq!(ran.json()["error"]["code"], "ambiguous");
    }
    for changed in [true, false] {
        let deleted = lab.json(&format!("node delete --yes {real}"));
        assert_eq!(
            (text(&deleted["nodes"][0]["id"]), &deleted["changed"]),
            (&*real, &changed.into())
        );
    }
    assert_eq!(lab.json(&format!("node describe {whole}"))["name"], real);

    lab.add_user("probe", "viewer");
    let mut openssl = Command::new("openssl");
    openssl.args(["x509", "-noout", "-subject", "-nameopt", "RFC2253", "-in"]);
    let subject = run(openssl.arg(lab.path("contexts/probe/client.pem"))).succeeds().stdout;
    assert!(subject.ends_with(",UID=probe\n") && !subject.contains("CN="), "{subject}");
}
