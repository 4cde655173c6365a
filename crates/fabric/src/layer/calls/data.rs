//! The calls that move data. libfabric has many spellings of each, and the layer one.

#![allow(clippy::too_many_arguments, reason = "the signatures are libfabric's")]

use std::ffi::c_int;
use std::ptr::null_mut;

use super::super::abi::{self, Context, Descriptor, Ep, Errno, Iov, unsupported};
use super::super::atomic::{Atomic, Family};
use super::super::buffer::Buffer;
use super::super::completions::Notice;
use super::super::endpoint::{Endpoint, Receive, Send, Target};
use super::handle::on;

/// Where an operation gets its flags, and whether it has a completion.
#[derive(Clone, Copy)]
enum Form {
    /// The endpoint's flags.
    Default(Context),
    Flags(Context, u64),
    Inject,
}

impl Form {
    #[inline]
    fn resolve(self, endpoint: &Endpoint, kind: u64) -> (u64, Notice) {
        let (context, flags) = match self {
            Self::Default(context) if kind & abi::RECV != 0 => (context, endpoint.receive_flags),
            Self::Default(context) => (context, endpoint.transmit_flags),
            Self::Flags(context, flags) => (context, flags),
            Self::Inject => return (abi::INJECT, Notice { context: 0, kind, wants_entry: false }),
        };
        (flags, endpoint.completions.notice(context, kind, flags))
    }
}

type Lent = Result<Buffer, Errno>;

fn lent(base: *mut u8, length: usize) -> Lent {
    Ok(Buffer::lent(base, length))
}

fn data_if(flags: u64, data: u64) -> Option<u64> {
    (flags & abi::REMOTE_CQ_DATA != 0).then_some(data)
}

#[inline]
fn send(ep: *mut Ep, bytes: Lent, address: u64, tag: Option<u64>, data: Option<u64>, form: Form) -> isize {
    on(ep, |endpoint| {
        let (flags, notice) = form.resolve(endpoint, abi::SEND | tag.map_or(abi::MSG, |_| abi::TAGGED));
        let send = Send { address, bytes: bytes?, data, flags, notice };
        match tag {
            Some(tag) => endpoint.send_tagged(send, tag, !matches!(form, Form::Inject)),
            None => endpoint.send_plain(send, Vec::new()),
        }
    })
}

/// Intel MPI sends untagged messages in several parts, whatever limit it is told.
fn send_gathered(
    ep: *mut Ep,
    (iov, count): (*const Iov, usize),
    address: u64,
    data: Option<u64>,
    form: Form,
) -> isize {
    on(ep, |endpoint| {
        let ((flags, notice), mut copy) =
            (form.resolve(endpoint, abi::SEND | abi::MSG), Buffer::gather(iov, count));
        endpoint.send_plain(Send { address, bytes: Buffer::of(&mut copy), data, flags, notice }, copy)
    })
}

/// `pattern` is a tag and the bits of it to ignore.
#[inline]
fn receive(ep: *mut Ep, into: Lent, address: u64, pattern: Option<(u64, u64)>, form: Form) -> isize {
    on(ep, |endpoint| {
        let (flags, notice) = form.resolve(endpoint, abi::RECV | pattern.map_or(abi::MSG, |_| abi::TAGGED));
        match pattern {
            Some((tag, ignore)) => {
                endpoint.receive_tagged(Receive { into: into?, address, tag, ignore, notice }, flags)
            }
            None => endpoint.receive_plain(into?, address, flags, notice),
        }
    })
}

/// `direction` is `READ` or `WRITE`.
fn access(ep: *mut Ep, direction: u64, local: Lent, target: Result<Target, Errno>, form: Form) -> isize {
    on(ep, |endpoint| match form.resolve(endpoint, abi::RMA | direction) {
        (flags, _) if flags & abi::REMOTE_CQ_DATA != 0 => Err(abi::ENOSYS),
        (_, notice) if direction == abi::READ => endpoint.read(target?, local?, notice),
        (_, notice) => endpoint.write(target?, local?, notice),
    })
}

