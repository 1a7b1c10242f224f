//! The faults that make a member wrong: its disk or its clock no longer says what it said before.

use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use fastrand::Rng;
use hearth_launcher::Stop;

use crate::clock::{LONGEST_JUMP, SHORTEST_JUMP};
use crate::faults::Fault;
use crate::flip::Flip;
use crate::history::lock;
use crate::minority::{self, Aftermath};
use crate::pause;
use crate::world::Host;

/// How long a fault waits until the cluster can spare a member. Then another is tried in its place.
const WAIT: Duration = Duration::from_secs(2);

/// A member that counts as harmed, and that no other fault is at.
struct Victim<'a> {
    index: usize,
    host: &'a Host,
    turns: [MutexGuard<'a, ()>; 2],
}

impl<'a> Fault<'a> {
    pub fn cut_power(&self, random: &mut Rng) -> anyhow::Result<bool> {
        let Some(victim) = self.choose_victim(random, false) else { return Ok(false) };
        self.world.cut_power(std::slice::from_ref(victim.host))?;
        self.boot_later(victim, "", Aftermath::new(None))
    }

    /// `part` is a directory of the state, or empty for all of it.
    pub fn put_back(&self, random: &mut Rng, part: &str) -> anyhow::Result<bool> {
        let Some(victim) = self.choose_victim(random, true) else { return Ok(false) };
        let (host, mut aftermath) = (victim.host, Aftermath::new(None));
        // The node may have had one rotation to catch up with, and another may have been about to begin.
        let kept = hearth_pki::ClusterUnlockKey::MAX_EARLIER - 2;
        let too_old = lock(&self.world.new_keys).iter().nth_back(kept).copied();
        let Some(snapshot) =
            host.snapshots.choose(part, too_old.filter(|_| part.is_empty()), random)
        else {
            self.world.minority.end(victim.index, aftermath);
            return Ok(false);
        };
        self.world.stop(host, Stop::AtOnce)?;
        snapshot.put_back(&host.machine.state_dir(), part)?;
        lock(&self.world.new_keys).extend(part.is_empty().then(|| self.world.history.now()));
        // Nothing on such a disk says that the cluster has grown, so it rightly serves until it is told.
        if snapshot.is_alone && part.is_empty() {
            aftermath.hide(host)?;
        }
        let when = match (snapshot.is_alone, snapshot.taken) {
            (true, _) => "when it was alone".into(),
            (false, 0) => "before the first fault".into(),
            (false, line) => format!("line {line}"),
        };
        self.boot_later(victim, &format!(", to {when}"), aftermath)
    }

    pub fn flip(&self, random: &mut Rng, flip: Flip) -> anyhow::Result<bool> {
        let Some(victim) = self.choose_victim(random, false) else { return Ok(false) };
        self.world.stop(victim.host, if random.bool() { Stop::Gently } else { Stop::AtOnce })?;
        let Some(damage) = flip(&victim.host.machine.state_dir(), random) else {
            victim.host.start()?;
            self.world.minority.end(victim.index, Aftermath::new(None));
            return Ok(false);
        };
        self.boot_later(victim, &format!(": {}", damage.place), Aftermath::new(Some(damage)))
    }

    /// `sign` is 1 for forwards. One time in three the member also boots with the wrong time.
    pub fn jump_clock(&self, random: &mut Rng, sign: i64) -> anyhow::Result<bool> {
        let Some(Victim { index, host, turns }) = self.choose_victim(random, false) else {
            return Ok(false);
        };
        let clock = host.clock.as_ref().context("the machines have no clocks of their own")?;
        // Minutes are as likely as hours, and as years.
        let factor = LONGEST_JUMP.div_duration_f64(SHORTEST_JUMP).powf(random.f64());
        let (jump, reboots) = (SHORTEST_JUMP.mul_f64(factor).as_secs(), random.u8(..3) == 0);
        let detail = format!(
            "{}, by {}{}",
            host.name(),
            hearth_model::format_duration(Duration::from_secs(jump)),
            if reboots { ", which reboots" } else { "" }
        );
        self.note(&detail);
        clock.set(sign * i64::try_from(jump)?)?;
        if reboots {
            self.world.stop(host, Stop::AtOnce)?;
            host.start()?;
        }
        // Other faults may come on top of a wrong clock.
        drop(turns);
        self.heal_later(&detail, || clock.set(0))?;
        self.world.minority.end(index, Aftermath::new(None));
        Ok(true)
    }

    fn boot_later(&self, victim: Victim, what: &str, aftermath: Aftermath) -> anyhow::Result<bool> {
        self.last(&format!("{}{what}", victim.host.name()), || victim.host.start())?;
        self.world.minority.end(victim.index, aftermath);
        Ok(true)
    }

    fn choose_victim(&self, random: &mut Rng, is_put_back: bool) -> Option<Victim<'a>> {
        let (world, start) = (self.world, Instant::now());
        loop {
            let voters = world.status().map(|status| minority::voters(world, &status));
            let voters = voters.unwrap_or_default();
            let mut order: Vec<_> = voters.keys().copied().collect();
            random.shuffle(&mut order);
            // Only the first member has ever been alone.
            if is_put_back && random.u8(..3) == 0 {
                order.sort_by_key(|index| *index != 0);
            }
            let victim = order.into_iter().find_map(|index| {
                let host = &world.hosts[index];
                let turns = [host.contents.try_lock().ok()?, host.processes.try_lock().ok()?];
                let voters = minority::beside(world, &voters, index);
                let is_admitted = world.minority.admit(&voters, index, self.kind, is_put_back);
                is_admitted.then_some(Victim { index, host, turns })
            });
            if victim.is_some() || start.elapsed() > WAIT {
                return victim;
            }
            pause(400);
        }
    }
}
