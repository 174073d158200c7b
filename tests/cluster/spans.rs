//! The tracing spans of a put and a get.

use std::io::{Read, Seek};

use tracing_subscriber::fmt::format::FmtSpan;

use crate::support::*;

#[test]
fn a_put_and_a_get_show_their_steps_and_neither_keys_nor_values() {
    let cluster = Cluster::start(1, &["8MiB"]);
    let (client, mut log) = (cluster.client(), tempfile::tempfile().unwrap());
    let subscriber = tracing_subscriber::fmt()
        .json()
        .with_max_level(tracing::Level::TRACE)
        .with_span_events(FmtSpan::ENTER)
        .with_writer(log.try_clone().unwrap())
        .finish();
    // While only one subscriber exists, tracing caches whether a span is wanted from the first
    // thread that reaches it, which may be another test's.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    tracing::subscriber::with_default(subscriber, || {
        client.put("secret key", b"secret value").unwrap();
        client.get("secret key").unwrap();
    });

    let mut text = String::new();
    log.rewind().and_then(|()| log.read_to_string(&mut text)).unwrap();
    let path = |line: &str| {
        let event: serde_json::Value = serde_json::from_str(line).unwrap();
        let names =
            event["spans"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap());
        names.collect::<Vec<_>>().join("/")
    };
    let mut entered: Vec<_> = text.lines().map(path).collect();
    entered.dedup();
    let put = ["put", "put/reserve", "put/copy", "put/copy/transfer", "put/commit"];
    let get = ["get", "get/locate", "get/copy", "get/copy/transfer", "get/confirm"];
    assert_eq!(entered, [put, get].concat());
    assert!(text.contains(r#""bytes":12"#) && !text.contains("secret"), "{text}");
}
