//! The streams whose far ends the ranks' parent holds.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rankrun_freeze::Error;
use rustix::io::ioctl_fionread;
use sys::process::Setup;

use crate::keeper::{Job, STDIN, STDOUT, compile};
use crate::resources::shell;

crate::cases![
    full_terminal_is_waited_out_and_loses_no_output,
    port_stays_taken_for_the_job_though_its_socket_has_really_lost_it,
    sockets_keep_unread_bytes_both_ways_though_the_old_port_is_taken,
    pipes_keep_unread_bytes_after_either_end_has_closed,
    terminal_keeps_unread_output_after_the_rank_has_closed_it,
];

const PMI: u64 = 10;
const LISTENER: u64 = 11;
const EARLY: u64 = 12;
const ABANDONED: u64 = 13;
const TERMINAL: u64 = 14;

/// Starts a script whose descriptor 7 is a terminal of ours.
fn with_terminal(script: &str) -> Job {
    let ((master, slave), mut command) = (sys::terminal::open((24, 80)).unwrap(), shell(script));
    Setup { descriptor: Some((slave, 7)), ..Setup::default() }.apply(&mut command);
    let mut job = Job::spawn(command);
    job.ours.push((TERMINAL, master));
    job
}

#[track_caller]
fn expect(mut end: impl Read, text: &str) {
    let mut got = [0; 64];
    let length = end.read(&mut got).unwrap();
    assert_eq!(String::from_utf8_lossy(&got[..length]), text);
}

fn sockets_keep_unread_bytes_both_ways_though_the_old_port_is_taken() {
    let (listener, (mut pmi, its_pmi)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), UnixStream::pair().unwrap());
    let mut command = compile("client");
    command.arg(listener.local_addr().unwrap().port().to_string());
    Setup { descriptor: Some((its_pmi.into(), 50)), ..Setup::default() }.apply(&mut command);
    let mut job = Job::start(command);
    pmi.write_all(b"reply").unwrap();
    job.ours.extend([(PMI, pmi.into()), (LISTENER, listener.try_clone().unwrap().into())]);
    assert!(matches!(job.save(), Err(Error::NotNow { .. })), "its connections have not been accepted");

    let [mut early, mut dropped, abandoned] = [(); 3].map(|()| listener.accept().unwrap().0);
    early.write_all(b"welcome").unwrap();
    dropped.write_all(b"sorry").unwrap();
    drop(dropped);
    job.ours.extend([(EARLY, early.into()), (ABANDONED, abandoned.into())]);

    // `listener` stays open, and so keeps the port.
    let mut job = job.restart().restart();
    job.proceed();
    job.expect("ready");
    for (label, text) in [(PMI, "request"), (EARLY, "hello"), (ABANDONED, "bye"), (ABANDONED, "")] {
        expect(job.end(label), text);
    }
    expect(TcpListener::from(OwnedFd::from(job.end(LISTENER))).accept().unwrap().0, "late");
    job.finish();
}

fn pipes_keep_unread_bytes_after_either_end_has_closed() {
    let mut job = Job::start(shell("echo ready; echo unread; kill -STOP $$; cat"));
    job.await_stop();
    job.end(STDIN).write_all(b"input\n").unwrap();
    job.ours.retain(|&(label, _)| label != STDIN);
    // A job that was stopped by a signal comes back running.
    let job = job.restart();
    assert_eq!(io::read_to_string(job.end(STDOUT)).unwrap(), "unread\ninput\n");
}

fn terminal_keeps_unread_output_after_the_rank_has_closed_it() {
    let mut job = with_terminal("echo parting >&7; exec 7>&-; echo ready; read go");
    job.expect("ready");
    let job = job.restart();
    let (mut terminal, mut output): (File, _) = (job.end(TERMINAL), String::new());
    assert_eq!(terminal.read_to_string(&mut output).unwrap_err().raw_os_error(), Some(libc::EIO));
    assert_eq!(output.trim_end(), "parting");
    job.finish();
}

fn port_stays_taken_for_the_job_though_its_socket_has_really_lost_it() {
    let mut job = Job::spawn(compile("ports"));
    let port: u16 = job.line().parse().unwrap();
    job.expect("ready");
    let snapshot = job.save_and_kill();
    let squatter = TcpListener::bind(("127.0.0.1", port)).unwrap();
    let job = Job::restore(&snapshot).unwrap();
    drop(squatter);
    job.finish();
}

fn full_terminal_is_waited_out_and_loses_no_output() {
    let job = with_terminal("exec seq 10000 >&7");
    while ioctl_fionread(job.end(TERMINAL)).unwrap() < 4095 {
        std::thread::yield_now();
    }
    assert!(matches!(job.save(), Err(Error::NotNow { why }) if why.contains("terminal is full")));
    let mut output = String::new();
    let mut terminal = job.end(TERMINAL);
    rustix::io::ioctl_fionbio(&terminal, true).unwrap();
    while terminal.read_to_string(&mut output).unwrap_err().kind() == std::io::ErrorKind::WouldBlock {
        job.waits.serve();
    }
    assert!(output.lines().eq((1..=10_000).map(|number| number.to_string())));
}
