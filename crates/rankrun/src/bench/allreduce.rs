//! Times `collective`'s allreduce by the method of `tests/workloads/allreduce.c`, so that the figures compare.

use std::time::{Duration, Instant};

use collective::{Context, Op};
use proto::{Error, Kind};
use serde::Serialize;

use super::Times;
use crate::options::bench::AllreduceOptions;

const WARM_UP_CALLS: usize = 2;
const MOST_CALLS: usize = 1000;
const TIME_FOR_EACH: Duration = Duration::from_millis(500);
/// Values are below this, plus the rank. Their sums are then exact for some thousands of ranks.
const PERIOD: u32 = 251;

#[derive(Serialize)]
pub struct Report {
    pub ranks: usize,
    pub hosts: usize,
    pub algorithm: String,
    pub sizes: Vec<Size>,
    pub make_context: Times,
    pub duplicate_context: Times,
}

#[derive(Serialize)]
pub struct Size {
    pub bytes: usize,
    #[serde(flatten)]
    pub times: Times,
}

fn failure(error: collective::Error) -> Error {
    Error::new(Kind::Exit(1), error.to_string())
}

impl AllreduceOptions {
    /// The options that give a rank this plan.
    pub fn words(&self) -> Vec<String> {
        let sizes: Vec<_> = self.sizes.iter().map(usize::to_string).collect();
        vec![format!("--algorithm={}", self.algorithm), format!("--sizes={}", sizes.join(","))]
    }

    /// Takes part as a rank. Rank 0 gets the report.
    pub fn measure(&self) -> Result<Option<Report>, Error> {
        let world = Context::from_env().map_err(failure)?;
        let size = |&bytes: &usize| Ok(Size { bytes, times: self.time_allreduce(&world, bytes)? });
        let report = Report {
            ranks: world.size(),
            hosts: world.hosts(),
            algorithm: self.algorithm.to_string(),
            sizes: self.sizes.iter().map(size).collect::<Result<_, Error>>()?,
            make_context: time_making(&world, 20, Context::from_env)?,
            duplicate_context: time_making(&world, MOST_CALLS, || world.duplicate())?,
        };
        Ok((world.rank() == 0).then_some(report))
    }

    fn time_allreduce(&self, world: &Context, bytes: usize) -> Result<Times, Error> {
        // Beyond this many ranks, the rest add zeros, so that sums stay exact.
        const CONTRIBUTORS: u32 = 4096;
        let (rank, ranks) = (world.rank() as u32, (world.size() as u32).min(CONTRIBUTORS));
        let weight = u32::from(rank < CONTRIBUTORS);
        let mut data = vec![0f32; bytes / size_of::<f32>()];
        let mut series = Series::new(world, MOST_CALLS);
        loop {
            (0..)
                .zip(&mut data)
                .for_each(|(index, value)| *value = ((index % PERIOD + rank) * weight) as f32);
            if series.time(|| world.allreduce_with(&mut data, Op::Sum, self.algorithm))?.is_none() {
                return series.summarise();
            }
            let wanted = |index: u32| (index % PERIOD * ranks + ranks * (ranks - 1) / 2) as f32;
            if !(0..).zip(&data).all(|(index, &sum)| sum == wanted(index)) {
                return Err(Error::new(
                    Kind::Exit(1),
                    format!("rank {rank} got a wrong sum of {bytes} bytes"),
                ));
            }
        }
    }
}

fn time_making(
    world: &Context,
    most: usize,
    make: impl Fn() -> collective::Result<Context>,
) -> Result<Times, Error> {
    let mut series = Series::new(world, most);
    while series.time(&make)?.is_some() {}
    series.summarise()
}

/// The times of one kind of call.
struct Series<'a> {
    world: &'a Context,
    most: usize,
    began: Instant,
    /// In microseconds, with those of the warm-up.
    samples: Vec<f64>,
}

impl<'a> Series<'a> {
    fn new(world: &'a Context, most: usize) -> Self {
        Self { world, most, began: Instant::now(), samples: Vec::with_capacity(WARM_UP_CALLS + most) }
    }

    /// `None`, with no call, once there are enough.
    fn time<T>(&mut self, call: impl FnOnce() -> collective::Result<T>) -> Result<Option<T>, Error> {
        // This lines the ranks up, and makes them all stop at the same call.
        let mut seconds = [self.began.elapsed().as_secs_f64()];
        self.world.allreduce(&mut seconds, Op::Max).map_err(failure)?;
        let taken = self.samples.len().saturating_sub(WARM_UP_CALLS);
        if taken == self.most || taken > 0 && seconds[0] > TIME_FOR_EACH.as_secs_f64() {
            return Ok(None);
        }
        let start = Instant::now();
        let result = call();
        let took = start.elapsed();
        self.samples.push(took.as_nanos() as f64 / 1e3);
        result.map(Some).map_err(failure)
    }

    /// Each figure is that of the rank for which it is worst.
    fn summarise(mut self) -> Result<Times, Error> {
        let Times { calls, min_us, p50_us, p99_us, max_us } =
            Times::of(&mut self.samples[WARM_UP_CALLS..]).unwrap_or_default();
        let mut figures = [min_us, p50_us, p99_us, max_us];
        self.world.allreduce(&mut figures, Op::Max).map_err(failure)?;
        let [min_us, p50_us, p99_us, max_us] = figures;
        Ok(Times { calls, min_us, p50_us, p99_us, max_us })
    }
}
