use super::*;

struct Cluster {
    owner: PrivateKey,
    recovery: RecoveryKey,
    cas: Vec<Authority>,
    chain: Vec<Succession>,
}

fn new_ca() -> Authority {
    Authority::generate(&Default::default()).unwrap()
}

impl Cluster {
    fn new() -> Self {
        let (owner, recovery) = (PrivateKey::generate(), RecoveryKey::generate());
        let mut cluster = Self { owner, recovery, cas: vec![new_ca()], chain: Vec::new() };
        cluster.chain.push(cluster.draft(1, &cluster.cas[0], None));
        cluster
    }

    fn draft(&self, epoch: u64, ca: &Authority, predecessor: Option<&Authority>) -> Succession {
        let last = self.chain.last().map(Succession::statement);
        let (owner, recovery) = (self.owner.public(), self.recovery.public());
        let mut statement = Statement::new(last, epoch, ca.certificate(), owner, &recovery);
        statement.former_ca = predecessor.map(|ca| ca.certificate().clone());
        Succession::new(statement, ca, predecessor)
    }

    fn rotate(&mut self) {
        let ca = new_ca();
        let mut next = self.draft(1, &ca, self.cas.last());
        next.sign_as_owner(&self.owner);
        self.cas.push(ca);
        self.chain.push(next);
    }

    fn retire(&mut self) {
        self.chain.last_mut().unwrap().retire_former(self.cas.last().unwrap());
    }

    fn pin(&self, index: usize) -> CaPin {
        self.cas[index].certificate().pin()
    }

    fn anchor(&self) -> Anchor {
        Anchor::find(&[self.pin(0)], &self.chain).unwrap()
    }
}

fn after(anchor: &Anchor, chain: &[Succession]) -> Anchor {
    let mut anchor = anchor.clone();
    anchor.follow(chain);
    anchor
}

#[test]
fn an_anchor_or_any_pin_leads_to_the_latest_ca_and_a_retirement_is_final() {
    let mut cluster = Cluster::new();
    let first = cluster.anchor();
    cluster.rotate();
    cluster.retire();
    cluster.rotate();
    let unretired = cluster.chain.clone();
    assert_eq!(after(&first, &unretired).cas().pins(), [cluster.pin(2), cluster.pin(1)]);

    cluster.retire();
    let last = after(&after(&first, &unretired), &cluster.chain[2..]);
    assert_eq!(last.cas().pins(), [cluster.pin(2)]);
    assert_eq!(last.version(), cluster.chain[2].version());
    assert_eq!(after(&last, &unretired), last);
    for start in 0..3 {
        let found = Anchor::find(&[cluster.pin(start)], &cluster.chain).unwrap();
        let known = found.known_pins();
        assert_eq!((known.len(), known[0]), (3, cluster.pin(2)));
        assert!(known.contains(&cluster.pin(0)) && known.contains(&cluster.pin(1)));
    }
    assert_eq!(Anchor::find(&[new_ca().certificate().pin()], &cluster.chain), None);
}

#[test]
fn no_key_but_the_recovery_key_is_enough_alone() {
    let (cluster, thief, own_ca) = (Cluster::new(), PrivateKey::generate(), new_ca());
    let anchor = cluster.anchor();
    let is_taken = |predecessor, sign: &dyn Fn(&mut Succession)| {
        let mut next = cluster.draft(1, &own_ca, predecessor);
        sign(&mut next);
        after(&anchor, &[next]) != anchor
    };
    let old_ca = Some(&cluster.cas[0]);
    assert!(!is_taken(old_ca, &|_| {}));
    assert!(!is_taken(old_ca, &|next| next.sign_as_owner(&thief)));
    assert!(!is_taken(old_ca, &|next| next.sign_for_recovery(&RecoveryKey::generate())));
    assert!(!is_taken(Some(&own_ca), &|next| next.sign_as_owner(&cluster.owner)));
    assert!(is_taken(old_ca, &|next| next.sign_as_owner(&cluster.owner)));
    assert!(is_taken(None, &|next| next.sign_for_recovery(&cluster.recovery)));

    // The old CA names other keys of the owner's, as a first succession does.
    let forger =
        Cluster { owner: thief, chain: Vec::new(), cas: cluster.cas.clone(), ..Cluster::new() };
    assert_eq!(after(&anchor, &[forger.draft(9, &cluster.cas[0], None)]), anchor);
}

#[test]
fn a_restore_is_followed_from_any_later_ca_and_by_no_other_cluster_of_the_owner() {
    let mut cluster = Cluster::new();
    let mut restore = cluster.draft(2, &cluster.cas[0], None);
    restore.sign_for_recovery(&cluster.recovery);
    cluster.rotate();
    cluster.retire();
    let restored = after(&cluster.anchor(), &[cluster.chain[0].clone(), restore.clone()]);
    assert_eq!(restored.cas().pins(), [cluster.pin(0)]);
    assert_eq!(after(&restored, &cluster.chain), restored);

    let mut other = Cluster { cas: vec![new_ca()], chain: Vec::new(), ..cluster };
    other.chain.push(other.draft(1, &other.cas[0], None));
    assert_eq!(after(&other.anchor(), &[restore]), other.anchor());
}

#[test]
fn a_change_of_any_byte_ends_a_succession() {
    let mut cluster = Cluster::new();
    let anchor = cluster.anchor();
    cluster.rotate();
    let (json, genuine) = (cluster.chain[1].to_json(), after(&anchor, &cluster.chain));
    for index in (0..json.len()).step_by(7) {
        let mut changed = json.clone();
        changed[index] ^= 1;
        let found = after(&anchor, &Vec::from_iter(Succession::parse(&changed)));
        assert!(found == anchor || found == genuine, "byte {index}");
    }
}

#[test]
fn fuzz_succession() {
    let mut cluster = Cluster::new();
    let anchor = cluster.anchor();
    cluster.rotate();
    cluster.chain[1].sign_for_recovery(&cluster.recovery);
    let genuine = after(&anchor, &cluster.chain);
    hearth_fuzz::fuzz(&[cluster.chain[1].to_json()], |json| {
        let chain = Vec::from_iter(Succession::parse(json));
        let found = after(&anchor, &chain);
        assert!(found == anchor || found == genuine);
        !chain.is_empty()
    });
}
