//! How runnables share a value. The value is withdrawn when its provider stops, so no new reader gets a stale one.

use tokio::sync::watch;

/// A value that one runnable provides while it runs, and that others wait for.
pub struct Latest<T>(watch::Sender<Option<T>>);

/// Withdraws the value when dropped, so that it never outlives its provider.
#[must_use]
pub struct Published<T>(watch::Sender<Option<T>>);

impl<T: Clone> Latest<T> {
    pub fn publish(&self, value: T) -> Published<T> {
        self.0.send_replace(Some(value));
        Published(self.0.clone())
    }

    /// Publishes a value, or replaces the one that `slot` keeps published. Readers see no gap.
    pub fn publish_in(&self, slot: &mut Option<Published<T>>, value: T) {
        match slot {
            Some(published) => published.replace(value),
            None => *slot = Some(self.publish(value)),
        }
    }

    pub fn get(&self) -> Option<T> {
        self.0.borrow().clone()
    }

    /// The value, as soon as there is one.
    pub async fn wait(&self) -> T {
        let mut changes = self.subscribe();
        loop {
            if let Some(value) = changes.borrow_and_update().clone() {
                return value;
            }
            // `self` is a sender, so the channel is open.
            let _ = changes.changed().await;
        }
    }

    pub fn subscribe(&self) -> watch::Receiver<Option<T>> {
        self.0.subscribe()
    }
}

impl<T> Published<T> {
    pub fn replace(&self, value: T) {
        self.0.send_replace(Some(value));
    }
}

impl<T> Drop for Published<T> {
    fn drop(&mut self) {
        self.0.send_replace(None);
    }
}

impl<T> Default for Latest<T> {
    fn default() -> Self {
        Self(watch::Sender::new(None))
    }
}

impl<T> Clone for Latest<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
