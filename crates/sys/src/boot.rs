//! Tells one boot of a machine from every other.

/// The random name that the kernel has drawn for this boot.
pub fn id() -> std::io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}
