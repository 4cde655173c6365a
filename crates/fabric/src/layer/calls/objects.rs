//! The calls that open, bind, poll and close things. Only enabling an endpoint reaches the real provider's objects.

use std::cell::RefCell;
use std::ffi::{c_char, c_int, c_void};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::super::abi::{
    self, Av, Cntr, Context, Cq, Domain, Ep, Errno, Fabric, Fid, FidCalls, Mr, unsupported,
};
use super::super::atomic::Family;
use super::super::buffer::Buffer;
use super::super::completions::{Counter, Queue};
use super::super::endpoint::Endpoint;
use super::super::name::{self, Name, Table};
use super::super::process::{Process, random_id};
use super::super::regions::Regions;
use super::data;
use super::handle::{self, Object, body, endpoint, locked, on, status};

impl Object for Fabric {
    type Body = ();
}
impl Object for Domain {
    type Body = Rc<RefCell<Regions>>;
}
impl Object for Mr {
    /// With its key.
    type Body = (Rc<RefCell<Regions>>, u64);
}
impl Object for Av {
    type Body = Rc<RefCell<Table>>;
}
impl Object for Cq {
    /// With the size of its entries.
    type Body = (Rc<Queue>, usize);
}
impl Object for Cntr {
    type Body = Rc<Counter>;
}

/// The calls of an object that can only be closed.
const fn closable(close: extern "C" fn(*mut Fid) -> c_int) -> FidCalls {
    extern "C" fn bind(_: *mut Fid, _: *mut Fid, _: u64) -> c_int {
        -abi::ENOSYS
    }
    extern "C" fn control(_: *mut Fid, _: c_int, _: *mut c_void) -> c_int {
        -abi::ENOSYS
    }
    FidCalls { size: size_of::<FidCalls>(), close, bind, control, open: unsupported }
}

extern "C" fn close<T: Object>(object: *mut Fid) -> c_int {
    status(|_| {
        handle::close::<T>(object);
        Ok(())
    })
}

fn fid<T: Object>(class: usize, context: Context) -> Fid {
    Fid { class, context, calls: const { &closable(close::<T>) } }
}

fn opened<T: Object>(
    out: &mut *mut T,
    head: T,
    body: impl FnOnce(&mut Process) -> Result<T::Body, Errno>,
) -> c_int {
    status(|process| body(process).map(|body| handle::open(out, head, body)))
}

pub extern "C" fn open_fabric(_: usize, out: &mut *mut Fabric, context: Context) -> c_int {
    static CALLS: abi::FabricCalls = abi::FabricCalls {
        size: size_of::<abi::FabricCalls>(),
        domain: open_domain,
        others: [unsupported; 4],
    };
    opened(
        out,
        Fabric { fid: fid::<Fabric>(abi::CLASS_FABRIC, context), calls: &CALLS, api_version: 0 },
        |_| Ok(()),
    )
}

extern "C" fn open_domain(
    _: *mut Fabric,
    _: *mut abi::Info,
    out: &mut *mut Domain,
    context: Context,
) -> c_int {
    static CALLS: abi::DomainCalls = abi::DomainCalls {
        size: size_of::<abi::DomainCalls>(),
        av_open: open_table,
        cq_open: open_queue,
        endpoint: open_endpoint,
        scalable_ep: unsupported,
        cntr_open: open_counter,
        others: [unsupported; 3],
        query_atomic,
    };
    static REGIONS: abi::MrCalls = abi::MrCalls {
        size: size_of::<abi::MrCalls>(),
        reg: register,
        regv: unsupported,
        regattr: register_described,
    };
    let head = Domain { fid: fid::<Domain>(abi::CLASS_DOMAIN, context), calls: &CALLS, regions: &REGIONS };
    opened(out, head, |_| Ok(Rc::default()))
}

extern "C" fn query_atomic(
    _: *mut Domain,
    datatype: c_int,
    operation: c_int,
    out: &mut [usize; 2],
    flags: u64,
) -> c_int {
    let family = match flags {
        abi::FETCH_ATOMIC => Family::Fetch,
        abi::COMPARE_ATOMIC => Family::Compare,
        _ => Family::Update,
    };
    data::query_atomic(family, datatype, operation, out)
}

