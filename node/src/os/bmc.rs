//! The watchdog of a server's management controller, through IPMI. Unlike most chips' own, it outlasts a reboot.
//!
//! The kernel's `ipmi_watchdog` cannot be used beside another watchdog's driver, so this sends the commands itself.

use std::ffi::c_long;
use std::fs::File;
use std::io;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::ioctl::{Opcode, Updater, opcode};

const DEVICE: &str = "/dev/ipmi0";
/// `IPMICTL_SEND_COMMAND`.
const SEND: Opcode = opcode::read::<Request>(b'i', 13);
const ANSWER_TIMEOUT: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

// From section 27 of the IPMI 2.0 specification.
const APPLICATION: u8 = 0x06;
const START_TIMER: u8 = 0x22;
const SET_TIMER: u8 = 0x24;
const USE_OS_LOAD: u8 = 0x03;
const HARD_RESET: u8 = 0x01;

/// `struct ipmi_system_interface_addr`.
#[repr(C)]
struct Address {
    kind: i32,
    channel: i16,
    unit: u8,
}

/// `struct ipmi_req`.
#[repr(C)]
struct Request {
    address: *const Address,
    address_length: u32,
    id: c_long,
    function: u8,
    command: u8,
    data_length: u16,
    data: *const u8,
}

/// The machine is reset after this long. `NotFound` if it has no controller.
pub(super) fn start_watchdog(seconds: u16) -> io::Result<()> {
    let [low, high] = seconds.saturating_mul(10).to_le_bytes();
    send(SET_TIMER, &[USE_OS_LOAD, HARD_RESET, 0, 0, low, high])?;
    send(START_TIMER, &[])
}

/// Setting the timer stops it.
pub(super) fn stop_watchdog() -> io::Result<()> {
    send(SET_TIMER, &[USE_OS_LOAD, 0, 0, 0, 0, 0])
}

#[expect(unsafe_code, reason = "the controller is reached only by an ioctl")]
fn send(command: u8, data: &[u8]) -> io::Result<()> {
    let (device, own_controller) =
        (File::open(DEVICE)?, Address { kind: 0x0c, channel: 0x0f, unit: 0 });
    let mut request = Request {
        address: &raw const own_controller,
        address_length: size_of::<Address>() as u32,
        id: 0,
        function: APPLICATION,
        command,
        data_length: data.len() as u16,
        data: data.as_ptr(),
    };
    // SAFETY: the request has the kernel's layout, and the kernel copies what it points to before the call returns.
    unsafe { rustix::ioctl::ioctl(&device, Updater::<SEND, Request>::new(&mut request)) }?;
    match poll(&mut [PollFd::new(&device, PollFlags::IN)], Some(&ANSWER_TIMEOUT))? {
        0 => Err(io::ErrorKind::TimedOut.into()),
        _ => Ok(()),
    }
}
