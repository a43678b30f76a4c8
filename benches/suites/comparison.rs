//! The benchmark cases for every system. The systems alternate, and each case starts one in an empty directory.

use super::system_under_test::{RunningSystem, SystemConfig, SystemUnderTest, Workload};
use crate::{
    BenchOptions, Result,
    harness::{
        bodies::BodySize,
        compute_quantile, create_temp_directory,
        load::{LatencyProbe, LoadProfile},
        sink::HttpSink,
        table::format_number,
        wait_for_value,
    },
};
use std::{
    collections::BTreeMap,
    path::PathBuf,
    time::{Duration, Instant},
};

const CONNECTION_COUNT: u64 = 64;
/// Long enough to open connections and for a worker's compiler to warm up.
const WARM_UP_LOAD: LoadProfile = LoadProfile {
    body_size: BodySize::Small,
    connection_count: 16,
    max_request_count: 3000,
    max_duration: Duration::from_secs(2),
};
/// A peer that stores nothing may lose work under load. After this long without a step, the rest count as lost.
const STALL_TIMEOUT: Duration = Duration::from_secs(8);
const STABILIZATION_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum BenchMetric {
    SmallAcks,
    LargeAcks,
    HttpRuns,
    MedianLatency,
    TailLatency,
    CommandRuns,
    IdlePss,
    LoadedPss,
    IdleRss,
    LoadedRss,
}

impl BenchMetric {
    pub fn label(self) -> &'static str {
        match self {
            Self::SmallAcks => "Synced acknowledgements per second, 1 KB",
            Self::LargeAcks => "Synced acknowledgements per second, 21 KB",
            Self::HttpRuns => "Finished runs per second, one HTTP step",
            Self::MedianLatency => "Event to first step, median (ms)",
            Self::TailLatency => "Event to first step, 99th percentile (ms)",
            Self::CommandRuns => "Finished runs per second, one command",
            Self::IdlePss => "Memory when idle, PSS (MiB)",
            Self::LoadedPss => "Memory under load, PSS (MiB)",
            Self::IdleRss => "Memory when idle, RSS (MiB)",
            Self::LoadedRss => "Memory under load, RSS (MiB)",
        }
    }

    pub fn is_higher_better(self) -> bool {
        matches!(self, Self::SmallAcks | Self::LargeAcks | Self::HttpRuns | Self::CommandRuns)
    }
}

/// Each round's value, by metric and by system name.
pub type BenchResults = BTreeMap<BenchMetric, BTreeMap<&'static str, Vec<f64>>>;

type Measurements = Result<Vec<(BenchMetric, f64)>>;

type BenchCase = fn(&BenchFixture) -> Measurements;

const BENCH_CASES: [(Workload, BenchCase); 5] = [
    (Workload::Http, measure_memory_and_small_acks),
    (Workload::Http, |fixture| Ok(vec![(BenchMetric::LargeAcks, fixture.measure_ack_rate(BodySize::Large)?)])),
    (Workload::Http, |fixture| Ok(vec![(BenchMetric::HttpRuns, fixture.measure_run_rate(30_000)?)])),
    (Workload::Http, measure_latency),
    (Workload::Command, |fixture| Ok(vec![(BenchMetric::CommandRuns, fixture.measure_run_rate(8000)?)])),
];

pub fn benchmark_systems(systems: &[SystemUnderTest], options: &BenchOptions) -> Result<BenchResults> {
    let mut results = BenchResults::new();
    let mut order = systems.to_vec();
    for round in 1..=options.rounds {
        for (workload, bench_case) in BENCH_CASES {
            for system in order.iter().filter(|system| system.workloads.contains(&workload)) {
                let measurements =
                    BenchFixture::start(system, workload, options.time).and_then(|fixture| bench_case(&fixture));
                for (metric, value) in measurements.map_err(|error| format!("{}: {error}", system.name))? {
                    eprintln!("round {round}, {}: {}: {}", system.name, metric.label(), format_number(value));
                    results.entry(metric).or_default().entry(system.name).or_default().push(value);
                }
            }
        }
        order.reverse();
    }
    Ok(results)
}

fn measure_memory_and_small_acks(fixture: &BenchFixture) -> Measurements {
    fixture.run_load_to_completion(LoadProfile { connection_count: 1, max_request_count: 1, ..WARM_UP_LOAD })?;
    std::thread::sleep(STABILIZATION_DELAY);
    let idle_memory = fixture.system.measure_memory();
    let ack_rate = fixture.measure_ack_rate(BodySize::Small)?;
    let loaded_memory = fixture.system.measure_memory();
    Ok(vec![
        (BenchMetric::SmallAcks, ack_rate),
        (BenchMetric::IdlePss, idle_memory.pss),
        (BenchMetric::IdleRss, idle_memory.rss),
        (BenchMetric::LoadedPss, loaded_memory.pss),
        (BenchMetric::LoadedRss, loaded_memory.rss),
    ])
}

