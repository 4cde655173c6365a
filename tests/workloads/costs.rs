//! `costs safe-point` prints the nanoseconds of an idle safe point. `costs round-trip`, on two ranks, prints the
//! median microseconds of a round trip of 8 bytes, by the method of `pingpong.c`.

use std::time::Instant;

use client::Job;

const SAFE_POINTS: u32 = 10_000_000;
const ROUNDS: usize = 2000;

fn main() -> client::Result<()> {
    let job = Job::current()?;
    if std::env::args().any(|word| word == "safe-point") {
        job.on_save(|_| Ok(()))?;
        let began = Instant::now();
        (0..SAFE_POINTS).try_for_each(|_| job.safe_point().map(drop))?;
        println!("{:.2}", began.elapsed().as_secs_f64() * 1e9 / f64::from(SAFE_POINTS));
        return Ok(());
    }
    let (mut times, other) = (Vec::new(), 1 - job.rank());
    for _ in 0..ROUNDS {
        let began = Instant::now();
        if job.rank() == 0 {
            job.send(other, 1, &[0; 8])?;
            job.recv(1, other, None)?;
        } else {
            job.send(other, 1, &job.recv(1, other, None)?.data)?;
        }
        times.push(began.elapsed());
    }
    times.sort();
    if job.rank() == 0 {
        println!("{:.2}", times[ROUNDS / 2].as_secs_f64() * 1e6);
    }
    Ok(())
}
