//! The names of endpoints, and MPI's tables of them.

use std::collections::HashMap;

/// MPICH has room for no more.
pub const LENGTH: usize = 64;
const REAL: usize = 10;

/// An id that lasts for the endpoint's life, and where the endpoint was when the name was made: a mark of the provider,
/// and the provider's name for it. MPI keeps the first name for ever, and the layer looks newer ones up by the id.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Name(pub [u8; LENGTH]);

impl Name {
    /// `None` if the `real` name is too long.
    pub fn new(id: u64, provider: &str, real: &[u8]) -> Option<Self> {
        let mut name = [0; LENGTH];
        name[..8].copy_from_slice(&id.to_le_bytes());
        name[8..REAL].copy_from_slice(&mark(provider));
        name.get_mut(REAL..REAL + real.len())?.copy_from_slice(real);
        Some(Self(name))
    }

    pub fn all_in(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks().0.iter().map(|name| Self(*name))
    }

    pub fn id(&self) -> u64 {
        u64::from_le_bytes(self.0.as_chunks().0[0])
    }

    /// The real name, aligned as a socket's address has to be, unless it is another provider's.
    pub fn real(&self, provider: &str) -> Option<[u64; LENGTH / 8]> {
        let mut real = [0; LENGTH];
        real[..LENGTH - REAL].copy_from_slice(&self.0[REAL..]);
        let words = std::array::from_fn(|index| u64::from_ne_bytes(real.as_chunks().0[index]));
        (self.0[8..REAL] == mark(provider)).then_some(words)
    }
}

fn mark(provider: &str) -> [u8; 2] {
    provider.bytes().fold(0u16, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into())).to_le_bytes()
}

/// An address vector. Addresses count up from 0, as MPICH expects, and are never taken back.
#[derive(Default)]
pub struct Table {
    pub names: Vec<Name>,
    addresses: HashMap<u64, u64>,
}

impl Table {
    pub fn insert(&mut self, name: Name) -> u64 {
        *self.addresses.entry(name.id()).or_insert_with(|| {
            self.names.push(name);
            self.names.len() as u64 - 1
        })
    }
}
