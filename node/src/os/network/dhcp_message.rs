//! DHCP's messages for IPv4, by RFC 2131 and 2132.
//!
//! They are read here because mozim drops a lease that lasts for ever, and dhcproto drops every option after one that
//! it cannot read.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use ipnet::Ipv4Net;

const COOKIE: [u8; 4] = [99, 130, 83, 99];
const OPTIONS_AT: usize = 240;
/// Some relays drop a message that is shorter than BOOTP's.
const LEAST_BYTES: usize = 300;
/// Or a server could keep the client asking without a pause.
const SHORTEST_LEASE: u32 = 10;

pub(super) const DISCOVER: u8 = 1;
pub(super) const OFFER: u8 = 2;
pub(super) const REQUEST: u8 = 3;
pub(super) const ACK: u8 = 5;
pub(super) const NAK: u8 = 6;

const MASK: u8 = 1;
const ROUTERS: u8 = 3;
pub(super) const DNS: u8 = 6;
pub(super) const HOST_NAME: u8 = 12;
pub(super) const DOMAIN: u8 = 15;
const MTU: u8 = 26;
pub(super) const NTP: u8 = 42;
const WANTED_ADDRESS: u8 = 50;
const LEASE_TIME: u8 = 51;
const OVERLOAD: u8 = 52;
const KIND: u8 = 53;
const SERVER: u8 = 54;
const WANTED_OPTIONS: u8 = 55;
const RENEWAL_TIME: u8 = 58;
const REBINDING_TIME: u8 = 59;
const CLIENT: u8 = 61;
const ROUTES: u8 = 121;
/// The same, from Windows' server.
const MICROSOFT_ROUTES: u8 = 249;
const END: u8 = 255;

#[derive(Clone, Copy)]
pub(super) struct Question<'a> {
    pub kind: u8,
    pub id: u32,
    pub mac: [u8; 6],
    /// The offer that it takes.
    pub offer: Option<&'a Reply>,
    /// The address whose lease it renews.
    pub held: Option<Ipv4Addr>,
}

pub(super) struct Reply {
    pub address: Ipv4Addr,
    options: BTreeMap<u8, Vec<u8>>,
}

impl Question<'_> {
    pub fn encode(&self, seconds: u16) -> Vec<u8> {
        let held = self.held.unwrap_or(Ipv4Addr::UNSPECIFIED).octets();
        let head = [
            &[1, 1, 6, 0][..],
            &self.id.to_be_bytes(),
            &seconds.to_be_bytes(),
            &[0; 2],
            &held,
            &[0; 12],
            &self.mac,
        ];
        let mut message = head.concat();
        message.resize(OPTIONS_AT - COOKIE.len(), 0);
        message.extend(COOKIE);
        let mut add =
            |code, value: &[u8]| message.extend([&[code, value.len() as u8], value].concat());
        add(KIND, &[self.kind]);
        add(CLIENT, &[&[1], &self.mac[..]].concat());
        // RFC 3442 wants the routes before the routers.
        add(
            WANTED_OPTIONS,
            &[MASK, ROUTES, MICROSOFT_ROUTES, ROUTERS, DNS, HOST_NAME, DOMAIN, MTU, NTP],
        );
        if let Some(offer) = self.offer {
            add(WANTED_ADDRESS, &offer.address.octets());
            offer.server().into_iter().for_each(|server| add(SERVER, &server.octets()));
        }
        message.push(END);
        message.resize(message.len().max(LEAST_BYTES), 0);
        message
    }

    /// `None` unless the message is a server's answer to this question.
    pub fn read_reply(&self, message: &[u8]) -> Option<Reply> {
        let (head, rest) = message.split_at_checked(OPTIONS_AT)?;
        let is_ours = head[0] == 2
            && head[4..8] == self.id.to_be_bytes()
            && head[28..34] == self.mac
            && head.ends_with(&COOKIE);
        let mut options = BTreeMap::new();
        read_options(rest, &mut options);
        // A server that is short of room puts options in the fields for a boot file and for its own name.
        let overload = options.get(&OVERLOAD).and_then(|value| value.first().copied()).unwrap_or(0);
        for (_, field) in
            [(1, 108..236), (2, 44..108)].into_iter().filter(|(bit, _)| overload & bit != 0)
        {
            read_options(&head[field], &mut options);
        }
        let reply =
            Reply { address: Ipv4Addr::new(head[16], head[17], head[18], head[19]), options };
        let is_usable = !(reply.address.is_unspecified()
            || reply.address.is_broadcast()
            || reply.address.is_multicast()
            || reply.address.is_loopback());
        let answers = match (self.kind, reply.kind()?) {
            (DISCOVER, OFFER) | (REQUEST, ACK) => is_usable,
            (REQUEST, NAK) => true,
            _ => false,
        };
        let is_from_chosen = self
            .offer
            .and_then(Reply::server)
            .zip(reply.server())
            .is_none_or(|(one, other)| one == other);
        (is_ours && answers && is_from_chosen).then_some(reply)
    }
}

