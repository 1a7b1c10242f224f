//! On an image, copies the kernel's log into the node's, from the start of the boot.

use std::time::Duration;

use hearth_supervisor::{Context, QUIET, Tree};

use crate::os::kernel_log;

/// A driver in a loop must not keep a core busy. The kernel drops what is not read in time.
const LINES_PER_PAUSE: usize = 64;
const PAUSE: Duration = Duration::from_millis(20);

pub(in crate::workers) async fn run(tree: Tree, context: Context) -> anyhow::Result<()> {
    // A boot has more lines than the tree keeps.
    tree.wait_for(|all| all.iter().any(|one| one.is_healthy("root.roles.log-store"))).await;
    let device = kernel_log::follow()?;
    context.healthy();
    loop {
        for _ in 0..LINES_PER_PAUSE {
            let record = device.async_io(tokio::io::Interest::READABLE, kernel_log::read).await?;
            let text = format!("[{:.3}] {}", record.uptime, record.message);
            // Quiet, since the kernel writes to the console itself.
            match record.level {
                "error" => tracing::error!(target: QUIET, "{text}"),
                "warn" => tracing::warn!(target: QUIET, "{text}"),
                _ => tracing::info!(target: QUIET, "{text}"),
            }
        }
        tokio::time::sleep(PAUSE).await;
    }
}
