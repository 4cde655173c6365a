//! Sends and receives.

use std::sync::Barrier;
use std::time::Duration;

use rankrun_collective::{Algorithm, Context, Delivery, Error, Op, Options, Source, limits};

use crate::{BRIEF, ONE_HOST, OWN_HOSTS, PAIRS, assert_sums, job, job_with, options};

/// More than a ring or a socket holds.
const LARGE: usize = 24 << 20;

fn over_both_transports(size: usize, rank: impl Fn(Context) + Sync) {
    job(size, ONE_HOST, &rank);
    job(size, OWN_HOSTS, &rank);
}

fn pattern(bytes: usize) -> Vec<u8> {
    let mut pattern = Vec::from_iter(0..251).repeat(bytes / 251 + 1);
    pattern.truncate(bytes);
    pattern
}

#[test]
fn messages_of_every_length_keep_their_order_within_a_tag_and_pass_other_tags() {
    let lengths = || (0..300).chain([4095, 32 << 10, (256 << 10) + 1]);
    over_both_transports(2, |context| {
        let mut buffer = vec![0u8; 1 << 20];
        for (tag, length) in
            [7, u64::MAX].into_iter().flat_map(|tag| lengths().map(move |length| (tag, length)))
        {
            if context.rank() == 0 {
                context.send(&pattern(length), 1, tag).unwrap();
            } else {
                let other_tag = if tag == 7 { u64::MAX } else { 7 };
                assert_eq!(context.recv(&mut buffer, 0, other_tag), Ok(Delivery { rank: 0, bytes: length }));
                assert!(buffer[..length] == pattern(length));
            }
        }
    });
}

#[test]
fn ranks_in_a_circle_may_all_send_before_they_receive() {
    let data = pattern(LARGE);
    over_both_transports(3, |context| {
        let mut buffer = vec![0u8; LARGE];
        context.send(&data, (context.rank() + 1) % 3, 0).unwrap();
        context.recv(&mut buffer, (context.rank() + 2) % 3, 0).unwrap();
        assert!(buffer == data);
    });
}

#[test]
fn a_receive_from_any_takes_only_from_those_it_names_and_outlives_senders_that_end() {
    for lazy in [false, true] {
        job_with(
            5,
            |rank| Options { lazy, ..options(PAIRS(rank)) },
            |context| {
                if context.rank() != 0 {
                    return context.send(&[context.rank() as u32], 0, 1).unwrap();
                }
                let mut senders = [Source::AnyOf(&[4, 2]), Source::AnyOf(&[4, 2]), Source::Any, Source::Any]
                    .map(|from| {
                        let mut word = [0u32];
                        assert_eq!(context.recv(&mut word, from, 1).unwrap().rank, word[0] as usize);
                        word[0]
                    });
                senders.chunks_mut(2).for_each(<[u32]>::sort);
                assert_eq!(senders, [2, 4, 1, 3]);
                assert!(matches!(context.recv(&mut [0u32], Source::Any, 1), Err(Error::Lost { .. })));
            },
        );
    }
}

#[test]
fn transfers_advance_while_their_owners_do_something_else_and_give_their_buffers_back() {
    let meanwhile = Barrier::new(2);
    over_both_transports(2, |context| {
        let mut buffer = if context.rank() == 0 { pattern(LARGE) } else { vec![0; LARGE] };
        for idler in [0, 1] {
            let transfer = if context.rank() == 0 {
                context.start_send(buffer, 1, 0)
            } else {
                context.start_recv(buffer, 0, 0)
            };
            let transfer = transfer.unwrap();
            if context.rank() == idler {
                meanwhile.wait();
            }
            assert_eq!(transfer.wait().unwrap().bytes, LARGE);
            if context.rank() != idler {
                meanwhile.wait();
            }
            assert!(transfer.test());
            buffer = transfer.into_buffer();
        }
        assert!(buffer == pattern(LARGE));
    });
}

