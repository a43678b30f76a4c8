//! A local HTTP server for steps to call. It counts the requests, and records the time of the last one.

use super::{build_runtime, http_stream::HttpStream, wait_for_value};
use crate::Result;
use parking_lot::Mutex;
use std::{sync::Arc, time::Instant};
use tokio::{net::TcpListener, sync::oneshot};

const OK_RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}";

#[derive(Clone, Copy)]
struct RequestStats {
    count: u64,
    last_received_at: Instant,
}

pub struct HttpSink {
    pub url: String,
    stats: Arc<Mutex<RequestStats>>,
    /// Dropping it stops the server.
    _shutdown_sender: oneshot::Sender<!>,
}

impl HttpSink {
    pub fn start() -> Result<Self> {
        let runtime = build_runtime()?;
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
        let (shutdown_sender, shutdown_receiver) = oneshot::channel();
        let url = format!("http://{}/step", listener.local_addr()?);
        let stats = Arc::new(Mutex::new(RequestStats { count: 0, last_received_at: Instant::now() }));
        let sink = Self { url, stats: stats.clone(), _shutdown_sender: shutdown_sender };
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serve_connection(stream, stats.clone()));
            }
        });
        std::thread::spawn(move || runtime.block_on(shutdown_receiver));
        Ok(sink)
    }

    pub fn request_count(&self) -> u64 {
        self.stats.lock().count
    }

    /// Waits for `count` requests in total, and returns the time of the last one.
    pub fn wait_for_request_count(&self, count: u64) -> Result<Instant> {
        wait_for_value("the steps' requests", || {
            let stats = *self.stats.lock();
            Ok((stats.count >= count).then_some(stats.last_received_at))
        })
    }
}

async fn serve_connection(stream: tokio::net::TcpStream, stats: Arc<Mutex<RequestStats>>) -> Result<()> {
    let mut http_stream = HttpStream::new(stream)?;
    loop {
        http_stream.receive_message().await?;
        {
            let mut stats = stats.lock();
            stats.count += 1;
            stats.last_received_at = Instant::now();
        }
        http_stream.send_message(OK_RESPONSE).await?;
    }
}