fn target(address: u64, remote: &abi::RemoteIov, count: usize) -> Result<Target, Errno> {
    (count == 1).then_some(Target { address, offset: remote.offset, key: remote.key }).ok_or(abi::EINVAL)
}

fn access_described(ep: *mut Ep, direction: u64, it: &abi::RmaMessage, flags: u64) -> isize {
    let target = target(it.vector.address, it.remote, it.remote_count);
    access(ep, direction, Buffer::try_from(&it.vector), target, Form::Flags(it.context, flags))
}

fn atomic(
    ep: *mut Ep,
    atomic: Result<Atomic, Errno>,
    places: [*mut u8; 3],
    target: Target,
    form: Form,
) -> isize {
    on(ep, |endpoint| {
        let direction = if atomic?.family == Family::Update { abi::WRITE } else { abi::READ };
        let (_, notice) = form.resolve(endpoint, abi::ATOMIC | direction);
        endpoint.atomic(target, atomic?, places, notice)
    })
}

fn atomic_described(
    ep: *mut Ep,
    family: Family,
    it: &abi::AtomicMessage,
    [expected, result]: [*mut u8; 2],
    flags: u64,
) -> isize {
    match (Buffer::try_from(&it.vector), target(it.vector.address, it.remote, it.remote_count)) {
        (Ok(operands), Ok(target)) => {
            let operation = Atomic::new(family, it.datatype, it.operation, it.remote.length);
            atomic(ep, operation, [operands.base(), expected, result], target, Form::Flags(it.context, flags))
        }
        _ => -abi::EINVAL as isize,
    }
}

/// Gives the most elements of one operation, and their size.
pub fn query_atomic(family: Family, datatype: c_int, operation: c_int, out: &mut [usize; 2]) -> c_int {
    let answer = Atomic::new(family, datatype, operation, 0).map(|it| *out = [it.max_count(), it.size()]);
    answer.map_or_else(|error| -error, |()| 0)
}

extern "C" fn validity<const FAMILY: usize>(
    _: *mut Ep,
    datatype: c_int,
    operation: c_int,
    count: &mut usize,
) -> c_int {
    let mut answer = [0; 2];
    let status = query_atomic(
        [Family::Update, Family::Fetch, Family::Compare][FAMILY],
        datatype,
        operation,
        &mut answer,
    );
    *count = answer[0];
    status
}

/// A function for one of libfabric's tables.
macro_rules! call {
    (|$($name:tt: $type:ty),*| $body:expr) => {{
        extern "C" fn call($($name: $type),*) -> isize {
            $body
        }
        call
    }};
}

pub static PLAIN: abi::PlainCalls = abi::PlainCalls {
    size: size_of::<abi::PlainCalls>(),
    recv: call!(|ep: *mut Ep, base: *mut u8, length: usize, _: Descriptor, from: u64, context: Context| {
        receive(ep, lent(base, length), from, None, Form::Default(context))
    }),
    recvv: call!(|ep: *mut Ep, iov: *const Iov, _: usize, count: usize, from: u64, context: Context| {
        receive(ep, Buffer::only(iov, count), from, None, Form::Default(context))
    }),
    recvmsg: call!(|ep: *mut Ep, it: &abi::Message, flags: u64| {
        receive(ep, Buffer::try_from(&it.vector), it.vector.address, None, Form::Flags(it.context, flags))
    }),
    send: call!(|ep: *mut Ep, base: *mut u8, length: usize, _: Descriptor, to: u64, context: Context| {
        send(ep, lent(base, length), to, None, None, Form::Default(context))
    }),
    sendv: call!(|ep: *mut Ep, iov: *const Iov, _: usize, count: usize, to: u64, context: Context| {
        send_gathered(ep, (iov, count), to, None, Form::Default(context))
    }),
    sendmsg: call!(|ep: *mut Ep, it: &abi::Message, flags: u64| {
        let abi::Vector { iov, count, address, .. } = it.vector;
        send_gathered(ep, (iov, count), address, data_if(flags, it.data), Form::Flags(it.context, flags))
    }),
    inject: call!(|ep: *mut Ep, base: *mut u8, length: usize, to: u64| {
        send(ep, lent(base, length), to, None, None, Form::Inject)
    }),
    senddata: call!(|ep: *mut Ep,
                     base: *mut u8,
                     length: usize,
                     _: Descriptor,
                     data: u64,
                     to: u64,
                     context: Context| {
        send(ep, lent(base, length), to, None, Some(data), Form::Default(context))
    }),
    injectdata: call!(|ep: *mut Ep, base: *mut u8, length: usize, data: u64, to: u64| {
        send(ep, lent(base, length), to, None, Some(data), Form::Inject)
    }),
};

