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
    /// Whether its curator is serving.
    pub verified: bool,
}

/// A voter, and its copy unless it abstains.
pub(super) type Answer = (NodeId, Option<Replica>);

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Sound,
    /// It differs from these, and no majority says which is right. It is the likelier one, and may serve.
    Contested(Vec<NodeId>),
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

    /// For a tie. Damage shows which is wrong. A wrong copy fails transactions that the others make, and
    /// so falls behind. A copy that is in use is likelier to be right than one from a stopped disk.
    fn rank(&self) -> impl Ord + use<> {
        (std::cmp::Reverse(self.damaged), self.progress, self.verified)
    }
}

/// `answers` are those of the other voters, of whom there are `voters - 1`.
pub(super) fn judge(own: &Replica, answers: &[Answer], voters: usize) -> Verdict {
    let copies = || answers.iter().filter_map(|(id, copy)| Some((*id, copy.as_ref()?)));
    let count_like = |one: &Replica| copies().filter(|(_, other)| other.is_like(one)).count();
    let (ids, others): (Vec<_>, Vec<_>) = copies().filter(|(_, copy)| !copy.is_like(own)).unzip();
    // Damaged copies that gave no hash may each be wrong in their own way.
    let support = |other: &&Replica| {
        if other.hash.is_empty() && other.damaged > own.damaged { 1 } else { count_like(other) }
    };
    let Some(most) = others.iter().map(support).max() else {
        let is_heard = own.verified || answers.len() + 1 > voters / 2;
        return if is_heard { Verdict::Sound } else { Verdict::Unheard };
    };
    match most.cmp(&(count_like(own) + 1)) {
        Ordering::Greater => return Verdict::Diverged,
        Ordering::Less => return Verdict::Sound,
        Ordering::Equal => {}
    }
    let is_outranked = others.iter().any(|other| other.rank() > own.rank());
    // Data is given up with no majority only if it is damaged, or has missed changes and no one is left to ask.
    let is_proved_wrong = |other: &&Replica| {
        let is_behind = other.damaged == own.damaged && other.progress > own.progress;
        other.damaged < own.damaged || is_behind && copies().count() + 1 == voters
    };
    if others.iter().any(is_proved_wrong) {
        Verdict::Diverged
    } else if !is_outranked && (own.verified || others.iter().all(|one| one.rank() < own.rank())) {
        Verdict::Contested(ids)
    } else {
        Verdict::Disputed(ids, is_outranked)
    }
}

#[cfg(test)]
mod tests {
    use hearth_pki::PrivateKey;

    use super::*;

    /// A letter for its hash, or `_` for none; then `!` if it is damaged, `v` if it is verified, `+` or `-` for its progress.
    fn replica(words: &str) -> Option<Replica> {
        Some(Replica {
            hash: words.get(..1).filter(|letter| *letter != "?")?.replace('_', "").into(),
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
            Verdict::Contested(_) => "serves",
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
            (3, "av", "_+ _+", "diverged"),
            (3, "av", "_+! _+!", "serves"),
            (5, "a", "b b", "diverged"),
            (5, "a", "b b a", "waits"),
            // The third is away.
            (3, "a", "bv", "yields"),
            (3, "bv", "a", "serves"),
            (3, "a", "b", "waits"),
            (3, "a", "b-", "serves"),
            (3, "a", "b+", "yields"),
            (3, "av", "bv", "serves"),
            (3, "av!", "b", "diverged"),
            (3, "b", "av!", "serves"),
            // There is no third.
            (2, "a", "bv", "yields"),
            (2, "av", "b+", "diverged"),
            // The third is of an earlier release, and may yet side with either.
            (3, "a", "bv ?", "yields"),
            (3, "a", "bv+ ?", "yields"),
            (3, "a", "bv- ?", "serves"),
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
