//! The memory that MPI has opened to its peers.
//!
//! The device never learns these keys, so they hold on any network. MPI chooses them, and peers give offsets.

use std::collections::HashMap;

use super::abi::{EACCES, Errno};
use super::buffer::Buffer;

/// A domain's regions by key, each with the access that it allows.
#[derive(Default)]
pub struct Regions(pub HashMap<u64, (Buffer, u64)>);

impl Regions {
    pub fn find(&self, key: u64, offset: u64, length: usize, access: u64) -> Result<Buffer, Errno> {
        let (region, _) = self.0.get(&key).filter(|(_, allowed)| allowed & access == access).ok_or(EACCES)?;
        Some(region.part(offset as usize, length)).filter(|part| part.len() == length).ok_or(EACCES)
    }
}

#[cfg(test)]
mod tests {
    use super::super::abi::{REMOTE_READ, REMOTE_WRITE};
    use super::*;

    #[test]
    fn a_peer_reaches_only_the_bytes_and_the_access_of_a_region() {
        let mut memory = [0, 1, 2, 3];
        let regions = Regions([(7, (Buffer::of(&mut memory), REMOTE_READ))].into());
        let find = |key, offset, length, access| {
            regions.find(key, offset, length, access).map(|it| it.bytes().to_vec())
        };
        assert_eq!(find(7, 1, 3, REMOTE_READ), Ok(vec![1, 2, 3]));
        for refused in [
            (8, 0, 1, REMOTE_READ),
            (7, 2, 3, REMOTE_READ),
            (7, u64::MAX, 2, REMOTE_READ),
            (7, 0, 1, REMOTE_WRITE),
        ] {
            assert_eq!(find(refused.0, refused.1, refused.2, refused.3), Err(EACCES));
        }
    }
}
