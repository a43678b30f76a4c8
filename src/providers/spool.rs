//! An HTTP body that is spooled to a temporary file, so that a slow peer does not require a large buffer in memory.

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use std::{
    fs::File,
    io::{self, BufWriter, Read, Seek},
    path::Path,
    pin::Pin,
    task::{Context, Poll},
};

const CHUNK_BYTES: u64 = 64 << 10;

pub struct SpooledBody {
    file: File,
    remaining_bytes: u64,
}

impl SpooledBody {
    /// Creates an unnamed file in `directory`, and calls `write_body` to write its contents.
    pub fn create(
        directory: &Path,
        write_body: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    ) -> io::Result<Self> {
        let mut writer = BufWriter::new(tempfile::tempfile_in(directory)?);
        write_body(&mut writer)?;
        let mut file = writer.into_inner()?;
        let remaining_bytes = file.stream_position()?;
        file.rewind()?;
        Ok(Self { file, remaining_bytes })
    }
}

impl Body for SpooledBody {
    type Data = Bytes;
    type Error = io::Error;

    /// The read is synchronous, because a file that was just written is normally in the page cache.
    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let chunk_size = self.remaining_bytes.min(CHUNK_BYTES);
        if chunk_size == 0 {
            return Poll::Ready(None);
        }
        let mut chunk = vec![0; chunk_size as usize];
        self.remaining_bytes -= chunk_size;
        Poll::Ready(Some(self.file.read_exact(&mut chunk).map(|()| Frame::data(chunk.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.remaining_bytes == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.remaining_bytes)
    }
}