/// An option that comes twice is one long option (RFC 3396).
fn read_options(mut bytes: &[u8], options: &mut BTreeMap<u8, Vec<u8>>) {
    loop {
        bytes = match bytes {
            [0, rest @ ..] => rest,
            [code, length, rest @ ..] if *code != END => {
                let Some((value, rest)) = rest.split_at_checked(usize::from(*length)) else {
                    return;
                };
                options.entry(*code).or_default().extend(value);
                rest
            }
            _ => return,
        };
    }
}

impl Reply {
    pub fn kind(&self) -> Option<u8> {
        self.first(KIND).map(u8::from_be_bytes)
    }

    pub fn server(&self) -> Option<Ipv4Addr> {
        self.addresses(SERVER).next()
    }

    pub fn own_address(&self) -> Ipv4Net {
        let length = self.first(MASK).map(|mask| u32::from_be_bytes(mask).leading_ones() as u8);
        Ipv4Net::new_assert(self.address, length.filter(|length| *length > 0).unwrap_or(32))
    }

    pub fn mtu(&self) -> Option<u16> {
        self.first(MTU).map(u16::from_be_bytes)
    }

    pub fn addresses(&self, code: u8) -> impl Iterator<Item = Ipv4Addr> {
        self.value(code).as_chunks::<4>().0.iter().map(|octets| Ipv4Addr::from(*octets))
    }

    /// Some servers end text with a zero byte.
    pub fn text(&self, code: u8) -> Option<&str> {
        Some(str::from_utf8(self.value(code)).ok()?.trim_end_matches('\0'))
    }

    /// In seconds. All ones means for ever, also to the kernel.
    pub fn lease_time(&self) -> u32 {
        self.first(LEASE_TIME).map_or(u32::MAX, u32::from_be_bytes).max(SHORTEST_LEASE)
    }

    /// When to ask the server again, when to ask any server, and when the lease ends. `None` if it never ends.
    pub fn times(&self) -> Option<[Duration; 3]> {
        let end = Some(self.lease_time()).filter(|time| *time != u32::MAX)?;
        let given = |code, below| {
            self.first(code)
                .map(u32::from_be_bytes)
                .filter(|time| (SHORTEST_LEASE / 2..below).contains(time))
        };
        let rebinding = given(REBINDING_TIME, end).unwrap_or(end - end / 8);
        let renewal = given(RENEWAL_TIME, rebinding).unwrap_or(rebinding.min(end / 2));
        Some([renewal, rebinding, end].map(|seconds| Duration::from_secs(seconds.into())))
    }

