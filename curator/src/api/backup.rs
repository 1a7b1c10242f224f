use hearth_proto::convert::time_to_wire;
use hearth_proto::v1::backup_service_server::BackupService;
use hearth_proto::v1::*;
use tonic::Request;

use super::{Handlers, Replies, Reply, reply};
use crate::audit::Target;
use crate::gate::Authorized;
use crate::records::{LastBackupRecord, Only};
use crate::store::Txn;

const PIECE: usize = 256 << 10;

#[tonic::async_trait]
impl BackupService for Handlers {
    type CreateBackupStream = Replies<CreateBackupResponse>;

    async fn create_backup(
        &self,
        request: Request<CreateBackupRequest>,
    ) -> Reply<Self::CreateBackupStream> {
        reply(async {
            let who = Authorized::of(&request)?;
            let (summary, file) = self.0.back_up().await?;
            tracing::info!("sending a backup to {}", who.peer().address);
            let record = |txn: &mut Txn| {
                txn.put(&Only, &LastBackupRecord { taken: summary.taken });
                txn.describe(format_args!("revision {}", summary.revision));
                who.deed().record(txn, &Target::new(summary.cluster_id));
                Ok(())
            };
            // A store that takes no writes is the one whose backup is needed most.
            if let Err(refusal) = self.store().transact(record).await {
                tracing::warn!("cannot record that in the audit log: {refusal}");
            }
            let mut info = Some(BackupInfo {
                cluster_id: summary.cluster_id.to_string(),
                epoch: summary.epoch,
                revision: summary.revision,
                taken: Some(time_to_wire(summary.taken)),
                nodes: summary.nodes as u64,
                size: file.len() as u64,
                damaged_records: summary.damaged_records,
            });
            Ok(self.stream(who, async move |_, outbox| {
                for piece in file.chunks(PIECE) {
                    outbox
                        .send(CreateBackupResponse { info: info.take(), data: piece.into() })
                        .await?;
                }
                Ok(())
            }))
        })
        .await
    }
}
