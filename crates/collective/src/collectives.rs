//! The collectives as users call them: each checks its arguments, describes itself, and runs an algorithm.

use crate::algorithm::{self, Shares, exchange, tree};
use crate::algorithm_kind::Algorithm;
use crate::array::{Array, ArrayMut, DataType};
use crate::call::{Call, Kind};
use crate::context::Context;
use crate::engine::Landing;
use crate::error::{Error, Result, require};
use crate::reduction::{self, Op, Reducer};
use crate::session::{Session, cells};

/// # Collectives
///
/// All ranks must make the same calls in the same order, and none returns before all have entered. A call whose
/// arguments are [invalid](Error::Invalid) on every rank leaves the context usable. After any error, what the
/// call was to write is unspecified. Counts are in elements. [`Context::start`] runs any of them in the
/// background.
impl Context {
    /// Waits until every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        exchange::barrier(&mut self.session(Call::new(Kind::Barrier))?, self.team())
    }

    /// Replaces `data` with the combination of all ranks'. Every rank gets the same bits.
    #[inline]
    pub fn allreduce<'a>(&self, data: impl Into<ArrayMut<'a>>, op: Op) -> Result<()> {
        self.allreduce_by(Algorithm::Auto, data.into(), &op)
    }

    /// The same, with a chosen algorithm.
    ///
    /// ```
    /// # use rankrun_collective::{Algorithm, Context, Op, bf16};
    /// # let context = Context::alone()?;
    /// let mut gradients = vec![bf16::ONE; 1 << 20];
    /// context.allreduce_with(&mut gradients, Op::Average, Algorithm::Ring)?;
    /// # Ok::<(), rankrun_collective::Error>(())
    /// ```
    #[inline]
    pub fn allreduce_with<'a>(
        &self,
        data: impl Into<ArrayMut<'a>>,
        op: Op,
        algorithm: Algorithm,
    ) -> Result<()> {
        self.allreduce_by(algorithm, data.into(), &op)
    }

    fn allreduce_by(&self, algorithm: Algorithm, data: ArrayMut<'_>, op: &Op) -> Result<()> {
        let reducer = self.checked(|| Reducer::new(op, data.data_type))?;
        let call = Call::new(Kind::Allreduce).of(data.count(), data.data_type).op(op).algorithm(algorithm);
        let how = (algorithm, self.base());
        algorithm::allreduce(&mut self.session(call)?, self.topology(), how, cells(data.bytes), &reducer)?;
        self.finish(op, data);
        Ok(())
    }

    /// Replaces the root's `data` with the combination of all ranks'. The others' stays as it is.
    pub fn reduce<'a>(&self, data: impl Into<ArrayMut<'a>>, op: Op, root: usize) -> Result<()> {
        let data = data.into();
        let reducer =
            self.checked(|| self.check_rank(root).and_then(|()| Reducer::new(&op, data.data_type)))?;
        let call = Call::new(Kind::Reduce).of(data.count(), data.data_type).op(&op).root(root);
        self.confirmed(call, |session| {
            tree::reduce(session, self.team(), root, cells(data.bytes), &reducer)
        })?;
        if root == self.rank() {
            self.finish(&op, data);
        }
        Ok(())
    }

    /// Combines all ranks' `input`, and gives each rank its share of the result. Shares are as long as `output`.
    pub fn reduce_scatter<'a>(
        &self,
        input: impl Into<Array<'a>>,
        output: impl Into<ArrayMut<'a>>,
        op: Op,
    ) -> Result<()> {
        let output = output.into();
        let counts = vec![output.count(); self.size()];
        self.reduce_scatterv(input, output, &counts, op)
    }

    /// The same, with `counts[rank]` elements in each share.
    pub fn reduce_scatterv<'a>(
        &self,
        input: impl Into<Array<'a>>,
        output: impl Into<ArrayMut<'a>>,
        counts: &[usize],
        op: Op,
    ) -> Result<()> {
        let (input, output) = (input.into(), output.into());
        let (shares, reducer) = self.checked(|| {
            let shares = self.shares(counts, "input", input.count(), input.data_type)?;
            check_shape(
                "output",
                (output.count(), output.data_type),
                (counts[self.rank()], input.data_type),
            )?;
            Ok((shares, Reducer::new(&op, input.data_type)?))
        })?;
        let call = Call::new(Kind::ReduceScatter).of_each(counts, input.data_type).op(&op);
        output.bytes.copy_from_slice(&input.bytes[shares.of(self.rank())]);
        let (team, mine) = (self.team(), cells(output.bytes));
        exchange::reduce_scatter(
            &mut self.session(call)?,
            team,
            input.bytes.into(),
            &shares,
            mine,
            &reducer,
        )?;
        self.finish(&op, output);
        Ok(())
    }

    /// Copies the root's `data` to every other rank's.
    pub fn broadcast<'a>(&self, data: impl Into<ArrayMut<'a>>, root: usize) -> Result<()> {
        let data = data.into();
        self.checked(|| self.check_rank(root))?;
        let call = Call::new(Kind::Broadcast).of(data.count(), data.data_type).root(root);
        self.confirmed(call, |session| tree::broadcast(session, self.team(), root, cells(data.bytes)))
    }

    /// Fills `output` with all ranks' `input`, in their order.
    ///
    /// ```
    /// # let context = rankrun_collective::Context::alone()?;
    /// let mut loads = vec![0.0; context.size()];
    /// context.allgather(&[0.75], &mut loads)?;
    /// assert_eq!(loads[context.rank()], 0.75);
    /// # Ok::<(), rankrun_collective::Error>(())
    /// ```
    pub fn allgather<'a>(&self, input: impl Into<Array<'a>>, output: impl Into<ArrayMut<'a>>) -> Result<()> {
        let input = input.into();
        self.allgatherv(input, output, &vec![input.count(); self.size()])
    }

    /// The same, with `counts[rank]` elements from each.
    pub fn allgatherv<'a>(
        &self,
        input: impl Into<Array<'a>>,
        output: impl Into<ArrayMut<'a>>,
        counts: &[usize],
    ) -> Result<()> {
        let (input, output) = (input.into(), output.into());
        let shares = self.checked(|| {
            let shares = self.shares(counts, "output", output.count(), output.data_type)?;
            check_shape("input", (input.count(), input.data_type), (counts[self.rank()], output.data_type))?;
            Ok(shares)
        })?;
        output.bytes[shares.of(self.rank())].copy_from_slice(input.bytes);
        let call = Call::new(Kind::Allgather).of_each(counts, input.data_type);
        exchange::allgather(&mut self.session(call)?, self.team(), cells(output.bytes), &shares)
    }

    /// Fills the root's `output` with all ranks' `input`. The others' `output` is ignored, and may be empty.
    pub fn gather<'a>(
        &self,
        input: impl Into<Array<'a>>,
        output: impl Into<ArrayMut<'a>>,
        root: usize,
    ) -> Result<()> {
        let (input, output) = (input.into(), output.into());
        let part = (input.count(), input.data_type);
        let shares =
            self.checked(|| self.roots_shares(root, "output", (output.count(), output.data_type), part))?;
        self.confirmed(Call::new(Kind::Gather).of(part.0, part.1).root(root), |session| match shares {
            None => session.send(self.team().peers[root], input.bytes),
            Some(shares) => {
                output.bytes[shares.of(root)].copy_from_slice(input.bytes);
                exchange::gather(session, self.team(), cells(output.bytes), &shares)
            }
        })
    }

    /// Gives each rank its share of the root's `input`. The others' `input` is ignored, and may be empty.
    pub fn scatter<'a>(
        &self,
        input: impl Into<Array<'a>>,
        output: impl Into<ArrayMut<'a>>,
        root: usize,
    ) -> Result<()> {
        let (input, output) = (input.into(), output.into());
        let part = (output.count(), output.data_type);
        let shares =
            self.checked(|| self.roots_shares(root, "input", (input.count(), input.data_type), part))?;
        self.confirmed(Call::new(Kind::Scatter).of(part.0, part.1).root(root), |session| match shares {
            None => session.receive(self.team().peers[root], cells(output.bytes), Landing::Copy),
            Some(shares) => {
                output.bytes.copy_from_slice(&input.bytes[shares.of(root)]);
                exchange::scatter(session, self.team(), input.bytes, &shares)
            }
        })
    }

    /// Sends each rank its equal share of `input`, and fills `output` with theirs.
    pub fn alltoall<'a>(&self, input: impl Into<Array<'a>>, output: impl Into<ArrayMut<'a>>) -> Result<()> {
        let (input, output, size) = (input.into(), output.into(), self.size());
        let (count, data_type) = (input.count(), input.data_type);
        self.checked(|| {
            require!(
                count.is_multiple_of(size),
                "the input's {count} elements do not divide among {size} ranks"
            );
            check_shape("output", (output.count(), output.data_type), (count, data_type))
        })?;
        let shares = Shares::even(input.bytes.len(), data_type.size(), size);
        output.bytes[shares.of(self.rank())].copy_from_slice(&input.bytes[shares.of(self.rank())]);
        let session = &mut self.session(Call::new(Kind::Alltoall).of(count / size, data_type))?;
        exchange::alltoall(session, self.team(), (input.bytes, &shares), (cells(output.bytes), &shares))
    }

    /// The same, with `input_counts[rank]` elements to each rank and `output_counts[rank]` from it.
    pub fn alltoallv<'a>(
        &self,
        input: impl Into<Array<'a>>,
        input_counts: &[usize],
        output: impl Into<ArrayMut<'a>>,
        output_counts: &[usize],
    ) -> Result<()> {
        let (input, output, me) = (input.into(), output.into(), self.rank());
        let (sent, received) = self.checked(|| {
            let sent = self.shares(input_counts, "input", input.count(), input.data_type)?;
            let received = self.shares(output_counts, "output", output.count(), output.data_type)?;
            let own = (output_counts[me], output.data_type);
            check_shape("rank's own share of the output", own, (input_counts[me], input.data_type))?;
            Ok((sent, received))
        })?;
        output.bytes[received.of(me)].copy_from_slice(&input.bytes[sent.of(me)]);
        self.confirmed(Call::new(Kind::Alltoallv).of(0, input.data_type), |session| {
            exchange::alltoall(session, self.team(), (input.bytes, &sent), (cells(output.bytes), &received))
        })
    }
}

