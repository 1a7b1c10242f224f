//! Reboots an image, or powers it off, when the cluster asks.

use hearth_model::Power;
use hearth_supervisor::Context;

use super::kubernetes::Kubernetes;
use crate::os::Platform;
use crate::session::{Assignment, Inbox};

pub(super) struct Order {
    power: Option<Power>,
    /// An order names one run of the daemon, so it is obeyed once however often it is sent.
    instance: u64,
}

impl From<&Assignment> for Order {
    fn from(Assignment { message, .. }: &Assignment) -> Self {
        Self { power: message.power.parse().ok(), instance: message.power_instance }
    }
}

pub(super) async fn run(
    (mut inbox, platform, instance, kubernetes): (Inbox<Order>, Platform, u64, Kubernetes),
    context: Context,
) -> anyhow::Result<()> {
    context.healthy();
    loop {
        let (_, order) = inbox.wait().await;
        if let Some(power) = order.power.filter(|_| order.instance == instance) {
            let _drained = kubernetes.drain().await;
            platform.go_down(power, "the cluster asks for it");
            return std::future::pending().await;
        }
        inbox.changed().await;
    }
}

#[cfg(test)]
mod tests {
    use hearth_proto::v1;
    use hearth_supervisor::runnable;

    use super::*;
    use crate::session::testing::{TestSession, run_worker};
    use crate::state::testing::TestNode;

    #[tokio::test]
    async fn only_an_order_for_this_run_is_obeyed() {
        let (node, mut session) = (TestNode::new().await, TestSession::default());
        let layout = node.storage.disk().layout().clone();
        let platform = Platform::new(layout, node.status.clone(), Default::default());
        let order = |power: Power, power_instance| v1::Assignment {
            power: power.to_string(),
            power_instance,
            ..Default::default()
        };
        session.assign(order(Power::Off, 6));
        run_worker(
            runnable(&(session.inbox(), platform.clone(), 7, Kubernetes::default()), run),
            async |tree| {
                tree.wait_for(|all| all.iter().any(|one| one.is_healthy("root"))).await;
                session.assign(order(Power::Reboot, 7));
                assert_eq!(*platform.power.wait().await, Power::Reboot);
            },
        )
        .await;
    }
}
