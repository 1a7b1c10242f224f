//! The hardware clock, from which the kernel takes its time at boot.

use std::fs::File;
use std::io;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use rustix::ioctl::{Opcode, Setter, opcode};

/// `struct rtc_time`: as `struct tm`, without its last two fields.
type Time = [i32; 9];

/// `RTC_SET_TIME`.
const SET: Opcode = opcode::write::<Time>(b'p', 0x0a);

/// In UTC, as the kernel reads it.
#[expect(unsafe_code, reason = "the clock is reached only by an ioctl")]
pub(super) fn set(time: Timestamp) -> io::Result<()> {
    let at = TimeZone::UTC.to_datetime(time);
    let [second, minute, hour, day, month] =
        [at.second(), at.minute(), at.hour(), at.day(), at.month()].map(i32::from);
    let time: Time = [second, minute, hour, day, month - 1, i32::from(at.year()) - 1900, 0, 0, 0];
    // SAFETY: the value has the kernel's layout, and the kernel only reads it.
    Ok(unsafe { rustix::ioctl::ioctl(File::open("/dev/rtc0")?, Setter::<SET, Time>::new(time)) }?)
}
