//! Ranks that make different calls, or none.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};

use rankrun_collective::{Algorithm, Context, Error, Interrupt, Op, Options, Result};

use crate::{BRIEF, ONE_HOST, PAIRS, assert_sums, job, job_with, options};

type Call = fn(&Context) -> Result<()>;

const SUM: Call = |context| context.allreduce(&mut [1f32; 4], Op::Sum);

/// Has each rank in turn be the odd one. All must fail in that very call, and name it.
fn assert_noticed(usual: Call, odd: Call, words: &str) {
    for (size, culprit) in [(2, 0), (4, 3), (5, 0), (5, 2)] {
        job(size, PAIRS, |context| {
            usual(&context).unwrap();
            let error = if context.rank() == culprit { odd(&context) } else { usual(&context) }.unwrap_err();
            let is_right = matches!(error, Error::Disagreement { .. }) && error.ranks().contains(&culprit);
            assert!(
                is_right && error.to_string().contains(words),
                "{context:?}, odd rank {culprit}: {error}"
            );
            assert_eq!(context.barrier(), Err(error));
        });
    }
}

#[test]
fn another_type_operation_or_size_fails_every_rank() {
    assert_noticed(SUM, |context| context.allreduce(&mut [1i32; 4], Op::Sum), "4 x int32");
    assert_noticed(SUM, |context| context.allreduce(&mut [1f32; 4], Op::Max), "allreduce(max, 4 x float32)");
    assert_noticed(SUM, |context| context.allreduce(&mut [0f32; 0], Op::Sum), "0 x float32");
    assert_noticed(SUM, |context| context.allreduce(&mut vec![1f32; 1 << 20], Op::Sum), "1048576 x float32");
}

#[test]
fn another_collective_or_algorithm_fails_every_rank() {
    assert_noticed(SUM, Context::barrier, "called barrier");
    assert_noticed(SUM, |context| context.duplicate().map(drop), "called duplicate");
    assert_noticed(SUM, |context| context.allreduce_with(&mut [1f32; 4], Op::Sum, Algorithm::Ring), "ring");
}

#[test]
fn another_root_fails_every_rank_even_if_nobody_sends() {
    assert_noticed(
        |context| context.broadcast(&mut [1u8], 0),
        |context| context.broadcast(&mut [1u8], 1),
        "root 1",
    );
    assert_noticed(
        |context| context.reduce(&mut [1u8], Op::Sum, 1),
        |context| context.reduce(&mut [1u8], Op::Sum, 0),
        "root 0",
    );
}

#[test]
fn counts_that_only_one_pair_can_compare_fail_every_rank() {
    job(4, PAIRS, |context| {
        let sent = [1, 1, 1, if context.rank() == 1 { 2 } else { 1 }];
        let error =
            context.alltoallv(&vec![0u16; sent.iter().sum()], &sent, &mut [0u16; 4], &[1; 4]).unwrap_err();
        assert!(error.to_string().contains("rank 1 sent 4 bytes, but rank 3 expected 2 bytes"), "{error}");
    });
}

#[test]
fn arguments_that_all_ranks_get_wrong_leave_the_context_usable() {
    let calls: [(Call, &str); 6] = [
        (|context| context.allreduce(&mut [1f32], Op::BitOr), "is for integers"),
        (|context| context.allreduce(&mut [1f32], Op::custom(u8::max)), "is for uint8"),
        (|context| context.broadcast(&mut [1u8], 3), "no rank 3"),
        (|context| context.allgather(&[1u8], &mut [0u8; 2]), "add up to 3"),
        (|context| context.allgatherv(&[1u8], &mut [0u8; 2], &[usize::MAX, 2, 1]), "add up to"),
        (|context| context.alltoall(&[1u8; 3], &mut [0i8; 3]), "must be 3 x uint8"),
    ];
    job(3, PAIRS, |context| {
        for (call, words) in calls {
            assert!(matches!(call(&context), Err(Error::Invalid(text)) if text.contains(words)), "{words}");
        }
        assert_sums(&context);
    });
}

#[test]
fn arguments_that_one_rank_gets_wrong_fail_the_others_too() {
    let errors =
        job(3, PAIRS, |context| context.broadcast(&mut [1u8], [0, 0, 9][context.rank()]).unwrap_err());
    assert!(matches!(errors[2], Error::Invalid(_)));
    assert!(
        errors[..2].iter().all(|error| error.to_string().contains("rank 2 called a collective with invalid"))
    );
}

#[test]
fn a_rank_that_stays_away_is_named_by_all_even_by_those_that_do_not_wait_for_it() {
    let over = Barrier::new(5);
    job(5, PAIRS, |context| {
        let result = (context.rank() != 3).then(|| SUM(&context.with_timeout(BRIEF)));
        over.wait();
        // The latecomer hears of it too.
        let error = result.unwrap_or_else(|| SUM(&context)).unwrap_err();
        assert!(matches!(error, Error::Timeout { .. }) && error.ranks().contains(&3), "{error}");
    });
}

#[test]
fn an_abort_from_another_thread_ends_every_ranks_wait_and_spares_other_contexts() {
    job(3, PAIRS, |context| {
        let doomed = context.duplicate().unwrap();
        let waiting = doomed.start(|doomed| {
            if doomed.rank() == 2 { doomed.recv(&mut [0u8], 0, 0).map(drop) } else { doomed.barrier() }
        });
        context.barrier().unwrap();
        if context.rank() == 1 {
            doomed.abort();
        }
        assert_eq!(waiting.unwrap().wait(), Err(Error::Aborted { rank: 1 }));
        assert_sums(&context);
    });
}

#[test]
fn an_interrupt_ends_a_collective_on_every_rank() {
    static IS_WANTED: AtomicBool = AtomicBool::new(false);
    let hook = Interrupt::new(|| IS_WANTED.load(Ordering::SeqCst));
    let options = |rank| Options { interrupt: (rank == 0).then(|| hook.clone()), ..options(0) };
    let errors = job_with(2, options, |context| match context.rank() {
        0 => {
            IS_WANTED.store(true, Ordering::SeqCst);
            context.barrier().unwrap_err()
        }
        _ => context.recv(&mut [0u8], 0, 0).unwrap_err(),
    });
    assert_eq!(errors, [Error::Interrupted, Error::Aborted { rank: 0 }]);
}

#[test]
fn a_custom_operation_that_panics_fails_every_rank() {
    let errors = job(2, ONE_HOST, |context| {
        let op = Op::custom(|_: u8, _| std::panic::resume_unwind(Box::new(())));
        context.reduce(&mut [1u8], op, 0).unwrap_err().to_string()
    });
    assert!(errors[0].contains("panicked") && errors[1].contains("rank 0 aborted"), "{errors:?}");
}
