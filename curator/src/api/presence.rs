use hearth_model::{NodeId, Refusal, one_line};
use hearth_proto::convert::{duration_to_wire, list_to_wire, time_to_wire};
use hearth_proto::to_refusal;
use hearth_proto::v1::presence_service_server::PresenceService;
use hearth_proto::v1::{self, Assignment, AttendRequest, AttendResponse};
use jiff::Timestamp;
use tonic::{Request, Streaming};

use super::{Handlers, Outbox, Replies, Reply, reply};
use crate::Curator;
use crate::gate::Authorized;
use crate::presence::Report;
use crate::records::{ClusterRecord, MemberRecord, NodeRecord, OwnerRecord};
use crate::store::State;

#[tonic::async_trait]
impl PresenceService for Handlers {
    type AttendStream = Replies<AttendResponse>;

    async fn attend(
        &self,
        request: Request<Streaming<AttendRequest>>,
    ) -> Reply<Self::AttendStream> {
        reply(async move {
            let who = Authorized::of(&request)?;
            let (id, reports) = (who.node()?, request.into_inner());
            Ok(self.stream(who, async move |curator, outbox| {
                tokio::select! {
                    outcome = take_reports(&curator, id, reports) => outcome,
                    outcome = send_assignments(&curator, id, outbox) => outcome,
                }
            }))
        })
        .await
    }
}

async fn take_reports(
    curator: &Curator,
    id: NodeId,
    mut reports: Streaming<AttendRequest>,
) -> Result<(), Refusal> {
    let mut seat = None;
    while let Some(message) = reports.message().await.map_err(to_refusal)? {
        if let Some(report) = message.report.map(parse).transpose()? {
            seat.get_or_insert_with(|| curator.0.roll.seat(id)).report(report);
        }
    }
    Ok(())
}

async fn send_assignments(
    curator: &Curator,
    id: NodeId,
    outbox: Outbox<AttendResponse>,
) -> Result<(), Refusal> {
    let (mut subscription, mut sent) = (curator.store().changes().subscribe(Some(id)), None);
    loop {
        let current = assignment(&curator.store().cached(), id)?;
        if let Some(current) = current {
            let content = Some(Assignment { revision: 0, ..current.clone() });
            if sent != content {
                sent = content;
                outbox
                    .send(AttendResponse {
                        assignment: Some(current),
                        time: Some(time_to_wire(Timestamp::now())),
                    })
                    .await?;
            }
        }
        subscription.changed().await;
    }
}

/// None until the node's presence is in the store: a node that says it runs is listed as healthy.
fn assignment(state: &State, id: NodeId) -> Result<Option<Assignment>, Refusal> {
    let (cluster, owner) = (state.single::<ClusterRecord>()?, state.single::<OwnerRecord>()?);
    Ok(state.get::<NodeRecord>(&id).filter(|_| state.is_present(id)).map(|node| Assignment {
        epoch: cluster.epoch,
        revision: state.revision,
        roles: list_to_wire(&node.roles),
        labels: node.labels.clone().into(),
        curators: list_to_wire(state.directory()),
        recovery_key: owner.recovery_key.to_string(),
        roster_generation: state.get::<MemberRecord>(&id).map_or(0, |_| cluster.roster_generation),
        certificate_lifetime: Some(duration_to_wire(cluster.config.certificate_lifetime)),
    }))
}

fn parse(report: v1::Report) -> Result<Report, Refusal> {
    let given = |text: String| Some(text).filter(|text| !text.is_empty());
    let tamed = |text: String| given(one_line(&text));
    Ok(Report {
        name: given(report.name).map(|name| name.parse()).transpose()?,
        address: report.address.parse()?,
        version: tamed(report.version),
        reason: tamed(report.reason),
        recovery_key: report.recovery_key.parse().ok(),
    })
}
