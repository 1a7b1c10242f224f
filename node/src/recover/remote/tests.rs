//! Whom the service obeys, and what it refuses before the node is stopped.

use hearth_model::{Reason, Refusal};
use hearth_pki::tls::{Credential, server_config, unverified_client_config};
use hearth_pki::{ChannelBinding, RecoveryChallenge, RecoveryKey};
use hearth_proto::recovery::{CALLER_PROOF, MAX_BACKUP_BYTES};
use hearth_proto::v1::{RecoveryKind, RecoveryOrder, StartRecoveryRequest};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::service::Service;
use super::*;
use crate::state::testing::TestNode;

const TICKET: [u8; 32] = [7; 32];
const NODE_FILE: &str = "[register]\nendpoints = ['10.0.0.1']\nca_pins = ['sha256:0000000000000000000000000000000000000000000000000000000000000000']\n";

struct Machine {
    node: TestNode,
    key: RecoveryKey,
    remote: RemoteRecovery,
}

impl Machine {
    /// A worker whose seal is open.
    async fn new() -> Self {
        let (node, key) = (TestNode::new().await, RecoveryKey::generate());
        let public = Some(key.public());
        node.storage.reseal(|configuration| configuration.recovery_key = public).await.unwrap();
        let disk = node.storage.disk().clone();
        let remote = RemoteRecovery {
            options: node.options.clone(),
            status: node.status.clone(),
            seal: node.cluster.seal.clone(),
            port: Port::new(&node.options, None),
            platform: Platform::new(disk.layout().clone(), node.status.clone(), Default::default()),
            job: Arc::default(),
            disk,
        };
        Self { node, key, remote }
    }

    /// The same disk at a boot that does not unseal.
    fn reboot_locked(&mut self) {
        self.remote.seal = Latest::default();
        self.remote.job = Arc::default();
    }

    fn layout(&self) -> &Layout {
        self.remote.disk.layout()
    }

    fn id(&self) -> String {
        self.node.storage.configuration().identity.node_id.to_string()
    }

    async fn connect(&self) -> Service {
        let credential = Credential::self_signed(&PrivateKey::generate()).unwrap();
        let (near, far) = tokio::io::duplex(1 << 16);
        let (client, _server) = tokio::try_join!(
            TlsConnector::from(unverified_client_config())
                .connect("node".try_into().unwrap(), near),
            TlsAcceptor::from(server_config(move || Some(credential.clone()))).accept(far),
        )
        .unwrap();
        let binding = ChannelBinding::of(client.get_ref().1).unwrap();
        Service { remote: self.remote.clone(), binding }
    }

    /// Sends an order as the owner, with these pieces of a backup.
    async fn order(&self, order: RecoveryOrder, pieces: &[&[u8]]) -> Result<(), Refusal> {
        let service = self.connect().await;
        let answer = answer(&service, &self.key).await.unwrap();
        send(&service, RecoveryOrder { answer, ..order }, pieces).await
    }

    async fn carry_out(&self) {
        let order = self.remote.job.order.lock().await.take().unwrap();
        Box::pin(order.carry_out(&self.remote)).await.unwrap();
    }
}

async fn answer(service: &Service, key: &RecoveryKey) -> Option<Vec<u8>> {
    RecoveryChallenge::answer(&service.question().await.unwrap(), key, &service.binding)
}

async fn send(service: &Service, order: RecoveryOrder, pieces: &[&[u8]]) -> Result<(), Refusal> {
    let first = StartRecoveryRequest { order: Some(order), backup: Vec::new() };
    let rest =
        pieces.iter().map(|piece| StartRecoveryRequest { order: None, backup: piece.to_vec() });
    service.start(futures_util::stream::iter([first].into_iter().chain(rest).map(Ok))).await
}

fn order(kind: RecoveryKind) -> RecoveryOrder {
    RecoveryOrder { kind: kind.into(), ticket: TICKET.into(), ..Default::default() }
}

fn reset(confirm: &str) -> RecoveryOrder {
    RecoveryOrder { confirm: confirm.into(), ..order(RecoveryKind::Reset) }
}

#[tokio::test]
async fn only_the_recovery_key_is_obeyed_and_only_on_its_own_connection() {
    let machine = Machine::new().await;
    let (here, elsewhere) = (machine.connect().await, machine.connect().await);
    assert_eq!(answer(&here, &RecoveryKey::generate()).await, None);
    for answer in [Vec::new(), vec![0; 32], answer(&elsewhere, &machine.key).await.unwrap()] {
        assert_eq!(here.describe(&answer).await.unwrap_err().reason, Reason::NotAllowed);
        let refusal = send(&here, RecoveryOrder { answer, ..reset(&machine.id()) }, &[]).await;
        assert_eq!(refusal.unwrap_err().reason, Reason::NotAllowed);
    }
    assert!(!machine.remote.job.ticket.initialized());
    let described = here.describe(&answer(&here, &machine.key).await.unwrap()).await.unwrap();
    assert_eq!(described.node_id, machine.id());
}

