//! 10,000 schedules: what they cost while nothing is due, and the latency of a tick.

use crate::{
    BenchOptions, Result,
    harness::{
        compute_quantile, convert_to_millis, create_temp_directory,
        daemon::{self, BenchDaemon},
        sink::HttpSink,
        table::{MarkdownTable, format_number},
        wait_for_value,
    },
};
use flowtrig::{model::Duration, services::clock};
use std::time::{Duration as StdDuration, Instant};

const SCHEDULE_COUNT: i64 = 10_000;

pub fn run_suite(options: &BenchOptions) -> Result<()> {
    let directory = create_temp_directory()?;
    let sink = HttpSink::start()?;
    let start_daemon = |timing_keys: &str| {
        let schedules =
            (0..SCHEDULE_COUNT).map(|index| format!("[schedule.s{index}]\nworkflow = 'tick'\n{timing_keys}\n"));
        BenchDaemon::start(
            directory.path(),
            &(daemon::format_workflow_definition("tick", &sink.url) + &schedules.collect::<String>()),
        )
    };
    let mut table = MarkdownTable::new(["Measure", "Result"]);

    let daemon = start_daemon("cron = '0 9 29 2 *'\ntz = 'Europe/Berlin'")?;
    table.add_row(
        "`serve` with the file for the first time, until ready (ms)",
        [format_number(convert_to_millis(daemon.startup_duration))],
    );
    std::thread::sleep(StdDuration::from_secs(1));
    let initial_cpu_time = daemon.process.read_cpu_time()?;
    std::thread::sleep(options.time);
    let cpu_fraction = (daemon.process.read_cpu_time()? - initial_cpu_time).div_duration_f64(options.time);
    table.add_row("Idle, share of one core (%)", [format_number(cpu_fraction * 100.0)]);
    table.add_row("Idle, PSS (MiB)", [format_number(daemon.process.measure_memory().pss)]);
    let latencies = (0..9)
        .map(|index| measure_tick_latency(&daemon, &sink, &format!("single{index}")))
        .collect::<Result<Vec<_>>>()?;
    table.add_row(
        "From a single tick's time to its step, median of 9 (ms)",
        [format_number(compute_quantile(&latencies, 0.5))],
    );
    table.add_row(
        "From a single tick's time to its step, worst of 9 (ms)",
        [format_number(compute_quantile(&latencies, 1.0))],
    );
    let lead_millis = Duration(daemon.startup_duration.as_millis().try_into()?).0 * 2 + 2000;
    drop(daemon);

    let due_at = clock::now() + Duration(lead_millis);
    let daemon = start_daemon(&format!("at = '{due_at}'"))?;
    std::thread::sleep((due_at - clock::now()).to_std());
    let expected_run_count = SCHEDULE_COUNT + latencies.len() as i64;
    wait_for_value("the ticks", || {
        Ok((daemon.query_integer("SELECT max(id) FROM runs")? >= expected_run_count).then_some(()))
    })?;
    table.add_row(
        "All due together, until the last is recorded (ms)",
        [format_number((clock::now() - due_at).0 as f64)],
    );
    table.print("10,000 schedules");
    Ok(())
}

/// The milliseconds from a tick's time to its step's call, which follows the commit.
pub fn measure_tick_latency(daemon: &BenchDaemon, sink: &HttpSink, name: &str) -> Result<f64> {
    const TICK_DELAY: Duration = Duration(700);
    let due_at = Instant::now() + TICK_DELAY.to_std();
    let tick_time = (clock::now() + TICK_DELAY).to_string();
    let previous_count = sink.request_count();
    daemon.run_cli(&["schedule", "create", name, "--at", &tick_time, "--workflow", "tick"])?;
    Ok(convert_to_millis(sink.wait_for_request_count(previous_count + 1)?.saturating_duration_since(due_at)))
}