#[allow(clippy::too_many_arguments)]
extern "C" fn register(
    domain: *mut Domain,
    base: *mut u8,
    length: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: &mut *mut Mr,
    context: Context,
) -> c_int {
    let iov = &abi::Iov { base, length };
    register_described(
        domain,
        &abi::MrAttributes { iov, iov_count: 1, access, offset, requested_key, context },
        flags,
        out,
    )
}

extern "C" fn register_described(
    domain: *mut Domain,
    region: &abi::MrAttributes,
    _: u64,
    out: &mut *mut Mr,
) -> c_int {
    extern "C" fn deregister(region: *mut Fid) -> c_int {
        status(|_| {
            let (regions, key) = handle::close::<Mr>(region);
            regions.borrow_mut().0.remove(&key);
            Ok(())
        })
    }
    let (key, fid) = (
        region.requested_key,
        Fid { class: abi::CLASS_MR, context: region.context, calls: const { &closable(deregister) } },
    );
    opened(out, Mr { fid, descriptor: 0, key }, |_| {
        let (regions, memory) = (body(domain), Buffer::only(region.iov, region.iov_count)?);
        // Nobody asks for the key of a region that is only for local use, so it need not be unique.
        if region.access & (abi::REMOTE_READ | abi::REMOTE_WRITE) == 0 {
            return Ok((Rc::default(), key));
        } else if region.offset != 0 || regions.borrow().0.contains_key(&key) {
            return Err(abi::ENOKEY);
        }
        regions.borrow_mut().0.insert(key, (memory, region.access));
        Ok((regions.clone(), key))
    })
}

extern "C" fn open_table(
    _: *mut Domain,
    _: &mut abi::AvAttributes,
    out: &mut *mut Av,
    context: Context,
) -> c_int {
    extern "C" fn remove() -> c_int {
        0
    }
    static CALLS: abi::AvCalls = abi::AvCalls {
        size: size_of::<abi::AvCalls>(),
        insert,
        others: [unsupported; 2],
        remove,
        lookup,
        straddr,
    };
    opened(out, Av { fid: fid::<Av>(abi::CLASS_AV, context), calls: &CALLS }, |_| Ok(Rc::default()))
}

extern "C" fn insert(
    av: *mut Av,
    names: *const u8,
    count: usize,
    out: *mut u64,
    _: u64,
    _: Context,
) -> c_int {
    let names = Buffer::lent(names.cast_mut(), count * name::LENGTH);
    let out = Buffer::lent(out.cast(), if out.is_null() { 0 } else { count * size_of::<u64>() });
    locked(|process| {
        let addresses =
            Name::all_in(names.bytes()).flat_map(|name| body(av).borrow_mut().insert(name).to_ne_bytes());
        out.fill(&Vec::from_iter(addresses));
        process.open_endpoints().all(Endpoint::learn_addresses).then_some(count).ok_or_else(unreachable_peer)
    }) as c_int
}

fn unreachable_peer() -> Errno {
    eprintln!(
        "rankrun: another rank is on a network that this rank cannot reach; run the job with --fabric off"
    );
    abi::EHOSTUNREACH
}

/// Copies as much of `bytes` as the caller has room for, and tells it the whole length.
fn give(bytes: &[u8], out: *mut u8, length: &mut usize) -> Result<(), Errno> {
    let given = Buffer::lent(out, std::mem::replace(length, bytes.len())).fill(bytes);
    if given == bytes.len() { Ok(()) } else { Err(abi::ETOOSMALL) }
}

extern "C" fn lookup(av: *mut Av, address: u64, out: *mut u8, length: &mut usize) -> c_int {
    status(|_| {
        give(&body(av).borrow().names.get(address as usize).ok_or(abi::EINVAL)?.0, out, length).or(Ok(()))
    })
}

extern "C" fn straddr(_: *mut Av, name: *const u8, out: *mut u8, length: &mut usize) -> *const u8 {
    let id =
        Name::all_in(Buffer::lent(name.cast_mut(), name::LENGTH).bytes()).next().map_or(0, |name| name.id());
    let text = format!("rankrun://{id:x}");
    Buffer::lent(out, *length).fill(format!("{text:.*}\0", length.saturating_sub(1)).as_bytes());
    *length = text.len() + 1;
    out
}

