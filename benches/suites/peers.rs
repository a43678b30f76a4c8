//! flowtrig beside its peers: the medians, the ratios and a chart.

use super::{
    comparison::{BenchMetric, BenchResults, benchmark_systems},
    system_under_test::{FLOWTRIG, SystemUnderTest},
};
use crate::{
    BenchOptions, Result,
    harness::{
        chart::{self, ChartPanel},
        compute_quantile,
        table::{MarkdownTable, format_number},
    },
    peers,
};

pub fn run_suite(options: &BenchOptions) -> Result<()> {
    let systems = select_systems(&options.only)?;
    peers::install_peers()?;
    let results = benchmark_systems(&systems, options)?;
    let names: Vec<_> = systems.iter().map(|system| system.name).collect();
    let get_median = |metric: BenchMetric, name: &str| Some(compute_quantile(results[&metric].get(name)?, 0.5));
    build_table(&results, &names, |metric, name| get_median(metric, name).map(format_number)).print("Medians");

    if let Some((&flowtrig_name, peer_names)) = names.split_first().filter(|(first, _)| **first == FLOWTRIG.name) {
        let format_ratio = |metric: BenchMetric, name: &str| {
            let ratio = get_median(metric, flowtrig_name)? / get_median(metric, name)?;
            Some(format_number(if metric.is_higher_better() { ratio } else { ratio.recip() }) + "×")
        };
        build_table(&results, peer_names, format_ratio)
            .print("flowtrig against each peer (above 1×, flowtrig is ahead)");
    }
    if let Some(path) = &options.chart {
        let build_panel = |metric: &BenchMetric| ChartPanel {
            title: format!("{}: {} is better", metric.label(), if metric.is_higher_better() { "more" } else { "less" }),
            bars: names.iter().filter_map(|name| Some((*name, get_median(*metric, name)?))).collect(),
        };
        let charted_metrics =
            results.keys().filter(|metric| !matches!(metric, BenchMetric::IdleRss | BenchMetric::LoadedRss));
        std::fs::write(path, chart::render_svg(&charted_metrics.map(build_panel).collect::<Vec<_>>(), FLOWTRIG.name))?;
    }
    Ok(())
}

/// Returns the systems whose names start with one of `prefixes`, or all systems if it is empty.
fn select_systems(prefixes: &[String]) -> Result<Vec<SystemUnderTest>> {
    let all_systems = [&[FLOWTRIG], &peers::ALL_SYSTEMS[..]].concat();
    let has_prefix =
        |system: &SystemUnderTest, prefix: &String| system.name.to_lowercase().starts_with(&prefix.to_lowercase());
    if let Some(unknown) = prefixes.iter().find(|prefix| !all_systems.iter().any(|system| has_prefix(system, prefix))) {
        return Err(format!("{unknown:?} is not one of flowtrig, restate, webhook and temporal").into());
    }
    Ok(all_systems
        .into_iter()
        .filter(|system| prefixes.is_empty() || prefixes.iter().any(|prefix| has_prefix(system, prefix)))
        .collect())
}

fn build_table(
    results: &BenchResults,
    names: &[&str],
    format_cell: impl Fn(BenchMetric, &str) -> Option<String>,
) -> MarkdownTable {
    let mut table = MarkdownTable::new([&["Measure"], names].concat());
    for metric in results.keys() {
        table.add_row(metric.label(), names.iter().map(|name| format_cell(*metric, name).unwrap_or_default()));
    }
    table
}
