//! In place of the example's main.rs. For each fresh stamp on standard input, it prints the
//! nanoseconds of a call, of a stamp in a batch, and of reading the clock.

mod phcsync;

use std::time::{Instant, SystemTime};

const CALLS: u64 = 20_000;
const BATCH: u64 = 1_000;

fn each(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_nanos() as f64 / CALLS as f64
}

fn main() {
    let clock = phcsync::Clock::open("sim").unwrap();
    let mut times = phcsync::Times::default();
    for line in std::io::stdin().lines() {
        let first: u64 = line.unwrap().parse().unwrap();
        let stamps: Vec<u64> = (first..first + BATCH).collect();
        let singly = each(|| {
            for stamp in first..first + CALLS {
                assert!(clock.convert(stamp).unwrap().time_ns > 0);
            }
        });
        let batched = each(|| {
            for _ in 0..CALLS / BATCH {
                assert_eq!(clock.convert_many(&stamps, &mut times), 0);
            }
        });
        let now = each(|| {
            for _ in 0..CALLS {
                assert!(SystemTime::now() > SystemTime::UNIX_EPOCH);
            }
        });
        println!("{singly} {batched} {now}");
    }
}
