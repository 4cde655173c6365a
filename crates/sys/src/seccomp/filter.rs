//! Compiles rules about system calls into a seccomp filter.

use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, c_long, seccomp_data, sock_filter,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// How seccomp names this program's system call convention. Calls in any other pass the filter.
const ARCHITECTURE: u32 = if cfg!(target_arch = "aarch64") { 0xc000_00b7 } else { 0xc000_003e };

/// A condition on the argument with this index. All but `Negative` look at its low 32 bits.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Test {
    /// It is this.
    Is(usize, u32),
    /// It is not this.
    IsNot(usize, u32),
    /// It is at least this.
    AtLeast(usize, u32),
    /// It is less than this.
    Below(usize, u32),
    /// It has one of these bits.
    HasAny(usize, u32),
    /// It has none of these bits.
    HasNone(usize, u32),
    /// It is negative, as a 64-bit number.
    Negative(usize),
}

/// What happens to a call that passes some tests. The first rule that fits decides.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rule {
    call: c_long,
    tests: Vec<Test>,
    action: u32,
}

/// A program for the kernel. Calls that fit none of its rules are allowed.
#[derive(Debug)]
pub struct Filter(pub(super) Vec<sock_filter>);

impl Rule {
    /// The call goes to the supervisor.
    pub fn trap(call: c_long, tests: &[Test]) -> Self {
        Self { call, tests: tests.to_vec(), action: libc::SECCOMP_RET_USER_NOTIF }
    }

    /// The call goes straight to the kernel.
    pub fn allow(call: c_long, tests: &[Test]) -> Self {
        Self { call, tests: tests.to_vec(), action: libc::SECCOMP_RET_ALLOW }
    }

    /// The call fails.
    pub fn refuse(call: c_long, error: Errno) -> Self {
        Self { call, tests: Vec::new(), action: libc::SECCOMP_RET_ERRNO | error.raw_os_error() as u32 }
    }

    /// Whether a filter of `rules` traps a call.
    pub fn traps(rules: &[Self], call: c_long, arguments: [u64; 6]) -> bool {
        let low = |index: usize| arguments[index] as u32;
        let passes = |test: &Test| match *test {
            Test::Is(index, value) => low(index) == value,
            Test::IsNot(index, value) => low(index) != value,
            Test::AtLeast(index, value) => low(index) >= value,
            Test::Below(index, value) => low(index) < value,
            Test::HasAny(index, bits) => low(index) & bits != 0,
            Test::HasNone(index, bits) => low(index) & bits == 0,
            Test::Negative(index) => (arguments[index] as i64) < 0,
        };
        let fitting = rules.iter().find(|rule| rule.call == call && rule.tests.iter().all(passes));
        fitting.is_some_and(|rule| rule.action == libc::SECCOMP_RET_USER_NOTIF)
    }

    /// Ends with the action, and jumps over that if a test fails.
    fn compile(&self) -> Vec<sock_filter> {
        let mut steps = Vec::new();
        for (index, test) in self.tests.iter().enumerate() {
            let (argument, jump, value, wanted) = match *test {
                Test::Is(argument, value) => (argument, BPF_JEQ, value, true),
                Test::IsNot(argument, value) => (argument, BPF_JEQ, value, false),
                Test::AtLeast(argument, value) => (argument, BPF_JGE, value, true),
                Test::Below(argument, value) => (argument, BPF_JGE, value, false),
                Test::HasAny(argument, bits) => (argument, BPF_JSET, bits, true),
                Test::HasNone(argument, bits) => (argument, BPF_JSET, bits, false),
                Test::Negative(argument) => (argument, BPF_JSET, 1 << 31, true),
            };
            let is_second_word = matches!(test, Test::Negative(_)) == cfg!(target_endian = "little");
            steps.push(load(offset_of!(seccomp_data, args) + 8 * argument + 4 * usize::from(is_second_word)));
            let rest = 2 * (self.tests.len() - index) - 1;
            steps.push(if wanted { branch(jump, value, 0, rest) } else { branch(jump, value, rest, 0) });
        }
        steps.push(finish(self.action));
        steps
    }
}

impl Filter {
    /// Calls are looked for in the order of their first rules, so the frequent ones should come first.
    pub fn new(rules: &[Rule]) -> Self {
        let allow = finish(libc::SECCOMP_RET_ALLOW);
        let mut steps =
            vec![load(offset_of!(seccomp_data, arch)), branch(BPF_JEQ, ARCHITECTURE, 1, 0), allow];
        steps.push(load(offset_of!(seccomp_data, nr)));
        for (index, first) in rules.iter().enumerate() {
            let is_same_call = |rule: &&Rule| rule.call == first.call;
            if !rules[..index].iter().any(|rule| is_same_call(&rule)) {
                let block: Vec<_> =
                    rules.iter().filter(is_same_call).flat_map(Rule::compile).chain([allow]).collect();
                steps.push(branch(BPF_JEQ, first.call as u32, 0, block.len()));
                steps.extend(block);
            }
        }
        steps.push(allow);
        Self(steps)
    }
}

fn load(offset: usize) -> sock_filter {
    sock_filter { code: (BPF_LD | BPF_W | BPF_ABS) as u16, jt: 0, jf: 0, k: offset as u32 }
}

/// Skips so many steps if the condition holds, or so many if not.
fn branch(condition: u32, k: u32, holds: usize, fails: usize) -> sock_filter {
    let distance = |steps| u8::try_from(steps).expect("the rules of one call take at most 255 steps");
    sock_filter { code: (BPF_JMP | condition) as u16, jt: distance(holds), jf: distance(fails), k }
}

fn finish(k: u32) -> sock_filter {
    sock_filter { code: BPF_RET as u16, jt: 0, jf: 0, k }
}
