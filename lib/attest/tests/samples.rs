//! `samples/` is from swtpm 0.7 and tpm2-tools 5.4, with a CA that `swtpm_setup` made for these tests.
#![cfg(test)]

use hearth_attest::{
    AttestationKey, Credential, EndorsementKey, PcrValues, Quote, VendorCertificate,
};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// PCR 0 was untouched, and PCR 7 extended once.
const PCR_7: &str = "0xDEBB3E7ACFFF6DD18D501042273629F0B79CB206BB8C24F59F62DDB80849403B";

fn sample(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/samples/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn certificates(name: &str) -> Vec<VendorCertificate> {
    VendorCertificate::find_all(&sample(name))
}

fn quote(kind: &str) -> (AttestationKey, Quote) {
    let pcrs = PcrValues::from_wire(&[(0, "00".repeat(32)), (7, PCR_7.into())].into()).unwrap();
    let [key, message, signature] =
        ["ak", "quote", "signature"].map(|part| sample(&format!("{kind}.{part}")));
    (AttestationKey::parse(&key).unwrap(), Quote { message, signature, pcrs })
}

#[test]
fn tpm2_quotes_verify_and_only_for_their_own_values() {
    for kind in ["p256", "p384", "rsa"] {
        let (key, mut quote) = quote(kind);
        assert_eq!(quote.qualifying_data(&key).unwrap(), b"hearth ");
        let moved = quote.pcrs.0.remove(&7).unwrap();
        quote.pcrs.0.insert(8, moved);
        assert!(quote.qualifying_data(&key).is_err(), "the same digest, for another index");
    }
    assert!(
        EndorsementKey::parse(&sample("p256.ak")).is_err()
            && AttestationKey::parse(&sample("rsa.ek")).is_err()
    );
}

#[test]
fn an_eks_hash_is_that_of_its_public_key_in_der() {
    for (file, expected) in [
        ("rsa.ek", "sha256:d415614dd85ccdfe30422d86f94bd1d0ca1c2684a0b631a50f0c22278946159d"),
        ("p384.ek", "sha256:900d4effbc73fa07c479051f5f486d7a2764b3a85828c88e61f9ff672e33302e"),
    ] {
        assert_eq!(EndorsementKey::parse(&sample(file)).unwrap().hash().to_string(), expected);
    }
}

#[test]
fn a_certificate_is_read_however_it_is_padded_or_wrapped() {
    let (root, intermediate) = (certificates("root.pem"), certificates("intermediate.pem"));
    for kind in ["rsa", "p384"] {
        let (key, der) = (
            EndorsementKey::parse(&sample(&format!("{kind}.ek"))).unwrap(),
            sample(&format!("{kind}.ek.crt")),
        );
        let length = u16::try_from(der.len()).unwrap().to_be_bytes();
        for bytes in [
            der.clone(),
            [&der[..], &[0; 300]].concat(),
            [&der[..], &[0xff; 300]].concat(),
            [&[0x04, 0x82], &length[..], &der].concat(),
            [&[0x10, 0x01, 0x00], &length[..], &[0x10, 0x02], &der].concat(),
            [&[0x30, 0x84, 0, 0], &der[2..]].concat(),
        ] {
            let [certificate] = VendorCertificate::find_all(&bytes).try_into().unwrap();
            assert!(certificate.certifies(&key));
            assert!(
                certificate.anchor(&intermediate, &root).is_some()
                    && certificate.anchor(&[], &intermediate).is_some()
            );
            assert!(certificate.anchor(&[], &root).is_none());
        }
    }
}

#[test]
fn a_sloppy_certificate_is_verified_over_the_bytes_that_were_signed() {
    use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};

    // Every length takes three bytes, and every number has zeros in front.
    let element = |tag: u8, parts: &[&[u8]]| {
        let contents = parts.concat();
        [&[tag, 0x83], &u32::try_from(contents.len()).unwrap().to_be_bytes()[1..], &contents]
            .concat()
    };
    let name = |tag, text: &str| {
        element(
            0x30,
            &[&element(
                0x31,
                &[&element(0x30, &[b"\x06\x03\x55\x04\x03", &element(tag, &[text.as_bytes()])])],
            )],
        )
    };
    let [root, middle, leaf] =
        [(); 3].map(|()| EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap());
    let issue = |(issuer, signer): (&str, &EcdsaKeyPair),
                 (subject, key): (&str, &EcdsaKeyPair),
                 is_ca: u8| {
        let algorithm = element(0x30, &[b"\x06\x08\x2a\x86\x48\xce\x3d\x04\x03\x02\x05\x00"]);
        let info = element(
            0x30,
            &[&element(0x30, &[]), &element(0x03, &[&[0], key.public_key().as_ref()])],
        );
        let constraints = element(
            0x30,
            &[
                b"\x06\x03\x55\x1d\x13\x01\x01\x00",
                &element(0x04, &[&element(0x30, &[&[1, 1, is_ca]])]),
            ],
        );
        let head = [element(0xa0, &[&[2, 1, 2]]), element(0x02, &[&[0, 0, 1]]), algorithm.clone()]
            .concat();
        let extensions = element(0xa3, &[&element(0x30, &[&constraints])]);
        let signed = element(
            0x30,
            &[
                &head,
                &name(0x13, &issuer.to_uppercase()),
                &element(0x30, &[]),
                &name(0x0c, subject),
                &info,
                &extensions,
            ],
        );
        let signature = signer.sign(&aws_lc_rs::rand::SystemRandom::new(), &signed).unwrap();
        let numbers: Vec<_> = signature
            .as_ref()
            .chunks(32)
            .flat_map(|number| element(0x02, &[&[0, 0], number]))
            .collect();
        VendorCertificate::find_all(&element(
            0x30,
            &[&signed, &algorithm, &element(0x03, &[&[0], &element(0x30, &[&numbers])])],
        ))
    };
    let anchors = issue(("root", &root), ("root", &root), 1);
    let certificate = &issue(("middle", &middle), ("", &leaf), 0)[0];
    assert!(
        certificate.anchor(&issue(("root", &root), ("middle", &middle), 1), &anchors).is_some()
    );
    assert!(
        certificate.anchor(&issue(("root", &root), ("middle", &middle), 0), &anchors).is_none(),
        "a leaf vouches for nothing"
    );
    assert!(
        certificate.anchor(&issue(("root", &leaf), ("middle", &middle), 1), &anchors).is_none(),
        "nor does a name"
    );
    assert!(
        certificate.anchor(&issue(("middle", &middle), ("middle", &middle), 1), &anchors).is_none(),
        "nor a loop"
    );
}

