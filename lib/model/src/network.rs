//! Pod CIDRs: the address ranges that Hosts and nodes have for their workloads.

use std::fmt;
use std::str::FromStr;

use ipnet::IpNet;

use crate::text::quoted;
use crate::{Invalid, serde_as_text};

/// A range of addresses for a node's workloads. A range sorts just before those inside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodCidr(pub(crate) IpNet);

impl PodCidr {
    pub fn net(&self) -> IpNet {
        self.0
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.0.contains(&other.0) || other.0.contains(&self.0)
    }
}

impl FromStr for PodCidr {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let invalid = |why: String| Invalid::new(format!("{} is not a CIDR: {why}", quoted(text)));
        match text.trim().parse::<IpNet>() {
            Ok(net) if net == net.trunc() => Ok(Self(net)),
            Ok(net) => Err(invalid(format!("it has host bits set; did you mean {}?", net.trunc()))),
            Err(_) => Err(invalid("write a network and a length, such as 10.244.1.0/24".into())),
        }
    }
}

impl fmt::Display for PodCidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

serde_as_text!(PodCidr);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_overlap_when_one_is_inside_the_other() {
        for (one, other, expected) in [
            ("10.0.0.0/16", "10.0.3.0/24", true),
            ("10.0.3.0/24", "10.0.3.0/24", true),
            ("10.0.2.0/24", "10.0.3.0/24", false),
            ("fd00::/48", "FD00:0:0:1::/64", true),
            ("::/0", "0.0.0.0/0", false),
        ] {
            let [one, other]: [PodCidr; 2] = [one, other].map(|text| text.parse().unwrap());
            assert_eq!([one.overlaps(&other), other.overlaps(&one)], [expected; 2]);
        }
        let error = "10.0.0.1/24".parse::<PodCidr>().unwrap_err();
        assert!(error.to_string().contains("did you mean 10.0.0.0/24?"));
    }
}
