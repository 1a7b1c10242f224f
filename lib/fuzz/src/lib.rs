//! A seeded mutation fuzzer. Each test that uses it has a name that starts with `fuzz_`.
//!
//! `HEARTH_FUZZ_CASES` and `HEARTH_FUZZ_SEED` make a run longer, or another. It does not see coverage: it
//! goes deeper by keeping the inputs that a parser accepts. `./dev fuzz` runs the same tests under libFuzzer,
//! which does see coverage.
#![allow(unexpected_cfgs, reason = "`rustc.sh` sets `fuzzing`")]

#[cfg(any(fuzzing, clippy))]
mod guided;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

const CASES: u64 = 2000;
const MAX_KEPT: usize = 256;
const MAX_BYTES: usize = 64 << 10;

/// What parsers stumble over: edges of numbers and lengths, delimiters, and characters of several bytes.
const WORDS: &str = "0|-1|255|256|65536|4294967296|9223372036854775807|18446744073709551616|1e999|.5|0x|\"|'|\"\"\"|\\|\\u0000|\
    [|]|[[|{|}|(|)|,|=|!=|:|::|.|..|/|#|%|@| |\t|\n|\r\n|\0|\u{7f}|\u{1b}[2J|é|ß|İ|\u{202e}|\u{feff}|\u{10ffff}|true|null|[]|{}";
const LENGTHS: [&[u8]; 7] =
    [&[0], &[0x7f], &[0x80], &[0xff], &[0xff; 4], &[0x84, 0xff, 0xff, 0xff, 0xff], &[0xff; 8]];

thread_local! {
    /// Each test has a thread of its own.
    static HAS_FUZZED: Cell<bool> = const { Cell::new(false) };
}

/// Gives `parse` the samples, which it must accept, and then damaged copies. It returns whether it accepts
/// an input, and panics over whatever is wrong.
///
/// A test calls this only once, because under libFuzzer the call never returns.
#[track_caller]
pub fn fuzz(samples: &[impl AsRef<[u8]>], parse: impl Fn(&[u8]) -> bool) {
    assert!(!HAS_FUZZED.replace(true), "`./dev fuzz` would never get here; split this test");
    let number = |name| std::env::var(name).ok().and_then(|number| number.parse().ok());
    let mut random = Rng::with_seed(number("HEARTH_FUZZ_SEED").unwrap_or(1));
    let mut kept: Vec<Vec<u8>> = samples.iter().map(|sample| sample.as_ref().into()).collect();
    for sample in &kept {
        assert!(parse(sample), "a sample is refused: {}", sample.escape_ascii());
    }
    let words: Vec<_> = WORDS.split('|').map(str::as_bytes).chain(LENGTHS).collect();
    #[cfg(any(fuzzing, clippy))]
    if let Ok(dir) = std::env::var("HEARTH_FUZZ_DIR") {
        guided::run(&dir, &kept, &words, &parse).expect("cannot write to HEARTH_FUZZ_DIR");
        return;
    }
    for _ in 0..number("HEARTH_FUZZ_CASES").unwrap_or(CASES) {
        let mut input = kept[random.usize(..kept.len())].clone();
        for _ in 0..1 << random.u8(..3) {
            let (other, word) =
                (&kept[random.usize(..kept.len())], words[random.usize(..words.len())]);
            mutate(&mut input, other, word, &mut random);
        }
        let Ok(is_accepted) = catch_unwind(AssertUnwindSafe(|| parse(&input))) else {
            panic!("the input was b\"{}\"", input.escape_ascii());
        };
        match is_accepted {
            true if kept.len() < samples.len() + MAX_KEPT => kept.push(input),
            true => kept[samples.len() + random.usize(..MAX_KEPT)] = input,
            false => {}
        }
    }
}

fn mutate(input: &mut Vec<u8>, other: &[u8], word: &[u8], random: &mut Rng) {
    let mut span = |bytes: &[u8]| {
        let (start, longest) = (random.usize(..=bytes.len()), 1 << random.u8(..8));
        start..bytes.len().min(start + random.usize(..=longest))
    };
    let (here, there) = (span(input), &other[span(other)]);
    let overwritten = |length: usize| here.start..input.len().min(here.start + length);
    let (range, new) = match random.u8(..16) {
        0..3 => (overwritten(1), vec![input.get(here.start).unwrap_or(&0) ^ 1 << random.u8(..8)]),
        3..5 => (overwritten(1), vec![random.u8(..)]),
        5..7 => (overwritten(word.len()), word.into()),
        7..9 => (overwritten(0), word.into()),
        9 => (here, word.into()),
        10..12 => (here, Vec::new()),
        12 => (overwritten(0), there.into()),
        13 => (here, there.into()),
        14 => {
            (overwritten(0), if random.bool() { word } else { there }.repeat(1 << random.u8(..10)))
        }
        _ => (here.start..input.len(), Vec::new()),
    };
    input.splice(range, new);
    input.truncate(MAX_BYTES);
}

#[cfg(test)]
mod tests {
    #[test]
    #[should_panic(expected = "the input was")]
    fn it_finds_a_cut_through_a_character() {
        super::fuzz(&["abcdefgh"], |bytes| {
            str::from_utf8(bytes).is_ok_and(|text| text.len() > 4 && !text[..4].is_empty())
        });
    }

    #[test]
    #[should_panic(expected = "split this test")]
    fn a_second_call_in_one_test_is_refused() {
        super::fuzz(&["a"], |_| true);
        super::fuzz(&["b"], |_| true);
    }
}
