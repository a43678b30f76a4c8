//! The named pipe through which other processes wake the daemon.

use crate::{
    model::{ErrorContext, Result},
    store::Home,
};
use std::{io, os::unix::fs::FileTypeExt, path::Path};
use tokio::{io::AsyncReadExt, net::unix::pipe};

/// Each notification is one byte, so one read consumes up to this many.
const READ_BUFFER_BYTES: usize = 512;

pub(crate) struct WakeupPipe {
    receiver: pipe::Receiver,
    /// Keeps the write end open, so that `receiver` never reaches EOF.
    _sender: pipe::Sender,
}

impl WakeupPipe {
    /// Opens the pipe of `home`, and creates it if it does not exist.
    pub fn open(home: &Home) -> Result<Self> {
        let path = home.wakeup_pipe_path();
        Self::open_path(&path).with_context(|| format!("cannot create the named pipe {}", path.display()))
    }

    fn open_path(path: &Path) -> io::Result<Self> {
        let is_fifo = path.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo());
        if !is_fifo {
            std::fs::remove_file(path).ok();
            create_fifo(path)?;
        }
        let options = pipe::OpenOptions::new();
        Ok(Self { receiver: options.open_receiver(path)?, _sender: options.open_sender(path)? })
    }

    /// Resolves when another process has written to the pipe. After a read error it stays pending.
    pub async fn wait_for_notification(&mut self) {
        let mut buffer = [0; READ_BUFFER_BYTES];
        if !matches!(self.receiver.read(&mut buffer).await, Ok(1..)) {
            std::future::pending().await
        }
    }
}

#[cfg(target_os = "linux")]
fn create_fifo(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::mkfifoat(rustix::fs::CWD, path, rustix::fs::Mode::RUSR | rustix::fs::Mode::WUSR)?)
}

/// Runs `mkfifo`, because rustix has no `mkfifoat` on macOS.
#[cfg(not(target_os = "linux"))]
fn create_fifo(path: &Path) -> io::Result<()> {
    std::process::Command::new("/usr/bin/mkfifo").args(["-m", "600"]).arg(path).status()?;
    Ok(())
}
