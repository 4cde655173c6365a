//! The real provider: one domain for the process, and a port in it for each of MPI's endpoints.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

use super::abi::{self, Context, Entry, Errno, ErrorEntry, Info};
use super::buffer::Buffer;
use super::library::{Library, text};
use super::name::{self, Name};

/// What the layer has to know of a provider.
#[derive(Clone, Copy)]
pub struct Limits {
    pub inject: usize,
    pub message: usize,
    pub tag_bits: u32,
}

/// Something of the real provider's that is closed when it is dropped. It begins with a `Fid`.
struct Object<T>(*mut T);

impl<T> Object<T> {
    fn open(what: &str, open: impl FnOnce(&mut *mut T) -> c_int) -> Result<Self, String> {
        let mut object = null_mut();
        check(what, open(&mut object)).map(|()| Self(object))
    }

    fn fid(&self) -> *mut abi::Fid {
        self.0.cast()
    }
}

impl<T> std::ops::Deref for Object<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the object is open. Only its tables of calls are read, between calls.
        unsafe { &*self.0 }
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and begins with a `Fid`.
        (unsafe { (*self.fid()).calls.close })(self.fid());
    }
}

/// A list of descriptions, with libfabric's function to free it.
struct Infos(*mut Info, extern "C" fn(*mut Info));

impl Infos {
    fn iter(&self) -> impl Iterator<Item = &Info> {
        // SAFETY: the list is libfabric's, and lasts until the drop.
        std::iter::successors(unsafe { self.0.as_ref() }, |info| info.next.as_deref())
    }
}

impl Drop for Infos {
    fn drop(&mut self) {
        self.1(self.0);
    }
}

/// Must be dropped after its ports, and before its library. The members are in the order in which they are closed.
pub struct Network {
    domain: Object<abi::Domain>,
    _fabric: Object<abi::Fabric>,
    infos: Infos,
    chosen: usize,
    /// As in `verbs;ofi_rxm`.
    provider: String,
    /// As in `verbs on mlx5_0`.
    pub description: String,
    pub limits: Limits,
}

impl Network {
    /// Takes the first device that the `library` offers, whose variables ask for the `wanted` provider.
    pub fn open(library: &Library, wanted: &str) -> Result<Self, String> {
        type GetInfo = extern "C" fn(u32, usize, usize, u64, *const Info, &mut *mut Info) -> c_int;
        type OpenFabric = extern "C" fn(&abi::FabricAttributes, &mut *mut abi::Fabric, Context) -> c_int;
        // SAFETY: these are the types in libfabric's manual.
        let (version, allocate, free, getinfo, open_fabric) = unsafe {
            (
                library.symbol::<extern "C" fn() -> u32>(c"fi_version")?,
                library.symbol::<extern "C" fn(usize) -> Option<&'static mut Info>>(c"fi_dupinfo")?,
                library.symbol(c"fi_freeinfo")?,
                library.symbol::<GetInfo>(c"fi_getinfo")?,
                library.symbol::<OpenFabric>(c"fi_fabric")?,
            )
        };
        let (hints, mut infos) =
            (Infos(allocate(0).and_then(ask).ok_or("out of memory")?, free), Infos(null_mut(), free));
        getinfo(version(), 0, 0, 0, hints.0, &mut infos.0);
        let usable = infos.iter().enumerate().find_map(|(index, info)| {
            let (fabric, domain) = (info.fabric.as_deref()?, info.domain.as_deref()?);
            let limits = Limits {
                inject: info.tx.as_ref()?.inject_size,
                message: info.endpoint.as_ref()?.max_msg_size,
                tag_bits: 64 - info.endpoint.as_ref()?.mem_tag_format.leading_zeros(),
            };
            // That one makes datagrams reliable in software, and is slower than TCP.
            let provider = Some(text(fabric.prov_name)).filter(|name| !name.ends_with("ofi_rxd"))?;
            Some((index, info, fabric, provider, domain.name as *const c_char, limits))
        });
        let (chosen, info, attributes, provider, device, limits) =
            usable.ok_or_else(|| format!("libfabric finds no device for {wanted}"))?;
        let description = format!("{} on {}", provider.split(';').next().unwrap_or_default(), text(device));
        let fabric = Object::open("open the fabric", |it| open_fabric(attributes, it, 0))?;
        let info = (&raw const *info).cast_mut();
        let domain = Object::open("open the device", |it| (fabric.calls.domain)(fabric.0, info, it, 0))?;
        Ok(Self { domain, _fabric: fabric, infos, chosen, provider, description, limits })
    }

    /// Opens a port for the endpoint with this `id`.
    pub fn port(&self, id: u64) -> Result<Port, String> {
        let (domain, calls) = (self.domain.0, self.domain.calls);
        let info = self.infos.iter().nth(self.chosen).ok_or("the device is gone")?;
        let mut table = abi::AvAttributes { kind: abi::AV_TABLE, ..Default::default() };
        let mut queue = abi::CqAttributes { format: abi::CQ_FORMAT_TAGGED, ..Default::default() };
        let av = Object::open("open an address vector", |it| (calls.av_open)(domain, &mut table, it, 0))?;
        let cq = Object::open("open a queue", |it| (calls.cq_open)(domain, &mut queue, it, 0))?;
        let ep = Object::open("open an endpoint", |it| (calls.endpoint)(domain, info, it, 0))?;
        check("bind an address vector", (ep.fid.calls.bind)(ep.fid(), av.fid(), 0))?;
        check("bind a queue", (ep.fid.calls.bind)(ep.fid(), cq.fid(), abi::SEND | abi::RECV))?;
        check("enable an endpoint", (ep.fid.calls.control)(ep.fid(), abi::ENABLE, null_mut()))?;
        let (mut real, mut length) = ([0; name::LENGTH], name::LENGTH);
        check("name an endpoint", (ep.cm.getname)(ep.0, real.as_mut_ptr(), &mut length))?;
        let name = real.get(..length).and_then(|real| Name::new(id, &self.provider, real));
        let name = name.ok_or("the provider's addresses are too long")?;
        Ok(Port { ep, cq, av, name, provider: self.provider.clone(), limits: self.limits })
    }
}

