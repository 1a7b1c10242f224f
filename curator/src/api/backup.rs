//! Sending a backup to a user.

use hearth_proto::convert::time_to_wire;
use hearth_proto::v1::*;

use super::{Call, Outbox, Reply, StreamReply, serve};
use crate::audit::Target;
use crate::backup::{self, Summary};
use crate::records::{LastBackupRecord, Only};
use crate::store::Txn;

const PIECE: usize = 256 << 10;

serve! { backup_service_server::BackupService:
    create_backup(CreateBackupRequest) -> CreateBackupResponse as CreateBackupStream;
}

async fn create_backup(call: Call, _: CreateBackupRequest) -> StreamReply<CreateBackupResponse> {
    let (backup, sessions) = (backup::begin(&call.store).await?, call.sessions.clone());
    tracing::info!("sending a backup to {}", call.who.peer().address);
    let summary = backup.summary();
    let record = |txn: &mut Txn| {
        txn.put(&Only, &LastBackupRecord { taken: summary.taken });
        txn.describe(format_args!("revision {}", summary.revision));
        call.who.event().record(txn, &Target::new(summary.cluster_id));
        Ok(())
    };
    // A store that takes no writes is the one whose backup is needed most.
    if let Err(refusal) = call.store.transact(record).await {
        tracing::warn!("cannot record the backup in the audit log: {refusal}");
    }
    call.stream(async move |outbox| {
        let (summary, file) = backup::finish(backup, &sessions).await?;
        send(summary, file, outbox).await
    })
}

async fn send(summary: Summary, file: Vec<u8>, outbox: Outbox<CreateBackupResponse>) -> Reply<()> {
    let mut info = Some(BackupInfo {
        cluster_id: summary.cluster_id.to_string(),
        epoch: summary.epoch,
        revision: summary.revision,
        taken: Some(time_to_wire(summary.taken)),
        nodes: summary.nodes as u64,
        size: file.len() as u64,
        damaged_records: summary.damaged_records,
        kubernetes_problem: summary.kubernetes_problem.unwrap_or_default(),
    });
    for piece in file.chunks(PIECE) {
        outbox.send(CreateBackupResponse { info: info.take(), data: piece.into() }).await?;
    }
    Ok(())
}
