//! Sending DHCP's questions for IPv4, and waiting for their answers.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use nix::libc;
use socket2::{Domain, Protocol, SockAddr, SockAddrStorage, Socket, Type};
use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout};

use super::Link;
use super::dhcp_message::{Question, Reply};

const SERVER_PORT: u16 = 67;
const CLIENT_PORT: u16 = 68;
const FIRST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(32);
const IPV4: u16 = libc::ETH_P_IP as u16;

/// Asks again and again, until a server answers. A question about an address that is held goes to `server`.
///
/// An interface with no address needs a packet socket: many servers send their answer to the address that they offer.
pub(super) async fn exchange(
    link: &Link,
    question: Question<'_>,
    server: Ipv4Addr,
) -> io::Result<Reply> {
    let is_raw = question.held.is_none();
    let (socket, to) = if is_raw {
        let (protocol, to) = (Protocol::from(i32::from(IPV4.to_be())), broadcast_on(link));
        let socket = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), Some(protocol))?;
        socket.bind(&to)?;
        (socket, to)
    } else {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None)?;
        socket.set_reuse_address(true).and_then(|()| socket.set_broadcast(true))?;
        socket.bind_device(Some(link.name.as_bytes()))?;
        socket.bind(&SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, CLIENT_PORT).into())?;
        (socket, SocketAddrV4::new(server, SERVER_PORT).into())
    };
    // To Tokio, one socket for datagrams is like another.
    let (socket, start, mut wait) =
        (UdpSocket::from_std(socket.into())?, Instant::now(), FIRST_WAIT);
    let mut buffer = vec![0; 4096];
    loop {
        let mut message = question.encode(start.elapsed().as_secs().try_into().unwrap_or(u16::MAX));
        if is_raw {
            let headers = PacketBuilder::ipv4([0; 4], [255; 4], 64).udp(CLIENT_PORT, SERVER_PORT);
            let payload = std::mem::take(&mut message);
            headers.write(&mut message, &payload).map_err(io::Error::other)?;
        }
        // As while a link comes up. The next try may work.
        if let Err(error) = socket2::SockRef::from(&socket).send_to(&message, &to) {
            tracing::debug!("cannot send to a DHCP server: {error}");
        }
        let listen = async {
            loop {
                let length = socket.recv(&mut buffer).await?;
                let message =
                    if is_raw { payload(&buffer[..length]) } else { Some(&buffer[..length]) };
                if let Some(reply) = message.and_then(|message| question.read_reply(message)) {
                    return Ok(reply);
                }
                tokio::task::yield_now().await;
            }
        };
        // So that the machines of a rack that has just got power do not all ask at once.
        if let Ok(outcome) = timeout(wait.mul_f64(0.75 + fastrand::f64() / 2.0), listen).await {
            return outcome;
        }
        wait = (wait * 2).min(LONGEST_WAIT);
    }
}

fn payload(packet: &[u8]) -> Option<&[u8]> {
    match SlicedPacket::from_ip(packet).ok()?.transport? {
        TransportSlice::Udp(udp) if udp.destination_port() == CLIENT_PORT => Some(udp.payload()),
        _ => None,
    }
}

#[expect(unsafe_code, reason = "socket2 has no constructor for a packet socket's address")]
fn broadcast_on(link: &Link) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is one of the platform's address types, and all zeros are a valid value of it.
    let address = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    (address.sll_family, address.sll_protocol) = (libc::AF_PACKET as u16, IPV4.to_be());
    (address.sll_ifindex, address.sll_halen, address.sll_addr) = (link.index as i32, 6, [0xff; 8]);
    // SAFETY: the storage now holds a whole address of its family, which has this length.
    unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32) }
}
