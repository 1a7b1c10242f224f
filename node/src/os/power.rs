//! Watches the power button, so that a press shuts the node down cleanly.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use hearth_model::Power;
use hearth_supervisor::Context;
use rustix::fs::OFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::JoinSet;

use super::{Platform, attribute, entries};

/// `struct input_event` is a time, and then a type, a code and a value.
const EVENT_BYTES: usize = 2 * size_of::<usize>() + 8;
/// `EV_KEY`, `KEY_POWER`, pressed.
const PRESSED: [u8; 8] = [1, 0, 116, 0, 1, 0, 0, 0];

/// Reads `searches`.
pub(super) async fn run(platform: Platform, context: Context) -> anyhow::Result<()> {
    context.healthy();
    let (mut searches, mut known) = (platform.searches.subscribe(), BTreeSet::new());
    let mut buttons = JoinSet::new();
    loop {
        for input in entries("/sys/class/input") {
            let name = input.file_name().unwrap_or_default();
            let is_button = name.as_encoded_bytes().starts_with(b"event")
                && attribute(input.join("device/name")).as_deref() == Some("Power Button");
            if is_button && known.insert(input.clone()) {
                buttons.spawn(press(Path::new("/dev/input").join(name)));
            }
        }
        tokio::select! {
            changed = searches.changed() => changed?,
            Some(pressed) = buttons.join_next() => {
                pressed??;
                platform.go_down(Power::Off, "the power button was pressed");
            }
        }
    }
}

#[expect(unsafe_code, reason = "Tokio polls a device only through `AsyncFd`")]
async fn press(device: PathBuf) -> io::Result<()> {
    let flags = OFlags::NONBLOCK.bits().cast_signed();
    let device = File::options().read(true).custom_flags(flags).open(device)?;
    // SAFETY: a `File` owns its descriptor, and keeps it open for as long as it lives.
    let device = unsafe { AsyncFd::register(device) }?;
    let mut event = [0; EVENT_BYTES];
    while !event.ends_with(&PRESSED) {
        device.async_io(Interest::READABLE, |mut file| file.read_exact(&mut event)).await?;
    }
    Ok(())
}
