//! Limits how much of the log is written over time, so that a program in a loop does not wear the disk out.

use std::collections::HashMap;
use std::time::Instant;

use hearth_proto::v1::LogLine;

use super::queue::size;

const OF_RUNNABLE: Rate = Rate { burst: 4 << 20, per_second: 4 << 10 };
const OF_CLASS: Rate = Rate { burst: 16 << 20, per_second: 16 << 10 };
/// Beyond the class's burst, for runnables that have spent less than `MODEST`. So floods cannot silence them.
const RESERVE: usize = 8 << 20;
const MODEST: usize = 1 << 20;
/// In one write. They are outside the allowance.
const MAX_NOTICES: usize = 8;

/// In bytes.
struct Rate {
    burst: usize,
    per_second: usize,
}

/// What one class of lines, and each runnable in it, has spent of its burst.
#[derive(Default)]
pub(super) struct Allowance {
    class: usize,
    runnables: HashMap<String, usize>,
    refilled: Option<Instant>,
}

impl Allowance {
    /// Keeps the latest lines that fit, since those say why something failed. A notice stands for the others, and
    /// this returns their number.
    pub fn admit(&mut self, lines: &mut Vec<LogLine>, now: Instant) -> usize {
        let seconds = self.refilled.replace(now).map_or(0.0, |last| (now - last).as_secs_f64());
        let refill = |spent: usize, rate: Rate| {
            spent.saturating_sub((rate.per_second as f64 * seconds) as usize)
        };
        self.class = refill(self.class, OF_CLASS);
        self.runnables.retain(|_, spent| {
            *spent = refill(*spent, OF_RUNNABLE);
            *spent > 0
        });
        let mut missing = HashMap::<String, (usize, LogLine)>::new();
        for line in std::mem::take(lines).into_iter().rev() {
            let (spent, size) = (self.runnables.entry(line.path.clone()).or_default(), size(&line));
            let ceiling = OF_CLASS.burst + if *spent < MODEST { RESERVE } else { 0 };
            let fits = *spent + size <= OF_RUNNABLE.burst && self.class + size <= ceiling;
            // What is dropped counts too, or a flood would soon pass for modest.
            *spent = (*spent + size).min(OF_RUNNABLE.burst);
            if fits && !missing.contains_key(&line.path) {
                self.class += size;
                lines.push(line);
            } else {
                missing.entry(line.path.clone()).or_insert((0, line)).0 += 1;
            }
        }
        let dropped = missing.values().map(|(count, _)| count).sum();
        lines.extend(missing.into_values().take(MAX_NOTICES).map(|(count, last)| LogLine {
            level: "warn".into(),
            message: format!(
                "{count} lines are missing here, because so many would wear the disk out"
            ),
            ..last
        }));
        lines.sort_by_key(|line| line.sequence);
        dropped
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn many_floods_leave_a_modest_burst_whole() {
        let (mut allowance, start) = (Allowance::default(), Instant::now());
        let lines = |path: String, count, bytes| {
            vec![LogLine { path, message: "x".repeat(bytes), ..Default::default() }; count]
        };
        let at = |round: u64| start + Duration::from_secs(2 * round);
        for round in 0..200 {
            allowance.admit(
                &mut (0..8).flat_map(|loud| lines(loud.to_string(), 60, 4000)).collect(),
                at(round),
            );
        }
        assert_eq!(allowance.admit(&mut lines("quiet".into(), 5000, 100), at(200)), 0);
    }

    #[test]
    fn a_flood_gets_its_rate_and_its_last_words_and_a_neighbour_loses_nothing() {
        let (mut allowance, start, mut written) = (Allowance::default(), Instant::now(), 0);
        for round in 0..100 {
            let line = |sequence| {
                let path = if sequence == 0 { "quiet" } else { "loud" };
                LogLine {
                    sequence,
                    path: path.into(),
                    message: "x".repeat(1000),
                    ..Default::default()
                }
            };
            let mut lines: Vec<_> = (0..500).map(line).collect();
            let dropped = allowance.admit(&mut lines, start + Duration::from_secs(2 * round));
            assert_eq!([lines[0].sequence, lines[lines.len() - 1].sequence], [0, 499]);
            assert_eq!(lines[1].message.starts_with(&format!("{dropped} lines")), dropped > 0);
            written += lines[1..].iter().map(size).sum::<usize>();
        }
        assert!(written.abs_diff(OF_RUNNABLE.burst + 198 * OF_RUNNABLE.per_second) < 128 << 10);
    }
}