extern "C" fn open_queue(
    _: *mut Domain,
    wanted: &mut abi::CqAttributes,
    out: &mut *mut Cq,
    context: Context,
) -> c_int {
    extern "C" fn strerror(_: *mut Cq, _: c_int, _: usize, out: *mut u8, length: usize) -> *const c_char {
        Buffer::lent(out, if out.is_null() { 0 } else { length }).fill(&[0]);
        c"".as_ptr()
    }
    static CALLS: abi::CqCalls = abi::CqCalls {
        size: size_of::<abi::CqCalls>(),
        read: read_queue,
        readfrom: unsupported,
        readerr: read_failure,
        waiting: [unsupported; 3],
        strerror,
    };
    // By format: unspecified, context, message, data and tagged.
    let words = [1, 1, 3, 5, 6].get(wanted.format as usize).filter(|_| wanted.wait_obj == 0);
    let head = Cq { fid: fid::<Cq>(abi::CLASS_CQ, context), calls: &CALLS };
    opened(out, head, |_| Ok((Rc::default(), words.ok_or(abi::ENOSYS)? * size_of::<u64>())))
}

extern "C" fn read_queue(cq: *mut Cq, out: *mut u8, room: usize) -> isize {
    locked(|process| {
        let (queue, size) = body(cq);
        if queue.borrow().is_empty() {
            process
                .open_endpoints()
                .filter(|it| it.completions.has_queue(queue))
                .for_each(Endpoint::progress);
        }
        let (mut queue, mut count) = (queue.borrow_mut(), 0);
        while let Some(result) = queue.front().filter(|result| result.error == 0 && count < room) {
            // SAFETY: the caller has room for so many entries of its format, which are prefixes of ours.
            unsafe {
                out.add(count * size).copy_from_nonoverlapping((&raw const result.entry).cast(), *size)
            };
            queue.pop_front();
            count += 1;
        }
        match queue.front() {
            None if count == 0 => Err(abi::EAGAIN),
            Some(result) if count == 0 && result.error != 0 => Err(abi::EAVAIL),
            _ => Ok(count),
        }
    })
}

extern "C" fn read_failure(cq: *mut Cq, out: *mut abi::ErrorEntry, _: u64) -> isize {
    locked(|_| {
        let mut queue = body(cq).0.borrow_mut();
        let failure = *queue.front().filter(|result| result.error != 0).ok_or(abi::EAGAIN)?;
        queue.pop_front();
        // SAFETY: the caller has given an entry. The details were the real provider's, and are gone.
        unsafe { out.write(abi::ErrorEntry { details: 0, details_length: 0, ..failure }) };
        Ok(1)
    })
}

extern "C" fn open_counter(_: *mut Domain, _: usize, out: &mut *mut Cntr, context: Context) -> c_int {
    extern "C" fn read(counter: *mut Cntr) -> u64 {
        count(counter).0
    }
    extern "C" fn readerr(counter: *mut Cntr) -> u64 {
        count(counter).1
    }
    static CALLS: abi::CntrCalls = abi::CntrCalls {
        size: size_of::<abi::CntrCalls>(),
        read,
        readerr,
        changes: [unsupported; 2],
        wait,
        error_changes: [unsupported; 2],
    };
    opened(out, Cntr { fid: fid::<Cntr>(abi::CLASS_CNTR, context), calls: &CALLS }, |_| Ok(Rc::default()))
}

/// Makes progress, and gives the successes and the failures.
fn count(counter: *mut Cntr) -> (u64, u64) {
    let (counter, mut counts) = (body(counter), (0, 0));
    status(|process| {
        process
            .open_endpoints()
            .filter(|it| it.completions.has_counter(counter))
            .for_each(Endpoint::progress);
        counts = (counter.successes.get(), counter.failures.get());
        Ok(())
    });
    counts
}

/// Polls, and so lets go of the lock all the time.
extern "C" fn wait(counter: *mut Cntr, threshold: u64, milliseconds: c_int) -> c_int {
    let deadline =
        u64::try_from(milliseconds).ok().map(|limit| Instant::now() + Duration::from_millis(limit));
    loop {
        match count(counter) {
            (successes, _) if successes >= threshold => return 0,
            (_, 1..) => return -abi::EAVAIL,
            _ if deadline.is_some_and(|deadline| Instant::now() >= deadline) => return -abi::ETIMEDOUT,
            _ => {}
        }
    }
}