/// From the first byte of an event to its step's call, one event at a time.
fn measure_latency(fixture: &BenchFixture) -> Measurements {
    fixture.run_load_to_completion(WARM_UP_LOAD)?;
    std::thread::sleep(STABILIZATION_DELAY);
    let latencies = LatencyProbe::open(&fixture.system.build_load_target(), BodySize::Small)?
        .measure_latencies(&fixture.sink, fixture.max_duration)?;
    Ok(vec![
        (BenchMetric::MedianLatency, compute_quantile(&latencies, 0.5)),
        (BenchMetric::TailLatency, compute_quantile(&latencies, 0.99)),
    ])
}

/// A running system, with the sink and the file that count its steps.
struct BenchFixture {
    system: Box<dyn RunningSystem>,
    sink: HttpSink,
    /// Each command appends one byte.
    counter_path: PathBuf,
    max_duration: Duration,
    /// Last, so that it is removed after the system has stopped.
    _temp_directory: tempfile::TempDir,
}

impl BenchFixture {
    fn start(system: &SystemUnderTest, workload: Workload, max_duration: Duration) -> Result<Self> {
        // Flushes the previous system's dirty pages, which would slow this system's syncs.
        rustix::fs::sync();
        let temp_directory = create_temp_directory()?;
        let sink = HttpSink::start()?;
        let counter_path = temp_directory.path().join("step-counter");
        std::fs::write(&counter_path, "")?;
        let step = match workload {
            Workload::Http => sink.url.clone(),
            Workload::Command => format!("echo >> '{}'", counter_path.display()),
        };
        let running_system =
            (system.start)(&SystemConfig { data_directory: temp_directory.path(), workload, step: &step })?;
        Ok(Self { system: running_system, sink, counter_path, max_duration, _temp_directory: temp_directory })
    }

    fn count_executed_steps(&self) -> Result<u64> {
        Ok(self.sink.request_count() + self.counter_path.metadata()?.len())
    }

    /// Sends a load and waits for all its runs. Returns the finished runs per second.
    fn run_load_to_completion(&self, load: LoadProfile) -> Result<f64> {
        let initial_step_count = self.count_executed_steps()?;
        let load_result = load.send(&self.system.build_load_target())?;
        let mut finished_count = 0;
        let mut last_progress_at = Instant::now();
        wait_for_value("every acknowledged event's step", || {
            let step_count = self.count_executed_steps()? - initial_step_count;
            if step_count > finished_count {
                finished_count = step_count;
                last_progress_at = Instant::now();
            }
            Ok((finished_count >= load_result.acknowledged_count || last_progress_at.elapsed() > STALL_TIMEOUT)
                .then_some(()))
        })?;
        if finished_count < load_result.acknowledged_count {
            eprintln!(
                "{} of {} acknowledged events never ran their step",
                load_result.acknowledged_count - finished_count,
                load_result.acknowledged_count
            );
            return Ok(finished_count as f64 / (last_progress_at - load_result.started_at).as_secs_f64());
        }
        self.system.wait_until_idle()?;
        Ok(finished_count as f64 / load_result.started_at.elapsed().as_secs_f64())
    }

    fn measure_run_rate(&self, count: u64) -> Result<f64> {
        self.run_load_to_completion(WARM_UP_LOAD)?;
        self.run_load_to_completion(LoadProfile {
            body_size: BodySize::Small,
            connection_count: CONNECTION_COUNT,
            max_request_count: count,
            max_duration: self.max_duration,
        })
    }

    /// Each event starts a run, and the runs execute during the measurement.
    fn measure_ack_rate(&self, body_size: BodySize) -> Result<f64> {
        const MAX_EVENT_COUNT: u64 = 200_000;
        self.run_load_to_completion(WARM_UP_LOAD)?;
        let load = LoadProfile {
            body_size,
            connection_count: CONNECTION_COUNT,
            max_request_count: MAX_EVENT_COUNT,
            max_duration: self.max_duration,
        };
        let load_result = load.send(&self.system.build_load_target())?;
        if load_result.rejected_count > 0 {
            eprintln!("{} events were rejected, and are not counted", load_result.rejected_count);
        }
        Ok(load_result.compute_ack_rate())
    }
}