pub static TAGGED: abi::TaggedCalls = abi::TaggedCalls {
    size: size_of::<abi::TaggedCalls>(),
    recv: call!(|ep: *mut Ep,
                 base: *mut u8,
                 length: usize,
                 _: Descriptor,
                 from: u64,
                 tag: u64,
                 ignore: u64,
                 context: Context| {
        receive(ep, lent(base, length), from, Some((tag, ignore)), Form::Default(context))
    }),
    recvv: call!(|ep: *mut Ep,
                  iov: *const Iov,
                  _: usize,
                  count: usize,
                  from: u64,
                  tag: u64,
                  ignore: u64,
                  context: Context| {
        receive(ep, Buffer::only(iov, count), from, Some((tag, ignore)), Form::Default(context))
    }),
    recvmsg: call!(|ep: *mut Ep, it: &abi::TaggedMessage, flags: u64| {
        let into = if flags & abi::PEEK == 0 { Buffer::try_from(&it.vector) } else { Ok(Buffer::EMPTY) };
        receive(ep, into, it.vector.address, Some((it.tag, it.ignore)), Form::Flags(it.context, flags))
    }),
    send: call!(|ep: *mut Ep,
                 base: *mut u8,
                 length: usize,
                 _: Descriptor,
                 to: u64,
                 tag: u64,
                 context: Context| {
        send(ep, lent(base, length), to, Some(tag), None, Form::Default(context))
    }),
    sendv: call!(|ep: *mut Ep,
                  iov: *const Iov,
                  _: usize,
                  count: usize,
                  to: u64,
                  tag: u64,
                  context: Context| {
        send(ep, Buffer::only(iov, count), to, Some(tag), None, Form::Default(context))
    }),
    sendmsg: call!(|ep: *mut Ep, it: &abi::TaggedMessage, flags: u64| {
        let (bytes, data) = (Buffer::try_from(&it.vector), data_if(flags, it.data));
        send(ep, bytes, it.vector.address, Some(it.tag), data, Form::Flags(it.context, flags))
    }),
    inject: call!(|ep: *mut Ep, base: *mut u8, length: usize, to: u64, tag: u64| {
        send(ep, lent(base, length), to, Some(tag), None, Form::Inject)
    }),
    senddata: call!(|ep: *mut Ep,
                     base: *mut u8,
                     length: usize,
                     _: Descriptor,
                     data: u64,
                     to: u64,
                     tag: u64,
                     context: Context| {
        send(ep, lent(base, length), to, Some(tag), Some(data), Form::Default(context))
    }),
    injectdata: call!(|ep: *mut Ep, base: *mut u8, length: usize, data: u64, to: u64, tag: u64| {
        send(ep, lent(base, length), to, Some(tag), Some(data), Form::Inject)
    }),
};

