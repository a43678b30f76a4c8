//! A server under test: started with a log, measured with its descendants, and killed with them.

use super::wait_for_value;
use crate::Result;
use rustix::process::{Pid, Signal, kill_process};
use std::{
    fs::{self, File},
    net::{SocketAddr, TcpListener},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

pub struct ServerProcess {
    child: Child,
    log_path: PathBuf,
}

/// In MiB, summed over a process and its descendants.
#[derive(Clone, Copy, Default)]
pub struct MemoryUsage {
    /// Proportional: a page that several processes share is divided between them.
    pub pss: f64,
    pub rss: f64,
}

impl ServerProcess {
    pub fn spawn(command: &mut Command, log_path: &Path) -> Result<Self> {
        let file = File::create(log_path)?;
        let child = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn();
        let child = child.map_err(|error| format!("cannot start {}: {error}", command.get_program().display()))?;
        Ok(Self { child, log_path: log_path.into() })
    }

    /// Polls `probe` until it returns a value. Fails with the log if the process exits first.
    pub fn wait_until_ready<T>(&mut self, mut probe: impl FnMut() -> Option<T>) -> Result<T> {
        let result = wait_for_value("the server to start", || match self.child.try_wait()? {
            Some(status) => Err(format!("the server exited with {status}").into()),
            None => Ok(probe()),
        });
        let read_log = || fs::read_to_string(&self.log_path).unwrap_or_default();
        result.map_err(|error| format!("{}: {error}\n{}", self.log_path.display(), read_log()).into())
    }

    /// `kill -9`, which leaves its descendants alive.
    pub fn kill_root_process(mut self) -> Result<()> {
        self.child.kill()?;
        Ok(self.child.wait().map(drop)?)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn measure_memory(&self) -> MemoryUsage {
        let rollups = self
            .list_process_tree()
            .into_iter()
            .filter_map(|pid| fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok());
        rollups.fold(MemoryUsage::default(), |sum, rollup| {
            let parse_mebibytes = |key: &str| {
                let kibibytes = rollup.lines().find_map(|line| line.strip_circumfix(key, "kB"));
                kibibytes.and_then(|number| number.trim().parse::<f64>().ok()).unwrap_or_default() / 1024.0
            };
            MemoryUsage { pss: sum.pss + parse_mebibytes("Pss:"), rss: sum.rss + parse_mebibytes("Rss:") }
        })
    }

    /// The CPU time of the root process, without its descendants.
    pub fn read_cpu_time(&self) -> Result<Duration> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id()))?.flatten();
        let schedstats = threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
        Ok(Duration::from_nanos(schedstats.filter_map(|line| line.split(' ').next()?.parse::<u64>().ok()).sum()))
    }

    /// Lists the process and its descendants, each parent before its children.
    fn list_process_tree(&self) -> Vec<i32> {
        let pid_parent_pairs: Vec<(i32, i32)> = (fs::read_dir("/proc").into_iter().flatten().flatten())
            .filter_map(|entry| {
                let pid = entry.file_name().to_str()?.parse().ok()?;
                let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
                Some((pid, stat.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()?))
            })
            .collect();
        let mut tree = vec![self.child.id().cast_signed()];
        let mut visited_count = 0;
        while let Some(&ancestor) = tree.get(visited_count) {
            tree.extend(pid_parent_pairs.iter().filter(|(_, parent)| *parent == ancestor).map(|(pid, _)| pid));
            visited_count += 1;
        }
        tree
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        // After the child has been reaped, its pid may belong to another process.
        if let Ok(None) = self.child.try_wait() {
            for pid in self.list_process_tree().into_iter().filter_map(Pid::from_raw) {
                kill_process(pid, Signal::KILL).ok();
            }
            self.child.wait().ok();
        }
    }
}

/// Loopback addresses that are free now, for servers that do not report an ephemeral port.
pub fn find_free_addresses<const N: usize>() -> Result<[SocketAddr; N]> {
    let listeners = (0..N).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<std::io::Result<Vec<_>>>()?;
    let addresses = listeners.iter().map(TcpListener::local_addr).collect::<std::io::Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| addresses[index]))
}
