//! A program with a connection that a restart resets, and the hooks that carry it across all the same.
//!
//! ```text
//! rankrun -n 4 --checkpoint-dir snaps redis_primes redis://HOST STEPS [--no-hooks]
//! ```
//!
//! Each rank counts primes and leaves the counts in Redis. Redis does not go back with the job, so a step writes only
//! what may safely be written twice.

use std::sync::{Arc, Mutex};

use client::{HookError, Job, Sequel};
use redis::Commands;

const NUMBERS_PER_STEP: u64 = 10_000;

fn main() -> Result<(), HookError> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [url, steps, options @ ..] = &arguments[..] else {
        return Err("usage: redis_primes URL STEPS".into());
    };
    let (job, server, steps) = (Job::current()?, redis::Client::open(&**url)?, steps.parse::<u64>()?);
    let connection = Arc::new(Mutex::new(Some(server.get_connection()?)));

    if options != ["--no-hooks"] {
        let (closing, opening) = (connection.clone(), connection.clone());
        job.add_hooks(
            move || {
                closing.lock().unwrap().take();
                Ok(())
            },
            move |sequel| {
                if *sequel != Sequel::Stopping {
                    *opening.lock().unwrap() = Some(server.get_connection()?);
                }
                Ok(())
            },
        )?;
    }

    let key = format!("primes/{}", job.id());
    for step in 0..steps {
        let first = (step * u64::from(job.size()) + u64::from(job.rank())) * NUMBERS_PER_STEP;
        let is_prime = |&n: &u64| n > 1 && (2..=n.isqrt()).all(|divisor| n % divisor != 0);
        let count = (first..first + NUMBERS_PER_STEP).filter(is_prime).count();
        let () = connection.lock().unwrap().as_mut().ok_or("not connected")?.hset(&key, first, count)?;
        job.fence(None, false, None)?;
        if job.rank() == 0 && (step + 1) % 10 == 0 {
            println!("step {}", step + 1);
        }
        job.safe_point()?;
    }

    if job.rank() == 0 {
        let counts: Vec<u64> = connection.lock().unwrap().as_mut().ok_or("not connected")?.hvals(&key)?;
        println!("{} primes below {}", counts.iter().sum::<u64>(), counts.len() as u64 * NUMBERS_PER_STEP);
    }
    Ok(())
}