    /// Each with its router, which is unspecified for a range on the link. Classless routes take the place of the
    /// router option (RFC 3442).
    pub fn routes(&self) -> Vec<(Ipv4Net, Ipv4Addr)> {
        let classless = |code| {
            let (mut bytes, mut routes) = (self.value(code), Vec::new());
            while let [length, rest @ ..] = bytes {
                let (digits, rest) = rest.split_at_checked(usize::from(*length).div_ceil(8))?;
                let (router, rest) = rest.split_first_chunk::<4>()?;
                let octets: [u8; 4] =
                    std::array::from_fn(|at| digits.get(at).copied().unwrap_or(0));
                routes.push((Ipv4Net::new(octets.into(), *length).ok()?, Ipv4Addr::from(*router)));
                bytes = rest;
            }
            Some(routes).filter(|routes| !routes.is_empty())
        };
        let default =
            || self.addresses(ROUTERS).take(1).map(|router| (Ipv4Net::default(), router)).collect();
        classless(ROUTES).or_else(|| classless(MICROSOFT_ROUTES)).unwrap_or_else(default)
    }

    fn value(&self, code: u8) -> &[u8] {
        self.options.get(&code).map_or(&[], Vec::as_slice)
    }

    fn first<const N: usize>(&self, code: u8) -> Option<[u8; N]> {
        self.value(code).first_chunk().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUESTION: Question =
        Question { kind: DISCOVER, id: 7, mac: [2; 6], offer: None, held: None };

    fn offer(options: &[u8]) -> Vec<u8> {
        let mut head = QUESTION.encode(0)[..OPTIONS_AT].to_vec();
        (head[0], head[16], head[19]) = (2, 10, 5);
        [&head, &[KIND, 1, OFFER][..], options, &[END]].concat()
    }

    fn times(lease: u32, renewal: u32, rebinding: u32) -> Option<[u64; 3]> {
        let options = [(LEASE_TIME, lease), (RENEWAL_TIME, renewal), (REBINDING_TIME, rebinding)];
        let options = options.map(|(code, time)| [&[code, 4], &time.to_be_bytes()[..]].concat());
        Some(
            QUESTION
                .read_reply(&offer(&options.concat()))
                .unwrap()
                .times()?
                .map(|time| time.as_secs()),
        )
    }

    #[test]
    fn no_times_make_a_lease_unusable() {
        assert_eq!(times(u32::MAX, u32::MAX, u32::MAX), None);
        assert_eq!(times(800, 100, 200), Some([100, 200, 800]));
        assert_eq!(times(800, 800, 800), Some([400, 700, 800]));
        assert_eq!(times(800, 600, 300), Some([300, 300, 800]));
        assert_eq!(times(0, 0, 0), Some([5, 9, 10]));
    }

    #[test]
    fn classless_routes_replace_the_router_unless_they_are_damaged() {
        let routes = |more: &[u8]| {
            let options = [&[HOST_NAME, 1, 0xff, 0, ROUTERS, 4, 10, 0, 0, 1], more].concat();
            format!("{:?}", QUESTION.read_reply(&offer(&options)).unwrap().routes())
        };
        assert_eq!(routes(&[ROUTES, 3, 8, 11, 10, ROUTES, 3, 0, 0, 9]), "[(11.0.0.0/8, 10.0.0.9)]");
        assert_eq!(routes(&[MICROSOFT_ROUTES, 5, 0, 10, 0, 0, 9]), "[(0.0.0.0/0, 10.0.0.9)]");
        assert_eq!(routes(&[ROUTES, 3, 8, 11, 10]), "[(0.0.0.0/0, 10.0.0.1)]");
        assert!(Question { id: 8, ..QUESTION }.read_reply(&offer(&[])).is_none());
    }

    #[test]
    fn fuzz_dhcp() {
        let sample = offer(&[
            MASK, 4, 255, 0, 0, 0, OVERLOAD, 1, 3, LEASE_TIME, 4, 0, 0, 1, 0, ROUTES, 6, 8, 11, 10,
            0, 0, 9,
        ]);
        hearth_fuzz::fuzz(&[sample], |bytes| {
            let Some(reply) = QUESTION.read_reply(bytes) else { return false };
            assert!(reply.times().is_none_or(|times| times.is_sorted()));
            drop((reply.own_address(), reply.routes(), reply.mtu(), reply.text(HOST_NAME)));
            true
        });
    }
}