/// Asks for little, so that most providers will do: the layer does one-sided operations with messages.
fn ask(hints: &mut Info) -> Option<*mut Info> {
    (hints.caps, hints.mode) = (abi::MSG | abi::TAGGED | abi::DIRECTED_RECV, abi::CONTEXT_MODES);
    hints.endpoint.as_mut()?.kind = abi::EP_RDM;
    (hints.tx.as_mut()?.msg_order, hints.rx.as_mut()?.msg_order) = (abi::ORDER_SAS, abi::ORDER_SAS);
    let domain = hints.domain.as_mut()?;
    (domain.threading, domain.resource_mgmt) = (abi::THREAD_DOMAIN, abi::RM_ENABLED);
    (domain.mr_mode, domain.cq_data_size) = (abi::MR_REMOTE_MODES, 4);
    Some(hints)
}

fn check(what: &str, result: c_int) -> Result<(), String> {
    let error = || std::io::Error::from_raw_os_error(-result);
    if result == 0 { Ok(()) } else { Err(format!("libfabric cannot {what}: {}", error())) }
}

/// What a tagged receive or peek matches. `source` is an address of the real provider's.
#[derive(Clone, Copy)]
pub struct Pattern {
    pub source: u64,
    pub tag: u64,
    pub ignore: u64,
}

/// An endpoint of the real provider. Dropping it drops its posted receives without a completion.
pub struct Port {
    ep: Object<abi::Ep>,
    cq: Object<abi::Cq>,
    av: Object<abi::Av>,
    provider: String,
    pub name: Name,
    pub limits: Limits,
}

fn outcome(result: isize) -> Result<(), Errno> {
    if result == 0 { Ok(()) } else { Err(-result as Errno) }
}

impl Port {
    /// The address of a peer, unless it is on another kind of network.
    pub fn insert(&self, name: &Name) -> Option<u64> {
        let (real, mut address) = (name.real(&self.provider)?, abi::ANY_ADDRESS);
        ((self.av.calls.insert)(self.av.0, real.as_ptr().cast(), 1, &mut address, 0, 0) == 1)
            .then_some(address)
    }

    /// Sends a message of up to `limits.inject` bytes. It has no completion.
    pub fn inject(&self, to: u64, bytes: Buffer, tag: Option<u64>, data: Option<u64>) -> Result<(), Errno> {
        let (ep, base, length) = (self.ep.0, bytes.base(), bytes.len());
        outcome(match (tag, data) {
            (Some(tag), Some(data)) => (self.ep.tagged.injectdata)(ep, base, length, data, to, tag),
            (Some(tag), None) => (self.ep.tagged.inject)(ep, base, length, to, tag),
            (None, _) => (self.ep.plain.inject)(ep, base, length, to),
        })
    }

    pub fn send(
        &self,
        to: u64,
        bytes: Buffer,
        (tag, data): (Option<u64>, Option<u64>),
        flags: u64,
        context: Context,
    ) -> Result<(), Errno> {
        let flags = flags | abi::COMPLETION | data.map_or(0, |_| abi::REMOTE_CQ_DATA);
        let (vector, data) = (bytes.vector(to), data.unwrap_or(0));
        outcome(match tag {
            Some(tag) => (self.ep.tagged.sendmsg)(
                self.ep.0,
                &abi::TaggedMessage { vector, tag, ignore: 0, context, data },
                flags,
            ),
            None => (self.ep.plain.sendmsg)(self.ep.0, &abi::Message { vector, context, data }, flags),
        })
    }

    /// `flags` may make it a peek or a claim.
    pub fn receive(&self, into: Buffer, pattern: Pattern, flags: u64, context: Context) -> Result<(), Errno> {
        let Pattern { source, tag, ignore } = pattern;
        let message = abi::TaggedMessage { vector: into.vector(source), tag, ignore, context, data: 0 };
        outcome((self.ep.tagged.recvmsg)(self.ep.0, &message, flags | abi::COMPLETION))
    }

    pub fn receive_packet(&self, into: Buffer, context: Context) -> Result<(), Errno> {
        outcome((self.ep.plain.recv)(self.ep.0, into.base(), into.len(), 0, abi::ANY_ADDRESS, context))
    }

    pub fn cancel(&self, context: Context) {
        (self.ep.calls.cancel)(self.ep.0, context);
    }

    /// Makes progress, and gives the operations that have succeeded, or one that has failed.
    pub fn poll<'a>(&self, entries: &'a mut [Entry]) -> Result<&'a [Entry], ErrorEntry> {
        match (self.cq.calls.read)(self.cq.0, entries.as_mut_ptr().cast(), entries.len()) {
            count @ 0.. => Ok(&entries[..count as usize]),
            error if error == -abi::EAVAIL as isize => {
                // The second is room for the members that newer versions have.
                let mut failure = [ErrorEntry::default(); 2];
                match (self.cq.calls.readerr)(self.cq.0, failure.as_mut_ptr(), 0) {
                    1 => Err(ErrorEntry { error: failure[0].error.abs(), ..failure[0] }),
                    _ => Ok(&[]),
                }
            }
            _ => Ok(&[]),
        }
    }
}
