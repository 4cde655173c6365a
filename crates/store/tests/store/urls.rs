//! The names of stores.

use rankrun_store::{Serve, Url};

use crate::assert_says;

#[test]
fn a_url_says_where_and_who_serves() {
    let tcp = |host: &str, serve| Url::Tcp { host: host.into(), port: 7, serve };
    for (text, url) in [
        ("tcp://node_1:7/", tcp("node_1", Serve::IfFirst)),
        ("tcp://[::1]:7?serve=yes", tcp("::1", Serve::Yes)),
        ("tcp://h:7?serve=pytorch", tcp("h", Serve::PyTorch)),
        ("tcp://10.0.0.1:7?serve=no", tcp("10.0.0.1", Serve::No)),
        ("rankrun:", Url::Launcher),
        ("file://./here", Url::Directory("./here".into())),
    ] {
        assert_eq!(text.parse::<Url>().unwrap(), url);
    }
}

#[test]
fn no_password_shows_in_a_url_or_in_its_refusal() {
    let url: Url = "redis://ada:hunter2@db:1/2?prefix=p".parse().unwrap();
    assert_eq!(format!("{url:?}"), "Redis(redis://db:1/2)");
    let wrong = "hunter2 file://hunter2 tcp://hunter2 tcp://h:0 tcp://:hunter2@h:1 tcp://h:1?hunter2 rediss://:hunter2@h \
                 redis://:hunter2/x@h redis://:hunter2@h/x redis://h?password=hunter2 redis://h?expire=0 redis://h#hunter2";
    for text in wrong.split(' ') {
        assert!(!assert_says(text.parse::<Url>(), &["not the URL of a store", "help:"]).contains("hunter2"));
    }
}
