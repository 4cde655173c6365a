//! Atomic operations on integers and floats. The target's layer does them, one at a time and exactly once.

use std::ffi::c_int;

use super::abi::{EOPNOTSUPP, Errno};
use super::packet::INLINE;

const MIN: u8 = 0;
const MAX: u8 = 1;
const SUM: u8 = 2;
const PROD: u8 = 3;
const LOR: u8 = 4;
const LAND: u8 = 5;
const BOR: u8 = 6;
const BAND: u8 = 7;
const LXOR: u8 = 8;
const BXOR: u8 = 9;
const READ: u8 = 10;
const WRITE: u8 = 11;
const CSWAP: u8 = 12;
/// By datatype: signed and unsigned integers of each width, then `float` and `double`.
const SIZES: [usize; 10] = [1, 1, 2, 2, 4, 4, 8, 8, 4, 8];
const FLOAT: u8 = 8;

/// libfabric's three families of atomic calls.
#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Update,
    Fetch,
    Compare,
}

#[derive(Clone, Copy)]
pub struct Atomic {
    pub family: Family,
    datatype: u8,
    operation: u8,
    count: usize,
}

impl Atomic {
    /// MPICH asks which operations there are, and does the others with messages of its own.
    pub fn new(family: Family, datatype: c_int, operation: c_int, count: usize) -> Result<Self, Errno> {
        let (Ok(datatype), Ok(operation)) = (u8::try_from(datatype), u8::try_from(operation)) else {
            return Err(EOPNOTSUPP);
        };
        let is_offered = match operation {
            BOR | BAND | BXOR if datatype >= FLOAT => false,
            MIN..=BXOR | WRITE => family != Family::Compare,
            READ => family == Family::Fetch,
            CSWAP => family == Family::Compare,
            _ => false,
        };
        let atomic = Self { family, datatype, operation, count };
        let is_valid = is_offered && usize::from(datatype) < SIZES.len() && count <= atomic.max_count();
        if is_valid { Ok(atomic) } else { Err(EOPNOTSUPP) }
    }

    pub fn size(self) -> usize {
        SIZES[usize::from(self.datatype)]
    }

    /// As many as fit into one packet, with the values to compare with.
    pub fn max_count(self) -> usize {
        INLINE / 2 / self.size()
    }

    pub fn length(self) -> usize {
        self.count * self.size()
    }

    pub fn only_reads(self) -> bool {
        self.operation == READ
    }

    pub fn encode(self) -> u64 {
        (self.count as u64) << 32
            | u64::from(u32::from_le_bytes([self.family as u8, self.datatype, self.operation, 0]))
    }

    pub fn decode(word: u64) -> Result<Self, Errno> {
        let [family, datatype, operation, ..] = word.to_le_bytes();
        let family =
            *[Family::Update, Family::Fetch, Family::Compare].get(usize::from(family)).ok_or(EOPNOTSUPP)?;
        Self::new(family, datatype.into(), operation.into(), (word >> 32) as usize)
    }

    /// Changes `target` by the `payload`, which has the operands and then any values to compare with.
    pub fn apply(self, target: &mut [u8], payload: &[u8]) {
        let (operands, expected) = payload.split_at(target.len().min(payload.len()));
        macro_rules! each {
            ($type:ty, |$a:ident, $b:ident| { $($operation:ident => $value:expr),* }) => {{
                let (operands, expected) = (operands.as_chunks().0, expected.as_chunks().0);
                for (index, (element, operand)) in target.as_chunks_mut().0.iter_mut().zip(operands).enumerate() {
                    let ($a, $b) = (<$type>::from_ne_bytes(*element), <$type>::from_ne_bytes(*operand));
                    let is_set = |value| value != <$type>::default();
                    let result = match self.operation {
                        $($operation => $value,)*
                        MIN if $b < $a => $b,
                        MAX if $b > $a => $b,
                        LOR => u8::from(is_set($a) || is_set($b)) as $type,
                        LAND => u8::from(is_set($a) && is_set($b)) as $type,
                        LXOR => u8::from(is_set($a) != is_set($b)) as $type,
                        WRITE => $b,
                        CSWAP if expected.get(index).map(|it| <$type>::from_ne_bytes(*it)) == Some($a) => $b,
                        _ => $a,
                    };
                    *element = result.to_ne_bytes();
                }
            }};
        }
        macro_rules! integers {
            ($type:ty) => {
                each!($type, |a, b| { SUM => a.wrapping_add(b), PROD => a.wrapping_mul(b), BOR => a | b, BAND => a & b, BXOR => a ^ b })
            };
        }
        match self.datatype {
            0 => integers!(i8),
            1 => integers!(u8),
            2 => integers!(i16),
            3 => integers!(u16),
            4 => integers!(i32),
            5 => integers!(u32),
            6 => integers!(i64),
            7 => integers!(u64),
            FLOAT => each!(f32, |a, b| { SUM => a + b, PROD => a * b }),
            _ => each!(f64, |a, b| { SUM => a + b, PROD => a * b }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_i16(family: Family, operation: u8, target: [i16; 2], payload: &[i16]) -> [i16; 2] {
        let sent = Atomic::new(family, 2, operation.into(), 2).unwrap().encode();
        let mut target = target.map(i16::to_ne_bytes);
        let payload = Vec::from_iter(payload.iter().flat_map(|value| value.to_ne_bytes()));
        Atomic::decode(sent).unwrap().apply(target.as_flattened_mut(), &payload);
        target.map(i16::from_ne_bytes)
    }

    #[test]
    fn each_operation_gives_what_libfabrics_manual_says() {
        let results = [[-3, 0], [6, 5], [3, 5], [-18, 0], [1, 1], [1, 0], [-1, 5], [4, 0], [0, 1], [-5, 5]];
        for (operation, result) in (MIN..=BXOR).zip(results) {
            assert_eq!(on_i16(Family::Update, operation, [6, 0], &[-3, 5]), result, "operation {operation}");
        }
        assert_eq!(on_i16(Family::Fetch, READ, [6, 0], &[]), [6, 0]);
        assert_eq!(on_i16(Family::Fetch, WRITE, [6, 0], &[1, 2]), [1, 2]);
        assert_eq!(on_i16(Family::Compare, CSWAP, [6, 0], &[1, 2, 6, 9]), [1, 0]);
    }

    #[test]
    fn what_is_not_offered_is_refused() {
        for (family, datatype, operation, count) in [
            (Family::Update, 9, BOR, 1),
            (Family::Update, 10, SUM, 1),
            (Family::Fetch, 4, CSWAP, 1),
            (Family::Fetch, 7, SUM, 1025),
        ] {
            assert!(Atomic::new(family, datatype, operation.into(), count).is_err());
        }
    }
}