#[test]
fn a_receive_that_times_out_or_is_cancelled_leaves_the_context_usable() {
    over_both_transports(2, |context| {
        let other = 1 - context.rank();
        let error = context.with_timeout(BRIEF).recv(&mut [0u8], other, 0).unwrap_err();
        assert!(matches!(&error, Error::Timeout { ranks, .. } if *ranks == [other]), "{error}");

        let transfer = context.start_recv([0u8], Source::Any, 0).unwrap();
        assert!(!transfer.test() && transfer.wait_for(Duration::ZERO).is_err());
        std::thread::scope(|scope| {
            scope.spawn(|| transfer.cancel());
            assert_eq!(transfer.wait(), Err(Error::Cancelled));
        });

        context.barrier().unwrap();
        let mut byte = [0u8];
        context.send(&[9u8], other, 0).unwrap();
        context.recv(&mut byte, other, 0).unwrap();
        assert_eq!(byte, [9]);
    });
}

#[test]
fn a_message_is_not_torn_when_either_end_gives_up_halfway() {
    let turn = Barrier::new(2);
    over_both_transports(2, |context| {
        if context.rank() == 0 {
            context.start_send(pattern(LARGE), 1, 0).unwrap().into_buffer().fill(0);
            turn.wait();
        } else {
            turn.wait();
            let mut transfer = context.start_recv(vec![0u8; LARGE], 0, 0).unwrap();
            transfer.test();
            transfer.cancel();
            if transfer.wait().is_err() {
                transfer = context.start_recv(vec![0u8; LARGE], 0, 0).unwrap();
            }
            assert!(transfer.wait().is_ok() && transfer.into_buffer() == pattern(LARGE));
        }
        assert_sums(&context);
    });
}

#[test]
fn a_message_that_is_too_long_is_an_error_and_the_next_one_arrives() {
    over_both_transports(2, |context| {
        let mut buffer = [0u8; 4];
        if context.rank() == 0 {
            return [1000, 3].into_iter().for_each(|length| context.send(&pattern(length), 1, 0).unwrap());
        }
        assert_eq!(
            context.recv(&mut buffer, 0, 0),
            Err(Error::TooLong { rank: 0, length: 1000, capacity: 4 })
        );
        assert_eq!((context.recv(&mut buffer, 0, 0).unwrap().bytes, buffer), (3, [0, 1, 2, 0]));
        assert!(matches!(context.send(&buffer, 1, 0), Err(Error::Invalid(_))));
    });
}

#[test]
fn beyond_the_backlog_messages_wait_at_their_sender_and_a_timeout_says_so() {
    for layout in [ONE_HOST, OWN_HOSTS] {
        let sent = Barrier::new(2);
        job_with(
            2,
            |rank| Options { backlog: 2500, ..options(layout(rank)) },
            |context| {
                let mut buffer = [0u8; 1000];
                if context.rank() == 0 {
                    (0..4).for_each(|tag| context.send(&[tag as u8; 1000], 1, tag).unwrap());
                    sent.wait();
                    return;
                }
                sent.wait();
                let error = context.with_timeout(BRIEF).recv(&mut buffer, 0, 3).unwrap_err();
                assert!(error.to_string().contains("backlog"), "{error}");
                for tag in [1, 3, 2, 0] {
                    context.recv(&mut buffer, 0, tag).unwrap();
                    assert_eq!(buffer, [tag as u8; 1000]);
                }
            },
        );
    }
}

#[test]
fn collectives_need_no_backlog() {
    job_with(
        3,
        |rank| Options { backlog: 0, ..options(rank) },
        |context| {
            let mut data = vec![1u64; LARGE / 8];
            context.allreduce_with(&mut data, Op::Sum, Algorithm::RecursiveDoubling).unwrap();
            assert!(data == vec![3; LARGE / 8]);
        },
    );
}

#[test]
fn transfers_beyond_the_limit_are_refused_until_some_are_dropped() {
    job(2, ONE_HOST, |context| {
        let start = || context.start_recv([0u8], 1 - context.rank(), 0);
        let mut transfers: Vec<_> =
            std::iter::repeat_with(start).map_while(Result::ok).take(1 << 20).collect();
        assert_eq!(transfers.len(), limits::MAX_TRANSFERS);
        transfers.clear();
        assert!(start().is_ok());
        assert_sums(&context);
    });
}
