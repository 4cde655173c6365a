//! Which of a CPU's instruction sets a job may have chosen to use. They go by their names in `/proc/cpuinfo`.

use std::{fs, io};

use crate::error::Result;

/// The starts of the names of the extensions that libraries choose their code by, once, when they start.
const FAMILIES: &str = "abm adx aes amx apx avx bmi f16c fma gfni movbe pclmulqdq popcnt rdrand rdseed rdtscp rtm \
    sha_ni sse ssse3 vaes vpclmulqdq xsavec";
const TUNABLE: &str = "glibc.cpu.hwcaps=";
/// glibc's `memmove` goes by this preference, even where AVX is hidden.
const AVX_PREFERENCE: &str = "AVX_Fast_Unaligned_Load";

/// Those of this CPU.
pub fn instruction_sets() -> Result<Vec<String>> {
    let first_flags = io::BufRead::lines(io::BufReader::new(fs::File::open("/proc/cpuinfo")?))
        .find(|line| line.as_ref().map_or(true, |line| line.starts_with("flags")));
    let flags = first_flags.transpose()?.unwrap_or_default();
    Ok(flags.split_whitespace().filter(|flag| may_be_used(flag, u64::MAX)).map(str::to_owned).collect())
}

/// `features` are those that the job has asked the kernel for. Without that permission, AMX instructions fault.
pub fn may_be_used(set: &str, features: u64) -> bool {
    FAMILIES.split_whitespace().any(|family| set.starts_with(family))
        && (features != 0 || !set.starts_with("amx"))
}

/// The instruction sets that `GLIBC_TUNABLES` hides from a process. glibc passes over the names of sets that it
/// does not use; those are the user's word that no other code in the process does.
pub struct CpuMask(Vec<String>);

impl CpuMask {
    pub fn in_environment(environment: &[u8]) -> Self {
        // Before 2.39, glibc overwrites the colons in that variable with zeros.
        let text = String::from_utf8_lossy(environment);
        let tunables =
            text.split(['\0', ':']).map(|part| part.strip_prefix("GLIBC_TUNABLES=").unwrap_or(part));
        let list = tunables.filter_map(|tunable| tunable.strip_prefix(TUNABLE)).next_back();
        let names = list.unwrap_or_default().split(',').filter_map(|name| name.strip_prefix('-'));
        Self(names.map(str::to_owned).collect())
    }

    pub fn hides(&self, set: &str) -> bool {
        glibc_names(set).iter().all(|name| self.0.contains(name))
    }

    /// The variable that hides these sets, with its value.
    pub fn variable_for(sets: &[&str]) -> String {
        let names = Vec::from_iter(sets.iter().flat_map(|set| glibc_names(set)));
        format!("GLIBC_TUNABLES={TUNABLE}-{}", names.join(",-"))
    }
}

fn glibc_names(set: &str) -> Vec<String> {
    match set {
        "abm" => vec!["LZCNT".into()],
        "avx" => vec!["AVX".into(), AVX_PREFERENCE.into()],
        _ => vec![set.to_uppercase()],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advised_variable_hides_the_sets_that_it_was_made_for_and_no_others() {
        let variable = CpuMask::variable_for(&["abm", "avx", "avx512f"]);
        let mask = CpuMask::in_environment(format!("HOME=/\0{variable}\0PATH=/bin:/usr/bin\0").as_bytes());
        let hidden = ["abm", "avx", "avx512f", "avx2", "avx512bw"].map(|set| mask.hides(set));
        assert_eq!(hidden, [true, true, true, false, false]);
    }

    #[test]
    fn avx_is_not_hidden_while_memmove_prefers_it() {
        assert!(!CpuMask::in_environment(b"GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX\0").hides("avx"));
    }
}
