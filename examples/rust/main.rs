//! convert CLOCK STAMP...: prints each stamp's time. One stamp takes one call, and several a batch.

mod phcsync;

use phcsync::{Clock, Times};

fn main() -> Result<(), String> {
    let mut arguments = std::env::args().skip(1);
    let name = arguments.next().unwrap_or_default();
    let stamps: Vec<u64> = arguments
        .map(|text| text.parse().map_err(|_| format!("{text} is not a stamp")))
        .collect::<Result<_, _>>()?;
    if stamps.is_empty() {
        return Err("usage: convert CLOCK STAMP...".into());
    }
    let clock = Clock::open(&name).map_err(|e| format!("can't open the clock {name}: {e}"))?;

    if let [stamp] = stamps[..] {
        match clock.convert(stamp) {
            Ok(t) => println!("{} +/- {} ns {}", t.time_ns, t.bound_ns, t.status),
            Err(status) => println!("no time: {status}"),
        }
        return Ok(());
    }
    let mut times = Times::default();
    clock.convert_many(&stamps, &mut times);
    for (i, status) in times.status.iter().enumerate() {
        if status.has_time() {
            println!("{} +/- {} ns {status}", times.time_ns[i], times.bound_ns[i]);
        } else {
            println!("no time: {status}");
        }
    }
    Ok(())
}