#[tokio::test]
async fn the_saved_key_counts_only_while_the_seal_is_shut() {
    let (mut machine, other) = (Machine::new().await, RecoveryKey::generate());
    let open = machine.connect().await;
    machine.reboot_locked();
    let locked = machine.connect().await;
    assert!(locked.question().await.unwrap_err().message.contains("knows no recovery key"));
    RecoveryAccess::save(machine.layout(), other.public(), None).unwrap();
    assert!(answer(&open, &other).await.is_none() && answer(&locked, &other).await.is_some());
}

#[tokio::test]
async fn an_order_that_would_fail_does_not_stop_the_node() {
    let (machine, other) = (Machine::new().await, Machine::new().await);
    let opened = |machine: &Machine, kind| {
        let file = std::fs::read(machine.layout().envelope()).unwrap();
        RecoveryOrder { envelope: machine.key.decrypt(&file).unwrap().to_vec(), ..order(kind) }
    };
    let restore = |backup_size| RecoveryOrder { backup_size, ..order(RecoveryKind::Restore) };
    for (order, expected) in [
        (reset(""), "nothing was wiped"),
        (reset(&other.id()), "nothing was wiped"),
        (reset(&machine.id()[..8]), "nothing was wiped"),
        (RecoveryOrder { node_file: b"[register".into(), ..reset(&machine.id()) }, "node file"),
        (order(RecoveryKind::Reseal), "damaged"),
        (opened(&other, RecoveryKind::Reseal), "and this is node"),
        (opened(&machine, RecoveryKind::SoleMember), "no consensus member"),
        (restore(4), "only on a blank machine"),
        (restore(3), "does not have the size"),
        (restore(5), "not complete"),
        (restore(MAX_BACKUP_BYTES + 1), "over 256 MiB"),
        (order(RecoveryKind::Unspecified), "does not know"),
    ] {
        let refusal = machine.order(order, &[b"four"]).await.unwrap_err();
        assert!(refusal.message.contains(expected), "{expected}: {refusal}");
    }
    assert!(!machine.remote.job.ticket.initialized());
}

#[tokio::test]
async fn there_is_one_order_and_only_its_sender_gets_the_outcome() {
    let machine = Machine::new().await;
    machine.order(reset(&machine.id()), &[]).await.unwrap();
    let second = machine.order(reset(&machine.id()), &[]).await;
    assert_eq!(second.unwrap_err().reason, Reason::Conflict);
    let (here, elsewhere) = (machine.connect().await, machine.connect().await);
    let proof = here.binding.digest(CALLER_PROOF, &TICKET);
    assert!(here.outcome(&proof).unwrap().outcome.is_none());
    assert_eq!(elsewhere.outcome(&proof).unwrap_err().reason, Reason::NotFound);
}

#[tokio::test]
async fn a_reset_leaves_the_owner_and_the_node_file_until_hearthd_reset() {
    let mut machine = Machine::new().await;
    let with_file = RecoveryOrder { node_file: NODE_FILE.into(), ..reset(&machine.id()) };
    machine.order(with_file, &[]).await.unwrap();
    machine.carry_out().await;
    machine.reboot_locked();
    assert!(SealedFile::find(machine.layout()).unwrap().is_none());
    assert_eq!(std::fs::read_to_string(machine.layout().node_file()).unwrap(), NODE_FILE);
    let access = RecoveryAccess::read(machine.layout()).unwrap().unwrap();

    let copy = tempfile::tempdir().unwrap();
    let left = Layout::new(copy.path());
    RecoveryAccess::save(&left, machine.key.public(), None).unwrap();
    std::fs::write(left.node_file(), NODE_FILE).unwrap();
    assert!(crate::state::reset(copy.path()).unwrap());
    assert!(!left.recovery_access().exists() && !left.node_file().exists());

    machine.order(reset(&machine.remote.name()), &[]).await.unwrap();
    machine.carry_out().await;
    assert!(!machine.layout().node_file().exists());
    assert!(RecoveryAccess::read(machine.layout()).unwrap() == Some(access));
}

#[tokio::test]
async fn a_restore_that_was_cut_off_can_be_repeated_until_the_node_has_run() {
    let machine = Machine::new().await;
    let key = RecoveryKey::from_file(include_bytes!("../../../../curator/golden/recovery.key"));
    let file = include_bytes!("../../../../curator/golden/backup-1.age");
    let backup = key.unwrap().decrypt(file).unwrap();
    let restore =
        RecoveryOrder { backup_size: backup.len() as u64, ..order(RecoveryKind::Restore) };
    let (first, rest) = backup.split_at(100);
    RecoveryAccess::save(machine.layout(), machine.key.public(), Some(true)).unwrap();

    machine.node.status.enter(Phase::Running, None);
    let refusal = machine.order(restore.clone(), &[first, rest]).await.unwrap_err();
    assert_eq!(refusal.reason, Reason::Conflict);
    machine.node.status.enter(Phase::Locked, None);
    machine.order(restore, &[first, rest]).await.unwrap();
}
