//! Socket Mode: receives Slack deliveries over an outbound WebSocket, for a host that has no public URL.

use super::client::call_method;
use crate::{
    model::{Duration, Payload, SourceDef},
    providers::{
        Account, Delivery,
        http::{ApiError, ApiErrorKind, require_field},
        json::JsonValueExt,
        synthesize_delivery,
    },
};
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use std::fmt::Display;
use tokio::{net::TcpStream, time::timeout};
use tokio_tungstenite::{
    MaybeTlsStream, WebSocketStream, connect_async_with_config,
    tungstenite::{Message, protocol::WebSocketConfig},
};

/// The timeout of each socket operation. A read timeout causes a ping, and a second consecutive read timeout closes
/// the connection, for example after the host resumes from sleep.
const SOCKET_TIMEOUT: Duration = Duration::from_seconds(15);
const MAX_FRAME_BYTES: usize = 4 << 20;

pub struct SocketModeConnection {
    stream: WebSocketStream<MaybeTlsStream<TcpStream>>,
    source: SourceDef,
}

pub enum SocketModeFrame {
    /// An envelope id and its delivery. The caller must store the delivery before it calls
    /// [`SocketModeConnection::acknowledge_envelope`].
    Envelope(String, Delivery),
    /// Slack will soon close this connection. The caller should open a new connection immediately.
    Refresh,
}

fn build_connection_error(cause: impl Display) -> ApiError {
    ApiErrorKind::Indeterminate.with_message(format!("the Socket Mode connection failed: {cause}"))
}

impl SocketModeConnection {
    /// `account.token` must be the app-level token.
    pub async fn open(account: &Account<'_>) -> Result<Self, ApiError> {
        let response = call_method(account, "apps.connections.open", &[]).await?;
        let url = require_field(&response["url"], "a WebSocket URL")?;

        let config = WebSocketConfig::default().max_message_size(Some(MAX_FRAME_BYTES));
        let disable_nagle = true;
        let (stream, _) = run_with_timeout(connect_async_with_config(url, Some(config), disable_nagle)).await?;
        Ok(Self { stream, source: account.source.clone() })
    }

    /// Waits for the next envelope or refresh request. After an error, the connection is unusable.
    pub async fn receive_frame(&mut self) -> Result<SocketModeFrame, ApiError> {
        loop {
            let frame = self.receive_json().await?;
            if let Some(envelope_id) = frame["envelope_id"].to_non_empty_text() {
                let payload = Payload::from_json(&frame["payload"]).unwrap_or_else(|_| Payload::empty());
                return Ok(SocketModeFrame::Envelope(envelope_id, synthesize_delivery(&self.source, None, payload)));
            }
            if frame["type"] == "disconnect" {
                return match frame["reason"].as_str_or_empty() {
                    "warning" | "refresh_requested" => Ok(SocketModeFrame::Refresh),
                    reason => Err(build_connection_error(format!("Slack disconnected with reason {reason:.100}"))),
                };
            }
        }
    }

    /// `response` is the body that the HTTP response to the same delivery would have.
    pub async fn acknowledge_envelope(&mut self, envelope_id: &str, response: Option<Value>) -> Result<(), ApiError> {
        let mut frame = json!({ "envelope_id": envelope_id });
        if let Some(response) = response {
            frame["payload"] = response;
        }
        self.send_message(Message::text(frame.to_string())).await
    }

    async fn send_message(&mut self, message: Message) -> Result<(), ApiError> {
        run_with_timeout(self.stream.send(message)).await
    }

    /// Returns `Value::Null` for a frame that is not valid JSON.
    async fn receive_json(&mut self) -> Result<Value, ApiError> {
        let next_item = match timeout(SOCKET_TIMEOUT.to_std(), self.stream.next()).await {
            Ok(next_item) => next_item,
            Err(_) => {
                self.send_message(Message::Ping(Default::default())).await?;
                timeout(SOCKET_TIMEOUT.to_std(), self.stream.next())
                    .await
                    .map_err(|_| build_connection_error(format!("no response to a ping within {SOCKET_TIMEOUT}")))?
            }
        };
        let Some(read_result) = next_item else {
            return Err(build_connection_error("the server closed the WebSocket"));
        };
        let message = read_result.map_err(build_connection_error)?;
        Ok(serde_json::from_str(message.to_text().unwrap_or_default()).unwrap_or_default())
    }
}

async fn run_with_timeout<T, E: Display>(operation: impl Future<Output = Result<T, E>>) -> Result<T, ApiError> {
    match timeout(SOCKET_TIMEOUT.to_std(), operation).await {
        Ok(result) => result.map_err(build_connection_error),
        Err(timeout_error) => Err(build_connection_error(timeout_error)),
    }
}
