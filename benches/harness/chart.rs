//! An SVG of horizontal bars, in panels that each have their own scale.

use super::table::format_number;

const CHART_WIDTH: usize = 720;
const LINE_HEIGHT: usize = 20;
const BAR_START_X: f64 = 170.0;
const MAX_BAR_LENGTH: f64 = 470.0;

/// The title and the labels are not XML-escaped.
pub struct ChartPanel {
    pub title: String,
    pub bars: Vec<(&'static str, f64)>,
}

/// Bars with `highlighted_label` are blue, and the others gray.
pub fn render_svg(panels: &[ChartPanel], highlighted_label: &str) -> String {
    let mut shapes = String::new();
    let mut y = 0;
    for ChartPanel { title, bars } in panels {
        y += LINE_HEIGHT * 3 / 2;
        shapes += &format!("<text x='12' y='{y}' font-weight='bold'>{title}</text>\n");
        let max_value = bars.iter().map(|(_, value)| *value).fold(f64::MIN_POSITIVE, f64::max);
        for (label, value) in bars {
            y += LINE_HEIGHT;
            let length = (value / max_value * MAX_BAR_LENGTH).max(1.0);
            let color = if *label == highlighted_label { "#1f6feb" } else { "#afb8c1" };
            shapes += &format!(
                "<text x='{}' y='{y}' text-anchor='end'>{label}</text>\
                 <rect x='{BAR_START_X}' y='{}' width='{length:.1}' height='14' fill='{color}'/>\
                 <text x='{:.1}' y='{y}'>{}</text>\n",
                BAR_START_X - 8.0,
                y - 12,
                BAR_START_X + length + 6.0,
                format_number(*value),
            );
        }
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{CHART_WIDTH}' height='{}' font-family='sans-serif' font-size='13' \
         fill='#1f2328'>\n<rect width='100%' height='100%' fill='#fff'/>\n{shapes}</svg>\n",
        y + LINE_HEIGHT,
    )
}