pub static RMA: abi::RmaCalls = abi::RmaCalls {
    size: size_of::<abi::RmaCalls>(),
    read: call!(|ep: *mut Ep,
                 base: *mut u8,
                 length: usize,
                 _: Descriptor,
                 address: u64,
                 offset: u64,
                 key: u64,
                 context: Context| {
        access(ep, abi::READ, lent(base, length), Ok(Target { address, offset, key }), Form::Default(context))
    }),
    readv: unsupported,
    readmsg: call!(|ep: *mut Ep, it: &abi::RmaMessage, flags: u64| access_described(
        ep,
        abi::READ,
        it,
        flags
    )),
    write: call!(|ep: *mut Ep,
                  base: *mut u8,
                  length: usize,
                  _: Descriptor,
                  address: u64,
                  offset: u64,
                  key: u64,
                  context: Context| {
        access(
            ep,
            abi::WRITE,
            lent(base, length),
            Ok(Target { address, offset, key }),
            Form::Default(context),
        )
    }),
    writev: unsupported,
    writemsg: call!(|ep: *mut Ep, it: &abi::RmaMessage, flags: u64| access_described(
        ep,
        abi::WRITE,
        it,
        flags
    )),
    inject: call!(|ep: *mut Ep, base: *mut u8, length: usize, address: u64, offset: u64, key: u64| {
        access(ep, abi::WRITE, lent(base, length), Ok(Target { address, offset, key }), Form::Inject)
    }),
    with_data: [unsupported; 2],
};

pub static ATOMIC: abi::AtomicCalls = abi::AtomicCalls {
    size: size_of::<abi::AtomicCalls>(),
    write: call!(|ep: *mut Ep,
                  operands: *mut u8,
                  count: usize,
                  _: Descriptor,
                  address: u64,
                  offset: u64,
                  key: u64,
                  datatype: c_int,
                  operation: c_int,
                  context: Context| {
        let (it, target) =
            (Atomic::new(Family::Update, datatype, operation, count), Target { address, offset, key });
        atomic(ep, it, [operands, null_mut(), null_mut()], target, Form::Default(context))
    }),
    writev: unsupported,
    writemsg: call!(|ep: *mut Ep, it: &abi::AtomicMessage, flags: u64| {
        atomic_described(ep, Family::Update, it, [null_mut(); 2], flags)
    }),
    inject: call!(|ep: *mut Ep,
                   operands: *mut u8,
                   count: usize,
                   address: u64,
                   offset: u64,
                   key: u64,
                   datatype: c_int,
                   operation: c_int| {
        let (it, target) =
            (Atomic::new(Family::Update, datatype, operation, count), Target { address, offset, key });
        atomic(ep, it, [operands, null_mut(), null_mut()], target, Form::Inject)
    }),
    fetch: call!(|ep: *mut Ep,
                  operands: *mut u8,
                  count: usize,
                  _: Descriptor,
                  result: *mut u8,
                  _: Descriptor,
                  address: u64,
                  offset: u64,
                  key: u64,
                  datatype: c_int,
                  operation: c_int,
                  context: Context| {
        let (it, target) =
            (Atomic::new(Family::Fetch, datatype, operation, count), Target { address, offset, key });
        atomic(ep, it, [operands, null_mut(), result], target, Form::Default(context))
    }),
    fetchv: unsupported,
    fetchmsg: call!(|ep: *mut Ep, it: &abi::AtomicMessage, result: &Iov, _: usize, _: usize, flags: u64| {
        atomic_described(ep, Family::Fetch, it, [null_mut(), result.base], flags)
    }),
    compare: call!(|ep: *mut Ep,
                    operands: *mut u8,
                    count: usize,
                    _: Descriptor,
                    expected: *mut u8,
                    _: Descriptor,
                    result: *mut u8,
                    _: Descriptor,
                    address: u64,
                    offset: u64,
                    key: u64,
                    datatype: c_int,
                    operation: c_int,
                    context: Context| {
        let (it, target) =
            (Atomic::new(Family::Compare, datatype, operation, count), Target { address, offset, key });
        atomic(ep, it, [operands, expected, result], target, Form::Default(context))
    }),
    comparev: unsupported,
    comparemsg: call!(|ep: *mut Ep,
                       it: &abi::AtomicMessage,
                       expected: &Iov,
                       _: usize,
                       _: usize,
                       result: &Iov,
                       _: usize,
                       _: usize,
                       flags: u64| {
        atomic_described(ep, Family::Compare, it, [expected.base, result.base], flags)
    }),
    validity: [validity::<0>, validity::<1>, validity::<2>],
};
