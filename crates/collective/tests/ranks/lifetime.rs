//! Contexts made from others, and work in the background.

use std::sync::Barrier;

use rankrun_collective::{Error, Op};

use crate::{ONE_HOST, PAIRS, SCATTERED, assert_sums, job, threads};

#[test]
fn a_split_orders_by_key_knows_its_hosts_and_outlives_its_parent() {
    job(7, PAIRS, |world| {
        let rank = world.rank();
        let part = world.split((rank != 6).then_some(rank as i64 / 3), -(rank as i64)).unwrap();
        assert_eq!((world.hosts(), world.is_local(rank ^ 1)), (4, rank != 6));
        drop(world);
        let Some(part) = part else { return assert_eq!(rank, 6) };
        let mut members = [0u8; 3];
        part.allgather(&[rank as u8], &mut members).unwrap();
        assert_eq!((members, part.hosts()), (if rank < 3 { [2, 1, 0] } else { [5, 4, 3] }, 2));
        assert_sums(&part.split(Some(part.rank() as i64 % 2), 0).unwrap().unwrap().duplicate().unwrap());
    });
}

#[test]
fn an_error_names_the_rank_as_its_own_context_counts() {
    job(3, PAIRS, |world| {
        let reversed = world.split(Some(0), -(world.rank() as i64)).unwrap().unwrap();
        if world.rank() != 2 {
            let error = reversed.barrier().unwrap_err();
            assert!(matches!(error, Error::Lost { rank: 0, .. }), "{error}");
        }
    });
}

#[test]
fn contexts_keep_their_tags_apart() {
    job(2, ONE_HOST, |first| {
        let (second, other, mut word) = (first.duplicate().unwrap(), 1 - first.rank(), [0u8]);
        first.send(&[1u8], other, 0).unwrap();
        second.send(&[2u8], other, 0).unwrap();
        for (context, wanted) in [(second, 2), (first, 1)] {
            context.recv(&mut word, other, 0).unwrap();
            assert_eq!(word, [wanted]);
        }
    });
}

#[test]
fn threads_use_different_contexts_at_once() {
    for layout in [ONE_HOST, SCATTERED] {
        job(4, layout, |world| {
            let contexts = [(); 3].map(|()| world.duplicate().unwrap());
            threads(3, |index| {
                for round in 0..40 {
                    let mut data = vec![(index + round) as u32; [1, 3000, 70_000][(index + round) % 3]];
                    contexts[index].allreduce(&mut data, Op::Sum).unwrap();
                    assert!(data.iter().all(|&sum| sum as usize == 4 * (index + round)));
                }
                assert_sums(&contexts[index].duplicate().unwrap());
            });
        });
    }
}

#[test]
fn requests_run_in_their_order_and_before_a_later_blocking_call() {
    job(3, PAIRS, |context| {
        let start = |count| {
            let mut data = vec![1u16; count];
            context.start(move |context| context.allreduce(&mut data, Op::Sum).map(|()| data)).unwrap()
        };
        let requests = [100_000, 1, 500].map(start);
        assert_sums(&context);
        assert!(requests.iter().all(|request| request.test()));
        assert_eq!(
            requests.map(|request| request.wait().unwrap()),
            [100_000, 1, 500].map(|count| vec![3; count])
        );
    });
}

#[test]
fn a_request_advances_while_its_owner_does_something_else() {
    let meanwhile = Barrier::new(2);
    job(2, ONE_HOST, |context| {
        let work =
            |context: &rankrun_collective::Context| context.allreduce(&mut vec![1u8; 1 << 20], Op::Sum);
        if context.rank() == 0 {
            let request = context.start(work).unwrap();
            assert_eq!(request.wait_for(std::time::Duration::ZERO), Ok(false));
            meanwhile.wait();
            meanwhile.wait();
            assert_eq!(request.wait(), Ok(()));
        } else {
            meanwhile.wait();
            work(&context).unwrap();
            meanwhile.wait();
        }
    });
}

#[test]
fn a_request_may_use_a_handle_of_its_own_and_its_panic_fails_the_other_ranks() {
    job(2, ONE_HOST, |context| {
        let own = context.clone();
        assert_eq!(context.start(move |_| own.barrier()).unwrap().wait(), Ok(()));
        if context.rank() == 0 {
            assert_eq!(context.barrier(), Err(Error::Aborted { rank: 1 }));
        } else {
            let request = context.start::<()>(|_| std::panic::resume_unwind(Box::new(()))).unwrap();
            assert!(std::thread::spawn(|| request.wait()).join().is_err());
        }
    });
}
