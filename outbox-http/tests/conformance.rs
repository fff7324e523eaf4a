//! The conformance suites.

use std::sync::{Arc, Mutex};

use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderMap, StatusCode};
use txoutbox_core::Bytes;
use txoutbox_http::{HttpPublisher, event_from};
use txoutbox_testkit::{check_publisher, check_publisher_failures};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn http_conforms() {
    let arrived = Arc::new(Mutex::new(Vec::new()));
    let receive = async || std::mem::take(&mut *arrived.lock().unwrap());
    let kept = Arc::clone(&arrived);
    let handler = async move |headers: HeaderMap, body: Bytes| match event_from(&headers, body, None) {
        Ok(event) if event.topic() == "topic" => {
            kept.lock().unwrap().push(event);
            StatusCode::NO_CONTENT
        }
        Ok(_) => StatusCode::NOT_FOUND,
        Err(_) => StatusCode::BAD_REQUEST,
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let router = axum::Router::new().fallback(handler);
    tokio::spawn(async { axum::serve(listener, router.layer(DefaultBodyLimit::disable())).await });

    let publisher = |address| HttpPublisher::connect(&format!("http://{address}")).unwrap();
    check_publisher(publisher(address), "topic", receive).await;
    // Bound, and never listening.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    check_publisher_failures(publisher(address), "topic", "missing", publisher(closed.local_addr().unwrap()))
        .await;
}
