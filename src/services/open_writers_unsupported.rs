//! The replacement for `open_writers` on systems without inotify and `/proc`. It detects no writer.

pub(crate) struct WriterDetector;

impl WriterDetector {
    pub fn new(_path: &std::path::Path) -> Self {
        Self
    }

    pub fn refresh(&mut self) {}

    pub fn has_writer(&mut self) -> bool {
        false
    }
}
