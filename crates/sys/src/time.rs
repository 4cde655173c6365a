//! The time of day.

use std::ffi::CString;

/// The local time now, in a `format` of `strftime`. Empty if that does not give up to 255 bytes.
pub fn local_now(format: &str) -> Vec<u8> {
    let (format, mut text) = (CString::new(format).unwrap_or_default(), vec![0u8; 256]);
    // SAFETY: zeros are a valid `tm`, the format ends in a NUL, and `strftime` is told the buffer's size.
    let length = unsafe {
        let (now, mut fields) = (libc::time(std::ptr::null_mut()), std::mem::zeroed::<libc::tm>());
        libc::localtime_r(&now, &mut fields);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &fields)
    };
    text.truncate(length);
    text
}
