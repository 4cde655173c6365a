//! The GPUs that a job may use on this host.

use std::ffi::OsStr;

use super::Environment;

/// How many GPUs a job that is started here may use.
pub fn gpus() -> u32 {
    visible_gpus(&std::env::vars_os().collect()).1.len() as u32
}

/// The variable that limits a rank's GPUs, and those that the job may use.
pub fn visible_gpus(variables: &Environment) -> (&'static str, Vec<String>) {
    for name in ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"] {
        if let Some(list) = variables.get(OsStr::new(name)) {
            return (
                name,
                list.to_string_lossy()
                    .split(',')
                    .map(str::trim)
                    .filter(|gpu| !gpu.is_empty())
                    .map(String::from)
                    .collect(),
            );
        }
    }
    // CUDA numbers the devices that it can open from 0, whatever their files are called.
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
    let devices = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    let count = devices.filter(|device| device.file_name().to_str().is_some_and(is_gpu)).count();
    ("CUDA_VISIBLE_DEVICES", (0..count).map(|gpu| gpu.to_string()).collect())
}
