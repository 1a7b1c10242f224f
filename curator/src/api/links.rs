//! The calls for link policies.

use hearth_model::{LinkLimits, PolicyName};
use hearth_proto::convert::{duration_from_wire, duration_to_wire};
use hearth_proto::v1::*;

use super::{Call, Reply, serve};
use crate::records::{LinkRecord, NodeRecord};
use crate::rules::links;
use crate::store::State;

serve! { link_service_server::LinkService:
    limit_link(LimitLinkRequest) -> LimitLinkResponse;
    list_links(ListLinksRequest) -> ListLinksResponse;
    remove_link(RemoveLinkRequest) -> RemoveLinkResponse;
}

async fn limit_link(call: Call, asked: LimitLinkRequest) -> Reply<LimitLinkResponse> {
    let LinkPolicy { name, selector, heartbeat, download, upload, .. } =
        asked.policy.unwrap_or_default();
    let rate = |text: String| (!text.is_empty()).then(|| text.parse()).transpose();
    let heartbeat = heartbeat.is_some().then(|| duration_from_wire(heartbeat)).transpose()?;
    let limits = LinkLimits::new(heartbeat, rate(download)?, rate(upload)?)?;
    let (name, policy) = (name.parse()?, LinkRecord { selector: selector.parse()?, limits });
    let changed = call.apply::<LinkRecord>(&name, &policy, false).await?.changed;
    Ok(LimitLinkResponse { changed, policy: Some(view(&call.store.cached(), &name, &policy)) })
}

async fn list_links(call: Call, _: ListLinksRequest) -> Reply<ListLinksResponse> {
    call.store.sync().await?;
    let state = call.store.cached();
    let policies = state.all::<LinkRecord>().map(|(name, policy)| view(&state, name, policy));
    Ok(ListLinksResponse { policies: policies.collect() })
}

async fn remove_link(call: Call, asked: RemoveLinkRequest) -> Reply<RemoveLinkResponse> {
    call.delete::<LinkRecord>(&asked.name.parse()?, false).await?;
    Ok(RemoveLinkResponse {})
}

fn view(state: &State, name: &PolicyName, policy: &LinkRecord) -> LinkPolicy {
    let [download, upload] = [policy.limits.download, policy.limits.upload]
        .map(|rate| rate.map_or(String::new(), |rate| rate.to_string()));
    let selected = state.all::<NodeRecord>().filter(|(id, _)| links::selects(state, policy, **id));
    LinkPolicy {
        name: name.to_string(),
        selector: policy.selector.to_string(),
        heartbeat: policy.limits.heartbeat.map(duration_to_wire),
        download,
        upload,
        nodes: selected.count() as u32,
    }
}
