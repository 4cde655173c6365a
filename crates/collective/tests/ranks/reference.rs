//! Every collective and algorithm against a plain reference. `RANKRUN_SEED` chooses other cases.
//!
//! All ranks draw the same numbers, so each knows what every other one has.

use std::fmt::Debug;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rankrun_collective::{Algorithm, ArrayMut, Context, DataType, Element, Op, Options, bf16, f16};

use crate::{Layout, ONE_HOST, OWN_HOSTS, PAIRS, SCATTERED, job, job_with, options};

/// Runs `check` for 1 to 9 ranks, on each layout, with full and lazy meshes and several bases.
fn for_all_jobs(check: impl Fn(&Context, &mut SmallRng) + Sync) {
    let seed: u64 = std::env::var("RANKRUN_SEED").map_or(0, |seed| seed.parse().unwrap());
    for size in 1..=9 {
        for (index, layout) in [ONE_HOST, OWN_HOSTS, PAIRS, SCATTERED].into_iter().enumerate() {
            let (lazy, base) = ((size + index) % 2 == 0, 2 + (size + index) % 3);
            let seed = seed << 8 | (4 * size + index) as u64;
            let options = |rank| Options { lazy, base, ..options(layout(rank)) };
            job_with(size, options, |context| check(&context, &mut SmallRng::seed_from_u64(seed)));
        }
    }
}

/// None, fewer than the ranks, about a cell, and either side of the sizes at which algorithms change.
fn awkward_count(random: &mut SmallRng) -> usize {
    let about = *[0, 1, 1, 3, 8, 20, 30, 251, 1024, 4096, 8192, 16384].choose(random).unwrap();
    (about + random.random_range(0..3usize)).saturating_sub(1)
}

fn input(rank: usize, count: usize) -> Vec<u32> {
    (0..count as u32)
        .map(|index| (index ^ (rank as u32) << 24).wrapping_mul(2_654_435_761) | 1 << 16)
        .collect()
}

/// Composes the maps x ↦ ax + b, with 16 bits for each of a and b. That associates, but does not commute.
fn compose(left: u32, right: u32) -> u32 {
    let [a, b, c, d] = [left >> 16, left, right >> 16, right].map(|half| half as u16);
    u32::from(a.wrapping_mul(c)) << 16 | u32::from(b.wrapping_mul(c).wrapping_add(d))
}

type Plain = fn(u32, u32) -> u32;

fn operations() -> [(Op, Plain); 2] {
    [(Op::Sum, u32::wrapping_add), (Op::custom(compose), compose)]
}

fn reduced(size: usize, count: usize, combine: Plain) -> Vec<u32> {
    let zip =
        |left: Vec<u32>, right: Vec<u32>| left.into_iter().zip(right).map(|(a, b)| combine(a, b)).collect();
    (0..size).map(|rank| input(rank, count)).reduce(zip).unwrap()
}

fn share<'a>(whole: &'a [u32], counts: &[usize], rank: usize) -> &'a [u32] {
    &whole[counts[..rank].iter().sum()..][..counts[rank]]
}

#[track_caller]
fn assert_same(found: &[u32], wanted: &[u32], context: &Context, case: impl Debug) {
    assert!(found == wanted, "{context:?} on {} hosts, {} elements: {case:?}", context.hosts(), wanted.len());
}

fn check_allreduce(context: &Context, algorithm: Algorithm, count: usize) {
    for (op, plain) in operations() {
        let mut data = input(context.rank(), count);
        context.allreduce_with(&mut data, op.clone(), algorithm).unwrap();
        assert_same(&data, &reduced(context.size(), count, plain), context, (algorithm, op));
    }
}

#[test]
fn every_allreduce_combines_in_the_order_of_ranks() {
    for_all_jobs(|context, random| {
        for &algorithm in Algorithm::ALL {
            check_allreduce(context, algorithm, awkward_count(random));
            check_allreduce(context, algorithm, awkward_count(random));
        }
    });
}

