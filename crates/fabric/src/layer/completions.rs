//! The queues and counters that MPI reads. They are the layer's own, so what is in them outlives the device.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use super::abi::{self, Context, Entry, Errno, ErrorEntry};

/// Results in the order in which they came. A success has the error number 0.
pub type Queue = RefCell<VecDeque<ErrorEntry>>;

#[derive(Default)]
pub struct Counter {
    pub successes: Cell<u64>,
    pub failures: Cell<u64>,
}

/// How MPI wants to hear of the end of an operation.
#[derive(Clone, Copy)]
pub struct Notice {
    pub context: Context,
    /// What the operation is, in the flags of a completion.
    pub kind: u64,
    /// A failure gets an entry even without this.
    pub wants_entry: bool,
}

/// The queues and counters of one endpoint, each with the flags that it was bound with.
#[derive(Default)]
pub struct Completions {
    pub transmit: Option<(Rc<Queue>, u64)>,
    pub receive: Option<(Rc<Queue>, u64)>,
    pub counters: Vec<(Rc<Counter>, u64)>,
}

impl Completions {
    fn queue(&self, kind: u64) -> Option<&(Rc<Queue>, u64)> {
        if kind & abi::RECV == 0 { self.transmit.as_ref() } else { self.receive.as_ref() }
    }

    pub fn has_queue(&self, queue: &Rc<Queue>) -> bool {
        [&self.transmit, &self.receive].into_iter().flatten().any(|(bound, _)| Rc::ptr_eq(bound, queue))
    }

    pub fn has_counter(&self, counter: &Rc<Counter>) -> bool {
        self.counters.iter().any(|(bound, _)| Rc::ptr_eq(bound, counter))
    }

    pub fn notice(&self, context: Context, kind: u64, flags: u64) -> Notice {
        let is_selective = self.queue(kind).is_some_and(|(_, bound)| bound & abi::SELECTIVE_COMPLETION != 0);
        Notice { context, kind, wants_entry: !is_selective || flags & abi::COMPLETION != 0 }
    }

    pub fn end(&self, notice: Notice, error: Errno) {
        self.report(notice, ErrorEntry { error, ..ErrorEntry::default() });
    }

    /// Ends a receive that has taken `taken` bytes of the message that `envelope` describes.
    pub fn received(&self, notice: Notice, envelope: Entry, taken: usize) {
        let (entry, overflow) = (Entry { length: taken, ..envelope }, envelope.length - taken);
        let error = if overflow > 0 { abi::ETRUNC } else { 0 };
        self.report(notice, ErrorEntry { entry, overflow, error, ..ErrorEntry::default() });
    }

    #[inline(always)]
    pub fn report(&self, notice: Notice, mut result: ErrorEntry) {
        for (counter, _) in self.counters.iter().filter(|(_, bound)| bound & notice.kind != 0) {
            let count = if result.error == 0 { &counter.successes } else { &counter.failures };
            count.set(count.get() + 1);
        }
        if let Some((queue, _)) = self.queue(notice.kind).filter(|_| notice.wants_entry || result.error != 0)
        {
            result.entry.context = notice.context;
            result.entry.flags = notice.kind | result.entry.flags & abi::REMOTE_CQ_DATA;
            queue.borrow_mut().push_back(result);
        }
    }
}
