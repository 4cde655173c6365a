//! The memory of Python's objects, lent to the crates without a copy.
//!
//! As with any native code, a program must not change a buffer from another thread during a call, nor resize a
//! tensor. The slices here are sound on that promise.

use std::borrow::Cow;
use std::ffi::{CStr, c_char};
use std::ptr::NonNull;

use collective::{Array, ArrayMut};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyList, PyTuple};

use crate::elements::Elements;
use crate::errors::invalid;
use crate::tensor;

/// The memory of a buffer or a tensor, which stays in place while this lives.
pub struct Buffer {
    memory: NonNull<[u8]>,
    pub elements: Elements,
    is_writable: bool,
    _lender: Lender,
}

#[expect(dead_code, reason = "they are only kept")]
enum Lender {
    Buffer(View),
    Tensor(Py<PyAny>),
}

// SAFETY: the memory is plain bytes, and the lender may be kept and dropped on any thread.
unsafe impl Send for Buffer {}
// SAFETY: the same, and a shared one only reads.
unsafe impl Sync for Buffer {}

/// A buffer that may be written.
pub struct BufferMut(Buffer);

/// One buffer, or a list or tuple of them.
pub struct Parts(Vec<Buffer>);

/// A buffer that an object has exported. PyO3's own refuses those without strides, as ctypes has them.
struct View(Box<ffi::Py_buffer>);

impl View {
    fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        // Boxed, since it may point into itself.
        let mut view = Box::new_uninit();
        // SAFETY: this thread is attached, and the call fills the view unless it fails.
        unsafe {
            match ffi::PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), ffi::PyBUF_FULL_RO) {
                0 => Ok(Self(view.assume_init())),
                _ => Err(PyErr::fetch(object.py())),
            }
        }
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the view was filled, is released once, and the thread is attached meanwhile.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

impl Buffer {
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        // SAFETY: the object is alive, and this thread is attached.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0 {
            return Self::of_view(View::of(object)?);
        }
        let Some((address, length, elements)) = tensor::memory_of(object)? else {
            let kind = object.get_type().name()?;
            return Err(invalid(format!(
                "a {kind} is not a buffer\n  help: use bytes, an array or a tensor"
            )));
        };
        let memory = span(std::ptr::with_exposed_provenance_mut(address), length);
        Ok(Self { memory, elements, is_writable: true, _lender: Lender::Tensor(object.clone().unbind()) })
    }

    fn of_view(view: View) -> PyResult<Self> {
        // SAFETY: the view is filled, this thread is attached, and a format is a C string that lasts with its view.
        let (is_contiguous, format) = unsafe {
            let format = if view.0.format.is_null() { c"B" } else { CStr::from_ptr(view.0.format) };
            (ffi::PyBuffer_IsContiguous(&*view.0, b'C' as c_char) != 0, format)
        };
        if !is_contiguous {
            return Err(invalid("the array is not contiguous\n  help: use numpy.ascontiguousarray"));
        }
        let elements = Elements::of_format(format, view.0.itemsize as usize)
            .ok_or_else(|| invalid("the array holds Python objects\n  help: give it a numeric type"))?;
        let memory = span(view.0.buf.cast(), view.0.len as usize);
        Ok(Self { memory, elements, is_writable: view.0.readonly == 0, _lender: Lender::Buffer(view) })
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the lender keeps the memory, and see the module's comment.
        unsafe { self.memory.as_ref() }
    }
}

fn span(start: *mut u8, length: usize) -> NonNull<[u8]> {
    NonNull::new(start).map_or(NonNull::from(&[][..]), |start| NonNull::slice_from_raw_parts(start, length))
}

impl BufferMut {
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        match Buffer::of(object)? {
            buffer if buffer.is_writable => Ok(Self(buffer)),
            _ => Err(invalid("the buffer is read-only\n  help: use a bytearray, or a copy of the array")),
        }
    }

    /// For a collective that could write it but will not: a read-only buffer is copied.
    pub fn or_copy(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        match Buffer::of(object)? {
            buffer if buffer.is_writable => Ok(Self(buffer)),
            buffer => {
                let copy = Buffer::of(&PyByteArray::new(object.py(), buffer.bytes()))?;
                Ok(Self(Buffer { elements: buffer.elements, ..copy }))
            }
        }
    }

    pub fn elements(&self) -> Elements {
        self.0.elements
    }

    #[inline]
    pub fn array(&mut self) -> collective::Result<ArrayMut<'_>> {
        let (data_type, _) = self.elements().carrier();
        ArrayMut::from_bytes(self.as_mut(), data_type)
    }

    /// Runs a collective from `input` to `output`, either of which may be missing. They may overlap.
    pub fn fill(
        context: &collective::Context,
        input: Option<&Buffer>,
        output: Option<&mut Self>,
        run: impl FnOnce(Array, ArrayMut) -> collective::Result<()>,
    ) -> collective::Result<()> {
        // An earlier request may still be writing what is copied here.
        context.drain()?;
        let mut bytes = Cow::Borrowed(input.map_or(&[][..], Buffer::bytes));
        if let Some(written) = output.as_ref().map(|output| output.0.bytes().as_ptr_range()) {
            let read = bytes.as_ptr_range();
            if read.start < written.end && written.start < read.end {
                bytes.to_mut();
            }
        }
        let data_type = input.map_or(collective::DataType::U8, |input| input.elements.carrier().0);
        run(Array::from_bytes(&bytes, data_type)?, output.map_or(Ok((&mut [0u8; 0]).into()), Self::array)?)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self.bytes()
    }
}

impl AsMut<[u8]> for BufferMut {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for reading, and the lender allows writing.
        unsafe { self.0.memory.as_mut() }
    }
}

impl Parts {
    pub fn slices(&self) -> Vec<&[u8]> {
        self.0.iter().map(Buffer::bytes).collect()
    }
}

impl FromPyObject<'_, '_> for Buffer {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Self::of(&object)
    }
}

impl FromPyObject<'_, '_> for BufferMut {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Self::of(&object)
    }
}

impl FromPyObject<'_, '_> for Parts {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            object.try_iter()?.map(|part| Buffer::of(&part?)).collect::<PyResult<_>>().map(Self)
        } else {
            Ok(Self(vec![Buffer::of(&object)?]))
        }
    }
}
