//! Which of the members' copies of the store is wrong, as a plain function of what each has said.

use std::cmp::Ordering;

use hearth_model::NodeId;

/// One member's copy, as seen from this member.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Replica {
    /// Whether it has fewer revisions than this member's, or more.
    pub progress: Ordering,
    pub hash: Vec<u8>,
    /// How many of its records do not decrypt.
    pub damaged: u64,
    /// Whether it has passed a comparison since its etcd started.
    pub verified: bool,
}

/// A voter, and its copy unless it abstains.
pub(super) type Answer = (NodeId, Option<Replica>);

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Sound,
    /// Too few have answered.
    Unheard,
    /// It differs from these, and no majority says which is right. If one of them is the likelier, it is `true`.
    Disputed(Vec<NodeId>, bool),
    Diverged,
}

impl Replica {
    pub fn is_like(&self, other: &Self) -> bool {
        (self.progress, &self.hash) == (other.progress, &other.hash)
    }

    /// For a tie. Damage shows which is wrong. A copy that has been in use is likelier to be right than one
    /// that comes from a stopped disk, and a damaged one fails transactions that the others make.
    fn rank(&self) -> impl Ord + use<> {
        (std::cmp::Reverse(self.damaged), self.verified, self.progress)
    }
}

/// `answers` are those of the other voters, of whom there are `voters - 1`.
pub(super) fn judge(own: &Replica, answers: &[Answer], voters: usize) -> Verdict {
    let copies = || answers.iter().filter_map(|(id, copy)| Some((*id, copy.as_ref()?)));
    let count_like = |one: &Replica| copies().filter(|(_, other)| other.is_like(one)).count();
    let (ids, others): (Vec<_>, Vec<_>) = copies().filter(|(_, copy)| !copy.is_like(own)).unzip();
    let Some(most) = others.iter().map(|other| count_like(other)).max() else {
        let is_heard = own.verified || answers.len() + 1 > voters / 2;
        return if is_heard { Verdict::Sound } else { Verdict::Unheard };
    };
    match most.cmp(&(count_like(own) + 1)) {
        Ordering::Greater => return Verdict::Diverged,
        Ordering::Less => return Verdict::Sound,
        Ordering::Equal => {}
    }
    let is_outranked = others.iter().any(|other| other.rank() > own.rank());
    // Data is given up on a likelihood only if no one is left to ask.
    let is_final =
        answers.len() + 1 == voters || others.iter().any(|other| other.damaged < own.damaged);
    if is_outranked && is_final {
        Verdict::Diverged
    } else if !is_outranked && (own.verified || others.iter().all(|one| one.rank() < own.rank())) {
        Verdict::Sound
    } else {
        Verdict::Disputed(ids, is_outranked)
    }
}

#[cfg(test)]
mod tests {
    use hearth_pki::PrivateKey;

    use super::*;

    /// A letter for its hash; then `!` if it is damaged, `v` if it is verified, `+` or `-` for its progress.
    fn replica(words: &str) -> Option<Replica> {
        Some(Replica {
            hash: vec![*words.as_bytes().first().filter(|letter| **letter != b'?')?],
            progress: words.contains('+').cmp(&words.contains('-')),
            damaged: words.contains('!').into(),
            verified: words.contains('v'),
        })
    }

    fn verdict(voters: usize, own: &str, others: &str) -> &'static str {
        let id = PrivateKey::generate().public().node_id();
        let answers: Vec<_> = others.split_whitespace().map(|one| (id, replica(one))).collect();
        match judge(&replica(own).unwrap(), &answers, voters) {
            Verdict::Sound => "sound",
            Verdict::Unheard => "unheard",
            Verdict::Disputed(_, true) => "yields",
            Verdict::Disputed(_, false) => "waits",
            Verdict::Diverged => "diverged",
        }
    }

    #[test]
    fn the_odd_one_out_is_found_and_no_other() {
        for (voters, own, others, expected) in [
            (1, "a", "", "sound"),
            (3, "a", "", "unheard"),
            (3, "av", "", "sound"),
            (3, "a", "a", "sound"),
            (3, "a", "?", "sound"),
            (5, "a", "a", "unheard"),
            (3, "a", "bv a", "sound"),
            (3, "av", "b b", "diverged"),
            (3, "av", "a+ a+", "diverged"),
            (5, "a", "b b", "diverged"),
            (5, "a", "b b a", "waits"),
            // The third is away.
            (3, "a", "bv", "yields"),
            (3, "bv", "a", "sound"),
            (3, "a", "b", "waits"),
            (3, "a", "b-", "sound"),
            (3, "a", "b+", "yields"),
            (3, "av", "bv", "sound"),
            (3, "av!", "b", "diverged"),
            (3, "b", "av!", "sound"),
            // There is no third.
            (2, "a", "bv", "diverged"),
            (3, "a", "bv ?", "diverged"),
            (2, "a", "b", "waits"),
        ] {
            assert_eq!(
                verdict(voters, own, others),
                expected,
                "{own} against {others} of {voters}"
            );
        }
    }
}