fn damaged(name: &'static str) -> impl Strategy<Value = Vec<u8>> {
    let original = sample(name);
    let byte = prop_oneof![any::<u8>(), Just(0), Just(0xff), Just(0x88)];
    (prop::collection::vec((0..original.len(), byte), 0..4), 0..4 * original.len()).prop_map(
        move |(edits, cut)| {
            let mut bytes = original.clone();
            edits.iter().for_each(|(index, byte)| bytes[*index] = *byte);
            bytes.truncate(cut);
            bytes
        },
    )
}

proptest! {
    #![proptest_config(Config { cases: 1024, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_key_causes_a_panic(bytes in prop_oneof![damaged("rsa.ek"), damaged("p384.ek"), damaged("p256.ak"), damaged("rsa.ak")]) {
        let (key, quote) = quote("p256");
        if let Ok(endorsement) = EndorsementKey::parse(&bytes) {
            let made = Credential::make(&endorsement, &key, &hearth_pki::SecretKey::generate());
            prop_assert!(made.ok().is_none_or(|credential| credential.blob.len() + credential.seed.len() < 1024));
        }
        if let Ok(other) = AttestationKey::parse(&bytes) && quote.qualifying_data(&other).is_ok() {
            prop_assert!(bytes.ends_with(&key.as_bytes()[key.as_bytes().len() - 68..]));
        }
    }

    #[test]
    fn no_damaged_quote_verifies(message in damaged("p256.quote"), signature in damaged("p256.signature")) {
        let (key, good) = quote("p256");
        let is_whole = (&message, &signature) == (&good.message, &good.signature);
        let quote = Quote { message, signature, ..good };
        prop_assert_eq!(quote.qualifying_data(&key).is_ok(), is_whole);
    }

    #[test]
    fn no_certificate_causes_a_panic_or_vouches_for_another_key(bytes in prop_oneof![damaged("rsa.ek.crt"), prop::collection::vec(any::<u8>(), 0..512)]) {
        let (key, anchors) = (EndorsementKey::parse(&sample("rsa.ek")).unwrap(), certificates("intermediate.pem"));
        let found = VendorCertificate::find_all(&bytes);
        prop_assert!(found.iter().map(|one| one.der().len()).sum::<usize>() <= bytes.len());
        prop_assert!(found.iter().all(|one| one.anchor(&found, &anchors).is_none() || one.certifies(&key)));
    }
}