impl Context {
    /// Runs an algorithm in which some ranks would not learn of others' errors, and then a barrier, so they do.
    fn confirmed<'a>(
        &'a self,
        call: Call,
        algorithm: impl FnOnce(&mut Session<'a>) -> Result<()>,
    ) -> Result<()> {
        let mut session = self.session(call)?;
        algorithm(&mut session)?;
        exchange::barrier(&mut session, self.team())
    }

    /// Comes before a rank copies its own share, which an earlier request may still be writing.
    #[inline]
    fn checked<T>(&self, check: impl FnOnce() -> Result<T>) -> Result<T> {
        self.drain()?;
        check().map_err(|error| self.refuse(error))
    }

    /// Takes this rank's turn in a collective whose arguments it cannot use, and returns `error`.
    ///
    /// Ranks that made a real call get a [disagreement](Error::Disagreement) at once, rather than a timeout or
    /// this rank's next call. It is for bindings, which check some arguments themselves.
    #[cold]
    pub fn refuse(&self, error: Error) -> Error {
        if let Ok(mut session) = self.session(Call::new(Kind::Refused)) {
            let _ = exchange::barrier(&mut session, self.team());
        }
        error
    }

    #[inline]
    fn finish(&self, op: &Op, result: ArrayMut<'_>) {
        if matches!(op, Op::Average) {
            reduction::divide(result.bytes, result.data_type, self.size());
        }
    }

