//! Memory that is lent for an operation.

use super::abi::{EINVAL, Errno, Iov, Vector};

/// Memory that stays valid, and is left to the layer, until the operation that it was given to completes. That is
/// libfabric's rule for MPI's buffers, and the layer keeps its own for as long.
#[derive(Clone, Copy)]
pub struct Buffer(Iov);

impl Buffer {
    pub const EMPTY: Self = Self(Iov::EMPTY);

    pub fn lent(base: *mut u8, length: usize) -> Self {
        Self(Iov { base, length })
    }

    pub fn of(bytes: &mut [u8]) -> Self {
        Self::lent(bytes.as_mut_ptr(), bytes.len())
    }

    /// The layer tells MPI that a vector may have one part.
    pub fn only(iov: *const Iov, count: usize) -> Result<Self, Errno> {
        match count {
            0 => Ok(Self::EMPTY),
            // SAFETY: the caller of libfabric has given an array of `count` parts.
            1 => Ok(Self(unsafe { *iov })),
            _ => Err(EINVAL),
        }
    }

    /// Copies the parts of a vector into one.
    pub fn gather(iov: *const Iov, count: usize) -> Vec<u8> {
        let parts = (0..count).flat_map(|index| Self::only(iov.wrapping_add(index), 1));
        parts.fold(Vec::new(), |mut bytes, part| {
            bytes.extend(part.bytes());
            bytes
        })
    }

    pub fn vector(&self, address: u64) -> Vector {
        Vector { iov: &self.0, descriptors: 0, count: usize::from(self.len() > 0), address }
    }

    pub fn base(self) -> *mut u8 {
        self.0.base
    }

    pub fn len(self) -> usize {
        self.0.length
    }

    /// As much as there is of `length` bytes from `offset` on.
    pub fn part(self, offset: usize, length: usize) -> Self {
        let offset = offset.min(self.len());
        Self::lent(self.base().wrapping_add(offset), length.min(self.len() - offset))
    }

    pub fn pieces(self, length: usize) -> impl ExactSizeIterator<Item = Self> {
        (0..self.len().div_ceil(length)).map(move |index| self.part(index * length, length))
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: see the type. An empty buffer may have no address.
        if self.len() == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.base(), self.len()) } }
    }

    /// Copies in as much of `bytes` as fits, and says how much that is.
    pub fn fill(self, bytes: &[u8]) -> usize {
        let length = self.len().min(bytes.len());
        // SAFETY: see the type. Any address will do for no bytes.
        unsafe { std::ptr::copy(bytes.as_ptr(), self.base(), length) };
        length
    }
}

impl TryFrom<&Vector> for Buffer {
    type Error = Errno;

    fn try_from(vector: &Vector) -> Result<Self, Errno> {
        Self::only(vector.iov, vector.count)
    }
}