extern "C" fn open_endpoint(
    domain: *mut Domain,
    info: &abi::Info,
    out: &mut *mut Ep,
    context: Context,
) -> c_int {
    extern "C" fn retire(ep: *mut Fid) -> c_int {
        status(|process| {
            process.retire(handle::close::<Ep>(ep));
            Ok(())
        })
    }
    extern "C" fn cancel(ep: *mut Ep, context: Context) -> isize {
        // A receive that has completed meanwhile is no error.
        on(ep, |endpoint| endpoint.cancel(context).or(Ok(())))
    }
    extern "C" fn getopt() -> c_int {
        -abi::ENOPROTOOPT
    }
    extern "C" fn getname(ep: *mut Ep, out: *mut u8, length: &mut usize) -> c_int {
        on(ep, |endpoint| give(&endpoint.port()?.name.0, out, length)) as c_int
    }
    static FID: FidCalls = FidCalls { bind, control, ..closable(retire) };
    static CALLS: abi::EpCalls =
        abi::EpCalls { size: size_of::<abi::EpCalls>(), cancel, getopt, setopt, others: [unsupported; 4] };
    static CM: abi::CmCalls = abi::CmCalls {
        size: size_of::<abi::CmCalls>(),
        setname: unsupported,
        getname,
        others: [unsupported; 7],
    };
    let head = Ep {
        fid: Fid { class: abi::CLASS_EP, context, calls: &FID },
        calls: &CALLS,
        cm: &CM,
        plain: &data::PLAIN,
        rma: Some(&data::RMA),
        tagged: &data::TAGGED,
        atomic: Some(&data::ATOMIC),
        collective: 0,
    };
    opened(out, head, |process| {
        let endpoint =
            Endpoint::new(random_id(), info, process.tags(), body(domain).clone(), process.names.clone());
        let index = process.endpoints.iter().position(Option::is_none).unwrap_or_else(|| {
            process.endpoints.push(None);
            process.endpoints.len() - 1
        });
        process.endpoints[index] = Some(endpoint);
        Ok(index)
    })
}

extern "C" fn bind(ep: *mut Fid, other: *mut Fid, flags: u64) -> c_int {
    on(ep.cast(), |Endpoint { completions, table, .. }| {
        match handle::class(other) {
            abi::CLASS_AV => *table = Some(body(other.cast::<Av>()).clone()),
            abi::CLASS_CQ => {
                let queue =
                    |direction| (flags & direction != 0).then(|| (body(other.cast::<Cq>()).0.clone(), flags));
                completions.transmit = queue(abi::SEND).or(completions.transmit.take());
                completions.receive = queue(abi::RECV).or(completions.receive.take());
            }
            abi::CLASS_CNTR if flags & (abi::REMOTE_READ | abi::REMOTE_WRITE) == 0 => {
                completions.counters.push((body(other.cast::<Cntr>()).clone(), flags));
            }
            _ => return Err(abi::ENOSYS),
        }
        Ok(())
    }) as c_int
}

extern "C" fn control(ep: *mut Fid, command: c_int, _: *mut c_void) -> c_int {
    status(|process| match endpoint(process, ep.cast())? {
        _ if command != abi::ENABLE => Err(abi::ENOSYS),
        enabled if enabled.port().is_ok() => Ok(()),
        &mut Endpoint { id, is_tagged, .. } => {
            let port = process.port(id, is_tagged).map_err(|why| {
                eprintln!("rankrun: {why}; to do without the libfabric layer, run the job with --fabric off");
                abi::ENODEV
            })?;
            endpoint(process, ep.cast())?.enable(port).then_some(()).ok_or_else(unreachable_peer)
        }
    })
}

extern "C" fn setopt(ep: *mut Ep, _: c_int, option: c_int, value: *const usize, length: usize) -> c_int {
    let value = Buffer::lent(value.cast_mut().cast(), length);
    on(ep, |endpoint| {
        let bytes = value.bytes().try_into().ok().filter(|_| option == abi::OPT_MIN_MULTI_RECV);
        endpoint.set_least_room(usize::from_ne_bytes(bytes.ok_or(abi::ENOPROTOOPT)?));
        Ok(())
    }) as c_int
}
