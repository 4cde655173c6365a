//! Two hosts in network namespaces, each a process that runs the same code, joined by a veth pair.

use std::fs::{self, File};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{self, Command};
use std::sync::OnceLock;

use rustix::process::{WaitOptions, getegid, geteuid, getpid};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// This host's number and its line to the other. Unset in a case that has only one.
static THIS_HOST: OnceLock<(u32, UnixStream)> = OnceLock::new();

pub fn become_root_over_own_mounts() {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS);
    fs::write("/proc/self/setgroups", "deny").unwrap();
    fs::write("/proc/self/uid_map", format!("0 {user} 1")).unwrap();
    fs::write("/proc/self/gid_map", format!("0 {group} 1")).unwrap();
}

pub fn on_two_hosts(case: fn(u32)) {
    become_root_over_own_mounts();
    let mut lines = Vec::from(<[_; 2]>::from(UnixStream::pair().unwrap()));
    for host in 0..2 {
        let line = lines.pop().unwrap();
        if sys::process::fork().unwrap().is_none() {
            drop(lines);
            THIS_HOST.set((host, line)).unwrap();
            rustix::process::set_child_subreaper(Some(getpid())).unwrap();
            plug_in(host);
            process::exit(std::panic::catch_unwind(|| case(host)).is_err().into());
        }
    }
    for _ in 0..2 {
        assert_eq!(rustix::process::wait(WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
    }
}

pub fn host() -> u32 {
    THIS_HOST.get().map_or(0, |&(host, _)| host)
}

/// Where the other host reaches this one.
pub fn address() -> IpAddr {
    let addresses = sys::interface::addresses().unwrap().into_iter().map(|address| address.ip);
    let mut outward = addresses.filter(|ip| THIS_HOST.get().is_some() && !ip.is_loopback());
    outward.next().unwrap_or(Ipv4Addr::LOCALHOST.into())
}

/// Every host's value, in order of host.
pub fn gather<T: Serialize + DeserializeOwned>(own: T) -> Vec<T> {
    let Some((host, line)) = THIS_HOST.get() else { return vec![own] };
    (&*line).write_all(&rmp_serde::to_vec(&own).unwrap()).unwrap();
    let other = rmp_serde::from_read(line).expect("the other host has failed");
    if *host == 0 { vec![own, other] } else { vec![other, own] }
}

pub fn barrier() {
    gather(());
}

/// Makes this host another machine, as far as the network can tell.
pub fn readdress(address: &str) {
    barrier();
    ip(&format!("address flush dev eth{}", host()));
    ip(&format!("address add {address}/24 dev eth{}", host()));
    barrier();
}

/// Moves host 1 onto the machine of host 0.
pub fn move_in_together() {
    // An empty namespace would go, and take both ends of the veth pair with it.
    std::mem::forget(File::open("/proc/self/ns/net").unwrap());
    let machine = File::open(format!("/proc/{}/ns/net", gather(process::id())[0])).unwrap();
    move_into_link_name_space(machine.as_fd(), None).unwrap();
    barrier();
}

fn plug_in(host: u32) {
    unshare(UnshareFlags::NEWNET);
    let pids = gather(process::id());
    if host == 0 {
        ip(&format!("link add eth0 type veth peer name eth1 netns {}", pids[1]));
    }
    barrier();
    ip("link set lo up");
    ip(&format!("link set eth{host} up"));
}

fn unshare(flags: UnshareFlags) {
    // SAFETY: no kind of namespace changes which descriptors this process has.
    unsafe { unshare_unsafe(flags) }.unwrap();
}

fn ip(arguments: &str) {
    let path = "/usr/sbin:/usr/bin:/sbin:/bin";
    assert!(Command::new("ip").env("PATH", path).args(arguments.split(' ')).status().unwrap().success());
}
