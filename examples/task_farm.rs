//! A task farm that outlives its workers. Rank 0 deals out ranges of numbers, and the others count the primes in them.
//!
//! ```text
//! rankrun -n 4 --keep-going task_farm [TASKS]
//! ```
//!
//! Kill a worker, or its host: its task goes to another, and the total is the same.

use std::collections::{BTreeMap, VecDeque};

use client::{Error, Job};

const TASK: u32 = 1;
const RESULT: u32 = 2;
const NUMBERS_PER_TASK: u64 = 10_000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let job = Job::current()?;
    let tasks = std::env::args().nth(1).map_or(Ok(1000), |text| text.parse())?;
    Ok(if job.rank() == 0 { deal(job, tasks) } else { work(job) }?)
}

fn deal(job: &Job, tasks: u64) -> client::Result<()> {
    job.on_loss(|loss| eprintln!("{loss}"))?;
    let (mut open, mut idle) = (VecDeque::from_iter(0..tasks), Vec::from_iter(1..job.size()));
    let (mut dealt, mut primes, mut done) = (BTreeMap::new(), 0, 0);
    while done < tasks {
        while let Some(&task) = open.front()
            && let Some(worker) = idle.pop()
        {
            match job.send_value(worker, TASK, &Some(task)) {
                Err(Error::Dead { .. }) => continue,
                outcome => outcome?,
            }
            open.pop_front();
            dealt.insert(worker, task);
        }
        primes += if dealt.is_empty() {
            // No worker is left, or there never was one.
            open.pop_front().map_or(0, count_primes)
        } else {
            match job.recv(RESULT, None, None) {
                Ok(result) => {
                    dealt.remove(&result.source);
                    idle.push(result.source);
                    result.value::<u64>()?
                }
                Err(Error::Dead { rank, .. }) => {
                    open.extend(dealt.remove(&rank));
                    continue;
                }
                Err(error) => return Err(error),
            }
        };
        done += 1;
        if done % 100 == 0 {
            println!("{done} tasks done");
        }
    }
    println!("{primes} primes below {}", tasks * NUMBERS_PER_TASK);
    // Those that have died since need no word.
    idle.into_iter().for_each(|worker| _ = job.send_value(worker, TASK, &None::<u64>));
    Ok(())
}

fn work(job: &Job) -> client::Result<()> {
    while let Some(task) = job.recv(TASK, 0, None)?.value()? {
        job.send_value(0, RESULT, &count_primes(task))?;
    }
    Ok(())
}

fn count_primes(task: u64) -> u64 {
    let is_prime = |&n: &u64| n > 1 && (2..=n.isqrt()).all(|divisor| n % divisor != 0);
    (task * NUMBERS_PER_TASK..(task + 1) * NUMBERS_PER_TASK).filter(is_prime).count() as u64
}
