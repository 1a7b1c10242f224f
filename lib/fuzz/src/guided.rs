//! Hands a test over to libFuzzer for one round. `guided.sh` builds the tests for this, and runs the rounds.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, fs, io, process, ptr, slice, thread};

const MAX_MEMORY_MIB: u32 = 2048;
/// An input that takes twice as long is always caught.
const MAX_INPUT_TIME: Duration = Duration::from_secs(10);

type Parse<'a> = &'a dyn Fn(&[u8]) -> bool;

thread_local! {
    /// Points to a [`Parse`]. libFuzzer's callback has no argument for one.
    static PARSE: Cell<*const ()> = const { Cell::new(ptr::null()) };
}

static HAS_ADVANCED: AtomicBool = AtomicBool::new(false);

#[expect(unsafe_code, reason = "libFuzzer has only a C interface")]
unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        arguments: *mut *const *const c_char,
        callback: unsafe extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

/// libFuzzer ends the process. The corpus is `dir/corpus`, and an input that fails is saved as `dir/failure`.
#[expect(unsafe_code, reason = "libFuzzer has only a C interface")]
pub(crate) fn run(dir: &str, samples: &[Vec<u8>], words: &[&[u8]], parse: Parse) -> io::Result<()> {
    fs::create_dir_all(format!("{dir}/corpus"))?;
    for (index, sample) in samples.iter().enumerate() {
        fs::write(format!("{dir}/corpus/sample-{index}"), sample)?;
    }
    fs::write(format!("{dir}/words"), dictionary(words))?;
    let arguments = [
        "hearth-fuzz".into(),
        format!("-max_total_time={}", env::var("HEARTH_FUZZ_SECONDS").unwrap_or_default()),
        format!("-max_len={}", crate::MAX_BYTES),
        format!("-rss_limit_mb={MAX_MEMORY_MIB}"),
        format!("-dict={dir}/words"),
        format!("-exact_artifact_path={dir}/failure"),
        "-timeout=0".into(),
        format!("{dir}/corpus"),
    ];
    let arguments = arguments.map(CString::new).into_iter().collect::<Result<Vec<_>, _>>()?;
    let pointers: Vec<_> = arguments.iter().map(|one| one.as_ptr()).chain([ptr::null()]).collect();
    let (mut count, mut list) = (arguments.len() as c_int, pointers.as_ptr());
    PARSE.set((&raw const parse).cast());
    thread::spawn(abort_when_stuck);
    // SAFETY: `list` has `count` C strings, which outlive the call. So does `parse`, and libFuzzer calls
    // `try_input` only on this thread.
    unsafe { LLVMFuzzerRunDriver(&raw mut count, &raw mut list, try_input) };
    Ok(())
}

/// # Safety
///
/// `data` has `length` bytes, and [`run`] is under way on this thread.
#[expect(unsafe_code, reason = "libFuzzer has only a C interface")]
unsafe extern "C" fn try_input(data: *const u8, length: usize) -> c_int {
    // SAFETY: libFuzzer allocates each input, even an empty one, and frees it after this call.
    let input = unsafe { slice::from_raw_parts(data, length) };
    // SAFETY: `run` has stored the address of its own argument, and has not returned.
    let parse = unsafe { *PARSE.get().cast::<Parse>() };
    if catch_unwind(AssertUnwindSafe(|| parse(input))).is_err() {
        // libFuzzer catches the signal, and saves the input.
        process::abort();
    }
    HAS_ADVANCED.store(true, Ordering::Relaxed);
    0
}

/// libFuzzer's own timeout does not work in a test: its alarm goes to the main thread, where it is ignored.
#[expect(clippy::print_stderr, reason = "it goes to the round's log")]
fn abort_when_stuck() {
    loop {
        thread::sleep(MAX_INPUT_TIME);
        if !HAS_ADVANCED.swap(false, Ordering::Relaxed) {
            eprintln!("one input has taken over {MAX_INPUT_TIME:?}");
            process::abort();
        }
    }
}

/// In the form that libFuzzer's `-dict` reads.
fn dictionary(words: &[&[u8]]) -> String {
    let line = |word: &&[u8]| {
        let bytes: Vec<_> = word.iter().map(|byte| format!("\\x{byte:02x}")).collect();
        format!("\"{}\"\n", bytes.concat())
    };
    words.iter().map(line).collect()
}
