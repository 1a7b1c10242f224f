//! What the node says of itself. Each worker has a part, which it keeps in a watch channel.

use futures_util::future::{BoxFuture, select_all};
use hearth_proto::v1;
use tokio::sync::watch;

pub(crate) trait ReportPart: Send + Sync + 'static {
    /// Fills in the fields that are this part's.
    fn write(&self, report: &mut v1::Report);
}

/// The parts are read when a report is sent, so even a connection's first report is whole.
#[derive(Default)]
pub(crate) struct Report(Vec<Box<dyn Source>>);

impl Report {
    pub fn with(mut self, part: watch::Receiver<impl ReportPart>) -> Self {
        self.0.push(Box::new(part));
        self
    }

    pub(super) fn write(&mut self, report: &mut v1::Report) {
        self.0.iter_mut().for_each(|source| source.write(report));
    }

    /// Resolves when a part has changed since it was written.
    pub(super) async fn changed(&mut self) {
        select_all(self.0.iter_mut().map(|source| source.changed())).await;
    }
}

/// A part of any type.
trait Source: Send + Sync {
    fn write(&mut self, report: &mut v1::Report);
    fn changed(&mut self) -> BoxFuture<'_, ()>;
}

impl<Part: ReportPart> Source for watch::Receiver<Part> {
    fn write(&mut self, report: &mut v1::Report) {
        self.borrow_and_update().write(report);
    }

    fn changed(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            if watch::Receiver::changed(self).await.is_err() {
                std::future::pending().await
            }
        })
    }
}
