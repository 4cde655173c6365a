//! A job that uses the `collective` crate goes on on other hosts. Its ranks are this test binary.

use std::time::Duration;

use collective::{Context, Op, Options};
use testkit::{Site, timeout};

use crate::stop;

const AS_RANK: &str = "RANKRUN_TEST_AS_RANK";

/// Sums, and checks each sum, until rank 0 finds the file `enough`. Only then do opposite corners of a lazy
/// mesh first talk, at addresses that they learned on the old hosts.
fn rank() {
    let options = Options { timeout: timeout(), ..Options::default() };
    let world = Context::from_env_with(options.clone()).unwrap();
    let lazy = Context::from_env_with(Options { lazy: true, ..options }).unwrap();
    let (rank, size, background) = (world.rank(), world.size(), world.duplicate().unwrap());
    assert_eq!((size, world.hosts()), (6, 2));
    let sum = move |context: &Context, step: u64| {
        let count = [1, 1000, 100_000][step as usize % 3];
        let mut data = Vec::from_iter((0..count).map(|index| step + index + rank as u64));
        context.allreduce(&mut data, Op::Sum)?;
        assert!((0..).zip(data).all(|(index, sum)| sum == 6 * (step + index) + 15), "step {step}");
        Ok(())
    };
    let mut is_enough = [0u8];
    for step in 0.. {
        let request = background.start(move |context| sum(context, step + 1)).unwrap();
        sum(&world, step).unwrap();
        is_enough[0] = std::path::Path::new("enough").exists().into();
        world.broadcast(&mut is_enough, 0).unwrap();
        request.wait().unwrap();
        if is_enough == [1] {
            break;
        } else if rank == 0 {
            println!("\nstep {step}");
            // Leaves the cores to other tests.
            std::thread::sleep(Duration::from_millis(2));
        }
    }
    let mut all = [0u8; 6];
    lazy.alltoall(&[rank as u8; 6], &mut all).unwrap();
    assert_eq!(all, [0, 1, 2, 3, 4, 5]);
    sum(&world.duplicate().unwrap(), 2).unwrap();
    println!("\nrank {rank} is done");
}

#[test]
fn collectives_over_both_transports_outlive_their_hosts() {
    if std::env::var_os(AS_RANK).is_some() {
        return rank();
    }
    let Some(site) = Site::cluster(4).map(Site::unprivileged) else { return };
    let mut install = std::process::Command::new("install");
    assert!(
        install.arg(std::env::current_exe().unwrap()).arg(site.path("ranks")).status().unwrap().success()
    );
    let test = std::thread::current().name().unwrap().to_owned();
    let command =
        format!("-H node[1-2]:3 --checkpoint-dir snaps -x {AS_RANK}=1 ./ranks --exact {test} --nocapture");
    let mut job = site.rankrun(&command).start();
    job.await_lines("step ", 10);
    let mut output = stop(job).stdout().into_owned();
    site.testbed("crash node1");
    site.testbed("crash node2");

    let mut job = site.rankrun("restart snaps -H node[3-4]").start();
    job.await_lines("step ", 10);
    output += &stop(job).stdout();
    site.write("enough", "");
    output += &site.rankrun("restart snaps -H node4").run().assert_ok().stdout();

    let steps: Vec<usize> =
        output.lines().filter_map(|line| line.strip_prefix("step ")?.parse().ok()).collect();
    assert_eq!(steps, Vec::from_iter(0..steps.len()));
    assert_eq!(output.matches(" is done").count(), 6, "{output}");
    site.assert_nothing_left();
}