#[test]
fn arrays_longer_than_rings_pieces_and_segments_arrive_whole() {
    let jobs: [(usize, Layout, usize); 5] = [
        (2, ONE_HOST, 300_007),
        (3, ONE_HOST, 120_001),
        (2, OWN_HOSTS, 600_011),
        (3, PAIRS, 400_009),
        (4, PAIRS, 140_003),
    ];
    for (size, layout, count) in jobs {
        job(size, layout, |context| {
            let (mine, sum) = (input(context.rank(), count), reduced(size, count, u32::wrapping_add));
            for &algorithm in Algorithm::ALL {
                let mut data = mine.clone();
                context.allreduce_with(&mut data, Op::Sum, algorithm).unwrap();
                assert_same(&data, &sum, &context, algorithm);
            }
            let mut data = mine.clone();
            context.reduce(&mut data, Op::Sum, 1).unwrap();
            context.broadcast(&mut data, 1).unwrap();
            assert_same(&data, &sum, &context, "reduce and broadcast");
            let mut all = vec![0u32; size * count];
            context.allgather(&mine, &mut all).unwrap();
            assert_same(&all[(size - 1) * count..], &input(size - 1, count), &context, "allgather");
        });
    }
}

#[test]
fn reduce_and_reduce_scatter_combine_in_the_order_of_ranks() {
    for_all_jobs(|context, random| {
        let (rank, size) = (context.rank(), context.size());
        for (op, plain) in operations() {
            let (count, root) = (awkward_count(random), random.random_range(0..size));
            let mut data = input(rank, count);
            context.reduce(&mut data, op.clone(), root).unwrap();
            let wanted = if rank == root { reduced(size, count, plain) } else { input(rank, count) };
            assert_same(&data, &wanted, context, ("reduce", root, &op));

            let counts: Vec<_> = (0..size).map(|_| awkward_count(random) / 2).collect();
            let (total, mut mine) = (counts.iter().sum(), vec![0u32; counts[rank]]);
            context.reduce_scatterv(&input(rank, total), &mut mine, &counts, op.clone()).unwrap();
            assert_same(&mine, share(&reduced(size, total, plain), &counts, rank), context, (&counts, &op));

            let mut mine = [0u32; 3];
            context.reduce_scatter(&input(rank, 3 * size), &mut mine, op.clone()).unwrap();
            assert_same(&mine, &reduced(size, 3 * size, plain)[3 * rank..][..3], context, op);
        }
    });
}

#[test]
fn broadcast_gather_and_scatter_work_from_any_root() {
    for_all_jobs(|context, random| {
        let (rank, size) = (context.rank(), context.size());
        for root in [0, size - 1, random.random_range(0..size)] {
            let count = awkward_count(random);
            let mut data = input(rank, count);
            context.broadcast(&mut data, root).unwrap();
            assert_same(&data, &input(root, count), context, ("broadcast", root));

            let mut all = vec![0u32; if rank == root { size * count } else { 0 }];
            context.gather(&input(rank, count), &mut all, root).unwrap();
            if rank == root {
                assert_same(
                    &all,
                    &Vec::from_iter((0..size).flat_map(|rank| input(rank, count))),
                    context,
                    "gather",
                );
            }
            context.scatter(&all, &mut data, root).unwrap();
            assert_same(&data, &input(rank, count), context, ("scatter", root));
        }
    });
}

#[test]
fn allgather_and_alltoall_put_every_share_in_its_place() {
    for_all_jobs(|context, random| {
        let (rank, size, count) = (context.rank(), context.size(), awkward_count(random));
        let mut all = vec![0u32; size * count];
        context.allgather(&input(rank, count), &mut all).unwrap();
        assert_same(
            &all,
            &Vec::from_iter((0..size).flat_map(|rank| input(rank, count))),
            context,
            "allgather",
        );

        context.alltoall(&input(rank, size * count), &mut all).unwrap();
        let wanted = (0..size).flat_map(|from| input(from, (rank + 1) * count).split_off(rank * count));
        assert_same(&all, &Vec::from_iter(wanted), context, "alltoall");

        let table: Vec<Vec<_>> =
            (0..size).map(|_| (0..size).map(|_| awkward_count(random)).collect()).collect();
        let counts: Vec<_> = table.iter().map(|row| row[rank]).collect();
        let (row, mut output) =
            (|from: usize| input(from, table[from].iter().sum()), vec![0u32; counts.iter().sum()]);
        context.alltoallv(&row(rank), &table[rank], &mut output, &counts).unwrap();
        let wanted = (0..size).flat_map(|from| share(&row(from), &table[from], rank).to_vec());
        assert_same(&output, &Vec::from_iter(wanted), context, &table);

        let mut all = vec![0u32; table[0].iter().sum()];
        context.allgatherv(&input(rank, table[0][rank]), &mut all, &table[0]).unwrap();
        assert_same(
            &all,
            &Vec::from_iter((0..size).flat_map(|rank| input(rank, table[0][rank]))),
            context,
            &table[0],
        );
    });
}

