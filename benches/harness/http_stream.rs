//! A minimal HTTP/1.1 for the load generator and the sink: `Content-Length` bodies only, and no pipelining.

use crate::Result;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

pub struct HttpStream {
    stream: TcpStream,
    buffer: Vec<u8>,
}

impl HttpStream {
    pub fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream, buffer: Vec::with_capacity(32 << 10) })
    }

    pub async fn send_message(&mut self, message: &[u8]) -> Result<()> {
        Ok(self.stream.write_all(message).await?)
    }

    /// Returns the next complete request or response.
    pub async fn receive_message(&mut self) -> Result<&[u8]> {
        self.buffer.clear();
        let mut length = None;
        while length.is_none_or(|length| self.buffer.len() < length) {
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                return Err("the peer closed the connection".into());
            }
            if length.is_none() {
                length = parse_message_length(&self.buffer)?;
            }
        }
        Ok(&self.buffer)
    }
}

/// Returns `None` until `prefix` contains all headers.
fn parse_message_length(prefix: &[u8]) -> Result<Option<usize>> {
    let Some(first_line_end) = prefix.iter().position(|byte| *byte == b'\n') else { return Ok(None) };
    let mut header_buffer = [httparse::EMPTY_HEADER; 32];
    let httparse::Status::Complete((headers_length, headers)) =
        httparse::parse_headers(&prefix[first_line_end + 1..], &mut header_buffer)?
    else {
        return Ok(None);
    };
    let find_header = |name: &str| headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
    if find_header("transfer-encoding").is_some() {
        return Err(format!("cannot read a chunked message: {}", String::from_utf8_lossy(prefix)).into());
    }
    let body_length: usize =
        find_header("content-length").map_or(Ok("0"), |header| str::from_utf8(header.value))?.parse()?;
    Ok(Some(first_line_end + 1 + headers_length + body_length))
}
