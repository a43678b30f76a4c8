//! The measurements of the peer comparison, for flowtrig alone.

use super::{comparison::benchmark_systems, system_under_test::FLOWTRIG};
use crate::{
    BenchOptions, Result,
    harness::{
        compute_quantile,
        table::{MarkdownTable, format_number},
    },
};

pub fn run_suite(options: &BenchOptions) -> Result<()> {
    let mut table = MarkdownTable::new(["Measure", "Median", "Lowest", "Highest"]);
    for (metric, rounds) in benchmark_systems(&[FLOWTRIG], options)? {
        table.add_row(
            metric.label(),
            [0.5, 0.0, 1.0].map(|quantile| format_number(compute_quantile(&rounds[FLOWTRIG.name], quantile))),
        );
    }
    table.print("Throughput, latency and memory");
    Ok(())
}
