//! A receive from any rank in a job of one rank, where only the rank's own threads can send.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use rankrun_client::{Error, Job};

fn main() {
    let job = Job::current().unwrap();
    a_receive_that_nobody_can_answer_fails_and_says_why(job);
    a_receive_with_a_timeout_waits_it_out(job);
    a_message_to_the_rank_itself_is_received(job);
    a_receive_waits_while_another_thread_lives_and_fails_after_its_end(job);
}

fn a_receive_that_nobody_can_answer_fails_and_says_why(job: &Job) {
    let Err(Error::Dead { rank: 0, message }) = job.recv(7, None, None) else { panic!("it did not fail") };
    assert_eq!(
        message,
        "no sender is left for a message with tag 7: the job has one rank, which has no other thread"
    );
}

fn a_receive_with_a_timeout_waits_it_out(job: &Job) {
    assert!(matches!(job.recv(7, None, Duration::from_millis(200)), Err(Error::Timeout { .. })));
}

fn a_message_to_the_rank_itself_is_received(job: &Job) {
    job.send(0, 7, b"own").unwrap();
    assert_eq!(job.recv(7, None, None).unwrap().data, "own");
}

fn a_receive_waits_while_another_thread_lives_and_fails_after_its_end(job: &'static Job) {
    // The interrupt is asked once for each turn of a wait, so the thread sends only after several.
    let ((start, started), turns) = (mpsc::channel(), AtomicU32::new(0));
    job.set_interrupt(move || turns.fetch_add(1, Ordering::Relaxed) == 3 && start.send(()).is_err());
    std::thread::spawn(move || started.recv().map(|()| job.send(0, 7, b"late")));
    assert_eq!(job.recv(7, None, None).unwrap().data, "late");
    assert!(matches!(job.recv(7, None, None), Err(Error::Dead { .. })));
}
