//! The calls about services that several commands make.

use hearth_model::{Role, ServiceName};
use hearth_proto::v1::Service;
use hearth_terminal::{Failure, warn};

use super::nodes::natural_order;
use super::session::Session;

/// `brief` leaves their nodes out.
pub async fn list(
    session: &Session,
    name: Option<&ServiceName>,
    brief: bool,
) -> Result<Vec<Service>, Failure> {
    let name = name.map(ToString::to_string).unwrap_or_default();
    let mut services =
        list!(session, services.list_services, ListServicesRequest { name, brief }, services)?;
    services.dedup_by(|part, whole| {
        let is_part = part.name == whole.name;
        if is_part {
            whole.nodes.append(&mut part.nodes);
        }
        is_part
    });
    for service in &mut services {
        service.nodes.sort_by_cached_key(|node| natural_order(&node.node_name));
    }
    Ok(services)
}

/// A role that nothing asks for is most likely a typing mistake.
pub async fn warn_of_unused_roles(session: &Session, roles: impl IntoIterator<Item = &Role>) {
    let built_in = [Role::consensus(), Role::kubernetes_controller(), Role::kubernetes_worker()];
    let mut roles: Vec<_> = roles.into_iter().filter(|role| !built_in.contains(role)).collect();
    if !roles.is_empty()
        && let Ok(services) = list(session, None, true).await
    {
        roles.retain(|role| services.iter().all(|service| service.role != role.as_str()));
        for role in roles {
            warn(format_args!(
                "nothing uses the role {role}: the role is not consensus, and no service has it"
            ));
        }
    }
}
