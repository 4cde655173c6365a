//! Keeps numbered messages in flight around a ring, until rank 0 finds a file called `stop`.
//!
//! A message is received `LAG` steps after it was sent, so at any safe point some are unread, and some wait for credit.
//! One that is lost, repeated or out of order fails the rank. Every tenth step has a broadcast and a fence.

use client::{HookError, Job};

const LAG: u64 = 8;
static BALLAST: [u8; 200 << 10] = [7; 200 << 10];

fn main() -> Result<(), HookError> {
    let job = Job::current()?;
    let (rank, size) = (job.rank(), job.size());
    let (mut step, mut end) = (0, u64::MAX);
    if let Some(saved) = job.restored_from() {
        let text = std::fs::read_to_string(saved.join("deep/down/state"))?;
        let (first, second) = text.split_once(' ').ok_or("bad state")?;
        (step, end) = (first.parse()?, second.parse()?);
        assert_eq!(std::fs::read_to_string(saved.join("link"))?, text);
    }
    let mut sending = None;
    while step < end {
        if rank == 0 && end == u64::MAX && std::fs::exists("stop")? {
            end = step + (LAG + 1) * u64::from(size) + 1;
        }
        if step + LAG < end {
            let parts: [&[u8]; 3] = [&step.to_le_bytes(), &end.to_le_bytes(), &BALLAST];
            sending = Some(job.start_send((rank + 1) % size, 1, &parts)?);
        }
        if step >= LAG {
            let data = job.recv(1, (rank + size - 1) % size, None)?.data;
            assert_eq!(
                (u64::from_le_bytes(data[..8].try_into()?), data.len()),
                (step - LAG, 16 + BALLAST.len())
            );
            end = end.min(u64::from_le_bytes(data[8..16].try_into()?));
        }
        match (step % 10, rank) {
            (0, 0) => job.broadcast(2, &step.to_le_bytes())?,
            (9, 1..) => assert_eq!(job.recv(2, None, None)?.data[..], (step - 9).to_le_bytes()),
            (5, _) => {
                job.put("step", &step.to_le_bytes())?;
                job.fence(None, step % 20 == 5, None)?;
                let seen = u64::from_le_bytes(job.get((rank + 1) % size, "step", None)?[..].try_into()?);
                assert!(seen == step || seen == step + 10, "{seen} at {step}");
            }
            _ => {}
        }
        step += 1;
        if rank == 0 && step % 20 == 0 {
            println!("life {} on {}", job.restarts(), job.hosts().join(","));
        }
        job.safe_point_saving(|directory| {
            std::fs::create_dir_all(directory.join("deep/down"))?;
            std::os::unix::fs::symlink("deep/down/state", directory.join("link"))?;
            Ok(std::fs::write(directory.join("deep/down/state"), format!("{step} {end}"))?)
        })?;
    }
    sending.map_or(Ok(()), |last| last.wait(None))?;
    job.fence(None, false, None)?;
    assert!(job.start_recv(1, None)?.test()?.is_none());
    println!("rank {rank} got every message once");
    Ok(())
}
