//! The accept loop of both listeners: it limits connections, and the time and size of their headers.

use crate::{
    model::{Error, Result},
    services::monitor::TaskMonitor,
    store::failpoint,
};
use axum::response::Response;
use hyper::{Request, body::Incoming, server::conn::http1, service::Service};
use hyper_util::rt::{TokioIo, TokioTimer};
use std::{io, net::SocketAddr, time::Duration};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpSocket, TcpStream},
    runtime::Handle,
    sync::watch,
    task::{JoinHandle, JoinSet},
    time::{sleep, timeout},
};

/// A connection uses about 20 KiB. Connections beyond the limit get a 503 with `Retry-After`.
const MAX_CONNECTION_COUNT: usize = 4096;
/// The timeout for request headers, and for an idle connection.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: usize = 64 << 10;
/// Closing a socket with unread input resets it, and the client may then lose the response.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long shutdown waits for in-flight requests.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Listener {
    /// Not registered with a runtime until it serves.
    socket: std::net::TcpListener,
    address: SocketAddr,
}

impl Listener {
    /// `flag` is the command-line flag that set `address`. The error hint names it.
    pub async fn bind(address: &str, flag: &str) -> Result<Self> {
        let bind = async {
            let address = tokio::net::lookup_host(address).await?.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            Ok(Self { address: socket.local_addr()?, socket: socket.listen(MAX_CONNECTION_COUNT as u32)?.into_std()? })
        };
        bind.await.map_err(|error: io::Error| {
            Error::unavailable(format!("cannot listen on {address}: {error}"))
                .with_hint(format!("set {flag} to a different HOST:PORT"))
        })
    }

    /// The URL at which a local process can reach this listener.
    pub fn format_local_url(&self) -> String {
        match self.address {
            address if address.ip().is_unspecified() => format!("http://127.0.0.1:{}", address.port()),
            address => format!("http://{address}"),
        }
    }

    /// Accepts connections and serves them on `runtime`. `monitor` reports a panic of the accept loop under `name`,
    /// which is also a failpoint. A panic in a request closes only its connection.
    pub fn serve<S>(
        self,
        name: &'static str,
        service: S,
        runtime: &Handle,
        monitor: &TaskMonitor,
    ) -> Result<ListenerHandle>
    where
        S: Service<Request<Incoming>, Response = Response, Error = !, Future: Send> + Clone + Send + 'static,
    {
        let (stop_sender, mut stop_receiver) = watch::channel(());
        let _runtime_context = runtime.enter();
        let socket = TcpListener::from_std(self.socket)?;
        let accept_loop = async move {
            failpoint::evaluate(name);
            let mut connections = JoinSet::new();
            loop {
                tokio::select! {
                    accept_result = socket.accept() => match accept_result {
                        Ok((stream, _)) if connections.len() >= MAX_CONNECTION_COUNT => reject_connection(stream),
                        Ok((stream, _)) => drop(connections.spawn(serve_connection(stream, service.clone(), stop_receiver.clone()))),
                        // The usual cause is the file descriptor limit, and closing connections soon frees descriptors.
                        Err(_) => sleep(Duration::from_millis(20)).await,
                    },
                    Some(_) = connections.join_next() => {}
                    _ = stop_receiver.changed() => break,
                }
            }
            drop(socket);
            timeout(SHUTDOWN_TIMEOUT, async { while connections.join_next().await.is_some() {} }).await.ok();
        };
        Ok(ListenerHandle { stop_sender, task: runtime.spawn(monitor.supervise_task(name, accept_loop)) })
    }
}

pub struct ListenerHandle {
    stop_sender: watch::Sender<()>,
    task: JoinHandle<()>,
}

impl ListenerHandle {
    /// Stops accepting connections, and waits for the in-flight requests.
    pub async fn stop(self) {
        drop(self.stop_sender);
        self.task.await.ok();
    }
}

async fn serve_connection<S>(mut stream: TcpStream, service: S, mut stop_receiver: watch::Receiver<()>)
where
    S: Service<Request<Incoming>, Response = Response, Error = !>,
{
    stream.set_nodelay(true).ok();
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES)
        .half_close(true);
    let mut connection = Box::pin(builder.serve_connection(TokioIo::new(&mut stream), service));
    let result = tokio::select! {
        biased;
        result = &mut connection => result,
        _ = stop_receiver.changed() => {
            connection.as_mut().graceful_shutdown();
            connection.await.ok();
            return;
        }
    };
    drop(connection);
    let linger = async {
        if result.is_err_and(|error| error.is_timeout()) {
            let message = format!("the request's headers did not arrive within {}s", HEADER_TIMEOUT.as_secs());
            stream.write_all(format_error_response("408 Request Timeout", "invalid", &message).as_bytes()).await?;
        }
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    timeout(LINGER_TIMEOUT, linger).await.ok();
}

fn reject_connection(stream: TcpStream) {
    use io::{Read, Write};
    if let Ok(mut stream) = stream.into_std() {
        // The socket does not block, so this reads only the bytes already received.
        io::copy(&mut (&stream).take(MAX_HEADER_BYTES as u64), &mut io::sink()).ok();
        let response = format_error_response("503 Service Unavailable", "unavailable", "too many connections are open");
        stream.write_all(response.as_bytes()).ok();
    }
}

/// Formats a complete HTTP response, for a connection on which no request was parsed.
fn format_error_response(status: &str, kind: &str, message: &str) -> String {
    let body = serde_json::json!({ "error": { "kind": kind, "message": message, "hint": null } }).to_string();
    let headers = "content-type: application/json\r\nretry-after: 1\r\nconnection: close";
    format!("HTTP/1.1 {status}\r\n{headers}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}
