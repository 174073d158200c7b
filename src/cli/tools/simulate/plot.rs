//! Hit rate against capacity, as an SVG picture.

use super::row::Row;
use crate::cli::serve::master::Eviction;
use crate::cli::support::output::count;

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 460.0;
const LEFT: f64 = 80.0;
const RIGHT: f64 = WIDTH - 50.0;
const TOP: f64 = 105.0;
const BOTTOM: f64 = HEIGHT - 60.0;
/// The room that each character of a label takes.
const CHARACTER_WIDTH: f64 = 8.0;

struct Curve {
    name: &'static str,
    colour: &'static str,
    dashes: &'static str,
    rate: fn(&Row) -> f64,
}

const CURVES: [Curve; 3] = [
    Curve { name: "Best possible", colour: "#777", dashes: "6 4", rate: |row| row.best_hit_rate },
    Curve { name: "LRU", colour: "#d55e00", dashes: "none", rate: |row| row.lru_hit_rate },
    Curve { name: "kvmesh", colour: "#0072b2", dashes: "none", rate: |row| row.hit_rate },
];

/// There is at least one row, and `summary` holds no markup.
pub fn draw(rows: &[Row], policy: Eviction, summary: &str) -> String {
    let mut rows: Vec<&Row> = rows.iter().collect();
    rows.sort_by_key(|row| row.capacity_blocks);
    let log = |row: &Row| (row.capacity_blocks as f64).ln();
    let (first, span) = (log(rows[0]), log(rows[rows.len() - 1]) - log(rows[0]));
    let x = |row| LEFT + (RIGHT - LEFT) * if span > 0.0 { (log(row) - first) / span } else { 0.5 };
    let highest = 100.0 * rows.iter().map(|row| row.best_hit_rate).fold(0.01, f64::max);
    let step = [1.0, 2.0, 5.0, 10.0].into_iter().find(|step| highest <= 6.0 * step).unwrap_or(20.0);
    let steps = (highest / step).ceil();
    let y = |percent: f64| BOTTOM - (BOTTOM - TOP) * percent / (steps * step);

    let mut parts = vec![
        format!(r#"<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>"#),
        text(LEFT, 30.0, r#"font-size="18" font-weight="bold""#, "Hit rate by size of pool"),
        text(LEFT, 52.0, "", summary),
        text((LEFT + RIGHT) / 2.0, HEIGHT - 15.0, CENTRED, "Capacity in blocks (log scale)"),
    ];
    for percent in (0..=steps as u32).map(|number| f64::from(number) * step) {
        let (at, label) = (y(percent), format!("{percent}%"));
        parts.push(format!(r##"<path d="M{LEFT} {at:.1}H{RIGHT}" stroke="#ddd"/>"##));
        parts.push(text(LEFT - 12.0, at + 4.0, r#"text-anchor="end""#, &label));
    }
    let mut free_from = 0.0;
    for row in &rows {
        let (at, label) = (x(row), count(row.capacity_blocks as u64));
        let half = CHARACTER_WIDTH * (label.len() + 1) as f64 / 2.0;
        if at - half >= free_from {
            parts.push(format!(r##"<path d="M{at:.1} {BOTTOM}v5" stroke="#777"/>"##));
            parts.push(text(at, BOTTOM + 20.0, CENTRED, &label));
            free_from = at + half;
        }
    }
    let curves = if matches!(policy, Eviction::Lru) { &CURVES[..2] } else { &CURVES[..] };
    for (number, Curve { name, colour, dashes, rate }) in curves.iter().enumerate() {
        let pen = format!(r#"stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}""#);
        let mut points = String::new();
        for row in &rows {
            let (x, y) = (x(row), y(100.0 * rate(row)));
            points += &format!("{x:.1},{y:.1} ");
            parts.push(format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3.5" fill="{colour}"/>"#));
        }
        parts.push(format!(r#"<polyline points="{points}" fill="none" {pen}/>"#));
        let legend = LEFT + 120.0 * (curves.len() - 1 - number) as f64;
        parts.push(format!(r#"<path d="M{legend} 78h26" {pen}/>"#));
        parts.push(text(legend + 32.0, 82.0, "", name));
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{HEIGHT}\" \
         font-family=\"sans-serif\" font-size=\"13\">\n{}\n</svg>\n",
        parts.join("\n")
    )
}

const CENTRED: &str = r#"text-anchor="middle""#;

fn text(x: f64, y: f64, attributes: &str, text: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" {attributes}>{text}</text>"#)
}
