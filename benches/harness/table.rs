//! Markdown tables, and the numbers in them.

use tabled::{builder::Builder, settings::Style};

pub struct MarkdownTable(Builder);

impl MarkdownTable {
    pub fn new(headings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut builder = Builder::new();
        builder.push_record(headings);
        Self(builder)
    }

    pub fn add_row(&mut self, label: &str, cells: impl IntoIterator<Item = String>) {
        self.0.push_record([label.to_owned()].into_iter().chain(cells));
    }

    pub fn print(self, title: &str) {
        println!("### {title}\n\n{}\n", self.0.build().with(Style::markdown()));
    }
}

/// "0.84", "27.1", "12,400".
pub fn format_number(value: f64) -> String {
    match value {
        ..10.0 => format!("{value:.2}"),
        10.0..100.0 => format!("{value:.1}"),
        _ => indicatif::HumanCount(value.round() as u64).to_string(),
    }
}
