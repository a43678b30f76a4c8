//! One source exceeds the capacity and ignores `Retry-After`. Other sources and schedules must stay responsive.

use super::schedules::measure_tick_latency;
use crate::{
    BenchOptions, Result,
    harness::{
        bodies::BodySize,
        compute_quantile, create_temp_directory,
        daemon::{self, BenchDaemon},
        load::{LatencyProbe, LoadProfile},
        sink::HttpSink,
        table::{MarkdownTable, format_number},
    },
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const CONNECTION_COUNT: u64 = 2000;

pub fn run_suite(options: &BenchOptions) -> Result<()> {
    let file_limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: file_limit.maximum, ..file_limit })?;
    let directory = create_temp_directory()?;
    let noisy_sink = HttpSink::start()?;
    let quiet_sink = HttpSink::start()?;
    let tick_sink = HttpSink::start()?;
    let definitions = [
        "[queue.noisy]\n".into(),
        daemon::format_source_and_trigger("noisy", "workflow = 'noisy'\nqueue = 'noisy'"),
        daemon::format_source_and_trigger("quiet", "workflow = 'quiet'"),
        daemon::format_workflow_definition("noisy", &noisy_sink.url),
        daemon::format_workflow_definition("quiet", &quiet_sink.url),
        daemon::format_workflow_definition("tick", &tick_sink.url),
    ];
    let daemon = BenchDaemon::start(directory.path(), &definitions.concat())?;
    let load = LoadProfile {
        body_size: BodySize::Large,
        connection_count: CONNECTION_COUNT,
        max_request_count: u64::MAX,
        max_duration: options.time * 2,
    };
    let (load_result, latencies, tick_latency, memory) = std::thread::scope(|scope| {
        let load_thread = scope.spawn(|| load.send(&daemon.build_webhook_target("noisy")));
        noisy_sink.wait_for_request_count(100)?;
        let latencies = LatencyProbe::open(&daemon.build_webhook_target("quiet"), BodySize::Small)?
            .measure_latencies(&quiet_sink, options.time)?;
        let tick_latency = measure_tick_latency(&daemon, &tick_sink, "single")?;
        let memory = daemon.process.measure_memory();
        Result::Ok((load_thread.join().map_err(|_| "the load panicked")??, latencies, tick_latency, memory))
    })?;
    let mut table = MarkdownTable::new(["Measure", "Result"]);
    table.add_row("Noisy source, acknowledged per second", [format_number(load_result.compute_ack_rate())]);
    table.add_row(
        "Noisy source, answered 503 a second",
        [format_number(load_result.rejected_count as f64 / load_result.duration.as_secs_f64())],
    );
    table.add_row("Quiet source, event to step, median (ms)", [format_number(compute_quantile(&latencies, 0.5))]);
    table.add_row("Quiet source, event to step, worst (ms)", [format_number(compute_quantile(&latencies, 1.0))]);
    table.add_row("From a tick's time to its step (ms)", [format_number(tick_latency)]);
    table.add_row("PSS (MiB)", [format_number(memory.pss)]);
    table.print("2,000 connections sending 21 KB bodies to one source");
    Ok(())
}
