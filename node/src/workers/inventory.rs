//! Reports what the machine is made of, once for each start of the daemon.

use hearth_proto::v1;
use hearth_supervisor::Context;
use tokio::sync::watch;

use crate::os::hardware;
use crate::session::ReportPart;
use crate::tpm::TpmSource;

pub(super) type Inventory = Option<Box<v1::Inventory>>;

impl ReportPart for Inventory {
    fn write(&self, report: &mut v1::Report) {
        report.inventory = self.as_deref().cloned();
    }
}

pub(super) async fn run(
    (tpm, report): (TpmSource, watch::Sender<Inventory>),
    _: Context,
) -> anyhow::Result<()> {
    report.send_replace(Some(Box::new(hardware::inventory(&tpm).await)));
    Ok(())
}
