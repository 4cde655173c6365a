//! What cannot be saved is refused by name, and the job runs on.

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};

use rankrun_freeze::Error;
use rustix::process::{WaitId, WaitIdOptions, waitid};
use sys::process::Setup;

use crate::keeper::{Job, compile};
use crate::resources::shell;

crate::cases![
    connection_to_the_name_service_comes_back_closed,
    unknown_kernel_objects_and_seccomp_filters_are_refused,
    netlink_socket_is_waited_out,
    pipe_whose_other_end_is_on_its_way_is_waited_out,
    tcp_connection_to_the_outside_runs_on_and_comes_back_reset,
    unix_connection_to_the_outside_comes_back_closed,
    pipe_to_the_outside_is_refused,
    thread_that_does_not_stop_fails_the_snapshot_and_runs_on_later,
    rank_that_has_just_exited_is_left_for_its_parent,
];

#[track_caller]
fn is_refused(job: Job, why: &str) {
    let error = job.save().unwrap_err();
    let text = error.to_string();
    assert!(
        matches!(error, Error::Refused { .. }) && text.contains("rank 0") && text.contains(why),
        "{text}"
    );
    job.finish();
}

fn holding(what: &str) -> Job {
    let mut command = compile("unsavable");
    command.arg(what);
    Job::start(command)
}

fn unknown_kernel_objects_and_seccomp_filters_are_refused() {
    is_refused(holding("inotify"), "descriptor 3 is anon_inode:inotify");

    is_refused(holding("seccomp"), "it has installed a seccomp filter");
}

fn netlink_socket_is_waited_out() {
    let job = holding("netlink");
    assert!(matches!(job.save(), Err(Error::NotNow { why }) if why.ends_with("has a netlink socket open")));
    job.finish();
}

fn pipe_whose_other_end_is_on_its_way_is_waited_out() {
    let job = holding("passing");
    assert!(matches!(job.save(), Err(Error::NotNow { why }) if why.ends_with("on their way to it")));
    job.finish();
}

fn holding_descriptor(end: impl Into<OwnedFd>, script: &str) -> Job {
    let mut command = shell(script);
    Setup { descriptor: Some((end.into(), 7)), ..Setup::default() }.apply(&mut command);
    Job::start(command)
}

fn tcp_connection_to_the_outside_runs_on_and_comes_back_reset() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let script = "echo ready; read go; echo alive >&7; echo ready; read go; LC_ALL=C cat <&7; read go";
    let (mut job, mut outside) =
        (holding_descriptor(TcpStream::connect(address).unwrap(), script), listener.accept().unwrap().0);
    job.save().unwrap();
    assert!(
        matches!(&job.outside.borrow()[..], [it] if it.starts_with("rank 0") && it.ends_with(&address.to_string()))
    );
    job.proceed();
    job.expect("ready");
    outside.read_exact(&mut [0; 6]).unwrap();
    let mut job = job.restart();
    job.proceed();
    job.expect("cat: -: Connection reset by peer");
    job.finish();
}

fn unix_connection_to_the_outside_comes_back_closed() {
    let (socket, _peer) = UnixStream::pair().unwrap();
    holding_descriptor(socket, "echo ready; read go; cat <&7").restart().finish();
}

fn pipe_to_the_outside_is_refused() {
    let (pipe, _writer) = std::io::pipe().unwrap();
    is_refused(holding_descriptor(pipe, "echo ready; read go"), "descriptor 7 is a pipe");
}

fn thread_that_does_not_stop_fails_the_snapshot_and_runs_on_later() {
    let job = holding("vfork");
    assert!(matches!(job.save(), Err(Error::Stuck { why }) if why.starts_with("rank 0")));
    job.finish();
}

fn rank_that_has_just_exited_is_left_for_its_parent() {
    let job = Job::spawn(shell("exit 3"));
    let status =
        || waitid(WaitId::Pid(job.rank), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap().unwrap();
    status();
    assert!(matches!(job.save(), Err(Error::NotNow { .. })));
    assert_eq!(status().exit_status(), Some(3));
}

fn connection_to_the_name_service_comes_back_closed() {
    std::fs::create_dir_all("sss/pipes").unwrap();
    let service = UnixListener::bind("sss/pipes/nss").unwrap();
    let client = UnixStream::connect("sss/pipes/nss").unwrap();
    let _accepted = service.accept().unwrap();
    holding_descriptor(client, "echo ready; read go; cat <&7").restart().finish();
}
