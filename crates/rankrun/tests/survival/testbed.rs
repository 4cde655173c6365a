//! The test bed itself, where the other tests would show a fault of its own only now and then.

use testkit::Site;

#[test]
fn a_crashed_host_boots_while_packets_arrive_for_it() {
    let Some(site) = Site::cluster(1) else { return };
    site.write(
        "sender.py",
        "import socket\n\
         sender, address = socket.socket(type=socket.SOCK_DGRAM), (socket.gethostbyname('node1'), 9)\n\
         print('sending', flush=True)\n\
         while True: sender.sendto(b'', address)\n",
    );
    let mut sender = site.shell("exec python3 sender.py").start();
    sender.await_output("sending");
    for _ in 0..5 {
        site.testbed("crash node1");
        site.testbed("boot node1");
        let neighbours = site.testbed("on node1 ip neighbor show to 10.77.0.254");
        assert!(neighbours.contains("PERMANENT"), "{neighbours}");
    }
    assert!(sender.is_running());
}
