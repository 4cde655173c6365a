//! Names that are used once.

use crate::Error;

/// Text that no other process or call comes up with.
pub(crate) fn nonce() -> Result<String, Error> {
    let mut bytes = [0; 16];
    // A request this small is never cut short.
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))
        .map_err(|error| Error::other(format!("cannot get random bytes: {error}")))?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}
