//! What cannot be saved is refused by name, and the job runs on.

use std::net::TcpListener;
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
    tcp_connection_to_the_outside_is_refused,
    pipe_or_unix_socket_to_the_outside_is_refused,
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

fn tcp_connection_to_the_outside_is_refused() {
    let outside = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = outside.local_addr().unwrap();
    let job = holding(&address.port().to_string());
    let _accepted = outside.accept().unwrap();
    is_refused(job, &format!("descriptor 3 is a TCP connection to {address}, outside the job"));
}

fn pipe_or_unix_socket_to_the_outside_is_refused() {
    let ((pipe, _writer), (socket, _peer)) = (std::io::pipe().unwrap(), UnixStream::pair().unwrap());
    for (end, why) in
        [(pipe.into(), "descriptor 7 is a pipe"), (socket.into(), "descriptor 7 is a Unix connection")]
    {
        let mut command = shell("echo ready; read go");
        Setup { descriptor: Some((end, 7)), ..Setup::default() }.apply(&mut command);
        is_refused(Job::start(command), why);
    }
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
    let mut command = shell("echo ready; read go; cat <&7");
    let descriptor = Some((UnixStream::connect("sss/pipes/nss").unwrap().into(), 7));
    Setup { descriptor, ..Setup::default() }.apply(&mut command);
    let _accepted = service.accept().unwrap();
    Job::start(command).restart().finish();
}
