//! In place of the example's main.rs. Each line is a round, with the nanoseconds that a stamp takes in
//! a poll of 16, alone, unchecked, in a batch of 16 and in one of 1,000; and those of reading the clock.

mod phcsync;

use std::time::{Instant, SystemTime};

const ROUNDS: usize = 301;
const CALLS: usize = 2_000;
const CLOCK_MONOTONIC_RAW: i32 = 4;

extern "C" {
    fn clock_gettime(id: i32, seconds_and_nanoseconds: *mut [i64; 2]) -> i32;
}

/// The simulated counter.
fn counter() -> u64 {
    let mut now = [0; 2];
    // SAFETY: a timespec is two 64-bit words on every target of the library.
    unsafe { clock_gettime(CLOCK_MONOTONIC_RAW, &mut now) };
    let raw_ns = (now[0] * 1_000_000_000 + now[1]) as u128;
    (raw_ns * 156_250 * 1_000_025_000 / 1_000_000_000_000_000) as u64 % (1 << 48)
}

fn each(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_nanos() as f64 / CALLS as f64
}

fn poll(stamps: &mut [u64], mut convert: impl FnMut(&[u64])) -> f64 {
    each(|| {
        for _ in 0..CALLS / stamps.len() {
            let oldest = counter() + 1 - stamps.len() as u64;
            for (stamp, value) in stamps.iter_mut().zip(oldest..) {
                // SAFETY: it is a reference. The write is volatile so that both runs make it.
                unsafe { std::ptr::write_volatile(stamp, value) };
            }
            convert(stamps);
        }
    })
}

/// The cost of converting polls of the counter's newest values, less that of taking them.
fn in_polls(size: usize, convert: impl FnMut(&[u64])) -> f64 {
    let mut stamps = vec![0; size];
    poll(&mut stamps, convert) - poll(&mut stamps, |_| ())
}

fn main() {
    let clock = phcsync::Clock::open("sim").unwrap();
    let mut times = phcsync::Times::default();
    let checked = |stamps: &[u64]| assert!(stamps.iter().all(|&s| clock.convert(s).is_ok()));
    let unchecked =
        |stamps: &[u64]| assert!(stamps.iter().all(|&s| clock.convert_unchecked(s).is_ok()));
    let mut batched = |stamps: &[u64]| assert_eq!(clock.convert_many(stamps, &mut times), 0);
    for _ in 0..ROUNDS {
        let now = each(|| {
            for _ in 0..CALLS {
                assert!(SystemTime::now() > SystemTime::UNIX_EPOCH);
            }
        });
        println!(
            "{} {} {} {} {} {now}",
            in_polls(16, checked),
            in_polls(1, checked),
            in_polls(16, unchecked),
            in_polls(16, &mut batched),
            in_polls(1000, &mut batched),
        );
    }
}
