//! Medians, ratios and the chart.

use std::fmt::{self, Write};

/// Each measure, what it is compared with, and the ratio that we aim for.
const RATIOS: [(&str, &str, f64); 24] = [
    ("txoutbox, marking", "textbook loop", 1.5),
    ("txoutbox, marking", "SQL ceiling, marking", 0.8),
    ("txoutbox, deleting", "textbook loop", 3.0),
    ("txoutbox, deleting", "obix", 1.0),
    ("txoutbox, 2 ms acknowledgement", "obix, 2 ms acknowledgement", 1.5),
    ("txoutbox, 2 ms acknowledgement", "oxide-outbox, 2 ms acknowledgement", 1.5),
    ("under an old snapshot", "txoutbox, marking", 0.8),
    ("beside held rows", "txoutbox, marking", 0.8),
    ("ten times the backlog", "txoutbox, marking", 0.8),
    ("the backlog of an outage", "txoutbox, marking", 0.7),
    ("beside a route that is down", "txoutbox, marking", 0.8),
    ("MySQL", "MySQL, SQL ceiling", 0.7),
    ("SQLite", "SQLite, SQL ceiling", 0.7),
    ("CDC", "Debezium Engine", 1.5),
    ("CDC to Kafka", "Debezium Engine to Kafka", 1.5),
    ("polling to Kafka", "Debezium Engine to Kafka", 1.5),
    ("one key to Kafka, in transactions", "polling to Kafka", 0.5),
    ("consumer, one event in a transaction", "bare SQL, one event in a transaction", 0.7),
    ("consumer, 100 in a transaction", "bare SQL, 100 in a transaction", 0.7),
    ("consumer, 100 in a statement", "bare SQL, 100 in a statement", 0.7),
    ("one busy tenant among 1,000", "one outbox alone", 0.8),
    ("32 writers, enqueue", "32 writers, bare INSERT", 0.85),
    ("32 writers during cleanup", "32 writers before cleanup", 0.8),
    ("marking during cleanup", "marking before cleanup", 0.8),
];
const CHARTED: [&str; 12] = [
    "oxide-outbox",
    "textbook loop",
    "SQL ceiling, marking",
    "txoutbox, marking",
    "txoutbox, deleting",
    "obix",
    "oxide-outbox, 2 ms acknowledgement",
    "obix, 2 ms acknowledgement",
    "txoutbox, 2 ms acknowledgement",
    "Debezium Engine to Kafka",
    "polling to Kafka",
    "CDC to Kafka",
];

#[derive(Default)]
pub(crate) struct Report(Vec<(String, &'static str, Vec<f64>)>);

impl Report {
    pub(crate) fn add(&mut self, name: &str, unit: &'static str, value: f64) {
        eprintln!("{name}: {value:.1} {unit}");
        match self.0.iter_mut().find(|(have, ..)| have == name) {
            Some((.., values)) => values.push(value),
            None => self.0.push((name.to_owned(), unit, vec![value])),
        }
        self.0.iter_mut().for_each(|(.., values)| values.sort_by(f64::total_cmp));
    }

    pub(crate) fn rate(&mut self, name: &str, rows: u64, seconds: f64) {
        self.add(name, "per s", rows as f64 / seconds);
    }

    fn median(&self, name: &str) -> Option<f64> {
        self.0.iter().find(|(have, ..)| have == name).map(|(.., values)| values[values.len() / 2])
    }

    pub(crate) fn chart(&self) -> String {
        let bars: Vec<_> = CHARTED.into_iter().filter_map(|name| Some((name, self.median(name)?))).collect();
        let longest = bars.iter().fold(1.0, |longest, (_, rate)| rate.max(longest));
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 760 {}' font-family='sans-serif' font-size='13'>\n\
             <rect width='100%' height='100%' fill='white'/><text x='270' y='20'>Messages per second, from PostgreSQL</text>\n",
            40 + 26 * bars.len()
        );
        for (position, (name, rate)) in bars.into_iter().enumerate() {
            let (y, width) = (32 + 26 * position, 420.0 * rate / longest);
            let ours = ["txoutbox", "polling", "CDC"].iter().any(|prefix| name.starts_with(prefix));
            let _ = writeln!(
                svg,
                "<g transform='translate(270 {y})'><text x='-8' y='14' text-anchor='end'>{name}</text>\
                 <rect width='{width:.0}' height='19' fill='{}'/><text x='{:.0}' y='14'>{rate:.0}</text></g>",
                if ours { "#1f5fd1" } else { "#9aa5b3" },
                width + 6.0
            );
        }
        svg + "</svg>\n"
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| Measure | Median | Range |\n|---|--:|--:|")?;
        for (name, unit, values) in &self.0 {
            let (median, digits) = (values[values.len() / 2], usize::from(values[0] < 100.0));
            writeln!(
                f,
                "| {name} | {median:.digits$} {unit} | {:.digits$} to {:.digits$} |",
                values[0],
                values[values.len() - 1]
            )?;
        }
        writeln!(f, "\n| Measure | Against | Ratio | Aim |\n|---|---|--:|--:|")?;
        let brokers = ["NATS", "RabbitMQ", "SQS"].map(|broker| {
            let bare = format!("{broker}, bare client");
            // The aim is set against the store's own rate where that is lower.
            let lower =
                self.median("txoutbox, marking").is_some_and(|store| Some(store) < self.median(&bare));
            (broker, if lower { "txoutbox, marking".to_owned() } else { bare })
        });
        for (name, against, aim) in
            RATIOS.into_iter().chain(brokers.iter().map(|(name, against)| (*name, &**against, 0.7)))
        {
            if let Some((value, baseline)) = self.median(name).zip(self.median(against)) {
                writeln!(f, "| {name} | {against} | {:.2} | {aim} |", value / baseline)?;
            }
        }
        Ok(())
    }
}