#[test]
fn no_rank_leaves_a_barrier_before_all_have_entered() {
    use std::sync::atomic::{AtomicUsize, Ordering};
    for size in 1..=9 {
        let entered = AtomicUsize::new(0);
        job(size, PAIRS, |context| {
            for round in 1..=5 {
                entered.fetch_add(1, Ordering::SeqCst);
                context.barrier().unwrap();
                assert!(entered.load(Ordering::SeqCst) >= round * size);
            }
        });
    }
}

/// Three ranks have small integers, which every type holds exactly. `from` wraps them where it is unsigned.
fn check_type<T: Element + PartialEq + Debug>(context: &Context, from: fn(i32) -> T) {
    let is_float = [DataType::F16, DataType::Bf16, DataType::F32, DataType::F64].contains(&T::DATA_TYPE);
    let offset = if T::DATA_TYPE.to_string().starts_with('u') { 1 } else { -4 };
    let value = |rank: usize, index: usize| (index / (1 + 2 * rank) % 5) as i32 + offset + rank as i32;
    type Fold = fn(i32, i32) -> i32;
    let folds: [(&str, Fold); 8] = [
        ("sum", |a, b| a + b),
        ("product", |a, b| a * b),
        ("min", i32::min),
        ("max", i32::max),
        ("average", |a, b| a + b),
        ("and", |a, b| a & b),
        ("or", |a, b| a | b),
        ("xor", |a, b| a ^ b),
    ];
    for (name, fold) in folds.into_iter().take(if is_float { 5 } else { 8 }) {
        // Averages of floats must come out whole.
        let (scale, divisor) = if name == "average" { (if is_float { 3 } else { 1 }, 3) } else { (1, 1) };
        let mut data: Vec<_> = (0..301).map(|index| from(scale * value(context.rank(), index))).collect();
        context.allreduce(&mut data, name.parse().unwrap()).unwrap();
        let wanted =
            |index| from((0..3).map(|rank| scale * value(rank, index)).reduce(fold).unwrap() / divisor);
        assert_eq!(data, Vec::from_iter((0..301).map(wanted)), "{name} of {}", T::DATA_TYPE);
    }
}

#[test]
fn every_operation_works_on_every_type() {
    job(3, PAIRS, |context| {
        macro_rules! check {
            ($($primitive:ty),+) => { $(check_type(&context, |value| value as $primitive);)+ };
        }
        check!(i8, i16, i64, u8, u16, u32, u64, f32, f64);
        check_type(&context, |value| value);
        check_type(&context, |value| f16::from_f32(value as f32));
        check_type(&context, |value| bf16::from_f32(value as f32));
    });
}

#[test]
fn every_rank_and_every_run_get_the_same_bits_from_random_and_misaligned_floats() {
    let run = |context: Context| {
        let (mut random, mut results) = (SmallRng::seed_from_u64(context.rank() as u64), Vec::new());
        for data_type in [DataType::F16, DataType::Bf16, DataType::F32, DataType::F64] {
            for (&algorithm, op) in Algorithm::ALL.iter().flat_map(|it| [Op::Sum, Op::Min].map(|op| (it, op)))
            {
                // These bytes make many NaNs, infinities and zeros of both signs.
                let mut byte = || *[0, 0x80, 0x7f, 0xff, 0x3f, random.random()].choose(&mut random).unwrap();
                let mut bytes: Vec<u8> = (0..1 + 8 * 333).map(|_| byte()).collect();
                let data = ArrayMut::from_bytes(&mut bytes[1..], data_type).unwrap();
                context.allreduce_with(data, op, algorithm).unwrap();
                results.extend_from_slice(&bytes[1..]);
            }
        }
        results
    };
    for size in [2, 5, 6] {
        let results = [job(size, PAIRS, run), job(size, PAIRS, run)].concat();
        assert!(results.iter().all(|result| *result == results[0]), "{size} ranks");
    }
}