    /// Divides the array called `name`, which has `total` elements.
    fn shares(&self, counts: &[usize], name: &str, total: usize, data_type: DataType) -> Result<Shares> {
        require!(counts.len() == self.size(), "there are {} counts for {} ranks", counts.len(), self.size());
        let sum: u128 = counts.iter().map(|&count| count as u128).sum();
        require!(
            sum == total as u128,
            "the {name} has {total} elements, but the ranks' shares add up to {sum}"
        );
        let ends = counts.iter().scan(0, |end, count| {
            *end += count * data_type.size();
            Some(*end)
        });
        Ok(Shares::Bounds(std::iter::once(0).chain(ends).collect()))
    }

    /// At the root, divides the `whole` array into one `part` for each rank.
    fn roots_shares(&self, root: usize, name: &str, whole: Shape, part: Shape) -> Result<Option<Shares>> {
        self.check_rank(root)?;
        if root != self.rank() {
            return Ok(None);
        }
        check_shape(name, whole, (part.0.saturating_mul(self.size()), part.1))?;
        Ok(Some(Shares::even(whole.0 * whole.1.size(), whole.1.size(), self.size())))
    }
}

/// The number and type of an array's elements.
type Shape = (usize, DataType);

fn check_shape(name: &str, found: Shape, wanted: Shape) -> Result<()> {
    require!(
        found == wanted,
        "the {name} is {} x {}, but must be {} x {}",
        found.0,
        found.1,
        wanted.0,
        wanted.1
    );
    Ok(())
}
