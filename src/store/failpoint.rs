//! Named points at which tests kill the process or cause a panic. Only debug builds have them.

use std::sync::{
    LazyLock,
    atomic::{AtomicI64, Ordering},
};

struct Failpoint {
    name: String,
    remaining_count: AtomicI64,
}

impl Failpoint {
    /// Parses `NAME:N` from the environment variable `variable`.
    fn from_environment(variable: &str) -> Option<Self> {
        let setting = std::env::var(variable).ok()?;
        let (name, count) = setting.split_once(':')?;
        Some(Self { name: name.into(), remaining_count: AtomicI64::new(count.parse().ok()?) })
    }
}

/// Counts one hit of the point `name`, and returns whether it is the hit that `failpoint` selects.
fn record_hit(failpoint: &Option<Failpoint>, name: &str) -> bool {
    failpoint.as_ref().is_some_and(|failpoint| {
        failpoint.name == name && failpoint.remaining_count.fetch_sub(1, Ordering::Relaxed) == 1
    })
}

/// `FLOWTRIG_CRASH=NAME:N` kills the process the Nth time that it reaches NAME. `FLOWTRIG_PANIC=NAME:N` panics there.
pub fn evaluate(name: &str) {
    static CRASH: LazyLock<Option<Failpoint>> = LazyLock::new(|| Failpoint::from_environment("FLOWTRIG_CRASH"));
    static PANIC: LazyLock<Option<Failpoint>> = LazyLock::new(|| Failpoint::from_environment("FLOWTRIG_PANIC"));
    if !cfg!(debug_assertions) {
        return;
    }
    if record_hit(&CRASH, name) {
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).ok();
    }
    if record_hit(&PANIC, name) {
        panic!("failpoint {name}");
    }
}

/// Evaluates the failpoint `name` if `condition` is true.
pub fn evaluate_if(condition: bool, name: &str) {
    if condition {
        evaluate(name);
    }
}
