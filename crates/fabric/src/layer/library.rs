//! Loads a private copy of libfabric, and unloads it with all that it has brought in.
//!
//! libfabric, librdmacm and libibverbs remember the devices and addresses that they first saw, and keep devices open
//! for good. Only fresh copies see another host. So they live in a namespace of the dynamic linker's, where nothing
//! else in the process can hold on to them. The namespace's C library stays: namespaces are few, and its heap is reused.

use std::ffi::{CStr, CString, c_char, c_int, c_long, c_void};
use std::ptr::null;

const RTLD_NOW: c_int = 2;
const RTLD_NOLOAD: c_int = 4;
const RTLD_NODELETE: c_int = 0x1000;
const RTLD_DI_LMID: c_int = 1;
const RTLD_DI_LINKMAP: c_int = 2;
const LM_ID_BASE: c_long = 0;
const LM_ID_NEWLM: c_long = -1;
const LC_GLOBAL_LOCALE: isize = -1;
const DT_FINI_ARRAY: usize = 26;
const DT_FINI_ARRAYSZ: usize = 28;

unsafe extern "C" {
    fn dlmopen(namespace: c_long, file: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    fn dlinfo(handle: *mut c_void, request: c_int, answer: *mut c_void) -> c_int;
    fn dlclose(handle: *mut c_void) -> c_int;
    safe fn dlerror() -> *const c_char;
}

#[repr(C)]
struct LinkMap {
    base: usize,
    path: *const c_char,
    dynamic: *const [usize; 2],
    next: *const LinkMap,
}

/// A reference to a loaded library.
pub struct Library(*mut c_void);

impl Library {
    /// The libfabric that MPI uses, unless that is linked into MPI itself.
    pub fn of_mpi() -> Option<Self> {
        Self::open(LM_ID_BASE, c"libfabric.so.1", RTLD_NOLOAD).ok()
    }

    fn open(namespace: c_long, file: &CStr, flags: c_int) -> Result<Self, String> {
        // SAFETY: the libraries are the C library, and those that the program has chosen for its network.
        let handle = unsafe { dlmopen(namespace, file.as_ptr(), RTLD_NOW | flags) };
        if handle.is_null() { Err(text(dlerror())) } else { Ok(Self(handle)) }
    }

    /// # Safety
    /// `T` must be the type of that function, or a pointer to that variable's.
    pub unsafe fn symbol<T>(&self, name: &CStr) -> Result<T, String> {
        // SAFETY: the handle is open, and the caller vouches for the type.
        unsafe {
            let address = dlsym(self.0, name.as_ptr());
            if address.is_null() { Err(text(dlerror())) } else { Ok(std::mem::transmute_copy(&address)) }
        }
    }

    fn link_map(&self) -> &LinkMap {
        let mut map = null::<LinkMap>();
        // SAFETY: this request cannot fail for an open handle, and the map lasts as long as that.
        unsafe {
            dlinfo(self.0, RTLD_DI_LINKMAP, (&raw mut map).cast());
            &*map
        }
    }

    pub fn path(&self) -> String {
        text(self.link_map().path)
    }

    /// Runs the library's destructors now. They run again when it is unloaded.
    fn finalize(&self) {
        let map = self.link_map();
        // SAFETY: the dynamic section ends with a tag of 0.
        let entries = (0..).map(|index| unsafe { *map.dynamic.add(index) }).take_while(|[tag, _]| *tag != 0);
        let value = |wanted| entries.clone().find(|[tag, _]| *tag == wanted).map_or(0, |[_, value]| value);
        let destructors = (map.base + value(DT_FINI_ARRAY)) as *const extern "C" fn();
        for index in (0..value(DT_FINI_ARRAYSZ) / size_of::<usize>()).rev() {
            // SAFETY: the index is within the array.
            unsafe { (*destructors.add(index))() };
        }
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and its owner has let go of all that it got from the library.
        unsafe { dlclose(self.0) };
    }
}

pub struct Namespace {
    id: c_long,
    libc: Library,
    /// What the namespace's `environ` points to. None is ever freed: libraries that stay read it until the process exits.
    environment: (&'static [CString], &'static [*const c_char]),
}

impl Namespace {
    pub fn new() -> Result<Self, String> {
        let (libc, mut id) = (Library::open(LM_ID_NEWLM, c"libc.so.6", RTLD_NODELETE)?, 0);
        // SAFETY: the answer to this request is a long.
        unsafe { dlinfo(libc.0, RTLD_DI_LMID, (&raw mut id).cast()) };
        Ok(Self { id, libc, environment: Default::default() })
    }

    /// Loads libfabric, which sees these `variables` in place of the process's.
    pub fn load(&mut self, path: &str, variables: Vec<CString>) -> Result<Library, String> {
        if variables != self.environment.0 {
            let pointers = Vec::from_iter(variables.iter().map(|variable| variable.as_ptr()).chain([null()]));
            self.environment = (variables.leak(), pointers.leak());
        }
        // SAFETY: these are the types that POSIX gives, and no thread runs in the namespace.
        unsafe {
            *self.libc.symbol::<*mut *const *const c_char>(c"environ")? = self.environment.1.as_ptr();
            // glibc has set up `isalpha` and its like only for the thread that made the namespace.
            self.libc.symbol::<extern "C" fn(isize) -> isize>(c"uselocale")?(LC_GLOBAL_LOCALE);
        }
        Library::open(self.id, &CString::new(path).unwrap_or_default(), 0)
    }

    /// Closes the devices, and unloads `libfabric`, in which nothing may be open any more.
    pub fn unload(&mut self, libfabric: Library) -> Result<(), String> {
        // This one waits for 0.2 s whenever it is loaded, and knows nothing of the network.
        drop(Library::open(self.id, c"libpsm_infinipath.so.1", RTLD_NOLOAD | RTLD_NODELETE));
        let rdmacm = Library::open(self.id, c"librdmacm.so.1", RTLD_NOLOAD);
        // Providers in files of their own keep libfabric loaded, and only its destructor lets go of them.
        if self.loaded().any(|path| path.ends_with("-fi.so")) {
            libfabric.finalize();
        }
        drop(libfabric);
        rdmacm.map_or(Ok(()), |rdmacm| close_devices(&rdmacm))?;
        // What still needs libibverbs is a driver, which that has opened once and forgotten.
        for path in Vec::from_iter(self.loaded()) {
            let library = Library::open(self.id, &CString::new(path).unwrap_or_default(), RTLD_NOLOAD);
            // SAFETY: the function is not called.
            let needs_verbs = |it: &Library| unsafe { it.symbol::<usize>(c"ibv_open_device") }.is_ok();
            if let Some(driver) =
                library.ok().filter(|it| needs_verbs(it) && !it.path().contains("/libibverbs.so"))
            {
                drop(Library(driver.0));
            }
        }
        // SAFETY: that is its type. What is free in the heap would be in the snapshot otherwise.
        unsafe { self.libc.symbol::<extern "C" fn(usize) -> c_int>(c"malloc_trim")?(0) };
        let is_stale =
            |path: &String| ["/libfabric.so", "/libibverbs.so"].iter().any(|name| path.contains(name));
        self.loaded().find(is_stale).map_or(Ok(()), |library| Err(format!("{library} cannot be unloaded")))
    }

    fn loaded(&self) -> impl Iterator<Item = String> {
        // SAFETY: only the holder of the layer's lock loads and unloads here, so the list stays as it is.
        std::iter::successors(Some(self.libc.link_map()), |map| unsafe { map.next.as_ref() })
            .map(|map| text(map.path))
    }
}

fn close_devices(rdmacm: &Library) -> Result<(), String> {
    // SAFETY: these are the types in rdma-core's manual. The list has `count` devices, which nothing uses any more.
    unsafe {
        let list = rdmacm.symbol::<extern "C" fn(&mut c_int) -> *mut *mut c_void>(c"rdma_get_devices")?;
        let free = rdmacm.symbol::<extern "C" fn(*mut *mut c_void)>(c"rdma_free_devices")?;
        let close = rdmacm.symbol::<extern "C" fn(*mut c_void) -> c_int>(c"ibv_close_device")?;
        let mut count = 0;
        let devices = list(&mut count);
        if !devices.is_null() {
            (0..count as usize).for_each(|index| _ = close(*devices.add(index)));
            free(devices);
        }
    }
    Ok(())
}

/// A string of C's, or nothing for a null pointer.
pub fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the callers pass what the dynamic linker or libfabric has given as a string.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}
